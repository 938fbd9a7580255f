"""The search for causes, which hands out probes and is told how they went."""

from dataclasses import dataclass

import numpy as np

from pinfold.stats.attribution.belief import Belief, Finding
from pinfold.stats.attribution.bits import Flags
from pinfold.stats.attribution.conclusion import Conclusion, causes_of, effects_of, likely_findings
from pinfold.stats.attribution.design import Design
from pinfold.stats.attribution.effects import UNTESTED, Tally
from pinfold.stats.attribution.rates import Rates

_FEWEST_BASELINE, _MOST_BASELINE = 3, 16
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
    stops when one account of them is all but certain, or after `budget` trials.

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
    ) -> None:
        if min(factors, seed, budget) < 0 or cases < 1:
            raise ValueError("a search needs a case, and no negative factors, seed or budget")
        if not 0 < smallest <= 0.9:
            raise ValueError(f"the smallest effect must be above 0 and at most 0.9, not {smallest}")
        self._factors, self._cases, self._seed, self._budget = factors, cases, seed, budget
        self._rates = Rates(smallest, helpful)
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
        design = Design(self._belief, self._rng(_DESIGN, begun))
        for probe in self._awaited:
            design.expect(self._flags(probe))
        owed = self._baseline_owed() - sum(not probe.mask for probe in self._awaited)
        probes: list[Probe] = []
        for number in range(begun, min(begun + n, self._budget)):
            places = () if len(probes) < owed else np.flatnonzero(design.best_mask())
            probes.append(Probe(frozenset(self._active[i] for i in places), self._case(number)))
            design.expect(self._flags(probes[-1]))
        self._awaited += probes
        return probes

    def tell(self, probe: Probe, passed: bool) -> None:
        """Report a trial. Tell a wave in the order asked: failures may finish sooner or later."""
        self._require_known(probe.mask)
        if probe in self._awaited:
            self._awaited.remove(probe)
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
            if self._belief.p_value <= _FALSE_ATTRIBUTION:
                findings = likely_findings(self._belief, self._certainty())
            measured = effects_of(self._belief, findings, self._complete)
            effects = dict(zip(self._active, measured, strict=True))
        return Conclusion(
            verdict="found" if findings else "none" if self._complete else "undecided",
            trials=len(self._told),
            baseline=self._baseline(),
            causes=causes_of(findings, self._active),
            complete=self._complete,
            effects=[effects.get(factor, UNTESTED) for factor in range(self._factors)],
        )

    def _rethink(self) -> None:
        """Build the belief anew, so that it is the same whenever a factor was excluded."""
        self._belief = None
        self._complete = self._factors == 0
        if self._active:
            self._belief = Belief(len(self._active), self._rates, self._rng(_BELIEF))
        told, self._told = self._told, []
        for probe, passed in told:
            self._learn(probe, passed)

    def _learn(self, probe: Probe, passed: bool) -> None:
        self._told.append((probe, passed))
        if (belief := self._belief) is None:
            return
        belief.observe(self._flags(probe), passed)
        if self._is_settled(belief) and not self._complete:
            belief.explore(_LAST_LOOK)
        self._complete = self._is_settled(belief)

    def _is_settled(self, belief: Belief) -> bool:
        if self._baseline_owed() > 0:
            return False
        account = belief.posterior.favourite(self._certainty())
        return account is not None and (not account or belief.p_value <= _FALSE_ATTRIBUTION)

    def _certainty(self) -> float:
        """A long search has had more chances to be misled, and a few more trials cost it little."""
        return float(np.interp(len(self._told), (40, 100), (0.96, 0.99)))

    def _baseline(self) -> Tally:
        outcomes = [passed for probe, passed in self._told if not probe.mask]
        return sum(outcomes), len(outcomes)

    def _baseline_owed(self) -> int:
        """A shaky baseline, with a failure in every four trials, is measured for longer."""
        passes, trials = self._baseline()
        wanted = 4 * (trials - passes) + 1
        return min(max(wanted, _FEWEST_BASELINE), _MOST_BASELINE) - trials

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
