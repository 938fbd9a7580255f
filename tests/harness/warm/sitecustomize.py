"""Hands a `dvc` or `pinfold` process to a fork of one that has already done its imports.

Imports are most of the suite's time. Python runs this at start-up, since the tests put its folder
on PYTHONPATH. A process that differs from the warm one in its Python starts
as usual, so the cold path is tested too. `harness.warming` is the other side.
"""

import atexit
import gc
import marshal
import os
import socket
import sys

_SUPERVISOR = "prefect.runner._workspace_supervisor"
"""What a Prefect worker starts for each flow run. It runs the pull step."""
_MODULES = ("dvc", "pinfold", "pinfold.orchestration.child", _SUPERVISOR)


def _command():
    match [word for word in sys.orig_argv[1:] if word != "-P"]:
        case ["-m", module, *arguments] if module in _MODULES:
            return module, arguments
        case [script, *arguments] if script.rpartition("/bin/")[2] in _MODULES:
            return script.rpartition("/")[2], arguments
    return None, []


def _hand_over(module, arguments):
    descriptors = [0, 1, 2, *(map(int, arguments) if module.endswith(".child") else ())]
    request = [sys.prefix, module, arguments, os.getcwd(), dict(os.environ), descriptors]  # noqa: PTH109
    server = "dvc" if module == "dvc" else "pinfold"
    with socket.socket(socket.AF_UNIX) as line:
        if line.connect_ex(f"{os.environ['PINFOLD_TESTS_HOME']}/{server}.sock"):
            return
        socket.send_fds(line, [b"!"], descriptors)
        line.sendall(marshal.dumps(request))
        # No answer at all is a refusal. Otherwise it is the exit status, or minus a signal.
        if status := line.recv(8):
            if int(status) < 0:
                os.kill(os.getpid(), -int(status))
            os._exit(int(status))


if (_found := _command())[0]:
    _hand_over(*_found)

# As `pinfold.heap` does, for the servers and all else that the tests start.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
