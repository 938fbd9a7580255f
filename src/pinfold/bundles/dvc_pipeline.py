"""The project's DVC pipeline: reading what its stages depend on, and running DVC's commands."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, JsonValue

from pinfold import yaml_reader
from pinfold.bundles import dvc_internals, git
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.log import logger
from pinfold.records.bundles import BUNDLE_FOLDER

_ERROR_PREFIX = "error: "
_BOOKKEEPING = (".dvc", ".gitignore", ".dvcignore")
_PLAIN_S3 = {
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
}
"""Some S3-compatible stores refuse the checksums that boto3 adds by default."""


def inside_stage() -> bool:
    return "DVC_STAGE" in os.environ


class Graph(BaseModel):
    """The `bundle` stage and all that is upstream of it. Paths are relative to the project."""

    deps: list[str]
    """What the `bundle` stage depends on."""
    files: list[str]
    """The files under `deps` that belong in a bundle."""
    params: list[str]
    earlier_params: list[str]
    """The keys of params.yaml that earlier stages depend on."""
    earlier_deps: list[str] = []
    """The deps of earlier stages, such as `index`."""
    sources: list[str]
    """The deps of this and earlier stages that no stage makes, and the files that define them."""
    source_files: list[str]
    skipped: list[str]
    """The folders under `sources` that DVC does not enter."""
    added: dict[str, str]
    """For each path kept with `dvc add`, its .dvc file."""
    added_md5: dict[str, str]
    """For each file under `added`, the hash that its .dvc file gives."""
    made: dict[str, str]
    """For each output of a stage, that stage."""
    users: list[str]
    """The stages that depend on the bundle."""


def read_graph(project: Project) -> Graph:
    # Parsed here first, for clearer syntax errors than DVC's.
    yaml_reader.load(project.root / "dvc.yaml", "dvc.yaml")
    if (project.root / PARAMS).exists():
        yaml_reader.load(project.root / PARAMS, PARAMS)

    def files(paths: list[str]) -> list[str]:
        found = {file for path in paths for file in repo.files(path)}
        return sorted(file for file in found if not file.endswith(_BOOKKEEPING))

    with dvc_internals.open_repo(project.dvc_folder, project.root / PARAMS) as repo:
        if not (stages := repo.upstream(BUNDLE_FOLDER)):
            raise UsageError(
                f"dvc.yaml: no stage has the output {BUNDLE_FOLDER}; add the stage `bundle` with "
                "the command: pinfold build bundle"
            )
        bundle, *earlier = stages
        if not all(bundle.params):
            raise UsageError(
                f"dvc.yaml: list the params of the bundle stage by their keys in {PARAMS}, "
                "such as triage.params; another file belongs in its deps"
            )
        made = {out: stage.name for stage in stages if stage.has_command for out in stage.outs}
        inputs = {dep for stage in stages for dep in stage.deps if not containing_path(dep, made)}
        sources = sorted(inputs | {stage.file for stage in stages})
        return Graph(
            deps=bundle.deps,
            files=files(bundle.deps),
            params=sorted(key for keys in bundle.params for key in keys),
            earlier_params=[key for stage in earlier for keys in stage.params for key in keys],
            earlier_deps=[dep for stage in earlier for dep in stage.deps],
            sources=sources,
            source_files=files(sources),
            skipped=sorted({each for path in sources for each in repo.skipped(path)}),
            added={out: each.file for each in stages if not each.has_command for out in each.outs},
            added_md5={path: md5 for stage in stages for path, md5 in stage.added_md5.items()},
            made=made,
            users=repo.consumers(BUNDLE_FOLDER),
        )


def warn_of_untracked_input(project: Project, sources: Iterable[str]) -> None:
    """Inside a stage: DVC would skip it next time, though its input had changed."""
    stage = os.environ["DVC_STAGE"]
    with dvc_internals.open_repo(project.dvc_folder, project.root / PARAMS) as repo:
        source = next((each for each in sources if not repo.notices(stage, each)), None)
    if source is None:
        return
    fix = (
        "add it to the deps of"
        if (project.root / source).exists()
        else "set always_changed: true in"
    )
    logger.warning(
        f"dvc repro will not notice a change to the input {source}; {fix} the stage {stage} in "
        "dvc.yaml"
    )


def containing_path(path: str, folders: Iterable[str]) -> str | None:
    """The first of `folders` that is `path`, or has it inside."""
    return next((each for each in folders if f"{path}/".startswith(f"{each}/")), None)


def pick_params(document: yaml_reader.Document, keys: list[str]) -> dict[str, JsonValue]:
    """The values of dotted keys in params.yaml."""
    picked = {}
    for key in keys:
        value = document.data
        for part in key.split("."):
            if not isinstance(value, dict) or part not in value:
                raise UsageError(f'{PARAMS} has no "{key}", which the bundle stage lists; add it')
            value = value[part]
        picked[key] = value
    return picked


def bundled_params(project: Project, keys: list[str]) -> dict[str, JsonValue]:
    return pick_params(yaml_reader.load(project.root / PARAMS, PARAMS), keys) if keys else {}


def locked_md5(project: Project, output: Path) -> str | None:
    if not (project.root / "dvc.lock").exists():
        return None
    lock: Any = yaml_reader.load(project.root / "dvc.lock", "dvc.lock").data
    for stage in lock.get("stages", {}).values():
        for out in stage.get("outs", []):
            if (project.root / out["path"]).resolve() == output.resolve():
                return str(out.get("md5"))
    return None


def run_dvc(root: Path, *arguments: str, failure: type[PinfoldError] = UsageError) -> None:
    """Run a DVC command, showing only what Pinfold's own stages have to say."""
    git.expand_index(root)
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    # DVC runs stages in $SHELL, whose start-up files could put another Pinfold first.
    ours = {"PATH": search_path, "SHELL": "/bin/sh", "DVC_NO_ANALYTICS": "1"}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "dvc", "--wait-for-lock", *arguments],
        cwd=root,
        env=_PLAIN_S3 | dict(os.environ) | ours,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    with process, _terminate_on_interrupt(process.pid):
        errors: list[str] = []
        for line in process.stderr or ():
            if errors or line.startswith((_ERROR_PREFIX, "ERROR: ")):
                errors.append(line)
            elif line.strip() and not line.startswith("WARNING: "):
                print(line, end="", file=sys.stderr)
    if process.returncode:
        raise _parse_error("".join(errors).strip(), arguments[0], failure)


@contextmanager
def _terminate_on_interrupt(pid: int) -> Iterator[None]:
    # DVC passes no signal on to its stage's command.
    try:
        yield
    except BaseException:
        with suppress(psutil.NoSuchProcess):
            for each in [process := psutil.Process(pid), *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.terminate()
        raise


def _parse_error(errors: str, command: str, failure: type[PinfoldError]) -> PinfoldError:
    ours, _, theirs = f"\n{errors}".partition("\nERROR: ")
    if ours:
        kind = ServiceError if f"exited with {ServiceError.exit_status}" in theirs else UsageError
        return kind(ours.strip().removeprefix(_ERROR_PREFIX))
    return failure(f"dvc {command} failed: {theirs}")


def init_repository(root: Path, remote: str | None = None, endpoint_url: str | None = None) -> None:
    top = git.repository_root(root)
    if top is None or git.is_ignored(root):
        git.run(root, "init", "-q")
        top = root
    if new := not (root / ".dvc").exists():
        run_dvc(root, "init", "-q", *([] if top.samefile(root) else ["--subdir"]))
    elif not remote:
        return
    with dvc_internals.edit_config(root / ".dvc") as config:
        if new:
            config["core"] |= {"analytics": False, "check_update": False}
        elif "remote" in config["core"] or "storage" in config["remote"]:
            raise UsageError(".dvc/config has its remote already; leave out --remote")
        if remote:
            config["core"]["remote"] = "storage"
            config["remote"]["storage"] = {"url": remote}
        if endpoint_url:
            config["remote"]["storage"]["endpointurl"] = endpoint_url
