"""The sampler, against sums over every explanation of a problem small enough to list them."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest

from pinfold.stats.attribution import hypotheses, rates
from pinfold.stats.attribution.hypotheses import Explanations
from pinfold.stats.attribution.posterior import PosteriorSampler
from pinfold.stats.attribution.rates import RatePrior

FACTORS = 3
GRID = [(2 * step + 1) / 20 for step in range(10)]
TRIALS = [
    *[(set(), True)] * 3,
    *[({0, 1}, False)] * 2,
    *[({0, 1, 2}, False), ({0}, True), ({0}, False), ({1, 2}, True), ({2}, True), ({0, 2}, False)],
]


def every_explanation():
    factors = range(FACTORS)
    terms = [
        frozenset(term) for size in (1, 2, 3) for term in itertools.combinations(factors, size)
    ]
    for length in range(FACTORS + 1):
        for listed in itertools.permutations(terms, length):
            if not any(one < other for one, other in itertools.permutations(listed, 2)):
                yield listed


def prior(terms):
    return hypotheses._LENGTHS[len(terms)] * math.prod(
        hypotheses._SIZES[len(term)] * math.factorial(len(term)) / FACTORS ** len(term)
        for term in terms
    )


def likelihood(terms):
    outcomes = {term: [] for term in (*terms, None)}
    for mask, passed in TRIALS:
        outcomes[next((term for term in terms if term <= mask), None)].append(passed)

    def fit(rate, group):
        return math.prod(rate if ok else 1 - rate for term in group for ok in outcomes[term])

    def mean_fit(base, group, power):
        weights = {rate: (base - rate) ** power for rate in GRID if base - rate > 0.29}
        return sum(w / sum(weights.values()) * fit(rate, group) for rate, w in weights.items())

    def given(base):
        outright = mean_fit(base, terms, power=4) if terms else 1
        graded = math.prod(mean_fit(base, [term], power=0) for term in terms)
        return fit(base, [None]) * (rates._OUTRIGHT * outright + (1 - rates._OUTRIGHT) * graded)

    return sum(chance * given(base) for base, chance in zip(GRID, rates._BASE_PRIOR, strict=True))


@pytest.fixture
def sampler():
    sampler = PosteriorSampler(FACTORS, RatePrior(0.3, helpful=False), np.random.default_rng(0))
    for mask, passed in TRIALS:
        sampler.observe(np.array([factor in mask for factor in range(FACTORS)]), passed)
    return sampler


def test_the_sample_follows_the_exact_posterior(sampler):
    exact, sampled = Counter(), Counter()
    for terms in every_explanation():
        exact[frozenset(terms)] += prior(terms) * likelihood(terms)
    for _ in range(40):
        sampler.rejuvenate(rounds=1)
        for term_set, chance in sampler.posterior.term_sets.items():
            sampled[frozenset(finding.term for finding in term_set)] += chance / 40
    assert sampled.keys() <= exact.keys()
    for terms, chance in exact.items():
        assert sampled[terms] == pytest.approx(chance / exact.total(), abs=0.015)


def test_splitting_and_merging_terms_keeps_the_prior():
    rng = np.random.default_rng(0)
    sample = Explanations.from_prior(6, 6_000, rng)
    before = sample = sample.select(np.flatnonzero(sample.valid() & (sample.lengths < 8)))
    for _ in range(10):
        edited, odds = sample.split_or_merge(rng)
        sample = edited.where(edited.valid() & (rng.random(len(odds)) < odds), sample)
    assert (sample.involves() == before.involves()).all()
    assert (sample.lengths != before.lengths).mean() > 0.2
    shares = [np.bincount(each.lengths)[:4] / len(each) for each in (before, sample)]
    assert shares[1] == pytest.approx(shares[0], abs=0.02)


def test_the_trials_are_foretold_as_the_whole_mixture_foretells_them(sampler):
    listed = list(every_explanation())
    # With no room below it, a low base rate rules out every explanation that has a term.
    room = sum(rates._BASE_PRIOR[3:])
    mixture = sum(prior(terms) * likelihood(terms) for terms in listed)
    mixture /= sum(prior(terms) * (room if terms else 1) for terms in listed)
    constant = (6 / 11) ** 6 * (5 / 11) ** 5
    assert sampler.p_value == pytest.approx(constant / mixture, rel=0.15)
