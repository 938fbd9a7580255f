"""Running git. Nothing here needs a branch, a full history or an identity."""

import os
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from pinfold.errors import UsageError

_DEFAULT_IDENTITY = {"user.name": "Pinfold", "user.email": "pinfold@localhost"}
_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_BATCH_SIZE = 500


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


def blobs_at(folder: Path, commit: str, paths: Collection[str]) -> dict[str, str]:
    """The id of each file that the commit has under `paths`."""
    listing = try_run(folder, "ls-tree", "-r", "-z", commit, "--", *paths) or ""
    entries = (entry.partition("\t") for entry in listing.split("\0") if entry)
    return {path: about.split()[2] for about, _, path in entries}


def matches_commit(folder: Path, commit: str, paths: Sequence[str]) -> bool:
    """Whether each file has the bytes that a checkout of the commit would give it.

    `git status` cannot say: it trusts sizes and times, and overlooks line endings.
    """
    for start in range(0, len(paths), _BATCH_SIZE):
        batch = paths[start : start + _BATCH_SIZE]
        committed = blobs_at(folder, commit, batch)
        current = run(folder, "hash-object", "--no-filters", "--", *batch).split()
        for path, blob in zip(batch, current, strict=True):
            if committed.get(path) != blob and not _matches_checkout(folder, commit, path):
                return False
    return True


def _matches_checkout(folder: Path, commit: str, path: str) -> bool:
    """The slow check, which follows links and applies filters."""
    file = (folder / path).resolve()
    name = f"{commit}:./{os.path.relpath(file, folder.resolve())}"
    done = _execute(folder, "cat-file", "--filters", name)
    return not done.returncode and done.stdout == file.read_bytes()


def uncommitted(folder: Path, paths: Collection[str]) -> list[str]:
    """The paths that differ from HEAD or are new, except ignored ones and those outside git."""
    return [path for path in paths if try_run(folder, "status", "--porcelain", "--", path)]


def text_at(folder: Path, commit: str, path: str) -> str | None:
    return try_run(folder, "show", f"{commit}:./{path}")


def export(folder: Path, commit: str, target: Path) -> Path:
    """Write the commit's whole tree to a new repository, and return where `folder` is in it."""
    target.mkdir(parents=True)
    # An index of its own keeps this apart from the user's, and ignores `export-ignore`.
    index = {"GIT_INDEX_FILE": str(target.with_suffix(".index"))}
    start = repository_root(folder) or folder
    run(start, "read-tree", commit, **index)
    run(start, "checkout-index", "--all", f"--prefix={target}/", **index)
    run(target, "init", "-q")
    return target / run(folder, "rev-parse", "--show-prefix")


def not_ignored(folder: Path, paths: Collection[str]) -> list[str]:
    tracked_or_new = ("--cached", "--others", "--exclude-standard")
    listed = run(folder, "ls-files", "-z", *tracked_or_new, "--", *paths)
    return [path for path in listed.split("\0") if path]


def commit_all(folder: Path, message: str, paths: Collection[str] = (".",)) -> None:
    unset = [key for key in _DEFAULT_IDENTITY if not try_run(folder, "config", key)]
    identity = [word for key in unset for word in ("-c", f"{key}={_DEFAULT_IDENTITY[key]}")]
    run(folder, "add", "--", *paths)
    run(folder, *identity, "commit", "-q", "-m", message, "--", *paths)
