"""How much a release changes, beyond what a model changes by being asked again.

Each sampled case is asked afresh under both bundles. What the current bundle does differently from
its own record is noise, and is taken off what the candidate does differently.
"""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from pinfold.stats.betting import mean_interval

ALPHA = 0.05

Bounded = tuple[float, tuple[float, float]]
"""An estimate and its interval."""


def difference(pairs: Iterable[tuple[bool, bool]], scale: float) -> Bounded:
    """The mean of `candidate - current` over the population that was sampled, times `scale`."""
    values = [float(candidate - current) for candidate, current in pairs]
    low, high = mean_interval(Counter(values), ALPHA, least=-1, most=1)
    return fmean(values) * scale, (low * scale, high * scale)


def excess(differs: Iterable[tuple[bool, bool]], cases: int) -> Bounded:
    """How many of `cases` change. A candidate that only repeats itself better changes none."""
    estimate, (low, high) = difference(differs, cases)
    return max(estimate, 0), (max(low, 0), max(high, 0))
