"""Python values as JSON values, which is all that a recording can hold."""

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


class _Unfit(Exception):
    """Why a value cannot be JSON, worded to follow the name of its column."""


def json_fields(record: object, where: str) -> dict[str, JsonValue]:
    if not isinstance(record, Mapping):
        raise UsageError(
            f'{where}: a row must be an object with named fields, such as {{"text": "…"}}'
        )
    fields = {}
    for key, value in record.items():
        try:
            fields[_key(key)] = _json(value, depth=1)
        except _Unfit as unfit:
            column = str(key).encode(errors="backslashreplace").decode()
            raise UsageError(f'{where}: "{column}" {unfit}') from None
    return fields


def _json(value: object, depth: int) -> JsonValue:
    if depth > limits.MAX_DEPTH:
        raise _Unfit(f"is nested over {limits.MAX_DEPTH} levels deep; flatten it")
    match value:
        case Enum():
            return _json(value.value, depth)
        case str():
            return _text(value)
        case None | bool() | int():
            return value
        case float() if math.isfinite(value):
            return float(value)
        case float():
            raise _Unfit("holds NaN or an infinite number; use null for a missing value")
        case Mapping():
            return {_key(key): _json(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_json(item, depth + 1) for item in value]
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Decimal() | UUID() | PurePath():
            return str(value)
        case BaseModel():
            return _json(value.model_dump(mode="json"), depth)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, without importing NumPy
        return _json(value.tolist(), depth + 1)
    raise _Unfit(
        f"holds a value of type {type(value).__name__}, which JSON cannot; "
        "turn it into text or a list, or leave it out"
    )


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise _Unfit("has a name or key that is not text; make it text")
    return _text(key)


def _text(text: str) -> str:
    if len(text) > limits.MAX_ROW:
        raise _Unfit(f"has over {limits.MAX_ROW:,} characters; shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _Unfit(
            "holds half of a character (a lone surrogate), as when text is cut inside an emoji; "
            "remove it"
        ) from None
    return str(text)
