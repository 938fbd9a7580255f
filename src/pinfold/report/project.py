"""The overview: each flow over time, its channels, its evidence and its runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Self

from pinfold.progress import counted
from pinfold.records.experiments import Attribution, Eval
from pinfold.records.releases import Release
from pinfold.report import axes, figures, pages
from pinfold.report.charts import Chart, Line, Mark, Point
from pinfold.report.pages import Place
from pinfold.store import Store, channels, evidence, runs
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run

LISTED_RUNS = 500


@dataclass(frozen=True)
class History:
    """What the store holds, each kind newest first. It is read from headers alone."""

    runs: list[Run]
    has_older_runs: bool
    unreadable: list[str]
    releases: list[Release]
    evals: list[Eval]
    attributions: list[Attribution]

    @classmethod
    def read(cls, store: Store, most: int) -> Self:
        ids = list(islice(runs.newest(store), most + 1))
        loaded = in_parallel(partial(runs.load_unless_damaged, store), ids[:most])
        return cls(
            runs=[run for run in loaded if run],
            has_older_runs=len(ids) > most,
            unreadable=[run_id for run_id, run in zip(ids, loaded, strict=False) if not run],
            releases=sorted(channels.every_release(store), key=lambda each: each.at, reverse=True),
            evals=evidence.every(store, Eval),
            attributions=evidence.every(store, Attribution),
        )


@dataclass(frozen=True)
class _Flow:
    name: str
    runs: list[Run]
    """Leaving out reruns and forks, which say nothing about how the flow fares."""
    releases: list[Release]

    @property
    def channels(self) -> list[list[Release]]:
        ordered = sorted(self.releases, key=lambda each: (each.channel, -each.number))
        return [list(moves) for _, moves in groupby(ordered, lambda each: each.channel)]


def page(history: History, place: Place) -> str:
    names = {run.plan.flow for run in history.runs} | {each.flow for each in history.releases}
    flows = [
        _Flow(
            name,
            [run for run in history.runs if (run.plan.flow, run.plan.purpose) == (name, "run")],
            [each for each in history.releases if each.flow == name],
        )
        for name in sorted(names)
    ]
    charts = {flow.name: _charts(flow, history, place) for flow in flows if flow.runs}
    return pages.render("project.html", place, history=history, flows=flows, charts=charts)


def _pass_rate(run: Run) -> float | None:
    counts = run.end.counts if run.end else None
    return counts.accepted / counts.total if counts and counts.total else None


def _cost(run: Run) -> float | None:
    if not run.end or not run.end.counts.total or run.end.usage.cost is None:
        return None
    return run.end.usage.cost / run.end.counts.total * 1000


def _latency(run: Run) -> float | None:
    # The last attempt of a retried or resumed run did only part of the work.
    if not run.end or not run.end.counts.total or run.start.attempt > 1:
        return None
    return max((run.end.ended_at - run.start.started_at).total_seconds(), 0) / run.end.counts.total


def _charts(flow: _Flow, history: History, place: Place) -> list[Chart]:
    since = history.runs[-1].start.started_at
    releases = [each for each in flow.releases if each.at >= since or not history.has_older_runs]
    time = axes.of_time([run.start.started_at for run in flow.runs] + [r.at for r in releases])
    marks = [_mark(each, place) for each in reversed(releases)]

    def chart(
        title: str,
        measure: str,
        value_of: Callable[[Run], float | None],
        written: Callable[[float], str],
        axis: Callable[[float], axes.Axis],
        lacking: str,
    ) -> Chart:
        points = _points(flow.runs, value_of, written, place)
        y = axis(max((point.y for point in points), default=0))
        absent = len(flow.runs) - len(points)
        note = f"Not drawn: {counted(absent, 'run')} {lacking}." if absent else ""
        return Chart(title, measure, time, y, [Line(title, points)], marks, note)

    return [
        chart(
            "Pass rate",
            "share of items accepted",
            _pass_rate,
            figures.percent,
            lambda _: axes.SHARE,
            "with no results",
        ),
        chart(
            "Cost",
            "for 1,000 items",
            _cost,
            figures.money,
            partial(axes.from_zero, label=figures.round_money),
            "with no results or no known price",
        ),
        chart(
            "Latency",
            "run time for each item",
            _latency,
            figures.duration,
            partial(axes.from_zero, label=figures.round_duration),
            "with no results or several attempts",
        ),
    ]


def _points(
    newest_first: Sequence[Run],
    value_of: Callable[[Run], float | None],
    written: Callable[[float], str],
    place: Place,
) -> list[Point]:
    return [
        Point(
            run.start.started_at.timestamp(),
            value,
            f"{written(value)}: run {run.id[:8]}, {figures.when(run.start.started_at)}",
            bad=run.status == "failed",
            link=place.link("run", run.id),
        )
        for run in reversed(newest_first)
        if (value := value_of(run)) is not None
    ]


def _mark(release: Release, place: Place) -> Mark:
    tip = f"{release.channel} {release.number}: {release.kind} to {release.bundle_id[:12]}"
    link = place.link("release", pages.release_id(release))
    tips = filter(None, [tip, figures.when(release.at), release.reason])
    return Mark(release.at.timestamp(), release.kind, "\n".join(tips), link)
