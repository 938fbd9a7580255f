"""Running `pinfold`, or another program, as a process of its own."""

import json
import os
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import services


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


class Started:
    """A command in progress. In `env`, None unsets a variable."""

    def __init__(self, arguments, cwd, env=None, program="pinfold"):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        arguments = list(map(str, arguments))
        merged = os.environ | (env or {})
        variables = {name: str(value) for name, value in merged.items() if value is not None}
        if "PYTHONPATH" in (env or ()):
            variables["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        with self._outputs[0].open("a") as stdout, self._outputs[1].open("a") as stderr:
            self._process = services.start([program, *arguments], cwd, variables, stdout, stderr)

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
        code = self._process.wait()
        finished = Finished(code, *(path.read_text() for path in self._outputs))
        self._folder.cleanup()
        transcript = f"exit status {code}\n{finished.stdout}\n{finished.stderr}"
        assert status in (None, code), transcript
        assert "Traceback" not in transcript, transcript
        return finished
