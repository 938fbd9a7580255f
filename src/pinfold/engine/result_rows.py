"""Results with more beside them: the versions that gave each, and chosen columns of its input."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from pathlib import Path
from typing import Any

from pinfold.artifacts.catalog import path_of
from pinfold.bundles.bundle import Bundle
from pinfold.items import INPUT_SUFFIX
from pinfold.recording.item_tree import ItemTree
from pinfold.recording.reader import Recording
from pinfold.store.runs import Run

ResultLine = dict[str, Any]

_RESERVED = {
    *("status", "output", "violations", "error", "agent", "earlier", "parent", "inputs"),
    *("left_out", "failed_part", "run_id", "bundle_id", "model", "cost", "input_id", "as_of"),
}
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}


def input_id(line: Mapping[str, Any]) -> str:
    """The input item that a result is, or is a part of. A group stands for itself."""
    match line.get("inputs"):
        case [only] if line["id"].startswith(f"{only}/") or line["id"] == f"{only}{INPUT_SUFFIX}":
            return str(only)
    return str(line.get("parent") or line["id"])


def with_versions(lines: Iterable[ResultLine], run: Run) -> Iterator[ResultLine]:
    """`cost` is null where it is unknown. It and `model` cover an item's parts and members.

    What an item cost before it was split goes to its first part, so that the costs add up.
    """
    tree = ItemTree(Recording.of(run))
    for line in lines:
        node = tree.find(line["id"])
        usage, nodes, first = tree.usage(node), node.with_descendants(), True
        while parent := node.parent:
            first &= parent.parts[0] is node
            before = [parent, *(n for member in parent.members for n in member.with_descendants())]
            spent = (outcome.usage for each in before for outcome in tree.outcomes(each))
            usage, nodes, node = sum(spent if first else (), usage), nodes + before, parent
        outcomes = (outcome for each in nodes for outcome in tree.outcomes(each))
        models = sorted({model for outcome in outcomes for model in outcome.answered_by})
        yield line | {
            "run_id": run.id,
            "bundle_id": run.plan.bundle_id,
            "model": ", ".join(models) or None,
            "cost": usage.cost,
        }


def column_names(chosen: Sequence[str]) -> dict[str, str]:
    """What each input column is called beside a result, whose own names come first."""

    def taken(name: str) -> bool:
        return name.lower() in _RESERVED or name.lower().startswith("output_")

    return {
        name: f"input_{name}" if taken(name) else name for name in chosen if name.lower() != "id"
    }


def with_columns(
    lines: Iterable[ResultLine], snapshot: Path, chosen: Sequence[str]
) -> Iterator[ResultLine]:
    """A part has its input item's values, and a group those on which its members agree."""
    if not (names := column_names(chosen)):
        yield from lines
        return
    with closing(sqlite3.connect("")) as inputs, snapshot.open("rb") as file:
        inputs.execute("CREATE TABLE inputs (id PRIMARY KEY, cells)")
        for row in map(json.loads, file):
            cells = json.dumps([row["fields"].get(name) for name in names])
            inputs.execute("INSERT INTO inputs VALUES (?, ?)", (row["id"], cells))
        for line in lines:
            rows = [
                json.loads(cells)
                for item in line.get("inputs") or [line["id"]]
                for (cells,) in inputs.execute("SELECT cells FROM inputs WHERE id = ?", [item])
            ]
            columns = zip(names.values(), zip(*rows, strict=True), strict=False)
            yield line | {
                name: cells[0] if all(each == cells[0] for each in cells) else None
                for name, cells in columns
            }


def table_row(line: ResultLine, chosen: Sequence[str]) -> dict[str, Any]:
    own = ("id", "status", "output", "violations", "error", "run_id", "bundle_id", "model", "cost")
    row = {name: line.get(name) for name in (*own, *column_names(chosen).values())}
    output = line["output"] if isinstance(line.get("output"), dict) else {}
    scalars = (name for name, value in output.items() if not isinstance(value, dict | list))
    return row | {f"output_{name}": output[name] for name in scalars}


def declared_types(bundle: Bundle, agents: Iterable[str]) -> dict[str, list[Set[type]]]:
    """For each `output_FIELD` that is a scalar, the types that each agent's schema allows."""
    found = defaultdict[str, list[Set[type]]](list)
    for agent in agents:
        if (path := bundle.root / path_of("output", agent)).exists():
            schema = json.loads(path.read_bytes())
            for name, field in schema.get("properties", {}).items():
                if (types := set(_types(field, schema.get("$defs", {})))) and object not in types:
                    found[f"output_{name}"].append(types)
    return found


def _types(field: Mapping[str, Any], definitions: Mapping[str, Any]) -> Iterator[type]:
    if reference := field.get("$ref"):
        field = definitions.get(reference.rpartition("/")[2], {})
    if "anyOf" in field:
        yield from (kind for each in field["anyOf"] for kind in _types(each, definitions))
    elif field.get("type") != "null":
        yield _SCALARS.get(str(field.get("type")), object)
