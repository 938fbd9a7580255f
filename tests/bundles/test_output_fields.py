import enum
from typing import Literal

import pytest
from pydantic import BaseModel

from pinfold.bundles import output_fields


class Grade(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Line(BaseModel):
    kind: Literal["goods", "tax"]
    amount: float
    lines: "list[Line]" = []


class Everything(BaseModel):
    label: Literal["yes", "no"]
    urgent: bool
    grade: Grade | None
    tags: list[Literal["a", "b"]]
    line: Line
    either: Literal["other"] | str
    intent: str
    reason: str | None


def test_only_closed_sets_of_values_and_choices_are_enumerated():
    assert output_fields.of_schema(Everything.model_json_schema(), ["intent"]) == {
        "label": ["yes", "no"],
        "urgent": ["true", "false"],
        "grade": ["1", "2"],
        "tags": ["a", "b"],
        "line.kind": ["goods", "tax"],
        "intent": [],
    }
    assert output_fields.of_schema(Line.model_json_schema()) == {"kind": ["goods", "tax"]}


@pytest.mark.parametrize(
    ("output", "field", "values"),
    [
        ({"label": "yes"}, "label", ["yes"]),
        ({"urgent": False}, "urgent", ["false"]),
        ({"grade": None}, "grade", ["null"]),
        ({"tags": ["b", "a", "b"]}, "tags", ["b", "a"]),
        ({"tags": []}, "tags", ["[]"]),
        ({"lines": [{"kind": "tax"}, {"kind": "goods"}]}, "lines.kind", ["tax", "goods"]),
        ({"line": None}, "line.kind", ["null"]),
        ({"a.b": 1}, "a.b", ["1"]),
        ({"other": "yes"}, "label", []),
    ],
)
def test_a_field_gives_its_distinct_values_as_text(output, field, values):
    assert output_fields.values_at(output, field) == values
