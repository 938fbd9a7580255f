"""Running uv, with no login in what it reports."""

import re
import subprocess
from pathlib import Path

from pinfold.errors import ServiceError
from pinfold.processes.children import worker_environment
from pinfold.secrets import Secrets

_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s`)]*")


class BuildFailed(ServiceError):
    """An environment could not be built on this machine."""


def uv(*arguments: str | Path, cwd: Path | None = None, stdin: str = "") -> None:
    from uv import find_uv_bin

    done = subprocess.run(
        [find_uv_bin(), "--quiet", *arguments],
        cwd=cwd,
        env=worker_environment(),  # To build a package from source is to run its code.
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        said = _QUERY.sub(r"\1", _LOGIN.sub("", " ".join(done.stderr.split())))
        said = Secrets.from_env().scrub(said).removeprefix("error: ")
        raise BuildFailed(f"uv could not build the environment: {said}")
