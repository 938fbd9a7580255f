"""The first layer: a model's text becomes plain JSON that fits the schema, or it goes no further.

No message here quotes a value, since messages reach the results file and rejected values must not.
"""

import json
import math
import re
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ValidationError

from pinfold.records.recording import Violation

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*)\n\s*```\s*", re.DOTALL)
_MOST_MESSAGES = 10


class Misshapen(Exception):
    def __init__(self, *messages: str, rule: str = "schema") -> None:
        self.violations = [Violation(rule=rule, message=message) for message in messages]


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise Misshapen("the answer is not valid JSON") from None
    if not isinstance(value, dict):
        raise Misshapen("the answer is not a JSON object")
    return value


def conform(text: str, model: type[BaseModel], most_bytes: int) -> dict[str, Any]:
    if len(text.encode(errors="replace")) > most_bytes:
        raise Misshapen(f"the answer is over {most_bytes:,} bytes", rule="limits.output_bytes")
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    json_object(text)
    try:
        parsed = model.model_validate_json(text)
        if not finite(parsed):
            raise Misshapen("the answer holds a number that is not finite")
        return json_object(parsed.model_dump_json(by_alias=True))
    except Misshapen:
        raise
    except ValidationError as error:
        raise Misshapen(*explain(error)) from None
    except Exception as error:
        raise Misshapen(f"the schema's own code raised {type(error).__name__}") from None


def explain(error: ValidationError) -> list[str]:
    messages = []
    for each in error.errors(include_url=False, include_input=False):
        place, message = each["loc"], each["msg"]
        if each["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            place, message = place[:-1], "a field that the schema does not have is not allowed"
        elif each["type"] == "union_tag_invalid":
            message = "the tag is none of those allowed"
        messages.append(f"{'.'.join(map(str, place))}: {message}" if place else message)
    return list(dict.fromkeys(messages))[:_MOST_MESSAGES]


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
        case list() | tuple():
            return all(map(finite, value))
    return True
