"""Choosing runs by flow, channel and time."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from pinfold.errors import UsageError
from pinfold.records.encoding import now

Since = str | date | timedelta
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class RunFilter:
    flow: str | None = None
    channel: str | None = None
    since: datetime | None = None

    def matches(self, flow: str, channel: str | None) -> bool:
        return self.flow in (None, flow) and self.channel in (None, channel)

    def is_recent(self, moment: datetime) -> bool:
        return self.since is None or moment >= self.since

    def lists(self, marker: str) -> bool:
        return self.is_recent(began_at(marker))


def began_at(marker: str) -> datetime:
    """When the first attempt began, of the run that has this key in a listing."""
    countdown = int(marker.rpartition("/")[2].partition("-")[0])
    # The key was rounded down through a float, and may be a microsecond early.
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=10**17 - countdown + 1)


def parse_since(given: Since | None) -> datetime | None:
    """A time, a day or an age. A day, and a time with no offset, are local."""
    try:
        match given:
            case None:
                return None
            case str() if age := re.fullmatch(r"(\d+)([mhdw])", given):
                return now() - timedelta(**{_UNITS[age[2]]: int(age[1])})
            case str():
                return datetime.fromisoformat(given).astimezone()
            case timedelta():
                return now() - given
            case datetime():
                return given.astimezone()
        return datetime.combine(given, time()).astimezone()
    except (ValueError, OverflowError, TypeError):
        raise UsageError(
            f'cannot list runs since "{given}"; give a day such as 2026-03-01, a time such as '
            "2026-03-01T02:00+01:00, or an age such as 12h or 7d"
        ) from None
