"""The overview: each flow over time, its channels, its evidence and its runs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from pinfold.history import shares
from pinfold.history.shares import FieldShares, RunShares
from pinfold.progress import counted
from pinfold.records.evals import Eval
from pinfold.records.experiments import Attribution
from pinfold.records.impacts import Impact
from pinfold.records.releases import Release
from pinfold.records.runs import End, Start
from pinfold.report import charts, rendering
from pinfold.report.charts import Axis, Chart, Point, ReleaseMarker, Series
from pinfold.report.formatting import (
    duration,
    money,
    money_tick,
    percent,
    time_tick,
    truncate,
    utc_time,
)
from pinfold.report.rendering import PageLinks
from pinfold.store import Store, channels, evidence, runs
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run

LISTED_RUNS = 500
_VALUES_DRAWN = 4


@dataclass(frozen=True)
class OverviewData:
    """What the overview shows, each kind newest first."""

    runs: list[Run]
    has_older_runs: bool
    unreadable: list[str]
    releases: list[Release]
    evals: list[Eval]
    attributions: list[Attribution]
    plans: list[Impact]


def read_overview(store: Store, limit: int) -> OverviewData:
    ids = list(islice(runs.newest(store), limit + 1))
    loaded = in_parallel(partial(runs.load_unless_damaged, store), ids[:limit])
    return OverviewData(
        runs=[run for run in loaded if run],
        has_older_runs=len(ids) > limit,
        unreadable=[run_id for run_id, run in zip(ids, loaded, strict=False) if not run],
        releases=sorted(channels.all_releases(store), key=lambda each: each.at, reverse=True),
        evals=evidence.list_all(store, Eval),
        attributions=evidence.list_all(store, Attribution),
        plans=evidence.list_all(store, Impact),
    )


@dataclass(frozen=True)
class _FlowSection:
    name: str
    runs: list[Run]
    """Without reruns, forks and restatements, which say nothing about how the flow fares."""
    releases: list[Release]

    @property
    def channels(self) -> list[list[Release]]:
        ordered = sorted(self.releases, key=lambda each: (each.channel, -each.number))
        return [list(moves) for _, moves in groupby(ordered, lambda each: each.channel)]


def overview_page(history: OverviewData, links: PageLinks) -> str:
    names = {run.plan.flow for run in history.runs} | {each.flow for each in history.releases}
    flows = [
        _FlowSection(
            name,
            [run for run in history.runs if run.plan.flow == name and shares.is_sample(run)],
            [each for each in history.releases if each.flow == name],
        )
        for name in sorted(names)
    ]
    drawn = {flow.name: list(_charts(flow, history, links)) for flow in flows if flow.runs}
    return rendering.render("overview.html", links, history=history, flows=flows, charts=drawn)


def _pass_rate(start: Start, end: End) -> float:
    return end.counts.accepted / end.counts.total


def _cost(start: Start, end: End) -> float | None:
    return None if end.usage.cost is None else end.usage.cost / start.plan.input.items * 1000


def _latency(start: Start, end: End) -> float | None:
    seconds = max((end.ended_at - start.started_at).total_seconds(), 0)
    # The last attempt of a retried or resumed run did only part of the work.
    return None if start.attempt > 1 else seconds / start.plan.input.items


class _Metric(NamedTuple):
    title: str
    unit: str
    value: Callable[[Start, End], float | None]
    format: Callable[[float], str]
    format_tick: Callable[[float], str] | None
    """None for a share, whose axis is fixed."""
    unknown_with: str | None = None


_METRICS = [
    _Metric("Pass rate", "share of items accepted", _pass_rate, percent, None),
    _Metric("Cost", "for 1,000 items", _cost, money, money_tick, "no known price"),
    _Metric("Latency", "run time for each item", _latency, duration, time_tick, "several attempts"),
]


def _charts(flow: _FlowSection, history: OverviewData, links: PageLinks) -> Iterator[Chart]:
    since = history.runs[-1].start.started_at
    releases = [each for each in flow.releases if each.at >= since or not history.has_older_runs]
    x = charts.time_axis([run.start.started_at for run in flow.runs] + [r.at for r in releases])
    markers = [_release_marker(each, links) for each in reversed(releases)]
    for metric in _METRICS:
        points = list(_points(reversed(flow.runs), metric, links))
        highest = max((point.y for point in points), default=0)
        y = charts.value_axis(highest, metric.format_tick) if metric.format_tick else charts.SHARE
        absent = len(flow.runs) - len(points)
        why = f"no results or {metric.unknown_with}" if metric.unknown_with else "no results"
        note = f"Not drawn: {counted(absent, 'run')} with {why}." if absent else ""
        yield Chart(metric.title, metric.unit, x, y, [Series(metric.title, points)], markers, note)
    yield from _share_charts(flow.runs, x, markers, links)


def _share_charts(
    newest_first: list[Run], x: Axis, markers: list[ReleaseMarker], links: PageLinks
) -> Iterator[Chart]:
    """For each enumerated field, a chart of each of its most notable values."""
    counted_runs = list(shares.ShareReader().over_time(newest_first))[::-1]
    for key in shares.pooled(each for run in counted_runs for each in run.fields):
        series = [(run, found) for run in counted_runs if (found := run.of(key))]
        values = shares.most_notable([found for _, found in series])
        if len(values) == 2 and all(sum(x.counts.values()) == x.outputs for _, x in series):
            values.pop()  # Its chart would be the other's, upside down.
        left_out = {
            counted(absent := len(newest_first) - len(series), "run") + " with no counts": absent,
            counted(others := len(values[_VALUES_DRAWN:]), "other value"): others,
        }
        missing = " and ".join(text for text, number in left_out.items() if number)
        note = f"Not drawn: {missing}." if missing else ""
        for value in values[:_VALUES_DRAWN]:
            points = [_share_point(run, found, value, links) for run, found in series]
            title, line = truncate(value, 60), Series(value, points)
            yield Chart(title, f"share of {key}", x, charts.SHARE, [line], markers, note)


def _share_point(run: RunShares, field: FieldShares, value: str, links: PageLinks) -> Point:
    share, started = field.share(value), run.started_at
    tip = f"{percent(share)} of {field.outputs:,}: run {run.run_id[:8]}, {utc_time(started)}"
    return Point(started.timestamp(), share, tip, link=links.to("run", run.run_id))


def _points(runs: Iterable[Run], metric: _Metric, links: PageLinks) -> Iterator[Point]:
    for run in runs:
        value = (
            metric.value(run.start, run.end)
            if run.end and run.end.counts.total and not run.end.waiting
            else None
        )
        if value is not None:
            started = run.start.started_at
            tip = f"{metric.format(value)}: run {run.id[:8]}, {utc_time(started)}"
            link = links.to("run", run.id)
            yield Point(started.timestamp(), value, tip, bad=run.status == "failed", link=link)


def _release_marker(release: Release, links: PageLinks) -> ReleaseMarker:
    tip = f"{release.channel} {release.number}: {release.kind} to {release.bundle_id[:12]}"
    link = links.to("release", rendering.release_id(release))
    tips = filter(None, [tip, utc_time(release.at), release.reason])
    return ReleaseMarker(release.at.timestamp(), release.kind, "\n".join(tips), link)
