"""Hands a `dvc` or `pinfold` process to a fork of one that has already done its imports.

Imports are most of the suite's time. Python runs this at start-up, since the tests put its folder
on PYTHONPATH. A process of another Python starts as usual, so the cold path is tested too.
"""

import atexit
import gc
import os
import sys

from forks import Fork

_SUPERVISOR = "prefect.runner._workspace_supervisor"
"""What a Prefect worker starts for each flow run. It runs the pull step."""
_MODULES = ("dvc", "pinfold", "pinfold.processes.child_main", _SUPERVISOR)


def _command():
    match [word for word in sys.orig_argv[1:] if word != "-P"]:
        case ["-m", module, *arguments] if module in _MODULES:
            return module, arguments
        case [script, *arguments] if script.rpartition("/bin/")[2] in _MODULES:
            return script.rpartition("/")[2], arguments
    return None, []


def _hand_over(module, arguments):
    inherited = [0, 1, 2, *(map(int, arguments) if module.endswith(".child_main") else ())]
    try:
        fork = Fork(module, arguments, os.getcwd(), os.environ, {each: each for each in inherited})  # noqa: PTH109
    except OSError:
        return
    if (status := fork.wait()) < 0:
        os.kill(os.getpid(), -status)
    os._exit(status)


if (_found := _command())[0]:
    _hand_over(*_found)

# As `pinfold.gc_tuning` does, for the servers and all else that the tests start.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
