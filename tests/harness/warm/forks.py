"""Asking for a fork of a process that has done its imports. `harness.warming` is the other side."""

import marshal
import os
import socket
import sys

HASH_SEEDS = {"dvc": 1, "pinfold": 2, "pinfold-again": 3}
"""The warm processes. A command that repeats a run gets another order of sets, as a user's does."""


class Fork:
    """Runs `python -m module`. `descriptors` maps each of the fork's own to one of this process."""

    def __init__(self, module, arguments, cwd, variables, descriptors):
        paths = variables["PYTHONPATH"].split(os.pathsep)
        if any(os.path.isdir(f"{path}/pinfold") for path in paths):  # noqa: PTH112
            raise ConnectionRefusedError("the warm process has imported another Pinfold")
        repeats = {"replay", "rerun", "fork", "--resume", "--reuse"} & set(arguments)
        server = "dvc" if module == "dvc" else "pinfold-again" if repeats else "pinfold"
        request = [sys.prefix, module, arguments, str(cwd), dict(variables), list(descriptors)]
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(f"{os.environ['PINFOLD_TESTS_HOME']}/{server}.sock")
            socket.send_fds(line, [b"!"], list(descriptors.values()))
            line.sendall(marshal.dumps(request))
            self._answers = line.makefile("rb")
        if not (pid := self._answers.readline()):
            raise ConnectionRefusedError("the warm process is of another Python")
        self.pid, self.returncode = int(pid), None

    def wait(self):
        """The exit status, or minus a signal."""
        if self.returncode is None:
            with self._answers:
                self.returncode = int(self._answers.readline())
        return self.returncode
