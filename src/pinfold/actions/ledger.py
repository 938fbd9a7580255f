"""The ledger: the history of each business key. Whoever creates its next entry holds the key.

An unsettled entry is a lease. Its holder renews it by writing it again, and is killed by a
watchdog before it can lapse in mid-effect. So whoever finds it lapsed may take it over.
"""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, TypeVar

from pydantic import JsonValue

from pinfold.actions import watchdog
from pinfold.errors import PinfoldError, ServiceError
from pinfold.log import logger
from pinfold.records.encoding import now
from pinfold.records.ledger import LedgerEntry, State, ledger_prefix
from pinfold.store import Store, liveness, runs
from pinfold.store.backend import Missing
from pinfold.threads import in_thread

T = TypeVar("T")

BUSY_TIMEOUT_SECONDS = 120
"""How long to wait for another holder of a key. A dead one's lease lapses within this."""
POLL_SECONDS = 0.2

_at_work: set[str] = set()
"""The prefixes of the keys whose effect or undo this process is carrying out."""


class Owner(NamedTuple):
    """The attempt that a process writes for."""

    run_id: str
    attempt: int


@dataclass
class KeyHistory:
    """One key's entries in the ledger, as last read or written."""

    store: Store
    prefix: str
    owner: Owner | None
    number: int = 0
    last: LedgerEntry | None = None
    _stored_at: datetime | None = None
    """When `last` was written, by the store's clock."""
    _sent_at: float = 0
    """When its own `last` was sent, by the watchdog's clock."""
    _writer: str = field(default_factory=lambda: secrets.token_hex(8))

    @classmethod
    def of(cls, store: Store, action: str, key: str, owner: Owner | None = None) -> "KeyHistory":
        return cls(store, ledger_prefix(action, key), owner).refresh()

    def refresh(self) -> "KeyHistory":
        if newest := max(self.store.backend.list(self.prefix), default=None):
            number = int(newest.key.removeprefix(self.prefix).removesuffix(".json"))
            if number != self.number:
                self.last = self.store.read(newest.key, LedgerEntry)
            self.number, self._stored_at = number, newest.modified
        return self

    def append(
        self, state: State, request: str, receipt: JsonValue = None, *, working: bool = True
    ) -> bool:
        """False where someone else wrote first. `last` is then their entry."""
        last, owner, sent_at = self.last, self.owner, watchdog.clock()
        entry = LedgerEntry(
            state=state,
            run_id=request.split("/")[1],
            request=request,
            receipt=receipt,
            at=now(),
            began=last.began if last and self.holds(request) else self.store.steady_time(),
            by=liveness.this_process() if working else None,
            during=owner,
            writer=self._writer,
        )
        while not self.store.create(f"{self.prefix}{self.number + 1:06d}.json", entry):
            if not self.refresh().is_own:  # Else it was a renewal whose reply was lost.
                return False
        self.number, self.last, self._sent_at = self.number + 1, entry, sent_at
        return True

    def take_over(self) -> bool:
        """Write the unsettled entry again, which renews its lease or takes over a lapsed one."""
        assert self.last
        return self.append(self.last.state, self.last.request, self.last.receipt)

    def give_up(self) -> None:
        """Leave the held entry unsettled, and tell others that they need not wait."""
        if self.last and self.is_own:
            self.append(self.last.state, self.last.request, self.last.receipt, working=False)

    def settle(self, is_in_effect: Callable[[], bool]) -> bool:
        held = self.last
        assert held
        try:
            in_effect = is_in_effect()
        except Exception:
            self.give_up()
            raise
        self.append("done" if in_effect else "released", held.request, held.receipt)
        return in_effect

    def confirm(self, check: Callable[[], None] = lambda: None) -> bool:
        """Whether the lease is still its own, with time to spare. `check` follows any pause."""
        check()
        while self._lease_age > liveness.HEARTBEAT_TIMEOUT.total_seconds() / 2:
            if not self.take_over():
                return False
            check()
        return True

    def carry_out(self, effect: Callable[[], T]) -> T:
        """After `confirm`, run the effect or undo of the held entry, for as long as it takes."""
        _at_work.add(self.prefix)
        try:
            with self._renewing():
                return effect()
        finally:
            _at_work.discard(self.prefix)

    def complete(self, receipt: JsonValue = None) -> None:
        """Record that `carry_out` has succeeded."""
        held = self.last
        assert held
        state: State = "done" if held.state == "intended" else "undone"
        if not (self.is_own and self.append(state, held.request, receipt)):
            raise PinfoldError(
                "another process took this key over in mid-effect, so it may have taken effect "
                "twice; check the outside system, and that this machine's clock kept running"
            )

    def undo(self, undo: Callable[[], None]) -> None:
        """Run the undo of the held `undoing` entry. `complete` then records it."""
        try:
            self.carry_out(undo)
        except Exception:
            self.give_up()
            raise

    @contextmanager
    def _renewing(self) -> Iterator[None]:
        interval, over, timer = liveness.heartbeat_seconds(), threading.Event(), threading.Lock()
        fatal_age = liveness.HEARTBEAT_TIMEOUT.total_seconds() - interval / 2

        def renew() -> None:
            while not over.wait(max(interval - self._lease_age, interval / 4)):
                try:
                    if not self.take_over():
                        return
                except ServiceError as error:
                    logger.warning(
                        f"cannot renew the lease of an action under way: {error}. So that it "
                        "cannot take effect twice, this process will be killed in "
                        f"{fatal_age - self._lease_age:.0f} seconds, unless either is over by then"
                    )
                with timer:
                    if not over.is_set():
                        kill_at(self._sent_at + fatal_age)

        with watchdog.armed() as kill_at:
            kill_at(self._sent_at + fatal_age)
            renewal = in_thread(renew)
            try:
                yield
            finally:
                with timer:
                    over.set()
                    kill_at(0)  # Disarms it, so that a slow store may take its time from here on.
                renewal.result()

    @property
    def _lease_age(self) -> float:
        return watchdog.clock() - self._sent_at

    def holds(self, request: str) -> bool:
        """Whether the effect of this request is, or may be, in the world."""
        last = self.last
        return bool(last and last.request == request and last.state not in ("released", "undone"))

    @property
    def is_own(self) -> bool:
        """Whether this object wrote the last entry, and has not given it up."""
        return bool(self.last and self.last.by and self.last.writer == self._writer)

    @property
    def unsettled(self) -> bool:
        return self.last is not None and self.last.state in ("intended", "undoing")

    def is_busy(self) -> bool:
        """Read the last entry again, and say whether someone may still be carrying it out."""
        if not self.unsettled:
            return False
        moment = self.store.backend.now()  # First, so that a pause here shortens the silence.
        entry = self.refresh().last
        if not (entry and self.unsettled and entry.by and self._stored_at):
            return False
        if entry.by == liveness.this_process():
            return self.prefix in _at_work
        if (state := liveness.probe(entry.by)) != "unknown":
            return state == "alive"
        if moment - self._stored_at <= liveness.HEARTBEAT_TIMEOUT:
            return True
        if entry.by.namespace is None and entry.during:
            # Commit 2816551 renews no lease. Its sign of life is its run's heartbeat.
            with suppress(Missing):
                return runs.load(self.store, *entry.during).status == "running"
        return False
