"""Simulate evals at threshold 0.9 and target 0.97. Exits 1 if a target is missed."""

import random
import statistics
import sys
from collections.abc import Callable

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


def main() -> int:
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
        f" or {NonInferiorityTest(MARGIN).cases_needed(TARGET)} in a comparison."
    )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
