"""Pinfold's one context variable: how a call from project code finds the run that it is part of.

Pinfold's own code is passed what it needs. This is for the public functions that take no such
argument, like `pinfold.now()` and `agent(name).map`. Each reader checks the type of its field.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Scope:
    run: object = None
    """The `RunContext`, in a flow's own code."""
    tape: object = None
    """The `Tape` that records calls. None inside a call that is being recorded as a whole."""
    agent: object = None
    """The `FunctionAgent`, in an agent's own function."""
    action: object = None
    """The `ActionContext`, in an action and in its key, check and undo."""
    seal: object = None
    """The `Seal` that watches the project's connections."""
    recorded: bool = False
    """Inside a call that is being recorded, which a replay does not make."""
    question: str | None = None
    """Inside such a call, its id among the run's questions."""


OUTSIDE = Scope()
_current = ContextVar("pinfold", default=OUTSIDE)
_running_flows: set[object] = set()


def current() -> Scope:
    return _current.get()


def is_stray_thread() -> bool:
    """Whether a flow is running, and this thread was started without its context."""
    return bool(_running_flows) and current() is OUTSIDE


@contextmanager
def enter(**fields: Any) -> Iterator[None]:
    """The current scope with these fields changed."""
    token = _current.set(replace(current(), **fields))
    if run := fields.get("run"):
        _running_flows.add(run)
    try:
        yield
    finally:
        _running_flows.discard(run)
        _current.reset(token)
