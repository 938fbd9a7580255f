"""What the tasks of one attempt share within a process: its agents, its recording, its limits."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from pinfold.actions.performing import Performer
from pinfold.agents.agent import Agent
from pinfold.agents.answering import Services
from pinfold.agents.models import Models
from pinfold.errors import UsageError, suggest
from pinfold.items import Item
from pinfold.orchestration.job import Job
from pinfold.recording import journal
from pinfold.recording.archive import Archive
from pinfold.recording.tape import Diverged, Divergence, Live, Tape, difference, playing
from pinfold.records.recording import Outcome
from pinfold.secrets import Secrets
from pinfold.specs import RunSettings
from pinfold.store import runs

Work = Callable[[Item, Tape], Awaitable[Outcome]]

_VERDICT = {"status", "output", "violations", "failure"}


@dataclass(frozen=True)
class Done:
    outcome: Outcome
    live_calls: int


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """All of a process's calls go through one loop, so that its tasks share connections."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="pinfold", daemon=True).start()
    return loop


@cache
def models_for(settings: RunSettings) -> Models:
    return Models(settings)


class Session:
    def __init__(self, job: Job, attempt: int) -> None:
        self.job, self.attempt = job, attempt
        self.folder = runs.RunFolder(job.store, job.plan.run_id)
        self.secrets = Secrets.of(job.bundle.catalog.pointers.values())
        self.archive = self._own_recording()
        self._borrowed = Archive.of(runs.load(job.store, job.borrows)) if job.borrows else None
        self.journal = None if job.replay else journal.Journal(self.folder, attempt)
        self.services = Services(
            models_for(job.settings).send,
            Performer(job.store, job.plan.run_id, attempt, self.secrets, enabled=job.plan.actions),
        )
        self._agents: dict[str, Agent] = {}
        self._loop = _event_loop(os.getpid())
        self._places = asyncio.Semaphore(job.settings.concurrency)
        self._running: set[Future[Any]] = set()
        self._cancelled = False

    def _own_recording(self) -> Archive | None:
        if self.job.replay:
            return Archive.of(runs.load(self.job.store, self.folder.run_id))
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
        sources = filter(None, (self._borrowed, self.archive))
        recorded = [call for source in sources for call in source.reusable(step, item)]
        live = Live(self.journal.append, self.secrets, borrowed=self._borrowed is not None)
        return Tape(step, item, recorded, live, **options)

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
        update: dict[str, Any] = {"calls": [call.id for call in tape.calls]}
        if failure := outcome.failure:
            update["failure"] = failure.model_copy(
                update={"message": self.secrets.clean(failure.message)}
            )
        outcome = outcome.model_copy(update=update)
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


def compile_agent(job: Job, name: str) -> Agent:
    """The agent, and unless this is a replay, its model and index made ready."""
    bundle = job.bundle
    if name not in bundle.catalog.agents:
        raise UsageError(f'there is no agent "{name}"; {suggest(name, bundle.catalog.agents)}')
    agent = Agent(bundle.root, bundle.catalog, name, bundle.manifest.flow_params(job.plan.flow))
    if not job.replay and job.plan.input.items:
        models_for(job.settings).connect(agent.pointer, agent.pointer_where("api_key_env"))
        if agent.spec.retrieve:
            agent.index.prepare()
    return agent
