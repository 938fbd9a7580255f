"""Refusing a source that only stands for its content, or that DVC would pass over in silence."""

import os
from collections.abc import Collection
from pathlib import Path

from pinfold.bundles import git
from pinfold.bundles.dvc_pipeline import Graph, containing_path
from pinfold.errors import UsageError

_LFS_POINTER = b"version https://git-lfs."
_LFS_POINTER_BYTES = 1024


def refuse_placeholders(root: Path, graph: Graph) -> None:
    _check_index(root, root, [path for path in graph.sources if not path.startswith("../")])
    for path in graph.skipped:
        if not (root / path).is_symlink():
            raise UsageError(
                f"{path} is a DVC repository of its own, which DVC leaves out of a dep; list the "
                "files that are needed in the stage's deps in dvc.yaml, and it in .dvcignore"
            )
        if path not in graph.sources:
            raise UsageError(
                f"{path} is a link to a folder, which DVC does not follow; list it too in the "
                "stage's deps in dvc.yaml, or leave it out in .dvcignore"
            )
    for path in graph.source_files:
        _check_file(root / path, path)


def _check_file(file: Path, path: str) -> None:
    if file.is_symlink() and not file.exists():
        raise UsageError(
            f"{path} is a link to {file.readlink()}, which does not exist; mend it or remove it"
        )
    if file.stat().st_size < _LFS_POINTER_BYTES and file.read_bytes().startswith(_LFS_POINTER):
        raise UsageError(
            f"{path} is a Git LFS pointer, not the file; fetch it: git lfs install && git lfs pull"
        )


def _check_index(root: Path, folder: Path, sources: Collection[str]) -> None:
    """What git's index has under the sources must be in the working tree."""
    for entry in git.index_entries(folder):
        file = folder / entry.path
        path = file.relative_to(root).as_posix()
        holds_a_source = entry.mode == git.SUBMODULE and any(
            containing_path(source, [path]) for source in sources
        )
        if not (holds_a_source or containing_path(path, sources)):
            continue
        if entry.sparse and not os.path.lexists(file):
            raise UsageError(
                f"{path} is outside the sparse checkout; bring it in: git sparse-checkout add "
                f"{Path(path).parent}"
            )
        if entry.mode == git.SUBMODULE and file.is_dir():
            if not any(file.iterdir()):
                raise UsageError(
                    f"{path} is a submodule whose files are not here; fetch them: "
                    "git submodule update --init --recursive"
                )
            if (file / ".git").exists():
                _check_index(root, file, sources)
        if entry.mode == git.LINK and not file.is_symlink() and git.holds(file, entry.id):
            raise UsageError(
                f"{path} is a link that git checked out as text; turn links on and restore it: "
                f"git config core.symlinks true && rm {path} && git restore {path}"
            )


def refuse_outside_links(root: Path, graph: Graph, tree: Path) -> None:
    """A commit holds a link's name alone, so its content must be in that commit's `tree` too."""
    for path in [*graph.sources, *graph.source_files]:
        if not (target := (root / path).resolve()).is_relative_to(tree.resolve()):
            raise UsageError(
                f"{path} is a link to {target}, which the commit does not hold; commit the file "
                "itself, or a relative link inside the repository"
            )
