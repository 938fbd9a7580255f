"""Telling apart the equal calls of plain Prefect tasks that run concurrently, in any order."""

from collections.abc import Callable
from datetime import date
from pathlib import Path

from prefect.context import TaskRunContext
from pydantic import BaseModel

from pinfold import hashes
from pinfold.artifacts import code
from pinfold.items import Item


def of_caller() -> Callable[[], str | None]:
    """A function that gives a digest of the task that calls it, or None outside any new task."""
    outer = TaskRunContext.get()

    def identity() -> str | None:
        if (context := TaskRunContext.get()) is None or context is outer:
            return None
        return hashes.digest([context.task.name, _stable(context.parameters)])

    return identity


def _stable(value: object) -> object:
    """As much of a value as is the same in every process. It uses up no iterator."""
    match value:
        case None | bool() | int() | float():
            return value
        case str() | Path() | date():
            return str(value).replace(str(code.active_root()), "")
        case Item():
            return value.id
        case dict():
            return {str(key): _stable(each) for key, each in value.items()}
        case list() | tuple():
            return [_stable(each) for each in value]
        case set() | frozenset():
            return sorted(map(_stable, value), key=repr)
        case BaseModel():
            return _stable(dict(value))
    return type(value).__name__
