"""What the tasks of one attempt share within a process: its agents, its recording, its limits."""

import asyncio
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Protocol
from weakref import WeakSet

from pinfold.actions.runner import ActionRunner
from pinfold.agents import tracing
from pinfold.agents.agent import Agent
from pinfold.agents.budgets import Spending
from pinfold.agents.invocation import Services
from pinfold.artifacts import code
from pinfold.bundles.bundle import variation_of
from pinfold.engine.job import Job
from pinfold.errors import ServiceError, UsageError, suggest
from pinfold.items import Item, ItemState
from pinfold.models import pointers
from pinfold.models.client import ModelClient
from pinfold.recording import journal, overrides
from pinfold.recording.reader import Recording
from pinfold.recording.tape import Diverged, Divergence, Live, Tape, difference, playing
from pinfold.records.recording import Call, Outcome
from pinfold.secrets import Secrets
from pinfold.specs import RunSettings
from pinfold.store import Store, runs

_VERDICT = {"status", "output", "violations", "failure"}


@dataclass(frozen=True)
class Done:
    outcome: Outcome
    live_calls: int


_first_use = threading.Lock()
"""`cache` alone would let two trials that start together each make a loop."""


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """All of a process's calls go through one loop, so that its tasks share connections."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="pinfold", daemon=True).start()
    return loop


@cache
def models_for(settings: RunSettings) -> ModelClient:
    return ModelClient(settings)


def _tracer(job: Job) -> tracing.Tracer | None:
    if job.replay or (provider := tracing.provider()) is None:
        return None
    return tracing.Tracer(provider, job.plan.run_id, job.bundle.id, job.bundle.catalog.pointers)


class Means:
    """What is slow to make, and so is made once for an attempt in a process."""

    def __init__(self, job: Job, attempt: int, spending: Spending) -> None:
        store, run_id = job.store, job.plan.run_id
        self.spending = spending
        self.secrets = Secrets.of(job.bundle.catalog.pointers.values())
        self.variation = variation_of(job.bundle)
        self.performer = ActionRunner(
            store, run_id, attempt, self.secrets, enabled=job.plan.actions
        )
        self.agents: dict[str, Agent] = {}
        self.archive: Recording | None = None
        if job.replay:
            self.archive = Recording.of(runs.load(store, run_id, attempt))
        elif attempt > 1:
            self.archive = Recording.so_far(runs.RunFolder(store, run_id))
            if job.bundle.catalog.has_budget:
                spending.carry_over(self.archive.usage())


class Session:
    """The flow has one for a whole attempt. A worker has one for each `batch`.

    It then has the share of one in `workers` of the run's limits.
    """

    def __init__(
        self, job: Job, attempt: int, means: Means | None = None, batch: str = "", workers: int = 1
    ) -> None:
        self.job, self.attempt = job, attempt
        self.folder = runs.RunFolder(job.store, job.plan.run_id)
        means = means or Means(job, attempt, Spending())
        self.secrets, self.variation, self.archive = means.secrets, means.variation, means.archive
        self._agents = means.agents
        self._borrowed = _recording_of(job.store, job.borrows.run_id) if job.borrows else None
        self._earlier = [self.archive] if self.archive else []
        models, performer = models_for(job.settings), means.performer
        if batch:
            # A worker that died may have got some way through it.
            journal.rescue(self.folder, begun := journal.stem(attempt, batch))
            self._earlier.append(Recording.so_far(self.folder, begun))
            models = models.share(workers)
        self.journal = None if job.replay else journal.Journal(self.folder, attempt, batch)
        if self.journal:
            performer = performer.writing(self.journal, on_a_worker=bool(batch))
        self.services = Services(
            models.send, performer, means.spending, None if job.replay else models, _tracer(job)
        )
        with _first_use:
            self._loop = _event_loop(os.getpid())
        self._places = asyncio.Semaphore(job.settings.concurrency // workers)
        self._running: set[Future[Any]] = set()
        self._cancelled = False
        _sessions.add(self)

    def agent(self, name: str) -> Agent:
        if name not in self._agents:
            self._agents[name] = compile_agent(self.job, name)
        return self._agents[name]

    def tape(self, step: str, item: str, **options: Any) -> Tape:
        if self.journal is None:
            assert self.archive
            outcome = self.archive.outcome(step, item, self.attempt)
            recorded = self.archive.behind(outcome) if outcome else []
            return Tape(step, item, recorded, None, **options)
        recorded = self._borrowable(step, item)
        recorded += [call for archive in self._earlier for call in archive.reusable(step, item)]
        live = Live(self.journal.append, self.secrets, borrowed=self._borrowed is not None)
        if tracer := self.services.tracer:
            return tracing.TracedTape(tracer, self.variation, step, item, recorded, live, **options)
        return overrides.VariedTape(self.variation, step, item, recorded, live, **options)

    def _borrowable(self, step: str, item: str) -> list[Call]:
        steps = self.job.borrows.steps if self.job.borrows else ()
        if self._borrowed is None or not (steps is None or step in steps):
            return []
        return [
            call
            for call in self._borrowed.reusable(step, item)
            if call.kind != "action" and not overrides.reaches(self.variation, call)
        ]

    @contextmanager
    def recording(self, tape: Tape) -> Iterator[None]:
        try:
            with playing(tape):
                yield
        except Diverged:
            tape.close()
            raise
        tape.close()

    def done(self, tape: Tape, outcome: Outcome) -> Done:
        calls = [call.id for call in tape.calls]
        outcome = Outcome.model_validate(
            self.secrets.clean(outcome.model_dump()) | {"calls": calls}
        )
        if self.job.replay:
            self._compare(outcome)
        return Done(outcome, tape.live_model_calls)

    def _compare(self, outcome: Outcome) -> None:
        assert self.archive
        recorded = self.archive.outcome(outcome.step, outcome.item, self.attempt)
        before = recorded.model_dump(mode="json", include=_VERDICT) if recorded else None
        after = outcome.model_dump(mode="json", include=_VERDICT)
        if before != after:
            raise Diverged(
                Divergence(
                    step=outcome.step,
                    item=outcome.item,
                    reason="the outcome differs" if recorded else "the run had no such step",
                    difference=difference(before, after),
                )
            )

    def work_on(self, step: "Step", name: str, items: Sequence[Item]) -> list[Done | Diverged]:
        """Blocks the calling task while the process's event loop does the items."""
        seconds = step.seconds(self)

        async def one(item: Item) -> Done | Diverged:
            async with self._places:
                tape = self.tape(name, item.id, seconds=seconds)
                try:
                    with self.recording(tape):
                        outcome = await step.work(self, item, tape)
                    return self.done(tape, outcome)
                except Diverged as diverged:
                    return diverged

        async def every() -> list[Done | Diverged]:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(item)) for item in items]
            except ExceptionGroup as several:
                raise several.exceptions[0] from None
            return [task.result() for task in tasks]

        future = asyncio.run_coroutine_threadsafe(every(), self._loop)
        self._running.add(future)
        try:
            if self._cancelled:
                future.cancel()
            return future.result()
        finally:
            self._running.discard(future)

    def cancel(self) -> None:
        self._cancelled = True
        for future in list(self._running):
            future.cancel()
        self.services.performer.stop()


class Step(Protocol):
    """What an agent or an action does with one item."""

    name: str

    def seconds(self, session: Session) -> float | None: ...

    async def work(self, session: Session, item: Item, tape: Tape) -> Outcome: ...

    def passed(self, row: ItemState, outcome: Outcome) -> ItemState: ...


_sessions = WeakSet[Session]()


def cancel_all() -> None:
    for each in list(_sessions):
        each.cancel()
        if each.journal:
            with suppress(ServiceError, OSError):
                each.journal.flush()


@lru_cache(maxsize=8)
def _recording_of(store: Store, run_id: str) -> Recording:
    return Recording.of(runs.load(store, run_id))


def compile_agent(job: Job, name: str) -> Agent:
    """The agent, with its model, indexes and servers made ready if this process will ask it."""
    bundle = job.bundle
    if name not in bundle.catalog.agents:
        raise UsageError(f'there is no agent "{name}"; {suggest(name, bundle.catalog.agents)}')
    agent = Agent(bundle.root, bundle.catalog, name, bundle.manifest.flow_params(job.plan.flow))
    # Checked as the bundle was copied, so a large index need not be hashed again.
    agent.index_hashes = {f.name: f.sha256 for f in bundle.manifest.files if f.kind == "index"}
    variation = variation_of(bundle)
    agent.unrepaired = set(variation.unrepaired.get(agent.spec.policy or "", ()))
    for tool in [*agent.lookups.values(), *agent.tools.values()]:
        if reference := variation.tools.get(tool.name):
            tool.function = code.resolve(reference, f"the stand-in for {tool.name}")
    if job.replay or not job.plan.input.items or name in variation.skipped:
        return agent
    if not job.on_workers:
        models_for(job.settings).connect(agent.pointer, agent.pointer_where("api_key_env"))
        for index in agent.index_names:
            agent.index(index).prepare()
        for server in agent.servers:
            server.start(agent.listings[server.name])
    elif not job.on_other_machines:
        pointers.api_key(agent.pointer, agent.pointer_where("api_key_env"))
    return agent
