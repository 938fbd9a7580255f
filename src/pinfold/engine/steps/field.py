"""The step behind `Items.with_field`: a function of the project computes one more field."""

from collections.abc import Callable
from typing import Any

from pydantic import JsonValue

from pinfold.documents.file import check_passed_on
from pinfold.engine.context import RunContext
from pinfold.engine.steps.function import FunctionStep
from pinfold.engine.tally import StepTally
from pinfold.items import Item, ItemState
from pinfold.recording.json_values import to_json
from pinfold.specs import Policy


class FieldStep(FunctionStep):
    def __init__(
        self, run: RunContext, name: str, function: Callable[[Item], Any], seconds: float | None
    ) -> None:
        super().__init__(run, name, f"the field {name}", seconds)
        self._function = function

    def tally(self) -> StepTally:
        return StepTally(self.label, "field", Policy().max_not_accepted)

    def compute(self, item: Item) -> dict[str, Any]:
        check_passed_on(value := self._function(item), item.fields)
        return {"output": to_json(value)}

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        return with_field(self.run, state, self.name, output)


def with_field(run: RunContext, state: ItemState, name: str, value: JsonValue) -> ItemState:
    """A field makes up for a field that failed, but never for an answer."""
    if all(run.tally_of(stop.step).kind == "field" for stop in state.stops):
        state = state.stopped_by()
    return state.with_field(name, value)
