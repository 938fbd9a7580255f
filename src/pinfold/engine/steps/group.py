"""The step behind `Items.group`: one item for all the items that have a value in common."""

import itertools
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pinfold.engine.context import RunContext
from pinfold.engine.tally import StepTally
from pinfold.errors import UsageError, suggest
from pinfold.items import ItemFile, ItemState, Stop, group_id
from pinfold.records.recording import GROUP_TOO_LARGE, Failure, Outcome

GROUP_FIELDS = ("members", "left_out")
MAX_GROUP_BYTES = 32 << 20
"""A group is one item, and so is held in memory."""

_AFTER_ALL_INPUTS = "g"
_ABSENT = object()
_SCHEMA = "CREATE TABLE members (key, state); CREATE INDEX by_key ON members (key)"
_GROUPS = """SELECT key, sum(length(state)) FROM members GROUP BY key ORDER BY min(rowid)"""


def is_group(state: ItemState) -> bool:
    return state.position.startswith(_AFTER_ALL_INPUTS) and state.parent is None


def group(run: RunContext, items: ItemFile, field: str | None) -> ItemFile:
    """The groups in the order of their first members, and then the items that are in none."""
    if run.job.settings.incremental:
        raise UsageError(
            "a group would lack the items that an incremental run leaves out; run this flow in "
            f"full, or group in a second flow whose input is results:{run.job.plan.flow}"
        )
    if items.waiting:
        run.waits.halt()
    run.tallies.append(tally := StepTally(run.step_label("group"), "group", tolerance=0))
    with closing(sqlite3.connect("")) as table:
        table.executescript(_SCHEMA)
        for state in items.positioned():
            if (value := _value(state, field)) is not _ABSENT and (state.active or state.stops):
                row = group_id(value), state.model_dump_json(exclude_defaults=True)
                table.execute("INSERT INTO members VALUES (?, ?)", row)

        def groups() -> Iterator[ItemState]:
            for key, size in table.execute(_GROUPS):
                if run.lacks_groups and not run.recordings[0].outcome(tally.name, key, run.attempt):
                    continue  # It was erased with one of its members.
                rows = table.execute(
                    "SELECT state FROM members WHERE key = ? ORDER BY rowid", [key]
                )
                states = (ItemState.model_validate_json(line) for (line,) in rows)
                if made := _make(tally.name, key, field, states, too_large=size > MAX_GROUP_BYTES):
                    state, outcome = made
                    run.record(outcome, live_calls=0)
                    tally.add(outcome)
                    tally.left_out += len(state.left_out)
                    yield state

        others = (state.but(carried=True) for state in items.positioned() if not state.active)
        return ItemFile.write(run.new_file(), itertools.chain(groups(), others))


def _value(state: ItemState, field: str | None) -> Any:
    if field is None:
        return "all"
    known: Any = {"id": state.id, "parent": state.parent, "output": state.item.output}
    known |= state.fields | state.outputs
    for key in [field] if field in known else field.split("."):
        if isinstance(known, dict) and key in known:
            known = known[key]
        elif state.active:
            hint = suggest(key, known) if isinstance(known, dict) else "it has no fields there"
            raise UsageError(f'group("{field}"): the item {state.id} has no "{key}"; {hint}')
        else:
            return _ABSENT
    return known


def _make(
    step: str, key: str, field: str | None, states: Iterator[ItemState], *, too_large: bool
) -> tuple[ItemState, Outcome] | None:
    """A group and its outcome, unless it would have no member."""
    first, members, ids = None, list[Any](), list[str]()
    inputs, left_out, files = dict[str, None](), dict[str, None](), dict[str, None]()
    counted = set[tuple[Path, bool]]()
    for state in states:
        if not state.group_file or (state.group_file, state.active) not in counted:
            counted |= {(state.group_file, state.active)} if state.group_file else set()
            whole = state.with_inputs()
            left_out |= dict.fromkeys(whole.left_out if state.active else whole.input_ids)
            inputs |= dict.fromkeys(whole.input_ids if state.active else ())
        if state.active:
            first = first or state
            ids.append(state.id)
            files |= dict.fromkeys(state.files)
            member = state.fields | {"id": state.id, "output": state.item.output}
            members += [] if too_large else [member]
    if first is None:
        return None
    fields = {field: _value(first, field)} if field else {}
    state = ItemState(
        id=key,
        fields=fields | {"members": members, "left_out": list(left_out)},
        files=list(files),
        position=_AFTER_ALL_INPUTS + first.position.replace(".", "-"),
        made_by=f"{first.made_by} grouped by {field}",
        inputs=list(inputs),
        left_out=list(left_out),
    )
    if not too_large:
        return state, Outcome(step=step, item=key, status="accepted", output={"members": [*ids]})
    message = f"its members take over {MAX_GROUP_BYTES >> 20} MB; group by a finer field first"
    failure = Failure(kind="exception", message=message, code=GROUP_TOO_LARGE)
    outcome = Outcome(step=step, item=key, status="errored", failure=failure)
    return state.stopped_by(Stop.of(outcome)), outcome
