"""Plant causes and let the search look for them. Exits 1 if a target is missed."""

import argparse
import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np
from scipy.stats import binom

from pinfold.stats.attribution import BayesianSearch, Conclusion

CASES = 50
COLUMNS = (
    *("factors", "budget", "runs", "mean trials", "exact", "wrong factor", "complete, not exact"),
    *("leave-one-out exact", "targets met"),
    *("planted covered", "others covered", "others idle", "bound broken"),
)

# A term is a string with a letter for each factor. Perturbing them all gives its pass rate.
Terms = dict[str, float]
Findings = set[tuple[frozenset[int], bool]]


@dataclass(frozen=True)
class Scenario:
    name: str
    factors: int
    terms: Terms
    budget: int = 200
    runs: int = 200
    base: float = 0.9
    wave: int = 1
    unequal: bool = False
    smallest: float = 0.3
    thorough: bool = False
    least_exact: float = 0.0
    most_wrong: float = 1.0
    most_trials: float = math.inf


class Simulator:
    """A scenario planted on random factors. Terms that fire together multiply their effects."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.base, self.unequal = scenario.base, scenario.unequal
        self.chance = random.Random(f"{scenario.name} {scenario.factors} {seed}")
        letters = sorted(set("".join(scenario.terms)))
        places = self.chance.sample(range(scenario.factors), len(letters))
        self.terms = {
            frozenset(places[letters.index(letter)] for letter in term): rate
            for term, rate in scenario.terms.items()
        }
        self.findings = {(term, rate > self.base) for term, rate in self.terms.items()}

    def rate(self, mask: frozenset[int]) -> float:
        shares = (rate / self.base for term, rate in self.terms.items() if term <= mask)
        return max(self.base * math.prod(shares), 0.1)

    def run(self, mask: frozenset[int], case: int) -> bool:
        rate = self.rate(mask)
        if self.unequal:
            # A tenth always fail, a tenth always pass, and the rest range over 4 in log odds.
            if case % 10 < 2:
                return case % 10 == 1
            odds = rate / (1 - rate) * math.exp(4 * case / (CASES - 1) - 2)
            rate = odds / (1 + odds)
        return self.chance.random() < rate

    def loss(self, factor: int) -> float:
        term = next((term for term in self.terms if factor in term), None)
        return self.base - self.rate(term) if term else 0.0


Runs = list[tuple[Simulator, Conclusion]]


def scenarios() -> Iterator[Scenario]:
    for factors, trials in ((12, 35), (40, 42)):
        basic = partial(
            Scenario, factors=factors, least_exact=0.97, most_wrong=0.03, most_trials=trials
        )
        yield basic("one cause", terms={"a": 0.1})
        yield basic("`any` pair", terms={"a": 0.1, "b": 0.1})
        yield basic("`all` pair", terms={"ab": 0.1})
        yield Scenario("no cause", factors, {}, most_wrong=0.02)
    hard = partial(Scenario, factors=40, budget=300, runs=100, least_exact=0.9, most_wrong=0.05)
    yield hard("five causes", terms=dict.fromkeys("abcde", 0.1))
    yield hard("`all` of three", terms={"abc": 0.1})
    yield hard("`all` pair, unequal cases", terms={"ab": 0.1}, unequal=True)
    yield hard("weak cause, 0.9 to 0.6", terms={"a": 0.6}, budget=800)
    yield hard("harmful factor, 0.5 to 0.9", terms={"a": 0.9}, base=0.5, budget=500)
    yield hard("`any` pair, eight at a time", terms={"a": 0.1, "b": 0.1}, wave=8)
    yield hard("`all` pair, eight at a time", terms={"ab": 0.1}, wave=8)
    other = partial(Scenario, factors=12, budget=500, runs=30, wave=8)
    yield other("no cause, unequal cases", terms={}, unequal=True, base=0.7, most_wrong=0.02)
    yield other("five causes, 0.1 to 0.5", terms=evenly(5, 0.1, 0.5), runs=100, least_exact=0.9)
    yield other("four causes, 0.1 to 0.5", terms=evenly(4, 0.1, 0.5))
    yield other("six causes, 0.1 to 0.5", terms=evenly(6, 0.1, 0.5))
    yield other("five causes, 0.3 to 0.6", terms=evenly(5, 0.3, 0.6))
    yield other("five causes among many, 0.1 to 0.5", terms=evenly(5, 0.1, 0.5), factors=40)
    yield other("a cause and a harmful factor", terms={"a": 0.1, "b": 0.9}, base=0.5)
    yield other("two overlapping `all` pairs", terms={"ab": 0.1, "ac": 0.1})
    yield other("a strong and a weak cause", terms={"a": 0.1, "b": 0.6})
    yield other("0.9 to 0.7, `smallest=0.2`", terms={"a": 0.7}, smallest=0.2, runs=20)
    yield other("`all` of five", terms={"abcde": 0.1}, runs=20)
    yield other("`all` pair among many", terms={"ab": 0.1}, factors=100)
    thorough = partial(other, thorough=True)
    yield thorough("thorough: one cause", terms={"a": 0.1})
    yield thorough("thorough: a strong and a weak cause", terms={"a": 0.1, "b": 0.6})
    yield thorough("thorough: a cause and a harmful factor", terms={"a": 0.1, "b": 0.9}, base=0.5)
    yield thorough("thorough: a strong cause, and 0.9 to 0.7", terms={"a": 0.1, "b": 0.7})


def evenly(causes: int, lowest: float, highest: float) -> Terms:
    return dict(zip("abcdef", np.linspace(lowest, highest, causes).tolist(), strict=False))


def search(scenario: Scenario, simulator: Simulator, seed: int) -> Conclusion:
    search = BayesianSearch(
        scenario.factors,
        CASES,
        seed=seed,
        budget=scenario.budget,
        smallest=scenario.smallest,
        thorough=scenario.thorough,
    )
    while probes := search.ask(scenario.wave):
        for probe in probes:
            search.tell(probe, simulator.run(probe.mask, probe.case))
    return search.conclusion()


def findings(conclusion: Conclusion) -> Findings:
    found = {(frozenset({i}), True) for i, e in enumerate(conclusion.effects) if e.state == "harms"}
    for cause in conclusion.causes:
        terms = [cause.factors] if cause.relation == "all" else [[i] for i in cause.factors]
        found |= {(frozenset(term), False) for term in terms}
    return found


def leave_one_out(scenario: Scenario, simulator: Simulator, trials: float) -> float:
    """Its exact chance of the right answer from as many trials, rounded up to whole rounds.

    It is spared a baseline and given the cut-off that suits the planted rates best.
    """
    if any(len(term) > 1 for term in simulator.terms):
        return 0.0
    repeats = math.ceil(trials / scenario.factors)
    rates = np.array([simulator.rate(frozenset({factor})) for factor in range(scenario.factors)])
    # By the cut-offs below and above which a count of passes is flagged, and by factor.
    under = binom.cdf(np.arange(-1, repeats + 1)[:, None], repeats, rates)
    low, high = under[:, None], under[None, :]
    right = np.select([rates < simulator.base, rates > simulator.base], [low, 1 - high], high - low)
    return float(right.clip(0).prod(axis=-1).max())


def accuracy(scenario: Scenario, runs: Runs) -> tuple[list[str], bool]:
    """A row's cells on what was named, and whether they meet its targets."""
    exact = fmean(c.verdict != "undecided" and findings(c) == w.findings for w, c in runs)
    wrong = fmean(
        any(e.state in ("matters", "harms") and not w.loss(i) for i, e in enumerate(c.effects))
        for w, c in runs
    )
    mistaken = fmean(c.complete and findings(c) != w.findings for w, c in runs)
    trials = fmean(c.trials for _, c in runs)
    met = (
        exact >= scenario.least_exact
        and max(wrong, mistaken) <= scenario.most_wrong
        and trials <= scenario.most_trials
    )
    has_target = scenario.least_exact > 0 or scenario.most_wrong < 1
    has_rival = scenario.terms and not scenario.unequal
    return [
        *map(str, (scenario.factors, scenario.budget, len(runs))),
        f"{trials:.1f}",
        *(f"{each:.1%}" for each in (exact, wrong, mistaken)),
        f"{leave_one_out(scenario, runs[0][0], trials):.0%}" if has_rival else "",
        ("yes" if met else "NO") if has_target else "",
    ], met


def coverage(runs: Runs) -> list[str]:
    """A row's cells on intervals and bounds. The few planted factors are counted apart."""
    effects = [(w.loss(i), e) for w, c in runs for i, e in enumerate(c.effects)]
    shares = [
        [e.interval[0] <= loss <= e.interval[1] for loss, e in effects if loss],
        [e.interval[0] <= loss <= e.interval[1] for loss, e in effects if not loss],
        [e.state == "idle" for loss, e in effects if not loss],
        [
            any(e.state == "idle" and abs(w.loss(i)) > e.bound for i, e in enumerate(c.effects))
            for w, c in runs
        ],
    ]
    return [f"{fmean(each):.1%}" if each else "" for each in shares]


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def measure(scenario: Scenario, seeds: range) -> bool:
    worlds = {seed: Simulator(scenario, seed) for seed in seeds}
    runs = [(world, search(scenario, world, seed)) for seed, world in worlds.items()]
    cells, met = accuracy(scenario, runs)
    # With unequal cases, the planted rates are not the rates over the whole suite.
    print_row(scenario.name, *cells, *([""] * 4 if scenario.unequal else coverage(runs)))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, help="this many runs of each scenario")
    parser.add_argument("--only", default="", help="run the scenarios whose name holds this")
    parser.add_argument("--seed", type=int, default=0, help="the seed of each scenario's first run")
    args = parser.parse_args()
    print_row("planted", *COLUMNS)
    print(f"|---|{'--:|' * len(COLUMNS)}")
    chosen = [scenario for scenario in scenarios() if args.only in scenario.name]
    met = [measure(each, range(args.seed, args.seed + (args.runs or each.runs))) for each in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
