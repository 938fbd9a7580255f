"""Whether a process is alive: from its kernel where that is ours, else by its silence.

A hostname and a pid prove nothing, since containers share the one and reuse the other. Nor is a
local clock ever compared with a stored time, since it may be wrong, or be set in between.
"""

import os
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from pinfold import hashes
from pinfold.records.runs import Process

HEARTBEAT_TIMEOUT = timedelta(seconds=90)
"""A process that has been silent for longer, by the store's clock, counts as dead."""


def heartbeat_seconds() -> float:
    """How often a live process writes to the store, if only to show that it lives."""
    return HEARTBEAT_TIMEOUT.total_seconds() * 2 / 9


def this_process() -> Process:
    return _describe(os.getpid(), socket.gethostname())


@cache
def _describe(pid: int, host: str) -> Process:
    process = psutil.Process(pid)
    try:
        user = process.username()
    except KeyError:
        user = str(os.getuid())
    space = _pid_namespace(host)
    return Process(
        user=user,
        host=host,
        pid=pid,
        born=process.create_time(),
        namespace=space,
        start_ticks=_start_ticks(pid) if space else None,
    )


def is_this_process(process: Process) -> bool:
    return process.model_copy(update={"user": this_process().user}) == this_process()


def with_git_identity() -> Process:
    """This process, with `Name <email>` as its user where git has a name or an email."""
    process = this_process()
    # A run's working directory is its bundle, which is in no repository.
    config = _git_user(os.environ.get("PINFOLD_PROJECT") or ".")
    name, email = config.get("user.name"), config.get("user.email")
    if not (name or email):
        return process
    user = f"{name or process.user} <{email or identity_of(process)}>"
    return process.model_copy(update={"user": user})


def identity_of(process: Process) -> str:
    return process.user if process.user.endswith(">") else f"{process.user}@{process.host}"


def identity() -> str:
    """Who history names: the git identity, or else `user@host`."""
    return identity_of(with_git_identity())


def _git_user(folder: str) -> dict[str, str]:
    command = ["git", "-C", folder, "config", "-z", "--get-regexp", r"^user\.(name|email)$"]
    try:
        listed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:  # A worker need not have git.
        return {}
    entries = (each.partition("\n") for each in listed.decode(errors="replace").split("\0"))
    return {key: " ".join(value.split()) for key, _, value in entries}


def probe(process: Process) -> Literal["alive", "gone", "unknown"]:
    """What this kernel knows of the process. A paused one is alive."""
    if process.namespace is None or process.namespace != this_process().namespace:
        return "unknown"
    try:
        same = _start_ticks(process.pid) == process.start_ticks
        return "alive" if same and psutil.Process(process.pid).status() != "zombie" else "gone"
    except (OSError, psutil.Error):
        # Another user's process may be hidden in /proc, but never from a signal.
        return "unknown" if psutil.pid_exists(process.pid) else "gone"


def _pid_namespace(host: str) -> str | None:
    """Equal for two processes only where a pid means the same to both."""
    if sys.platform != "linux":
        return hashes.digest([host, uuid.getnode()])
    with suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):  # Else /proc is another's.
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            links = (Path("/proc/self/ns", kind) for kind in ("pid", "time"))
            return hashes.digest([host, boot, *(str(n.readlink()) for n in links if n.exists())])
    return None


def _start_ticks(pid: int) -> int:
    """Tells a process from a later one with its pid. On Linux, psutil's moves with the clock."""
    if sys.platform != "linux":
        return int(psutil.Process(pid).create_time() * 100)
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
