"""Testing by betting, which is what lets us look at the evidence after every observation.

A gambler starts with 1 and bets against a hypothesis at odds that are fair if it holds. By
Ville's inequality, the chance that the wealth *ever* reaches 1/alpha is then at most alpha.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

_INTERVAL_STAKES = np.array([0.02, 0.08, 0.25, 0.5, 0.75, 0.95])
_HALVINGS = 24


class Wealth:
    """A wealth process, split evenly over several bets since the best is not known beforehand."""

    def __init__(self, bets: int, alpha: float) -> None:
        if not 0 < alpha < 0.5:
            raise ValueError(f"alpha must lie between 0 and 0.5, not {alpha}")
        self._logs = [0.0] * bets
        self._log_goal = -math.log(alpha)

    def multiply(self, payoffs: Sequence[float]) -> None:
        self._logs = self._logs_after(1, payoffs)

    @property
    def won(self) -> bool:
        return _log_mean(self._logs) >= self._log_goal

    @property
    def progress(self) -> float:
        """Progress to the threshold from 0 to 1, on a log scale."""
        return min(max(_log_mean(self._logs) / self._log_goal, 0.0), 1.0)

    def rounds_to_win(self, payoffs: Sequence[float]) -> int:
        """The rounds needed to reach the threshold if each has these payoffs, all above 1."""
        # The mean lags the best bet by a bounded amount, so count up from where that one wins.
        bets = zip(self._logs, map(math.log, payoffs), strict=True)
        rounds = min(max(math.floor((self._log_goal - log) / gain), 0) for log, gain in bets)
        while _log_mean(self._logs_after(rounds, payoffs)) < self._log_goal:
            rounds += 1
        return rounds

    def _logs_after(self, rounds: int, payoffs: Sequence[float]) -> list[float]:
        bets = zip(self._logs, map(math.log, payoffs), strict=True)
        return [log + rounds * gain for log, gain in bets]


def mean_interval(
    counts: Mapping[float, int], alpha: float, *, least: float = 0.0, most: float = 1.0
) -> tuple[float, float]:
    """Bounds on the mean of bounded values, given how often each was seen.

    These are the means that no bet has refuted, so they hold whenever the sampling stopped.
    """
    span = most - least
    values = (np.array(list(counts), dtype=float) - least) / span
    times = np.array(list(counts.values()), dtype=float)

    def lower_bound(values: np.ndarray) -> float:
        """The highest mean that is refuted, found by bisection and rounded down."""
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            mean = (low + high) / 2
            low, high = (mean, high) if _refutes(values, times, mean, alpha) else (low, mean)
        return low

    return least + span * lower_bound(values), most - span * lower_bound(1 - values)


def mean_exceeds(
    counts: Mapping[float, int],
    bound: float,
    alpha: float,
    *,
    least: float = 0.0,
    most: float = 1.0,
) -> bool:
    """Whether the lower end of `mean_interval` is above `bound`, for a fraction of the work."""
    span = most - least
    values = (np.array(list(counts), dtype=float) - least) / span
    return _refutes(values, np.array(list(counts.values())), (bound - least) / span, alpha)


def _refutes(values: np.ndarray, times: np.ndarray, mean: float, alpha: float) -> bool:
    """Whether values from 0 to 1 have won the bet that their mean is above this one."""
    logs = np.log1p(np.outer(_INTERVAL_STAKES, values / mean - 1)) @ times
    return _log_mean(logs.tolist()) >= math.log(2 / alpha)


def _log_mean(logs: Sequence[float]) -> float:
    if len(logs) == 1:
        return logs[0]
    top = max(logs)
    return top + math.log(sum(math.exp(log - top) for log in logs) / len(logs))
