"""The Prefect task that a worker runs for a step. It imports little, so that it starts soon."""

import atexit
import threading
from functools import partial

from pinfold.prefect_api import internals
from pinfold.processes.children import Child, ChildDied, ChildPool
from pinfold.workers.reference import TaskReference

_IDLE_SECONDS = 60

_children = ChildPool()
atexit.register(_children.close)


def run_task(reference: TaskReference) -> None:
    """Have the attempt's child process do the work, and replace one that dies.

    A Dask worker serves many runs, and two versions of a project's code cannot share a process.
    """
    if not isinstance(reference.store, str):
        internals.detach_console_logs()  # This worker shares the flow's terminal.
    call = partial(_children.call, f"{reference.run_id}-{reference.attempt}", Child)
    context, lost_before = internals.dump_context(), None
    try:
        while True:
            try:
                return call(_consume, reference, context)
            except ChildDied:
                # As when memory runs out. Dask sees no dead worker, so would not rerun the task.
                lost = call(_unfinished_chunks, reference)
                if lost_before is not None and (not lost or lost & lost_before):
                    raise  # The next would die as well.
                lost_before = lost
    finally:
        later = threading.Timer(_IDLE_SECONDS, _children.close_idle, [_IDLE_SECONDS])
        later.daemon = True
        later.start()


def _consume(reference: TaskReference, prefect_context: bytes) -> None:
    from pinfold.workers import worker_process

    worker_process.consume(reference, prefect_context)


def _unfinished_chunks(reference: TaskReference) -> set[int]:
    from pinfold.workers import worker_process

    return worker_process.unfinished_chunks(reference)
