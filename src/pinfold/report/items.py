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
from pinfold.history.queries import ItemStep
from pinfold.items import ItemState, Stop
from pinfold.recording.reader import Recording
from pinfold.records.recording import Outcome
from pinfold.report import rendering
from pinfold.report.formatting import as_text, result_fields, truncate
from pinfold.store.runs import Run

MOST_LISTED = 50_000
MOST_DETAILED = 10_000
MOST_DETAIL_BYTES = 20_000_000
_BLOCK = 50
"""Items that are packed, and so unpacked, together. Their prompts are much alike."""
_INDEX_CHARACTERS = 4_000_000
"""The index's total for all inputs, and again for all results."""


class IndexEntry(NamedTuple):
    """A line of the index, in the order in which assets/items.js reads it."""

    id: str
    status: str
    input: str
    result: str
    catches: list[tuple[str, str]]
    """Each step and rule that caught something."""
    address: tuple[int, int] | None = None
    """The block that holds its steps, and their place in it."""


@dataclass(frozen=True)
class PackedItems:
    index: list[IndexEntry]
    blocks: list[str]
    searched_characters: int | None
    """How much of each item's text is indexed. None where no text had to be cut."""

    @property
    def detailed(self) -> int:
        return sum(entry.address is not None for entry in self.index)


def pack_items(run: Run, recording: Recording, steps: Sequence[str], scratch: Path) -> PackedItems:
    """Index and render a run's items. At a limit, those that went wrong are left out last."""
    if not run.plan.input.read:
        return PackedItems([], [], None)
    run.download_input(snapshot := scratch / "input.jsonl")
    max_length = _INDEX_CHARACTERS // max(min(run.plan.input.items, MOST_LISTED), 1)
    kept: list[list[tuple[int, IndexEntry]]] = [[], [], []]
    for offset, row, result in _rows(run, snapshot, scratch):
        outcomes = [each for step in steps if (each := recording.outcome(step, row.id))]
        entry = _index_entry(row, outcomes, result, max_length)
        if len(peers := kept[_priority(entry)]) < MOST_LISTED:
            peers.append((offset, entry))
    listed = dict(islice((pair for peers in kept for pair in peers), MOST_LISTED))

    render_item = rendering.macro("item.html", "item")
    blocks: list[str] = []
    waiting = islice(list(listed), MOST_DETAILED)
    with snapshot.open("rb") as file:
        while sum(map(len, blocks)) < MOST_DETAIL_BYTES and (some := list(islice(waiting, _BLOCK))):
            fragments = []
            for position, offset in enumerate(some):
                file.seek(offset)
                row = ItemState.model_validate_json(file.readline())
                fragments.append(render_item(row.fields, item_steps(recording, steps, row.id)))
                listed[offset] = listed[offset]._replace(address=(len(blocks), position))
            blocks.append(_compress(fragments))
    index = [listed[offset] for offset in sorted(listed)]
    cut = any(max_length in (len(entry.input), len(entry.result)) for entry in index)
    return PackedItems(index, blocks, max_length if cut else None)


def item_steps(recording: Recording, steps: Sequence[str], item: str) -> Iterator[ItemStep]:
    """Like `queries.item_history`, but given the steps, so that it need not scan the recording."""
    for step in steps:
        outcome = recording.outcome(step, item)
        calls = recording.calls_of(outcome) if outcome else recording.calls(step, item)
        if outcome or calls:
            yield ItemStep(step=step, outcome=outcome, calls=calls)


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


def _index_entry(
    row: ItemState, outcomes: list[Outcome], result: dict[str, Any] | None, max_length: int
) -> IndexEntry:
    result = result or _partial_result(row, outcomes)
    given = " · ".join(as_text(value) for name, value in row.fields.items() if name != "id")
    answer = " · ".join(f"{label}: {text}" for label, text in result_fields(result))
    catches = [(each.step, rule) for each in outcomes for rule in each.catches]
    given, answer = truncate(given, max_length), truncate(answer, max_length)
    return IndexEntry(row.id, result["status"], given, answer, catches)


def _partial_result(row: ItemState, outcomes: list[Outcome]) -> dict[str, Any]:
    for outcome in outcomes:
        if outcome.status != "accepted":
            return row.stopped_by(Stop.of(outcome)).result()
    passed = {each.step: each.output for each in outcomes}
    return row.model_copy(update={"outputs": passed}).result() | {"status": "unfinished"}


def _priority(entry: IndexEntry) -> int:
    return 0 if entry.status in ("rejected", "errored") else 1 if entry.catches else 2


def _compress(fragments: list[str]) -> str:
    return base64.b64encode(gzip.compress(json.dumps(fragments).encode(), 6, mtime=0)).decode()
