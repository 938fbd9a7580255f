"""The pages of evals, ablations and bisections: what was found, and how the evidence grew."""

from collections.abc import Sequence
from statistics import fmean

from pinfold.records.experiments import Attribution, Case, Eval, Probe
from pinfold.report import axes, pages
from pinfold.report.charts import Chart, Line, Point
from pinfold.report.pages import Place

MOST_ROWS = 2000
_STATES = ["matters", "harms", "unknown", "idle", "cannot run"]
_FINDINGS = ["regressed", "missed", "flaky", "improved", "passed"]


def eval_page(record: Eval, place: Place) -> str:
    cases = [(number, case, _finding(case)) for number, case in enumerate(record.cases, 1)]
    cases.sort(key=lambda each: _FINDINGS.index(each[2]))
    return pages.render(
        "eval.html", place, record=record, chart=_race(record), cases=cases[:MOST_ROWS]
    )


def _finding(case: Case) -> str:
    rate = fmean(case.passed)
    if case.passed_before and rate != (before := fmean(case.passed_before)):
        return "improved" if rate > before else "regressed"
    return "passed" if rate == 1 else "flaky" if rate else "missed"


def _race(record: Eval) -> Chart:
    def towards(side: int) -> list[Point]:
        nearness = [0, *(case.evidence[side] for case in record.cases)]
        return [Point(number, share) for number, share in enumerate(nearness)]

    return Chart(
        "Evidence",
        "the first line to reach 100% decides",
        axes.counting(len(record.cases), "cases tried"),
        axes.SHARE,
        [Line("for a pass", towards(0), "good"), Line("for a fail", towards(1), "bad")],
    )


def attribution_page(record: Attribution, place: Place) -> str:
    return pages.render(
        "attribution.html",
        place,
        record=record,
        effects=sorted(record.effects, key=lambda each: _STATES.index(each.state)),
        chart=_divergence(record),
        probes=record.probes[:MOST_ROWS],
    )


def _divergence(record: Attribution) -> Chart:
    def meets_a_cause(probe: Probe) -> bool:
        return any(
            (all if cause.relation == "all" else any)(f in probe.factors for f in cause.factors)
            for cause in record.causes
        )

    harmed, others = (
        _running_rate([(n, p) for n, p in enumerate(record.probes, 1) if meets_a_cause(p) == meets])
        for meets in (True, False)
    )
    lines = [
        Line("the other trials" if harmed else "all trials", others, "good"),
        Line("with a cause changed", harmed, "bad"),
    ]
    return Chart(
        "Pass rate so far",
        "after each trial",
        axes.counting(len(record.probes), "trials"),
        axes.SHARE,
        [line for line in lines if line.points],
    )


def _running_rate(numbered: Sequence[tuple[int, Probe]]) -> list[Point]:
    points, passes = [], 0
    for tried, (number, probe) in enumerate(numbered, 1):
        passes += probe.passed
        points.append(Point(number, passes / tried))
    return points
