"""Reading JSON Lines, or a JSON list of objects, one object at a time."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TextIO

from pydantic import JsonValue

from pinfold.errors import UsageError
from pinfold.tables import limits
from pinfold.tables.decoding import lines
from pinfold.tables.rows import RawRow
from pinfold.tables.values import json_fields

_CHUNK = 1 << 16
_SPACE = re.compile(r"\s*")


def read_jsonl(text: TextIO, name: str, needs: Collection[str]) -> Iterator[RawRow]:
    cursor = _JsonCursor(text, name)
    if cursor.take("["):
        yield from _elements(cursor)
        return
    for number, line in enumerate(lines(text, name), 1):
        if line.strip():
            yield number, _parse_line(line.strip(), f"{name}:{number}")


def read_json(text: TextIO, name: str, needs: Collection[str]) -> Iterator[RawRow]:
    cursor = _JsonCursor(text, name)
    if cursor.take("["):
        yield from _elements(cursor)
    elif cursor.peek():
        # Spark, BigQuery and mongoexport all call their JSON Lines ".json".
        first = cursor.record()
        if not cursor.peek():
            raise UsageError(
                f"{name}:{first[0]}: this is one object, not a list of rows; "
                'save the rows alone, as [{"text": "…"}, …]'
            )
        yield first
        while cursor.peek():
            yield cursor.record()


def _parse_line(line: str, where: str) -> dict[str, JsonValue]:
    try:
        value, end = _decode(line, 0, where)
    except json.JSONDecodeError as error:
        fix = "put one whole object on each line, and no more"
        raise _syntax_error(error, where, fix) from None
    if end < len(line):
        raise UsageError(f"{where}: more follows the object; put one on each line, and no more")
    return json_fields(value, where)


def _elements(cursor: "_JsonCursor") -> Iterator[RawRow]:
    while not cursor.take("]"):
        yield cursor.record()
        if not cursor.take(",") and cursor.peek() != "]":
            raise UsageError(f'{cursor.where}: not valid JSON; add the missing "," or "]"')
    if cursor.peek():
        raise UsageError(f"{cursor.where}: more follows the end of the list; remove it")


class _JsonCursor:
    """A streaming position in JSON text. Parsers such as ijson do not report line numbers."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._name}:{self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._move(space.end())
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def record(self) -> RawRow:
        self.peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._at, self.where)
            except json.JSONDecodeError as error:
                # An object that the buffer cuts short fails like an invalid one, so read on.
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                where = f"{self._name}:{line}"
                if len(self._buffer) - self._at > limits.MAX_ROW:
                    raise UsageError(
                        f"{where}: the row is not valid JSON, or has over "
                        f"{limits.MAX_ROW:,} characters; fix or shorten it"
                    ) from None
                if not self._fill():
                    raise _syntax_error(error, where, "fix or export it again") from None
            else:
                record = self._line, json_fields(value, self.where)
                self._move(end)
                return record

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(min(max(_CHUNK, len(rest)), limits.MAX_ROW + 1 - len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)


def _unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(unique := dict(pairs)) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UsageError(f"the key {json.dumps(repeated)} is given twice; keep one")
    return unique


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _decode(text: str, start: int, where: str) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    except RecursionError:
        raise UsageError(
            f"{where}: the row is nested over {limits.MAX_DEPTH} levels deep; flatten it"
        ) from None
    except ValueError:
        raise UsageError(f"{where}: a number has too many digits; put it in quotes") from None


def _syntax_error(error: json.JSONDecodeError, where: str, fix: str) -> UsageError:
    reason = re.sub("( starting)? at$", "", error.msg)
    return UsageError(f"{where}: not valid JSON ({reason[0].lower()}{reason[1:]}); {fix}")
