"""The step behind `Items.with_field`: a function of the project computes one more field."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import JsonValue

from pinfold import threads
from pinfold.artifacts import code
from pinfold.engine.context import RunContext
from pinfold.engine.step import Step
from pinfold.engine.tally import StepTally
from pinfold.items import Item, ItemState
from pinfold.recording.divergence import Diverged
from pinfold.recording.json_values import to_json
from pinfold.recording.tape import CallFailed, Tape
from pinfold.records.recording import Failure, Outcome
from pinfold.specs import Policy


class FieldStep(Step):
    def __init__(
        self, run: RunContext, name: str, function: Callable[[Item], Any], seconds: float | None
    ) -> None:
        super().__init__(run, name)
        self._function, self.seconds = function, seconds

    def tally(self) -> StepTally:
        return StepTally(self.label, "field", Policy().max_not_accepted)

    async def work(self, item: Item, tape: Tape) -> Outcome:
        place: dict[str, Any] = {"step": self.label, "item": item.id}
        call = threads.in_thread(lambda: to_json(self._function(item)))
        with suppress(TimeoutError):
            async with tape.time_limit.enforced(grace=True):
                await threads.finished(call)
        match call.exception() if call.done() else tape.timed_out(f"the field {self.name}"):
            case None:
                return Outcome(**place, status="accepted", output=call.result())
            case Diverged() as diverged:
                raise diverged
            case CallFailed() as error:
                failure = error.failure
            case error:
                failure = Failure(kind="exception", message=code.describe_error(error))
        return Outcome(**place, status="errored", failure=failure)

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        return state.model_copy(update={"fields": state.fields | {self.name: output}})
