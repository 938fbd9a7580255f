"""Between a run's attempts: announcing the actions that wait, and looking for decisions."""

from pinfold import hashes
from pinfold.actions.waiting import OpenRequest, WaitingActions
from pinfold.engine.job import Job
from pinfold.prefect_api import events
from pinfold.records.approvals import Announcement
from pinfold.store.runs import Run


def advance(job: Job, run: Run) -> bool:
    """Whether a person has decided anything that the run's last attempt waits for."""
    waiting = WaitingActions(run)
    undecided: dict[str, list[str]] = {}
    ready = False
    for request in waiting:
        if request.is_open:
            undecided[_name(request)] = [each.name for each in request.proposal.actions]
        else:
            ready = True
    _announce(run, undecided, waiting)
    return ready


def _name(request: OpenRequest) -> str:
    """A request that is open again after a decision is announced again."""
    return f"{request.proposal.id}/{request.next_number}"


def _announce(run: Run, undecided: dict[str, list[str]], waiting: WaitingActions) -> None:
    """It is noted once a server has taken it, so a later look makes up for an outage."""
    store, prefix = run.folder.store, f"{run.folder.prefix}announced/"
    told = {name for each in store.read_all(prefix, Announcement) for name in each.requests}
    if not (new := sorted(undecided.keys() - told)):
        return
    payload = {
        "run_id": run.id,
        "bundle_id": run.plan.bundle_id,
        "new": len(new),
        "pending": len(undecided),
        "actions": sorted({action for name in new for action in undecided[name]}),
        "rolled_back": waiting.rollback is not None,
        "deadline": waiting.deadline.isoformat(),
    }
    if events.emit("approval.requested", run.plan.flow, run.plan.channel or "-", payload):
        store.create(f"{prefix}{hashes.digest(new)}.json", Announcement(requests=new))
