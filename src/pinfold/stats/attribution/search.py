"""The search for causes, with an ask-and-tell interface."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.conclusion import Conclusion, causes_of, effects_of, likely_findings
from pinfold.stats.attribution.design import TrialDesign
from pinfold.stats.attribution.effects import UNTESTED, PassCount
from pinfold.stats.attribution.posterior import PosteriorSampler, SignedTerm
from pinfold.stats.attribution.rates import RatePrior

_FEWEST_BASELINE, _MOST_BASELINE = 3, 16
_FALSE_ATTRIBUTION = 0.05
# A sample can lose a close rival to its favourite. Look this hard for one before stopping.
_FINAL_ROUNDS = 6

# Separate random streams, so that asking never changes the posterior.
_SAMPLER, _DESIGN, _CASES = range(3)


@dataclass(frozen=True)
class TrialSpec:
    """One fresh trial: run this case with these factors perturbed."""

    mask: frozenset[int]
    case: int


class BayesianSearch:
    """Finds the factors, numbered from 0, whose perturbation changes a pass rate.

    It looks for changes of at least `smallest`, and for gains as well as losses if `helpful`. It
    stops when one explanation is all but certain, or after `budget` trials. That is often too soon
    to call the other factors idle, so a `thorough` search goes on until it can.

    Its state follows from the seed, the excluded factors and the results in the order told. To
    resume, tell a new search the stored results in that order; there is no need to ask first.
    """

    def __init__(
        self,
        factors: int,
        cases: int,
        *,
        seed: int,
        budget: int,
        helpful: bool = True,
        smallest: float = 0.3,
        thorough: bool = False,
    ) -> None:
        if min(factors, seed, budget) < 0 or cases < 1:
            raise ValueError("a search needs a case, and no negative factors, seed or budget")
        if not 0 < smallest <= 0.9:
            raise ValueError(f"the smallest effect must be above 0 and at most 0.9, not {smallest}")
        self._factors, self._cases, self._seed, self._budget = factors, cases, seed, budget
        self._smallest, self._thorough = smallest, thorough
        self._rates = RatePrior(smallest, helpful)
        # The sampler knows only the factors that run, and numbers them by their place here.
        self._active = list(range(factors))
        self._results: list[tuple[TrialSpec, bool]] = []
        self._pending: list[TrialSpec] = []
        self._rebuild()

    def ask(self, n: int = 1) -> list[TrialSpec]:
        """Up to `n` trials to run at once, besides any still pending. Empty when done."""
        if self._sampler is None or self._is_done():
            return []
        begun = len(self._results) + len(self._pending)
        numbers = range(begun, min(begun + n, self._budget))
        choose = self._bounding_masks if self._complete else self._informative_masks
        masks = choose(self._sampler, len(numbers), self._rng(_DESIGN, begun))
        trials = [
            TrialSpec(frozenset(compress(self._active, mask)), self._case(number))
            for number, mask in zip(numbers, masks, strict=True)
        ]
        self._pending += trials
        return trials

    def tell(self, trial: TrialSpec, passed: bool) -> None:
        """Report a trial. Tell a wave in the order asked: failures may finish sooner or later."""
        self._require_known(trial.mask)
        if trial in self._pending:
            self._pending.remove(trial)
        self._observe(trial, bool(passed))

    def exclude(self, factor: int) -> None:
        """Give up a factor whose perturbation cannot run, and the pending trials that have it."""
        self._require_known(frozenset({factor}))
        if factor in self._active:
            self._active.remove(factor)
            self._pending = [trial for trial in self._pending if factor not in trial.mask]
            self._rebuild()

    def conclusion(self) -> Conclusion:
        findings: list[SignedTerm] = []
        effects = {}
        if self._sampler is not None:
            if self._sampler.p_value <= _FALSE_ATTRIBUTION:
                findings = likely_findings(self._sampler, self._certainty())
            measured = effects_of(self._sampler, findings, self._smallest)
            effects = dict(zip(self._active, measured, strict=True))
        return Conclusion(
            verdict="found" if findings else "none" if self._complete else "undecided",
            trials=len(self._results),
            baseline=self._baseline(),
            causes=causes_of(findings, self._active),
            complete=self._complete,
            effects=[effects.get(factor, UNTESTED) for factor in range(self._factors)],
        )

    def _is_done(self) -> bool:
        if not (self._complete and self._thorough):
            return self._complete
        effects = self.conclusion().effects
        return all(effects[factor].state != "unknown" for factor in self._active)

    def _informative_masks(
        self, sampler: PosteriorSampler, number: int, rng: np.random.Generator
    ) -> Iterator[Flags]:
        design = TrialDesign(sampler, rng)
        for trial in self._pending:
            design.add_pending(self._flags(trial))
        owed = self._baseline_due() - sum(not trial.mask for trial in self._pending)
        for place in range(number):
            mask = np.zeros(len(self._active), dtype=bool) if place < owed else design.next_mask()
            design.add_pending(mask)
            yield mask

    def _bounding_masks(
        self, sampler: PosteriorSampler, number: int, rng: np.random.Generator
    ) -> Iterator[Flags]:
        """Random halves of the factors that play no known part, so each trial bounds them all."""
        named = {i for term, _ in likely_findings(sampler, self._certainty()) for i in term}
        masks = rng.random((number, len(self._active))) < 0.5
        masks[:, sorted(named)] = False
        return iter(masks)

    def _rebuild(self) -> None:
        """Build the sampler anew, so that it is the same whenever a factor was excluded."""
        self._sampler = None
        self._complete = self._factors == 0
        if self._active:
            self._sampler = PosteriorSampler(len(self._active), self._rates, self._rng(_SAMPLER))
        told, self._results = self._results, []
        for trial, passed in told:
            self._observe(trial, passed)

    def _observe(self, trial: TrialSpec, passed: bool) -> None:
        self._results.append((trial, passed))
        if (sampler := self._sampler) is None:
            return
        sampler.observe(self._flags(trial), passed)
        if self._has_converged(sampler) and not self._complete:
            sampler.rejuvenate(_FINAL_ROUNDS)
        self._complete = self._has_converged(sampler)

    def _has_converged(self, sampler: PosteriorSampler) -> bool:
        if self._baseline_due() > 0:
            return False
        term_set = sampler.posterior.likely_terms(self._certainty())
        return term_set is not None and (not term_set or sampler.p_value <= _FALSE_ATTRIBUTION)

    def _certainty(self) -> float:
        # A long search has had more chances to be misled, and a few more trials cost it little.
        return float(np.interp(len(self._results), (40, 100), (0.96, 0.99)))

    def _baseline(self) -> PassCount:
        outcomes = [passed for trial, passed in self._results if not trial.mask]
        return sum(outcomes), len(outcomes)

    def _baseline_due(self) -> int:
        """A noisy baseline, with a failure in every four trials, is measured for longer."""
        passes, trials = self._baseline()
        wanted = 4 * (trials - passes) + 1
        return min(max(wanted, _FEWEST_BASELINE), _MOST_BASELINE) - trials

    def _case(self, number: int) -> int:
        """Cases take turns, in a new order each lap, so that a hard one favours no mask."""
        lap, place = divmod(number, self._cases)
        return int(self._rng(_CASES, lap).permutation(self._cases)[place])

    def _flags(self, trial: TrialSpec) -> Flags:
        return np.array([factor in trial.mask for factor in self._active])

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([*stream, self._seed])

    def _require_known(self, factors: frozenset[int]) -> None:
        if unknown := sorted(factors.difference(range(self._factors))):
            raise ValueError(f"there are {self._factors} factors, and {unknown[0]} is not one")
