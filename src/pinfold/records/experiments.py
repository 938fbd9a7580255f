"""The stored records of ablations, bisections and shadows."""

from typing import Literal

from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence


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
