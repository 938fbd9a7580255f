"""Reading causes and effects off a belief."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pinfold.stats.attribution.belief import Belief, Finding
from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.effects import Effect, Tally, contrast

# In an unfinished search, a factor this likely to play a part is not called idle,
_SUSPICIOUS = 0.05
# and nor is one that may have an effect above this.
_LOOSEST_BOUND = 0.5


@dataclass(frozen=True)
class Cause:
    """Perturbing `any` one of these factors does harm, or only perturbing `all` of them does."""

    factors: tuple[int, ...]
    relation: Literal["any", "all"]


@dataclass(frozen=True)
class Conclusion:
    """What a search knows so far.

    The factors that each matter alone form one `any` cause, which comes first. A factor that
    `harms` makes the verdict `found`, but is in `effects` only. `complete` says that the search
    ended because nothing more was likely to turn up. `baseline` is the passes and trials with
    nothing perturbed. Each factor of an `all` cause has the effect of the whole group.
    """

    verdict: Literal["found", "none", "undecided"]
    trials: int
    baseline: Tally
    causes: list[Cause]
    complete: bool
    effects: list[Effect]


def likely_findings(belief: Belief, certainty: float) -> list[Finding]:
    chances: dict[Finding, float] = defaultdict(float)
    for account, chance in belief.posterior.accounts.items():
        for finding in account:
            chances[finding] += chance
    likely = (finding for finding, chance in chances.items() if chance >= certainty)
    return sorted(likely, key=lambda finding: (len(finding.term), sorted(finding.term)))


def causes_of(findings: Iterable[Finding], names: Sequence[int]) -> list[Cause]:
    terms = [tuple(names[i] for i in sorted(term)) for term, helps in findings if not helps]
    alone = tuple(term[0] for term in terms if len(term) == 1)
    groups = [Cause(term, "all") for term in terms if len(term) > 1]
    return [Cause(alone, "any"), *groups] if alone else groups


def effects_of(belief: Belief, findings: Sequence[Finding], complete: bool) -> list[Effect]:
    """Each factor's effect, from the trials in which no other known or suspected cause acted."""
    masks = belief.masks
    suspects = _suspects(belief) - {factor for term, _ in findings for factor in term}
    terms = [term for term, _ in findings] + [frozenset({factor}) for factor in suspects]
    fired = {term: masks[:, sorted(term)].all(axis=1) for term in terms}
    firing = sum(fired.values(), np.zeros(len(masks), dtype=int))

    def tally(trials: Flags) -> Tally:
        return int(belief.passed[trials].sum()), int(trials.sum())

    def effect(factor: int) -> Effect:
        term = next((term for term in terms if factor in term), frozenset({factor}))
        perturbed = masks[:, sorted(term)].all(axis=1)
        clear = firing == fired.get(term, 0)
        measured = contrast("unknown", tally(clear & ~perturbed), tally(clear & perturbed))
        if Finding(term, helps=False) in findings:
            return replace(measured, state="matters")
        if Finding(term, helps=True) in findings:
            return replace(measured, state="harms")
        if complete or (factor not in suspects and measured.bound <= _LOOSEST_BOUND):
            return replace(measured, state="idle")
        return measured

    return [effect(factor) for factor in range(masks.shape[1])]


def _suspects(belief: Belief) -> set[int]:
    chances: dict[int, float] = defaultdict(float)
    for account, chance in belief.posterior.accounts.items():
        for factor in {factor for term, _ in account for factor in term}:
            chances[factor] += chance
    return {factor for factor, chance in chances.items() if chance >= _SUSPICIOUS}
