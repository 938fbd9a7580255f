"""Evals that stop as soon as the evidence decides, and forecasts of whether it will.

The unit is the case, not the trial, because trials of one case are correlated. Feed cases in an
order shuffled beforehand, and not as they finish: failures may be quicker or slower than passes.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import Literal, NamedTuple

import numpy as np

from pinfold.stats.betting import Wealth, mean_interval

Verdict = Literal["pass", "fail"]

# Forecasts look no further ahead than this many cases.
HORIZON = 100_000
COMPARISON_HORIZON = 5_000

_NEGLIGIBLE = 1e-13


class SequentialTest(ABC):
    """Two gamblers, one for the bundle and one against it. The first to win gives the verdict."""

    _worst: float
    _best = 1.0

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.verdict: Verdict | None = None
        self.cases = 0
        self._scores: Counter[float] = Counter()
        self._for = Wealth(len(self._payoffs_for(0)), alpha)
        self._against = Wealth(len(self._payoffs_against(0)), alpha)

    @abstractmethod
    def _payoffs_for(self, score: float) -> Sequence[float]: ...

    @abstractmethod
    def _payoffs_against(self, score: float) -> Sequence[float]: ...

    def add(self, score: float) -> None:
        """Count one case. After the verdict, a case still sharpens the mean and the interval."""
        if not self._worst <= score <= self._best:
            raise ValueError(f"a score must be from {self._worst:g} to {self._best:g}, not {score}")
        self.cases += 1
        self._scores[score] += 1
        if self.verdict is not None:
            return
        self._for.multiply(self._payoffs_for(score))
        self._against.multiply(self._payoffs_against(score))
        if self._against.won:
            self.verdict = "fail"
        elif self._for.won:
            self.verdict = "pass"

    @property
    def mean(self) -> float:
        """The mean score, or 0 before the first case."""
        return sum(score * times for score, times in self._scores.items()) / max(self.cases, 1)

    @property
    def evidence(self) -> tuple[float, float]:
        """How near a pass is, and how near a fail, each from 0 to 1."""
        return self._for.share, self._against.share

    def interval(self) -> tuple[float, float]:
        """Bounds that hold the true mean with chance 1 - alpha, however the test ended.

        They split alpha over two sides, while a verdict spends all of it on one. So after a
        pass the lower bound may still lie a little under the threshold.
        """
        return mean_interval(self._scores, self.alpha, least=self._worst, most=self._best)

    def fewest_more(self) -> int:
        """The least number of further cases that could decide; 0 once there is a verdict."""
        if self.verdict is not None:
            return 0
        return min(
            self._for.rounds_to_win(self._payoffs_for(self._best)),
            self._against.rounds_to_win(self._payoffs_against(self._worst)),
        )


class PassRateTest(SequentialTest):
    """Judges scores from 0 to 1. A pass means above `threshold`; a fail means below `target`."""

    _worst = 0.0

    def __init__(self, threshold: float, target: float, alpha: float = 0.05) -> None:
        if not 0 < threshold < target < 1:
            raise ValueError(f"need 0 < threshold < target < 1, not {threshold} and {target}")
        self.threshold = threshold
        self.target = target
        super().__init__(alpha)

    def _payoffs_for(self, score: float) -> Sequence[float]:
        return (_likelihood_ratio(score, self.target, self.threshold),)

    def _payoffs_against(self, score: float) -> Sequence[float]:
        return (_likelihood_ratio(score, self.threshold, self.target),)


class Comparison(SequentialTest):
    """Judges each case's difference, candidate minus current, from -1 to 1.

    A pass means that the candidate loses less than `margin`; a fail means that it is worse.
    """

    _worst = -1.0

    def __init__(self, margin: float, alpha: float = 0.05) -> None:
        if not 0 < margin < 1:
            raise ValueError(f"the margin must lie between 0 and 1, not {margin}")
        self.margin = margin
        # The best stake is about margin / variance, and the variance can reach 1/2.
        self._stakes = [0.75, 0.5, 0.25, 0.1]
        while self._stakes[-1] > 2 * margin:
            self._stakes.append(self._stakes[-1] / 2.5)
        super().__init__(alpha)

    def _payoffs_for(self, score: float) -> Sequence[float]:
        return [1 + stake * (score + self.margin) / (1 - self.margin) for stake in self._stakes]

    def _payoffs_against(self, score: float) -> Sequence[float]:
        return [1 - stake * score for stake in self._stakes]


class Outlook(NamedTuple):
    """The chance of each ending."""

    passes: float
    fails: float
    undecided: float


def outlook(threshold: float, target: float, cases: int, alpha: float = 0.05) -> Outlook:
    """How a suite of this size ends, at one trial a case, for a bundle at the target rate."""
    return _after(min(cases, HORIZON), _forecast(PassRateTest(threshold, target, alpha), target))


def cases_needed(
    threshold: float, target: float, chance: float = 0.95, alpha: float = 0.05
) -> int | None:
    """The smallest suite that passes a bundle at the target rate with this chance.

    None if no suite of up to `HORIZON` cases does. Up to alpha of such bundles fail however many
    cases there are, so a chance above 1 - alpha may be out of reach.
    """
    forecast = _forecast(PassRateTest(threshold, target, alpha), target)
    return _first_to_reach(chance, islice(forecast, HORIZON + 1))


def comparison_outlook(margin: float, rate: float, cases: int, alpha: float = 0.05) -> Outlook:
    """How a comparison of two bundles ends if both pass every case with chance `rate`.

    That is the noisiest way to be equal: bundles that tend to fail the same cases agree more
    often. Cases beyond `COMPARISON_HORIZON` are not counted.
    """
    forecast = _comparison_forecast(Comparison(margin, alpha), rate)
    return _after(min(cases, COMPARISON_HORIZON), forecast)


def comparison_cases_needed(
    margin: float, rate: float, chance: float = 0.95, alpha: float = 0.05
) -> int | None:
    """The smallest suite that passes an equal bundle with this chance.

    None if no suite of up to `COMPARISON_HORIZON` cases does.
    """
    forecast = _comparison_forecast(Comparison(margin, alpha), rate)
    return _first_to_reach(chance, islice(forecast, COMPARISON_HORIZON + 1))


def pass_hat_k(passes_per_case: Sequence[int], trials: int, k: int) -> float:
    """The chance that `k` trials of one case all pass, estimated without bias from `trials`."""
    if not 1 <= k <= trials:
        raise ValueError(f"k must be from 1 to the {trials} trials of a case, not {k}")
    if not passes_per_case or not all(0 <= passes <= trials for passes in passes_per_case):
        raise ValueError(f"need at least one case, each with 0 to {trials} passes")
    clean_draws = sum(math.comb(passes, k) for passes in passes_per_case)
    return clean_draws / (math.comb(trials, k) * len(passes_per_case))


def _likelihood_ratio(score: float, rate: float, other: float) -> float:
    """Linear in the score, so the bet is fair for any scores whose mean is `other`."""
    return score * rate / other + (1 - score) * (1 - rate) / (1 - other)


def _forecast(test: PassRateTest, rate: float) -> Iterator[Outlook]:
    """The outlook after 0, 1, 2... cases, by following the chance of each count of misses."""
    (hit,), (miss,) = np.log(test._payoffs_for(1)), np.log(test._payoffs_for(0))
    bar = -math.log(test.alpha)
    passes = fails = 0.0
    chances, fewest = np.ones(1), 0
    for cases in count(1):
        yield Outlook(passes, fails, float(chances.sum()))
        if chances.sum() < _NEGLIGIBLE:
            return
        chances = np.convolve(chances, [rate, 1 - rate])
        misses = fewest + np.arange(len(chances))
        # On scores of 0 and 1, what one gambler gains the other loses.
        wealth = (cases - misses) * hit + misses * miss
        passed, failed = wealth >= bar, wealth <= -bar
        passes += float(chances[passed].sum())
        fails += float(chances[failed].sum())
        chances, fewest = chances[~(passed | failed)], fewest + int(passed.sum())


def _comparison_forecast(test: Comparison, rate: float) -> Iterator[Outlook]:
    """As `_forecast`, over a grid whose rows count the cases won and whose columns those lost."""
    if not 0 <= rate <= 1:
        raise ValueError(f"the rate must be from 0 to 1, not {rate}")
    differ = rate * (1 - rate)
    against = np.log([test._payoffs_against(score) for score in (1, 0, -1)])
    in_favour = np.log([test._payoffs_for(score) for score in (1, 0, -1)])
    passes = fails = 0.0
    chances, wins, losses = np.ones((1, 1)), 0, 0

    def won(log_payoffs: np.ndarray, cases: int) -> np.ndarray:
        win, tie, loss = log_payoffs
        corner = wins * win + (cases - wins - losses) * tie + losses * loss
        rows = np.exp(np.outer(np.arange(chances.shape[0]), win - tie) + corner)
        columns = np.exp(np.outer(loss - tie, np.arange(chances.shape[1])))
        return np.asarray(rows @ columns >= len(tie) / test.alpha)

    for cases in count(1):
        yield Outlook(passes, fails, max(1 - passes - fails, 0.0))
        if chances.max() < _NEGLIGIBLE:
            return
        before, chances = chances, np.zeros((chances.shape[0] + 1, chances.shape[1] + 1))
        chances[:-1, :-1] = before * (1 - 2 * differ)
        chances[1:, :-1] += before * differ
        chances[:-1, 1:] += before * differ
        failed = won(against, cases)
        passed = won(in_favour, cases) & ~failed
        passes += float(chances[passed].sum())
        fails += float(chances[failed].sum())
        chances[passed | failed] = 0
        rows, columns = _occupied(chances.sum(axis=1)), _occupied(chances.sum(axis=0))
        chances, wins, losses = chances[rows, columns], wins + rows.start, losses + columns.start


def _occupied(chances: np.ndarray) -> slice:
    (kept,) = np.nonzero(chances >= _NEGLIGIBLE)
    return slice(int(kept[0]), int(kept[-1]) + 1) if kept.size else slice(0, 1)


def _after(cases: int, forecast: Iterable[Outlook]) -> Outlook:
    if cases < 0:
        raise ValueError(f"a suite cannot have {cases} cases")
    *_, last = islice(forecast, cases + 1)
    return last


def _first_to_reach(chance: float, forecast: Iterable[Outlook]) -> int | None:
    for cases, ending in enumerate(forecast):
        if ending.passes >= chance:
            return cases
        if ending.passes + ending.undecided < chance:
            break
    return None
