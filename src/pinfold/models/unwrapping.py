"""Finding the JSON that a model meant, in a wrapper of prose, thoughts or extra quotes.

This is done once, as a reply is recorded, and the result is stored beside what the model wrote.
A replay reads the stored result, so these rules may change without making an old run diverge.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, Self

from pinfold.records.recording import Reply

Schema = Mapping[str, Any]

_END_OF_THOUGHTS = re.compile(r"</think(?:ing)?>")
_LANDMARK = re.compile(r"""</?think(?:ing)?>|\{\s*(?:["'}]|\w+\s*:)|\[[\s\[]*\{""")
"""A thinking tag, or the start of what is meant as an object or a list of objects."""


class _Number(float):
    """A float that remembers its digits."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number


_DECODER = json.JSONDecoder(parse_float=_Number)


def exact_loads(text: str) -> Any:
    """Parse JSON so that `exact_dumps` writes each number with the digits that it had."""
    return _DECODER.decode(text)


def exact_dumps(value: Any) -> str:
    match value:
        case _Number():
            return value.literal
        case dict():
            pairs = (f"{exact_dumps(key)}:{exact_dumps(each)}" for key, each in value.items())
            return "{" + ",".join(pairs) + "}"
        case list():
            return "[" + ",".join(map(exact_dumps, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Each object in a JSON value, outermost first."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from objects_in(each)


def unwrap(reply: Reply, output: Schema, tools: Mapping[str, Schema]) -> Reply:
    """The reply with `unwrapped` set on its text or its tool calls, where they need it."""
    if reply.rejection or reply.finish == "length":
        return reply
    if not reply.tool_calls:
        found = _unwrapped(reply.text, output)
        return reply.model_copy(update={"unwrapped": found}) if found else reply
    calls = [
        call.model_copy(update={"unwrapped": found})
        if (found := _unwrapped(call.arguments, tools.get(call.name, {})))
        else call
        for call in reply.tool_calls
    ]
    return reply.model_copy(update={"tool_calls": calls})


def _unwrapped(text: str, schema: Schema) -> str | None:
    """The one JSON object in `text`. None if there is no such one, or `text` is just that."""
    try:
        if (found := _only_object(text)) is None:
            return None
        written = exact_loads(found)
        if (meant := _fit(written, [schema], schema)) != written:
            return exact_dumps(meant)
    except (ValueError, RecursionError):
        return None
    return None if found == text.strip() else found


def _only_object(text: str) -> str | None:
    if text.lstrip().startswith('"') and isinstance(inner := _parsed(text), str):
        return _only_object(inner)
    candidates: list[tuple[Any, str]] = []
    position = 0
    while mark := _LANDMARK.search(text, position):
        if mark[0].startswith("</"):  # All before it was thought, whose opening tag may be missing.
            candidates, position = [], mark.end()
            continue
        try:
            value, position = _DECODER.raw_decode(text, mark.start())
        except ValueError:
            # Nothing inside thoughts or broken JSON is an answer, and what follows broken JSON may
            # be a part of it.
            if not (end := _END_OF_THOUGHTS.search(text, mark.end())):
                return None
            position = end.start()
        else:
            candidates.append((value, text[mark.start() : position]))
    if len({exact_dumps(value) for value, _ in candidates}) != 1:
        return None
    value, found = candidates[0]
    return found if isinstance(value, dict) else None


def _parsed(text: str) -> Any:
    try:
        return exact_loads(text)
    except ValueError:
        return None


def _fit(value: Any, schemas: list[Any], root: Schema) -> Any:
    """`value` with the lists and objects that were given as strings parsed, and no digit lost."""
    options = [option for schema in schemas for option in alternatives(schema, root)]
    kinds = {kind for option in options for kind in types_of(option)}
    if isinstance(value, str) and "string" not in kinds and kinds & {"array", "object"}:
        inner = _parsed(value)
        kind = "array" if isinstance(inner, list) else "object" if isinstance(inner, dict) else None
        value = inner if kind in kinds else value
    match value:
        case dict():
            objects = [each for each in options if "object" in types_of(each)]
            return {
                key: _fit(each, [_property(option, key) for option in objects], root)
                for key, each in value.items()
            }
        case list():
            arrays = [each for each in options if "array" in types_of(each)]
            return [
                _fit(each, [_entry(option, index) for option in arrays], root)
                for index, each in enumerate(value)
            ]
        case _Number() if math.isfinite(value) and Decimal(value.literal) != Decimal(repr(value)):
            # A Decimal's schema is "a number or a string", and Pydantic reads a number as a float.
            if {"number", "string"} <= {str(option.get("type")) for option in options}:
                return value.literal
    return value


def _property(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", {}))


def _entry(schema: Schema, index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items", {})


def alternatives(schema: Any, root: Schema) -> list[dict[str, Any]]:
    """The branches of a JSON Schema, through its unions and its references into `root`."""
    if not isinstance(schema, dict):
        return [{}] if schema else []
    if reference := schema.get("$ref"):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key, {}) if isinstance(target, dict) else {}
        return alternatives(target, root)
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        return [each for branch in branches for each in alternatives(branch, root)]
    return [schema]


def types_of(schema: Schema) -> list[str]:
    kinds = schema.get("type", ["string", "number", "boolean", "null", "array", "object"])
    return kinds if isinstance(kinds, list) else [kinds]
