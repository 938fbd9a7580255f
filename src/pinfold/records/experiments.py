"""The stored records of ablations, bisections and shadows."""

from typing import Literal, Self

from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence

SMALLEST_EFFECT = 0.3
"""The smallest change in a pass rate that an ablation or a bisection searches for."""


class Probe(Part):
    factors: list[str]
    case: str
    passed: bool
    run_id: str


class Cause(Part):
    factors: list[str]
    relation: Literal["any", "all"]


class Effect(Part):
    factor: str
    state: Literal["matters", "harms", "idle", "unknown", "cannot run"]
    effect: float | None = None
    interval: tuple[float, float] | None = None
    bound: float | None = None
    """An idle factor has no effect above this."""
    tokens: int | None = None
    """The estimated tokens that a prompt section costs on each call."""
    detail: str = ""

    def as_shown(self) -> Self:
        """An ablation's effect, `unknown` where an earlier release stored a wide bound as idle."""
        bound = max(map(abs, self.interval or (1,)))
        if self.state == "idle" and bound > SMALLEST_EFFECT:
            return self.model_copy(update={"state": "unknown", "bound": None})
        return self


class Attribution(Evidence):
    kind: Literal["ablate", "bisect"]
    good: Sha256 | None = None
    """A bisection's good bundle. `bundle_id` is the bad one."""
    run_id: str | None = None
    seed: int
    verdict: Literal["found", "none", "undecided"]
    complete: bool
    baseline: tuple[int, int]
    """Passes and trials with nothing changed."""
    causes: list[Cause]
    effects: list[Effect]
    probes: list[Probe]
    other_trials: int = 0
    """Trials not used as evidence: they screened cases, isolated a crash, or met an outage."""
    stopped: str | None = None
    """The outage that ended it early."""

    @property
    def trials(self) -> int:
        return len(self.probes) + self.other_trials

    @property
    def unsettled(self) -> list[Effect]:
        """The effects that are unknown only for want of trials."""
        return [each for each in self.effects if each.state == "unknown" and each.interval]

    def as_shown(self) -> Self:
        """The record as it is to be read. The stored one must keep its bytes."""
        return self.model_copy(update={"effects": [each.as_shown() for each in self.effects]})


class ShadowPair(Part):
    factor: str
    item: str
    unchanged_agrees: bool
    perturbed_agrees: bool
    """Whether each of two fresh trials gave the real run's result."""


class Shadow(Evidence):
    run_id: str
    seed: int
    pairs: list[ShadowPair]
