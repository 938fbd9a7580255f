"""How well an explanation fits the trials, with its unknown pass rates summed out on a grid."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.hypotheses import Floats, Indices

_GRID = np.linspace(0.05, 0.95, 10)
_LOG_CHANCES = np.log([_GRID, 1 - _GRID]).T
# Most pipelines work before they are perturbed, and few perturbations help.
_BASE_PRIOR = _GRID**3 / (_GRID**3).sum()
_WEIGHT_OF_A_GAIN = 0.3
# Either the terms break the pipeline outright, and share one rate far from the base rate, or each
# has a rate of its own, of any size.
_OUTRIGHT = 0.6
_TINY = 1e-300


class OutcomeCounts(NamedTuple):
    """Passes and failures, along the first axis, as each explanation divides them up."""

    base: Indices
    by_term: Indices
    used: Flags


class RatePrior:
    """The prior on rates: a term moves the base rate by at least `smallest`."""

    def __init__(self, smallest: float, helpful: bool) -> None:
        loss, gap = _GRID[:, None] - _GRID, smallest - 1e-9
        allowed = (loss >= gap) + _WEIGHT_OF_A_GAIN * helpful * (-loss >= gap)
        self._shared, self._own = _TermPrior(allowed * loss**4), _TermPrior(allowed)

    def log_fit(self, counts: OutcomeCounts) -> Floats:
        """The log-likelihood of each explanation."""
        ways = self._log_joint(counts)
        top = ways.max(axis=(0, 1))
        return np.asarray(top + np.log(_exp32(ways - top).sum(axis=(0, 1))))

    def expected(self, counts: OutcomeCounts) -> tuple[Floats, Floats]:
        """The posterior mean of each explanation's base rate, and of the rate of each term."""
        ways = self._log_joint(counts)
        chances = _exp32(ways - ways.max(axis=(0, 1)))
        outright, graded = chances / chances.sum(axis=(0, 1))
        shared = (outright * self._shared.mean(counts.by_term.sum(axis=1))).sum(axis=0)
        own = (graded[:, None] * self._own.mean(counts.by_term)).sum(axis=0)
        return _GRID @ (outright + graded), shared + own

    def _log_joint(self, counts: OutcomeCounts) -> Floats:
        """Log joint chances: outright or not, by base rate, by explanation."""
        base = _LOG_CHANCES @ counts.base + np.log(_BASE_PRIOR)[:, None]
        shared = self._shared.log_fit(counts.by_term.sum(axis=1, keepdims=True), counts.used[:1])
        own = self._own.log_fit(counts.by_term, counts.used)
        return np.stack([base + shared + np.log(_OUTRIGHT), base + own + np.log(1 - _OUTRIGHT)])


class _TermPrior:
    """A prior on the rate of a term, with a row for each base rate."""

    def __init__(self, weights: Floats) -> None:
        self._prior = weights / np.maximum(weights.sum(axis=1, keepdims=True), _TINY)

    def log_fit(self, counts: Indices, used: Flags) -> Floats:
        """The log-likelihood of all the terms in use, by base rate and explanation."""
        tallies, kinds = _distinct(counts)
        likelihood, log_scale = _likelihood(tallies)
        logs = np.log(self._prior @ likelihood + _TINY) + log_scale
        logs = np.column_stack([logs, np.zeros(len(_GRID))])
        return np.asarray(sum(logs.take(term, axis=1) for term in np.where(used, kinds, -1)))

    def mean(self, counts: Indices) -> Floats:
        """The posterior mean of each rate, by base rate."""
        tallies, kinds = _distinct(counts)
        likelihood, _ = _likelihood(tallies)
        means = (self._prior * _GRID) @ likelihood / (self._prior @ likelihood + _TINY)
        return np.asarray(means.take(kinds, axis=1))


def _distinct(counts: Indices) -> tuple[Indices, Indices]:
    """The few different (passes, failures) among many, and which of them each one is."""
    passes, failures = counts
    stride = failures.max() + 1
    keys = passes * stride + failures
    (present,) = np.nonzero(np.bincount(keys.ravel()))
    kinds = np.empty(present[-1] + 1, dtype=np.intp)
    kinds[present] = np.arange(len(present))
    return np.array(np.divmod(present, stride)), kinds[keys]


def _likelihood(tallies: Indices) -> tuple[Floats, Floats]:
    """The likelihood of each rate, scaled against underflow, and the log of that scale."""
    logs = _LOG_CHANCES @ tallies
    top = logs.max(axis=0)
    return np.exp(logs - top), top


def _exp32(logs: Floats) -> NDArray[np.float32]:
    # Most of a search's time goes here, and single precision is several times faster.
    return np.exp(np.maximum(logs, -80).astype(np.float32))
