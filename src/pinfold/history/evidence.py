"""What is derived from stored evals and ablations, for the command line and the report."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pinfold.history import eval_scores
from pinfold.history.eval_scores import Confusion, JudgeScore, LabelScore
from pinfold.history.serialization import NotInJson, RecordResult
from pinfold.records.encoding import Part
from pinfold.records.evals import Case, CriterionResult, Eval, EvalVerdict
from pinfold.records.experiments import Attribution, Effect

_EFFECT_ORDER = ["matters", "harms", "unknown", "idle", "cannot run"]


class EarlierEval(Part):
    eval_id: str
    verdict: EvalVerdict


class EvalResult(RecordResult):
    record: NotInJson[Eval]
    cases: int
    trials: int
    flaky: list[str]
    regressed: list[str]
    improved: list[str]
    results: list[Case]
    earlier: list[EarlierEval]
    meaning: str
    sampled: int
    unfilled: list[str]
    criteria: list[CriterionResult]
    labels: dict[str, LabelScore]
    confusion: list[Confusion]
    judges: list[JudgeScore]


def eval_result(record: Eval, earlier: Sequence[Eval]) -> EvalResult:
    """Summarise an eval. `earlier` holds the evals of the same bundle on the same suite."""
    confusion = eval_scores.confusion(record)
    return EvalResult(
        record=record,
        cases=len(record.cases),
        trials=sum(len(case.passed) + len(case.passed_before) for case in record.cases),
        flaky=[case.id for case in record.cases if len(set(case.passed)) > 1],
        regressed=[case.id for case in record.cases if case_trend(case) == "regressed"],
        improved=[case.id for case in record.cases if case_trend(case) == "improved"],
        results=record.cases,
        earlier=[EarlierEval(eval_id=each.id, verdict=each.verdict) for each in earlier],
        meaning=record.meaning,
        sampled=len(record.sample),
        unfilled=record.unfilled,
        criteria=record.criteria,
        labels=eval_scores.label_scores(confusion),
        confusion=confusion,
        judges=eval_scores.judge_scores(record),
    )


def case_trend(case: Case) -> Literal["improved", "regressed"] | None:
    """How a case's pass rate changed from the release that it was compared with, if it did."""
    change = fmean(case.passed) - fmean(case.passed_before) if case.passed_before else 0
    return "improved" if change > 0 else "regressed" if change < 0 else None


def ranked_effects(record: Attribution) -> list[Effect]:
    return sorted(record.effects, key=lambda each: _EFFECT_ORDER.index(each.state))
