"""`pinfold eval`: shuffled cases, in waves, until the evidence decides."""

import math
import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from pinfold import progress, tables
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial, TrialRunner, concurrently, run_experiment
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.experiments import Case, Eval
from pinfold.specs import RunSettings, Suite
from pinfold.stats import sequential
from pinfold.store import Store, evidence, runs

UNDECIDED = 3
_EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": UNDECIDED}
_GOOD_CHANCE = 0.95


class EvalAborted(PinfoldError):
    """The eval cannot go on, and that says nothing about the bundle."""

    exit_status = UNDECIDED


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


def forecast(judge: Judge, *, comparing: bool) -> SuiteForecast:
    test, rate, cases = _new_test(judge.spec, comparing), judge.spec.target, len(judge.cases)
    chances = test.chances(rate, cases)
    return SuiteForecast(cases, chances.passes, chances.undecided, test.cases_needed(rate))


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
    logger.info(str(forecast(judge, comparing=against is not None)))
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
        self.cases: list[Case] = []
        self.test = _new_test(judge.spec, comparing=len(sides) > 1)

    def run(self, runner: TrialRunner) -> Eval:
        try:
            with progress.meter("Cases", len(self.judge.cases)) as advance:
                for wave in self._waves():
                    self._run_wave(runner, wave)
                    advance(len(self.cases))
        except (ServiceError, EvalAborted) as error:
            return self._save(runner, str(error), error.exit_status)
        except BaseException as error:
            if self.cases:
                self._save(runner, str(error) or "it was interrupted", UNDECIDED)
            raise
        return self._save(runner, None if self.test.verdict else "the cases ran out", None)

    def _waves(self) -> Iterator[list[tables.Row]]:
        """Batches of cases, none much larger than the fewest that could still decide."""
        left = random.Random(self.record.seed).sample(self.judge.cases, len(self.judge.cases))
        at_once = math.ceil(self.settings.concurrency / self.trials / len(self.sides))
        while left and self.test.verdict is None:
            size = max(self.test.fewest_more(), at_once)
            yield left[:size]
            del left[:size]

    def _run_wave(self, runner: TrialRunner, wave: list[tables.Row]) -> None:
        plans = [(side, n) for side in range(len(self.sides)) for n in range(self.trials)]
        share = max(self.settings.concurrency // len(plans), 1)
        settings = self.settings.model_copy(update={"concurrency": share})

        def run(plan: tuple[int, int]) -> Trial:
            side, name = self.sides[plan[0]], f"{len(self.cases)} {plan}"
            arguments = (name, side.bundle, side.origin, wave, settings)
            trial = runner.trial(*arguments)
            return runner.trial(*arguments, retry=True) if trial.failures else trial

        done = concurrently(run, plans, width=self.settings.concurrency)
        # In their shuffled order, not as they finished: a failure may be quicker than a pass.
        for row in wave:
            if self.test.verdict is None:
                self._score_case(row.id, done[: self.trials], done[self.trials :])

    def _score_case(self, case: str, trials: Sequence[Trial], before: Sequence[Trial]) -> None:
        faults = [self._faults(trial, case) for trial in trials]
        passed = [not each for each in faults]
        passed_before = [not self._faults(trial, case) for trial in before]
        self.test.add(fmean(passed) - (fmean(passed_before) if before else 0))
        self.cases.append(
            Case(
                id=case,
                passed=passed,
                passed_before=passed_before,
                reasons=list(dict.fromkeys(fault for each in faults for fault in each)),
                runs=[trial.run_id for trial in trials],
                evidence=self.test.evidence,
            )
        )

    def _faults(self, trial: Trial, case: str) -> list[str]:
        if error := trial.fatal:
            kinds = {kind.exit_status: kind for kind in (UsageError, ServiceError)}
            raise kinds.get(error.exit_status, PinfoldError)(str(error))
        if failure := trial.failures.get(case):
            kind = EvalAborted if failure.kind == "stopped" else ServiceError
            raise kind(f"the case {case} errored, which is no verdict on it: {failure.message}")
        return self.judge.faults(trial.results[case])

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
            "usage": runner.usage,
        }
        return evidence.add(runner.store, self.record.model_copy(update=outcome))
