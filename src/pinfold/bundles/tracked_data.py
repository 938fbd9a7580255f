"""Bringing what `dvc add` keeps up to date before a build or an edit.

`dvc repro` takes whatever is on disk for the truth, and rewrites the .dvc file to match. After a
`git pull` or `git checkout` that would undo the version that git has just brought.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pinfold import hashes
from pinfold.bundles import dvc_internals, dvc_pipeline
from pinfold.bundles.dvc_pipeline import Graph, containing_path
from pinfold.bundles.project import PARAMS, Project
from pinfold.errors import UsageError
from pinfold.log import logger


def refresh(project: Project, graph: Graph) -> Graph:
    """Fetch each copy that is absent or stale, and leave each edit. Returns the graph as it is."""
    unlisted = [graph.added[path] for path, md5 in graph.added_md5.items() if _is_folder(md5)]
    if unlisted and project.remote:
        with suppress(UsageError):  # If it is needed, the pull below says so.
            dvc_pipeline.run_dvc(project.root, "fetch", *unlisted)
        graph = dvc_pipeline.read_graph(project, graph.output)
    if _check_out(project, graph.added, graph.added_md5):
        graph = dvc_pipeline.read_graph(project, graph.output)
    return graph


def prepare_edit(project: Project, file: Path) -> str | None:
    """Bring a file up to date if DVC keeps it. Returns what to `dvc add` after the edit."""
    file = Path(os.path.normpath(file))

    def holder() -> dvc_internals.DvcStage | None:
        with dvc_internals.open_repo(project.dvc_folder, project.root / PARAMS) as repo:
            return repo.holder(file)

    if (stage := holder()) is None:
        return None
    path = Path(os.path.relpath(file, project.root)).as_posix()
    if stage.has_command:
        raise UsageError(
            f"{path} is an output of the stage {stage.name}, and dvc repro would undo an edit to "
            "it; use a file that no stage makes"
        )
    if project.remote and any(map(_is_folder, stage.added_md5.values())):
        dvc_pipeline.run_dvc(project.root, "fetch", stage.file)
        stage = holder() or stage
    output = next(each for each in stage.outs if containing_path(path, [each]))
    _check_out(project, {output: stage.file}, stage.added_md5)
    return output


def _check_out(project: Project, added: Mapping[str, str], md5s: Mapping[str, str]) -> bool:
    """`added` has each output's .dvc file. Returns whether any was absent or stale."""
    if behind := [file for path, file in added.items() if _is_behind(project, path, file, md5s)]:
        logger.info(f"Checking out {', '.join(behind)}")
        # Forced, since DVC would ask before it deletes a file. Each is known to be in its cache.
        command = "pull" if project.remote else "checkout"
        dvc_pipeline.run_dvc(project.root, command, "--force", *behind)
    return bool(behind)


def _is_folder(md5: str) -> bool:
    return md5.endswith(".dir")


def _is_behind(project: Project, output: str, dvc_file: str, md5s: Mapping[str, str]) -> bool:
    """A file is stale if it is older than its .dvc file, and a version that DVC has kept."""
    root = project.root
    if not (root / output).exists():
        return True
    wanted = {path: md5 for path, md5 in md5s.items() if containing_path(path, [output])}
    if not wanted:
        return False  # It has a hash of DVC 2, or none.
    named_at = (root / dvc_file).stat().st_mtime_ns
    with dvc_internals.open_repo(project.dvc_folder, root / PARAMS) as repo:
        found = {path: hashes.hash_file(root / path).md5 for path in repo.files(output)}
        differing = [path for path in sorted(wanted | found) if wanted.get(path) != found.get(path)]
        stale = [
            path
            for path in differing
            if _nearest(root / path).lstat().st_mtime_ns <= named_at
            and (path not in found or repo.is_cached(found[path]))
        ]
    edited = [path for path in differing if path not in stale]
    overtaken = [path for path in edited if _nearest(root / path).lstat().st_ctime_ns < named_at]
    if edited and (stale or overtaken):
        raise UsageError(
            f"{edited[0]} is edited, but {dvc_file} has changed since this copy was checked out; "
            f"take its version with: dvc {'pull' if project.remote else 'checkout'} --force "
            f"{dvc_file}, or keep yours with: dvc add {output}"
        )
    return bool(stale)


def _nearest(file: Path) -> Path:
    """The file, or for one that is absent, the folder whose time tells when it could have gone."""
    return next(each for each in (file, *file.parents) if each.exists())
