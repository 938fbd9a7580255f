"""The page that compares two bundles or runs, and its side-by-side layout of a text diff."""

import difflib
import re
from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Literal, NamedTuple

from pinfold import cache
from pinfold.bundles import transfer
from pinfold.history.compare import MOST_LISTED, DiffReport, diff_references
from pinfold.history.references import Reference
from pinfold.records.releases import Release
from pinfold.report.rendering import PageLinks, render
from pinfold.store import Store

_MOST_WORDS = 500
"""Matching words takes quadratic time, so a longer line is marked as a whole."""

Spans = list[tuple[str, bool]]
"""The pieces of a line, each with whether it differs from the other side."""


class DiffRow(NamedTuple):
    kind: Literal["same", "changed", "remark"]
    before: Spans | None
    after: Spans | None


def diff_page(report: DiffReport, links: PageLinks, release: Release | None = None) -> str:
    context = {"release": release, "most_listed": MOST_LISTED, "side_by_side": side_by_side}
    return render("diff.html", links, **dict(report), **context)


def release_page(store: Store, release: Release, links: PageLinks) -> str:
    assert release.previous
    with cache.scratch() as scratch:
        before = transfer.materialise(store, release.previous, scratch / "before")
        after = transfer.materialise(store, release.bundle_id, scratch / "after")
        a, b = (Reference(f"bundle {each.id[:12]}", each) for each in (before, after))
        return diff_page(diff_references(a, b), links, release)


def side_by_side(unified: str) -> Iterator[DiffRow]:
    """Lay a unified diff out in two columns, with the changed words marked."""
    for changed, group in groupby(unified.splitlines(), lambda line: line.startswith(("+", "-"))):
        lines = list(group)
        if changed:
            old, new = ([line[1:] for line in lines if line[0] == sign] for sign in "-+")
            yield from (_changed_row(*pair) for pair in zip_longest(old, new))
        else:
            yield from map(_context_row, lines)


def _context_row(line: str) -> DiffRow:
    if line.startswith(" "):
        return DiffRow("same", [(line[1:], False)], [(line[1:], False)])
    hunk = re.match(r"@@ \S+ \+(\d+)", line)
    return DiffRow("remark", [(f"from line {max(int(hunk[1]), 1)}" if hunk else line, False)], None)


def _changed_row(old: str | None, new: str | None) -> DiffRow:
    before, after = (re.findall(r"\w+|\W", line or "") for line in (old, new))
    if old is None or new is None or max(len(before), len(after)) > _MOST_WORDS:
        whole = (None if line is None else [(line, False)] for line in (old, new))
        return DiffRow("changed", *whole)
    codes = difflib.SequenceMatcher(str.isspace, before, after).get_opcodes()
    return DiffRow(
        "changed",
        [("".join(before[start:end]), tag != "equal") for tag, start, end, _, _ in codes],
        [("".join(after[start:end]), tag != "equal") for tag, _, _, start, end in codes],
    )
