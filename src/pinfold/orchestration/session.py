"""What the tasks of one attempt share within a process: its agents, its recording, its limits."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any
from weakref import WeakSet

from pinfold.actions.performing import Performer
from pinfold.agents import tracing
from pinfold.agents.agent import Agent
from pinfold.agents.casework import Services
from pinfold.agents.models import Models
from pinfold.artifacts import code
from pinfold.errors import UsageError, suggest
from pinfold.items import Item
from pinfold.orchestration.job import Job, variation_of
from pinfold.recording import journal, varied
from pinfold.recording.archive import Archive
from pinfold.recording.tape import Diverged, Divergence, Live, Tape, difference, playing
from pinfold.records.recording import Call, Outcome
from pinfold.secrets import Secrets
from pinfold.specs import RunSettings
from pinfold.store import Store, runs

Work = Callable[[Item, Tape], Awaitable[Outcome]]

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
def models_for(settings: RunSettings) -> Models:
    return Models(settings)


def _tracer(job: Job) -> tracing.Tracer | None:
    if job.replay or (provider := tracing.provider()) is None:
        return None
    return tracing.Tracer(provider, job.plan.run_id, job.bundle.id, job.bundle.catalog.pointers)


class Session:
    def __init__(self, job: Job, attempt: int) -> None:
        self.job, self.attempt = job, attempt
        self.folder = runs.RunFolder(job.store, job.plan.run_id)
        self.secrets = Secrets.of(job.bundle.catalog.pointers.values())
        self.archive = self._own_recording()
        self._borrowed = _recording_of(job.store, job.borrows.run_id) if job.borrows else None
        self.variation = variation_of(job.bundle)
        self.journal = None if job.replay else journal.Journal(self.folder, attempt)
        self.services = Services(
            models_for(job.settings).send,
            Performer(job.store, job.plan.run_id, attempt, self.secrets, enabled=job.plan.actions),
            models=None if job.replay else models_for(job.settings),
            tracer=_tracer(job),
        )
        self._agents: dict[str, Agent] = {}
        with _first_use:
            self._loop = _event_loop(os.getpid())
        self._places = asyncio.Semaphore(job.settings.concurrency)
        self._running: set[Future[Any]] = set()
        self._cancelled = False
        _sessions.add(self)

    def _own_recording(self) -> Archive | None:
        if self.job.replay:
            return Archive.of(runs.load(self.job.store, self.folder.run_id, self.attempt))
        return Archive.so_far(self.folder) if self.attempt > 1 else None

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
        recorded += self.archive.reusable(step, item) if self.archive else []
        live = Live(self.journal.append, self.secrets, borrowed=self._borrowed is not None)
        if tracer := self.services.tracer:
            return tracing.TracedTape(tracer, self.variation, step, item, recorded, live, **options)
        return varied.VariedTape(self.variation, step, item, recorded, live, **options)

    def _borrowable(self, step: str, item: str) -> list[Call]:
        steps = self.job.borrows.steps if self.job.borrows else ()
        if self._borrowed is None or not (steps is None or step in steps):
            return []
        return [
            call
            for call in self._borrowed.reusable(step, item)
            if call.kind != "action" and not varied.reaches(self.variation, call)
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

    def work_on(
        self, step: str, items: Sequence[Item], work: Work, seconds: float | None
    ) -> list[Done | Diverged]:
        """Blocks the calling task while the process's event loop does the items."""

        async def one(item: Item) -> Done | Diverged:
            async with self._places:
                tape = self.tape(step, item.id, seconds=seconds)
                try:
                    with self.recording(tape):
                        outcome = await work(item, tape)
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


_sessions = WeakSet[Session]()


def cancel_all() -> None:
    for each in list(_sessions):
        each.cancel()


@lru_cache(maxsize=8)
def _recording_of(store: Store, run_id: str) -> Archive:
    return Archive.of(runs.load(store, run_id))


def compile_agent(job: Job, name: str) -> Agent:
    """The agent, and unless this is a replay, its model, indexes and servers made ready."""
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
    if not job.replay and job.plan.input.items and name not in variation.skipped:
        models_for(job.settings).connect(agent.pointer, agent.pointer_where("api_key_env"))
        for index in agent.index_names:
            agent.index(index).prepare()
        for server in agent.servers:
            server.start(agent.listings[server.name])
    return agent
