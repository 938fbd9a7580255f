"""Running `pinfold` as a process of its own, without paying for its imports each time.

Each is forked from a server that has imported the dependencies. A command given a `PYTHON`
variable starts as usual instead, and so is handed to `harness.warming`.
"""

import atexit
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["preloaded"])


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def error(self):
        """The one message of a command that failed."""
        [_, message] = f"\n{self.stderr}".split("\nerror: ")
        return message.strip()


def _main(arguments, cwd, variables, folder):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["pinfold", *arguments]
    from pinfold.cli import main

    if preloaded := sys.modules.get("preloaded"):
        preloaded.read_prefects_settings()
    try:
        main()
    finally:
        atexit._run_exitfuncs()


class Started:
    """A command in progress. In `env`, None unsets a variable."""

    def __init__(self, arguments, cwd, env=None, program="pinfold"):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._outputs:
            path.touch()
        arguments = list(map(str, arguments))
        merged = os.environ | (env or {})
        variables = {name: str(value) for name, value in merged.items() if value is not None}
        if "PYTHONPATH" in (env or ()):
            variables["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        self._forked = program == "pinfold" and not any(
            name.startswith("PYTHON") for name in env or ()
        )
        if self._forked:
            task = (arguments, str(cwd), variables, self._folder.name)
            self._process = _FORKS.Process(target=_main, args=task, daemon=False)
            self._process.start()
            return
        with self._outputs[0].open("a") as stdout, self._outputs[1].open("a") as stderr:
            self._process = subprocess.Popen(
                [program, *arguments],
                cwd=cwd,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def pid(self):
        return self._process.pid

    def signal(self, number=signal.SIGKILL):
        os.kill(self.pid, number)

    @property
    def stderr(self):
        return self._outputs[1].read_text()

    def wait(self, status=0):
        """Fails the test on another exit status, unless `status` is None, and on any traceback."""
        if self._forked:
            self._process.join()
        code = self._process.exitcode if self._forked else self._process.wait()
        finished = Finished(code, *(path.read_text() for path in self._outputs))
        self._folder.cleanup()
        transcript = f"exit status {code}\n{finished.stdout}\n{finished.stderr}"
        assert status in (None, code), transcript
        assert "Traceback" not in transcript, transcript
        return finished
