"""The program of a child process: it calls the functions that `children.Child` sends it."""

import logging
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from pinfold import gc_tuning, log
from pinfold.artifacts import code
from pinfold.errors import PinfoldError
from pinfold.prefect_api import internals, outages
from pinfold.processes import children
from pinfold.secrets import Secrets
from pinfold.threads import in_thread


def _serve(connection: Connection) -> None:
    sending = threading.Lock()

    def answer(number: int, function: Callable[..., object], *arguments: Any) -> None:
        value, error = None, None
        try:
            value = pickle.dumps(function(*arguments))
        except BaseException as raised:
            error = PinfoldError(Secrets.from_env().clean(code.describe_error(raised)))
            error.exit_status = getattr(raised, "exit_status", error.exit_status)
        with sending, suppress(OSError):
            connection.send((number, value, error))

    bundle_root, context = connection.recv()
    if bundle_root:
        code.activate(bundle_root, permanent=True)
    with internals.restored_context(context) if context else nullcontext():
        internals.detach_console_logs()
        with outages.bounded(), suppress(EOFError, OSError), children.on_disconnect:
            while True:
                in_thread(partial(answer, *connection.recv()))


if __name__ == "__main__":
    # A Ctrl-C reaches the whole process group. The parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc_tuning.tune()
    log.to_stderr(logging.WARNING)
    _serve(Connection(int(sys.argv[1])))
