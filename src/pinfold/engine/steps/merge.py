"""Trying items again: `Items.rejected` and `errored` hand them on, and `merge` takes them back."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

from pinfold.engine.context import RunContext
from pinfold.errors import UsageError
from pinfold.items import ItemFile, ItemState
from pinfold.records.recording import Status

_SCHEMA = "CREATE TABLE items (id, level, position, state, active, PRIMARY KEY (id, level))"
_TWICE = "SELECT id FROM items WHERE active GROUP BY id HAVING count(*) > 1"


def stopped(run: RunContext, items: ItemFile, status: Status) -> ItemFile:
    """The items with this status. A step that stops an item leaves it as it came."""
    found = (each for each in items.positioned() if each.status == status and not each.carried)
    again = (each.but(retrying=True, escalated=(each.stops[0].step, each.id)) for each in found)
    return ItemFile.write(run.new_file(), again)


def merge(run: RunContext, ours: ItemFile, theirs: ItemFile) -> ItemFile:
    with closing(sqlite3.connect("")) as table:
        table.execute(_SCHEMA)
        for file in ours, theirs:
            for state in file.positioned():
                # An input item, a part and a group are not the same, whatever their ids.
                key = state.id, f"{state.position[0].isdigit()} {state.position.count('.')}"
                query = "SELECT state FROM items WHERE id = ? AND level = ?"
                if row := table.execute(query, key).fetchone():
                    state = _better(run, ItemState.model_validate_json(row[0]), state)
                line = state.model_dump_json(exclude_defaults=True)
                values = *key, state.position, line, not state.carried
                table.execute("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?)", values)
        if twice := table.execute(_TWICE).fetchone():
            raise UsageError(
                f'merge: "{twice[0]}" is the id of a group or a part, and of another item too; '
                "group by a field whose values are no item's id"
            )

        def in_order() -> Iterator[ItemState]:
            for (line,) in table.execute("SELECT state FROM items ORDER BY position, rowid"):
                yield ItemState.model_validate_json(line)

        return ItemFile.write(run.new_file(), in_order())


def _better(run: RunContext, ours: ItemState, theirs: ItemState) -> ItemState:
    if not ours.stops and not theirs.stops:
        return _united(ours, theirs)
    if ours.stops and theirs.stops:
        # Where the second try errored, it is not yet known that the item is a rejection.
        first, second = (theirs, ours) if _outranks(theirs, ours) else (ours, theirs)
        stops = first.stops + [each for each in second.stops if each not in first.stops]
        carried = ours.carried and theirs.carried
        return first.but(
            stops=stops, carried=carried, escalated=first.escalated if first.retrying else None
        )
    accepted, failed = (theirs, ours) if ours.stops else (ours, theirs)
    has_more = bool(accepted.outputs.keys() - failed.outputs.keys())
    if accepted.unanswered and not has_more:
        return failed  # A `where` left it out on that side, which is no answer.
    if has_more or accepted.escalated:
        for stop in failed.stops:
            run.tally_of(stop.step).rescue(stop)
    return accepted.but(escalated=None)


def _outranks(theirs: ItemState, ours: ItemState) -> bool:
    if ours.retrying != theirs.retrying:
        return ours.retrying
    first, second = ours.stops[0].failure, theirs.stops[0].failure
    if first and second:  # The model that was to read a scan may have been down.
        return first.is_bad_input and not second.is_bad_input
    return (ours.status, theirs.status) == ("rejected", "errored")


def _united(ours: ItemState, theirs: ItemState) -> ItemState:
    """Ours, with what only the other has. Our last output stays last, unless they went on."""
    if ours.carried != theirs.carried:
        return theirs if ours.carried else ours
    if ours.outputs.keys() < theirs.outputs.keys():
        ours, theirs = theirs, ours
    others = {name: each for name, each in theirs.outputs.items() if name not in ours.outputs}
    fields = ours.fields | {k: v for k, v in theirs.fields.items() if k not in ours.fields}
    files = list(dict.fromkeys(ours.files + theirs.files))
    return ours.but(fields=fields, files=files, outputs=others | ours.outputs)
