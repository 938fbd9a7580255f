"""The gate's first stage: parse a model's text as JSON, and validate it against the schema.

No message here quotes a value, since messages reach the results file and rejected values must not.
"""

import math
import re
from collections import deque
from collections.abc import Collection
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from pinfold import hashes
from pinfold.records.nesting import MAX_DEPTH, too_deep
from pinfold.records.recording import Violation, coded

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*)\n\s*```\s*", re.DOTALL)
_MAX_MESSAGES = 10


class SchemaError(Exception):
    def __init__(self, *messages: str, rule: str = "schema") -> None:
        self.violations = [Violation.of(rule, message) for message in messages]


def json_object(text: str) -> dict[str, Any]:
    try:
        value = from_json(text.encode())
    except ValueError:
        raise SchemaError(coded("invalid_json", "the answer is not valid JSON")) from None
    if not isinstance(value, dict):
        raise SchemaError(coded("not_an_object", "the answer is not a JSON object"))
    if too_deep(value):
        raise SchemaError(coded("too_deep", f"the answer is nested over {MAX_DEPTH} levels deep"))
    return value


def parse_output(text: str, model: type[BaseModel], max_bytes: int) -> dict[str, Any]:
    if len(text.encode(errors="replace")) > max_bytes:
        message = coded(f"over:{max_bytes:,}", f"the answer is over {max_bytes:,} bytes")
        raise SchemaError(message, rule="limits.output_bytes")
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    json_object(text)
    try:
        parsed = model.model_validate_json(text)
        if not finite(parsed):
            raise SchemaError(coded("not_finite", "the answer holds a number that is not finite"))
        return json_object(parsed.model_dump_json(by_alias=True))
    except SchemaError:
        raise
    except ValidationError as error:
        raise SchemaError(*explain(error, _schema_names(model))) from None
    except Exception as error:
        kind = type(error).__name__
        raise SchemaError(coded(f"raised:{kind}", f"the schema's own code raised {kind}")) from None


def field_names(model: type[BaseModel]) -> dict[str, str]:
    """An output's keys, each with the key that a model writes it under: none if computed."""
    names = {info.alias or name: "" for name, info in model.model_computed_fields.items()}
    for name, info in model.model_fields.items():
        written = info.validation_alias if isinstance(info.validation_alias, str) else name
        names[info.serialization_alias or name] = written
    return names


def as_written(output: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """An output as a model would have written it, so that it can meet the schema again."""
    names = field_names(model)
    return {names.get(key, key): value for key, value in output.items() if names.get(key, key)}


def names_in(schema: object) -> set[str]:
    """The names of a JSON Schema's fields, at any depth."""
    match schema:
        case dict():
            own = fields if isinstance(fields := schema.get("properties"), dict) else {}
            return {*own, *names_in(list(schema.values()))}
        case list():
            return {name for each in schema for name in names_in(each)}
    return set()


@cache
def _schema_names(model: type[BaseModel]) -> set[str]:
    return names_in(model.model_json_schema())


def explain(error: ValidationError, names: Collection[str] = ()) -> list[str]:
    """Pydantic's errors as messages. A key not in `names` is the model's own, shown as `*`."""
    messages = []
    for each in error.errors(include_input=False):
        place = [key if isinstance(key, int) or key in names else "*" for key in each["loc"]]
        message = each["msg"]
        if each["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            place, message = place[:-1], "a field that the schema does not have is not allowed"
        elif each["type"] == "union_tag_invalid":
            message = "the tag is none of those allowed"
        path = ".".join(map(str, place))
        message = f"{path}: {message}" if place else message
        # Only Pydantic's own errors have a URL, and `error` is what a project's validator raised.
        constraint = dict(each.get("ctx", {}))
        built_in = "url" in each and not isinstance(constraint.pop("error", None), Exception)
        kind = f"{each['type']}-{hashes.digest(repr(constraint))[:8]}"
        messages.append(coded(f"{kind}:{path}", message) if built_in else message)
    return list(dict.fromkeys(messages))[:_MAX_MESSAGES]


def finite(value: object) -> bool:
    match value:
        case float():
            return math.isfinite(value)
        case Decimal():
            return value.is_finite()
        case BaseModel():
            return finite(value.model_dump())
        case dict():
            return all(map(finite, value.values()))
        case list() | tuple() | set() | frozenset() | deque():
            return all(map(finite, value))
    return True
