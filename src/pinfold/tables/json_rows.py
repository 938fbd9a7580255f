"""Reading JSON Lines, or a JSON list of objects, bare or under a key, one object at a time."""

import json
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from pydantic import JsonValue

from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.tables import limits
from pinfold.tables.decoding import lines
from pinfold.tables.rows import RawRow, column_name
from pinfold.tables.values import json_fields

_CHUNK = 1 << 16
_SPACE = re.compile(r"\s*")


class _Member(NamedTuple):
    """A value that is no object, in an object or in the objects nested in it."""

    path: str
    offset: int
    """The characters before it in the file."""
    columns: Collection[str] | None
    """For a list that begins with an object, that object's keys."""
    empty: bool
    """Whether it is an empty list."""


def read_jsonl(text: TextIO, name: str, needs: Collection[str]) -> Iterator[RawRow]:
    cursor = JsonCursor(text, name)
    if cursor.peek() == "[":
        yield from _whole_list(cursor)
        return
    for number, line in enumerate(lines(text, name), 1):
        if line.strip():
            yield number, _parse_line(line.strip(), f"{name}:{number}")


def read_json(text: TextIO, name: str, needs: Collection[str]) -> Iterator[RawRow]:
    cursor = JsonCursor(text, name)
    if cursor.peek() == "[":
        yield from _whole_list(cursor)
        return
    if cursor.peek() == "{":
        where, members = cursor.where, list(members_of(cursor, ()))
        alone = not cursor.peek()
        cursor = JsonCursor(text, name)
        if alone:
            rows = choose_rows(members, where, needs)
            logger.info(f'{name}: reading the rows under "{rows.path}"')
            cursor.skip_to(rows.offset)
            yield from (cursor.record() for _ in cursor.entries("[]"))
            return
    # Spark, BigQuery and mongoexport all call their JSON Lines ".json".
    while cursor.peek():
        yield cursor.record()


def members_of(cursor: "JsonCursor", keys: tuple[str, ...]) -> Iterator[_Member]:
    """Pass over an object, holding no more than one element of a list at a time."""
    if len(keys) > limits.MAX_DEPTH:
        raise _too_deep(cursor.where)
    seen: set[str] = set()
    for _ in cursor.entries("{}"):
        if cursor.peek() != '"':
            raise UsageError(f'{cursor.where}: not valid JSON; put a key in "quotes" here')
        if (key := str(cursor.value())) in seen:
            raise UsageError(f"{cursor.where}: the key {json.dumps(key)} is given twice; keep one")
        seen.add(key)
        if not cursor.take(":"):
            raise UsageError(f'{cursor.where}: not valid JSON; add the missing ":"')
        opening, path, offset = cursor.peek(), ".".join((*keys, key)), cursor.offset
        if opening == "{":
            yield from members_of(cursor, (*keys, key))
        elif opening == "[":
            elements = (cursor.value() for _ in cursor.entries("[]"))
            first = list(islice(elements, 1))
            deque(elements, maxlen=0)
            columns = list(first[0]) if first and isinstance(first[0], dict) else None
            yield _Member(path, offset, columns, empty=not first)
        else:
            cursor.value()
            yield _Member(path, offset, None, empty=False)


def choose_rows(members: list[_Member], where: str, needs: Collection[str]) -> _Member:
    """The one list of rows in a file that is a single object."""

    def has_needs(columns: Iterable[str]) -> bool:
        return set(map(column_name, needs)) <= set(map(column_name, columns))

    lists = [each for each in members if each.columns is not None]
    fitting = [each for each in lists if has_needs(each.columns or ())]
    found = fitting or lists or [each for each in members if each.empty]
    # With the needed columns of its own, the object may itself be a row that has a list in it.
    if not found or (needs and has_needs(each.path.partition(".")[0] for each in members)):
        raise UsageError(
            f"{where}: this is one object, not a list of rows; "
            'save the rows alone, as [{"text": "…"}, …]'
        )
    if len(found) > 1:
        raise UsageError(
            f'{where}: the rows could be under "{found[0].path}" or "{found[1].path}"; '
            "save the list that is meant in a file of its own"
        )
    return found[0]


def _parse_line(line: str, where: str) -> dict[str, JsonValue]:
    try:
        value, end = _decode(line, 0, where)
    except json.JSONDecodeError as error:
        fix = "put one whole object on each line, and no more"
        raise _syntax_error(error, where, fix) from None
    if end < len(line):
        raise UsageError(f"{where}: more follows the object; put one on each line, and no more")
    return json_fields(value, where)


def _whole_list(cursor: "JsonCursor") -> Iterator[RawRow]:
    yield from (cursor.record() for _ in cursor.entries("[]"))
    if cursor.peek():
        raise UsageError(f"{cursor.where}: more follows the end of the list; remove it")


class JsonCursor:
    """A streaming position in JSON text. Parsers such as ijson do not report line numbers."""

    def __init__(self, text: TextIO, name: str) -> None:
        text.seek(0)
        self._text = text
        self._name = name
        self._buffer = ""
        self._at = 0
        self._line = 1
        self._dropped = 0

    @property
    def where(self) -> str:
        return f"{self._name}:{self._line}"

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def skip_to(self, offset: int) -> None:
        while self.offset < offset and self._fill():
            self._move(min(len(self._buffer), offset - self._dropped))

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

    def entries(self, brackets: str) -> Iterator[None]:
        """Stop before each entry of the list or object that begins here, for the caller to read."""
        opening, closing = brackets[0], brackets[1]
        self.take(opening)
        while not self.take(closing):
            yield
            if not self.take(",") and self.peek() != closing:
                raise UsageError(
                    f'{self.where}: not valid JSON; add the missing "," or "{closing}"'
                )

    def record(self) -> RawRow:
        self.peek()
        line, where = self._line, self.where
        return line, json_fields(self.value(), where)

    def value(self) -> object:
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
                # A number that the buffer cuts short, as far as "1e-", reads as another number.
                length = end - self._at
                if len(self._buffer) - end > len("e-") or not self._fill():
                    self._move(self._at + length)
                    return value

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        rest = self._buffer[self._at :]
        more = self._text.read(min(max(_CHUNK, len(rest)), limits.MAX_ROW + 1 - len(rest)))
        self._dropped += self._at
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
        raise _too_deep(where) from None
    except ValueError:
        raise UsageError(f"{where}: a number has too many digits; put it in quotes") from None


def _too_deep(where: str) -> UsageError:
    return UsageError(f"{where}: the row is nested over {limits.MAX_DEPTH} levels deep; flatten it")


def _syntax_error(error: json.JSONDecodeError, where: str, fix: str) -> UsageError:
    reason = re.sub("( starting)? at$", "", error.msg)
    return UsageError(f"{where}: not valid JSON ({reason[0].lower()}{reason[1:]}); {fix}")
