"""Estimates of one factor's effect on the pass rate, with confidence intervals."""

import math
from dataclasses import dataclass
from typing import Literal

from scipy.special import betaincinv

from pinfold.stats.betting import mean_interval

EffectState = Literal["matters", "harms", "idle", "unknown"]
PassCount = tuple[int, int]

_ALPHA = 0.05


@dataclass(frozen=True)
class EffectEstimate:
    """The pass rate lost by perturbing a factor, with a 95% interval.

    It is positive for a factor that `matters`, and negative for one that `harms`, since perturbing
    that helps. An `idle` factor has no effect above `bound`.
    """

    state: EffectState
    effect: float
    interval: tuple[float, float]

    @property
    def bound(self) -> float:
        """The largest effect, in either direction, that the interval leaves open."""
        return max(abs(end) for end in self.interval)


UNTESTED = EffectEstimate("unknown", 0.0, (-1.0, 1.0))


def paired_effect(
    both: int, only_base: int, only_perturbed: int, neither: int, *, negligible: float = 0.1
) -> EffectEstimate:
    """The effect on items that ran with and without one perturbation, counted by which passed.

    The interval holds however often it is looked at as the counts grow. The factor is `idle` once
    the interval holds zero and nothing above `negligible`.
    """
    counts = (both, only_base, only_perturbed, neither)
    if min(counts) < 0:
        raise ValueError(f"counts cannot be negative: {counts}")
    losses = {1.0: only_base, 0.0: both + neither, -1.0: only_perturbed}
    low, high = mean_interval(losses, _ALPHA, least=-1)
    state: EffectState = "unknown"
    if low > 0:
        state = "matters"
    elif high < 0:
        state = "harms"
    elif max(-low, high) <= negligible:
        state = "idle"
    return EffectEstimate(state, (only_base - only_perturbed) / max(sum(counts), 1), (low, high))


def contrast(base: PassCount, perturbed: PassCount) -> EffectEstimate:
    """The effect between two groups of (passes, trials), by Newcombe's square-and-add rule."""
    if not base[1] or not perturbed[1]:
        return UNTESTED
    before, under_before, over_before = _rate_and_margins(base)
    after, under_after, over_after = _rate_and_margins(perturbed)
    loss = before - after
    low = loss - math.hypot(under_before, over_after)
    high = loss + math.hypot(over_before, under_after)
    return EffectEstimate("unknown", loss, (low, high))


def _rate_and_margins(tally: PassCount) -> tuple[float, float, float]:
    """A rate, and how far its Clopper-Pearson interval reaches below and above it."""
    passes, trials = tally
    rate, failures = passes / trials, trials - passes
    low = float(betaincinv(passes, failures + 1, _ALPHA / 2)) if passes else 0.0
    high = float(betaincinv(passes + 1, failures, 1 - _ALPHA / 2)) if failures else 1.0
    return rate, rate - low, high - rate
