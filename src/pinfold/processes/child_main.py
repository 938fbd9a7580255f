"""The far side of `processes.Child`: it imports one version of a project's code, and uses it."""

import logging
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from prefect.context import SyncClientContext, hydrated_context

from pinfold import heap, log
from pinfold.artifacts import code
from pinfold.bundles.bundle import Bundle
from pinfold.engine import attempts, inputs, session
from pinfold.engine.job import Job
from pinfold.environments import lockfile, wheels
from pinfold.errors import PinfoldError, UsageError
from pinfold.flows import decorator, launching
from pinfold.prefect_api import server
from pinfold.records.runs import Input
from pinfold.secrets import Secrets
from pinfold.stages import bundle_stage
from pinfold.store import Address, Store
from pinfold.threads import in_thread
from pinfold.workers import worker_process
from pinfold.workers.batches import Order

_importing = threading.Lock()
_worker: list[worker_process.Worker] = []


def _attempt(job: Job) -> None:
    with _importing:
        function = decorator.function_of(launching.declared_flow(job))
        launching.make_ready(job)
        wheels.own_wheel()  # Once, not once for each trial of the first wave.
    assert function
    attempts.attempt(job, function)


def _inspect(*arguments: Any) -> object:
    with _importing:
        return bundle_stage.inspect_code(*arguments)


def _prepare(
    address: Address, bundle: Bundle, flow: str, source: str, moment: datetime, target: Path
) -> Input:
    """What a scheduled run does before its first item, any of which a bad release can die in."""
    lockfile.check_satisfied(bundle.root)
    with _importing:
        code.resolve(bundle.manifest.flows[flow].entrypoint, f"the flow {flow}")
        try:
            return inputs.read_input(
                source, inputs.project_root(), Store(address), bundle, flow, moment, target
            )
        except UsageError as error:
            raise UsageError(f"{inputs.UNREADABLE}{error}") from None


def _batch(order: Order, context: bytes) -> list[session.Done]:
    with _importing:
        if not _worker:
            _worker.append(worker_process.Worker(order))
    with hydrated_context(pickle.loads(context)):
        server.quieten()
        try:
            return _worker[0].do(order)
        except CancelledError:
            raise PinfoldError("the flow withdrew this batch") from None


_REQUESTS: dict[str, Callable[..., object]] = {
    "attempt": _attempt,
    "batch": _batch,
    "inspect": _inspect,
    "prepare": _prepare,
}


def _serve(connection: Connection) -> None:
    sending = threading.Lock()

    def answer(number: int, request: str, *arguments: Any) -> None:
        value, error = None, None
        try:
            value = _REQUESTS[request](*arguments)
        except BaseException as raised:
            error = PinfoldError(Secrets.of().clean(code.describe_error(raised)))
            error.exit_status = getattr(raised, "exit_status", error.exit_status)
        with sending, suppress(OSError):
            connection.send((number, value, error))

    home, context = connection.recv()
    if home:
        code.activate(home)
    with (
        worker_process.held,
        hydrated_context(pickle.loads(context) if context else None),
        # Without one at hand, each task would make a Prefect client of its own.
        SyncClientContext.get_or_create() if context else nullcontext(),
        suppress(EOFError, OSError),
    ):
        server.quieten()
        try:
            while True:
                in_thread(partial(answer, *connection.recv()))
        finally:
            session.cancel_all()


if __name__ == "__main__":
    # A Ctrl-C reaches the whole process group. The parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    heap.tune()
    log.to_stderr(logging.ERROR)
    _serve(Connection(int(sys.argv[1])))
