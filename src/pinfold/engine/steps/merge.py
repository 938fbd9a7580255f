"""Trying items again: `Items.rejected` and `errored` hand them on, and `merge` takes them back."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing

from pinfold.engine.context import RunContext
from pinfold.errors import UsageError
from pinfold.items import ItemFile, ItemState, Stop
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.approvals import is_denial
from pinfold.records.recording import GROUP_TOO_LARGE, Status
from pinfold.records.runs import base_name

_SCHEMA = "CREATE TABLE items (id, made_by, position, state, active, PRIMARY KEY (id, made_by))"
_TWICE = "SELECT id FROM items WHERE active GROUP BY id HAVING count(*) > 1"


def stopped(run: RunContext, items: ItemFile, status: Status) -> ItemFile:
    """The items with this status. A step that stops an item leaves it as it came."""

    def can_be_retried(state: ItemState) -> bool:
        lacks_members = any(s.failure and s.failure.code == GROUP_TOO_LARGE for s in state.stops)
        denied = any(is_denial(stop.violations) for stop in state.stops)
        return state.status == status and not (state.carried or lacks_members or denied)

    def handed_on(state: ItemState) -> ItemState:
        if state.waiting:  # It may yet get this status.
            return state
        return state.but(retrying=True, escalated=state.escalated + _stopped_at(state))

    found = (each for each in items.positioned() if each.waiting or can_be_retried(each))
    return ItemFile.write(run.new_file(), map(handed_on, found))


def _stopped_at(state: ItemState) -> list[tuple[str, str]]:
    return [*dict.fromkeys((stop.step, state.id) for stop in state.stops)][::-1]


def merge(run: RunContext, ours: ItemFile, theirs: ItemFile, last: Collection[str]) -> ItemFile:
    """`last` has the steps that gave each side its last output."""
    overruled = Counter[str]()

    def combined(first: ItemState, second: ItemState) -> ItemState:
        if first.waiting or second.waiting:
            return first if first.waiting else second
        state = _better(run, first, second)
        stops = first.stops or second.stops
        retried = first.escalated != second.escalated
        if stops and retried and not state.stops and _is_earlier_rejection(stops, state.id, last):
            overruled[stops[0].step] += 1
        # A second try ends where it meets the side that it was handed on from.
        tries = min(first.escalated, second.escalated, key=len)
        return state if state.retrying else state.but(escalated=tries)

    with closing(sqlite3.connect("")) as table:
        table.execute(_SCHEMA)
        for file in ours, theirs:
            for state in file.positioned():
                key = state.id, state.made_by
                query = "SELECT state FROM items WHERE id = ? AND made_by = ?"
                if row := table.execute(query, key).fetchone():
                    state = combined(ItemState.model_validate_json(row[0]), state)
                line = state.model_dump_json(exclude_defaults=True)
                values = *key, state.position, line, not state.carried
                table.execute("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?)", values)
        if twice := table.execute(_TWICE).fetchone():
            raise UsageError(
                f'merge: "{twice[0]}" is the id of a group or a part, and of another item too; '
                "merge the parts of one split, or join each split's first, and group by fields "
                "whose values are no other item's id"
            )

        def in_order() -> Iterator[ItemState]:
            for (line,) in table.execute("SELECT state FROM items ORDER BY position, rowid"):
                yield ItemState.model_validate_json(line)

        for step, count in overruled.items() if run.job.plan.purpose != "trial" else ():
            logger.warning(
                f"merge accepts {counted(count, 'item')} that the earlier step {step} had "
                "rejected; to leave such items rejected, give the second try "
                f'where=lambda item: "{base_name(step)}" in item.outputs'
            )
        return ItemFile.write(run.new_file(), in_order())


def _is_earlier_rejection(stops: list[Stop], item: str, last: Collection[str]) -> bool:
    """That may be a screen, which the flow's author did not mean a second try to overrule."""
    return all(s.status == "rejected" and s.item == item and s.step not in last for s in stops)


def _better(run: RunContext, ours: ItemState, theirs: ItemState) -> ItemState:
    if not ours.stops and not theirs.stops:
        return _united(ours, theirs)
    if ours.stops and theirs.stops:
        # Where the second try errored, it is not yet known that the item is a rejection.
        first, second = (theirs, ours) if _outranks(theirs, ours) else (ours, theirs)
        stops = first.stops + [each for each in second.stops if each not in first.stops]
        return first.but(stops=stops, carried=ours.carried and theirs.carried)
    accepted, failed = (theirs, ours) if ours.stops else (ours, theirs)
    if not _makes_up_for(run, accepted, failed):
        return failed
    for stop in failed.stops:
        run.tally_of(stop.step).rescue(stop)
    return accepted


def _makes_up_for(run: RunContext, accepted: ItemState, failed: ItemState) -> bool:
    """It was tried again, or has what the other failed to get. Meeting no gate is not enough."""
    if set(_stopped_at(failed)) <= set(accepted.escalated):
        return True
    if any(failed.outputs.get(name) != output for name, output in accepted.outputs.items()):
        return True
    more = accepted.fields.keys() - failed.fields.keys()
    steps = (run.tally_of(stop.step) for stop in failed.stops)
    return all(step.kind == "field" and base_name(step.name) in more for step in steps)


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
