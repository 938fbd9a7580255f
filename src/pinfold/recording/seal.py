"""The seal: a replay refuses the connections of a project's code, and a live run counts them."""

import functools
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pinfold import cache, files
from pinfold.artifacts import code
from pinfold.log import logger
from pinfold.recording import connections, scope
from pinfold.recording.connections import Access
from pinfold.recording.divergence import Diverged, Divergence
from pinfold.recording.tape import Tape
from pinfold.records.encoding import Part

_HOW_TO_RECORD = (
    "give the SDK http_client=pinfold.http_client(), or make the call in a @pinfold.tool, "
    "and not at import"
)
_INTERRUPT_SECONDS = 0.5
_REPORT = "refused-connection.txt"

_open: list["Seal"] = []
_warned: set[tuple[str, bool]] = set()
"""Kept for the process, since the many trials of an eval run the same lines."""


class ConnectionRefused(BaseException):
    """Not an `Exception`, which an SDK would take for a bad network, and retry."""


class Unrecorded(Part):
    """An access in a live run, as a worker passes it to the flow."""

    kind: connections.Kind
    target: str
    place: str


class Seal:
    """Watches the project's code for one job. A worker's `forwards` what it sees to the flow's."""

    def __init__(self, *, replay: bool, forwards: bool = False) -> None:
        self.replay, self._forwards = replay, forwards
        self.divergence: Divergence | None = None
        """The first connection that a replay refused."""
        self._connections: dict[str, int] = {}
        self._unsent: list[Unrecorded] = []
        self._lock = threading.Lock()

    @property
    def unrecorded_connections(self) -> int:
        """A line that only looks a name up, or uses a connection that is open, counts as one."""
        with self._lock:
            return sum(max(count, 1) for count in self._connections.values())

    @contextmanager
    def applied(self) -> Iterator[None]:
        """After a refusal the block raises `Diverged`, whatever its code made of that refusal."""
        _install()
        _open.append(self)
        can_interrupt = self.replay and threading.current_thread() is threading.main_thread()
        try:
            with scope.enter(seal=self), self._interrupting() if can_interrupt else nullcontext():
                yield
        except BaseException as error:
            if self.divergence is None or isinstance(error, KeyboardInterrupt):
                raise
        finally:
            _open.remove(self)
        if self.divergence:
            raise Diverged(self.divergence)

    @contextmanager
    def _interrupting(self) -> Iterator[None]:
        """Stop code that retries a refusal for ever, or waits for a thread that it has ended."""
        ended = threading.Event()

        def interrupt(*_: object) -> None:
            if self.divergence and not ended.is_set():
                raise ConnectionRefused(self.divergence.reason)

        def keep_interrupting(thread: int) -> None:
            while not ended.wait(_INTERRUPT_SECONDS):
                if self.divergence:
                    signal.pthread_kill(thread, signal.SIGURG)

        # SIGURG is ignored by default, so one that comes late does no harm.
        usual = signal.signal(signal.SIGURG, interrupt)
        threading.Thread(
            target=keep_interrupting, args=[threading.get_ident()], daemon=True
        ).start()
        try:
            yield
        finally:
            ended.set()
            signal.signal(signal.SIGURG, usual)

    def report(self, access: Access, tape: object) -> None:
        if self.replay and access.kind != "process":
            step, item = (tape.step, tape.item) if isinstance(tape, Tape) else (None, None)
            divergence = _refusal(
                connections.describe(access.kind, access.target, access.place), step, item
            )
            self.divergence = self.divergence or divergence
            raise ConnectionRefused(divergence.reason)
        seen = Unrecorded(kind=access.kind, target=access.target, place=access.place)
        if self._forwards:
            with self._lock:
                self._unsent.append(seen)
        else:
            self.count([seen])

    def take_unsent(self) -> tuple[Unrecorded, ...]:
        with self._lock:
            taken, self._unsent = self._unsent, []
        return tuple(taken)

    def count(self, accesses: Iterable[Unrecorded]) -> None:
        for each in accesses:
            with self._lock:
                if not (is_process := each.kind == "process"):
                    so_far = self._connections.get(each.place, 0)
                    self._connections[each.place] = so_far + (each.kind == "connection")
                is_new = (each.place, is_process) not in _warned
                _warned.add((each.place, is_process))
            if is_new:
                _warn(each)


def _refusal(what: str, step: str | None = None, item: str | None = None) -> Divergence:
    reason = f"{what} outside any recorded call, which a replay refuses; {_HOW_TO_RECORD}"
    return Divergence(step=step, item=item or None, reason=reason, refused_connection=True)


def apply_to_wheel(unpacked: Path, scratch: Path) -> None:
    """Seal the command line of another Pinfold, which may be older than the seal."""
    main, tell = unpacked / "pinfold/__main__.py", f"Path({str(scratch / _REPORT)!a}).write_text"
    main.write_bytes(_sealing_code(unpacked, tell) + main.read_bytes())


def path_entry() -> Path:
    """A folder that seals a Python which has it on PYTHONPATH. A refusal is then its last words."""
    folder, error = cache.folder("environments", "seal"), f"error: {_refusal('%s').reason}\n"
    tell = f"lambda what: os.write(2, ({error!a} % what).encode())"
    with files.atomic_write(folder / "sitecustomize.py") as draft:
        draft.write_bytes(_sealing_code(folder, tell))
    return folder


def _sealing_code(folder: Path, tell: str) -> bytes:
    with files.atomic_write(folder / "pinfold_seal.py") as draft:
        shutil.copyfile(connections.__file__, draft)
    imports = "import os, pinfold_seal; from pathlib import Path"
    return f"{imports}; pinfold_seal.exit_on_access({tell})\n".encode()


def refusal_in(scratch: Path) -> Divergence | None:
    """What ended the replay by that other Pinfold, if a connection did."""
    report = scratch / _REPORT
    return _refusal(report.read_text()) if report.exists() else None


def _warn(access: Unrecorded) -> None:
    what = connections.describe(access.kind, access.target, access.place)
    if access.kind == "process":
        logger.warning(
            f"{what} outside any recorded call. A replay starts it too, and cannot see or refuse "
            "its connections; if it reads from outside, start it in a @pinfold.tool"
        )
    else:
        logger.warning(
            f"{what} outside any recorded call, so this run will not replay; {_HOW_TO_RECORD}"
        )


@functools.cache
def _install() -> None:
    """An audit hook cannot be removed, so one serves every seal of the process."""

    def context() -> scope.Scope | None:
        return None if (current := scope.current()) is scope.OUTSIDE else current

    connections.watch(code.active_root, context, lambda at: bool(at and at.recorded), _report)
    usual = threading.excepthook
    threading.excepthook = lambda it: None if it.exc_type is ConnectionRefused else usual(it)


def _report(access: Access) -> None:
    where: scope.Scope = access.context or scope.OUTSIDE
    seal = where.seal
    # A pool's thread may outlive the live job that started it, and work for a later one.
    if not (isinstance(seal, Seal) and (seal.replay or seal in _open)):
        seal = next(reversed(_open.copy()), None)
    if seal:
        seal.report(access, where.tape)
