"""The data of a chart, and its axes with round ticks. templates/charts.html draws it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from pinfold.report import formatting

_MOST_GAPS = 5
"""More labels than this would collide on a phone."""
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_TIME_STEPS = [
    *(n * _MINUTE for n in (1, 2, 5, 10, 15, 30)),
    *(n * _HOUR for n in (1, 2, 3, 6, 12)),
    *(n * _DAY for n in (1, 2, 4, 7, 14, 28, 56, 91, 182, 365)),
]


@dataclass(frozen=True)
class Axis:
    """Positions are percentages, so a chart fits any width at one type size."""

    low: float
    high: float
    ticks: dict[float, str]
    title: str = ""

    def x_percent(self, value: float) -> float:
        return round((value - self.low) / (self.high - self.low) * 100, 2)

    def y_percent(self, value: float) -> float:
        return round(100 - self.x_percent(value), 2)


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""
    """A point with a tip is drawn as a dot, or as a cross where it is `bad`."""
    bad: bool = False
    link: str | None = None


class Series(NamedTuple):
    name: str
    points: Sequence[Point]
    tone: Literal["accent", "good", "bad"] = "accent"


class ReleaseMarker(NamedTuple):
    """A vertical line at the moment of a release."""

    x: float
    kind: Literal["promote", "rollback"]
    tip: str
    link: str | None


@dataclass(frozen=True)
class Chart:
    title: str
    measure: str
    x: Axis
    y: Axis
    lines: Sequence[Series]
    marks: Sequence[ReleaseMarker] = ()
    note: str = ""

    @property
    def size(self) -> int:
        return sum(len(line.points) for line in self.lines)


SHARE = Axis(0, 1, {n / 4: formatting.percent(n / 4) for n in range(5)})
DIFFERENCE = Axis(-1, 1, {n / 2: formatting.points(n / 2) for n in range(-2, 3)})


def value_axis(most: float, label: Callable[[float], str]) -> Axis:
    most = most or 1
    step = _round_step(most / 4)
    steps = math.ceil(most / step)
    return Axis(0, steps * step, {n * step: label(n * step) for n in range(steps + 1)})


def count_axis(most: int, title: str) -> Axis:
    most = max(most, 1)
    step = max(int(_round_step(most / _MOST_GAPS)), 1)
    return Axis(0, most, {n: formatting.number(n) for n in range(0, most + 1, step)}, title)


def time_axis(moments: Collection[datetime]) -> Axis:
    """Build an axis whose values are POSIX timestamps."""
    first, last = min(moments).timestamp(), max(moments).timestamp()
    padding = max((last - first) * 0.03, _MINUTE)
    low, high = first - padding, last + padding
    least = (high - low) / _MOST_GAPS
    step = next((each for each in _TIME_STEPS if each >= least), math.ceil(least))

    def formatted(value: float, form: str) -> str:
        return datetime.fromtimestamp(value, UTC).strftime(form)

    def label(value: float) -> str:
        return formatted(value, "%H:%M" if value % _DAY and step < _DAY else date)

    date = "%b %Y" if step > 56 * _DAY else "%-d %b"
    ticks = range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    days = dict.fromkeys(formatted(each, "%-d %b %Y") for each in (first, last))
    return Axis(low, high, {each: label(each) for each in ticks}, f"{' to '.join(days)}, UTC")


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * each for each in (1, 2, 5, 10) if power * each >= least)
