"""The stored records of evals, diagnoses, ablations, bisections and shadows."""

from datetime import datetime
from typing import Literal

from pinfold.records.encoding import Part, Record, Sha256
from pinfold.records.recording import OmittedIfZero, Usage

EvalVerdict = Literal["pass", "fail", "undecided"]
DiagnosisVerdict = Literal["transient", "environment", "input", "release", "undecided"]


class Evidence(Record):
    id: str
    flow: str
    bundle_id: Sha256
    at: datetime
    by: str
    usage: Usage = Usage()


class Case(Part):
    id: str
    passed: list[bool]
    reasons: list[str]
    runs: list[str]
    passed_before: list[bool] = []
    """Whether each trial passed on the release that it is compared with."""
    evidence: tuple[float, float]
    """How near a pass, and how near a fail, the eval was after this case."""


class Eval(Evidence):
    commit: str | None
    dirty: bool
    suite: str
    """The digest of the cases and of all that judges them."""
    seed: int
    threshold: float
    target: float
    against: Sha256 | None = None
    margin: float | None = None
    verdict: EvalVerdict = "undecided"
    reason: str | None = None
    """Why it stopped without a verdict."""
    exit_status: int = 3
    pass_rate: float | None = None
    interval: tuple[float, float] = (0, 1)
    """The 95% interval of the pass rate, or in a comparison, of the difference."""
    pass_all_trials: float | None = None
    """pass^k, where each case had k trials."""
    cases: list[Case] = []
    groups: OmittedIfZero = 0
    """Where the flow groups the suite's rows, how many cases they made."""

    @property
    def meaning(self) -> str:
        """What the verdict means, which is not always what its name suggests."""
        if self.verdict == "undecided":
            return self.reason or ""
        if self.margin:
            within = f"it is less than {self.margin * 100:g} points worse than the release"
            return within if self.verdict == "pass" else "it is worse than the release"
        if self.verdict == "pass":
            return f"the pass rate is above the threshold of {self.threshold * 100:g}%"
        return f"the pass rate is below the target of {self.target * 100:g}%"


class TrialSummary(Part):
    trials: int = 0
    passed: int = 0
    reasons: list[str] = []


class Diagnosis(Evidence):
    run_id: str
    attempt: int
    known_good: Sha256 | None
    verdict: DiagnosisVerdict
    finding: str
    same: TrialSummary = TrialSummary()
    """The failed items, on the run's own bundle."""
    good: TrialSummary = TrialSummary()
    """The failed items, on the last known-good bundle."""
    control: TrialSummary = TrialSummary()
    """Items that passed before, on the run's own bundle."""
    drift: list[str] = []
    new_rules: list[str] = []
    """Not empty where rules that the known-good bundle lacks caused every new failure."""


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
