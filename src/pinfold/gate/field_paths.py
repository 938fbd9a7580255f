"""Dotted paths into a draft, such as `output.lines.amount`. A path goes through every list."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from pinfold.gate.draft import CONTEXT, Draft

ROOTS = ("output", "prompt", *CONTEXT)


def values(draft: Draft, path: str) -> list[Any]:
    """Every value at `path`, without nulls. A missing key raises `KeyError`."""
    return list(_below(vars(draft), path.split(".")))


def paired(draft: Draft, left: str, right: str) -> Iterator[tuple[list[Any], list[Any]]]:
    """The values of two paths, grouped by the innermost object that both paths go through."""
    first, second = left.split("."), right.split(".")
    steps = zip(first[:-1], second[:-1], strict=False)
    depth = len(list(takewhile(lambda step: step[0] == step[1], steps)))
    for shared in _below(vars(draft), first[:depth]):
        yield list(_below(shared, first[depth:])), list(_below(shared, second[depth:]))


def texts(value: object) -> Iterator[str]:
    """Every text, key and whole number in a JSON value."""
    match value:
        case str() | int():
            yield str(value)
        case dict():
            yield from texts([*value, *value.values()])
        case list():
            for each in value:
                yield from texts(each)


def _below(value: Any, keys: Sequence[str]) -> Iterator[Any]:
    if isinstance(value, list):
        for each in value:
            yield from _below(each, keys)
    elif value is not None:
        yield from _below(value[keys[0]], keys[1:]) if keys else [value]
