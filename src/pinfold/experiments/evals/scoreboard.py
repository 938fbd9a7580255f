"""Scoring an eval's cases, and counting each towards the pass rate and the criteria."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.experiments.evals.suites import Judge
from pinfold.experiments.trials import Trial
from pinfold.history.cases import CaseResult, CaseRows
from pinfold.records.evals import Case, CriterionResult
from pinfold.specs import Suite
from pinfold.stats import sequential
from pinfold.stats.criteria import CriteriaTest, Slice

UNDECIDED = 3


class EvalAborted(PinfoldError):
    """The eval cannot go on, and that says nothing about the bundle."""

    exit_status = UNDECIDED


@dataclass(frozen=True)
class ScoredCase:
    record: Case
    results: list[CaseResult]
    """One for each trial of the bundle that is judged."""


def overall_test(suite: Suite, *, comparing: bool) -> sequential.SequentialTest:
    if comparing:
        return sequential.NonInferiorityTest(suite.margin, among=_rates_tested(suite))
    return sequential.PassRateTest(suite.threshold, suite.target, among=_rates_tested(suite))


def criterion_test(
    suite: Suite, name: str, selected: int
) -> sequential.PassRateTest | sequential.EveryCaseTest:
    """A criterion has its own standard, also in a comparison."""
    threshold, target = suite.criteria[name].threshold, suite.criteria[name].target
    if threshold is None or target is None:
        return sequential.EveryCaseTest(selected)
    return sequential.PassRateTest(threshold, target, among=_rates_tested(suite))


def _rates_tested(suite: Suite) -> int:
    """The tests that could fail a healthy bundle by chance. It misses no case of an `every`."""
    return 1 + sum(not each.every for each in suite.criteria.values())


class Scoreboard:
    """A case is known by its position in `cases`, which are shuffled, and all filled in."""

    def __init__(
        self, judge: Judge, shuffled: Sequence[CaseRows], *, comparing: bool, exhaustive: bool
    ) -> None:
        self.judge = judge
        self.cases = [case for case in shuffled if not judge.rows.is_unfilled(case.rows)]
        self.unfilled = [case for case in shuffled if judge.rows.is_unfilled(case.rows)]
        self.scored: dict[int, ScoredCase] = {}
        self._tried: dict[int, Sequence[Trial]] = {}
        self._selected = {
            name: {case.id for case in shuffled if judge.rows.selects(where, case)}
            for name, where in judge.criteria.items()
        }
        self._rate = overall_test(judge.spec, comparing=comparing)
        self._evidence: list[tuple[float, float]] = []
        """That of the pass rate, before each of its cases."""
        self.overall = Slice(self._rate, range(len(self.cases)))
        self.slices = {name: self._slice(name) for name in judge.criteria}
        self.test = CriteriaTest([self.overall, *self.slices.values()], exhaustive=exhaustive)

    def _slice(self, name: str) -> Slice:
        selected = self._selected[name]
        members = [number for number, case in enumerate(self.cases) if case.id in selected]
        return Slice(criterion_test(self.judge.spec, name, len(selected)), members)

    def add(self, wave: Sequence[int], trials: Sequence[Trial]) -> None:
        """`trials` are those of the bundle, and then any of the release to compare it with."""
        self._tried |= dict.fromkeys(wave, trials)
        # In their shuffled order, not as they finished: a failure may be quicker than a pass.
        self.test.add(wave, self._score)

    def _score(self, asking: Slice, number: int) -> float:
        if number not in self.scored:
            self.scored[number] = self._score_case(self.cases[number], self._tried[number])
        case = self.scored[number].record
        if asking is not self.overall:
            return fmean(case.passed)
        self._evidence.append(self._rate.evidence)
        return fmean(case.passed) - (fmean(case.passed_before) if case.passed_before else 0)

    def _score_case(self, case: CaseRows, trials: Sequence[Trial]) -> ScoredCase:
        judge, own = self.judge, self.judge.spec.trials
        results = [_result(trial, case) for trial in trials]
        faults = list(map(judge.faults, results))
        record = Case(
            id=case.id,
            passed=[not each for each in faults[:own]],
            passed_before=[not each for each in faults[own:]],
            reasons=list(dict.fromkeys(fault for each in faults[:own] for fault in each)),
            runs=[trial.run_id for trial in trials[:own]],
            evidence=(0, 0),
            criteria=[name for name, selected in self._selected.items() if case.id in selected],
            labels=judge.labeller.pairs(results[0]) if judge.labeller else [],
            judgements=[each for result in results[:own] for each in judge.judgements(result)],
        )
        return ScoredCase(record, results[:own])

    def criteria(self) -> list[CriterionResult]:
        return [
            CriterionResult(
                name=name,
                verdict=each.test.verdict or "undecided",
                cases=each.test.cases,
                selected=len(self._selected[name]),
                pass_rate=each.test.mean if each.test.cases else None,
                interval=each.test.interval(),
                threshold=self.judge.spec.criteria[name].threshold,
                target=self.judge.spec.criteria[name].target,
                unfilled=len(self._selected[name]) - len(each.members),
            )
            for name, each in self.slices.items()
        ]

    def summary(self) -> dict[str, Any]:
        """The fields of an `Eval` that its cases decide."""
        after = [*self._evidence[1:], self._rate.evidence]
        cases = [
            each.record.model_copy(update={"evidence": after[min(number, len(after) - 1)]})
            for number, each in sorted(self.scored.items())
        ]
        passes, k = [sum(case.passed) for case in cases[: self._rate.cases]], self.judge.spec.trials
        return {
            "pass_rate": fmean(passes) / k if passes else None,
            "interval": self._rate.interval(),
            "pass_all_trials": sequential.pass_hat_k(passes, k, k) if k > 1 and passes else None,
            "cases": cases,
            "criteria": self.criteria(),
            "overall": (self._rate.verdict or "undecided") if self.slices else None,
            "sampled": self._rate.cases if self.slices else None,
            "unfilled": sorted(case.id for case in self.unfilled),
        }


def _result(trial: Trial, case: CaseRows) -> CaseResult:
    if error := trial.fatal:
        kinds = {kind.exit_status: kind for kind in (UsageError, ServiceError)}
        raise kinds.get(error.exit_status, PinfoldError)(str(error))
    if failure := trial.failure(case):
        kind = EvalAborted if failure.kind == "stopped" else ServiceError
        raise kind(f"the case {case.id} errored, which is no verdict on it: {failure.message}")
    return trial.results.of(case)
