"""The fence around an attempt: once it is superseded or undone, it may have no more effect.

An attempt announces an action in the ledger, then checks its fence. Whoever resumes or undoes the
run writes that down, then reads the ledger. So one of the two always sees the other.
"""

import time
from contextlib import suppress

from pinfold.errors import PinfoldError, ServiceError
from pinfold.store import liveness
from pinfold.store.runs import RunFolder


class Fenced(PinfoldError):
    """This attempt may start no action and write no result."""


class Superseded(Fenced):
    """The run is no longer this attempt's, so it may not even say how it ended."""


class Fence:
    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt
        self._error: Fenced | None = None
        self._checked_at = time.monotonic()

    def check(self) -> None:
        """Ask the store, and raise `Fenced` if the attempt must stop."""
        self._checked_at = time.monotonic()
        self._error = self._error or self._look()
        if self._error:
            raise self._error

    def poll(self) -> None:
        """`check` now and then, so that a fenced attempt soon stops paying for answers too."""
        if self._error or time.monotonic() - self._checked_at > liveness.heartbeat_seconds():
            with suppress(ServiceError):
                self.check()

    def _look(self) -> Fenced | None:
        run, stops = f"run {self._folder.run_id}", "this process stops, and writes no result"
        if (latest := self._folder.attempts()) > self._attempt:
            see = f"see: pinfold show {self._folder.run_id}"
            return Superseded(f"{run} was resumed elsewhere, as attempt {latest}; {stops}; {see}")
        if latest < self._attempt:
            return Superseded(f"{run} has been deleted from the store; {stops}")
        if self._folder.undo_begun():
            return Fenced(f"{run} is being undone; {stops}")
        return None
