"""A worker's process, which is given ids and fetches all else from the store."""

import os
import threading
from contextlib import ExitStack, closing, suppress

from pinfold import cache
from pinfold.agents.budgets import SharedSpending
from pinfold.artifacts import code
from pinfold.bundles import transfer
from pinfold.bundles.project import store_address
from pinfold.engine import planner
from pinfold.engine.job import Job
from pinfold.engine.session import Done, Means, Session
from pinfold.engine.steps import Asking
from pinfold.environments import lockfile
from pinfold.errors import ServiceError, UsageError
from pinfold.flows import launching
from pinfold.store import Store, runs
from pinfold.store.backend import Missing
from pinfold.workers.batches import Batch, Order

_LOOK_SECONDS = 2.0

held = ExitStack()
"""What this process has until it ends."""


def _store_of(order: Order) -> Store:
    if not isinstance(order.store, str):
        return Store(order.store)
    os.environ.setdefault("PINFOLD_STORE", order.store)
    return Store(store_address(None))


class Worker:
    """For the batches of one attempt."""

    def __init__(self, order: Order) -> None:
        store = _store_of(order)
        self._folder, self._attempt = runs.RunFolder(store, order.run_id), order.attempt
        try:
            start = self._folder.start(order.attempt)
        except Missing:
            raise ServiceError(
                f"a worker on {runs.this_process().host} finds no run {order.run_id} in "
                f"{store.backend.url}; give it the flow's store, as PINFOLD_STORE"
            ) from None
        scratch = held.enter_context(cache.scratch())
        bundle = transfer.materialise(store, start.plan.bundle_id, scratch / "bundle")
        lockfile.check_worker_matches(start.environment, bundle.root)
        code.activate(bundle.root)
        settings = planner.merge_settings(start.settings, {"task_runner": "threads"})
        self._job = Job(store, start.plan, bundle, scratch / "input.jsonl", settings, scratch)
        launching.declared_flow(self._job)  # For whatever its module sets up as it is imported.
        self._spending = SharedSpending(store, f"{self._folder.work}{order.attempt}/spent/")
        self._means = Means(self._job, order.attempt, self._spending)
        self._compiling = threading.Lock()

    def do(self, order: Order) -> list[Done]:
        key = order.key(self._folder)
        batch = self._job.store.read(key, Batch)
        self._spending.workers = batch.workers
        self._exchange_spending()
        session = Session(self._job, self._attempt, self._means, order.batch, batch.workers)
        assert session.journal
        ended = threading.Event()
        with closing(session.journal):
            self._compile(session, batch.agent)
            threading.Thread(target=self._watch, args=[key, session, ended], daemon=True).start()
            try:
                results = session.work_on(Asking(batch.agent), batch.step, batch.items)
            finally:
                ended.set()
        self._exchange_spending()
        return [each for each in results if isinstance(each, Done)]

    def _compile(self, session: Session, agent: str) -> None:
        try:
            with self._compiling:
                session.agent(agent)
        except UsageError as error:
            raise UsageError(f"on the worker at {runs.this_process().host}, {error}") from None

    def _exchange_spending(self) -> None:
        if self._job.bundle.catalog.has_budget:
            self._spending.exchange()

    def _watch(self, key: str, session: Session, ended: threading.Event) -> None:
        """Dask cannot stop a task that has begun, so the flow says it through the store."""
        while not ended.wait(_LOOK_SECONDS):
            with suppress(ServiceError):
                if self._job.store.backend.size(key) is None:
                    session.cancel()
