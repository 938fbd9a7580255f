"""Writing a template's files where they are missing, and committing them."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from string import Template
from typing import NamedTuple

from pinfold.artifacts.catalog import LOCK
from pinfold.bundles import dvc_pipeline, git
from pinfold.errors import UsageError, suggest
from pinfold.scaffold import merge, requirements

_TEMPLATES = Path(__file__).parents[1] / "templates"
_DOTFILES = (".dvcignore", ".gitattributes", ".gitignore")
_TRIAGE = (*_DOTFILES, *merge.PROJECT_FOLDERS, "schemas", "dvc.yaml", "params.yaml", "prefect.yaml")
"""The parts of Pinfold's own repository that are the `triage` template."""
_SHARED = (*_DOTFILES, "artifacts/models", "schemas")


class InitResult(NamedTuple):
    files: list[str]
    extended: list[str]
    """Existing files that had lines added."""
    kept: list[str]
    """Existing files that differ from the template's, and were left alone."""
    committed: bool
    requirement: str
    lacking: list[str]
    """Packages that the template's local model needs, and that are not installed."""


def create(
    target: Path, template: str, remote: str | None = None, endpoint_url: str | None = None
) -> InitResult:
    _check_remote(remote or "", endpoint_url or "")
    if target.exists() and not target.is_dir():
        raise UsageError(f"{target} is a file; name a folder")
    requirement = requirements.pinfold_requirement()
    pins, lacking = requirements.pin_installed()
    name = re.sub("[^a-z0-9]+", "-", target.resolve().name.lower()).strip("-") or "pipeline"
    readme = Template((_TEMPLATES / "README.md").read_text()).substitute(name=name)
    contents = dict(template_files(template)) | {
        "README.md": readme.encode(),
        "pyproject.toml": _pyproject(name, requirement).encode(),
        LOCK: "\n".join([*sorted([*pins, *lacking, requirement]), ""]).encode(),
    }
    theirs = read_existing(target, contents)
    merged = {path: merge.merge_file(path, old, contents[path]) for path, old in theirs.items()}
    extended = {path: content for path, content in merged.items() if content}
    added = {path: content for path, content in contents.items() if path not in theirs}
    # Edits that the user has not committed are not for Pinfold to commit.
    touched = [*extended, ".dvc/config"]
    pending = target.exists() and git.try_run(target, "status", "--porcelain", "--", *touched)
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {target}: {error.strerror}; name another folder") from None
    if remote and "://" not in remote:
        remote = str(Path(remote).expanduser().absolute())
    dvc_pipeline.init_repository(target, remote, endpoint_url)
    for path, content in (added | extended).items():
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (target / path).write_bytes(content)
    paths = git.not_ignored(target, [*added, *extended, ".dvc"])
    committed = not pending and bool(git.run(target, "status", "--porcelain", "--", *paths))
    if committed:
        git.commit_all(target, f"Start from Pinfold's {template} template", paths)
    kept = sorted(path for path in theirs.keys() - extended if theirs[path] != contents[path])
    return InitResult(sorted(added), sorted(extended), kept, committed, requirement, lacking)


def read_existing(target: Path, paths: Collection[str]) -> dict[str, bytes]:
    for file in map(target.joinpath, paths):
        if file.is_dir() or any(folder.is_file() for folder in file.parents):
            raise UsageError(
                f"something else is in the way of {file}; move it, or name a subfolder"
            )
    return {path: (target / path).read_bytes() for path in paths if (target / path).exists()}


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


def template_files(template: str) -> Iterator[tuple[str, bytes]]:
    # A wheel holds a copy of the root project. In a checkout it is the checkout.
    triage = _TEMPLATES / "triage"
    triage = triage if triage.is_dir() else Path(__file__).parents[3]
    sources: dict[str, list[tuple[Path, tuple[str, ...]]]] = {
        "triage": [(triage, _TRIAGE)],
        "minimal": [(triage, _SHARED), (_TEMPLATES / "minimal", (".",))],
    }
    if template not in sources:
        raise UsageError(f'there is no template "{template}"; {suggest(template, sources)}')
    for root, parts in sources[template]:
        for start in (root / part for part in parts):
            for file in start.rglob("*") if start.is_dir() else [start]:
                if file.is_file() and "__pycache__" not in file.parts:
                    yield file.relative_to(root).as_posix(), file.read_bytes()


def _pyproject(name: str, requirement: str) -> str:
    return (
        f'[project]\nname = "{name}"\nversion = "0"\nrequires-python = ">=3.11"\n'
        f"dependencies = [{json.dumps(requirement)}]\n"
    )
