"""What every step does: select items, execute them, and join their outcomes back by id."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from pydantic import JsonValue

from pinfold import progress
from pinfold.engine.context import RunContext
from pinfold.engine.executor import Executor, ItemResult
from pinfold.engine.tally import StepTally
from pinfold.items import Item, ItemFile, ItemState
from pinfold.recording import scope
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import Tape
from pinfold.records.recording import TIMED_OUT, Outcome

Predicate = Callable[[Item], bool]


def every_item(item: Item) -> bool:
    return True


class Step(ABC):
    """Agents, actions and fields differ in their `work`, and in what its output does to an item."""

    seconds: float | None = None
    """The time limit for one item."""

    def __init__(self, run: RunContext, name: str, label: str | None = None) -> None:
        self.run, self.name, self.label = run, name, label or run.step_label(name)
        self.executor: Executor = run.executor

    @abstractmethod
    def tally(self) -> StepTally:
        """An empty tally, which knows how many failures this step tolerates."""

    @abstractmethod
    async def work(self, item: Item, tape: Tape) -> Outcome: ...

    def check(self, item: Item) -> None:  # noqa: B027
        """Raise `UsageError` for a mistake in the flow. All items are checked before any work."""

    def apply(self, state: ItemState, output: JsonValue) -> ItemState:
        """The state of an item that this step has accepted."""
        return state

    def map(self, items: ItemFile, where: Predicate = every_item) -> ItemFile:
        """Run the step on the accepted items that `where` selects. All others pass unchanged."""
        # `where` is called once for each item, since it may call a tool.
        chosen = (each for each in items.states() if each.accepted and where(each.item))
        selected = ItemFile.write(self.run.new_file(), chosen)
        for item in selected:
            self.check(item)
        self.run.tallies.append(tally := self.tally())
        results = self.executor.map(self, selected)
        with progress.meter(self.label, len(selected)) as advance:

            def states() -> Iterator[ItemState]:
                for state, result in _join(items, selected, results):
                    if result:
                        state = self._finish(state, result, tally)
                        advance(tally.counts.total)
                    yield state

            joined = ItemFile.write(self.run.new_file(), states())
        selected.path.unlink()
        return joined

    async def process(self, item: Item) -> ItemResult:
        """Do one item, on its own tape. Executors call this."""
        tape = self.run.tape(self.label, item.id, seconds=self.seconds)
        recorded = tape.recorded_outcome if self.run.job.replay else None
        try:
            with scope.enter(run=None, tape=tape):
                if recorded and recorded.failure and recorded.failure.code == TIMED_OUT:
                    await self._replay_until_time_out(item, tape)
                    return ItemResult(item.id, recorded)
                outcome = await self.work(item, tape)
            outcome = tape.finish(outcome, self.run.secrets)
        except Diverged as diverged:
            return ItemResult(item.id, diverged)
        return ItemResult(item.id, outcome, tape.live_model_calls)

    async def _replay_until_time_out(self, item: Item, tape: Tape) -> None:
        """The run's clock stopped this item after its last call, so the replay stops there too."""
        work = asyncio.ensure_future(self.work(item, tape))
        while tape.unused_calls() and not work.done():
            await asyncio.wait([work], timeout=0.01)
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        if tape.unused_calls():
            tape.check()

    def _finish(self, state: ItemState, result: ItemResult, tally: StepTally) -> ItemState:
        if isinstance(outcome := result.outcome, Diverged):
            raise outcome
        self.run.record(outcome, result.live_calls)
        tally.add(outcome)
        if outcome.status == "accepted":
            return self.apply(state, outcome.output)
        return state.stopped_by(outcome)


def _join(
    items: ItemFile, selected: ItemFile, results: Iterator[ItemResult]
) -> Iterator[tuple[ItemState, ItemResult | None]]:
    """Every item in input order, each selected one with the result that has its id."""
    ids = (item.id for item in selected)
    wanted, early = next(ids, None), dict[str, ItemResult]()
    for state in items.states():
        if state.id == wanted:
            while wanted not in early:
                result = next(results)
                early[result.id] = result
            wanted = next(ids, None)
        yield state, early.pop(state.id, None)
