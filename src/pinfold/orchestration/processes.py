"""Child processes for a project's code, and the rights that they are given."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pinfold.errors import PinfoldError
from pinfold.store import Address

_WORKER_RIGHTS = "PINFOLD_WORKER_"
_KEPT_IDLE = 3
_SECONDS_TO_STOP = 15


def worker_variables() -> dict[str, str]:
    """The environment for a process that runs a bundle's code.

    Where `PINFOLD_WORKER_AWS_…` variables are set, they take the place of this process's `AWS_…`
    credentials, so that a releaser's rights are not handed on.
    """
    narrow = {
        name.removeprefix(_WORKER_RIGHTS): value
        for name, value in os.environ.items()
        if name.startswith(f"{_WORKER_RIGHTS}AWS_")
    }
    wide = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
    return {
        name: value for name, value in os.environ.items() if not (narrow and name in wide)
    } | narrow


class Died(PinfoldError):
    """A child ended with requests unanswered."""


class Child:
    """A child that serves requests side by side, and ends when its connection does."""

    def __init__(self, home: Path | None = None, context: bytes | None = None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())],
                env=worker_variables(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
            )
        self._socket, self._connection = ours, Connection(os.dup(ours.fileno()))
        self._waiting: dict[int, Future[Any]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._death: PinfoldError | None = None
        self._answered_at = time.monotonic()
        with suppress(OSError):
            self._connection.send((home, context))
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._death is None

    def idle_for(self, seconds: float) -> bool:
        return not self._waiting and time.monotonic() - self._answered_at >= seconds

    def ask(self, *request: object) -> Future[Any]:
        future = Future[Any]()
        with self._lock:
            if self._death:
                future.set_exception(self._death)
                return future
            self._waiting[number := next(self._numbers)] = future
            with suppress(OSError):  # The listener reports a child that has died.
                self._connection.send((number, *request))
        return future

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, value, error = self._connection.recv()
                self._answered_at = time.monotonic()
                future = self._waiting.pop(number)
                if error:
                    future.set_exception(error)
                else:
                    future.set_result(value)
        death = Died(f"the bundle's process died with status {self._child.wait()}")
        with self._lock:
            self._death = death
            self._connection.close()
            while self._waiting:
                self._waiting.popitem()[1].set_exception(death)

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._child.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self._child.kill()


class Children:
    """A child for each name, started when it is first asked. Safe to use from several threads."""

    def __init__(self) -> None:
        self._by_last_use: dict[str, Child] = {}
        self._closed = False
        self._lock = threading.Lock()

    def ask(self, name: str, start: Callable[[], Child], *request: object) -> Any:
        with self._lock:
            if self._closed:  # An interrupted caller's threads may still have work in hand.
                raise PinfoldError("the work has been called off")
            child = self._by_last_use.pop(name, None)
            child = self._by_last_use[name] = child if child and child.alive else start()
            future = child.ask(*request)
            self._close_idle(list(self._by_last_use)[:-_KEPT_IDLE], 0)
        return future.result()

    def close_idle(self, seconds: float) -> None:
        with self._lock:
            self._close_idle(list(self._by_last_use), seconds)

    def _close_idle(self, names: list[str], seconds: float) -> None:
        for name in names:
            if self._by_last_use[name].idle_for(seconds):
                self._by_last_use.pop(name).close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._by_last_use.values():
                child.close()


class CommandFailed(PinfoldError):
    def __init__(self, name: str, exit_status: int, answer: dict[str, Any]) -> None:
        said = answer.get("error") or answer.get("reason")
        super().__init__(said or f"pinfold {name} exited with status {exit_status}")
        self.exit_status, self.answer = exit_status, answer


def command(
    *arguments: str,
    options: Mapping[str, object],
    cwd: Path | None = None,
    store: Address | None = None,
    env: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """A Pinfold command's JSON answer, from a process of its own."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if each is True else f"={each}")
        for name, value in options.items()
        for each in (value if isinstance(value, list) else [value])
        if each is not None and each is not False
    ]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "pinfold", *arguments, *flags, "--json"],
        cwd=cwd,
        env={**(env or os.environ), **(store.variables() if store else {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        # Out of a Ctrl-C's reach: a second signal would cut short the ending that the first began.
        process_group=0,
    ) as process:
        try:
            said, _ = process.communicate()
        except BaseException:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_SECONDS_TO_STOP)
            process.kill()
            raise
    answer: dict[str, Any] = json.loads(said or "{}")
    if process.returncode:
        raise CommandFailed(arguments[0], process.returncode, answer)
    return answer
