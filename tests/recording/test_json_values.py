"""What a tool returns is recorded, read back from its stored line, and given to the caller."""

import json
import math
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray
from pydantic import BaseModel, Field

import pinfold
from pinfold.gate.parsing import SchemaError, json_object
from pinfold.recording import scope
from pinfold.recording.tape import Recorder, Tape
from pinfold.records.encoding import encode
from pinfold.records.nesting import MAX_DEPTH
from pinfold.records.recording import Call
from pinfold.secrets import Secrets

BINARY = b"\x89PNG\xff"


class Scan(BaseModel):
    image: bytes = Field(alias="Image")
    score: float
    spare: float | None = None


@dataclass
class Fit:
    weights: np.ndarray
    day: date


def call_and_replay(value, annotation=Any, argument=None):
    """The recorded result, and what the caller gets, which a replay must give too."""

    def look_up(argument):
        return value

    look_up.__annotations__["return"] = annotation
    tool, calls = pinfold.tool(look_up), []
    with scope.enter(tape=Tape("step", "1", [], Recorder(calls.append, Secrets({})))):
        live = tool(argument)
    [stored] = [Call.model_validate_json(encode(call)) for call in calls]
    with scope.enter(tape=Tape("step", "1", [stored], None)):
        assert repr(tool(argument)) == repr(live)
    return stored.response, live


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("value", "annotation", "recorded"),
    [
        (math.nan, float, None),
        ([1.5, math.nan, -math.inf], list[float], [1.5, None, "-Infinity"]),
        ({"a": math.nan}, dict[str, int | float], {"a": None}),
        (np.float32(0.5), np.float32, 0.5),
        (np.int64(3), np.int64, 3),
        (np.bool_(True), np.bool_, True),
        (np.array([[1, 2]]), np.ndarray, [[1, 2]]),
        (np.array([np.nan, np.inf]), NDArray[np.float64], [None, "Infinity"]),
        (b"caf\xc3\xa9", bytes, "café"),
        (BINARY, bytes | None, {"base64": "iVBOR/8="}),
        (Decimal("1.10"), Decimal, "1.10"),
        (
            Scan(Image=BINARY, score=math.nan),
            Scan,
            {"Image": {"base64": "iVBOR/8="}, "score": None, "spare": None},
        ),
        (Fit(np.array([0.5]), date(2024, 1, 2)), Fit, {"weights": [0.5], "day": "2024-01-02"}),
    ],
)
def test_a_result_comes_back_as_its_annotation_says(value, annotation, recorded):
    stored, given = call_and_replay(value, annotation, argument=value)
    assert (stored, repr(given)) == (recorded, repr(value))


def test_with_no_annotation_the_caller_gets_the_json():
    value = {np.int64(1): np.float64("nan"), 2: (np.datetime64("2024-01-02T03:04", "ns"), {3})}
    expected = {"1": None, "2": ["2024-01-02T03:04:00", [3]]}
    assert call_and_replay(value) == (expected, expected)


def test_a_generator_is_read_once():
    assert call_and_replay(iter([1, BINARY, 2]))[0] == [1, {"base64": "iVBOR/8="}, 2]


def test_an_answer_too_deep_to_read_back_is_refused():
    assert json_object(json.dumps({"x": nested(MAX_DEPTH - 1)}))
    with pytest.raises(SchemaError, match="nested over 190 levels"):
        json_object(json.dumps({"x": nested(199)}))


def test_the_deepest_result_that_is_accepted_can_be_read_back():
    assert call_and_replay(nested(MAX_DEPTH))[0] == nested(MAX_DEPTH)


@pytest.mark.parametrize(
    ("value", "message"),
    [(nested(210), "nested over 190 levels"), ({"a": object()}, "type object has no JSON form")],
)
def test_a_result_that_cannot_be_recorded_fails_its_call(value, message):
    with pytest.raises(pinfold.CallFailed, match=f"look_up failed: .*{message}"):
        call_and_replay(value)
