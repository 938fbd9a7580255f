"""Between a run's attempts: announcing the actions that wait, and looking for decisions."""

from collections.abc import Iterable

from pinfold import hashes
from pinfold.actions.waiting import WaitingActions
from pinfold.engine.job import Job
from pinfold.prefect_api import approval_events
from pinfold.records.approvals import Announcement
from pinfold.store.runs import Run


def advance(job: Job, run: Run) -> bool:
    """Whether a person has decided anything that the run's last attempt waits for."""
    store, prefix, waiting = job.store, f"{run.folder.prefix}announced/", WaitingActions(run)
    told = {name for each in store.read_all(prefix, Announcement) for name in each.names}
    new, decided, pending, ready = {}, {}, 0, False
    for request in waiting:
        pending, ready = pending + request.is_open, ready or not request.is_open
        # By number, so that one that is open again after a decision is announced again.
        if request.is_open and (name := f"{request.id}/{request.next_number}") not in told:
            new[name] = request
        made = request.latest
        if made and not made.announced and (name := f"{request.id}/{made.number}/made") not in told:
            decided[name] = made

    def note(names: Iterable[str]) -> None:
        """Only once a server has taken the event, so that a later look makes up for an outage."""
        record = Announcement(names=sorted(names))
        store.create(f"{prefix}{hashes.digest(record.names)}.json", record)

    if decided and approval_events.decided(run.plan, [*decided.values()], pending):
        note(decided)
    if new and approval_events.requested(run.plan, [*new.values()], pending, waiting):
        note(new)
    return ready
