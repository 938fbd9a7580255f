"""`pinfold watch`: notice a bad release, prove it, and roll it back.

It keeps no state but the store's, so any number may run at once. It imports none of the
channel's code: trials, undoing and reprocessing are child processes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from pinfold.errors import DamageError, PinfoldError
from pinfold.experiments.shifts.comparison import ReleaseComparison
from pinfold.history import cases, shares
from pinfold.log import logger
from pinfold.prefect_api import events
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
    """The new diagnoses. Each attempt at a run, and each shift, is diagnosed only once."""
    rollback: Release | None = None
    recovered: list[recovery.RecoveryResult] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    unwatched: list[str] = field(default_factory=list)
    """The fields with a `monitor` whose values the release's runs do not let it count."""


def watch(store: Store, flow: str, channel: str, *, undo: bool, reprocess: bool) -> WatchResult:
    round_ = _Round(store, channels.history(store, flow, channel))
    try:
        bad = round_.check_failures() or round_.check_outputs()
    except ChannelConflict as moved:
        logger.info(str(moved))
        return round_.result
    outcome, made = round_.result, round_.made
    if outcome.rollback:
        logger.info(f"Release {outcome.rollback.number} rolls {channel} back")
        outcome.recovered = recovery.recover(bad, channel, made, undo=undo, reprocess=reprocess)
    for each in outcome.recovered:
        if each.error:
            why = f"run {each.run_id} could not be undone or reprocessed: {each.error}"
            round_.report_error(each.run_id, why)
    return outcome


class _Round:
    """One look at the live release. A check that rolls it back returns the runs to make good."""

    def __init__(self, store: Store, history: Sequence[Release]) -> None:
        self._store, self._history, self.result = store, history, WatchResult()
        self._live, self._good = history[-1], ReleaseLineage.from_history(history).known_good
        since = self._live.at
        self.made = [x for x in _release_runs(store, self._live) if x.start.started_at >= since]
        self._before = _release_runs(store, self._good) if self._good else []
        self._suspects = _suspect_runs(self.made, self._before)
        self._earlier = evidence.for_bundle(store, Diagnosis, self._live.flow, self._live.bundle_id)

    def check_failures(self) -> list[Run]:
        for run, why in self._suspects:
            with self._reporting_errors(run.id, why):
                found = self._diagnosis(run, why)
                if found.verdict == "release" and not found.new_rules:
                    self._roll_back(found, why)
                    return [run for run, _ in self._suspects]
        return []

    def check_outputs(self) -> list[Run]:
        if not (self._good and self.made):
            return []
        with self._reporting_errors(self.made[-1].id, "the release's outputs were to be checked"):
            releases, accepted = (self._live, self._good), self._accepted_shifts()
            outputs = ReleaseComparison(self._store, releases, self.made, self._before, accepted)
            self.result.unwatched = outputs.unwatched
            for found in outputs.diagnose():
                self.result.diagnoses.append(found)
                if found.verdict != "unchanged":
                    self._alarm_for(found, _shift_reason(found))
            if proof := outputs.proof:
                self._roll_back(proof, _shift_reason(proof))
                bad = outputs.runs_showing(proof) | {run.id for run, _ in self._suspects}
                # A restatement has no shares to go by, and gave past items this bundle's answers.
                return [run for run in self.made if run.id in bad or run.plan.restates]
        return []

    def _accepted_shifts(self) -> set[str] | None:
        """The fields that a person has let this release move. None stands for all.

        What a rollback restored was known to be good, whatever the release before it gave.
        """
        if self._live.kind == "rollback":
            return None
        # Promoting a bundle again after its rollback takes --force, and so a person's decision.
        cited = {each.evidence.diagnosis_id for each in self._history if each.kind == "rollback"}
        overruled = (each.shift for each in self._earlier if each.shift and each.id in cited)
        fields = {each.field for shift in overruled for each in shift.values}
        return fields | set(self._live.evidence.accepted_shifts)

    def _diagnosis(self, run: Run, why: str) -> Diagnosis:
        for found in self._earlier:
            if (found.run_id, found.attempt) == (run.id, run.start.attempt) and not found.shift:
                return found
        from pinfold.experiments.diagnosis import diagnose

        found = diagnose(run, self._good.bundle_id if self._good else None)
        self.result.diagnoses.append(found)
        self._alarm_for(found, why)
        return found

    def _roll_back(self, found: Diagnosis, why: str) -> None:
        grounds = ReleaseEvidence(verdict="release", run_id=found.run_id, diagnosis_id=found.id)
        self.result.rollback = rollback.roll_back(
            self._store, self._history, reason=why, evidence=grounds
        )

    @contextmanager
    def _reporting_errors(self, run_id: str, why: str) -> Iterator[None]:
        try:
            yield
        except ChannelConflict:
            raise
        except PinfoldError as error:
            self.report_error(run_id, f"{why}, and the watcher could not deal with it: {error}")

    def report_error(self, run_id: str, why: str) -> None:
        self.result.errors.append(why)
        self._alarm(run_id, why)

    def _alarm_for(self, found: Diagnosis, why: str) -> None:
        told = found.model_dump(mode="json", include={"verdict", "finding", "new_rules", "shift"})
        self._alarm(found.run_id, why, **told)

    def _alarm(self, run_id: str, why: str, **more: object) -> None:
        said = {"run_id": run_id, "bundle_id": self._live.bundle_id, "why": why}
        events.emit("alarm", self._live.flow, self._live.channel, said | more)


def _shift_reason(found: Diagnosis) -> str:
    assert found.shift
    first, runs = found.shift.values[0], found.shift.runs
    where = f"run {runs[0]}" if len(runs) == 1 else f"the {len(runs)} runs up to {runs[-1]}"
    moved = "moved" if first.before[1] or found.verdict == "release" else "were checked"
    return f"the shares of {first.step}.{first.field} {moved} in {where}"


def _release_runs(store: Store, release: Release) -> list[Run]:
    """The channel's own runs on a release's bundle, oldest first, less those that wait."""
    found = rollback.runs_on(store, release.flow, release.channel, release.bundle_id, RUNS_WATCHED)
    return [
        run for run in reversed(found) if run.plan.channel and not (run.end and run.end.waiting)
    ]


def _suspect_runs(made: Sequence[Run], before: Sequence[Run]) -> list[tuple[Run, str]]:
    why = {run_id: f"the pass rate fell in run {run_id}" for run_id in _rate_drops(made, before)}
    failed = (run for run in made if run.status in ("failed", "crashed") and not run.plan.restates)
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
    for run in (each for each in made if each.status == "succeeded" and shares.is_sample(each)):
        try:
            found[run.id] = cases.count(run)
        except DamageError as error:
            logger.warning(f"run {run.id} is not watched: {error}; see: pinfold verify")
    return {run_id: counts for run_id, counts in found.items() if counts.errored < counts.total}


def _spread_evenly(counts: Counts) -> Iterator[bool]:
    """Interleave passes and failures, since a sorted input could look like a sudden drop."""
    passes, items = counts.accepted, counts.accepted + counts.rejected
    return ((n + 1) * passes // items > n * passes // items for n in range(items))
