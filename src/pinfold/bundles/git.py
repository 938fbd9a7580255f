"""What Pinfold asks of git. Nothing here needs a branch, a full history or an identity."""

import os
import subprocess
from collections.abc import Collection
from pathlib import Path

from pinfold.errors import UsageError

_STAND_IN = {"user.name": "Pinfold", "user.email": "pinfold@localhost"}
_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def _attempt(folder: Path, *arguments: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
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


def ask(folder: Path, *arguments: str) -> str | None:
    """What git prints, or None where it fails."""
    done = _attempt(folder, *arguments)
    return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def run(folder: Path, *arguments: str, **variables: str) -> str:
    done = _attempt(folder, *arguments, **variables)
    if done.returncode:
        raise UsageError(f"git failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def commit_of(folder: Path, revision: str = "HEAD") -> str | None:
    return ask(folder, "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def top(folder: Path) -> Path | None:
    found = ask(folder, "rev-parse", "--show-toplevel")
    return Path(found) if found else None


def changed(folder: Path, paths: Collection[str]) -> bool:
    """Whether anything under `paths` is modified, deleted or new since HEAD."""
    return bool(run(folder, "status", "--porcelain", "--untracked-files=all", "--", *paths))


def tracked(folder: Path, paths: Collection[str]) -> set[str]:
    return set(run(folder, "ls-files", "-z", "--", *paths).split("\0"))


def text_at(folder: Path, commit: str, path: str) -> str | None:
    return ask(folder, "show", f"{commit}:./{path}")


def export(folder: Path, commit: str, target: Path) -> Path:
    """Write the commit's whole tree to a new repository, and return where `folder` is in it."""
    target.mkdir(parents=True)
    # An index of its own keeps this apart from the user's, and ignores `export-ignore`.
    index = {"GIT_INDEX_FILE": str(target.with_suffix(".index"))}
    start = top(folder) or folder
    run(start, "read-tree", commit, **index)
    run(start, "checkout-index", "--all", f"--prefix={target}/", **index)
    run(target, "init", "-q")
    return target / run(folder, "rev-parse", "--show-prefix")


def as_someone(folder: Path) -> list[str]:
    """Options that give git an identity where the user has set none."""
    unset = [key for key in _STAND_IN if not ask(folder, "config", key)]
    return [word for key in unset for word in ("-c", f"{key}={_STAND_IN[key]}")]


def commit_all(folder: Path, message: str) -> None:
    run(folder, "add", "--", ".")
    run(folder, *as_someone(folder), "commit", "-q", "-m", message, "--", ".")
