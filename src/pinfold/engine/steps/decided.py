"""What people have made of a step's items, for the collections that the step did not give."""

from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from pinfold.items import ItemFile, ItemState, Stop


class _Change(NamedTuple):
    waiting: bool
    stops: list[Stop]
    name: str
    proposed: JsonValue
    corrected: JsonValue


class DecidedItems:
    """The items that wait, were denied or were corrected."""

    def __init__(self) -> None:
        self._changes: dict[tuple[str, str], _Change] = {}

    def note(self, before: ItemState, after: ItemState) -> None:
        name = [*before.outputs][-1]
        change = _Change(
            after.waiting, after.stops, name, before.outputs[name], after.outputs[name]
        )
        self._changes[after.id, after.made_by] = change

    def applied_to(self, items: ItemFile, path: Path) -> ItemFile:
        return ItemFile.write(path, map(self._changed, items.states())) if self._changes else items

    def _changed(self, state: ItemState) -> ItemState:
        if not (state.active and (change := self._changes.get((state.id, state.made_by)))):
            return state
        if state.outputs.get(change.name) == change.proposed:
            state = state.but(outputs=state.outputs | {change.name: change.corrected})
        if change.stops:
            return state.stopped_by(*change.stops)
        return state.but(waiting=change.waiting)
