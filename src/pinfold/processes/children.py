"""Calling functions in child processes that hold a bundle's code, with a worker's credentials."""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from pinfold.errors import PinfoldError
from pinfold.store.address import AS_WORKER

T = TypeVar("T")

_WORKER_PREFIX = "PINFOLD_WORKER_"
_KEPT_IDLE = 3
SECONDS_TO_STOP = 15

on_disconnect = ExitStack()
"""In a child: callbacks for when its parent closes the connection, or dies."""


def worker_environment() -> dict[str, str]:
    """The environment for a process that runs a bundle's code.

    Where `PINFOLD_WORKER_AWS_…` variables are set, they take the place of this process's `AWS_…`
    credentials, so that a releaser's rights are not handed on.
    """
    narrow = {
        name.removeprefix(_WORKER_PREFIX): value
        for name, value in os.environ.items()
        if name.startswith(f"{_WORKER_PREFIX}AWS_")
    }
    wide = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"}
    wide |= {"AWS_DEFAULT_PROFILE", "AWS_SECURITY_TOKEN"}
    kept = {name: value for name, value in os.environ.items() if not (narrow and name in wide)}
    return kept | narrow | ({AS_WORKER: "1"} if narrow else {})


class ChildDied(PinfoldError):
    """A child ended with requests unanswered."""


class Child:
    """A child process that runs calls concurrently, and ends when its connection does."""

    def __init__(
        self,
        bundle_root: Path | None = None,
        context: bytes | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child_main", str(theirs.fileno())],
                env={**worker_environment(), **(variables or {})},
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
            self._connection.send((bundle_root, context))
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._death is None

    def idle_for(self, seconds: float) -> bool:
        return not self._waiting and time.monotonic() - self._answered_at >= seconds

    def submit(self, function: Callable[..., T], *arguments: object) -> Future[T]:
        """`function` must be importable, and its arguments and result picklable."""
        future = Future[T]()
        future.set_running_or_notify_cancel()  # A reply to a cancelled one would end the listener.
        with self._lock:
            if self._death:
                future.set_exception(self._death)
                return future
            self._waiting[number := next(self._numbers)] = future
            with suppress(OSError):  # The listener reports a child that has died.
                self._connection.send((number, function, *arguments))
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
                    _deliver(value, future)
        death = ChildDied(f"the bundle's process died with status {self._child.wait()}")
        with self._lock:
            self._death = death
            self._connection.close()
            while self._waiting:
                self._waiting.popitem()[1].set_exception(death)

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self._child.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self._child.kill()


def _deliver(reply: bytes, future: Future[Any]) -> None:
    """A reply is pickled apart from its number, so that an unreadable one fails only its call."""
    try:
        future.set_result(pickle.loads(reply))
    except BaseException as error:  # Unpickling imports modules, which may raise anything.
        cause = f"{type(error).__name__}: {error}"
        future.set_exception(PinfoldError(f"cannot read the bundle's process's reply ({cause})"))


class ChildPool:
    """A child for each name, started when it is first called. Safe to use from several threads."""

    def __init__(self) -> None:
        self._by_last_use: dict[str, Child] = {}
        self._closed = False
        self._lock = threading.Lock()

    def call(
        self, name: str, start: Callable[[], Child], function: Callable[..., T], *arguments: object
    ) -> T:
        with self._lock:
            if self._closed:  # An interrupted caller's threads may still be submitting work.
                raise PinfoldError("the work was cancelled")
            child = self._by_last_use.pop(name, None)
            child = self._by_last_use[name] = child if child and child.alive else start()
            future = child.submit(function, *arguments)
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
