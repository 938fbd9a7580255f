"""Evals that stop as soon as the evidence decides, and forecasts of whether it will.

The unit is the case, not the trial, because trials of one case are correlated. Feed cases in an
order shuffled beforehand, and not as they finish: failures may be quicker or slower than passes.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Literal, NamedTuple

import numpy as np

from pinfold.stats.betting import Wealth, mean_interval

Verdict = Literal["pass", "fail"] | None

_NEGLIGIBLE = 1e-13


class VerdictChances(NamedTuple):
    passes: float
    fails: float
    undecided: float


class SequentialTest(ABC):
    """One bet for the bundle and one against it. The first to win gives the verdict.

    It may be one `among` several that must all pass. They then share alpha for a wrong fail. A
    wrong pass needs no such correction, since it takes a wrong pass of this very test.
    """

    _worst: float
    _best = 1.0
    _horizon: int
    """Forecasts look no further ahead than this many cases."""

    def __init__(self, alpha: float, among: int) -> None:
        self.alpha, self._fail_alpha = alpha, alpha / among
        self.verdict: Verdict = None
        self.cases = 0
        self._scores: Counter[float] = Counter()
        self._for = Wealth(len(self._payoffs_for(0)), alpha)
        self._against = Wealth(len(self._payoffs_against(0)), self._fail_alpha)

    @abstractmethod
    def _payoffs_for(self, score: float) -> Sequence[float]: ...

    @abstractmethod
    def _payoffs_against(self, score: float) -> Sequence[float]: ...

    @abstractmethod
    def _forecast(self, rate: float) -> Iterator[VerdictChances]:
        """The chances after 0, 1, 2... cases."""

    def add(self, score: float, *, decide: bool = True) -> None:
        """Count one case. After the verdict, a case still sharpens the mean and the interval.

        Without `decide`, the bets go on even if one has won, so later cases can still undo that.
        """
        if not self._worst <= score <= self._best:
            raise ValueError(f"a score must be from {self._worst:g} to {self._best:g}, not {score}")
        self.cases += 1
        self._scores[score] += 1
        if self.verdict is not None:
            return
        self._for.multiply(self._payoffs_for(score))
        self._against.multiply(self._payoffs_against(score))
        if decide and self._against.won:
            self.verdict = "fail"
        elif decide and self._for.won:
            self.verdict = "pass"

    @property
    def mean(self) -> float:
        """The mean score, or 0 before the first case."""
        return _mean(self._scores)

    @property
    def evidence(self) -> tuple[float, float]:
        """How near a pass is, and how near a fail, each from 0 to 1."""
        return self._for.progress, self._against.progress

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

    def chances(self, rate: float, cases: int) -> VerdictChances:
        """How a suite of this size ends, at one trial a case, for a bundle with this pass rate."""
        if cases < 0:
            raise ValueError(f"a suite cannot have {cases} cases")
        *_, last = islice(self._forecast(rate), min(cases, self._horizon) + 1)
        return last

    def cases_needed(self, rate: float, chance: float = 0.95) -> int | None:
        """The smallest suite that passes such a bundle with this chance, or None.

        Up to alpha of healthy bundles fail, so a chance above 1 - alpha may be out of reach.
        """
        for cases, ending in enumerate(islice(self._forecast(rate), self._horizon + 1)):
            if ending.passes >= chance:
                return cases
            if ending.passes + ending.undecided < chance:
                break
        return None


class PassRateTest(SequentialTest):
    """Judges scores from 0 to 1. A pass means above `threshold`; a fail means below `target`."""

    _worst, _horizon = 0.0, 100_000

    def __init__(
        self, threshold: float, target: float, alpha: float = 0.05, *, among: int = 1
    ) -> None:
        if not 0 < threshold < target < 1:
            raise ValueError(f"need 0 < threshold < target < 1, not {threshold} and {target}")
        self.threshold = threshold
        self.target = target
        super().__init__(alpha, among)

    def _payoffs_for(self, score: float) -> Sequence[float]:
        return (_likelihood_ratio(score, self.target, self.threshold),)

    def _payoffs_against(self, score: float) -> Sequence[float]:
        return (_likelihood_ratio(score, self.threshold, self.target),)

    def _forecast(self, rate: float) -> Iterator[VerdictChances]:
        """Follows the distribution of the number of failures."""
        (hit,), (miss,) = np.log(self._payoffs_for(1)), np.log(self._payoffs_for(0))
        ceiling, floor = -math.log(self.alpha), math.log(self._fail_alpha)
        passes = fails = 0.0
        chances, fewest = np.ones(1), 0
        for cases in count(1):
            yield VerdictChances(passes, fails, float(chances.sum()))
            if chances.sum() < _NEGLIGIBLE:
                return
            chances = np.convolve(chances, [rate, 1 - rate])
            misses = fewest + np.arange(len(chances))
            # On scores of 0 and 1, what one bet gains the other loses.
            wealth = (cases - misses) * hit + misses * miss
            passed, failed = wealth >= ceiling, wealth <= floor
            passes += float(chances[passed].sum())
            fails += float(chances[failed].sum())
            chances, fewest = chances[~(passed | failed)], fewest + int(passed.sum())


class NonInferiorityTest(SequentialTest):
    """Judges each case's difference, candidate minus current, from -1 to 1.

    A pass means that the candidate loses less than `margin`; a fail means that it is worse.
    """

    _worst, _horizon = -1.0, 5_000

    def __init__(self, margin: float, alpha: float = 0.05, *, among: int = 1) -> None:
        if not 0 < margin < 1:
            raise ValueError(f"the margin must lie between 0 and 1, not {margin}")
        self.margin = margin
        # The best stake is about margin / variance, and the variance can reach 1/2.
        self._stakes = [0.75, 0.5, 0.25, 0.1]
        while self._stakes[-1] > 2 * margin:
            self._stakes.append(self._stakes[-1] / 2.5)
        super().__init__(alpha, among)

    def _payoffs_for(self, score: float) -> Sequence[float]:
        return [1 + stake * (score + self.margin) / (1 - self.margin) for stake in self._stakes]

    def _payoffs_against(self, score: float) -> Sequence[float]:
        return [1 - stake * score for stake in self._stakes]

    def _forecast(self, rate: float) -> Iterator[VerdictChances]:
        """Follows a grid whose rows count the cases won, and whose columns those lost.

        Both bundles pass every case with chance `rate`, which is the noisiest way to be equal.
        """
        if not 0 <= rate <= 1:
            raise ValueError(f"the rate must be from 0 to 1, not {rate}")
        differ = rate * (1 - rate)
        against = np.log([self._payoffs_against(score) for score in (1, 0, -1)])
        in_favour = np.log([self._payoffs_for(score) for score in (1, 0, -1)])
        passes = fails = 0.0
        chances, wins, losses = np.ones((1, 1)), 0, 0

        def won(log_payoffs: np.ndarray, cases: int, alpha: float) -> np.ndarray:
            win, tie, loss = log_payoffs
            corner = wins * win + (cases - wins - losses) * tie + losses * loss
            rows = np.exp(np.outer(np.arange(chances.shape[0]), win - tie) + corner)
            columns = np.exp(np.outer(loss - tie, np.arange(chances.shape[1])))
            return np.asarray(rows @ columns >= len(tie) / alpha)

        for cases in count(1):
            yield VerdictChances(passes, fails, max(1 - passes - fails, 0.0))
            if chances.max() < _NEGLIGIBLE:
                return
            before, chances = chances, np.zeros((chances.shape[0] + 1, chances.shape[1] + 1))
            chances[:-1, :-1] = before * (1 - 2 * differ)
            chances[1:, :-1] += before * differ
            chances[:-1, 1:] += before * differ
            failed = won(against, cases, self._fail_alpha)
            passed = won(in_favour, cases, self.alpha) & ~failed
            passes += float(chances[passed].sum())
            fails += float(chances[failed].sum())
            chances[passed | failed] = 0
            rows, columns = _nonzero_slice(chances.sum(axis=1)), _nonzero_slice(chances.sum(axis=0))
            chances = chances[rows, columns]
            wins, losses = wins + rows.start, losses + columns.start


class EveryCaseTest:
    """Passes once all of its `size` cases have scored 1, and fails if any has not."""

    def __init__(self, size: int, alpha: float = 0.05) -> None:
        self.size, self.alpha = size, alpha
        self.verdict: Verdict = None
        self.cases = 0
        self._scores: Counter[float] = Counter()

    def add(self, score: float, *, decide: bool = True) -> None:
        self.cases += 1
        self._scores[score] += 1
        if decide and self._scores[1] < self.cases:
            self.verdict = "fail"
        elif self.cases == self.size:
            self.verdict = "pass"

    @property
    def mean(self) -> float:
        return _mean(self._scores)

    def interval(self) -> tuple[float, float]:
        return mean_interval(self._scores, self.alpha)

    def fewest_more(self) -> int:
        """All that are left, since the report of a fail should name every miss."""
        return self.size - self.cases


def pass_hat_k(passes_per_case: Sequence[int], trials: int, k: int) -> float:
    """The chance that `k` trials of one case all pass, estimated without bias from `trials`."""
    if not 1 <= k <= trials:
        raise ValueError(f"k must be from 1 to the {trials} trials of a case, not {k}")
    if not passes_per_case or not all(0 <= passes <= trials for passes in passes_per_case):
        raise ValueError(f"need at least one case, each with 0 to {trials} passes")
    clean_draws = sum(math.comb(passes, k) for passes in passes_per_case)
    return clean_draws / (math.comb(trials, k) * len(passes_per_case))


def _mean(scores: Counter[float]) -> float:
    return sum(score * times for score, times in scores.items()) / max(scores.total(), 1)


def _likelihood_ratio(score: float, rate: float, other: float) -> float:
    """Linear in the score, so the bet is fair for any scores whose mean is `other`."""
    return score * rate / other + (1 - score) * (1 - rate) / (1 - other)


def _nonzero_slice(chances: np.ndarray) -> slice:
    (kept,) = np.nonzero(chances >= _NEGLIGIBLE)
    return slice(int(kept[0]), int(kept[-1]) + 1) if kept.size else slice(0, 1)
