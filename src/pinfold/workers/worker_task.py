"""The Prefect task that a worker runs. It passes the batch to a child process for that attempt.

A Dask worker serves many runs, and two versions of a project's code cannot share a process.
"""

import atexit
import threading
from functools import partial

from pinfold.engine.executor import ItemResult
from pinfold.prefect_api import internals, server
from pinfold.processes.children import Child, ChildDied, ChildPool
from pinfold.workers import worker_process
from pinfold.workers.batches import BatchReference

_IDLE_SECONDS = 60

_children = ChildPool()
atexit.register(_children.close)


def run_batch(reference: BatchReference) -> list[ItemResult]:
    if not isinstance(reference.store, str):
        server.hide_logs()  # This worker shares the flow's terminal.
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
