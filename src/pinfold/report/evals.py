"""The page of an eval: its verdict, its cases, and how the evidence grew."""

from statistics import fmean

from pinfold.history.evidence import case_trend
from pinfold.records.evals import Case, Eval
from pinfold.report import charts
from pinfold.report.charts import Chart, Point, Series
from pinfold.report.rendering import PageLinks, render

MOST_ROWS = 2000
_CASE_ORDER = ["regressed", "missed", "flaky", "improved", "passed"]


def eval_page(record: Eval, links: PageLinks) -> str:
    cases = [(number, case, _case_label(case)) for number, case in enumerate(record.cases, 1)]
    cases.sort(key=lambda each: _CASE_ORDER.index(each[2]))
    chart = _evidence_chart(record)
    return render("eval.html", links, record=record, chart=chart, cases=cases[:MOST_ROWS])


def _case_label(case: Case) -> str:
    rate = fmean(case.passed)
    return case_trend(case) or ("passed" if rate == 1 else "flaky" if rate else "missed")


def _evidence_chart(record: Eval) -> Chart:
    def progress(side: int) -> list[Point]:
        shares = [0, *(case.evidence[side] for case in record.cases)]
        return [Point(number, share) for number, share in enumerate(shares)]

    lines = [Series("for a pass", progress(0), "good"), Series("for a fail", progress(1), "bad")]
    x = charts.count_axis(len(record.cases), "cases tried")
    return Chart("Evidence", "the first line to reach 100% decides", x, charts.SHARE, lines)
