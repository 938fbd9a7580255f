"""CEL's standard functions, as its spec defines them, where the library gives something else.

A Python function is tried only after the library's own overloads. That suits those which the
library lacks. One that it gets wrong is called under another name.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import cel
from cel.stdlib import STDLIB_FUNCTIONS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_OFFSET = re.compile(r"([+-]?)(\d\d:\d\d)")
_DURATION = re.compile(r"[+-]?(0|(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|ms|s|m|h))+)")
_LONGEST_DURATION = (2**63 - 1) // 1000 * _MICROSECOND
_OUTER_SPACE = re.compile(r"\A[^\S\x1c-\x1f]+|(?<![^\S\x1c-\x1f])[^\S\x1c-\x1f]+\Z")
_ESCAPE = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.", re.DOTALL)
# The library's regular expressions take these for Unicode classes. RE2's are ASCII.
_RE2_CLASSES = {
    r"\d": "[0-9]",
    r"\D": "[^0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\W": "[^0-9A-Za-z_]",
    r"\s": r"[\t\n\f\r ]",
    r"\S": r"[^\t\n\f\r ]",
    r"\b": r"(?-u:\b)",
    r"\B": r"(?-u:\B)",
}
_TIMESTAMP_PARTS: dict[str, Callable[[datetime], int]] = {
    "getFullYear": lambda time: time.year,
    "getMonth": lambda time: time.month - 1,
    "getDate": lambda time: time.day,
    "getDayOfMonth": lambda time: time.day - 1,
    "getDayOfWeek": lambda time: time.isoweekday() % 7,
    "getDayOfYear": lambda time: time.timetuple().tm_yday - 1,
    "getHours": lambda time: time.hour,
    "getMinutes": lambda time: time.minute,
    "getSeconds": lambda time: time.second,
    "getMilliseconds": lambda time: time.microsecond // 1000,
}


def _built_in(expression: str) -> Callable[..., Any]:
    """The library's own answer to an expression of the arguments `a` and `b`."""
    program = cel.compile(expression)
    return lambda a, b=None: program.execute({"a": a, "b": b})


_library_string, _library_duration = _built_in("string(a)"), _built_in("duration(a)")
_library_matches = _built_in("a.matches(b)")
_DURATION_PARTS = {
    name: _built_in(f"a.{name}()")
    for name in ("getHours", "getMinutes", "getSeconds", "getMilliseconds")
}


def _time_part(name: str, value: datetime | timedelta, zone: str | None = None) -> int:
    if isinstance(value, timedelta) and zone is None:
        return int(_DURATION_PARTS[name](value))
    if not isinstance(value, datetime):
        raise TypeError(f"{name} takes a timestamp")
    return _TIMESTAMP_PARTS[name](value.astimezone(UTC if zone is None else _time_zone(zone)))


def _time_zone(name: str) -> tzinfo | None:
    if offset := _OFFSET.fullmatch(name):
        return datetime.strptime((offset[1] or "+") + offset[2], "%z").tzinfo
    return ZoneInfo(name)


def _string(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case bytes():
            return value.decode()
        case datetime():
            text = value.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="microseconds")
            return text.rstrip("0").removesuffix(".") + "Z"
        case timedelta():
            return f"{Decimal(value // _MICROSECOND).scaleb(-6).normalize():f}s"
    return str(_library_string(value))


def _duration(value: str | timedelta) -> timedelta:
    # The library stops reading at the first thing that it does not know: "1h 30m" is an hour.
    if isinstance(value, str) and not _DURATION.fullmatch(value):
        raise ValueError('a duration is written like "1h30m"')
    duration: timedelta = _library_duration(value)
    if abs(duration) >= _LONGEST_DURATION:  # The library clamps it.
        raise OverflowError("a duration must be under 292 years")
    return duration


def _matches(text: str, pattern: str) -> bool:
    def translate(escape: re.Match[str]) -> str:
        if (quoted := escape[1]) is not None:
            return "".join(rf"\x{{{ord(character):x}}}" for character in quoted)
        return _RE2_CLASSES.get(escape[0], escape[0])

    return bool(_library_matches(text, _ESCAPE.sub(translate, pattern)))


def _timestamp(seconds: int) -> datetime:
    if type(seconds) is not int:
        raise TypeError("timestamp takes RFC 3339 text, or whole seconds since 1970")
    return _EPOCH + timedelta(seconds=seconds)


def _int(time: datetime) -> int:
    if not isinstance(time, datetime):
        raise TypeError("int takes a number, text or a timestamp")
    return (time - _EPOCH) // timedelta(seconds=1)


REPLACED: dict[str, Callable[..., Any]] = {
    "size": len,  # Code points, where the library counts bytes.
    "string": _string,
    "duration": _duration,
    "matches": _matches,
    **{name: partial(_time_part, name) for name in _TIMESTAMP_PARTS},
}
ADDED: dict[str, Callable[..., Any]] = {
    **STDLIB_FUNCTIONS,
    "int": _int,
    "timestamp": _timestamp,
    "trim": partial(_OUTER_SPACE.sub, ""),  # `str.strip` takes four control characters too.
}
