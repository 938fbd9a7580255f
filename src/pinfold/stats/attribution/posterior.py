"""The posterior over explanations, as a weighted sample kept by sequential Monte Carlo."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array
from scipy.special import xlogy

from pinfold.stats.attribution import bits
from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.hypotheses import (
    Explanations,
    Floats,
    Indices,
    Term,
    by_factor,
    distinct_columns,
)
from pinfold.stats.attribution.rates import OutcomeCounts, RatePrior

_PARTICLES = 600
_SUSPICIOUS = 0.05
_PROPOSALS = (
    Explanations.add_or_drop_term,
    Explanations.replace_factor,
    Explanations.add_or_drop_factor,
    Explanations.add_or_drop_term,
    Explanations.replace_factor,
    Explanations.split_or_merge,
    Explanations.swap_terms,
)


class SignedTerm(NamedTuple):
    term: Term
    helps: bool


class Accounts(NamedTuple):
    """Explanations grouped by what they would report: their signed terms, in whatever order."""

    examples: Indices
    """An explanation of each account."""
    kinds: Indices
    """The account of each explanation."""
    chances: Floats


@dataclass(frozen=True)
class Posterior:
    """The different explanations in the sample, each with its chance and its expected rates."""

    explanations: Explanations
    chances: Floats
    base: Floats
    by_term: Floats

    def predict(self, masks: Flags) -> Floats:
        """The chance of a pass, by explanation and mask."""
        fired = bits.unpack(self.explanations.first_to_fire(by_factor(masks)), len(masks))
        shifts = np.einsum("te,tem->em", self.by_term - self.base, fired)
        return np.asarray(self.base[:, None] + shifts)

    @cached_property
    def accounts(self) -> Accounts:
        signed = 2 * self.explanations.codes + (self._helps & self.explanations.used)
        examples, kinds = distinct_columns(np.sort(signed, axis=0))
        return Accounts(examples, kinds, np.bincount(kinds, self.chances).astype(float))

    def predict_by_account(self, masks: Flags) -> Floats:
        """The chance of a pass, by account and mask."""
        return np.asarray(self._shares @ self.predict(masks))

    @cached_property
    def term_sets(self) -> dict[frozenset[SignedTerm], float]:
        """The chance of each account."""
        examples, _, chances = self.accounts
        return dict(zip(map(self._signed_terms, examples), chances.tolist(), strict=True))

    @cached_property
    def suspects(self) -> frozenset[int]:
        """The factors that may well play a part."""
        chances = self.explanations.involves() @ self.chances
        return frozenset(np.flatnonzero(chances >= _SUSPICIOUS).tolist())

    def likely_terms(self, certainty: float) -> frozenset[SignedTerm] | None:
        """The account that has at least this chance, if one has."""
        examples, _, chances = self.accounts
        best = chances.argmax()
        return self._signed_terms(examples[best]) if chances[best] >= certainty else None

    @cached_property
    def _helps(self) -> Flags:
        return self.by_term > self.base

    @cached_property
    def _shares(self) -> csc_array:
        """Each explanation's share of its account, by account and explanation."""
        _, kinds, chances = self.accounts
        return csc_array((self.chances / chances[kinds], kinds, np.arange(len(kinds) + 1)))

    def _signed_terms(self, explanation: int) -> frozenset[SignedTerm]:
        helps = self._helps[:, explanation].tolist()
        return frozenset(map(SignedTerm, self.explanations.terms(explanation), helps))


class PosteriorSampler:
    def __init__(self, factors: int, rates: RatePrior, rng: np.random.Generator) -> None:
        self.masks: Flags = np.zeros((0, factors), dtype=bool)
        self.passed: Flags = np.zeros(0, dtype=bool)
        self._rates, self._rng = rates, rng
        self._log_predictive = 0.0
        self._index_trials()
        self._sample = Explanations.from_prior(factors, 4 * _PARTICLES, rng)
        self._weights: Floats = self._sample.valid().astype(float)
        self._resample()
        self._summarise()

    def observe(self, mask: Flags, passed: bool) -> None:
        chances = self.posterior.predict(mask[None])[self._kinds, 0]
        self._weights *= chances if passed else 1 - chances
        self._log_predictive += math.log(self._weights.sum())
        self._weights /= self._weights.sum()
        self.masks, self.passed = np.vstack([self.masks, mask]), np.append(self.passed, passed)
        self._index_trials()
        if 1 / (self._weights**2).sum() < 0.8 * _PARTICLES:
            self._resample()
            self.rejuvenate(rounds=1)
        elif len(self.passed) % 3 == 0:
            self.rejuvenate(rounds=1)
        else:
            self._summarise()

    def rejuvenate(self, rounds: int) -> None:
        """Apply Metropolis-Hastings moves, which preserve the posterior."""
        fit = self._rates.log_fit(self._counts(self._sample))
        for edit in _PROPOSALS * rounds:
            edited, odds = edit(self._sample, self._rng)
            (live,) = np.nonzero((odds > 0) & edited.valid())
            if not live.size:
                continue
            new_fit = np.full(_PARTICLES, -np.inf)
            new_fit[live] = self._rates.log_fit(self._counts(edited.select(live)))
            accepted = self._rng.random(_PARTICLES) < odds * np.exp(np.minimum(new_fit - fit, 50))
            self._sample = edited.where(accepted, self._sample)
            fit = np.where(accepted, new_fit, fit)
        self._summarise()

    @property
    def p_value(self) -> float:
        """The likelihood of the best constant rate, relative to that of the predictions made.

        If no factor has an effect, the chance that this ever falls to alpha is at most alpha,
        however wrong the prior or poor the sample.
        """
        counts = np.array([self.passed.sum(), (~self.passed).sum()])
        log_best_constant = xlogy(counts, counts / max(len(self.passed), 1)).sum()
        return math.exp(min(log_best_constant - self._log_predictive, 0))

    def _index_trials(self) -> None:
        self._by_factor = by_factor(self.masks)
        self._by_outcome = bits.pack(np.column_stack([self.passed, ~self.passed]))

    def _counts(self, explanations: Explanations) -> OutcomeCounts:
        fired = explanations.first_to_fire(self._by_factor)
        by_term = bits.count(fired[:, None] & self._by_outcome[:, :, None, None])
        base = bits.count(self._by_outcome)[:, None] - by_term.sum(axis=1)
        return OutcomeCounts(base, by_term, explanations.used)

    def _resample(self) -> None:
        ladder = self._weights.cumsum()
        rungs = (np.arange(_PARTICLES) + self._rng.random()) / _PARTICLES * ladder[-1]
        self._sample = self._sample.select(np.searchsorted(ladder, rungs))
        self._weights = np.full(_PARTICLES, 1 / _PARTICLES)

    def _summarise(self) -> None:
        examples, self._kinds = self._sample.distinct()
        distinct = self._sample.select(examples)
        chances = np.bincount(self._kinds, self._weights).astype(float)
        self.posterior = Posterior(distinct, chances, *self._rates.expected(self._counts(distinct)))
