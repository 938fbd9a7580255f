"""Importing a bundle's code. Two versions of a project's code cannot share a process."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from pinfold import secrets
from pinfold.artifacts import import_guard
from pinfold.errors import PinfoldError, UsageError, suggest

_root: Path | None = None
_permanent = False


def activate(root: Path, *, permanent: bool = False) -> None:
    """Make `root` the place where this process finds the project's modules and relative paths.

    After a `permanent` call, others do nothing: the process serves bundles with that same code.
    """
    global _root, _permanent
    if _permanent:
        return
    import_guard.ImportGuard(root).install()
    secrets.declare(root)
    sys.dont_write_bytecode = True
    os.chdir(root)
    _root, _permanent = root, permanent


def release() -> None:
    """Let a working tree's modules be imported again, as an eval's judges are."""
    if not _permanent:
        import_guard.uninstall()


def active_root() -> Path | None:
    return _root


def describe_error(error: BaseException) -> str:
    """An exception in one line, led by the last place in the project's own code that it passed."""
    if isinstance(error, SyntaxError) and error.filename:
        frames, text = [(error.filename, error.lineno)], error.msg
    else:
        stack = traceback.extract_tb(error.__traceback__)
        frames, text = [(each.filename, each.lineno) for each in stack], str(error)
    what = text if isinstance(error, PinfoldError) else f"{type(error).__name__}: {text}"
    what = what.removesuffix(": ")
    if _root:
        what = what.replace(f"{_root}/", "")
        for filename, line in reversed(frames):
            if Path(filename).is_relative_to(_root):
                return f"{Path(filename).relative_to(_root)}:{line}: {what}"
    return what


def import_module(name: str, where: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except import_guard.UnpinnedModule as error:
        described = describe_error(error)
        raise UsageError(f"{where}: {error}" if described == str(error) else described) from None
    except ModuleNotFoundError as error:
        advice = "install it, or add its folder to the deps of the bundle stage in dvc.yaml"
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f'{where}: there is no module "{name}"; {advice}') from None
        raise UsageError(f"{describe_error(error)}; {advice}") from None
    except (Exception, SystemExit) as error:
        raise UsageError(describe_error(error)) from None


def resolve(reference: str, where: str) -> Any:
    """The object that `package.module:name` means."""
    module_name, _, name = reference.partition(":")
    found = import_module(module_name, where)
    if not hasattr(found, name):
        known = [each for each in vars(found) if not each.startswith("_")]
        raise UsageError(f'{where}: {module_name} has no "{name}"; {suggest(name, known)}')
    return getattr(found, name)
