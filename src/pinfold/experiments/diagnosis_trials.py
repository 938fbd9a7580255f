"""Running the trials of a diagnosis, and looking up earlier runs. `diagnosis` judges them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import fmean

from pinfold import hashes
from pinfold.bundles import transfer
from pinfold.bundles.bundle import Bundle
from pinfold.bundles.workspace import Origin
from pinfold.engine import inputs, planner
from pinfold.errors import PinfoldError
from pinfold.experiments.trials import Trial, TrialRunner, concurrently, sample
from pinfold.history import cases, compare
from pinfold.history.cases import CaseRows
from pinfold.history.flow_shape import shape_of_flow
from pinfold.records.diagnoses import TrialSummary
from pinfold.records.encoding import now
from pinfold.records.evals import Eval
from pinfold.stats.paired import PairedSignTest
from pinfold.store import evidence, runs

MAX_PAIRS = 48
WAVE_SIZE = 8
MAX_CASE_ROWS = 200
"""A larger group is not tried: each of up to a hundred trials would pay for all of it."""
_STARTUP_TRIALS = 4
"""Of two equal bundles, one fails all of these as the other passes all in under 0.4% of tries."""
_RUNS_SEARCHED = 50


@dataclass(frozen=True)
class FailedTrial:
    reason: str
    rules: frozenset[str] = frozenset()
    """The rules that rejected the item, as `step.rule`. An errored item has none."""
    error: bool = True
    """Whether it got no answer, for any cause but bad input."""
    outage: bool = False
    bad_input: bool = False


@dataclass
class TrialArm:
    """The fresh trials on one bundle."""

    bundle: Bundle
    failures: list[FailedTrial | None] = field(default_factory=list)
    """One entry for each trial: None where it passed."""

    def add(self, trial: Trial, case: CaseRows) -> None:
        if trial.fatal:
            self.failures.append(FailedTrial(str(trial.fatal)))
        elif (result := trial.results.of(case)).status == "accepted":
            self.failures.append(None)
        else:
            judged = result.lines if result.status == "rejected" else ()
            broken = (each for line in judged for each in line["violations"])
            rules = frozenset(f"{each['step']}.{each['rule']}" for each in broken)
            failure = trial.failure(case) if result.status == "errored" else None
            self.failures.append(
                FailedTrial(
                    result.reasons[0],
                    rules,
                    error=failure is not None,
                    outage=failure is not None and failure.kind == "service",
                    bad_input=failure is None and result.status == "errored",
                )
            )

    @property
    def passed(self) -> list[bool]:
        return [failure is None for failure in self.failures]

    @property
    def rate(self) -> float:
        return fmean(self.passed or [0])

    @property
    def error_rate(self) -> float:
        return fmean([bool(each and each.error) for each in self.failures] or [0])

    @property
    def outage_rate(self) -> float:
        return fmean([bool(each and each.outage) for each in self.failures] or [0])

    @property
    def bad_input_rate(self) -> float:
        return fmean([bool(each and each.bad_input) for each in self.failures] or [0])

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(failure.reason for failure in self.failures if failure))

    @property
    def summary(self) -> TrialSummary:
        passed = self.passed
        return TrialSummary(trials=len(passed), passed=sum(passed), reasons=self.reasons[:5])


class DiagnosisTrials:
    """Retries a run's failures on its own bundle, `same`, and on the known-good one, `good`."""

    def __init__(
        self, runner: TrialRunner, run: runs.Run, same: TrialArm, good: TrialArm | None = None
    ) -> None:
        self.run, self.same, self.good = run, same, good
        self.control = TrialArm(same.bundle)
        self._store, self._scratch, self._flow = runner.store, runner.scratch, run.plan.flow
        self._runner, self._names = runner, itertools.count()
        self._settings = planner.merge_settings(run.start.settings, {})

    @cached_property
    def failed(self) -> list[CaseRows]:
        """A sample of the cases that the run did not accept, without those too large to try."""
        return sample(self._small_cases(self.run, accepted=False), MAX_PAIRS, seed=self.run.id)

    def has_failed_cases(self) -> bool:
        return any(self._cases(self.run, accepted=False))

    def run_startup(self) -> None:
        """Test the flow's start-up, for a run that failed before any item."""
        for _ in range(_STARTUP_TRIALS):
            self._on_both(self._run_startup)

    def run_failed(self) -> PairedSignTest:
        """Run failed items in fresh pairs. The original failures chose them, so do not count."""
        test, items = PairedSignTest(), itertools.cycle(self.failed)
        while not (test.worse or test.is_futile(MAX_PAIRS - test.pairs)):
            self._on_both(partial(self._run_items, tried=list(itertools.islice(items, WAVE_SIZE))))
            if self.good is None:
                break
            for pair in list(zip(self.same.passed, self.good.passed, strict=True))[-WAVE_SIZE:]:
                test.add(*pair)
            if len({*self.same.passed, *self.good.passed}) == 1:
                break
        return test

    def any_cases(self) -> tuple[int, list[CaseRows]]:
        """How many cases the run had, and a sample of them, accepted or not."""
        found = (case for ok in (True, False) for case in self._cases(self.run, accepted=ok))
        count = itertools.count()
        small = (
            case for case, _ in zip(found, count, strict=False) if len(case.rows) <= MAX_CASE_ROWS
        )
        drawn = sample(small, MAX_PAIRS, seed=self.run.id)
        return next(count), drawn

    def run_singly(self, tried: list[CaseRows]) -> list[list[runs.Run | None]]:
        """Each case's trial on both bundles, or None for one that died.

        A trial has one case, so that no other spends its budget.
        """

        def run(job: tuple[CaseRows, TrialArm]) -> runs.Run | None:
            trial = self._trial(job[1], [job[0]])
            return None if trial.fatal else runs.load(self._store, trial.run_id)

        arms = list(filter(None, (self.same, self.good)))
        return [concurrently(run, ((case, arm) for arm in arms), width=2) for case in tried]

    def run_controls(self) -> None:
        """Run items that passed before, if any, on the run's own bundle."""
        passed = self._small_cases(self.last_success or self.run, accepted=True)
        self._run_items(self.control, sample(passed, WAVE_SIZE, seed=self.run.id))

    @cached_property
    def last_success(self) -> runs.Run | None:
        """The latest earlier run with accepted items: on this bundle, or else on the good one."""
        found = (
            runs.load_unless_damaged(self._store, run_id)
            for arm in filter(None, (self.same, self.good))
            for listing in [runs.newest(self._store, f"bundles/{arm.bundle.id}/{self._flow}")]
            for run_id in itertools.islice(listing, _RUNS_SEARCHED)
        )
        for run in filter(None, found):
            before = run.start.started_at < self.run.start.started_at
            if before and run.status == "succeeded" and run.end and run.end.counts.accepted:
                return run
        return None

    def has_passed_an_eval(self) -> bool:
        found = evidence.for_bundle(self._store, Eval, self._flow, self.same.bundle.id)
        return any(each.verdict == "pass" for each in found)

    def share_passed_before(self) -> float:
        """The share of the failed items that the last success accepted, with equal fields."""
        if self.last_success is None:
            return 0
        failed = set(map(_digest, self.failed))
        passed = map(_digest, self._cases(self.last_success, accepted=True))
        return len(failed.intersection(passed)) / len(failed)

    def drift(self) -> list[str]:
        """What has changed since the last success, although nobody asked for it."""
        if (earlier := self.last_success) is None:
            return []
        old = transfer.materialise(self._store, earlier.plan.bundle_id, self._scratch / "old")
        return compare.describe_drift(compare.drift(earlier, self.run, (old, self.same.bundle)))

    def _on_both(self, function: Callable[[TrialArm], None]) -> None:
        # Concurrently, so that a brief outage affects both alike.
        concurrently(function, filter(None, (self.same, self.good)), width=2)

    def _run_startup(self, arm: TrialArm) -> None:
        plan = self.run.plan
        try:
            if not plan.input.read:
                moment, source = plan.scheduled_for or now(), plan.input.source
                spec = inputs.InputSpec.of(source, moment, self._settings, plan.flow, plan.channel)
                self._runner.prepare(arm.bundle, spec)
            elif fatal := self._trial(arm, []).fatal:
                raise fatal
        except PinfoldError as error:
            arm.failures.append(FailedTrial(str(error)))
        else:
            arm.failures.append(None)

    def _run_items(self, arm: TrialArm, tried: list[CaseRows]) -> None:
        # A repeated case needs a second run, since a run holds each id once.
        while tried:
            distinct = len({case.id for case in tried})
            trial = self._trial(arm, tried[:distinct])
            for case in tried[:distinct]:
                arm.add(trial, case)
            tried = tried[distinct:]

    def _trial(self, arm: TrialArm, tried: list[CaseRows]) -> Trial:
        origin, rows = Origin(None, dirty=False), cases.rows_in(tried)
        return self._runner.trial(str(next(self._names)), arm.bundle, origin, rows, self._settings)

    def _small_cases(self, run: runs.Run, *, accepted: bool) -> Iterator[CaseRows]:
        found = self._cases(run, accepted=accepted)
        return (case for case in found if len(case.rows) <= MAX_CASE_ROWS)

    def _cases(self, run: runs.Run, *, accepted: bool) -> Iterator[CaseRows]:
        """A run's accepted cases, or its others. With no results, none counts as accepted."""
        if not run.plan.input.read:
            return
        if run.end and run.end.results:
            found = cases.of_run(run, self._scratch)
            yield from (each.case for each in found if (each.status == "accepted") == accepted)
        elif not accepted:
            yield from self._cases_without_results()

    def _cases_without_results(self) -> Iterable[CaseRows]:
        bundles = [arm.bundle for arm in (self.same, self.good) if arm]
        if not any(shape_of_flow(each, self._flow).groups for each in bundles):
            return (each.case for each in cases.of_run(self.run, self._scratch))
        rows = list(inputs.stored_rows(self.run, self._scratch))
        grouped_by = self._runner.probe_grouping(bundles, rows, self._settings)
        if None in grouped_by:
            return [CaseRows("all", rows, grouped_by)] if rows else []
        return cases.connect(rows, grouped_by)


def _digest(case: CaseRows) -> str:
    return hashes.digest([row.fields for row in case.rows])
