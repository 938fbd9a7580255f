"""A worker's child process, which is given ids and fetches all else from the store."""

import atexit
import socket
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing

from pinfold import cache
from pinfold.agents.budgets import SharedSpending
from pinfold.artifacts import code
from pinfold.bundles import transfer
from pinfold.bundles.project import store_address
from pinfold.engine import loader, planner
from pinfold.engine.context import RunContext
from pinfold.engine.job import Job
from pinfold.engine.steps.agent import AgentStep
from pinfold.environments import mismatches
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.prefect_api import internals
from pinfold.recording.seal import Seal
from pinfold.store import Store, runs
from pinfold.store.address import adopt_store
from pinfold.store.backend import Missing
from pinfold.workers.consumer import Consumer
from pinfold.workers.reference import TaskReference
from pinfold.workers.work_queue import WorkQueue

_worker: "_Worker | None" = None
_seal = Seal(replay=False, forwards=True)


def consume(reference: TaskReference, prefect_context: bytes) -> None:
    global _worker
    with loader.importing:
        _worker = _worker or _Worker(reference)
    with internals.restored_context(prefect_context), _seal.applied():
        try:
            _worker.consume(reference)
        except CancelledError:
            raise PinfoldError("the flow cancelled this task") from None


def unfinished_chunks(reference: TaskReference) -> set[int]:
    folder = runs.RunFolder(_open_store(reference), reference.run_id)
    return WorkQueue(folder, reference.attempt, reference.queue_id).claimed_by(reference.task_id)


class _Worker:
    """Runs the tasks of one attempt."""

    def __init__(self, reference: TaskReference) -> None:
        store, attempt = _open_store(reference), reference.attempt
        folder = runs.RunFolder(store, reference.run_id)
        try:
            start = folder.start(attempt)
        except Missing:
            raise ServiceError(
                f"a worker on {socket.gethostname()} finds no run {reference.run_id} in "
                f"{store.backend.url}; give it the flow's store, as PINFOLD_STORE"
            ) from None
        atexit.register((until_exit := ExitStack()).close)
        scratch = until_exit.enter_context(cache.scratch())
        bundle = transfer.materialise(store, start.plan.bundle_id, scratch / "bundle")
        mismatches.check_worker_matches(start.environment, bundle.root)
        code.activate(bundle.root, permanent=True)
        with _seal.applied():
            loader.load_flow(bundle, start.plan.flow)  # For whatever its module sets up on import.
        settings = planner.merge_settings(start.settings, {"task_runner": "threads"})
        job = Job(store, start.plan, bundle, settings, scratch)
        self._spending = SharedSpending(store, folder.spending(attempt))
        self._run = RunContext(job, attempt, loader.AgentLoader(job), self._spending, _seal)

    def consume(self, reference: TaskReference) -> None:
        queue = WorkQueue(self._run.folder, reference.attempt, reference.queue_id)
        if (step := queue.step()) is None:
            return  # The other tasks finished the step before this one had a thread.
        try:
            self._run.agents.load(step.agent)
        except UsageError as error:
            raise UsageError(f"on the worker at {socket.gethostname()}, {error}") from None
        self._spending.workers = step.workers
        self._sync_spending()
        run = self._run.with_journal(
            reference.task_id, step.workers, step.slots(reference.position)
        )
        journal = run.journal
        assert journal
        assert run.models

        def before_results() -> None:
            journal.flush()
            self._sync_spending()  # The next step may begin as soon as the flow has the results.

        with closing(journal):
            try:
                Consumer(
                    queue,
                    reference.task_id,
                    reference.position,
                    step.workers,
                    AgentStep(run, step.agent, step.label),
                    run.executor,
                    before_results,
                    run.models.waiting_for,
                    run.models.assume_answered,
                ).run()
            finally:
                run.cancel()

    def _sync_spending(self) -> None:
        if self._run.job.bundle.catalog.has_budget:
            self._spending.sync()


def _open_store(reference: TaskReference) -> Store:
    if not isinstance(reference.store, str):
        return Store(reference.store)
    adopt_store(reference.store)
    return Store(store_address(None))
