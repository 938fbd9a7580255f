"""Has the share of a value moved? Counts can suggest so, and paired trials measure it."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from scipy.special import chdtrc, xlogy

from pinfold.stats.betting import mean_exceeds, mean_interval


class Share(NamedTuple):
    hits: int
    total: int

    @property
    def rate(self) -> float:
        return self.hits / self.total if self.total else 0.0


def g_statistic(before: Share, now: Share) -> float:
    """The likelihood-ratio statistic against one rate for both. It has one degree of freedom."""

    def log_likelihood(hits: int, total: int) -> float:
        rate = Share(hits, total).rate
        return float(xlogy(hits, rate) + xlogy(total - hits, 1 - rate))

    pooled = log_likelihood(before.hits + now.hits, before.total + now.total)
    return max(2 * (log_likelihood(*before) + log_likelihood(*now) - pooled), 0.0)


def differs(before: Share, now: Share, alpha: float) -> bool:
    return bool(chdtrc(1, g_statistic(before, now)) < alpha)


def mix_differs(before: Mapping[str, int], now: Mapping[str, int], alpha: float) -> bool:
    """Pearson's test of two samples' whole distributions. Values too rare for it are pooled."""
    sizes = sum(before.values()), sum(now.values())
    cells = [(before.get(value, 0), now.get(value, 0)) for value in {*before, *now}]
    enough = sum(sizes) / max(min(sizes), 1)  # The smaller sample then expects one.
    rare = [cell for cell in cells if sum(cell) < enough]
    cells = [cell for cell in cells if sum(cell) >= enough]
    if sum(rest := (sum(a for a, _ in rare), sum(b for _, b in rare))) >= enough:
        cells.append(rest)
    if len(cells) < 2 or not all(sizes):
        return False
    gaps = sum((a * sizes[1] - b * sizes[0]) ** 2 / (a + b) for a, b in cells)
    return bool(chdtrc(len(cells) - 1, gaps / (sizes[0] * sizes[1])) < alpha)


class PairedShift:
    """Differences between two answers to the same item, each from -1 to 1."""

    def __init__(self) -> None:
        self._seen = Counter[float]()

    def add(self, difference: float) -> None:
        self._seen[difference] += 1

    @property
    def pairs(self) -> int:
        return self._seen.total()

    @property
    def mean(self) -> float:
        return sum(value * times for value, times in self._seen.items()) / max(self.pairs, 1)

    def interval(self, alpha: float) -> tuple[float, float]:
        """Bounds on the true mean, which hold however often they are read."""
        return mean_interval(self._seen, alpha, least=-1.0) if self._seen else (-1.0, 1.0)

    def exceeds(self, limit: float, alpha: float) -> bool:
        """Whether the interval lies further from zero than `limit`, on either side."""
        return abs(self.mean) > limit and self._is_above(limit, self.mean > 0, alpha)

    def is_within(self, limit: float, alpha: float) -> bool:
        """Whether the interval lies nearer to zero than `limit`."""
        sides = (self._is_above(-limit, upwards, alpha) for upwards in (True, False))
        return limit >= 1 or (abs(self.mean) < limit and all(sides))

    def _is_above(self, bound: float, upwards: bool, alpha: float) -> bool:
        seen = self._seen if upwards else {-value: times for value, times in self._seen.items()}
        return mean_exceeds(seen, bound, alpha, least=-1.0)
