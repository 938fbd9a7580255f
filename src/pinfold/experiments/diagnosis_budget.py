"""Diagnosing a run that spent its budget: does its bundle cost more, or was there more to do?"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from pinfold.bundles.bundle import Bundle
from pinfold.experiments.diagnosis_trials import MAX_PAIRS, WAVE_SIZE, DiagnosisTrials
from pinfold.history.cases import CaseRows
from pinfold.recording.reader import Recording
from pinfold.records.diagnoses import DiagnosisVerdict
from pinfold.records.recording import Outcome, Usage
from pinfold.records.runs import base_name
from pinfold.stats.paired import PairedSignTest
from pinfold.store.runs import Run

_SPENT = re.compile(r"the run's budget of (\$?).* is spent")
_TIE = 1.05
"""Two costs within this ratio count as equal."""


@dataclass(frozen=True)
class SpentBudget:
    step: str
    unit: Literal["usd", "tokens"]

    @classmethod
    def of(cls, outcome: Outcome) -> "SpentBudget | None":
        failure = outcome.failure
        found = failure and failure.kind == "stopped" and _SPENT.fullmatch(failure.message)
        return cls(outcome.step, "usd" if found[1] else "tokens") if found else None

    def limit_in(self, bundle: Bundle) -> float:
        """Infinite where the bundle has no such budget."""
        if (agent := base_name(self.step)) not in bundle.catalog.agents:
            return math.inf
        return getattr(bundle.catalog.policy_of(agent).budget, self.unit) or math.inf

    def spent_in(self, trial: Run) -> float | None:
        """By the end of the step, since the budget stops no later one. None if that is unknown."""
        assert trial.end
        usage = Usage()
        for step in trial.end.steps:
            usage += step.usage
            if step.name == self.step:
                break
        stopped = any(map(SpentBudget.of, Recording.of(trial).outcomes()))
        if usage.calls_without_usage or (trial.end.counts.errored and not stopped):
            return None
        return usage.tokens if self.unit == "tokens" else usage.cost

    def format(self, amount: float) -> str:
        if self.unit == "tokens":
            return f"{amount:,.0f} tokens"
        return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.4f}"


class BudgetVerdict(NamedTuple):
    verdict: DiagnosisVerdict
    finding: str
    new_rules: Sequence[str] = ()


def spent_budget(run: Run) -> SpentBudget | None:
    outcomes = Recording.of(run).outcomes() if run.status == "failed" else ()
    return next(filter(None, map(SpentBudget.of, outcomes)), None)


def judge(trials: DiagnosisTrials, budget: SpentBudget) -> BudgetVerdict:
    """It is the release where that costs more, and the known-good bundle would have had enough."""
    if trials.good is None:
        return BudgetVerdict("undecided", "it spent its budget, and there is no known-good bundle")
    count, sample = trials.any_cases()
    costs, costlier = _paired_costs(trials, budget, itertools.cycle(sample))
    if not costs:
        return BudgetVerdict("undecided", "it spent its budget, and no trial has a known cost")
    new, old = (fmean(each) * count for each in zip(*costs, strict=True))
    limit, old_limit = (budget.limit_in(arm.bundle) for arm in (trials.same, trials.good))
    needs = (
        f"the run needs about {budget.format(new)} on this bundle and {budget.format(old)} on the "
        f"known-good one, and may spend {budget.format(limit)}"
    )
    if costlier and old < min(limit, old_limit):
        return BudgetVerdict("release", f"this bundle burns the budget: {needs}")
    if limit <= old < old_limit:
        rule = f"{base_name(budget.step)}.budget.{budget.unit}"
        return BudgetVerdict("release", f"this bundle lowered the budget: {needs}", [rule])
    if old >= old_limit:
        return BudgetVerdict("input", f"neither bundle has the budget for these items: {needs}")
    return BudgetVerdict("undecided", f"this bundle was not shown to cost more: {needs}")


def _paired_costs(
    trials: DiagnosisTrials, budget: SpentBudget, cases: Iterator[CaseRows]
) -> tuple[list[tuple[float, float]], bool]:
    """What each case cost on both bundles, and whether the run's own is shown to cost more."""
    test, costs = PairedSignTest(), list[tuple[float, float]]()
    for tried in range(WAVE_SIZE, MAX_PAIRS + 1, WAVE_SIZE):
        for pair in trials.run_singly(list(itertools.islice(cases, WAVE_SIZE))):
            new, old = (budget.spent_in(each) if each else None for each in pair)
            if new is not None and old is not None:
                costs.append((new, old))
                test.add(new_passed=new <= old * _TIE, old_passed=old <= new * _TIE)
        all_equal = all(max(pair) <= min(pair) * _TIE for pair in costs) and tried > WAVE_SIZE
        if test.worse or all_equal or test.is_futile(MAX_PAIRS - tried):
            break
    return costs, test.worse
