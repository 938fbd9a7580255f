"""From a working tree or a commit to a private copy of its bundle, building only what is stale."""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
from pydantic import BaseModel, ValidationError

from pinfold import files, hashes, retrieval, yaml_reader
from pinfold.artifacts.catalog import index_specs, path_of
from pinfold.bundles import (
    dvc_internals,
    dvc_pipeline,
    git,
    pipeline_edits,
    placeholders,
    tracked_data,
)
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.dvc_pipeline import Graph
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.log import logger
from pinfold.records.encoding import dumps

_SMALL_BYTES = 4 << 20
"""Up to this size a source is known by its content. DVC goes by size and time, and can be wrong."""
_MAX_BUILDS = 3


class Origin(NamedTuple):
    commit: str | None
    dirty: bool


class _Stamp(BaseModel):
    """The last build, so that a run with nothing stale need not start DVC at all."""

    graph: Graph
    fingerprint: str
    pushed_to: str | None = None


def pin(
    project: Project,
    target: Path,
    *,
    flow: str | None = None,
    output: str | None = None,
    push: bool = True,
) -> tuple[Bundle, Origin]:
    """Bring a bundle up to date, push it to the DVC remote, and copy it to `target`.

    Where the project has several bundle stages, a flow or a stage's output says which.
    """
    if dvc_pipeline.inside_stage():
        return _pin_inside_stage(project, _read_graph(project, flow, output), target, flow)
    with _build_lock(project):
        stamp = _read_stamp(project, flow, output)
        bundle = _copy_built(project, stamp.graph.output, target) if stamp else None
        if stamp is None or bundle is None:
            stamp, bundle = _build(project, _read_graph(project, flow, output), target)
        stamp.graph.bundle_stages.check_built(flow, bundle.manifest.flows)
        origin = _origin(project, stamp.graph, bundle)
        remote = project.remote
        if push and remote and stamp.pushed_to != remote.url:
            logger.info(f"Pushing to {remote.url}")
            # Stages that use the bundle too, or a clone's `dvc pull` would miss their outputs.
            graph = stamp.graph
            targets = sorted({*graph.added.values(), *graph.made.values(), *graph.users})
            dvc_pipeline.run_dvc(project.root, "push", *targets, failure=ServiceError)
            _save_stamp(project, stamp.model_copy(update={"pushed_to": remote.url}))
        return bundle, origin


def export(
    project: Project, revision: str, folder: Path, flow: str | None = None
) -> tuple[Project, str]:
    """The project as of a commit, in `folder`, with the working tree's DVC cache and remote."""
    commit = git.commit_of(project.root, revision)
    if commit is None:
        raise UsageError(
            f'"{revision}" is no commit or tag here; in a shallow clone, git fetch it first'
        )
    past = Project(git.export(project.root, commit, folder))
    if not (past.root / "dvc.yaml").exists():
        raise UsageError(f"{revision} has no dvc.yaml, so it has no bundle; name a later commit")
    _share_config(project, past)
    if (past.root / "dvc.lock").exists() or any(past.root.rglob("?*.dvc")):
        # What cannot be fetched is built instead, and the build reports a missing source.
        with suppress(UsageError):
            dvc_pipeline.run_dvc(
                past.root, "pull" if project.remote else "checkout", "--allow-missing"
            )
    if any(each.mode == git.LINK for each in git.tree_entries(project.root, commit)):
        stages = dvc_pipeline.read_bundle_stages(past)
        for output in [stages.choose(flow)] if flow else stages.outputs:
            graph = dvc_pipeline.read_graph(past, output)
            placeholders.refuse_outside_links(past.root, graph, folder)
    return past, commit


def _share_config(project: Project, past: Project) -> None:
    with dvc_internals.edit_config(past.dvc_folder, "local") as local:
        own_cache = project.dvc_folder / "cache"
        local["cache"] = {"dir": str(project.dvc_config["cache"].get("dir", own_cache))}
        local["core"] = {"site_cache_dir": str(past.dvc_folder / "tmp" / "site")}
        if remote := project.remote:
            local["core"]["remote"] = "current"
            local["remote"] = {"current": {"url": remote.url, **remote.options}}


def _build_lock(project: Project) -> AbstractContextManager[object]:
    lock = filelock.FileLock(project.dvc_folder / "tmp" / "pinfold.lock")
    try:
        return lock.acquire(timeout=2)
    except filelock.Timeout:
        logger.info("Waiting for another build in this checkout")
        return lock.acquire()


def _read_graph(project: Project, flow: str | None, output: str | None) -> Graph:
    output = output or dvc_pipeline.read_bundle_stages(project).choose(flow)
    return dvc_pipeline.read_graph(project, output)


def _pin_inside_stage(
    project: Project, graph: Graph, target: Path, flow: str | None
) -> tuple[Bundle, Origin]:
    """Use the bundle that DVC has just built, since DVC is locked during a stage."""
    output = graph.output
    if graph.bundle_stages.owners and dvc_pipeline.first_unwatched(project, [output]):
        raise UsageError(
            f"dvc repro would not notice a change to this flow; add {output} to the deps of the "
            f"stage {os.environ['DVC_STAGE']} in dvc.yaml"
        )
    stale = _stale_stage(project, graph)
    if stale or (bundle := _copy_built(project, output, target)) is None:
        raise UsageError(
            f"{output} does not match its sources, though DVC saw no change; "
            f"rebuild it: dvc repro --force {graph.stage}"
        )
    graph.bundle_stages.check_built(flow, bundle.manifest.flows)
    return bundle, _origin(project, graph, bundle)


def _build(project: Project, graph: Graph, target: Path) -> tuple[_Stamp, Bundle]:
    logger.info("Building the bundle")
    graph, output = tracked_data.refresh(project, graph), graph.output
    # Before DVC runs a stage on one, or finds an earlier build up to date.
    placeholders.refuse_placeholders(project.root, graph)
    last = graph.stage
    command = ["repro", last]
    for _ in range(_MAX_BUILDS):
        dvc_pipeline.run_dvc(project.root, *command)
        # Taken first, so that an edit from here on leaves the stamp out of date, never wrong.
        fingerprint = _fingerprint(project, graph)
        graph, before = dvc_pipeline.read_graph(project, output), graph
        stale = _stale_stage(project, graph)
        if not stale and (bundle := _copy_built(project, output, target)):
            stamp = _Stamp(graph=graph, fingerprint=fingerprint)
            if graph.sources == before.sources:
                _save_stamp(project, stamp)
            return stamp, bundle
        again = [stale] if stale not in ("", last) else []
        command = ["repro", "--force", "--single-item", *again, last]
    raise UsageError("the sources kept changing while the bundle was built; try again")


def _copy_built(project: Project, output: str, target: Path) -> Bundle | None:
    try:
        return Bundle.open(project.root / output).copy(target)
    except (FileNotFoundError, DamageError):
        return None


def _stale_stage(project: Project, graph: Graph) -> str:
    """The stage whose output does not follow from the sources' bytes, whatever DVC says."""
    root = project.root
    for name, spec in index_specs(root, graph.indexes(root)).items():
        if output := dvc_pipeline.containing_path(path_of("index", name), graph.made):
            wanted = retrieval.fingerprint(spec, root)
            with suppress(DamageError):
                if retrieval.Index(root / path_of("index", name)).fingerprint == wanted:
                    continue
            return graph.made[output]
    try:
        manifest = Bundle.open(root / graph.output).manifest
        current = {path: hashes.sha256_chunks(hashes.chunks(root / path)) for path in graph.files}
    except (FileNotFoundError, DamageError):
        return graph.stage
    copied = {file.path: file.sha256 for file in manifest.files if not file.is_frozen}
    params = dvc_pipeline.bundled_params(project, graph.params)
    fresh = copied == current and dumps(params) == dumps(manifest.params)
    return "" if fresh else graph.stage


def _fingerprint(project: Project, graph: Graph) -> str:
    def mark(file: Path) -> str:
        stat = file.stat()
        if stat.st_size <= _SMALL_BYTES:
            return hashes.sha256(file.read_bytes())
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"

    marks = {}
    for path in [*graph.sources, *graph.made, PARAMS, ".dvcignore", "dvc.lock"]:
        start = project.root / path
        for file in start.rglob("*") if start.is_dir() else [start]:
            if file.is_file() and "__pycache__" not in file.parts:
                marks[os.path.relpath(file, project.root)] = mark(file)
            elif file.is_symlink():
                marks[os.path.relpath(file, project.root)] = str(file.readlink())
    return hashes.digest(marks)


def _stamp_path(project: Project, name: str) -> Path:
    place = hashes.digest(os.path.relpath(project.root, project.dvc_folder))
    return project.dvc_folder / "tmp" / f"pinfold-{place}-{name}.json"


def _read_stamp(project: Project, flow: str | None, output: str | None) -> _Stamp | None:
    pattern = _stamp_path(project, "*")
    for file in pattern.parent.glob(pattern.name):
        with suppress(FileNotFoundError, ValidationError):
            stamp = _Stamp.model_validate_json(file.read_bytes())
            wanted = stamp.graph.output == (output or stamp.graph.bundle_stages.find(flow))
            if wanted and stamp.fingerprint == _fingerprint(project, stamp.graph):
                return stamp
    return None


def _save_stamp(project: Project, stamp: _Stamp) -> None:
    with files.atomic_write(_stamp_path(project, hashes.digest(stamp.graph.output))) as draft:
        draft.write_text(stamp.model_dump_json())


def _origin(project: Project, graph: Graph, bundle: Bundle) -> Origin:
    commit = git.commit_of(project.root)
    if commit is None or not _sources_as_committed(project.root, graph, commit):
        return Origin(commit, dirty=True)
    return Origin(commit, dirty=not _params_as_committed(project, graph, commit, bundle))


def _sources_as_committed(root: Path, graph: Graph, commit: str) -> bool:
    def as_added(path: str) -> bool:
        file, md5 = root / path, graph.added_md5.get(path)
        return not md5 or file.stat().st_size > _SMALL_BYTES or hashes.hash_file(file).md5 == md5

    # A .dvc file stands in git for what it keeps, and the build has brought it up to date.
    in_dvc = {
        path for path in graph.source_files if dvc_pipeline.containing_path(path, graph.added)
    }
    in_git = sorted({*graph.source_files, *graph.added.values()} - in_dvc)
    if _stages_as_committed(root, graph, commit):
        in_git = [path for path in in_git if path != "dvc.yaml"]
    committed = git.blobs_at(root, commit, graph.sources)
    return (
        all((root / path).exists() for path in [*committed, *in_git, *in_dvc])
        and git.matches_commit(root, commit, in_git)
        and all(map(as_added, in_dvc))
    )


def _stages_as_committed(root: Path, graph: Graph, commit: str) -> bool:
    """An edit to a stage that has no part in this bundle, such as another flow's, is none to it."""

    def relevant(text: str) -> object:
        data = pipeline_edits.parse(text)
        stages = {name.partition("@")[0] for name in graph.made.values()}
        return data.get("vars"), {name: data["stages"].get(name) for name in stages}

    with suppress(UsageError, AttributeError, KeyError):
        now = yaml_reader.read_text(root / "dvc.yaml", "dvc.yaml")
        return relevant(git.text_at(root, commit, "dvc.yaml") or "") == relevant(now)
    return False


def _params_as_committed(project: Project, graph: Graph, commit: str, bundle: Bundle) -> bool:
    try:
        committed = yaml_reader.parse(git.text_at(project.root, commit, PARAMS) or "", PARAMS)
        before = [
            dvc_pipeline.pick_params(committed, k) for k in (graph.params, graph.earlier_params)
        ]
        now = [bundle.manifest.params, dvc_pipeline.bundled_params(project, graph.earlier_params)]
    except UsageError:
        return False
    return dumps(before) == dumps(now)
