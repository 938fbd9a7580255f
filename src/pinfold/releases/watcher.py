"""`pinfold watch`: notice a bad release, prove it, and roll it back.

It keeps no state but the store's, so any number may run at once. It imports none of the
channel's code: trials, undoing and reprocessing are child processes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pinfold.deploy import events
from pinfold.errors import DamageError, PinfoldError
from pinfold.history import cases
from pinfold.log import logger
from pinfold.records.diagnoses import Diagnosis
from pinfold.records.releases import Release, ReleaseEvidence
from pinfold.records.runs import Counts
from pinfold.releases import recovery, rollback
from pinfold.releases.lineage import ReleaseLineage
from pinfold.releases.moves import ChannelConflict
from pinfold.store import Store, channels, evidence
from pinfold.store.runs import Run

RUNS_WATCHED = 200


@dataclass
class WatchResult:
    diagnoses: list[Diagnosis] = field(default_factory=list)
    """The new diagnoses. Each attempt at a run is diagnosed only once."""
    rollback: Release | None = None
    recovered: list[recovery.RecoveryResult] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def watch(store: Store, flow: str, channel: str, *, undo: bool, reprocess: bool) -> WatchResult:
    history, outcome = channels.history(store, flow, channel), WatchResult()
    live, good = history[-1], ReleaseLineage.from_history(history).known_good
    made = [run for run in _release_runs(store, live) if run.start.started_at >= live.at]
    suspects = _suspect_runs(made, _release_runs(store, good) if good else [])
    earlier = evidence.for_bundle(store, Diagnosis, flow, live.bundle_id)
    on_record = {(each.run_id, each.attempt): each for each in earlier}

    def alarm(run_id: str, why: str, **more: object) -> None:
        said = {"run_id": run_id, "bundle_id": live.bundle_id, "why": why}
        events.emit("alarm", flow, channel, said | more)

    def report_error(run_id: str, why: str) -> None:
        outcome.errors.append(why)
        alarm(run_id, why)

    def diagnosis(run: Run, why: str) -> Diagnosis:
        if found := on_record.get((run.id, run.start.attempt)):
            return found
        from pinfold.experiments.diagnosis import diagnose

        found = diagnose(run, good.bundle_id if good else None)
        outcome.diagnoses.append(found)
        alarm(run.id, why, **found.model_dump(include={"verdict", "finding", "new_rules"}))
        return found

    for run, why in suspects:
        try:
            found = diagnosis(run, why)
            if found.verdict == "release" and not found.new_rules:
                grounds = ReleaseEvidence(verdict="release", run_id=run.id, diagnosis_id=found.id)
                outcome.rollback = rollback.roll_back(store, history, reason=why, evidence=grounds)
                break
        except ChannelConflict as moved:
            logger.info(str(moved))
            break
        except PinfoldError as error:
            report_error(run.id, f"{why}, and the watcher could not deal with it: {error}")
    if outcome.rollback:
        bad = [run for run, _ in suspects]
        logger.info(f"Release {outcome.rollback.number} rolls {channel} back")
        outcome.recovered = recovery.recover(bad, channel, made, undo=undo, reprocess=reprocess)
    for each in outcome.recovered:
        if each.error:
            why = f"run {each.run_id} could not be undone or reprocessed: {each.error}"
            report_error(each.run_id, why)
    return outcome


def _release_runs(store: Store, release: Release) -> list[Run]:
    """The channel's own runs on a release's bundle, oldest first."""
    found = rollback.runs_on(store, release.flow, release.channel, release.bundle_id, RUNS_WATCHED)
    return [run for run in reversed(found) if run.plan.channel]


def _suspect_runs(made: Sequence[Run], before: Sequence[Run]) -> list[tuple[Run, str]]:
    why = {run_id: f"the pass rate fell in run {run_id}" for run_id in _rate_drops(made, before)}
    failed = (run for run in made if run.status in ("failed", "crashed"))
    why |= {run.id: f"run {run.id} {run.status}" for run in failed}
    return [(run, why[run.id]) for run in made if run.id in why]


def _rate_drops(made: Sequence[Run], before: Sequence[Run]) -> Iterator[str]:
    """Runs that succeeded, yet in which the gate's pass rate is seen to have dropped."""
    from pinfold.stats import monitor

    watched, healthy = _gate_counts(made), list(_gate_counts(before).values())
    if watched and not healthy:
        # With no run of the known-good bundle, this one's first run sets the standard.
        healthy = [watched.pop(next(iter(watched)))]
    passes = sum(counts.accepted for counts in healthy)
    rate = monitor.healthy_rate(passes, passes + sum(counts.rejected for counts in healthy))
    watcher = monitor.Monitor(rate)
    for run_id, counts in watched.items() if rate else ():
        if sum(map(watcher.add, _spread_evenly(counts))) and counts.rejected:
            yield run_id


def _gate_counts(made: Sequence[Run]) -> dict[str, Counts]:
    """The counts of the successful runs' cases, unless every one errored.

    The parts of one item tend to fail together, so counting each would overstate the evidence.
    """
    found = {}
    for run in (each for each in made if each.status == "succeeded"):
        try:
            found[run.id] = cases.count(run)
        except DamageError as error:
            logger.warning(f"run {run.id} is not watched: {error}; see: pinfold verify")
    return {run_id: counts for run_id, counts in found.items() if counts.errored < counts.total}


def _spread_evenly(counts: Counts) -> Iterator[bool]:
    """Interleave passes and failures, since a sorted input could look like a sudden drop."""
    passes, items = counts.accepted, counts.accepted + counts.rejected
    return ((n + 1) * passes // items > n * passes // items for n in range(items))
