"""The stored record of an eval."""

from typing import Literal

from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence
from pinfold.records.recording import OmittedIfZero

EvalVerdict = Literal["pass", "fail", "undecided"]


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
