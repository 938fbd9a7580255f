"""Eval suites."""

from typing import Annotated, Self

from pydantic import (
    Field,
    JsonValue,
    model_validator,
)

from pinfold.specs.base import (
    Encoding,
    Name,
    Reference,
    Spec,
)

TODO_COLUMN = "expected_todo"
"""Marks a case as unfilled, for as long as its other withheld columns are empty."""


class Factors(Spec):
    """Which factors experiments vary, and what they put in their place."""

    only: list[str] = []
    """Patterns such as `prompt:*`. The default is every factor."""
    skip: list[str] = []
    alternatives: dict[str, JsonValue] = {}
    """By factor: another model, index or tool, a step's fallback output, a parameter's value."""


class Expectation(Spec):
    python: Reference
    """A function of `case` and `result` that returns whether the result is right."""


class Suite(Spec):
    """evals/FLOW.yaml: the cases that a flow is judged on, and how."""

    cases: str
    """A table. The flow gets every column but those in `withheld`."""
    encoding: Encoding = None
    """The encoding of a text table, where it is none of the usual ones."""
    files: list[str] | None = None
    """The columns that hold paths of files. The default is the flow's run setting."""
    withheld: list[str] = ["expected"]
    """Columns hidden from the flow, as is any whose name begins with `expected`."""
    expect: dict[Name, str | Expectation] = {}
    """Named CEL conditions on `case`, `output` and `outputs`. An item must also be accepted."""
    threshold: Annotated[float, Field(gt=0, lt=1)]
    """The pass rate that must be beaten."""
    target: Annotated[float, Field(gt=0, lt=1)]
    """The pass rate that a healthy bundle has."""
    trials: Annotated[int, Field(ge=1, le=100)] = 1
    """How often each case is tried."""
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """With `--against`: how much worse than the release still counts as no worse."""
    factors: Factors = Factors()

    def withholds(self, column: str) -> bool:
        return column in self.withheld or column.lower().startswith("expected")

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target <= self.threshold:
            raise ValueError("target must be above threshold")
        return self
