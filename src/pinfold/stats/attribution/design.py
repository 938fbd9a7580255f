"""Choosing the masks whose outcomes should say most about which account is right."""

import numpy as np

from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.hypotheses import Floats
from pinfold.stats.attribution.posterior import PosteriorSampler

_RANDOM_STARTS, _SUSPECTS = 24, 6
_CLIMBS = 2
_FUTURES = 32
_NULL_WEIGHT = 0.25
# One or two strong causes are mostly settled by then. A search that goes on with several spends
# every other trial on one suspect at a time.
_ISOLATE_FROM = 80
_SURE_OF_SEVERAL = 0.9


class TrialDesign:
    """Chooses masks greedily, each to add most information to the trials still pending.

    The information sought is about the account, which is all that is reported. Explanations also
    differ in which of two causes prevails where both act. Trials spent on that would hide each
    weak cause behind a stronger one, and for ever where effects compound and no order is right.

    Nothing is named until a constant pass rate is refuted. So that null hypothesis is included
    with the accounts, with a weight that fades as the evidence grows.
    """

    def __init__(self, sampler: PosteriorSampler, rng: np.random.Generator) -> None:
        self._posterior, self._rng = sampler.posterior, rng
        self._masks = sampler.masks
        self._factors = sampler.masks.shape[1]
        self._constant = (sampler.passed.sum() + 1) / (len(sampler.passed) + 2)
        chances = np.append(self._posterior.accounts.chances, _NULL_WEIGHT * sampler.p_value)
        # The chances as they may stand once the pending outcomes are in, a future in each row.
        self._futures = chances[None] / chances.sum()

    def add_pending(self, mask: Flags) -> None:
        self._masks = np.vstack([self._masks, mask])
        passes = self._predict(mask[None])[:, 0]
        passed = self._rng.random(_FUTURES) < self._futures @ passes
        futures = self._futures * np.where(passed[:, None], passes, 1 - passes)
        self._futures = futures / futures.sum(axis=1, keepdims=True)

    def next_mask(self) -> Flags:
        begun = len(self._masks)
        several = self._posterior.chances @ (self._posterior.explanations.lengths > 1)
        if begun >= _ISOLATE_FROM and begun % 2 == 0 and several >= _SURE_OF_SEVERAL:
            return self._isolating_mask()
        return self._informative_mask()

    def _isolating_mask(self) -> Flags:
        """The least tried of: nothing, each suspect alone, and all the other factors together.

        Weak causes can pass for a low base rate, or for one `all` cause. Once the sample has lost
        the truth, no trial looks likely to bring it back, so these do not depend on the sample's
        predictions. The two that perturb no suspect are the yardstick for all the rest, and get
        double shares.
        """
        suspected = np.isin(np.arange(self._factors), sorted(self._posterior.suspects))
        arms = np.vstack([np.eye(self._factors, dtype=bool)[suspected], np.zeros_like(suspected)])
        tried = (self._masks[:, None] == arms).all(axis=2).sum(axis=0).astype(float)
        tried[-1] /= 2
        if not suspected.all():
            unsuspected = self._masks.any(axis=1) & ~self._masks[:, suspected].any(axis=1)
            arms, tried = np.vstack([arms, ~suspected]), np.append(tried, unsuspected.sum() / 2)
        return np.asarray(arms[tried.argmin()])

    def _informative_mask(self) -> Flags:
        best = self._best_of(self._initial_masks())
        flips = np.eye(self._factors, dtype=bool)
        for _ in range(_CLIMBS):
            # Rank the single flips, then take as many of the best together as still helps.
            ranked = flips[np.argsort(-self._information(best ^ flips), kind="stable")[:15]]
            best = self._best_of(np.vstack([best, best ^ np.logical_or.accumulate(ranked)]))
        return best

    def _initial_masks(self) -> Flags:
        """Masks of every density, and those that would confirm or go beyond a likely cause."""
        densities = np.linspace(0, 1, _RANDOM_STARTS)[:, None] ** 1.5
        starts = list(self._rng.random((_RANDOM_STARTS, self._factors)) < densities)
        chances = self._posterior.chances
        for suspect in self._rng.choice(len(chances), _SUSPECTS, p=chances):
            terms = [sorted(term) for term in self._posterior.explanations.terms(suspect)]
            if terms:
                alone, spared = np.zeros((2, self._factors), dtype=bool)
                alone[terms[self._rng.integers(len(terms))]] = True
                spared[[term[self._rng.integers(len(term))] for term in terms]] = True
                starts += [alone, ~spared]
        return np.array(starts)

    def _predict(self, masks: Flags) -> Floats:
        passes = self._posterior.predict_by_account(masks)
        return np.vstack([passes, np.full(len(masks), self._constant)])

    def _best_of(self, masks: Flags) -> Flags:
        return np.asarray(masks[self._information(masks).argmax()])

    def _information(self, masks: Flags) -> Floats:
        """The mutual information between each mask's outcome and the account."""
        passes = self._predict(masks)
        noise = self._futures.mean(axis=0) @ _entropy(passes.astype(np.float32))
        return np.asarray(_entropy(self._futures @ passes).mean(axis=0) - noise)


def _entropy(chance: np.ndarray) -> np.ndarray:
    return np.asarray(-chance * np.log(chance) - (1 - chance) * np.log(1 - chance))
