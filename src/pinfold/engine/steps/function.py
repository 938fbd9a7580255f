"""What the steps have in common that call a function of the project for each item."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any

from pinfold import threads
from pinfold.artifacts import code
from pinfold.engine.context import RunContext
from pinfold.engine.steps.base import Step
from pinfold.errors import UsageError
from pinfold.items import Item
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import CallFailed, Tape, failure_of
from pinfold.records.recording import Outcome


class FunctionStep(Step):
    """The function runs in a thread. An item is errored where it raises, or takes too long."""

    def __init__(self, run: RunContext, name: str, title: str, seconds: float | None) -> None:
        if seconds is not None and not seconds > 0:
            raise UsageError(f"{title}: seconds must be above 0, or None for no time limit")
        super().__init__(run, name)
        self.title, self.seconds = title, seconds

    @abstractmethod
    def compute(self, item: Item) -> dict[str, Any]:
        """The fields of the item's outcome."""

    async def work(self, item: Item, tape: Tape) -> Outcome:
        place: dict[str, Any] = {"step": self.label, "item": item.id}
        call = threads.in_thread(lambda: self.compute(item))
        with suppress(TimeoutError):
            async with tape.time_limit.enforced(grace=True):
                await threads.finished(call)
        match call.exception() if call.done() else tape.timed_out(self.title):
            case None:
                return Outcome(**place | {"status": "accepted"} | call.result())
            case Diverged() as diverged:
                raise diverged
            case CallFailed() as error:
                failure = error.failure
            case error:
                failure = failure_of(error, code.describe_error(error))
        return Outcome(**place, status="errored", failure=failure)
