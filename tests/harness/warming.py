"""A process that imports a program once, and forks for each start of it. See warm/."""

import atexit
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from pathlib import Path

IMPORTS = {
    "dvc": ["dvc.cli.parser", "dvc.repo.index", "dvc_s3", "networkx", "pygit2", "s3fs"],
    "pinfold": ["preloaded"],
}


def _become(module, arguments, cwd, variables, places, received):
    # Out of the way first, since one may have arrived at another's place.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 500) for each in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, place in zip(moved, places, strict=True):
        os.dup2(descriptor, place)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    added = [each for each in variables["PYTHONPATH"].split(os.pathsep) if each not in sys.path]
    sys.path[:0] = added
    if preloaded := sys.modules.get("preloaded"):
        preloaded.refresh(packages=bool(added))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [module, *arguments]
    importlib.import_module("container").enter()
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=False)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _attend(line):
    """Run one request in a child, and report how that ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    received = socket.recv_fds(line, 1, 8)[1]
    with line.makefile("rb") as stream:
        prefix, *request = marshal.load(stream)
    if prefix == sys.prefix:
        if not (child := os.fork()):
            line.close()
            _become(*request, received)
        for descriptor in received:
            os.close(descriptor)
        line.sendall(b"%d\n" % child)
        line.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _serve(program):
    # Whoever asks during the imports waits for them.
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(draft := f"{os.environ['PINFOLD_TESTS_HOME']}/{program}.draft")
    listener.listen(64)
    Path(draft).rename(Path(draft).with_suffix(".sock"))
    for name in IMPORTS[program.removesuffix("-again")]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as line:
            if not os.fork():
                try:
                    listener.close()
                    _attend(line)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
