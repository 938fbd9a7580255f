"""`pinfold eval`: shuffled cases, in waves, until the evidence decides."""

import math
import random
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pinfold import progress, tables
from pinfold.engine.planner import PinnedBundle
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments import trials as benches
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial, TrialRunner, concurrently
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.records.encoding import now
from pinfold.records.experiments import Case, Eval
from pinfold.specs import RunSettings
from pinfold.stats import sequential
from pinfold.store import Store, evidence, runs

UNDECIDED = 3
_STATUS = {"pass": 0, "fail": 1, "undecided": UNDECIDED}
_GOOD_CHANCE = 0.95


class Unfinished(PinfoldError):
    """The eval cannot go on, and that says nothing about the bundle."""

    exit_status = UNDECIDED


@dataclass(frozen=True)
class Outlook:
    """How the suite ends for a healthy bundle."""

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
        if self.cases_needed is None:
            return f"{said} No number of cases brings that to {_GOOD_CHANCE:.0%}."
        return (
            f"{said} To pass {_GOOD_CHANCE:.0%} of the time it needs {self.cases_needed:,} cases."
        )


def outlook(judge: Judge, *, comparing: bool) -> Outlook:
    spec, cases = judge.spec, len(judge.cases)
    if comparing:
        chances = sequential.comparison_outlook(spec.margin, spec.target, cases)
        needed = sequential.comparison_cases_needed(spec.margin, spec.target)
    else:
        chances = sequential.outlook(spec.threshold, spec.target, cases)
        needed = sequential.cases_needed(spec.threshold, spec.target)
    return Outlook(cases, chances.passes, chances.undecided, needed)


def on_this_suite(
    store: Store, flow: str, bundle_id: str, judge: Judge, against: str | None = None
) -> list[Eval]:
    """Oldest first: the plain evals, or else the comparisons with the bundle `against`."""
    found = evidence.about(store, Eval, flow, bundle_id)
    return [
        each for each in reversed(found) if (each.suite, each.against) == (judge.digest, against)
    ]


def evaluate(
    store: Store,
    flow: str,
    pinned: PinnedBundle,
    judge: Judge,
    settings: RunSettings,
    scratch: Path,
    *,
    against: PinnedBundle | None = None,
    seed: int | None = None,
) -> Eval:
    """Every eval that tried a case is stored, however it ends."""
    spec = judge.spec
    logger.info(str(outlook(judge, comparing=against is not None)))
    record = Eval(
        id=runs.new_id(),
        flow=flow,
        bundle_id=pinned.bundle.id,
        at=now(),
        by=runs.user_at_host(),
        commit=pinned.origin.commit,
        dirty=pinned.origin.dirty,
        suite=judge.digest,
        seed=secrets.randbits(32) if seed is None else seed,
        threshold=spec.threshold,
        target=spec.target,
        against=against.bundle.id if against else None,
        margin=spec.margin if against else None,
    )
    sides = [pinned, *([against] if against else [])]

    def work(bench: TrialRunner) -> Eval:
        return _Evaluation(bench, record, judge, sides, settings).conclude()

    return benches.run_experiment("eval", record.id, flow, store, scratch, work)


class _Evaluation:
    def __init__(
        self,
        bench: TrialRunner,
        record: Eval,
        judge: Judge,
        sides: list[PinnedBundle],
        settings: RunSettings,
    ) -> None:
        self.bench, self.record, self.judge, self.sides = bench, record, judge, sides
        self.settings, self.trials = settings, judge.spec.trials
        self.cases: list[Case] = []
        self.test = (
            sequential.Comparison(record.margin)
            if record.margin
            else sequential.PassRateTest(record.threshold, record.target)
        )

    def conclude(self) -> Eval:
        try:
            with progress.meter("Cases", len(self.judge.cases)) as advance:
                for wave in self._waves():
                    self._try(wave)
                    advance(len(self.cases))
        except (ServiceError, Unfinished) as error:
            return self._stored(str(error), error.exit_status)
        except BaseException as error:
            if self.cases:
                self._stored(str(error) or "it was interrupted", UNDECIDED)
            raise
        return self._stored(None if self.test.verdict else "the cases ran out", None)

    def _waves(self) -> Iterator[list[tables.Row]]:
        """No wave is much larger than the fewest cases that could still decide."""
        left = random.Random(self.record.seed).sample(self.judge.cases, len(self.judge.cases))
        at_once = math.ceil(self.settings.concurrency / self.trials / len(self.sides))
        while left and self.test.verdict is None:
            size = max(self.test.fewest_more(), at_once)
            yield left[:size]
            del left[:size]

    def _try(self, wave: list[tables.Row]) -> None:
        plans = [(side, n) for side in range(len(self.sides)) for n in range(self.trials)]
        share = max(self.settings.concurrency // len(plans), 1)
        settings = self.settings.model_copy(update={"concurrency": share})

        def run(plan: tuple[int, int]) -> Trial:
            side, name = self.sides[plan[0]], f"{len(self.cases)} {plan}"
            arguments = (name, side.bundle, side.origin, wave, settings)
            trial = self.bench.trial(*arguments)
            return self.bench.trial(*arguments, again=True) if trial.failures else trial

        done = concurrently(run, plans, width=self.settings.concurrency)
        # In their shuffled order, not as they finished: a failure may be quicker than a pass.
        for row in wave:
            if self.test.verdict is None:
                self._count(row.id, done[: self.trials], done[self.trials :])

    def _count(self, case: str, trials: Sequence[Trial], before: Sequence[Trial]) -> None:
        faults, faults_before = (
            [self._faults(trial, case) for trial in side] for side in (trials, before)
        )
        passed, passed_before = ([not each for each in side] for side in (faults, faults_before))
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
        if error := trial.breakdown:
            kinds = {kind.exit_status: kind for kind in (UsageError, ServiceError)}
            raise kinds.get(error.exit_status, PinfoldError)(str(error))
        if failure := trial.failures.get(case):
            kind = Unfinished if failure.kind == "stopped" else ServiceError
            raise kind(f"the case {case} errored, which is no verdict on it: {failure.message}")
        return self.judge.faults(trial.results[case])

    def _stored(self, reason: str | None, exit_status: int | None) -> Eval:
        verdict, passes = self.test.verdict or "undecided", [sum(c.passed) for c in self.cases]
        repeated = self.trials > 1 and self.cases
        record = self.record.model_copy(
            update={
                "verdict": verdict,
                "reason": reason,
                "exit_status": _STATUS[verdict] if exit_status is None else exit_status,
                "pass_rate": fmean(passes) / self.trials if passes else None,
                "interval": self.test.interval(),
                "pass_all_trials": sequential.pass_hat_k(passes, self.trials, self.trials)
                if repeated
                else None,
                "cases": self.cases,
                "usage": self.bench.usage,
            }
        )
        evidence.add(self.bench.store, record)
        return record
