"""The executor that sends an agent step to workers: Prefect's process pool, or a Dask cluster."""

import logging
import multiprocessing
import os
import secrets
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import prefect
from prefect.task_runners import ProcessPoolTaskRunner

from pinfold.artifacts import code
from pinfold.engine.context import RunContext
from pinfold.engine.executor import ExecutableStep, ItemResult, task
from pinfold.errors import PinfoldError, ServiceError, require
from pinfold.items import ItemFile
from pinfold.log import logger
from pinfold.prefect_api import internals
from pinfold.specs import RunSettings
from pinfold.threads import in_thread
from pinfold.workers.producer import Producer
from pinfold.workers.reference import TaskReference
from pinfold.workers.task import run_task
from pinfold.workers.waiting import WaitingReports
from pinfold.workers.work_queue import QueuedStep, WorkQueue

_CONNECT_SECONDS = 10
_WORKER_WAIT_SECONDS = 300


def check_installed(settings: RunSettings) -> None:
    if settings.task_runner == "dask":
        require("prefect_dask", extra="dask", purpose="task_runner: dask")


class WorkerExecutor:
    """The workers of one attempt. They start with the first step that has items for them."""

    def __init__(self, run: RunContext) -> None:
        self._run, self._settings, self._stack = run, run.job.settings, ExitStack()
        self._local_workers = self._settings.workers or os.cpu_count() or 1
        # Workers on this machine warn for themselves, on the flow's terminal.
        self._waiting = WaitingReports(warn=run.job.on_other_machines)

    @property
    def waiting_for(self) -> str:
        return self._waiting.current()

    def map(self, step: ExecutableStep, items: ItemFile) -> Iterator[ItemResult]:
        if not len(items):
            return
        concurrency, queue_id = self._settings.concurrency, secrets.token_hex(4)
        workers = min(self._count_workers(), concurrency, len(items))
        queue = WorkQueue(self._run.folder, self._run.attempt, queue_id)
        queued = QueuedStep(
            agent=step.name, label=step.label, concurrency=concurrency, workers=workers
        )

        def start_task(position: int) -> Future[None]:
            worker_task = task(run_task, step, f"worker {position + 1} of {workers}")
            return in_thread(lambda: self._submit(worker_task, queue_id, position))

        try:
            yield from Producer(queue, queued, items, start_task, self._waiting.add).results()
        finally:
            with suppress(ServiceError):
                queue.delete()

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

    def _submit(self, worker_task: prefect.Task[..., None], queue_id: str, position: int) -> None:
        job, task_id = self._run.job, secrets.token_hex(4)
        address = job.store.address.public_url if job.on_other_machines else job.store.address
        reference = TaskReference(
            address, job.plan.run_id, self._run.attempt, queue_id, task_id, position
        )
        try:
            with internals.portable_context(task_runner=self._task_runner):
                worker_task.submit(reference).result()
        except PinfoldError:
            raise
        except Exception as error:
            raise ServiceError(f"a worker failed: {code.describe_error(error)}") from None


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
