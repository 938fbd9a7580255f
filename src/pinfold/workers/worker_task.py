"""The task that a worker runs. It hands the order to a process of that attempt's own.

A Dask worker serves many runs, and two versions of a project's code cannot share a process.
"""

import atexit
import threading
from functools import partial
from typing import TYPE_CHECKING

import cloudpickle
from prefect.context import serialize_context

from pinfold.prefect_api import server
from pinfold.processes.children import Child, ChildDied, ChildPool
from pinfold.workers.batches import Order

if TYPE_CHECKING:
    from pinfold.engine.session import Done

_LINGER_SECONDS = 60

_children = ChildPool()
atexit.register(_children.close)


def hand_over(order: Order) -> "list[Done]":
    if not isinstance(order.store, str):
        server.quieten()  # This worker shares the flow's terminal.
    attempt, context = f"{order.run_id}-{order.attempt}", cloudpickle.dumps(serialize_context())
    ask = partial(_children.ask, attempt, Child, "batch", order, context)
    try:
        done: list[Done] = ask()
    except ChildDied:
        # As when memory runs out. Dask sees no dead worker, so it would not hand the batch on.
        done = ask()
    finally:
        later = threading.Timer(_LINGER_SECONDS, _children.close_idle, [_LINGER_SECONDS])
        later.daemon = True
        later.start()
    return done
