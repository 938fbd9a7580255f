"""The executor that sends an agent step to workers: Prefect's process pool, or a Dask cluster."""

import atexit
import logging
import math
import multiprocessing
import os
import secrets
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import prefect
from prefect.task_runners import ProcessPoolTaskRunner

from pinfold.artifacts import code
from pinfold.engine.context import RunContext
from pinfold.engine.executor import ExecutableStep, ItemResult, batch_size, in_batches, task
from pinfold.errors import PinfoldError, ServiceError, require
from pinfold.items import Item, ItemFile
from pinfold.log import logger
from pinfold.prefect_api import internals
from pinfold.processes.children import Child, ChildDied, ChildPool
from pinfold.specs import RunSettings
from pinfold.threads import in_thread
from pinfold.workers import worker_process
from pinfold.workers.batches import Batch, BatchReference

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 300
_IDLE_SECONDS = 60

_children = ChildPool()
atexit.register(_children.close)


def check_installed(settings: RunSettings) -> None:
    if settings.task_runner == "dask":
        require("prefect_dask", extra="dask", purpose="task_runner: dask")


class WorkerExecutor:
    """The workers of one attempt. They start with the first step that has items for them."""

    waiting_for = ""

    def __init__(self, run: RunContext) -> None:
        self._run, self._settings, self._stack = run, run.job.settings, ExitStack()
        self._local_workers = self._settings.workers or os.cpu_count() or 1

    def map(self, step: ExecutableStep, items: ItemFile) -> Iterator[ItemResult]:
        # One batch for each worker at a time, so that their shares add up to the run's limits.
        concurrency = self._settings.concurrency
        width = min(self._count_workers(), concurrency, len(items))
        # Several waves of items, since a worker is partly idle during a batch's last.
        ample = max(batch_size(len(items)), 4 * concurrency // width)

        def submit(some: Sequence[Item]) -> Future[list[ItemResult]]:
            batch = Batch(agent=step.name, step=step.label, items=list(some), workers=width)
            return in_thread(lambda: self._send(task(_worker_task, step, some), batch))

        for results in in_batches(submit, items, min(ample, math.ceil(len(items) / width)), width):
            yield from results

    def close(self) -> None:
        with self._stack, suppress(ServiceError):
            self._run.folder.delete_work()

    @cached_property
    def _task_runner(self) -> Any:
        check_installed(self._settings)
        return self._stack.enter_context(
            _dask_runner(self._settings, self._local_workers)
            if self._settings.task_runner == "dask"
            else ProcessPoolTaskRunner(self._local_workers, initializer=_tie_to_parent)
        )

    def _count_workers(self) -> int:
        runner = self._task_runner
        if self._settings.task_runner != "dask":
            return self._local_workers
        try:
            if not runner.client.nthreads():
                logger.info("Waiting for a Dask worker")
                runner.client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
            present = len(runner.client.nthreads()) or 1
            return min(self._settings.workers or present, present)
        except (OSError, RuntimeError) as error:
            raise ServiceError(
                f"cannot use Dask at {self._settings.scheduler or 'this machine'}: {error}; start "
                "its scheduler and a worker, or pass --scheduler ADDRESS or --task-runner threads"
            ) from None

    def _send(
        self, run_batch: prefect.Task[..., list[ItemResult]], batch: Batch
    ) -> list[ItemResult]:
        job, folder = self._run.job, self._run.folder
        address = job.store.address.public_url if job.on_other_machines else job.store.address
        reference = BatchReference(address, folder.run_id, self._run.attempt, secrets.token_hex(4))
        job.store.create(reference.key(folder), batch)
        try:
            with internals.portable_context(task_runner=self._task_runner):
                return run_batch.submit(reference).result()
        except PinfoldError:
            raise
        except Exception as error:
            raise ServiceError(f"a worker failed: {code.describe_error(error)}") from None
        finally:
            with suppress(ServiceError):
                job.store.backend.delete(reference.key(folder))


def _tie_to_parent() -> None:
    """A pool's process leaves a Ctrl-C to the flow, and does not outlive a flow that is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _dask_runner(settings: RunSettings, workers: int) -> Any:
    from prefect_dask import DaskTaskRunner

    if not os.environ.get("PINFOLD_DEBUG"):
        logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    if settings.scheduler:
        client = {"timeout": _CONNECT_SECONDS}
        return DaskTaskRunner(address=settings.scheduler, client_kwargs=client)
    cluster = {"n_workers": workers, "threads_per_worker": 1, "silence_logs": logging.CRITICAL + 1}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    no_dashboard = {"scheduler_kwargs": {"dashboard": False}}
    return DaskTaskRunner(cluster_kwargs=cluster | loopback | no_dashboard)


def _worker_task(reference: BatchReference) -> list[ItemResult]:
    """The Prefect task that a worker runs. It passes the batch to a child process for the attempt.

    A Dask worker serves many runs, and two versions of a project's code cannot share a process.
    """
    if not isinstance(reference.store, str):
        internals.detach_console_logs()  # This worker shares the flow's terminal.
    attempt, context = f"{reference.run_id}-{reference.attempt}", internals.dump_context()
    call = partial(_children.call, attempt, Child, worker_process.run_batch, reference, context)
    try:
        return call()
    except ChildDied:
        # As when memory runs out. Dask sees no dead worker, so it would not reassign the batch.
        return call()
    finally:
        later = threading.Timer(_IDLE_SECONDS, _children.close_idle, [_IDLE_SECONDS])
        later.daemon = True
        later.start()
