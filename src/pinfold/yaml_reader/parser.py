"""Parsing YAML into nodes with line numbers, within limits of size and depth."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import JsonValue
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from pinfold.errors import UsageError

MAX_YAML = 1_000_000
"""The most characters in a YAML file, before and after its aliases are expanded."""
MAX_DEPTH = 64

Keys = tuple[str | int, ...]

_QUOTE_TEMPLATE = 'a value that begins with "{" is read as a mapping; quote it: "{{ … }}"'
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})|0x[0-9a-fA-F]{1,99}|0o[0-7]{1,99}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_TEXT_TAGS = ("!", "tag:yaml.org,2002:str")


class _BadYaml(Exception):
    """Invalid YAML. The arguments are the line number and the message."""


@dataclass(frozen=True, slots=True)
class Node:
    """A YAML value and its line number."""

    line: int
    value: "dict[str, Node] | list[Node] | str | int | float | bool | None"
    typed: str = ""
    """A scalar as it stands in the file."""

    def plain(self, as_typed: set[Keys] | None = None, at: Keys = ()) -> JsonValue:
        """The value as JSON. Scalars at the paths in `as_typed` stay as their source text."""
        if isinstance(self.value, dict):
            return {key: node.plain(as_typed, (*at, key)) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain(as_typed, (*at, index)) for index, node in enumerate(self.value)]
        return self.typed if as_typed and at in as_typed and self.value is not None else self.value

    def nearest(self, keys: Keys) -> "tuple[Node, bool]":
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


def parse_tree(text: str, name: str) -> Node:
    """The root of the text's one document. An empty text is an empty mapping."""
    if len(text) > MAX_YAML:
        raise UsageError(f"{name}: has over {MAX_YAML:,} characters; split or shorten it")
    try:
        return _Composer(text).document()
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"remove the invisible character U+{error.character:04X}"
    except MarkedYAMLError as error:
        line, message = _describe_syntax_error(error, text.split("\n"))
    except _BadYaml as error:
        line, message = error.args
    # The parser's own error quotes the line, which may hold a secret, so it is not chained.
    raise UsageError(f"{name}:{line}: {message}")


class _Composer:
    """Builds nodes from parser events, and stops as soon as a limit is passed.

    ruamel's own composer drops an alias's line, allows cycles, and does not bound expansion.
    """

    def __init__(self, text: str) -> None:
        self._events = _events(text)
        self._anchors: dict[str, Node] = {}
        self._size = 0

    def document(self) -> Node:
        roots = [
            self._node(next(self._events), depth=0)
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        filled = [root for root in roots if root.value is not None]
        if len(filled) > 1:
            raise _BadYaml(filled[1].line, 'a second document begins here; remove the "---" above')
        return filled[0] if filled else Node(1, {})

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _BadYaml(line, 'this alias has no anchor above it; if "*" is text, quote it')
            node = replace(self._anchors[event.anchor], line=line)
            self._count_alias(node, depth, line)
            return node
        is_scalar = isinstance(event, events.ScalarEvent)
        if event.tag and not (is_scalar and event.tag in _TEXT_TAGS):
            raise _BadYaml(line, 'tags are not supported; remove it, or if "!" is text, quote it')
        self._count(len(event.value) if is_scalar else 0, depth, line)
        if is_scalar:
            is_text = event.style or event.tag
            text = _join_surrogates(event.value, line)
            node = Node(line, text if is_text else _scalar(text), text)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node(line, [self._node(item, depth + 1) for item in self._children()])
        else:
            node = Node(line, self._mapping(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._children():
            key = self._node(event, depth)
            if isinstance(key.value, dict):
                raise _BadYaml(key.line, _QUOTE_TEMPLATE)
            if isinstance(key.value, list):
                raise _BadYaml(key.line, "a key must be text, not a list; quote it")
            if key.typed in own:
                first = own[key.typed].line
                raise _BadYaml(key.line, f'"{key.typed}" is already set on line {first}; keep one')
            value = self._node(next(self._events), depth)
            if key.typed != "<<" or getattr(event, "style", None):
                own[key.typed] = replace(value, line=key.line)
                continue
            for source in value.value if isinstance(value.value, list) else [value]:
                if not isinstance(source.value, dict):
                    raise _BadYaml(key.line, '"<<" merges mappings only, as in "<<: *defaults"')
                merged = source.value | merged
        return merged | own

    def _count(self, characters: int, depth: int, line: int) -> None:
        self._size += max(characters, 1)
        if depth > MAX_DEPTH:
            raise _BadYaml(line, f"this is nested over {MAX_DEPTH} levels deep; flatten it")
        if self._size > MAX_YAML:
            raise _BadYaml(line, f"aliases expand to over {MAX_YAML:,} characters; use fewer")

    def _count_alias(self, node: Node, depth: int, line: int) -> None:
        """Count the expanded size and depth of an alias, on every use."""
        self._count(len(node.typed), depth, line)
        children = node.value if isinstance(node.value, list) else []
        if isinstance(node.value, dict):
            self._count(sum(map(len, node.value)), depth, line)
            children = list(node.value.values())
        for child in children:
            self._count_alias(child, depth + 1, line)


def _events(text: str) -> Iterator[Any]:
    line = 1
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            line = event.end_mark.line + 1
            yield event
    except (AssertionError, OverflowError, ValueError):
        # The parser has no error of its own for an unknown version or an escape beyond Unicode.
        raise _BadYaml(line, r"not valid YAML; check any %YAML line or \U escape here") from None


def _scalar(text: str) -> str | int | float | bool | None:
    """YAML 1.2's core schema, except that 007 and what JSON has no number for stay text."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return text


def _join_surrogates(text: str, line: int) -> str:
    # Text pasted from JSON spells an emoji as two escapes, which the parser leaves apart.
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise _BadYaml(line, "an escape gives half of a character; type the character") from None


def _describe_syntax_error(error: MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    problem, context = error.problem or "", error.context or ""
    # The parser notices an unclosed thing only later on; the mistake is where it was opened.
    unclosed = re.search("quoted scalar|flow|simple key", context) and error.context_mark
    index = min((unclosed or error.problem_mark).line, len(lines) - 1)
    line = lines[index]
    if r"'\t'" in problem or re.match(r" *\t", line):
        message = "a tab is used here, where YAML takes only spaces; replace it"
    elif re.search(r"(^ *|[:-])\xa0", line):
        message = "a no-break space is used here, as in text from a web page; type a plain space"
    elif line.startswith("```"):
        message = "this is a Markdown fence; remove it"
    elif re.search(r"(^\s*|[:-]\s+)\{[{%#]", line):
        message = _QUOTE_TEMPLATE
    elif re.match(r"\s*(<{7}|={7}|>{7})", line):
        message = "this is a merge conflict; resolve it"
    elif "escape" in problem:
        message = "a backslash in \"double quotes\" begins an escape; use 'single quotes'"
    elif "quoted scalar" in context:
        message = "a quote opens here and is never closed; close it"
    elif "flow" in context:
        message = "a bracket opens here and lacks a comma or its end; add it, or quote the value"
    elif "simple key" in context:
        message = 'expected "key: value"; check the colon, the space after it and the indentation'
    else:
        message = (
            "not valid YAML; check the indentation, and quote a value that holds "
            '": " or begins with punctuation'
        )
    return index + 1, message
