"""A unified diff laid out in two columns, with the words that changed picked out."""

import difflib
import re
from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

_MOST_WORDS = 500
"""Matching words takes quadratic time, so a longer line is marked as a whole."""

Spans = list[tuple[str, bool]]
"""The pieces of a line, each with whether it differs from the other side."""


class Pair(NamedTuple):
    kind: Literal["same", "changed", "remark"]
    before: Spans | None
    after: Spans | None


def side_by_side(unified: str) -> Iterator[Pair]:
    for changed, group in groupby(unified.splitlines(), lambda line: line.startswith(("+", "-"))):
        lines = list(group)
        if changed:
            old, new = ([line[1:] for line in lines if line[0] == sign] for sign in "-+")
            yield from (_changed(*pair) for pair in zip_longest(old, new))
        else:
            yield from map(_unchanged, lines)


def _unchanged(line: str) -> Pair:
    if line.startswith(" "):
        return Pair("same", [(line[1:], False)], [(line[1:], False)])
    hunk = re.match(r"@@ \S+ \+(\d+)", line)
    return Pair("remark", [(f"from line {max(int(hunk[1]), 1)}" if hunk else line, False)], None)


def _changed(old: str | None, new: str | None) -> Pair:
    before, after = (re.findall(r"\w+|\W", line or "") for line in (old, new))
    if old is None or new is None or max(len(before), len(after)) > _MOST_WORDS:
        return Pair("changed", _whole(old), _whole(new))
    codes = difflib.SequenceMatcher(str.isspace, before, after).get_opcodes()
    return Pair(
        "changed",
        [("".join(before[start:end]), tag != "equal") for tag, start, end, _, _ in codes],
        [("".join(after[start:end]), tag != "equal") for tag, _, _, start, end in codes],
    )


def _whole(line: str | None) -> Spans | None:
    return None if line is None else [(line, False)]
