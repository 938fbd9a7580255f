"""The ledger: the history of each business key. Whoever creates its next entry holds the key."""

import os
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import JsonValue

from pinfold import hashes
from pinfold.records.encoding import now
from pinfold.records.ledger import LedgerEntry, State
from pinfold.store import Store, runs


def requests_prefix(run_id: str) -> str:
    return f"runs/{run_id}/actions/"


class Owner(NamedTuple):
    """The attempt that a process writes for, whose heartbeat shows that it is alive."""

    run_id: str
    attempt: int
    journal: str | None


@dataclass
class KeyHistory:
    """One key's entries in the ledger, as last read or written."""

    store: Store
    prefix: str
    owner: Owner | None
    number: int = 0
    last: LedgerEntry | None = None

    @classmethod
    def of(cls, store: Store, action: str, key: str, owner: Owner | None = None) -> "KeyHistory":
        return cls(store, f"ledger/{action}/{hashes.digest(key)}/", owner).refresh()

    def refresh(self) -> "KeyHistory":
        if key := max(self.store.keys(self.prefix), default=None):
            self.number = int(key.removeprefix(self.prefix).removesuffix(".json"))
            self.last = self.store.read(key, LedgerEntry)
        return self

    def append(
        self, state: State, request: str, receipt: JsonValue = None, *, working: bool = True
    ) -> bool:
        """False where someone else wrote first. `last` is then their entry."""
        last, owner, moment = self.last, self.owner, now()
        entry = LedgerEntry(
            state=state,
            run_id=request.split("/")[1],
            request=request,
            receipt=receipt,
            at=moment,
            began=last.began if last and self.holds(request) else moment,
            by=runs.this_process() if working else None,
            during=(owner.run_id, owner.attempt) if owner else None,
            journal=owner.journal if owner else None,
            writer=secrets.token_hex(8),
        )
        if not self.store.create(f"{self.prefix}{self.number + 1:06d}.json", entry):
            self.refresh()
            return False
        self.number, self.last = self.number + 1, entry
        return True

    def take_over(self) -> bool:
        """Take over an unsettled entry whose owner is gone."""
        assert self.last
        return self.append(self.last.state, self.last.request, self.last.receipt)

    def give_up(self) -> None:
        """Leave the held entry unsettled, and tell others that they need not wait."""
        assert self.last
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

    def undo(self, undo: Callable[[], None]) -> None:
        """Run the undo of the held `undoing` entry."""
        held = self.last
        assert held
        try:
            undo()
        except Exception:
            self.give_up()
            raise
        self.append("undone", held.request)

    def holds(self, request: str) -> bool:
        """Whether the effect of this request is, or may be, in the world."""
        last = self.last
        return bool(last and last.request == request and last.state not in ("released", "undone"))

    @property
    def unsettled(self) -> bool:
        return self.last is not None and self.last.state in ("intended", "undoing")

    @property
    def busy(self) -> bool:
        """Whether another process may still be carrying out the last entry."""
        entry = self.last
        if not (entry and self.unsettled and entry.by) or runs.is_gone(entry.by):
            return False
        if entry.by.host == socket.gethostname():
            # However long it has been silent: a process that was paused goes on where it was.
            return entry.by.pid != os.getpid()
        if entry.during is None:
            return now() - entry.at < runs.HEARTBEAT_TIMEOUT
        run_id, attempt = entry.during
        folder = runs.RunFolder(self.store, run_id)
        if entry.journal:
            # A worker may die while its run goes on, or be at work a moment after the run's end.
            return folder.has_heartbeat(entry.at, entry.journal)
        return folder.attempts() == attempt and runs.load(self.store, run_id).status == "running"
