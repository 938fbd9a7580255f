"""The flow's side of its workers: Prefect's process pool, or a Dask cluster."""

import logging
import math
import multiprocessing
import os
import secrets
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import prefect
from prefect.context import FlowRunContext
from prefect.task_runners import ProcessPoolTaskRunner

from pinfold.artifacts import code
from pinfold.engine import dealing
from pinfold.engine.session import Done, Session, Step
from pinfold.errors import PinfoldError, ServiceError, require
from pinfold.items import Item
from pinfold.log import logger
from pinfold.specs import RunSettings
from pinfold.threads import in_thread
from pinfold.workers import worker_task
from pinfold.workers.batches import Batch, Order

_CONNECT_SECONDS = 10
_WAIT_FOR_A_WORKER = 300


def check(settings: RunSettings) -> None:
    if settings.task_runner == "dask":
        require("prefect_dask", extra="dask", purpose="task_runner: dask")


def _serve_the_flow_alone() -> None:
    """A pool's process leaves a Ctrl-C to the flow, and does not outlive a flow that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _dask(settings: RunSettings, workers: int) -> Any:
    from prefect_dask import DaskTaskRunner

    if not os.environ.get("PINFOLD_DEBUG"):
        logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    if settings.scheduler:
        return DaskTaskRunner(
            address=settings.scheduler, client_kwargs={"timeout": _CONNECT_SECONDS}
        )
    cluster = {"n_workers": workers, "threads_per_worker": 1, "silence_logs": logging.CRITICAL + 1}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return DaskTaskRunner(
        cluster_kwargs=cluster | loopback | {"scheduler_kwargs": {"dashboard": False}}
    )


def _elsewhere() -> None:
    """Stands for the project's flow in what Prefect sends a worker, which cannot import that."""


class Pool:
    """The workers of one attempt."""

    def __init__(self, session: Session) -> None:
        self._session, self._settings = session, session.job.settings
        check(self._settings)
        self._local = self._settings.workers or os.cpu_count() or 1
        self._stack = ExitStack()
        self._runner: Any = self._stack.enter_context(
            _dask(self._settings, self._local)
            if self._settings.task_runner == "dask"
            else ProcessPoolTaskRunner(self._local, initializer=_serve_the_flow_alone)
        )

    def workers(self) -> int:
        if self._settings.task_runner != "dask":
            return self._local
        try:
            client = self._runner.client
            if not client.nthreads():
                logger.info("Waiting for a Dask worker")
                client.wait_for_workers(1, timeout=_WAIT_FOR_A_WORKER)
            present = len(client.nthreads()) or 1
            return min(self._settings.workers or present, present)
        except (OSError, RuntimeError) as error:
            raise ServiceError(
                f"cannot use Dask at {self._settings.scheduler or 'this machine'}: {error}; start "
                "its scheduler and a worker, or pass --scheduler ADDRESS or --task-runner threads"
            ) from None

    def run(self, task: prefect.Task[..., list[Done]], batch: Batch) -> list[Done]:
        job, folder = self._session.job, self._session.folder
        address = job.store.address.public_url if job.on_other_machines else job.store.address
        order = Order(address, folder.run_id, self._session.attempt, secrets.token_hex(4))
        job.store.create(order.key(folder), batch)
        context = FlowRunContext.get()
        assert context
        flow = prefect.Flow(_elsewhere, name=context.flow.name if context.flow else None)
        try:
            with context.model_copy(update={"flow": flow, "task_runner": self._runner}):
                return task.submit(order).result()
        except PinfoldError:
            raise
        except Exception as error:
            raise ServiceError(f"a worker failed: {code.describe_error(error)}") from None
        finally:
            with suppress(ServiceError):
                job.store.backend.delete(order.key(folder))

    def close(self) -> None:
        with self._stack, suppress(ServiceError):
            self._session.folder.delete_work()


class Dealer(dealing.Dealer):
    """One batch for each worker at a time, so that their shares add up to the run's limits."""

    def __init__(self, pool: Pool, session: Session, step: Step, name: str, items: int) -> None:
        super().__init__(session, step, name, items)
        self._pool = pool
        concurrency = session.job.settings.concurrency
        self.width = min(pool.workers(), concurrency, items)
        # Several waves of items, since a worker is partly idle during a batch's last.
        ample = max(dealing.batch_size(items), 4 * concurrency // self.width)
        self.size = min(ample, math.ceil(items / self.width))

    def deal(self, items: Sequence[Item], when_done: Callable[[], None]) -> dealing.Pending:
        batch = Batch(
            agent=self.step.name,
            step=self.name,
            items=list(items),
            workers=self.width,
        )
        future = in_thread(lambda: self._pool.run(self._task(worker_task.hand_over, items), batch))
        future.add_done_callback(lambda _: when_done())
        return future.result
