"""The stored record of a diagnosis."""

from typing import Literal

from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence

DiagnosisVerdict = Literal["transient", "environment", "input", "release", "undecided"]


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
