"""A run's items as its page holds them: a small index to search, and steps packed in blocks."""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pinfold import credentials
from pinfold.documents.file import files_in
from pinfold.history import cases
from pinfold.history.queries import item_steps
from pinfold.items import ItemState
from pinfold.progress import counted
from pinfold.recording.item_tree import ItemNode, ItemTree
from pinfold.records.recording import Usage
from pinfold.report import rendering
from pinfold.report.attachments import without_content
from pinfold.report.formatting import as_text, truncate
from pinfold.report.item_results import ItemResults, Kind, ShownResult, kind_of
from pinfold.store.runs import Run

MOST_LISTED = 50_000
MOST_DETAILED = 10_000
MOST_DETAIL_BYTES = 20_000_000
MOST_RELATIVES = 200
"""Rows in one item's table of parts or members."""
_BLOCK = 50
"""Items that are packed, and so unpacked, together. Their prompts are much alike."""
_INDEX_CHARACTERS = 4_000_000
"""The index's total for all inputs, and again for all results."""


class IndexEntry(NamedTuple):
    """A line of the index, in the order in which assets/items.js reads it."""

    id: str
    kind: Kind
    states: list[str]
    """Its status, and then its marks."""
    input: str
    result: str
    catches: list[tuple[str, str]]
    """Each step and rule that caught something."""
    address: tuple[int, int] | None = None
    """The block that holds its steps, and their place in it."""

    def cut_to(self, length: int) -> "IndexEntry":
        given, result = truncate(self.input, length), truncate(self.result, length)
        return self._replace(input=given, result=result)


@dataclass(frozen=True)
class PackedItems:
    index: list[IndexEntry]
    blocks: list[str]
    total: int
    """Input items, parts and groups, whether listed or not."""
    searched_characters: int | None
    """How much of each item's text is indexed. None where no text had to be cut."""

    @property
    def detailed(self) -> int:
        return sum(entry.address is not None for entry in self.index)


class _Listed(NamedTuple):
    position: int
    node: ItemNode
    offset: int | None
    """Of the input row that it is, or is a part of. A group has none."""
    entry: IndexEntry


class _Relatives(NamedTuple):
    noun: str
    step: str
    """The step that made or gathered them."""
    total: int
    rows: list[tuple[ShownResult, Usage]]


def pack_items(run: Run, tree: ItemTree, scratch: Path) -> PackedItems:
    """Index and render a run's items. At a limit, those that went wrong are left out last."""
    if not run.plan.input.read:
        return PackedItems([], [], 0, None)
    run.download_input(snapshot := scratch / "input.jsonl")
    lines = cases.stored_lines(run, scratch) if run.end and run.end.results else None
    with closing(ItemResults(tree, lines)) as results, snapshot.open("rb") as file:
        total, kept = 0, defaultdict[int, list[_Listed]](list)
        for total, (node, offset, fields) in enumerate(_nodes(tree, snapshot), 1):
            result = results.of(node)
            if len(peers := kept[_priority(node, result)]) < MOST_LISTED:
                entry = _index_entry(node, fields, result).cut_to(_max_length(run.plan.input.items))
                peers.append(_Listed(total, node, offset, entry))
        listed = [each for priority in sorted(kept) for each in kept[priority]][:MOST_LISTED]

        blocks: list[str] = []
        addresses: dict[int, tuple[int, int]] = {}
        waiting = islice(listed, MOST_DETAILED)
        while sum(map(len, blocks)) < MOST_DETAIL_BYTES and (some := list(islice(waiting, _BLOCK))):
            fragments = []
            for place, each in enumerate(some):
                file.seek(each.offset or 0)
                fields = {} if each.offset is None else _row(file.readline())[1]
                fragments.append(_render(tree, results, each.node, fields))
                addresses[each.position] = len(blocks), place
            blocks.append(_compress(fragments))
    max_length = _max_length(total)
    index = [
        each.entry.cut_to(max_length)._replace(address=addresses.get(each.position))
        for each in sorted(listed, key=lambda each: each.position)
    ]
    cut = any(max_length in (len(entry.input), len(entry.result)) for entry in index)
    return PackedItems(index, blocks, total, max_length if cut else None)


def _max_length(items: int) -> int:
    return _INDEX_CHARACTERS // max(min(items, MOST_LISTED), 1)


def _row(line: bytes) -> tuple[str, dict[str, Any]]:
    item = ItemState.model_validate_json(line).item
    return item.id, item.fields


def _nodes(tree: ItemTree, snapshot: Path) -> Iterator[tuple[ItemNode, int | None, dict[str, Any]]]:
    """The input items and then the groups, each before its parts, with its offset and fields."""
    offset = 0
    with snapshot.open("rb") as file:
        for line in file:
            name, fields = _row(line)
            yield (node := tree.input(name)), offset, fields
            yield from ((part, offset, {}) for part in _all_parts(node))
            offset += len(line)
    for group in tree.groups:
        yield from ((each, None, {}) for each in (group, *_all_parts(group)))


def _all_parts(node: ItemNode) -> Iterator[ItemNode]:
    for part in node.parts:
        yield part
        yield from _all_parts(part)


def _index_entry(node: ItemNode, fields: dict[str, Any], result: ShownResult) -> IndexEntry:
    relatives = {"member": node.members, "part": node.parts}
    given = [counted(len(found), noun) for noun, found in relatives.items() if found]
    given += [as_text(without_content(value)) for name, value in fields.items() if name != "id"]
    catches = [(each.step, rule) for each in result.outcomes for rule in each.catches]
    text, answer = (credentials.redact(each) for each in (" · ".join(given), result.text))
    states = [result.status, *result.marks]
    return IndexEntry(result.name, kind_of(node), states, text, answer, catches)


def _priority(node: ItemNode, result: ShownResult) -> int:
    if result.stopped:
        return 0
    if result.marks or any(each.catches for each in result.outcomes):
        return 1
    return {"group": 2, "item": 3, "part": 4}[kind_of(node)]


def _render(tree: ItemTree, results: ItemResults, node: ItemNode, fields: dict[str, Any]) -> str:
    def relatives(noun: str, step: int, nodes: list[ItemNode]) -> _Relatives:
        shown = nodes
        if len(nodes) > MOST_RELATIVES:
            shown = sorted(nodes, key=lambda each: _priority(each, results.of(each)))
        rows = [(results.of(each), tree.usage(each)) for each in shown[:MOST_RELATIVES]]
        return _Relatives(noun, tree.steps[step], len(nodes), rows)

    tables = [relatives("member", node.since, node.members)] if node.members else []
    tables += [relatives("part", node.parts[0].since - 1, node.parts)] if node.parts else []
    result = results.of(node)
    fragment: str = rendering.macro("item.html", "item")(
        result=result,
        fields=fields if kind_of(node) == "item" else None,
        files={file.sha256: file for file in files_in(fields)},
        steps=item_steps(tree, node),
        tables=tables,
        usage=tree.usage(node),
        parents=[tree.name(node.parent)] if node.parent else [],
        groups=[tree.name(each) for each in node.groups],
        left_out=[tree.name(tree.input(each)) for each in result.left_out],
    )
    return fragment


def _compress(fragments: list[str]) -> str:
    return base64.b64encode(gzip.compress(json.dumps(fragments).encode(), 6, mtime=0)).decode()
