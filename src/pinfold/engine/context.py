"""The run context: all the state of one attempt in one process."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

from pinfold import log
from pinfold.actions.context import ActionContext
from pinfold.actions.runner import ActionRunner
from pinfold.agents import tracing
from pinfold.agents.budgets import SharedSpending, Spending
from pinfold.engine import waiting
from pinfold.engine.batches import attempt as batch_attempt
from pinfold.engine.borrowing import Borrower
from pinfold.engine.executor import Executor, LocalExecutor
from pinfold.engine.job import Job
from pinfold.engine.lineage import Computed
from pinfold.engine.loader import AgentLoader
from pinfold.engine.tally import StepTally
from pinfold.errors import ServiceError, UsageError
from pinfold.gate.verdict import Gate
from pinfold.models.client import ModelClient, connections_for
from pinfold.prefect_api import internals
from pinfold.processes import children
from pinfold.recording import journal, scope, stand_ins
from pinfold.recording.divergence import Diverged, Divergence
from pinfold.recording.reader import Recording
from pinfold.recording.seal import Seal
from pinfold.recording.tape import Hook, Recorder, Tape
from pinfold.records.recording import Outcome
from pinfold.secrets import Secrets
from pinfold.store import runs
from pinfold.store.fencing import Fence
from pinfold.store.file_cache import FileCache


class RunContext:
    """A replay uses it as it is. A live attempt uses the copy that `with_journal` gives."""

    def __init__(
        self,
        job: Job,
        attempt: int,
        agents: AgentLoader,
        spending: Spending | None = None,
        seal: Seal | None = None,
    ) -> None:
        store, run_id, catalog = job.store, job.plan.run_id, job.bundle.catalog
        self.job, self.attempt, self.agents = job, attempt, agents
        self.folder, self.variation = runs.RunFolder(store, run_id), agents.variation
        self.secrets = Secrets.from_env(catalog.pointers.values())
        if spending is None and job.on_workers and catalog.has_budget:
            spending = SharedSpending(store, self.folder.spending(attempt))  # For outputs' judges.
        self.spending = spending or Spending()
        self.seal = seal or Seal(replay=bool(job.replay))
        self.models: ModelClient | None = None
        if not job.replay:
            self.models = ModelClient(job.settings, job.fallbacks, connections_for(job.settings))
        self.fence = None if job.replay else Fence(self.folder, attempt)
        context, fence = ActionContext.of(job.plan), self.fence if job.plan.actions else None
        self.actions = ActionRunner(store, context, attempt, self.secrets, fence)
        self.journal: journal.Journal | None = None
        self.executor = LocalExecutor(job.settings.concurrency)
        self.workers: Executor | None = None
        """Where agent steps run, if not on `executor`."""
        self.tracer: tracing.Tracer | None = None
        if not job.replay and (provider := tracing.provider()):
            self.tracer = tracing.Tracer(provider, run_id, job.bundle.id, catalog.pointers)
        self.recordings: list[Recording] = []
        """What this run has recorded before, oldest first."""
        self.lacks_groups = False
        """Whether this is a replay of a run from which groups have been erased."""
        if job.replay:
            stored = runs.load(store, run_id, attempt)
            self.recordings, self.lacks_groups = [self._read(stored)], bool(stored.erased_groups)
        elif attempt > 1:
            self.recordings = [Recording.before(self.folder, attempt)]
        earlier = None if job.replay else waiting.earlier_wait(self.folder, attempt)
        self.waits = waiting.Waits(job.settings, attempt, earlier)
        recorded = next(iter(self.recordings), None)
        self.batching = batch_attempt.for_attempt(job, attempt, earlier, recorded, self.secrets)
        if recorded and catalog.has_budget and not job.replay:
            self.spending.carry_over(recorded.replies())
        terms = job.borrowed
        self.borrower = Borrower(store, job.bundle, terms, self.variation) if terms else None
        FileCache(store).serve()
        log.scrub = self.secrets.scrub
        internals.redact_outgoing()
        self.tallies: list[StepTally] = []
        self.computed: list[Computed] = []
        self.output_policies: dict[str, str | None] = {}
        """For each output that `with_output` has computed, the name of its policy."""
        self.output_gates: dict[str, Gate | None] = {}
        """And its gate, which a person's correction of it must pass."""
        self.live_calls = 0
        self.stopped = False
        """Whether an item has met something that is no fault of its own, such as a spent budget."""
        self._step_uses, self._file_numbers = Counter[str](), itertools.count(1)

    def _read(self, replayed: runs.Run) -> Recording:
        return Recording.of(replayed)

    @classmethod
    def current(cls, what: str) -> Self:
        """The context of the flow that is calling `what`, a public function."""
        if isinstance(run := scope.current().run, cls):
            return run
        raise UsageError(f"{what} works only inside a @pinfold.flow; start one with: pinfold run")

    def with_journal(self, task_id: str = "", workers: int = 1, slots: int = 1) -> Self:
        """A copy that records. A worker's is for one task, with 1/`workers` of the rates."""
        assert self.models
        run = copy.copy(self)
        if task_id:
            # A worker that died may have got some way through this task.
            own = runs.segment_prefix(self.attempt, task_id)
            journal.upload_leftovers(self.folder, own)
            run.recordings = [*self.recordings, Recording.so_far(self.folder, own)]
            run.models = self.models.share(workers)
            run.executor = LocalExecutor(slots)
        run.journal = journal.Journal(self.folder, self.attempt, task_id)
        run.actions = self.actions.with_journal(run.journal)
        _live.add(run)
        return run

    def tape(self, step: str, item: str, **options: Any) -> Tape:
        """A tape with every recorded call that may serve this item in this step."""
        if self.journal is None:
            outcome = self.recordings[0].outcome(step, item, self.attempt)
            calls = self.recordings[0].calls_of(outcome) if outcome else []
            return Tape(step, item, calls, None, outcome, **options)
        calls, outcome = self.borrower.reusable(step, item) if self.borrower else ([], None)
        failures_from = self.waits.earlier.first_attempt if self.waits.earlier else None
        for recording in self.recordings:
            more, later = recording.reusable(step, item, failures_from)
            calls, outcome = calls + more, later or outcome
        hooks: list[Hook] = [partial(stand_ins.hook, self.variation)]
        hooks += [self.tracer.hook] if self.tracer else []
        borrowed, overdue = bool(self.borrower), self.waits.overdue
        recorder = Recorder(self.journal.append, self.secrets, hooks, borrowed, overdue)
        return Tape(step, item, calls, recorder, outcome, **options)

    def record(self, outcome: Outcome, live_calls: int) -> None:
        """Only the flow writes outcomes, so of a task that ran twice, the one it used is kept."""
        self.live_calls += live_calls
        self.stopped |= bool(outcome.failure and outcome.failure.stops_the_run)
        if self.journal:
            self.journal.append(outcome)
        else:
            self.recordings[0].mark_replayed(outcome)

    def check_replayed(self) -> None:
        """A replay must reach every outcome that the run did."""
        if self.job.replay and (left := self.recordings[0].first_not_replayed(self.attempt)):
            reason = "the run took this step with this item, and the replay did not"
            raise Diverged(Divergence(step=left.step, item=left.item, reason=reason))

    def step_label(self, name: str) -> str:
        """`classify`, and `classify#2` where the flow uses it again."""
        self._step_uses[name] += 1
        return name if self._step_uses[name] == 1 else f"{name}#{self._step_uses[name]}"

    def tally_of(self, label: str) -> StepTally:
        return next(each for each in reversed(self.tallies) if each.name == label)

    def computes(self, title: str, *, is_output: bool) -> Computed:
        self.computed.append(value := Computed(title, is_output))
        return value

    def new_file(self) -> Path:
        return self.job.scratch / f"step-{self.attempt}-{next(self._file_numbers)}.jsonl"

    def cancel(self) -> None:
        self.executor.close()
        self.actions.stop()


WorkerFactory = Callable[[RunContext], Executor]

_live = WeakSet[RunContext]()


@children.on_disconnect.callback
def _cancel_all() -> None:
    for run in list(_live):
        run.cancel()
        if run.journal:
            with suppress(ServiceError, OSError):
                run.journal.flush()
