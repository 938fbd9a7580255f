"""People's decisions on a run's actions. They lie outside `runs/`, where no worker may write."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import groupby

from pinfold.errors import DamageError
from pinfold.records.approvals import Decision, Proposal
from pinfold.records.releases import Release
from pinfold.records.runs import Start
from pinfold.store.objects import Store
from pinfold.store.runs import RunFolder

PREFIX = "decisions/"


def run_prefix(run_id: str) -> str:
    return f"{PREFIX}{run_id}/"


def _prefix(proposal: Proposal) -> str:
    return f"{run_prefix(proposal.run_id)}{proposal.id}/"


def decided(store: Store, run_id: str) -> set[str]:
    """The ids of the run's proposals that have any decision."""
    return {key.split("/")[2] for key in store.keys(run_prefix(run_id))}


def corrected(store: Store, run_id: str) -> set[tuple[str, str]]:
    """Each action, with its item, whose arguments a person has corrected in the run."""
    made = store.read_all(run_prefix(run_id), Decision)
    last = {(each.proposal.step, each.proposal.item): each for each in made}.values()
    return {
        (a.name, each.proposal.item) for each in last if each.edit for a in each.proposal.actions
    }


def latest(store: Store, proposal: Proposal) -> Decision | None:
    if not (key := max(store.keys(_prefix(proposal)), default=None)):
        return None
    if (decision := store.read(key, Decision)).proposal != proposal:
        raise DamageError(f"{key} is a decision on other arguments than its name says")
    return decision


def append(store: Store, decision: Decision) -> bool:
    """False if another person's took its number first."""
    return store.create(f"{_prefix(decision.proposal)}{decision.number:06d}.json", decision)


def rollback_name(rollback: Release | None) -> str | None:
    return f"{rollback.channel}/{rollback.number}" if rollback else None


def stands(decision: Decision, after: int, rollback: Release | None) -> bool:
    """A denial is final. An approval must be unused, and given in knowledge of the rollback."""
    informed = rollback is None or decision.rollback == rollback_name(rollback)
    return not decision.approved or (decision.number > after and informed)


class RollbackWatch:
    """Tells whether a run's bundle has been rolled back. Each look costs one listing."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._release = cache(lambda key: folder.store.read(key, Release))

    @cached_property
    def _start(self) -> Start:
        return self._folder.start(1)

    def look(self) -> Release | None:
        """On the run's channel. For a run with none, on any of its flow's since the run began."""
        plan = self._start.plan
        channel = plan.channel or plan.parent_channel
        prefix = f"channels/{plan.flow}/" + (f"{channel}/" if channel else "")
        releases = map(self._release, self._folder.store.keys(prefix))
        histories = (list(each) for _, each in groupby(releases, lambda each: each.channel))
        found = filter(None, (_rollback_of(plan.bundle_id, each) for each in histories))
        since = (each for each in found if channel or each.at >= self._start.started_at)
        return max(since, key=lambda each: each.at, default=None)


def _rollback_of(bundle_id: str, history: Sequence[Release]) -> Release | None:
    """The first rollback to go back past the bundle since it was last released."""
    bundles = [each.bundle_id for each in history]
    if bundle_id not in bundles:
        return None
    last = len(bundles) - 1 - bundles[::-1].index(bundle_id)
    for position, release in enumerate(history[last + 1 :], last + 1):
        if release.kind == "rollback" and release.bundle_id not in bundles[last:position]:
            return release
    return None
