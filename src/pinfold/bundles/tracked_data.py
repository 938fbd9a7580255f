"""Bringing what `dvc add` keeps up to date before a build.

`dvc repro` takes whatever is on disk for the truth, and rewrites the .dvc file to match. After a
`git pull` or `git checkout` that would undo the version that git has just brought.
"""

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
    if behind := [file for path, file in graph.added.items() if _is_behind(project, graph, path)]:
        logger.info(f"Checking out {', '.join(behind)}")
        # Forced, since DVC would ask before it deletes a file. Each is known to be in its cache.
        command = "pull" if project.remote else "checkout"
        dvc_pipeline.run_dvc(project.root, command, "--force", *behind)
        graph = dvc_pipeline.read_graph(project, graph.output)
    return graph


def _is_folder(md5: str) -> bool:
    return md5.endswith(".dir")


def _is_behind(project: Project, graph: Graph, output: str) -> bool:
    """A file is stale if it is older than its .dvc file, and a version that DVC has kept."""
    root, dvc_file = project.root, graph.added[output]
    if not (root / output).exists():
        return True
    wanted = {path: md5 for path, md5 in graph.added_md5.items() if containing_path(path, [output])}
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
