"""The enumerated fields of an output, whose values can be counted and compared between runs.

They are read from JSON Schemas and agent specs, so none of a bundle's code is imported.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import JsonValue

from pinfold.artifacts.catalog import path_of
from pinfold.bundles.bundle import Bundle
from pinfold.records.encoding import dumps
from pinfold.records.runs import base_name

EnumeratedFields = dict[str, list[str]]
"""By path, such as `label` or `verdict.grade`, the values that the schema declares.

A field with `choices` may declare none.
"""

_Schema = Mapping[str, Any]


def of_bundle(bundle: Bundle) -> dict[str, EnumeratedFields]:
    """By agent, for those that have any."""
    found = {agent: of_step(bundle, agent) for agent in bundle.catalog.agents}
    return {agent: fields for agent, fields in found.items() if fields}


def of_step(bundle: Bundle, step: str) -> EnumeratedFields:
    """For a step such as `classify` or `classify#2`. Only an agent's schema is in the bundle."""
    agent = base_name(step)
    if agent not in bundle.catalog.agents:
        return {}
    path = bundle.root / path_of("output", agent)
    schema = json.loads(path.read_bytes()) if path.exists() else {}
    return of_schema(schema, bundle.catalog.agents[agent].choices)


def of_schema(schema: _Schema, choices: Iterable[str] = ()) -> EnumeratedFields:
    """Literals, enums and booleans at any depth, optional or in lists, and fields with choices."""
    declared: EnumeratedFields = {}
    free = set()
    for path, leaf in _leaves(schema, schema.get("$defs", {}), (), frozenset()):
        name = ".".join(path)
        if (values := _declared(leaf)) is not None:
            declared[name] = list(dict.fromkeys([*declared.get(name, ()), *map(_text, values)]))
        elif leaf.get("type") != "null":
            free.add(name)
    closed = {name: values for name, values in declared.items() if name and name not in free}
    return closed | {name: closed.get(name, []) for name in choices}


def values_at(output: JsonValue, field: str) -> list[str]:
    """The distinct values of a field, as text: a string as it is, and any other value as JSON.

    A list gives each of its entries, and `[]` if it has none. An absent field gives nothing.
    """
    return list(dict.fromkeys(map(_text, _walk(output, field))))


def _walk(value: JsonValue, path: str) -> Iterator[JsonValue]:
    if isinstance(value, list) and value:
        for entry in value:
            yield from _walk(entry, path)
    elif not path or value in (None, []):
        yield value
    elif isinstance(value, dict):
        key, _, rest = (path, "", "") if path in value else path.partition(".")
        if key in value:
            yield from _walk(value[key], rest)


def _text(value: JsonValue) -> str:
    return value if isinstance(value, str) else dumps(value)


def _declared(leaf: _Schema) -> list[JsonValue] | None:
    if "const" in leaf:
        return [leaf["const"]]
    if "enum" in leaf:
        return list(leaf["enum"])
    return [True, False] if leaf.get("type") == "boolean" else None


def _leaves(
    node: _Schema, definitions: _Schema, path: tuple[str, ...], entered: frozenset[str]
) -> Iterator[tuple[tuple[str, ...], _Schema]]:
    """Each scalar type that a path may have. A recursive model is entered once."""
    if reference := node.get("$ref"):
        if (name := reference.rpartition("/")[2]) not in entered:
            yield from _leaves(definitions.get(name, {}), definitions, path, entered | {name})
    elif branches := node.get("anyOf") or node.get("oneOf"):
        for branch in branches:
            yield from _leaves(branch, definitions, path, entered)
    elif isinstance(entries := node.get("items"), dict):
        yield from _leaves(entries, definitions, path, entered)
    elif properties := node.get("properties"):
        for name, field in properties.items():
            yield from _leaves(field, definitions, (*path, name), entered)
    else:
        yield path, node
