"""Turning what a project's code returns into JSON that a recording can hold, and back."""

import base64
import math
from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, JsonValue, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, PydanticSerializationError, to_jsonable_python

from pinfold.records.nesting import MAX_DEPTH

_INFINITIES = {"Infinity": math.inf, "-Infinity": -math.inf}
_BASE64 = "base64"


class NestingError(ValueError):
    def __str__(self) -> str:
        return (
            f"the value is nested over {MAX_DEPTH} levels deep, or contains itself, "
            "so it cannot be recorded; flatten it"
        )


def to_json(value: object, depth: int = 0) -> JsonValue:
    """NaN becomes null, infinity text, NumPy's values Python's, and binary data base64."""
    if depth > MAX_DEPTH:
        raise NestingError
    if value is None or type(value) in (str, int, bool):
        return value  # type: ignore[return-value]
    match value:
        case float() if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
        case float():
            return None if math.isnan(value) else float(value)
        case bytes() | bytearray() | memoryview():
            try:
                return str(value, "utf-8")
            except UnicodeDecodeError:
                return {_BASE64: base64.b64encode(value).decode()}
        case dict():
            return {_key(key): to_json(each, depth + 1) for key, each in value.items()}
        case list() | tuple() | set() | frozenset() | Iterator():
            return [to_json(each, depth + 1) for each in value]
    try:
        plain = to_jsonable_python(value, fallback=_from_numpy)
    except (UnicodeDecodeError, PydanticSerializationError):
        # Pydantic has no JSON for binary data in a model or an array, but can hand it over.
        plain = TypeAdapter(Any).dump_python(value, by_alias=True, fallback=_from_numpy)
        if type(plain) is type(value):
            raise
    return to_json(plain, depth)


def _key(key: object) -> str:
    if type(key) is str:
        return key
    [text] = to_jsonable_python({key: None}, fallback=_from_numpy)
    return str(text)


def _from_numpy(value: Any) -> object:
    if not hasattr(value, "tolist"):  # NumPy's arrays and numbers, without importing NumPy
        raise TypeError(
            f"a value of type {type(value).__name__} has no JSON form; "
            "turn it into text, a list or a dict"
        )
    # A finer time or duration would become a bare count of nanoseconds.
    if (kind := getattr(getattr(value, "dtype", None), "kind", None)) in ("M", "m"):
        value = value.astype(f"{kind}8[us]")
    return value.tolist()


class ResultParser:
    """Parses what `to_json` made as a type annotation says."""

    def __init__(self, annotation: Any) -> None:
        # In a list, since Pydantic takes no config for a bare model or dataclass.
        config = ConfigDict(arbitrary_types_allowed=True)
        self._adapter = TypeAdapter(list[annotation], config=config)

    def parse(self, result: JsonValue) -> Any:
        """`result` is changed in place."""
        holder = [result]
        try:
            return self._adapter.validate_python(holder)[0]
        except ValidationError as error:
            # Its errors are the places where the annotation wants what JSON could not hold.
            for problem in error.errors():
                _restore(holder, problem)
        return self._adapter.validate_python(holder)[0]


def _restore(holder: Any, problem: ErrorDetails) -> None:
    parent, key, value = None, None, holder
    for part in problem["loc"]:  # It also has the names of a union's members.
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            parent, key, value = value, part, value[part]
    if parent is None or value is not problem["input"]:
        return
    match problem["type"], value:
        case "float_type", None:
            parent[key] = math.nan
        case "bytes_type", {"base64": str(text)}:
            parent[key] = base64.b64decode(text)
        case "is_instance_of", _:
            parent[key] = _to_numpy(value, problem["ctx"]["class"])


def _to_numpy(value: JsonValue, class_name: str) -> object:
    import numpy as np

    def with_floats(each: JsonValue) -> Any:
        if isinstance(each, list):
            return list(map(with_floats, each))
        if isinstance(each, str):
            return _INFINITIES.get(each, each)
        return math.nan if each is None else each

    if class_name == "ndarray":
        return np.array(with_floats(value))
    scalar = np.sctypeDict.get(class_name)
    return scalar(with_floats(value)) if scalar else value
