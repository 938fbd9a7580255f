"""What every step does: select items, execute them, and join their outcomes back by id."""

import asyncio
import pickle
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing

from pydantic import JsonValue

from pinfold import progress
from pinfold.bundles import output_fields
from pinfold.engine.context import RunContext
from pinfold.engine.executor import Executor, ItemResult
from pinfold.engine.tally import StepTally, ValueTally
from pinfold.errors import DamageError, ServiceError
from pinfold.items import Item, ItemFile, ItemState, Stop
from pinfold.recording import scope, waiting
from pinfold.recording.divergence import Diverged
from pinfold.recording.tape import Tape
from pinfold.records.recording import FILE_NOT_FETCHED, TIMED_OUT, ActionResult, Outcome, Usage

Predicate = Callable[[Item], bool]
_NOT_REPEATABLE = (TIMED_OUT, FILE_NOT_FETCHED)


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

    def takes(self, state: ItemState) -> bool:
        return state.active

    def enumerated_fields(self) -> output_fields.EnumeratedFields:
        """The fields of its output whose values are counted."""
        return output_fields.of_step(self.run.job.bundle, self.name)

    def map(self, items: ItemFile, where: Predicate = every_item) -> ItemFile:
        """Run the step on the accepted items that `where` selects. All others pass unchanged."""
        self.run.waits.halt_for()
        # `where` is called once for each item, since it may call a tool.
        chosen = (each for each in items.states() if self.takes(each) and where(each.item))
        selected = ItemFile.write(self.run.new_file(), chosen)
        for item in selected:
            self.check(item)
        self.run.tallies.append(tally := self.tally())
        if past := self.run.job.plan.restates:
            tally.beside = past.unaffected
        if tally.kind in ("agent", "output"):
            tally.values = ValueTally(self.enumerated_fields())
        spent = sum((each.usage for each in self.run.tallies), Usage())

        def results(advance: Callable[[int], None]) -> Iterator[ItemResult]:
            nonlocal spent
            for done, result in enumerate(self.executor.map(self, selected), 1):
                advance(done)
                if isinstance(result.outcome, Outcome):
                    spent += result.outcome.usage
                yield result

        with progress.meter(self.label, len(selected), lambda: self._status(spent)) as advance:
            pairs = _join(items, selected, results(advance))
            states = (self._next_state(state, result, tally) for state, result in pairs)
            joined = ItemFile.write(self.run.new_file(), states)
        selected.path.unlink()
        return joined

    async def process(self, item: Item) -> ItemResult:
        """Do one item, on its own tape. Executors call this."""
        tape = self.run.tape(self.label, item.id, seconds=self.seconds)
        recorded = tape.recorded_outcome if self.run.job.replay else None
        try:
            with scope.enter(run=None, tape=tape):
                if recorded and recorded.failure and recorded.failure.code in _NOT_REPEATABLE:
                    await self._replay_until_last_call(item, tape)
                    return ItemResult(item.id, recorded)
                outcome = await self.work(item, tape)
            if tape.waiting:
                tape.check()
                waits = Outcome(
                    step=self.label, item=item.id, status="errored", failure=tape.waiting
                )
                return ItemResult(item.id, waits, tape.live_model_calls)
            if recorded and (failure := outcome.failure) and failure.code == FILE_NOT_FETCHED:
                raise (ServiceError if failure.kind == "service" else DamageError)(failure.message)
            outcome = tape.finish(_with_effects(outcome, tape), self.run.secrets)
        except Diverged as diverged:
            return ItemResult(item.id, diverged)
        return ItemResult(item.id, outcome, tape.live_model_calls, self.run.seal.take_unsent())

    def _status(self, spent: Usage) -> list[str]:
        if self.run.models is None:
            return []
        waiting = self.executor.waiting_for or self.run.models.waiting_for()
        cost = (
            "cost unknown"
            if spent.cost is None
            else f"${spent.cost:,.{2 if spent.cost >= 1 else 4}f}"
        )
        return [cost, *([f"waiting for {waiting}"] if waiting else [])]

    async def _replay_until_last_call(self, item: Item, tape: Tape) -> None:
        """The clock or the store stopped this item after that, so the replay stops there too."""
        work = asyncio.ensure_future(self.work(item, tape))
        while tape.unused_calls() and not work.done():
            await asyncio.wait([work], timeout=0.01)
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
        if tape.unused_calls():
            tape.check()

    def _next_state(
        self, state: ItemState, result: ItemResult | None, tally: StepTally
    ) -> ItemState:
        if result is None:
            return state
        if isinstance(outcome := result.outcome, Diverged):
            raise outcome
        if self.run.fence:
            self.run.fence.poll()
        if kind := waiting.waits_for(outcome.failure):
            self.run.live_calls += result.live_calls
            self.run.waits.add(kind)
            return state.but(waiting=True)
        self.run.record(outcome, result.live_calls)
        self.run.seal.count(result.unrecorded)
        tally.add(outcome)
        if state.escalated:
            step, item = state.escalated[-1]
            self.run.tally_of(step).escalate(item, outcome.usage)
        if outcome.status == "accepted":
            return self.apply(state, outcome.output)
        return state.stopped_by(Stop.of(outcome))


def _with_effects(outcome: Outcome, tape: Tape) -> Outcome:
    calls = (call for call in tape.calls if call.kind == "action" and not call.failure)
    effects = dict.fromkeys(
        (call.name, ActionResult.model_validate(call.response)) for call in calls
    )
    return outcome.model_copy(update={"effects": list(effects)}) if effects else outcome


def _join(
    items: ItemFile, selected: ItemFile, results: Iterator[ItemResult]
) -> Iterator[tuple[ItemState, ItemResult | None]]:
    """Every item in input order, each selected one with the result that has its id."""
    ids = (item.id for item in selected)
    wanted = next(ids, None)
    # Results that overtake a straggler wait here: in a small cache, and beyond that on disk.
    with closing(sqlite3.connect("")) as early:
        early.execute("CREATE TABLE results (id PRIMARY KEY, result)")
        for state in items.states():
            if state.id != wanted or not state.active:
                yield state, None
                continue
            if row := early.execute("SELECT result FROM results WHERE id = ?", [wanted]).fetchone():
                early.execute("DELETE FROM results WHERE id = ?", [wanted])
                result = pickle.loads(row[0])
            else:
                while (result := next(results)).id != wanted:
                    early.execute(
                        "INSERT INTO results VALUES (?, ?)", [result.id, pickle.dumps(result)]
                    )
            yield state, result
            wanted = next(ids, None)
    next(results, None)  # Lets the executor's last tasks end.
