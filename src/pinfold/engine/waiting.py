"""The items of an attempt that wait, and how far the flow can go on without them.

A waiting item goes along through later steps untouched. The attempt halts at whatever would
depend on all the items being there: a group, the flow's own look at them, or its own recorded call.
"""

from collections import Counter
from datetime import timedelta

from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.records.waiting import Waiting, WaitKind
from pinfold.specs import RunSettings
from pinfold.store.runs import RunFolder

WAITING = 5
"""The exit status of a run that waits."""


class Halted(Exception):
    """Raised through the flow's code. If that catches it, its next step raises it again."""


def earlier_wait(folder: RunFolder, attempt: int) -> Waiting | None:
    """The wait that this attempt goes on from. One that crashed in between does not end it."""
    ends = (folder.end(number) for number in range(attempt - 1, 0, -1))
    last = next(filter(None, ends), None)
    return last.waiting if last else None


def describe(waits: Waiting) -> str:
    what = {"batch": "a batch", "approval": "approval"}
    needs = (f"{what[kind]} of {counted(items, 'item')}" for kind, items in waits.needs.items())
    return f"it waits for {' and '.join(needs)}, until {waits.deadline:%Y-%m-%d %H:%M} UTC"


class Waits:
    def __init__(self, settings: RunSettings, attempt: int, earlier: Waiting | None) -> None:
        self._settings, self._attempt, self.earlier = settings, attempt, earlier
        self._needs, self.halted = Counter[WaitKind](), False
        self.overdue = bool(earlier and now() >= earlier.deadline)
        """A call that is still not answered then fails."""

    def __bool__(self) -> bool:
        return bool(self._needs)

    def add(self, kind: WaitKind) -> None:
        self._needs[kind] += 1

    def halt_for(self, *kinds: WaitKind) -> None:
        """Halt if any item waits for one of these. With none, only if it has halted before."""
        self.halted |= any(self._needs[each] for each in kinds)
        if self.halted:
            raise Halted

    def halt(self) -> None:
        self.halt_for("batch", "approval")

    @property
    def has_results(self) -> bool:
        """A person may take days, so the other items' results do not wait for them."""
        return not (self.halted or self._needs["batch"])

    @property
    def record(self) -> Waiting:
        since = self.earlier.since if self.earlier else now()
        return Waiting(
            needs=+self._needs,
            since=since,
            deadline=since + timedelta(seconds=self._settings.max_wait),
            first_attempt=self.earlier.first_attempt if self.earlier else self._attempt,
        )
