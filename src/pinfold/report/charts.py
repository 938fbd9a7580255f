"""The data of a chart. templates/charts.html draws it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pinfold.report.axes import Axis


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
