"""Pydantic's errors in plain words, which never quote a value."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from pinfold.errors import suggest
from pinfold.yaml_reader.composing import Keys

MAPPING = 'a mapping of "key: value" lines'
_SHAPES = {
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


def locate(model: type[BaseModel], details: ErrorDetails) -> _Mistake:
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


def explain(mistakes: Sequence[_Mistake], base: Keys) -> Iterator[tuple[Keys, str]]:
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
            yield from min((list(explain(tried, base)) for tried in near), key=len)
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
