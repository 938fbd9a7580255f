"""`pinfold eval`: shuffled cases, in waves, until the evidence decides."""

import math
import random
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from pinfold import progress, tables
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial, TrialRunner, concurrently, run_experiment
from pinfold.history import cases
from pinfold.history.cases import CaseRows
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.evals import Case, Eval
from pinfold.specs import RunSettings, Suite
from pinfold.stats import sequential
from pinfold.store import Store, evidence, runs

UNDECIDED = 3
_EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": UNDECIDED}
_GOOD_CHANCE = 0.95


class EvalAborted(PinfoldError):
    """The eval cannot go on, and that says nothing about the bundle."""

    exit_status = UNDECIDED


class _Regrouped(Exception):
    """A wave has shown that the flow groups its rows, so it may have held only part of a group."""


@dataclass(frozen=True)
class SuiteForecast:
    """The chances that a suite passes a healthy bundle, or leaves it undecided."""

    cases: int
    passes: float
    undecided: float
    cases_needed: int | None

    def __str__(self) -> str:
        said = (
            f"With {counted(self.cases, 'case')}, a healthy bundle passes {self.passes:.0%} of the "
            f"time and is left undecided {self.undecided:.0%} of the time."
        )
        if self.passes >= _GOOD_CHANCE:
            return said
        goal = f"{_GOOD_CHANCE:.0%}"
        if self.cases_needed is None:
            return f"{said} No number of cases brings that to {goal}."
        return f"{said} To pass {goal} of the time it needs {self.cases_needed:,} cases."


def _new_test(suite: Suite, comparing: bool) -> sequential.SequentialTest:
    if comparing:
        return sequential.NonInferiorityTest(suite.margin)
    return sequential.PassRateTest(suite.threshold, suite.target)


def forecast(judge: Judge, *, comparing: bool, groups: int = 0) -> SuiteForecast:
    """`groups` is the number of cases, where that is not the number of rows."""
    test, rate = _new_test(judge.spec, comparing), judge.spec.target
    chances = test.chances(rate, size := groups or len(judge.cases))
    return SuiteForecast(size, chances.passes, chances.undecided, test.cases_needed(rate))


def earlier_evals(
    store: Store, flow: str, bundle_id: str, judge: Judge, against: str | None = None
) -> list[Eval]:
    """A bundle's evals on this suite, oldest first: plain ones, or comparisons with `against`."""
    found = evidence.for_bundle(store, Eval, flow, bundle_id)
    return [each for each in found[::-1] if (each.suite, each.against) == (judge.digest, against)]


def evaluate(
    store: Store,
    flow: str,
    pinned: PinnedBundle,
    judge: Judge,
    settings: RunSettings,
    *,
    against: PinnedBundle | None = None,
    seed: int | None = None,
) -> Eval:
    """Run an eval. If it tried any case, it is stored however it ends."""
    spec = judge.spec
    record = Eval(
        **evidence.header(runs.new_id(), flow, pinned.bundle.id),
        commit=pinned.origin.commit,
        dirty=pinned.origin.dirty,
        suite=judge.digest,
        seed=secrets.randbits(32) if seed is None else seed,
        threshold=spec.threshold,
        target=spec.target,
        against=against.bundle.id if against else None,
        margin=spec.margin if against else None,
    )
    loop = _EvalLoop(record, judge, [pinned, against] if against else [pinned], settings)
    return run_experiment("eval", record.id, flow, store, loop.run)


class _EvalLoop:
    def __init__(
        self, record: Eval, judge: Judge, sides: list[PinnedBundle], settings: RunSettings
    ) -> None:
        self.record, self.judge, self.sides = record, judge, sides
        self.settings, self.trials = settings, judge.spec.trials
        self._start_over(frozenset())

    def _start_over(self, grouped_by: frozenset[str | None]) -> None:
        self.grouped_by, self.groups = grouped_by, 0
        self.cases: list[Case] = []
        self.test = _new_test(self.judge.spec, comparing=len(self.sides) > 1)

    def run(self, runner: TrialRunner) -> Eval:
        try:
            bundles = [side.bundle for side in self.sides]
            self._start_over(runner.probe_grouping(bundles, self.judge.cases, self.settings))
            while True:
                with suppress(_Regrouped):
                    (self._run_whole if None in self.grouped_by else self._run_waves)(runner)
                    break
        except (ServiceError, EvalAborted) as error:
            return self._save(runner, str(error), error.exit_status)
        except BaseException as error:
            if self.cases:
                self._save(runner, str(error) or "it was interrupted", UNDECIDED)
            raise
        return self._save(runner, None if self.test.verdict else "the cases ran out", None)

    def _shuffled(self, found: list[CaseRows]) -> list[CaseRows]:
        """The cases in the order in which they count, once their forecast has been logged."""
        if self.grouped_by:
            self.groups, rows = len(found), counted(len(self.judge.cases), "row")
            logger.info(f"The flow groups the suite's {rows} into {counted(len(found), 'case')}.")
        logger.info(str(forecast(self.judge, comparing=len(self.sides) > 1, groups=self.groups)))
        return random.Random(self.record.seed).sample(found, len(found))

    def _run_waves(self, runner: TrialRunner) -> None:
        """Batches of cases, none much larger than the fewest that could still decide."""
        left = self._shuffled(cases.connect(self.judge.cases, self.grouped_by))
        at_once = math.ceil(self.settings.concurrency / self.trials / len(self.sides))
        with progress.meter("Cases", len(left)) as advance:
            while left and self.test.verdict is None:
                size = max(self.test.fewest_more(), at_once)
                wave, left = left[:size], left[size:]
                self._score(wave, self._try(runner, cases.rows_in(wave)))
                advance(len(self.cases))

    def _run_whole(self, runner: TrialRunner) -> None:
        """Only the results tell the groups. Rows that any trial put together are one case."""
        logger.info("No column tells the flow's groups, so the whole suite runs at once.")
        done = self._try(runner, self.judge.cases)
        lines = [line for trial in done for line in trial.results.lines]
        self._score(self._shuffled(cases.connect(self.judge.cases, self.grouped_by, lines)), done)

    def _try(self, runner: TrialRunner, rows: list[tables.Row]) -> list[Trial]:
        plans = [(side, n) for side in range(len(self.sides)) for n in range(self.trials)]
        share = max(self.settings.concurrency // len(plans), 1)
        settings = self.settings.model_copy(update={"concurrency": share})

        def run(plan: tuple[int, int]) -> Trial:
            side, name = self.sides[plan[0]], f"{len(self.grouped_by)} {len(self.cases)} {plan}"
            arguments = (name, side.bundle, side.origin, rows, settings)
            trial = runner.trial(*arguments)
            return runner.trial(*arguments, retry=True) if trial.failures else trial

        done = concurrently(run, plans, width=self.settings.concurrency)
        if found := {each for trial in done for each in trial.results.grouped_by} - self.grouped_by:
            self._start_over(self.grouped_by | found)
            raise _Regrouped
        return done

    def _score(self, wave: list[CaseRows], done: list[Trial]) -> None:
        # In their shuffled order, not as they finished: a failure may be quicker than a pass.
        for case in wave:
            if self.test.verdict is None:
                self._score_case(case, done[: self.trials], done[self.trials :])

    def _score_case(self, case: CaseRows, trials: Sequence[Trial], before: Sequence[Trial]) -> None:
        faults = [self._faults(trial, case) for trial in trials]
        passed = [not each for each in faults]
        passed_before = [not self._faults(trial, case) for trial in before]
        self.test.add(fmean(passed) - (fmean(passed_before) if before else 0))
        self.cases.append(
            Case(
                id=case.id,
                passed=passed,
                passed_before=passed_before,
                reasons=list(dict.fromkeys(fault for each in faults for fault in each)),
                runs=[trial.run_id for trial in trials],
                evidence=self.test.evidence,
            )
        )

    def _faults(self, trial: Trial, case: CaseRows) -> list[str]:
        if error := trial.fatal:
            kinds = {kind.exit_status: kind for kind in (UsageError, ServiceError)}
            raise kinds.get(error.exit_status, PinfoldError)(str(error))
        if failure := trial.failure(case):
            kind = EvalAborted if failure.kind == "stopped" else ServiceError
            raise kind(f"the case {case.id} errored, which is no verdict on it: {failure.message}")
        return self.judge.faults(trial.results.of(case))

    def _save(self, runner: TrialRunner, reason: str | None, exit_status: int | None) -> Eval:
        verdict, passes = self.test.verdict or "undecided", [sum(c.passed) for c in self.cases]
        k = self.trials
        pass_all = sequential.pass_hat_k(passes, k, k) if k > 1 and passes else None
        outcome = {
            "verdict": verdict,
            "reason": reason,
            "exit_status": _EXIT_STATUS[verdict] if exit_status is None else exit_status,
            "pass_rate": fmean(passes) / self.trials if passes else None,
            "interval": self.test.interval(),
            "pass_all_trials": pass_all,
            "cases": self.cases,
            "groups": self.groups,
            "usage": runner.usage,
        }
        return evidence.add(runner.store, self.record.model_copy(update=outcome))
