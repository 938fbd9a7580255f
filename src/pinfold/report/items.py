"""A run's items as its page holds them: a small index to search, and steps packed in blocks."""

import base64
import gzip
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from pinfold.engine import outputs
from pinfold.items import ItemState
from pinfold.recording.reader import Recording
from pinfold.records.recording import Call, Outcome
from pinfold.report import calls, figures, pages
from pinfold.store.runs import Run

MOST_LISTED = 50_000
MOST_DETAILED = 10_000
MOST_DETAIL_BYTES = 20_000_000
_BLOCK = 50
"""Items that are packed, and so unpacked, together. Their prompts are much alike."""
_INDEX_CHARACTERS = 4_000_000
"""Shared out among the items' inputs, and as many again among their results."""


class Told(NamedTuple):
    """What one step did with one item. A crash leaves calls with no outcome."""

    step: str
    outcome: Outcome | None
    calls: list[Call]


class Entry(NamedTuple):
    """A line of the index, in the order in which assets/items.js reads it."""

    id: str
    status: str
    input: str
    result: str
    catches: list[tuple[str, str]]
    """Steps and their rules."""
    address: tuple[int, int] | None = None
    """The block that holds its steps, and their place in it."""


@dataclass(frozen=True)
class Items:
    index: list[Entry]
    blocks: list[str]
    searched_characters: int | None
    """None where no item's text had to be cut."""

    @property
    def detailed(self) -> int:
        return sum(entry.address is not None for entry in self.index)


def pack(run: Run, archive: Recording, steps: Sequence[str], scratch: Path) -> Items:
    """Where a limit is reached, the items that went wrong are the last to be left out."""
    if not run.plan.input.read:
        return Items([], [], None)
    run.download_input(snapshot := scratch / "input.jsonl")
    room = _INDEX_CHARACTERS // max(min(run.plan.input.items, MOST_LISTED), 1)
    kept: list[list[tuple[int, Entry]]] = [[], [], []]
    for offset, row, result in _rows(run, snapshot, scratch):
        outcomes = [each for step in steps if (each := archive.outcome(step, row.id))]
        entry = _entry(row, outcomes, result, room)
        if len(peers := kept[_rank(entry)]) < MOST_LISTED:
            peers.append((offset, entry))
    listed = dict(islice((pair for peers in kept for pair in peers), MOST_LISTED))

    tell = pages.macro("item.html", "item")
    blocks: list[str] = []
    waiting = islice(list(listed), MOST_DETAILED)
    with snapshot.open("rb") as file:
        while sum(map(len, blocks)) < MOST_DETAIL_BYTES and (some := list(islice(waiting, _BLOCK))):
            told = []
            for position, offset in enumerate(some):
                file.seek(offset)
                row = ItemState.model_validate_json(file.readline())
                told.append(tell(row.fields, story(archive, steps, row.id), calls.passages))
                listed[offset] = listed[offset]._replace(address=(len(blocks), position))
            blocks.append(_packed(told))
    index = [listed[offset] for offset in sorted(listed)]
    cut = any(room in (len(entry.input), len(entry.result)) for entry in index)
    return Items(index, blocks, room if cut else None)


def story(archive: Recording, steps: Sequence[str], item: str) -> list[Told]:
    """Unlike `Archive.story` this names the steps, and so need not scan the whole recording."""
    told = [
        Told(step, outcome, archive.behind(outcome) if outcome else archive.calls(step, item))
        for step in steps
        for outcome in [archive.outcome(step, item)]
    ]
    return [each for each in told if each.outcome or each.calls]


def _rows(
    run: Run, snapshot: Path, scratch: Path
) -> Iterator[tuple[int, ItemState, dict[str, Any] | None]]:
    """Each item with its offset in the snapshot, and its result if the run has results."""
    results: Iterator[dict[str, Any] | None] = repeat(None)
    if run.end and run.end.results:
        run.download_results(path := scratch / "results.jsonl")
        results = outputs.read_results(path)
    offset = 0
    with snapshot.open("rb") as file:
        for line in file:
            yield offset, ItemState.model_validate_json(line), next(results, None)
            offset += len(line)


def _entry(
    row: ItemState, outcomes: list[Outcome], result: dict[str, Any] | None, room: int
) -> Entry:
    result = result or _result_so_far(row, outcomes)
    given = " · ".join(figures.plain(value) for name, value in row.fields.items() if name != "id")
    said = " · ".join(f"{label}: {text}" for label, text in figures.fate(result))
    catches = [(each.step, rule) for each in outcomes for rule in each.catches]
    return Entry(
        row.id, result["status"], figures.clipped(given, room), figures.clipped(said, room), catches
    )


def _result_so_far(row: ItemState, outcomes: list[Outcome]) -> dict[str, Any]:
    for outcome in outcomes:
        if outcome.status != "accepted":
            return row.stopped_by(outcome).result()
    passed = {each.step: each.output for each in outcomes}
    return row.model_copy(update={"outputs": passed}).result() | {"status": "unfinished"}


def _rank(entry: Entry) -> int:
    return 0 if entry.status in ("rejected", "errored") else 1 if entry.catches else 2


def _packed(fragments: list[str]) -> str:
    return base64.b64encode(gzip.compress(json.dumps(fragments).encode(), 6, mtime=0)).decode()
