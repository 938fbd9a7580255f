"""Pinfold's exceptions, each with its exit status, and helpers for their messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class PinfoldError(Exception):
    """A failure whose message says what happened, where, and what to do next."""

    exit_status = 1


class UsageError(PinfoldError):
    """Bad usage, configuration or input: the user can fix it."""

    exit_status = 2


class ServiceError(PinfoldError):
    """An outside service failed: the store, a model's provider, the Prefect server."""

    exit_status = 4


class DamageError(PinfoldError):
    """Stored data is missing, or does not match its hash."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for an unknown name: the closest known name, or else a list of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f'did you mean "{close[0]}"?'
    if not names:
        return "there are none"
    return f"choose from: {', '.join(names[:20])}{', …' if len(names) > 20 else ''}"


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f'{purpose} needs Pinfold\'s "{extra}" extra. Install Pinfold again from the same '
            f'source with it; in a clone of Pinfold that is: pip install ".[{extra}]"'
        ) from error
