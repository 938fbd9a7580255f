"""Noticing that a pass rate has dropped, with a Shiryaev-Roberts mixture."""

from scipy.special import betaincinv

# A healthy stream runs at least about this long between false alarms, on average.
ITEMS_PER_FALSE_ALARM = 10_000

# The drops to watch for, as shares of the healthy rate.
_DROPS = (0.95, 0.85, 0.75, 0.5, 0.2)
# With this, a drop at the very first item is seen about as soon as a later one.
_HEAD_START = 10.0


class Monitor:
    """Watches a stream of passes and failures for a fall below the `healthy` rate.

    Items are taken to be independent. Sorted or bursty input is not, so confirm an alarm before
    acting on it.
    """

    def __init__(self, healthy: float) -> None:
        if not 0 <= healthy < 1:
            raise ValueError(f"the healthy rate must be at least 0 and below 1, not {healthy}")
        self._on_failure = tuple((1 - drop * healthy) / (1 - healthy) for drop in _DROPS)
        # For each drop, its likelihood ratio summed over every item at which it may have begun.
        self._sums = [_HEAD_START] * len(_DROPS)

    def add(self, passed: bool) -> bool:
        """Count one item and say whether it raises the alarm. The next one then starts afresh."""
        if self.evidence == 1:
            self._sums = [_HEAD_START] * len(_DROPS)
        ratios = _DROPS if passed else self._on_failure
        self._sums = [(total + 1) * ratio for total, ratio in zip(self._sums, ratios, strict=True)]
        return self.evidence == 1

    @property
    def evidence(self) -> float:
        """How near the alarm is, from 0 to 1."""
        return min(sum(self._sums) / len(self._sums) / ITEMS_PER_FALSE_ALARM, 1.0)


def healthy_rate(passes: int, items: int, alpha: float = 0.05) -> float:
    """A rate to give `Monitor`: the Clopper-Pearson lower bound, or 0 if nothing has passed.

    The observed rate will not do, because a slight overestimate multiplies false alarms.
    """
    if not 0 <= passes <= items:
        raise ValueError(f"{passes} of {items} items cannot have passed")
    return float(betaincinv(passes, items - passes + 1, alpha)) if passes else 0.0
