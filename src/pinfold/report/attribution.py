"""The page of an ablation or a bisection: what was found, and how the evidence grew."""

from collections.abc import Sequence
from itertools import accumulate

from pinfold.history.evidence import ranked_effects
from pinfold.records.experiments import SMALLEST_EFFECT, Attribution, Probe
from pinfold.report import charts
from pinfold.report.charts import Chart, Point, Series
from pinfold.report.rendering import PageLinks, render

MOST_ROWS = 2000


def attribution_page(record: Attribution, links: PageLinks) -> str:
    record = record.as_shown()
    tables = {"effects": ranked_effects(record), "probes": record.probes[:MOST_ROWS]}
    chart, smallest = _pass_rate_chart(record), f"{SMALLEST_EFFECT * 100:.0f} points"
    return render(
        "attribution.html", links, record=record, chart=chart, smallest=smallest, **tables
    )


def _pass_rate_chart(record: Attribution) -> Chart:
    def has_cause(probe: Probe) -> bool:
        return any(
            (all if cause.relation == "all" else any)(f in probe.factors for f in cause.factors)
            for cause in record.causes
        )

    harmed, others = (
        _running_rate([(n, p) for n, p in enumerate(record.probes, 1) if has_cause(p) == wanted])
        for wanted in (True, False)
    )
    lines = [
        Series("the other trials" if harmed else "all trials", others, "good"),
        Series("with a cause changed", harmed, "bad"),
    ]
    x = charts.count_axis(len(record.probes), "trials")
    drawn = [line for line in lines if line.points]
    return Chart("Pass rate so far", "after each trial", x, charts.SHARE, drawn)


def _running_rate(numbered: Sequence[tuple[int, Probe]]) -> list[Point]:
    passes = list(accumulate(probe.passed for _, probe in numbered))
    return [Point(number, passes[n] / (n + 1)) for n, (number, _) in enumerate(numbered)]
