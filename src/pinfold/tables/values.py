"""Converting Python values to JSON values, which are all that a recording can hold."""

import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from uuid import UUID

from pydantic import BaseModel, JsonValue

from pinfold.errors import UsageError
from pinfold.tables import limits


class _NotJson(Exception):
    """A value has no JSON form. The message is worded to follow its column's name."""


def json_fields(record: object, where: str) -> dict[str, JsonValue]:
    if not isinstance(record, Mapping):
        raise UsageError(
            f'{where}: a row must be an object with named fields, such as {{"text": "…"}}'
        )
    fields = {}
    for key, value in record.items():
        try:
            fields[_key(key)] = _to_json(value, depth=1)
        except _NotJson as error:
            column = str(key).encode(errors="backslashreplace").decode()
            raise UsageError(f'{where}: "{column}" {error}') from None
    return fields


def _to_json(value: object, depth: int) -> JsonValue:
    if depth > limits.MAX_DEPTH:
        raise _NotJson(f"is nested over {limits.MAX_DEPTH} levels deep; flatten it")
    match value:
        case Enum():
            return _to_json(value.value, depth)
        case str():
            return _text(value)
        case None | bool() | int():
            return value
        case float() if math.isfinite(value):
            return float(value)
        case float():
            raise _NotJson("holds NaN or an infinite number; use null for a missing value")
        case Mapping():
            return {_key(key): _to_json(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_to_json(item, depth + 1) for item in value]
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal() | UUID() | PurePath():
            return str(value)
        case BaseModel():
            return _to_json(value.model_dump(mode="json"), depth)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, without importing NumPy
        return _to_json(value.tolist(), depth + 1)
    raise _NotJson(
        f"holds a value of type {type(value).__name__}, which JSON cannot; "
        "turn it into text or a list, or leave it out"
    )


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise _NotJson("has a name or key that is not text; make it text")
    return _text(key)


def _text(text: str) -> str:
    if len(text) > limits.MAX_ROW:
        raise _NotJson(f"has over {limits.MAX_ROW:,} characters; shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _NotJson(
            "holds half of a character (a lone surrogate), as when text is cut inside an emoji; "
            "remove it"
        ) from None
    return str(text)
