"""Describing a JSON Schema's constraints in plain sentences."""

from collections.abc import Iterator, Sequence
from typing import Any

from pinfold.records.encoding import dumps

_Subschema = dict[str, Any]

_NOUNS = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "null": "null",
    "number": "a number",
    "object": "an object",
    "string": "text",
}
_BOUNDS = {
    "minimum": "at least {:,}",
    "exclusiveMinimum": "over {:,}",
    "maximum": "at most {:,}",
    "exclusiveMaximum": "under {:,}",
    "multipleOf": "a multiple of {:,}",
    "minLength": "length at least {:,}",
    "maxLength": "length at most {:,}",
    "minItems": "length at least {:,}",
    "maxItems": "length at most {:,}",
    "pattern": "matching {}",
}


def describe_fields(schema: _Subschema) -> list[str]:
    """A sentence for each field of the output, including nested ones."""
    return list(_fields("output", schema, schema.get("$defs", {}), within=()))


def join_words(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _fields(
    path: str, schema: _Subschema, defined: _Subschema, within: tuple[str, ...]
) -> Iterator[str]:
    if (reference := schema.get("$ref")) and reference in within:
        return
    within, schema = (*within, reference or ""), _resolve(schema, defined)
    for name, field in schema.get("properties", {}).items():
        # Pydantic does not hold a default to the field's own bounds.
        default = f", or its default {dumps(field['default'])}" if "default" in field else ""
        if what := _describe(field, defined):
            yield f"{path}.{name} is never anything but {what}{default}."
        yield from _fields(f"{path}.{name}", field, defined, within)
    inner = [each for each in _alternatives(schema) if each.get("type") != "null"]
    # In a union of objects, one member's fields are no guarantee about the others.
    for each in [schema["items"]] if schema.get("items") else inner if len(inner) == 1 else []:
        yield from _fields(path, each, defined, within)


def _describe(schema: _Subschema, defined: _Subschema, *, outermost: bool = True) -> str | None:
    schema = _resolve(schema, defined)
    if "const" in schema or "enum" in schema:
        return join_words([dumps(each) for each in schema.get("enum", [schema.get("const")])], "or")
    if alternatives := _alternatives(schema):
        each = [_describe(one, defined, outermost=outermost) or "" for one in alternatives]
        return join_words(list(dict.fromkeys(each)), "or") if all(each) else None
    if (noun := _NOUNS.get(str(schema.get("type")))) is None:
        return None
    limits = [words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema]
    entry = outermost and _describe(schema.get("items") or {}, defined, outermost=False)
    limits += [f"each entry {entry}"] if entry else []
    return f"{noun} ({', '.join(limits)})" if limits else noun


def _alternatives(schema: _Subschema) -> list[_Subschema]:
    return list(schema.get("anyOf") or schema.get("oneOf") or ())


def _resolve(schema: _Subschema, defined: _Subschema) -> _Subschema:
    return {**defined.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}
