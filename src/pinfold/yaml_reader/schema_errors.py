"""Pydantic's validation errors as plain messages. None quotes a value, which may be a secret."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from pinfold.errors import suggest
from pinfold.yaml_reader.parser import Keys

MAPPING = 'a mapping of "key: value" lines'
_TYPE_NAMES = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "decimal": "a number",
    "bool": "true or false",
    "none": "empty",
    "path": "a path",
    **dict.fromkeys(["list", "tuple", "set", "frozen"], "a list"),
    **dict.fromkeys(["dict", "mapping", "model", "dataclass"], MAPPING),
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
class _FieldError:
    """One of Pydantic's errors, located in the data."""

    details: ErrorDetails
    keys: Keys
    """Where it is in the data."""
    branches: tuple[tuple[Keys, str | int], ...]
    """Each union on the way there: where it is, and which of its members was being tried."""
    known: tuple[str, ...]
    """The keys that the enclosing model takes."""

    @property
    def kind(self) -> str:
        return self.details["type"]

    @property
    def expected(self) -> str | None:
        """What the value should have been, if it has the wrong type."""
        if self.kind in ("literal_error", "enum"):
            return str(self.details["ctx"]["expected"]).replace("'", '"')
        if self.kind.endswith(("_type", "_parsing", "_from_float", "_required")):
            return _TYPE_NAMES.get(self.kind.partition("_")[0])
        return None


def locate(model: type[BaseModel], details: ErrorDetails) -> _FieldError:
    """Find an error's keys. Pydantic's path mixes them with the names of union members."""
    definitions: dict[str, Any] = {}
    schema: Any = model.__pydantic_core_schema__
    keys: Keys = ()
    branches: list[tuple[Keys, str | int]] = []
    fields: dict[str, Any] = {}
    for part in details["loc"]:
        schema = _unwrap(schema, definitions)
        if part == "[key]":
            break
        if schema.get("type") == "tagged-union":
            schema = schema["choices"].get(part, {})
        elif schema.get("type") == "union":
            branches.append((keys, part))
            schema = _union_member(schema["choices"], str(part), definitions)
        else:
            keys += (part,)
            fields = _fields(schema)
            inner = schema.get("values_schema") or schema.get("items_schema") or {}
            if isinstance(inner, list):  # a tuple, whose last item may repeat
                inner = inner[min(int(part), len(inner) - 1)]
            schema = fields.get(str(part), inner)
    return _FieldError(details, keys, tuple(branches), tuple(fields))


def _unwrap(schema: Any, definitions: dict[str, Any]) -> Any:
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


def _union_member(choices: list[Any], label: str, definitions: dict[str, Any]) -> Any:
    """The member that a label such as `list[Rule]` stands for: the first thing that it names."""
    members = {}
    for choice in choices:
        schema, tag = choice if isinstance(choice, tuple) else (choice, None)
        inner = _unwrap(schema, definitions)
        members[tag or inner.get("model_name") or inner["type"]] = inner
    return next((members[w] for w in [label, *re.findall(r"[\w-]+", label)] if w in members), {})


def explain(errors: Sequence[_FieldError], base: Keys) -> Iterator[tuple[Keys, str]]:
    """The keys and message of each error. The failures of a union's members count as one."""
    unions: dict[Keys, dict[str | int, list[_FieldError]]] = {}
    for error in errors:
        if error.branches:
            at, member = error.branches[0]
            inside = replace(error, branches=error.branches[1:])
            unions.setdefault(at, {}).setdefault(member, []).append(inside)
    for error in _merge_misspellings([error for error in errors if not error.branches]):
        yield error.keys, _message(error, base + error.keys)
    for at, members in unions.items():
        near = [tried for tried in members.values() if tried[0].keys != at or not tried[0].expected]
        if near:
            yield from min((list(explain(tried, base)) for tried in near), key=len)
        else:
            shapes = dict.fromkeys(str(tried[0].expected) for tried in members.values())
            yield at, f"{_subject(base + at)} must be {' or '.join(shapes)}"


def _merge_misspellings(errors: Sequence[_FieldError]) -> Iterator[_FieldError]:
    """Report a misspelt required key once, though it is both unknown and missing."""
    missing = {error.keys: error for error in errors if error.kind == "missing"}
    for error in errors:
        if error.kind in _UNKNOWN:
            parent, key = error.keys[:-1], str(error.keys[-1])
            lacking = [known for known in error.known if (*parent, known) in missing]
            if meant := difflib.get_close_matches(key.lower(), lacking, n=1):
                del missing[(*parent, *meant)]
                error = replace(error, known=tuple(meant))
        if error.kind != "missing":
            yield error
    yield from missing.values()


def _message(error: _FieldError, keys: Keys) -> str:
    subject, context = _subject(keys), error.details.get("ctx", {})
    if error.kind in _UNKNOWN:
        key, colon, _ = str(keys[-1]).partition(":")
        if colon:  # In {key:value} the value, which may be a secret, has become part of the key.
            return f'put a space after "{key}:"'
        return f'unknown key "{key}"; {suggest(key.lower(), error.known)}'
    if error.kind == "missing":
        return f"{subject} is missing; add it"
    if error.details["loc"][-1:] == ("[key]",):
        subject = f"the key {subject}"
    if error.expected:
        empty = error.details["input"] is None
        return f"{subject} {'has no value; it ' if empty else ''}must be {error.expected}"
    if rule := _RULES.get(error.kind):
        bounds = {term: f"{n:g}" for term, n in context.items() if isinstance(n, float)}
        text = rule.format_map(context | bounds)
        if error.kind.startswith("union_tag"):
            text = text.replace("'", '"')
    elif error.kind in ("value_error", "assertion_error"):
        text = str(context["error"])
    else:
        # What follows the comma is the parser's account, which may quote the value.
        text = re.sub(r"^\w+ should", "must", error.details["msg"].partition(", ")[0])
    if text.startswith("must "):
        return f"{subject} {text}"
    return f"in {subject}: {text}" if keys else text


def _subject(keys: Keys) -> str:
    if not keys:
        return "the file"
    if isinstance(keys[-1], int):
        return f"entry {keys[-1] + 1} of {_subject(keys[:-1])}"
    return f'"{keys[-1]}"'
