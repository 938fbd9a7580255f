"""Running a `pinfold` command in a child process, for its JSON."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pinfold.errors import PinfoldError
from pinfold.processes.children import SECONDS_TO_STOP
from pinfold.store import Address


class CommandFailed(PinfoldError):
    def __init__(self, name: str, exit_status: int, answer: dict[str, Any]) -> None:
        said = answer.get("error") or answer.get("reason")
        super().__init__(said or f"pinfold {name} exited with status {exit_status}")
        self.exit_status, self.answer = exit_status, answer


def run(
    *arguments: str,
    options: Mapping[str, object],
    cwd: Path | None = None,
    store: Address | None = None,
    env: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Run `pinfold ARGUMENTS --json` with these options, and return its JSON."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if each is True else f"={each}")
        for name, value in options.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None and each is not False
    ]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "pinfold", *arguments, *flags, "--json"],
        cwd=cwd,
        env={**(env or os.environ), **(store.variables(env or os.environ) if store else {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL if quiet else None,
        # Out of a Ctrl-C's reach: a second signal would cut short the ending that the first began.
        process_group=0,
    ) as process:
        try:
            stdout, _ = process.communicate()
        except BaseException:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=SECONDS_TO_STOP)
            process.kill()
            raise
    answer: dict[str, Any] = json.loads(stdout or "{}")
    if process.returncode:
        raise CommandFailed(arguments[0], process.returncode, answer)
    return answer
