"""The stored record of a diagnosis."""

from typing import Annotated, Literal

from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence
from pinfold.records.runs import OMITTED_IF_NONE

DiagnosisVerdict = Literal["transient", "environment", "input", "release", "undecided", "unchanged"]
"""`unchanged` ends a check of outputs that no shift in production had prompted."""


class TrialSummary(Part):
    trials: int = 0
    passed: int = 0
    reasons: list[str] = []


class MeasuredShift(Part):
    """The change in a share between two answers to the same items."""

    pairs: int
    estimate: float
    interval: tuple[float, float]

    def exceeds(self, limit: float) -> bool:
        return self.interval[0] > limit or self.interval[1] < -limit


class ValueShift(Part):
    step: str
    field: str
    values: list[str]
    """One value, or many that rose a little each and are counted together."""
    before: tuple[int, int]
    """How many of how many outputs had it in production, under the known-good release."""
    now: tuple[int, int]
    max_shift: float | None
    """The limit that the release was held to."""
    by_release: MeasuredShift
    """The live bundle against the known-good one, both asked afresh."""
    by_model: MeasuredShift | None = None
    """The known-good bundle asked afresh, against its own recordings."""

    @property
    def breaks_limit(self) -> bool:
        return self.max_shift is not None and self.by_release.exceeds(self.max_shift)


class ShiftEvidence(Part):
    """What fresh trials said of a shift in a release's outputs."""

    channel: str
    release: int
    runs: list[str]
    """The runs whose items were tried, oldest first."""
    items: int
    values: list[ValueShift]
    """The one that matters most comes first."""
    state: Literal["settled", "open", "interrupted"]
    """One that is `open` wants more items, and one that was `interrupted` a working service."""

    @property
    def breaks_limit(self) -> bool:
        return any(each.breaks_limit for each in self.values)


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
    shift: Annotated[ShiftEvidence | None, OMITTED_IF_NONE] = None
    """Where it is about outputs, not failures. Then `run_id` is the last of its runs."""
