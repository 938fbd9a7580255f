"""A Dask scheduler and its workers, each a process with an empty folder and a cache of its own."""

import os

from harness.services import eventually, free_port, kill, start

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, workers=2, **variables):
        self.folder, self.address = folder, f"tcp://127.0.0.1:{(port := free_port())}"
        self.workers, self._variables, self._started = [], variables, []
        self.scheduler, _ = self._start("dask_scheduler", "--port", str(port))
        for _ in range(workers):
            self.add_worker()

    def _start(self, program, *arguments):
        home = self.folder / f"{program}-{len(self._started)}"
        home.mkdir(parents=True)
        own = {"PINFOLD_CACHE": str(home / "cache"), "DASK_TEMPORARY_DIRECTORY": str(home)}
        with (home / "log").open("w") as log:
            command = ["python", "-m", f"distributed.cli.{program}", *arguments, *_LOOPBACK]
            self._started.append(start(command, home, os.environ | self._variables | own, log, log))
        return self._started[-1], home / "log"

    def add_worker(self):
        process, log = self._start("dask_worker", self.address, "--nthreads=1", "--no-nanny")
        self.workers.append((process, log))

    def wait(self):
        eventually(lambda: all("Registered to" in log.read_text() for _, log in self.workers))
        return self

    def kill_worker(self, number=0):
        _kill(self.workers.pop(number)[0])

    def close(self):
        for process in reversed(self._started):
            _kill(process)


def _kill(process):
    if process.returncode is None:
        kill(process.pid)
        process.wait()
