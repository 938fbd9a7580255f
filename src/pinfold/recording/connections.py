"""Seeing, through Python's audit events, which line of a project reaches the network.

This file imports only the standard library, since a copy of it also seals an earlier Pinfold.
"""

import asyncio
import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

Kind = Literal["connection", "lookup", "traffic", "process"]
"""`traffic` is a datagram, or a request on a connection that is open already."""

_KINDS: dict[str, Kind] = {
    "socket.connect": "connection",
    "socket.getaddrinfo": "lookup",
    "socket.gethostbyname": "lookup",
    "socket.gethostbyaddr": "lookup",
    "socket.getnameinfo": "lookup",
    "socket.sendto": "traffic",
    "socket.sendmsg": "traffic",
    "http.client.send": "traffic",
    "smtplib.send": "traffic",
    "imaplib.send": "traffic",
    "poplib.putline": "traffic",
    "ftplib.sendcmd": "traffic",
    "subprocess.Popen": "process",
    "os.system": "process",
    "os.posix_spawn": "process",
    "os.fork": "process",
}

_TRACING = ("opentelemetry.sdk.", "opentelemetry.exporter.")
_EXEMPT = (
    *("pinfold.", "prefect.", "prefect_dask.", *_TRACING),
    # These ask only about this machine, as many libraries do when they are imported.
    *("platform.", "ctypes.util.", "uuid.", "distro.", "multiprocessing.connection."),
)
_CALL_THE_PROJECT = (
    "pinfold.agents.adapters.",
    "pinfold.artifacts.code.",
    *(f"pinfold.engine.steps.{name}." for name in ("field", "output", "split")),
    "pinfold.gate.",
)
"""These connect to nothing themselves, and what a project has them call may be a library's."""


class Access(NamedTuple):
    kind: Kind
    target: str
    place: str
    """`FILE:LINE`, in the project wherever one of its lines led here."""
    context: Any
    """What `watch`'s `context` gave in this thread, or else where the thread was started."""


class _Origin(NamedTuple):
    place: str | None
    context: object


def watch(
    root: Callable[[], Path | None],
    context: Callable[[], object],
    ignored: Callable[[Any], bool],
    report: Callable[[Access], None],
) -> None:
    """Report each access by the code under `root` before it happens, for the life of the process.

    What `report` raises prevents the access. `context` gives None in a thread that has none.
    """
    origins = WeakKeyDictionary[threading.Thread, _Origin]()

    def origin() -> _Origin:
        given = origins.get(threading.current_thread(), _Origin(None, None))
        here = context() or given.context
        folder = None if ignored(here) else root()
        return _Origin(_place(f"{folder}{os.sep}", given.place) if folder else None, here)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _KINDS:  # Every `id()` and `open()` comes here, so nothing precedes this.
            return
        place, here = origin()
        if place and (target := _target(event, arguments)) is not None:
            report(Access(_KINDS[event], target, place, here))

    _follow_threads(origin, origins)
    sys.addaudithook(hook)


def _follow_threads(
    origin: Callable[[], _Origin], origins: MutableMapping[threading.Thread, _Origin]
) -> None:
    """Note where each thread's work comes from. No audit event says so, nor any context."""
    usual_start = threading.Thread.start
    usual_submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(usual_start)
    def start(thread: threading.Thread) -> None:
        origins[thread] = origin()
        usual_start(thread)

    @wraps(usual_submit)
    def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        submitted = origin()

        def work() -> Any:
            origins[threading.current_thread()] = submitted
            return function(*args, **kwargs)

        return usual_submit(pool, work)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _place(root: str, thread_start: str | None) -> str | None:
    """The project's line that is behind this call, or None if it is Pinfold's own or Prefect's."""
    callers, library, called = _callers(), None, None
    for frame in callers:
        module, file = _module(frame), frame.f_code.co_filename
        if file.startswith(root):
            exports_spans = any(_module(each).startswith(_TRACING) for each in callers)
            return None if exports_spans else f"{file.removeprefix(root)}:{frame.f_lineno}"
        if module.startswith(_CALL_THE_PROJECT):
            called = called or library
        elif module.startswith(_EXEMPT):
            return called
        elif not module.startswith("asyncio."):
            library = f"{file.rpartition('site-packages/')[2]}:{frame.f_lineno}"
    return called or thread_start


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _callers() -> Iterator[FrameType]:
    """The stack from the inside out, with a task's parent between it and the event loop."""
    frame: FrameType | None = sys._getframe()
    inner: list[FrameType] = []
    while frame:
        if frame.f_code is asyncio.Handle._run.__code__:
            yield from _parent_task(inner)
        if frame.f_globals is not globals():
            inner.append(frame)
            yield frame
        frame = frame.f_back


def _parent_task(child: list[FrameType]) -> list[FrameType]:
    """Async clients connect in a task of their own, and asyncio keeps no link to its parent.

    The parent is taken to be the task that waits in one of its files, on most of its objects.
    """
    files, functions = {each.f_code.co_filename for each in child}, {each.f_code for each in child}
    objects = {id(value) for each in child for value in each.f_locals.values()}

    def kinship(frames: list[FrameType]) -> tuple[bool, int]:
        near = [f for f in frames if f.f_code.co_filename in files and f.f_code not in functions]
        shared = objects.intersection(id(value) for f in near for value in f.f_locals.values())
        return bool(near), len(shared)

    try:
        others = asyncio.all_tasks() - {asyncio.current_task()}
    except RuntimeError:  # A process that was forked from inside a loop.
        return []
    parent = max((_awaiting(task.get_coro()) for task in others), key=kinship, default=[])
    return parent if kinship(parent)[0] else []


def _awaiting(coroutine: object) -> list[FrameType]:
    frames = []
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None)
    return frames[::-1]


def _target(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Where the access goes. None if it goes nowhere, as when a numeric address is looked up."""
    if _KINDS[event] == "process":
        return ""  # A command line may hold a secret.
    if _KINDS[event] == "lookup":
        host = arguments[0][0] if isinstance(arguments[0], tuple) else arguments[0]
        host = host.decode(errors="replace") if isinstance(host, bytes) else host
        if not host or host == socket.gethostname():
            return None
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return str(host)
        reverse = event in ("socket.gethostbyaddr", "socket.getnameinfo")
        return str(host) if reverse and not address.is_loopback else None
    if not event.startswith("socket."):
        return str(getattr(arguments[0], "host", None) or "a server")
    if isinstance(to := arguments[1], tuple):
        return ":".join(map(str, to[:2]))
    return None if to is None else str(to)


def exit_on_access(tell: Callable[[str], object]) -> None:
    """Seal a replay by another version of Pinfold: `tell` of the first access, and exit."""

    def bundle() -> Path | None:
        folders = (Path(entry) for entry in sys.path)
        return next((each for each in folders if (each / "_frozen/manifest.json").exists()), None)

    def report(access: Access) -> None:
        if access.kind != "process":
            tell(describe(access.kind, access.target, access.place))
            os._exit(1)

    watch(bundle, lambda: None, lambda _: False, report)


def describe(kind: Kind, target: str, place: str) -> str:
    verb = {"connection": "connects to", "lookup": "looks up", "traffic": "sends to"}
    return f"{place} starts a process" if kind == "process" else f"{place} {verb[kind]} {target}"
