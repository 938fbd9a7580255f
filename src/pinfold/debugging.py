"""Noticing that a person has stopped at `breakpoint()`, so that clocks and displays give way."""

import sys
from collections.abc import Callable
from functools import cache

on_breakpoint: set[Callable[[], None]] = set()
_reached = False


def reached_breakpoint() -> bool:
    """Whether this process has entered a debugger, at any time since `watch`."""
    return _reached


@cache
def watch() -> None:
    """An audit hook, since a wrapper of `sys.breakpointhook` would be where the debugger stops."""
    sys.addaudithook(_notice)


def _notice(event: str, arguments: tuple[object, ...]) -> None:
    global _reached
    if event in ("builtins.breakpoint", "pdb.Pdb"):
        _reached = True
        for callback in list(on_breakpoint):
            callback()
