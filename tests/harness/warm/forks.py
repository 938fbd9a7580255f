"""Asking for a fork of a process that has done its imports. `harness.warming` is the other side."""

import marshal
import os
import socket
import sys


class Fork:
    """Runs `python -m module`. `descriptors` maps each of the fork's own to one of this process."""

    def __init__(self, module, arguments, cwd, variables, descriptors):
        server = "dvc" if module == "dvc" else "pinfold"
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
