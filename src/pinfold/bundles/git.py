"""Running git. Nothing here needs a branch, a full history or an identity."""

import os
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pinfold.errors import UsageError

_DEFAULT_IDENTITY = {"user.name": "Pinfold", "user.email": "pinfold@localhost"}
_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_BATCH_SIZE = 500
_PLAIN_INDEX = ("-c", "index.sparse=false", "-c", "core.splitIndex=false")
_WHOLE_TREE = (*_PLAIN_INDEX, "-c", "core.sparseCheckout=false", "-c", "core.symlinks=true")

LINK, SUBMODULE = "120000", "160000"
"""The modes of an entry that is no file."""


class GitEntry(NamedTuple):
    path: str
    mode: str
    id: str
    sparse: bool = False
    """A sparse checkout leaves it out of the working tree."""


def _execute(folder: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
    # A git hook exports the locators, and they would point every command at its repository.
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATORS}
    try:
        return subprocess.run(
            ["git", "--literal-pathspecs", "--no-optional-locks", *arguments],
            cwd=folder,
            env=inherited | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise UsageError("git is not installed; install it and try again") from None


def try_run(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None where it fails."""
    done = _execute(folder, *arguments)
    return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def run(folder: Path, *arguments: str, **variables: str) -> str:
    done = _execute(folder, *arguments, **variables)
    if done.returncode:
        raise UsageError(f"git failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def commit_of(folder: Path, revision: str = "HEAD") -> str | None:
    commit = f"{revision}^{{commit}}"
    return try_run(folder, "rev-parse", "-q", "--verify", "--end-of-options", commit)


def repository_root(folder: Path) -> Path | None:
    found = try_run(folder, "rev-parse", "--show-toplevel")
    return Path(found) if found else None


def is_ignored(folder: Path) -> bool:
    # This command refuses literal pathspecs.
    return try_run(folder, "--no-literal-pathspecs", "check-ignore", "-q", ".") is not None


def index_entries(folder: Path) -> Iterator[GitEntry]:
    for (tag, mode, blob, _), path in _listing(folder, "ls-files", "-z", "--stage", "-t"):
        yield GitEntry(path, mode, blob, sparse=tag == "S")


def tree_entries(folder: Path, commit: str, paths: Collection[str] = ()) -> Iterator[GitEntry]:
    for (mode, _, blob), path in _listing(folder, "ls-tree", "-r", "-z", commit, "--", *paths):
        yield GitEntry(path, mode, blob)


def _listing(folder: Path, *arguments: str) -> Iterator[tuple[list[str], str]]:
    for entry in filter(None, (try_run(folder, *arguments) or "").split("\0")):
        about, _, path = entry.partition("\t")
        yield about.split(), path


def holds(file: Path, blob: str) -> bool:
    return file.is_file() and blob == try_run(
        file.parent, "hash-object", "--no-filters", "--", file.name
    )


def expand_index(folder: Path) -> None:
    """DVC cannot read a sparse or split index. Git compacts it again when it next writes it."""
    settings = try_run(folder, "config", "--bool", "--get-regexp", r"index\.sparse|\.splitindex")
    if "true" in (settings or "").split():
        run(folder, *_PLAIN_INDEX, "update-index", "--force-write-index")


def blobs_at(folder: Path, commit: str, paths: Collection[str]) -> dict[str, str]:
    """The id of each file that the commit has under `paths`, or that its submodules have."""
    entries = {entry.path: entry for entry in tree_entries(folder, commit, paths)}
    blobs = {path: entry.id for path, entry in entries.items() if entry.mode != SUBMODULE}
    checked_out = {inner for path in paths if (inner := _submodule_of(folder, path))}
    for inner in checked_out | {path for path in entries if (folder / path / ".git").exists()}:
        within = [path.removeprefix(f"{inner}/") for path in paths if path.startswith(f"{inner}/")]
        if pinned := try_run(folder, "rev-parse", "-q", "--verify", f"{commit}:./{inner}"):
            found = blobs_at(folder / inner, pinned, within or ["."])
            blobs |= {f"{inner}/{path}": blob for path, blob in found.items()}
    return blobs


def _submodule_of(folder: Path, path: str) -> str | None:
    inside = (each for each in reversed(Path(path).parents) if each.name not in ("", ".."))
    return next((each.as_posix() for each in inside if (folder / each / ".git").exists()), None)


def matches_commit(folder: Path, commit: str, paths: Sequence[str]) -> bool:
    """Whether each file has the bytes that a checkout of the commit would give it.

    `git status` cannot say: it trusts sizes and times, and overlooks line endings.
    """
    for batch in _batches(paths):
        committed = blobs_at(folder, commit, batch)
        current = run(folder, "hash-object", "--no-filters", "--", *batch).split()
        for path, blob in zip(batch, current, strict=True):
            if committed.get(path) != blob and not _matches_checkout(folder, commit, path):
                return False
    return True


def _matches_checkout(folder: Path, commit: str, path: str) -> bool:
    """The slow check, which follows links and applies filters."""
    file = (folder / path).resolve()
    path = os.path.relpath(file, folder.resolve())
    if inner := _submodule_of(folder, path):
        pinned = try_run(folder, "rev-parse", "-q", "--verify", f"{commit}:./{inner}") or ""
        return bool(pinned) and _matches_checkout(folder / inner, pinned, str(file))
    done = _execute(folder, "cat-file", "--filters", f"{commit}:./{path}")
    return not done.returncode and done.stdout == file.read_bytes()


def uncommitted(folder: Path, paths: Collection[str]) -> list[str]:
    """The paths that differ from HEAD or are new, except ignored ones and those outside git."""
    return [path for path in paths if try_run(folder, "status", "--porcelain", "--", path)]


def text_at(folder: Path, commit: str, path: str) -> str | None:
    return try_run(folder, "show", f"{commit}:./{path}")


def export(folder: Path, commit: str, target: Path) -> Path:
    """Write the commit's whole tree to a new repository, and return where `folder` is in it."""
    target.mkdir(parents=True)
    index = target.with_suffix(".index")
    absent = list(_write_tree(repository_root(folder) or folder, commit, target, index))
    run(target, "init", "-q")
    # As in a fresh clone, so that the build refuses those that it needs, and only those.
    for submodule, pinned in absent:
        path = submodule.relative_to(target).as_posix()
        run(target, "update-index", "--add", "--cacheinfo", SUBMODULE, pinned, path)
    return target / run(folder, "rev-parse", "--show-prefix")


def _write_tree(top: Path, commit: str, target: Path, index: Path) -> Iterator[tuple[Path, str]]:
    """Write a commit with its submodules. Yields the place and commit of each that is not here."""
    # An index of its own keeps this apart from the user's, and ignores `export-ignore`.
    own = {"GIT_INDEX_FILE": str(index)}
    index.unlink(missing_ok=True)
    run(top, *_WHOLE_TREE, "read-tree", commit, **own)
    run(top, *_WHOLE_TREE, "checkout-index", "--all", f"--prefix={target}/", **own)
    for path, mode, pinned, _ in tree_entries(top, commit):
        if mode != SUBMODULE:
            continue
        if (top / path / ".git").exists() and commit_of(top / path, pinned):
            yield from _write_tree(top / path, pinned, target / path, index)
        else:
            yield target / path, pinned


def not_ignored(folder: Path, paths: Collection[str]) -> list[str]:
    tracked_or_new = ("--cached", "--others", "--exclude-standard")
    listed = run(folder, "ls-files", "-z", *tracked_or_new, "--", *paths)
    return [path for path in listed.split("\0") if path]


def commit_all(folder: Path, message: str, paths: Collection[str] = (".",)) -> None:
    run(folder, "add", "--", *paths)
    run(folder, *_identity(folder), "commit", "-q", "-m", message, "--", *paths)


def _identity(folder: Path) -> list[str]:
    unset = [key for key in _DEFAULT_IDENTITY if not try_run(folder, "config", key)]
    return [word for key in unset for word in ("-c", f"{key}={_DEFAULT_IDENTITY[key]}")]


def _batches(words: Sequence[str]) -> Iterator[Sequence[str]]:
    return (words[start : start + _BATCH_SIZE] for start in range(0, len(words), _BATCH_SIZE))


def blob_ids(folder: Path, files: Sequence[Path], *, write: bool = False) -> list[str]:
    """Of the files' very bytes. `write` also stores them in the repository."""
    command = ["hash-object", "--no-filters", *(["-w"] if write else []), "--"]
    batches = _batches(list(map(str, files)))
    return [blob for batch in batches for blob in run(folder, *command, *batch).split()]


def ignored(folder: Path, paths: Iterable[str]) -> set[str]:
    """Those that the working tree's rules ignore, whether or not they exist."""
    found: set[str] = set()
    for path in paths:
        # One at a time, since git gives up on all at a path that is beyond a link.
        command = ["--no-literal-pathspecs", "check-ignore", "-q", "--", f"./{path}"]
        found |= {path} if try_run(folder, *command) is not None else set()
    return found


def filtered(folder: Path, paths: Sequence[str]) -> set[str]:
    """Those that the working tree's attributes put through a filter, such as Git LFS."""
    found = set()
    for batch in _batches(paths):
        values = run(folder, "check-attr", "-z", "filter", "--", *batch).split("\0")[2::3]
        pairs = zip(batch, values, strict=True)
        found |= {path for path, value in pairs if value not in ("unspecified", "unset")}
    return found


def commit_changes(
    top: Path, parent: str | None, changes: Mapping[str, Path | None], message: str, index: Path
) -> str:
    """Commit these files over the parent's, on no branch. None deletes a path.

    An index of its own leaves the user's index and working tree as they are.
    """

    def on_index(*arguments: str) -> str:
        return run(top, *_WHOLE_TREE, *arguments, GIT_INDEX_FILE=str(index))

    on_index("read-tree", parent or "--empty")
    for batch in _batches([path for path, file in changes.items() if file is None]):
        on_index("update-index", "--force-remove", "--", *batch)
    files = {path: file for path, file in changes.items() if file}
    blobs = blob_ids(top, list(files.values()), write=True)
    entries = [f"100644,{blob},{path}" for path, blob in zip(files, blobs, strict=True)]
    for batch in _batches(entries):
        words = [word for entry in batch for word in ("--cacheinfo", entry)]
        on_index("update-index", "--add", "--replace", *words)
    parents = ["-p", parent] if parent else []
    return run(top, *_identity(top), "commit-tree", *parents, "-m", message, on_index("write-tree"))
