"""A worker's child process, which is given ids and fetches all else from the store."""

import atexit
import os
import threading
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, suppress
from functools import partial

from pinfold import cache
from pinfold.agents.budgets import SharedSpending
from pinfold.artifacts import code
from pinfold.bundles import transfer
from pinfold.bundles.project import store_address
from pinfold.engine import loader, planner
from pinfold.engine.agent_step import AgentStep
from pinfold.engine.context import RunContext
from pinfold.engine.executor import ItemResult
from pinfold.engine.job import Job
from pinfold.environments import lockfile
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.prefect_api import internals
from pinfold.store import Store, runs
from pinfold.store.backend import Missing
from pinfold.threads import in_thread
from pinfold.workers.batches import Batch, BatchReference

_POLL_SECONDS = 2.0

_worker: "_Worker | None" = None


def run_batch(reference: BatchReference, prefect_context: bytes) -> list[ItemResult]:
    global _worker
    with loader.importing:
        _worker = _worker or _Worker(reference)
    with internals.restored_context(prefect_context):
        try:
            return _worker.run_batch(reference)
        except CancelledError:
            raise PinfoldError("the flow cancelled this batch") from None


class _Worker:
    """Runs the batches of one attempt."""

    def __init__(self, reference: BatchReference) -> None:
        store, attempt = _open_store(reference), reference.attempt
        folder = runs.RunFolder(store, reference.run_id)
        try:
            start = folder.start(attempt)
        except Missing:
            raise ServiceError(
                f"a worker on {runs.this_process().host} finds no run {reference.run_id} in "
                f"{store.backend.url}; give it the flow's store, as PINFOLD_STORE"
            ) from None
        atexit.register((until_exit := ExitStack()).close)
        scratch = until_exit.enter_context(cache.scratch())
        bundle = transfer.materialise(store, start.plan.bundle_id, scratch / "bundle")
        lockfile.check_worker_matches(start.environment, bundle.root)
        code.activate(bundle.root, permanent=True)
        loader.load_flow(bundle, start.plan.flow)  # For whatever its module sets up on import.
        settings = planner.merge_settings(start.settings, {"task_runner": "threads"})
        job = Job(store, start.plan, bundle, settings, scratch)
        self._spending = SharedSpending(store, f"{folder.work}{attempt}/spent/")
        self._run = RunContext(job, attempt, loader.AgentLoader(job), self._spending)

    def run_batch(self, reference: BatchReference) -> list[ItemResult]:
        key = reference.key(self._run.folder)
        batch = self._run.job.store.read(key, Batch)
        try:
            self._run.agents.load(batch.agent)
        except UsageError as error:
            raise UsageError(f"on the worker at {runs.this_process().host}, {error}") from None
        self._spending.workers = batch.workers
        self._sync_spending()
        run, ended = self._run.with_journal(reference.batch, batch.workers), threading.Event()
        assert run.journal
        with closing(run.journal):
            in_thread(partial(_cancel_when_deleted, key, run, ended))
            try:
                results: list[ItemResult] = []
                run.executor.run(
                    AgentStep(run, batch.agent, batch.step), batch.items, results.append
                )
            finally:
                ended.set()
        self._sync_spending()
        return results

    def _sync_spending(self) -> None:
        if self._run.job.bundle.catalog.has_budget:
            self._spending.sync()


def _open_store(reference: BatchReference) -> Store:
    if not isinstance(reference.store, str):
        return Store(reference.store)
    os.environ.setdefault("PINFOLD_STORE", reference.store)
    return Store(store_address(None))


def _cancel_when_deleted(key: str, run: RunContext, ended: threading.Event) -> None:
    """Dask cannot stop a task that has begun, so the flow deletes its batch from the store."""
    while not ended.wait(_POLL_SECONDS):
        with suppress(ServiceError):
            if run.job.store.backend.size(key) is None:
                run.cancel()
