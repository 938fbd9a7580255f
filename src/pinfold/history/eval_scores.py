"""Precision, recall and the confusion matrix of an eval, and how its judges compare with people."""

from collections import Counter, defaultdict

from pinfold.records.encoding import Part
from pinfold.records.evals import Eval, Judgement

NO_LABEL = "(no label)"
"""Shown as the prediction of a result that was not accepted, or has none."""


class Confusion(Part):
    """A cell of the confusion matrix that is not zero."""

    actual: str
    predicted: str | None
    count: int


class LabelScore(Part):
    precision: float | None
    """None where the label was never predicted."""
    recall: float | None
    """None where no case has it."""
    support: int
    predicted: int


class JudgeScore(Part):
    expectation: str
    verdicts: int
    held: int
    labelled: int
    """The verdicts on cases that have a person's answer."""
    agreement: float | None
    too_lenient: int
    """The judge said yes, and the person no."""
    too_strict: int


def confusion(record: Eval) -> list[Confusion]:
    """Largest first. Cases drawn for a criterion are left out: they would skew the precision."""
    counts = Counter((x.actual, x.predicted) for case in record.sample for x in case.labels)
    cells = [Confusion(actual=a, predicted=p, count=count) for (a, p), count in counts.items()]
    return sorted(cells, key=lambda cell: (-cell.count, cell.actual, cell.predicted or ""))


def label_scores(cells: list[Confusion]) -> dict[str, LabelScore]:
    support, predicted, right = Counter[str](), Counter[str](), Counter[str]()
    for cell in cells:
        support[cell.actual] += cell.count
        right[cell.actual] += cell.count * (cell.predicted == cell.actual)
        if cell.predicted is not None:
            predicted[cell.predicted] += cell.count
    return {
        label: LabelScore(
            precision=_share(right[label], predicted[label]),
            recall=_share(right[label], support[label]),
            support=support[label],
            predicted=predicted[label],
        )
        for label in sorted(support | predicted)
    }


def weakest_first(scores: dict[str, LabelScore]) -> list[str]:
    def f1(label: str) -> float:
        score = scores[label]
        return 2 * (score.recall or 0) * score.support / (score.support + score.predicted)

    return sorted(scores, key=lambda label: (f1(label), -scores[label].support))


def judge_scores(record: Eval) -> list[JudgeScore]:
    found = defaultdict[str, list[Judgement]](list)
    for each in (each for case in record.cases for each in case.judgements):
        found[each.expectation].append(each)
    return [_judge_score(name, judgements) for name, judgements in found.items()]


def _judge_score(name: str, judgements: list[Judgement]) -> JudgeScore:
    pairs = Counter((each.holds, each.human) for each in judgements if each.human is not None)
    return JudgeScore(
        expectation=name,
        verdicts=len(judgements),
        held=sum(each.holds for each in judgements),
        labelled=pairs.total(),
        agreement=_share(pairs[True, True] + pairs[False, False], pairs.total()),
        too_lenient=pairs[True, False],
        too_strict=pairs[False, True],
    )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
