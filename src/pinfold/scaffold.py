"""`pinfold init`: a new project from a template, committed and ready to run."""

import json
import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from string import Template
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pinfold.artifacts.catalog import LOCK
from pinfold.bundles import git, pipeline
from pinfold.errors import UsageError, suggest
from pinfold.orchestration import environment

_TEMPLATES = Path(__file__).parent / "templates"
_SHARED = (".dvcignore", ".gitattributes", ".gitignore", "artifacts/models")
ROOT_PROJECT = (
    *_SHARED[:3],
    "artifacts",
    "data",
    "dvc.yaml",
    "evals",
    "flows",
    "params.yaml",
    "prefect.yaml",
    "tasks",
)
"""The parts of Pinfold's own repository that are the `triage` template."""
_EXTRA = "local"


class Created(NamedTuple):
    files: list[str]
    requirement: str
    lacking: list[str]
    """What the template's local model needs and is not installed."""


def create(
    target: Path, template: str, remote: str | None = None, endpoint_url: str | None = None
) -> Created:
    _check_remote(remote or "", endpoint_url or "")
    if target.exists() and not target.is_dir():
        raise UsageError(f"{target} is a file; name a folder")
    requirement = _own_requirement()
    pins, lacking = _pins()
    name = re.sub("[^a-z0-9]+", "-", target.resolve().name.lower()).strip("-") or "pipeline"
    contents = dict(_template_files(template)) | {
        "README.md": Template((_TEMPLATES / "README.md").read_text())
        .substitute(name=name)
        .encode(),
        "pyproject.toml": _pyproject(name, requirement).encode(),
        LOCK: "\n".join([*sorted([*pins, *lacking, requirement]), ""]).encode(),
    }
    if taken := [path for path in contents if (target / path).exists()]:
        raise UsageError(f"{target / taken[0]} exists already; name a new or empty folder")
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {target}: {error.strerror}; name another folder") from None
    if remote and "://" not in remote:
        remote = str(Path(remote).expanduser().absolute())
    pipeline.init_repository(target, remote, endpoint_url)
    for path, content in contents.items():
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (target / path).write_bytes(content)
    # Whatever else lies in the folder is the user's to commit, or not.
    git.commit_all(target, f"Start from Pinfold's {template} template", [*contents, ".dvc"])
    return Created(sorted(contents), requirement, lacking)


def _check_remote(remote: str, endpoint_url: str) -> None:
    if any(re.match(r"\w+://[^/]*@", url) for url in (remote, endpoint_url)):
        raise UsageError("a login in a URL would be committed; use the AWS credential chain")
    if "://" in remote and not re.match("s3://[^/]", remote):
        raise UsageError(
            f"--remote {remote} cannot hold a store; give s3://BUCKET/PATH or a folder"
        )
    if endpoint_url and not remote.startswith("s3://"):
        raise UsageError("--endpoint-url goes with --remote s3://BUCKET/PATH")
    if endpoint_url and not re.match("https?://[^/]", endpoint_url):
        raise UsageError("--endpoint-url must be a URL, such as http://127.0.0.1:9000")


def _template_files(template: str) -> Iterator[tuple[str, bytes]]:
    # A wheel holds a copy of the root project. In a checkout it is the checkout.
    triage = _TEMPLATES / "triage"
    triage = triage if triage.is_dir() else Path(__file__).parents[2]
    sources: dict[str, list[tuple[Path, tuple[str, ...]]]] = {
        "triage": [(triage, ROOT_PROJECT)],
        "minimal": [(triage, _SHARED), (_TEMPLATES / "minimal", (".",))],
    }
    if template not in sources:
        raise UsageError(f'there is no template "{template}"; {suggest(template, sources)}')
    for root, parts in sources[template]:
        for start in (root / part for part in parts):
            for file in start.rglob("*") if start.is_dir() else [start]:
                if file.is_file() and "__pycache__" not in file.parts:
                    yield file.relative_to(root).as_posix(), file.read_bytes()


def _own_requirement() -> str:
    """Pinfold is on no index, so its bare name would find nothing, or a stranger's package."""
    url = environment.installed()["pinfold"].url
    if url is None:
        raise UsageError(
            "this Pinfold does not say where it was installed from, so a project could not depend "
            "on it; install it by the path of its wheel or clone, or by its git URL"
        )
    return f"pinfold[{_EXTRA}] @ {url}"


def _pins() -> tuple[list[str], list[str]]:
    """All that Pinfold needs, at the versions that are running now, and what is not installed."""
    pins: set[str] = set()
    lacking: set[str] = set()
    seen: set[tuple[str, str]] = set()

    def visit(name: str, extras: Iterable[str]) -> None:
        for extra in {"", *extras}:
            if (name, extra) in seen:
                continue
            seen.add((name, extra))
            for wanted in map(Requirement, metadata.requires(name) or ()):
                if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
                    continue
                needed = canonicalize_name(wanted.name)
                if (have := environment.installed().get(needed)) is None:
                    lacking.add(f"{needed}{wanted.specifier}")
                    continue
                if needed != "pinfold":
                    pins.add(f"{needed}=={have.version}")
                visit(needed, wanted.extras)

    visit("pinfold", [_EXTRA])
    return sorted(pins), sorted(lacking)


def _pyproject(name: str, requirement: str) -> str:
    return (
        f'[project]\nname = "{name}"\nversion = "0"\nrequires-python = ">=3.11"\n'
        f"dependencies = [{json.dumps(requirement)}]\n"
    )
