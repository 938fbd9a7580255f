"""The search for causes, which hands out probes and is told how they went."""

from dataclasses import dataclass

import numpy as np

from pinfold.stats.attribution.belief import Belief, Finding
from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.conclusion import Conclusion, causes_of, effects_of, likely_findings
from pinfold.stats.attribution.design import Design
from pinfold.stats.attribution.effects import UNTESTED
from pinfold.stats.attribution.rates import Rates

_BASELINE_TRIALS = 3
_FALSE_ATTRIBUTION = 0.05
# A sample can lose a close rival to its favourite. Look this hard for one before stopping.
_LAST_LOOK = 6

# Separate random streams, so that asking never changes what is believed.
_BELIEF, _DESIGN, _CASES = range(3)


@dataclass(frozen=True)
class Probe:
    """One fresh trial: run this case with these factors perturbed."""

    mask: frozenset[int]
    case: int


class Search:
    """Finds the factors, numbered from 0, whose perturbation changes a pass rate.

    It looks for changes of at least `smallest`, and for gains as well as losses if `helpful`. It
    stops when one account of them has the chance `certainty`, or after `budget` trials.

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
        certainty: float = 0.97,
    ) -> None:
        if min(factors, seed, budget) < 0 or cases < 1:
            raise ValueError("a search needs a case, and no negative factors, seed or budget")
        if not 0 < smallest <= 0.9 or not 0.5 < certainty < 1:
            raise ValueError("a search needs 0 < smallest <= 0.9 and 0.5 < certainty < 1")
        self._factors, self._cases, self._seed, self._budget = factors, cases, seed, budget
        self._rates, self._certainty = Rates(smallest, helpful), certainty
        # The belief knows only the factors that run, and numbers them by their place here.
        self._active = list(range(factors))
        self._told: list[tuple[Probe, bool]] = []
        self._awaited: list[Probe] = []
        self._rethink()

    def ask(self, n: int = 1) -> list[Probe]:
        """Up to `n` probes to run at once, besides any still awaited. Empty when done."""
        begun = len(self._told) + len(self._awaited)
        if self._belief is None or self._complete:
            return []
        design = Design(self._belief.posterior, self._rng(_DESIGN, begun))
        for probe in self._awaited:
            design.expect(self._flags(probe))
        probes = []
        for number in range(begun, min(begun + n, self._budget)):
            places = self._fixed_mask(number)
            if places is None:
                places = frozenset(np.flatnonzero(design.best_mask()).tolist())
            probes.append(Probe(frozenset(self._active[i] for i in places), self._case(number)))
            design.expect(self._flags(probes[-1]))
        self._awaited += probes
        return probes

    def tell(self, probe: Probe, passed: bool) -> None:
        """Report a trial. Tell a wave in the order asked: failures may finish sooner or later."""
        self._require_known(probe.mask)
        if probe in self._awaited:
            self._awaited.remove(probe)
        self._told.append((probe, bool(passed)))
        self._learn(probe, bool(passed))

    def exclude(self, factor: int) -> None:
        """Give up a factor whose perturbation cannot run, and the awaited probes that hold it."""
        self._require_known(frozenset({factor}))
        if factor in self._active:
            self._active.remove(factor)
            self._awaited = [probe for probe in self._awaited if factor not in probe.mask]
            self._rethink()

    def conclusion(self) -> Conclusion:
        """What is known so far. It may be asked for at any time."""
        findings: list[Finding] = []
        effects = {}
        if self._belief is not None:
            if self._belief.beats_chance(_FALSE_ATTRIBUTION):
                findings = likely_findings(self._belief, self._certainty)
            measured = effects_of(self._belief, findings, self._complete)
            effects = dict(zip(self._active, measured, strict=True))
        baseline = [passed for probe, passed in self._told if not probe.mask]
        return Conclusion(
            verdict="found" if findings else "none" if self._complete else "undecided",
            trials=len(self._told),
            baseline=(sum(baseline), len(baseline)),
            causes=causes_of(findings, self._active),
            complete=self._complete,
            effects=[effects.get(factor, UNTESTED) for factor in range(self._factors)],
        )

    def _rethink(self) -> None:
        """Build the belief anew, so that it is the same whenever a factor was excluded."""
        self._belief = None
        self._unproven: list[Finding] = []
        self._complete = self._factors == 0
        if self._active:
            self._belief = Belief(len(self._active), self._rates, self._rng(_BELIEF))
        for probe, passed in self._told:
            self._learn(probe, passed)

    def _learn(self, probe: Probe, passed: bool) -> None:
        if (belief := self._belief) is None:
            return
        belief.observe(self._flags(probe), passed)
        if self._is_sure(belief) and not (self._complete or self._unproven):
            belief.explore(_LAST_LOOK)
        sure = self._is_sure(belief)
        proven = belief.beats_chance(_FALSE_ATTRIBUTION)
        self._unproven = likely_findings(belief, self._certainty) if sure and not proven else []
        self._complete = sure and not self._unproven

    def _is_sure(self, belief: Belief) -> bool:
        measured = len(belief.passed) >= _BASELINE_TRIALS
        return measured and belief.posterior.is_likely(self._certainty)

    def _fixed_mask(self, number: int) -> frozenset[int] | None:
        """The mask for a trial that is run to measure, and not to tell explanations apart."""
        if number < _BASELINE_TRIALS or (self._unproven and number % 2):
            return frozenset()
        if self._unproven:
            return self._unproven[number // 2 % len(self._unproven)].term
        return None

    def _case(self, number: int) -> int:
        """Cases take turns, in a new order each lap, so that a hard one favours no mask."""
        lap, place = divmod(number, self._cases)
        return int(self._rng(_CASES, lap).permutation(self._cases)[place])

    def _flags(self, probe: Probe) -> Flags:
        return np.array([factor in probe.mask for factor in self._active])

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([*stream, self._seed])

    def _require_known(self, factors: frozenset[int]) -> None:
        if unknown := sorted(factors.difference(range(self._factors))):
            raise ValueError(f"there are {self._factors} factors, and {unknown[0]} is not one")
