"""Extracting causes and effects from the posterior."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.effects import EffectEstimate, PassCount, contrast
from pinfold.stats.attribution.posterior import PosteriorSampler, SignedTerm


@dataclass(frozen=True)
class FactorGroup:
    """Perturbing `any` one of these factors does harm, or only perturbing `all` of them does."""

    factors: tuple[int, ...]
    relation: Literal["any", "all"]


@dataclass(frozen=True)
class Conclusion:
    """The result of a search so far.

    The factors that each matter alone form one `any` cause, which comes first. A factor that
    `harms` makes the verdict `found`, but is in `effects` only. `complete` says that the search
    ended because nothing more was likely to turn up. `baseline` is the passes and trials with
    nothing perturbed. Each factor of an `all` cause has the effect of the whole group.
    """

    verdict: Literal["found", "none", "undecided"]
    trials: int
    baseline: PassCount
    causes: list[FactorGroup]
    complete: bool
    effects: list[EffectEstimate]


def likely_findings(sampler: PosteriorSampler, certainty: float) -> list[SignedTerm]:
    chances: dict[SignedTerm, float] = defaultdict(float)
    for term_set, chance in sampler.posterior.term_sets.items():
        for finding in term_set:
            chances[finding] += chance
    likely = (finding for finding, chance in chances.items() if chance >= certainty)
    return sorted(likely, key=lambda finding: (len(finding.term), sorted(finding.term)))


def causes_of(findings: Iterable[SignedTerm], names: Sequence[int]) -> list[FactorGroup]:
    terms = [tuple(names[i] for i in sorted(term)) for term, helps in findings if not helps]
    alone = tuple(term[0] for term in terms if len(term) == 1)
    groups = [FactorGroup(term, "all") for term in terms if len(term) > 1]
    return [FactorGroup(alone, "any"), *groups] if alone else groups


def effects_of(
    sampler: PosteriorSampler, findings: Sequence[SignedTerm], smallest: float
) -> list[EffectEstimate]:
    """Each factor's effect, from the trials in which no other known or suspected cause acted.

    A factor is idle only where those trials rule out an effect above `smallest`. That the search
    has ended is not enough, since it leans on a prior in which few factors matter.
    """
    masks = sampler.masks
    suspects = sampler.posterior.suspects - {factor for term, _ in findings for factor in term}
    terms = [term for term, _ in findings] + [frozenset({factor}) for factor in suspects]
    fired = {term: masks[:, sorted(term)].all(axis=1) for term in terms}
    firing = sum(fired.values(), np.zeros(len(masks), dtype=int))

    def tally(trials: Flags) -> PassCount:
        return int(sampler.passed[trials].sum()), int(trials.sum())

    def effect(factor: int) -> EffectEstimate:
        term = next((term for term in terms if factor in term), frozenset({factor}))
        perturbed = masks[:, sorted(term)].all(axis=1)
        clear = firing == fired.get(term, 0)
        measured = contrast(tally(clear & ~perturbed), tally(clear & perturbed))
        if SignedTerm(term, helps=False) in findings:
            return replace(measured, state="matters")
        if SignedTerm(term, helps=True) in findings:
            return replace(measured, state="harms")
        if factor not in suspects and measured.bound <= smallest:
            return replace(measured, state="idle")
        return measured

    return [effect(factor) for factor in range(masks.shape[1])]
