"""The stored record of an eval."""

import operator
from typing import Annotated, Literal

from pydantic import Field

from pinfold.progress import counted
from pinfold.records.encoding import Part, Sha256
from pinfold.records.evidence import Evidence
from pinfold.records.recording import OmittedIfZero, Usage
from pinfold.records.runs import OMITTED_IF_NONE, OmittedIfFalse

EvalVerdict = Literal["pass", "fail", "undecided"]

RAN_OUT = "the cases ran out"
_OMITTED_IF_EMPTY = Field(exclude_if=operator.not_)


class LabelPair(Part):
    actual: str
    predicted: str | None
    """None where the result was not accepted, or has no label."""


class Judgement(Part):
    """What a model judge made of one trial of a case."""

    expectation: str
    holds: bool
    human: Annotated[bool | None, OMITTED_IF_NONE] = None
    """The person's answer, where the case has one."""
    run_id: str


class Case(Part):
    id: str
    passed: list[bool]
    reasons: list[str]
    runs: list[str]
    passed_before: list[bool] = []
    """Whether each trial passed on the release that it is compared with."""
    evidence: tuple[float, float]
    """How near a pass, and how near a fail, the eval was after this case."""
    criteria: Annotated[list[str], _OMITTED_IF_EMPTY] = []
    """Those that select it."""
    labels: Annotated[list[LabelPair], _OMITTED_IF_EMPTY] = []
    """Of its first trial, one for each result."""
    judgements: Annotated[list[Judgement], _OMITTED_IF_EMPTY] = []


class CriterionResult(Part):
    name: str
    verdict: EvalVerdict
    cases: int
    """How many were counted."""
    selected: int
    """How many of the suite's cases it selects, unfilled ones included."""
    pass_rate: float | None
    interval: tuple[float, float]
    threshold: float | None
    target: float | None
    """Both are None where every case must pass."""
    unfilled: OmittedIfZero = 0

    @property
    def meaning(self) -> str:
        if self.verdict != "undecided":
            return _standard(self.verdict, self.threshold, self.target)
        if not self.selected:
            return "it selects no case"
        if self.cases + self.unfilled < self.selected:
            return "the eval ended first"
        if self.unfilled:
            return f"{self.unfilled:,} of its cases must be filled in"
        return f"it needs more cases than its {self.cases:,}"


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
    exhaustive: OmittedIfFalse = False
    """It was to try every case, and to decide only then."""
    criteria: Annotated[list[CriterionResult], _OMITTED_IF_EMPTY] = []
    overall: Annotated[EvalVerdict | None, OMITTED_IF_NONE] = None
    """Where there are criteria, the verdict on the pass rate alone."""
    sampled: Annotated[int | None, OMITTED_IF_NONE] = None
    """Where there are criteria, how many of the first `cases` are the `sample`."""
    unfilled: Annotated[list[str], _OMITTED_IF_EMPTY] = []
    """The cases that were left out, since nobody has filled in what they expect."""
    judge_usage: Annotated[Usage | None, OMITTED_IF_NONE] = None
    """The model judges' part of `usage`."""

    @property
    def sample(self) -> list[Case]:
        """The cases that stand for the whole suite, without those drawn only for a criterion."""
        return self.cases[: self.sampled]

    @property
    def sample_caveat(self) -> str:
        """Why figures from the `sample` are rough, unless it is the whole suite."""
        ran_out = self.reason == RAN_OUT and self.overall in (None, "undecided")
        if ran_out or (self.exhaustive and self.reason in (None, RAN_OUT)):
            return ""
        sample = counted(len(self.sample), "case")
        return f"These are from a sample of {sample}, and so rough. To try every case: --all"

    @property
    def meaning(self) -> str:
        """What the verdict means, which is not always what its name suggests."""
        if self.verdict == "pass":
            return self._overall_meaning + (", and every criterion passes" if self.criteria else "")
        if self.verdict == "undecided" and self.reason != RAN_OUT:
            return self.reason or ""
        word = "failed" if self.verdict == "fail" else "is undecided"
        causes = [self._overall_meaning] if self.overall in (None, self.verdict) else []
        causes += [
            f"the criterion {each.name} {word} ({each.meaning})"
            for each in self.criteria
            if each.verdict == self.verdict
        ]
        return "; ".join(causes)

    @property
    def _overall_meaning(self) -> str:
        if self.verdict == "undecided":
            return RAN_OUT
        if self.margin:
            within = f"it is less than {self.margin * 100:g} points worse than the release"
            return within if self.verdict == "pass" else "it is worse than the release"
        return _standard(self.verdict, self.threshold, self.target)


def _standard(verdict: EvalVerdict, threshold: float | None, target: float | None) -> str:
    if threshold is None or target is None:
        return "every case passed" if verdict == "pass" else "not every case passed"
    if verdict == "pass":
        return f"the pass rate is above the threshold of {threshold * 100:g}%"
    return f"the pass rate is below the target of {target * 100:g}%"
