"""The project's DVC pipeline: reading what its stages depend on, and running DVC's commands."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, JsonValue

from pinfold import files, yaml_reader
from pinfold.artifacts.catalog import path_of, paths_by_name
from pinfold.bundles import dvc_internals, git, pipeline_edits
from pinfold.bundles.bundle_stages import BundleStages, owner_of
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
    """A bundle stage and all that is upstream of it. Paths are relative to the project."""

    output: str = BUNDLE_FOLDER
    bundle_stages: BundleStages = BundleStages()
    """All that the project has, this one among them."""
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

    @property
    def stage(self) -> str:
        return self.made[self.output]

    def indexes(self, root: Path) -> list[str]:
        """The names of the project's indexes that belong in this bundle."""
        names = paths_by_name(root, "index-spec")
        return [name for name in names if containing_path(path_of("index", name), self.deps)]


def _open(project: Project) -> AbstractContextManager[dvc_internals.DvcRepo]:
    # Parsed here first, for clearer syntax errors than DVC's.
    yaml_reader.load(project.root / "dvc.yaml", "dvc.yaml")
    if (project.root / PARAMS).exists():
        yaml_reader.load(project.root / PARAMS, PARAMS)
    return dvc_internals.open_repo(project.dvc_folder, project.root / PARAMS)


def read_stages(project: Project) -> list[dvc_internals.DvcStage]:
    with _open(project) as repo:
        return repo.stages()


def read_bundle_stages(project: Project) -> BundleStages:
    return BundleStages.among(read_stages(project))


def read_graph(project: Project, output: str = BUNDLE_FOLDER) -> Graph:
    def bundled(paths: list[str]) -> list[str]:
        found = {file for path in paths for file in repo.files(path)}
        return sorted(file for file in found if not file.endswith(_BOOKKEEPING))

    with _open(project) as repo:
        if not (stages := repo.upstream(output)):
            raise UsageError(
                f"dvc.yaml: no stage has the output {output}; add one with the command: "
                f"{build_command(output)}"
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
            output=output,
            bundle_stages=BundleStages.among(repo.stages()),
            deps=bundle.deps,
            files=bundled(bundle.deps),
            params=sorted(key for keys in bundle.params for key in keys),
            earlier_params=[key for stage in earlier for keys in stage.params for key in keys],
            earlier_deps=[dep for stage in earlier for dep in stage.deps],
            sources=sources,
            source_files=bundled(sources),
            skipped=sorted({each for path in sources for each in repo.skipped(path)}),
            added={out: each.file for each in stages if not each.has_command for out in each.outs},
            added_md5={path: md5 for stage in stages for path, md5 in stage.added_md5.items()},
            made=made,
            users=repo.consumers(output),
        )


def build_command(output: str) -> str:
    return f"pinfold build bundle {owner_of(output) or ''}".strip()


def first_unwatched(project: Project, places: Iterable[str]) -> str | None:
    """Inside a stage: a path or URL whose change would not make DVC execute this stage again."""
    with _open(project) as repo:
        stage = os.environ["DVC_STAGE"]
        return next((each for each in places if not repo.notices(stage, each)), None)


def warn_of_untracked_input(project: Project, sources: Iterable[str]) -> None:
    """Inside a stage: DVC would skip it next time, though its input had changed.

    No dep can stand for an input that is no file. A warning would not do either, since a skipped
    stage prints none. So that stage is made to execute every time.
    """
    if (source := first_unwatched(project, sources)) is None:
        return
    stage, file = os.environ["DVC_STAGE"].rpartition(":")[2], project.root / "dvc.yaml"
    unseen = f"dvc repro will not notice a change to the input {source}"
    if not _is_no_file(project, source):
        logger.warning(f"{unseen}; add it to the deps of the stage {stage} in dvc.yaml")
        return
    edited = pipeline_edits.set_always_changed(file.read_bytes().decode(), stage)
    if edited is None:
        raise UsageError(f"{unseen}; set always_changed: true in the stage {stage} in dvc.yaml")
    with files.atomic_write(file.resolve()) as draft:
        draft.write_bytes(edited.encode())
        shutil.copymode(file, draft)
    logger.warning(
        f"DVC cannot watch the input {source}, so the stage {stage} in dvc.yaml now has "
        "always_changed: true; commit that"
    )


def _is_no_file(project: Project, source: str) -> bool:
    """As a function, `db:`, `results:`, `run:` or a URL is not, nor a path with a time in it."""
    return (":" in source or "{scheduled" in source) and not (project.root / source).exists()


def input_dep_problem(project: Project, flows: Iterable[str]) -> str | None:
    """Where a stage lists a flow's input as a dep, and DVC would fail to find that file."""
    inputs = {}
    for flow in flows:
        with suppress(UsageError):  # Its run says so.
            source = project.section(flow).run.input
            if source and "://" not in source and _is_no_file(project, source):
                inputs[source] = flow
    for stage in read_stages(project) if inputs else ():
        for source in inputs.keys() & stage.deps:
            return (
                f"dvc.yaml: dvc repro cannot execute the stage {stage.name}, since its dep "
                f"{source} is no file; take the input out of its deps, and list "
                f"{inputs[source]}.run.input in its params"
            )
    return None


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
