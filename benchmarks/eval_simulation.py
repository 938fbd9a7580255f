"""Simulate evals, with one pass rate and with five criteria. Exits 1 if a target is missed."""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Mapping

import numpy as np

from pinfold.experiments.evals.scoreboard import criterion_test, overall_test
from pinfold.specs import Suite
from pinfold.stats.criteria import CriteriaTest, Slice
from pinfold.stats.sequential import (
    NonInferiorityTest,
    PassRateTest,
    SequentialTest,
)

THRESHOLD, TARGET, MARGIN = 0.9, 0.97, 0.05
RUNS, COMPARISON_RUNS, INTERVAL_RUNS = 20_000, 1_000, 1_000
RATES = (0.5, 0.8, 0.89, 0.9, 0.97, 0.99)
MOST_CASES = {0.5: 7, 0.8: 21, 0.97: 82, 0.99: 52}
MOST_PASSES = {0.89: 0.03, 0.9: 0.05}
LEAST_PASSES = {0.97: 0.95}

CRITERIA_RUNS, CRITERIA_CASES, WAVE = 4_000, 4_000, 8
CRITERIA = {
    # Each one's share of the suite, its threshold and its target.
    "a": (0.20, 0.9, 0.97),
    "b": (0.10, 0.8, 0.95),
    "c": (0.05, 0.7, 0.9),
    "d": (0.05, 0.5, 0.75),
    "e": (0.03, 0.6, 0.85),
}
SUITE = Suite.model_validate(
    {
        "cases": "",
        "threshold": 0.8,
        "target": 0.9,
        "criteria": {
            name: {"where": "", "threshold": threshold, "target": target}
            for name, (_, threshold, target) in CRITERIA.items()
        },
    }
)

Draw = Callable[[random.Random, float], float]


def one_trial(chance: random.Random, rate: float) -> float:
    return float(chance.random() < rate)


def five_correlated_trials(chance: random.Random, rate: float) -> float:
    """Each case has a rate of its own, so that any two of its trials correlate at 0.5."""
    own = chance.betavariate(rate, 1 - rate)
    return sum(chance.random() < own for _ in range(5)) / 5


def difference(chance: random.Random, loss: float) -> float:
    return one_trial(chance, TARGET - loss) - one_trial(chance, TARGET)


def simulate(
    start: Callable[[], SequentialTest], draw: Draw, value: float, suite: int, runs: int
) -> list[SequentialTest]:
    chance = random.Random(f"{draw.__name__} {value} {suite}")
    tests = [start() for _ in range(runs)]
    for test in tests:
        while test.verdict is None and test.cases < suite:
            test.add(draw(chance, value))
    return tests


def summarise(tests: list[SequentialTest], truth: float) -> tuple[float, float, float, float]:
    intervals = (test.interval() for test in tests[:INTERVAL_RUNS])
    return (
        statistics.fmean(test.cases for test in tests),
        statistics.fmean(test.verdict == "pass" for test in tests),
        statistics.fmean(test.verdict == "fail" for test in tests),
        statistics.fmean(low <= truth <= high for low, high in intervals),
    )


def report(label: str, figures: tuple[float, float, float, float], met: bool) -> bool:
    cases, *shares = figures
    cells = [label, f"{cases:.1f}", *(f"{share:.1%}" for share in shares), "yes" if met else "NO"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return met


def pass_rate(label: str, draw: Draw, rate: float, suite: int = 2_000) -> bool:
    tests = simulate(lambda: PassRateTest(THRESHOLD, TARGET), draw, rate, suite, RUNS)
    figures = cases, passes, _, covered = summarise(tests, rate)
    met = (
        cases <= MOST_CASES.get(rate, suite)
        and LEAST_PASSES.get(rate, 0) <= passes <= MOST_PASSES.get(rate, 1)
        and covered >= 0.95
    )
    return report(f"{rate:.2f}{label}", figures, met)


def comparison(label: str, loss: float) -> bool:
    tests = simulate(lambda: NonInferiorityTest(MARGIN), difference, loss, 2_000, COMPARISON_RUNS)
    figures = _, passes, fails, covered = summarise(tests, -loss)
    return report(label, figures, (passes if loss else fails) <= 0.05 and covered >= 0.95)


def eval_with_criteria(
    chance: np.random.Generator, rates: list[float], shares: list[float], *, exhaustive: bool
) -> tuple[CriteriaTest, int]:
    """One eval of a newly drawn suite, and how many cases it tried. The last kind is no slice."""
    kinds = chance.choice(len(shares), CRITERIA_CASES, p=shares)
    scores = (chance.random(CRITERIA_CASES) < np.take(rates, kinds)).astype(float).tolist()
    slices = [Slice(overall_test(SUITE, comparing=False), range(CRITERIA_CASES))]
    for kind, name in enumerate(CRITERIA):
        members = np.flatnonzero(kinds == kind).tolist()
        slices.append(Slice(criterion_test(SUITE, name, len(members)), members))
    test, tried = CriteriaTest(slices, exhaustive=exhaustive), 0
    while wave := test.next_wave(CRITERIA_CASES if exhaustive else WAVE):
        test.add(wave, lambda _, case: scores[case])
        tried += len(wave)
    return test, tried


def criteria(label: str, changed: Mapping[str, float], *, exhaustive: bool = False) -> bool:
    """All but the `changed` criteria are just at their targets, as is the rest of the suite."""
    shares = [share for share, _, _ in CRITERIA.values()]
    healthy = [target for _, _, target in CRITERIA.values()]
    rest = (SUITE.target - float(np.dot(shares, healthy))) / (1 - sum(shares))
    rates = [*(changed.get(name, CRITERIA[name][2]) for name in CRITERIA), rest]
    shares.append(1 - sum(shares))
    chance, truth = np.random.default_rng(list(label.encode())), float(np.dot(shares, rates))
    runs = INTERVAL_RUNS if exhaustive else CRITERIA_RUNS
    verdicts, sizes, covers = [], [], []
    for run in range(runs):
        test, tried = eval_with_criteria(chance, rates, shares, exhaustive=exhaustive)
        verdicts.append(test.verdict)
        sizes.append(tried)
        if run < INTERVAL_RUNS:
            low, high = test.slices[0].test.interval()
            covers.append(low <= truth <= high)
    passes, fails = verdicts.count("pass") / runs, verdicts.count("fail") / runs
    figures = statistics.fmean(sizes), passes, fails, statistics.fmean(covers)
    return report(label, figures, (passes if changed else fails) <= 0.05 and figures[3] >= 0.95)


def five_criteria() -> bool:
    print("| bundle | mean cases | pass | fail | overall interval covers | targets met |")
    print("|---|--:|--:|--:|--:|---|")
    met = [
        criteria("healthy", {}),
        *(criteria(f"{name} at {low}", {name: low}) for name, (_, low, _) in CRITERIA.items()),
        criteria("e at 0.14", {"e": 0.14}),
        criteria("healthy, --all", {}, exhaustive=True),
        criteria("e at 0.6, --all", {"e": 0.6}, exhaustive=True),
    ]
    return all(met)


def one_rate() -> bool:
    print("| true rate | mean cases | pass | fail | interval covers | targets met |")
    print("|---|--:|--:|--:|--:|---|")
    met = [
        *(pass_rate("", one_trial, rate) for rate in RATES),
        *(pass_rate(", five trials a case", five_correlated_trials, rate) for rate in RATES[2:5]),
        pass_rate(", suite of 30 cases", one_trial, 0.93, suite=30),
        comparison("0.97 against 0.97", 0),
        comparison("0.92 against 0.97", MARGIN),
        comparison("0.77 against 0.97", 0.2),
    ]
    test = PassRateTest(THRESHOLD, TARGET)
    print(
        f"\nExact: 60 cases leave {test.chances(TARGET, 60).undecided:.1%} undecided at 0.97;"
        f" a 95% chance to pass takes {test.cases_needed(TARGET)} cases,"
        f" or {NonInferiorityTest(MARGIN).cases_needed(TARGET)} in a comparison.\n"
    )
    return all(met)


def main() -> int:
    tables = {"rate": one_rate, "criteria": five_criteria}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print one of the two tables")
    only = parser.parse_args().only
    met = [table() for name, table in tables.items() if only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
