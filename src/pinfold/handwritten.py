"""Text and YAML that people edit by hand, with every mistake named by its line."""

import difflib
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, JsonValue, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from pinfold.errors import UsageError, suggest
from pinfold.tables.text import decoded

MAX_BYTES = 16_000_000
"""Bytes in a text file."""
MAX_YAML = 1_000_000
"""Characters in a YAML file, also once its aliases are written out."""
MAX_DEPTH = 64
"""Lists and mappings inside one another."""

M = TypeVar("M", bound=BaseModel)
Keys = tuple[str | int, ...]


def read_text(path: Path, name: str) -> str:
    """A file as clean text. `name` is what messages call it."""
    try:
        with path.open("rb") as file:
            return decode(file.read(MAX_BYTES + 1), name)
    except FileNotFoundError:
        raise UsageError(f"{name}: no such file; create it, or check the path") from None
    except OSError as error:
        raise UsageError(f"{name}: cannot be read ({error.strerror}); check the path") from None


def decode(data: bytes, name: str) -> str:
    """The same text, whichever editor saved it: no byte-order mark, and line feeds."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name}: has over {MAX_BYTES:,} bytes; split or shorten it")
    with decoded(io.BytesIO(data), name) as text:
        return text.read().lstrip("\ufeff")


def load(path: Path, name: str) -> "Document":
    return parse(read_text(path, name), name)


def parse(text: str, name: str) -> "Document":
    """YAML 1.2, restricted to what JSON can hold."""
    if len(text) > MAX_YAML:
        raise UsageError(f"{name}: has over {MAX_YAML:,} characters; split or shorten it")
    try:
        return Document(name, _Composer(text).document())
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        fault = f"remove the invisible character U+{error.character:04X}"
    except MarkedYAMLError as error:
        line, fault = _syntax_fault(error, text.split("\n"))
    except _Refusal as refusal:
        line, fault = refusal.args
    # The parser's own error quotes the line, which may hold a secret, so it is not chained.
    raise UsageError(f"{name}:{line}: {fault}")


class Document:
    """A YAML file's values, and the line that each came from."""

    def __init__(self, name: str, root: "_Node") -> None:
        self.name = name
        self.data: JsonValue = root.plain()
        self._root = root

    def where(self, *keys: str | int) -> str:
        """`name:LINE` of a nested key, or of its nearest parent if it is absent."""
        return f"{self.name}:{self._root.nearest(keys)[0].line}"

    def validate(self, model: type[M], *keys: str | int) -> M:
        """The data under these keys as a model, or one error with a line for each mistake."""
        node, found = self._root.nearest(keys)
        if node.value is None or (not found and isinstance(node.value, dict | list)):
            node = _Node(node.line, {})
        elif not found:
            raise UsageError(f"{self.where(*keys)}: this must be {_MAPPING}")
        as_typed: set[Keys] = set()
        while True:
            try:
                return model.model_validate(node.plain(as_typed))
            except ValidationError as error:
                mistakes = [_locate(model, details) for details in error.errors()]
            # Only the model knows that `3.10` was meant as text, and it says so by refusing.
            wants_text = {m.keys for m in mistakes if m.kind in ("string_type", "literal_error")}
            if wants_text <= as_typed:
                break
            as_typed |= wants_text
        report = sorted(
            (
                (self._root.nearest(keys + at)[0].line, text)
                for at, text in _explain(mistakes, keys)
            ),
            key=lambda entry: entry[0],
        )
        raise UsageError("\n".join(f"{self.name}:{n}: {text}" for n, text in dict.fromkeys(report)))


# From text to values.

_QUOTE_TEMPLATE = 'a value that begins with "{" is read as a mapping; quote it: "{{ … }}"'
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})|0x[0-9a-fA-F]{1,99}|0o[0-7]{1,99}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


class _Refusal(Exception):
    """A line, and what is wrong on it."""


@dataclass(frozen=True, slots=True)
class _Node:
    line: int
    value: "dict[str, _Node] | list[_Node] | str | int | float | bool | None"
    typed: str = ""
    """A scalar as it stands in the file."""

    def plain(self, as_typed: set[Keys] | None = None, at: Keys = ()) -> JsonValue:
        if isinstance(self.value, dict):
            return {key: node.plain(as_typed, (*at, key)) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain(as_typed, (*at, index)) for index, node in enumerate(self.value)]
        return self.typed if as_typed and at in as_typed and self.value is not None else self.value

    def nearest(self, keys: Keys) -> "tuple[_Node, bool]":
        """The deepest node on the way to these keys, and whether it is the one they name."""
        node = self
        for key in keys:
            match node.value, key:
                case dict(children), _ if str(key) in children:
                    node = children[str(key)]
                case list(items), int(index) if 0 <= index < len(items):
                    node = items[index]
                case _:
                    return node, False
        return node, True


class _Composer:
    """Builds nodes from the parser's events, so that a limit is met before the harm is done."""

    def __init__(self, text: str) -> None:
        self._events = _events(text)
        self._anchors: dict[str, _Node] = {}
        self._size = 0

    def document(self) -> _Node:
        roots = [
            self._node(next(self._events), depth=0)
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        filled = [root for root in roots if root.value is not None]
        if len(filled) > 1:
            raise _Refusal(filled[1].line, 'a second document begins here; remove the "---" above')
        return filled[0] if filled else _Node(1, {})

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _Refusal(line, 'this alias has no anchor above it; if "*" is text, quote it')
            node = replace(self._anchors[event.anchor], line=line)
            self._count_again(node, depth, line)
            return node
        is_scalar = isinstance(event, events.ScalarEvent)
        if event.tag and not (is_scalar and event.tag in _TEXT_TAGS):
            raise _Refusal(line, 'tags are not supported; remove it, or if "!" is text, quote it')
        self._count(len(event.value) if is_scalar else 0, depth, line)
        if is_scalar:
            is_text = event.style or event.tag
            text = _whole_characters(event.value, line)
            node = _Node(line, text if is_text else _scalar(text), text)
        elif isinstance(event, events.SequenceStartEvent):
            node = _Node(line, [self._node(item, depth + 1) for item in self._children()])
        else:
            node = _Node(line, self._mapping(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, _Node]:
        own: dict[str, _Node] = {}
        merged: dict[str, _Node] = {}
        for event in self._children():
            key = self._node(event, depth)
            if isinstance(key.value, dict):
                raise _Refusal(key.line, _QUOTE_TEMPLATE)
            if isinstance(key.value, list):
                raise _Refusal(key.line, "a key must be text, not a list; quote it")
            if key.typed in own:
                first = own[key.typed].line
                raise _Refusal(key.line, f'"{key.typed}" is already set on line {first}; keep one')
            value = self._node(next(self._events), depth)
            if key.typed != "<<" or getattr(event, "style", None):
                own[key.typed] = replace(value, line=key.line)
                continue
            for source in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(source.value, dict):
                    raise _Refusal(key.line, '"<<" merges mappings only, as in "<<: *defaults"')
                merged = source.value | merged
        return merged | own

    def _count(self, characters: int, depth: int, line: int) -> None:
        self._size += max(characters, 1)
        if depth > MAX_DEPTH:
            raise _Refusal(line, f"this is nested over {MAX_DEPTH} levels deep; flatten it")
        if self._size > MAX_YAML:
            raise _Refusal(line, f"aliases expand to over {MAX_YAML:,} characters; use fewer")

    def _count_again(self, node: _Node, depth: int, line: int) -> None:
        """An alias costs what it stands for, each time that it is used."""
        self._count(len(node.typed), depth, line)
        if isinstance(node.value, dict):
            self._count(sum(map(len, node.value)), depth, line)
            for child in node.value.values():
                self._count_again(child, depth + 1, line)
        elif isinstance(node.value, list):
            for child in node.value:
                self._count_again(child, depth + 1, line)


def _events(text: str) -> Iterator[Any]:
    line = 1
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            line = event.end_mark.line + 1
            yield event
    except (AssertionError, OverflowError, ValueError):
        # The parser has no error of its own for an unknown version or an escape beyond Unicode.
        raise _Refusal(line, r"not valid YAML; check any %YAML line or \U escape here") from None


def _scalar(text: str) -> str | int | float | bool | None:
    """YAML 1.2's core schema, except that 007 and what JSON has no number for stay text."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text


def _whole_characters(text: str, line: int) -> str:
    # Text pasted from JSON spells an emoji as two escapes, which the parser leaves apart.
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise _Refusal(line, "an escape gives half of a character; type the character") from None


def _syntax_fault(error: MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    problem, context = error.problem or "", error.context or ""
    # The parser notices an unclosed thing only later on; the mistake is where it was opened.
    unclosed = re.search("quoted scalar|flow|simple key", context) and error.context_mark
    index = min((unclosed or error.problem_mark).line, len(lines) - 1)
    line = lines[index]
    if r"'\t'" in problem or re.match(r" *\t", line):
        fault = "a tab is used here, where YAML takes only spaces; replace it"
    elif re.search(r"(^ *|[:-])\xa0", line):
        fault = "a no-break space is used here, as in text from a web page; type a plain space"
    elif line.startswith("```"):
        fault = "this is a Markdown fence; remove it"
    elif re.search(r"(^\s*|[:-]\s+)\{[{%#]", line):
        fault = _QUOTE_TEMPLATE
    elif re.match(r"\s*(<{7}|={7}|>{7})", line):
        fault = "this is a merge conflict; resolve it"
    elif "escape" in problem:
        fault = "a backslash in \"double quotes\" begins an escape; use 'single quotes'"
    elif "quoted scalar" in context:
        fault = "a quote opens here and is never closed; close it"
    elif "flow" in context:
        fault = "a bracket opens here and lacks a comma or its end; add it, or quote the value"
    elif "simple key" in context:
        fault = 'expected "key: value"; check the colon, the space after it and the indentation'
    else:
        fault = (
            "not valid YAML; check the indentation, and quote a value that holds "
            '": " or begins with punctuation'
        )
    return index + 1, fault


# From Pydantic's errors to plain words.

_MAPPING = 'a mapping of "key: value" lines'
_SHAPES = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "decimal": "a number",
    "bool": "true or false",
    "none": "empty",
    "path": "a path",
    **dict.fromkeys(["list", "tuple", "set", "frozen"], "a list"),
    **dict.fromkeys(["dict", "mapping", "model", "dataclass"], _MAPPING),
}
_RULES = {
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "finite_number": "must be a finite number",
    "too_short": "must have {min_length} or more entries",
    "too_long": "must have {max_length} or fewer entries",
    "string_too_short": "must have {min_length} or more characters",
    "string_too_long": "must have {max_length} or fewer characters",
    "string_pattern_mismatch": "must match the pattern {pattern}",
    "union_tag_invalid": "must have {discriminator} set to one of {expected_tags}",
    "union_tag_not_found": "must have the key {discriminator}",
}
_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")


@dataclass(frozen=True)
class _Mistake:
    details: ErrorDetails
    keys: Keys
    """Where it is in the data."""
    forks: tuple[tuple[Keys, str | int], ...]
    """Each union on the way there: where it is, and which of its members was being tried."""
    known: tuple[str, ...]
    """The keys that the enclosing model takes."""

    @property
    def kind(self) -> str:
        return self.details["type"]

    @property
    def shape(self) -> str | None:
        """What the value should have been, if it is the wrong sort of thing altogether."""
        if self.kind in ("literal_error", "enum"):
            return str(self.details["ctx"]["expected"]).replace("'", '"')
        if self.kind.endswith(("_type", "_parsing", "_from_float", "_required")):
            return _SHAPES.get(self.kind.partition("_")[0])
        return None


def _locate(model: type[BaseModel], details: ErrorDetails) -> _Mistake:
    """Pydantic's path mixes keys with the names of union members; only its schema tells which."""
    definitions: dict[str, Any] = {}
    schema: Any = model.__pydantic_core_schema__
    keys: Keys = ()
    forks: list[tuple[Keys, str | int]] = []
    fields: dict[str, Any] = {}
    for part in details["loc"]:
        schema = _unwrapped(schema, definitions)
        if part == "[key]":
            break
        if schema.get("type") == "tagged-union":
            schema = schema["choices"].get(part, {})
        elif schema.get("type") == "union":
            forks.append((keys, part))
            schema = _member(schema["choices"], str(part), definitions)
        else:
            keys += (part,)
            fields = _fields(schema)
            inner = schema.get("values_schema") or schema.get("items_schema") or {}
            if isinstance(inner, list):  # a tuple, whose last item may repeat
                inner = inner[min(int(part), len(inner) - 1)]
            schema = fields.get(str(part), inner)
    return _Mistake(details, keys, tuple(forks), tuple(fields))


def _unwrapped(schema: Any, definitions: dict[str, Any]) -> Any:
    """The schema beneath defaults, validators and references, which add nothing to a path."""
    while True:
        definitions.update({entry["ref"]: entry for entry in schema.get("definitions", ())})
        inner = schema.get("schema") or schema.get("lax_schema") or schema.get("python_schema")
        if not (inner := inner or definitions.get(schema.get("schema_ref"))):
            return schema
        schema = inner


def _fields(schema: Mapping[str, Any]) -> dict[str, Any]:
    fields = schema.get("fields", {})
    if isinstance(fields, list):  # a dataclass
        fields = {field["name"]: field for field in fields}
    return {
        alias if isinstance(alias := field.get("validation_alias"), str) else name: field
        for name, field in fields.items()
    }


def _member(choices: list[Any], label: str, definitions: dict[str, Any]) -> Any:
    """The member that a label such as `list[Rule]` stands for: the first thing that it names."""
    members = {}
    for choice in choices:
        schema, tag = choice if isinstance(choice, tuple) else (choice, None)
        inner = _unwrapped(schema, definitions)
        members[tag or inner.get("model_name") or inner["type"]] = inner
    return next((members[w] for w in [label, *re.findall(r"[\w-]+", label)] if w in members), {})


def _explain(mistakes: Sequence[_Mistake], base: Keys) -> Iterator[tuple[Keys, str]]:
    """Each mistake once, and where it is. A union fails once for each member, but is one."""
    unions: dict[Keys, dict[str | int, list[_Mistake]]] = {}
    for mistake in mistakes:
        if mistake.forks:
            at, member = mistake.forks[0]
            inside = replace(mistake, forks=mistake.forks[1:])
            unions.setdefault(at, {}).setdefault(member, []).append(inside)
    for mistake in _without_echoes([mistake for mistake in mistakes if not mistake.forks]):
        yield mistake.keys, _sentence(mistake, base + mistake.keys)
    for at, members in unions.items():
        near = [tried for tried in members.values() if tried[0].keys != at or not tried[0].shape]
        if near:
            yield from min((list(_explain(tried, base)) for tried in near), key=len)
        else:
            shapes = dict.fromkeys(str(tried[0].shape) for tried in members.values())
            yield at, f"{_subject(base + at)} must be {' or '.join(shapes)}"


def _without_echoes(mistakes: Sequence[_Mistake]) -> Iterator[_Mistake]:
    """A misspelt required key is both unknown and missing, but there is one thing to mend."""
    missing = {mistake.keys: mistake for mistake in mistakes if mistake.kind == "missing"}
    for mistake in mistakes:
        if mistake.kind in _UNKNOWN:
            parent, key = mistake.keys[:-1], str(mistake.keys[-1])
            lacking = [known for known in mistake.known if (*parent, known) in missing]
            if meant := difflib.get_close_matches(key.lower(), lacking, n=1):
                del missing[(*parent, *meant)]
                mistake = replace(mistake, known=tuple(meant))
        if mistake.kind != "missing":
            yield mistake
    yield from missing.values()


def _sentence(mistake: _Mistake, keys: Keys) -> str:
    subject, context = _subject(keys), mistake.details.get("ctx", {})
    if mistake.kind in _UNKNOWN:
        key, colon, _ = str(keys[-1]).partition(":")
        if colon:  # In {key:value} the value, which may be a secret, has become part of the key.
            return f'put a space after "{key}:"'
        return f'unknown key "{key}"; {suggest(key.lower(), mistake.known)}'
    if mistake.kind == "missing":
        return f"{subject} is missing; add it"
    if mistake.details["loc"][-1:] == ("[key]",):
        subject = f"the key {subject}"
    if mistake.shape:
        empty = mistake.details["input"] is None
        return f"{subject} {'has no value; it ' if empty else ''}must be {mistake.shape}"
    if rule := _RULES.get(mistake.kind):
        bounds = {term: f"{n:g}" for term, n in context.items() if isinstance(n, float)}
        text = rule.format_map(context | bounds)
        if mistake.kind.startswith("union_tag"):
            text = text.replace("'", '"')
    elif mistake.kind in ("value_error", "assertion_error"):
        text = str(context["error"])
    else:
        # What follows the comma is the parser's account, which may quote the value.
        text = re.sub(r"^\w+ should", "must", mistake.details["msg"].partition(", ")[0])
    if text.startswith("must "):
        return f"{subject} {text}"
    return f"in {subject}: {text}" if keys else text


def _subject(keys: Keys) -> str:
    if not keys:
        return "the file"
    if isinstance(keys[-1], int):
        return f"entry {keys[-1] + 1} of {_subject(keys[:-1])}"
    return f'"{keys[-1]}"'
