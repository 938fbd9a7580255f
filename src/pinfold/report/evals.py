"""The page of an eval: its verdict, criteria, labels and cases, and how the evidence grew."""

import math
from statistics import fmean
from typing import NamedTuple

from pinfold.history.eval_scores import NO_LABEL, weakest_first
from pinfold.history.evidence import EvalResult, case_trend, eval_result
from pinfold.records.evals import Case, Eval
from pinfold.report import charts
from pinfold.report.charts import Chart, Point, Series
from pinfold.report.rendering import PageLinks, render

MOST_ROWS = 2000
_CASE_ORDER = ["regressed", "missed", "flaky", "improved", "passed"]
_MOST_LABELS = 200
"""Beyond this the labels are likely free text, and a matrix would say nothing."""
_MOST_MISTAKES = 15
_SHADES = 4


class _Cell(NamedTuple):
    column: int
    predicted: str
    results: int
    shade: int
    """From 1 to `_SHADES`, by its share of the row."""


class _Matrix(NamedTuple):
    columns: list[str]
    rows: dict[str, list[_Cell]]
    """By actual label, the cells that are not zero."""


def eval_page(record: Eval, links: PageLinks) -> str:
    cases = [(number, case, _case_label(case)) for number, case in enumerate(record.cases, 1)]
    cases.sort(key=lambda each: _CASE_ORDER.index(each[2]))
    result = eval_result(record, [])
    mistakes = [cell for cell in result.confusion if cell.predicted != cell.actual]
    return render(
        "eval.html",
        links,
        record=record,
        result=result,
        chart=_evidence_chart(record),
        cases=cases[:MOST_ROWS],
        labels=weakest_first(result.labels)[:MOST_ROWS],
        matrix=_matrix(result) if len(result.labels) <= _MOST_LABELS else None,
        mistakes=mistakes[:_MOST_MISTAKES],
        no_label=NO_LABEL,
    )


def _matrix(result: EvalResult) -> _Matrix:
    columns = [*result.labels, *{cell.predicted for cell in result.confusion} & {None}]
    rows: dict[str, list[_Cell]] = {name: [] for name in result.labels}
    for cell in result.confusion:
        shade = math.ceil(_SHADES * cell.count / result.labels[cell.actual].support)
        column = columns.index(cell.predicted)
        rows[cell.actual].append(_Cell(column, cell.predicted or NO_LABEL, cell.count, shade))
    return _Matrix([each or NO_LABEL for each in columns], {k: sorted(v) for k, v in rows.items()})


def _case_label(case: Case) -> str:
    rate = fmean(case.passed)
    return case_trend(case) or ("passed" if rate == 1 else "flaky" if rate else "missed")


def _evidence_chart(record: Eval) -> Chart:
    def progress(side: int) -> list[Point]:
        shares = [0, *(case.evidence[side] for case in record.sample)]
        return [Point(number, share) for number, share in enumerate(shares)]

    lines = [Series("for a pass", progress(0), "good"), Series("for a fail", progress(1), "bad")]
    x = charts.count_axis(len(record.sample), "cases tried")
    rule = "the first line to reach 100% decides"
    if record.exhaustive:
        rule = "a line that is at 100% after the last case decides"
    title = "Evidence on the overall pass rate" if record.criteria else "Evidence"
    return Chart(title, rule, x, charts.SHARE, lines)
