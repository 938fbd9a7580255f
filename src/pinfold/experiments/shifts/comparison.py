"""Comparing the outputs of a release's runs with those of the known-good release."""

from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta

from pinfold import cache
from pinfold.bundles import transfer
from pinfold.experiments.shifts import suspicion
from pinfold.experiments.shifts.monitors import BundleMonitors, ReleaseMonitors
from pinfold.experiments.shifts.suspicion import Baseline, Suspicion
from pinfold.history import compare, shares
from pinfold.history.shares import RESULTS, RunShares, ShareReader
from pinfold.log import logger
from pinfold.records.diagnoses import Diagnosis, ShiftEvidence
from pinfold.records.encoding import now
from pinfold.records.releases import Release
from pinfold.store import Store, evidence, runs
from pinfold.store.runs import Run

_FIRST_RETRY = timedelta(minutes=15)
"""The wait before interrupted trials are tried again. It doubles with each interruption."""
_CONTROL_ITEMS = 5_000
"""Controls come from the newest runs of the baseline that have this many items."""


class ReleaseComparison:
    """It keeps no state but the stored diagnoses, which stop it from paying twice for an answer."""

    def __init__(
        self,
        store: Store,
        releases: tuple[Release, Release],
        made: Sequence[Run],
        before: Sequence[Run],
        accepted: Collection[str] | None,
    ) -> None:
        """The live release and the known-good one, and the runs of each, oldest first.

        No limit holds for an `accepted` field, or for any where that is None.
        """
        self._store, (self._live, self._good), self._accepted = store, releases, accepted
        self._runs, flow = {run.id: run for run in (*before, *made)}, self._live.flow
        with cache.scratch() as scratch:
            specs = (
                transfer.fetch_specs(store, x.bundle_id, scratch / x.bundle_id) for x in releases
            )
            self._monitors = ReleaseMonitors(*(BundleMonitors.read(each, flow) for each in specs))
        reader = ShareReader(self._monitors.in_results)
        self._made, self._before = (
            list(reader.over_time(filter(shares.is_sample, reversed(each))))[::-1]
            for each in (made, before)
        )
        self._has_outputs = any(run.end and run.end.counts.accepted for run in made)
        stored = evidence.for_bundle(store, Diagnosis, flow, self._live.bundle_id)
        own = self._live.channel, self._live.number
        self._diagnoses = [
            x for x in stored if x.shift and (x.shift.channel, x.shift.release) == own
        ]

    @property
    def proof(self) -> Diagnosis | None:
        """The diagnosis, new or stored, which shows that the release breaks a limit."""
        return next((x for x in self._diagnoses if x.shift and x.shift.breaks_limit), None)

    @property
    def unwatched(self) -> list[str]:
        """Monitored fields that the release's runs should have counts of, and have none."""
        monitors = self._monitors
        counted = {each.key for run in self._made for each in run.fields}
        by_policy = {monitors.policy_key(key) for key in counted if key.step != RESULTS}
        # An agent that only takes what another could not may just have had no item.
        idle = {
            step.name
            for run in self._runs.values()
            for step in (run.end.steps if run.end else ())
            if run.plan.bundle_id == self._live.bundle_id and not step.counts.accepted
        }
        missing = (
            str(key)
            for key, _ in monitors.limits
            if key not in by_policy and key._replace(step=RESULTS) not in counted
            if key.step not in idle
        )
        return list(dict.fromkeys(missing)) if self._has_outputs else []

    def runs_showing(self, found: Diagnosis) -> set[str]:
        assert found.shift
        return suspicion.showing(found.shift, self._made)

    def diagnose(self) -> Iterator[Diagnosis]:
        """Try each shift that no diagnosis accounts for, until one breaks its limit."""
        made = [self._comparable(run) for run in self._made]
        while not self.proof:
            baseline = self._baseline_runs()
            fields = shares.pooled(each for run in baseline for each in run.fields)
            found = suspicion.find(Baseline(fields, self._limits()), made, self._standing())
            if found is None:
                return
            self._diagnoses.append(diagnosis := self._try(found, baseline))
            yield diagnosis
            if diagnosis.shift and diagnosis.shift.state == "interrupted":
                return

    def _comparable(self, run: RunShares) -> RunShares:
        fields = [each for each in run.fields if self._monitors.is_comparable(each.key)]
        return run.model_copy(update={"fields": fields})

    def _limits(self) -> dict[shares.StepField, float]:
        keys = {each.key for run in self._made for each in run.fields}
        held = (k for k in keys if self._accepted is not None and k.field not in self._accepted)
        return {key: limit for key in held if (limit := self._monitors.limit(key))}

    def _baseline_runs(self) -> list[RunShares]:
        """Runs on which both bundles were shown to agree make up for a short history."""
        agreed = (x.shift for x in self._diagnoses if x.shift and x.verdict == "unchanged")
        ids = {run_id for shift in agreed if shift.state == "settled" for run_id in shift.runs}
        return [*self._before, *(run for run in self._made if run.run_id in ids)]

    def _standing(self) -> list[ShiftEvidence]:
        cut_short = [x.at for x in self._diagnoses if x.shift and x.shift.state == "interrupted"]
        wait = _FIRST_RETRY * 2 ** (len(cut_short) - 1)
        waiting = bool(cut_short) and now() < max(cut_short) + wait
        return [
            each.shift
            for each in self._diagnoses
            if each.shift and (waiting or each.shift.state != "interrupted")
            # Once its runs are out of sight, the baseline that they gave has to be found again.
            if each.verdict != "unchanged" or each.run_id in self._runs
        ]

    def _try(self, found: Suspicion, baseline: Sequence[RunShares]) -> Diagnosis:
        # These import Prefect, which a round with nothing to try should not wait for.
        from pinfold.experiments.shifts import verdict
        from pinfold.experiments.shifts.pair_trials import PairTrials
        from pinfold.experiments.trials import TrialRunner, run_experiment

        store, live, good, new_id = self._store, self._live, self._good, runs.new_id()
        suspects = [self._runs[each.run_id] for each in found.window.runs]
        controls = [self._runs[each.run_id] for each in _newest(baseline, _CONTROL_ITEMS)]

        def work(runner: TrialRunner) -> Diagnosis:
            live_bundle, good_bundle = (
                transfer.materialise(store, each.bundle_id, runner.scratch / each.bundle_id)
                for each in (live, good)
            )
            trials = PairTrials(runner, (live_bundle, good_bundle), suspects, controls, found.keys)
            judged, last = verdict.judge(found, trials), suspects[-1]
            drifted = controls and judged.verdict not in ("release", "unchanged")
            drift = compare.drift(controls[0], last, (good_bundle, live_bundle)) if drifted else []
            return Diagnosis(
                **evidence.header(new_id, live.flow, live.bundle_id),
                format=2,  # An older watcher would roll back for any `release`.
                usage=runner.usage,
                run_id=last.id,
                attempt=last.start.attempt,
                known_good=good.bundle_id,
                verdict=judged.verdict,
                finding=judged.finding,
                drift=compare.describe_drift(drift),
                shift=judged.evidence(live.channel, live.number, found),
            )

        names = ", ".join(map(str, found.keys))
        logger.info(
            f"Comparing {names} with the known-good bundle, in at most {verdict.MAX_PAIRS} pairs"
        )
        return evidence.add(store, run_experiment("diagnose", new_id, live.flow, store, work))


def _newest(oldest_first: Sequence[RunShares], items: int) -> Iterator[RunShares]:
    for run in reversed(oldest_first):
        yield run
        if (items := items - run.items) <= 0:
            return
