"""Eval suites."""

import operator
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

_Rate = Annotated[float, Field(gt=0, lt=1)]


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


class JudgedExpectation(Spec):
    judge: Name
    """The agent spec evals/judges/NAME.yaml."""
    require: str
    """A CEL condition on `verdict`, the judge's output."""
    human: str | None = None
    """A withheld column of people's yes or no to the same question, to compare the judge with."""


class Criterion(Spec):
    """A slice of the cases that must pass too."""

    where: str
    """A CEL condition on `case`."""
    threshold: _Rate | None = None
    target: _Rate | None = None
    every: bool = False
    """In place of `threshold` and `target`: each of its cases must pass every trial."""

    @model_validator(mode="after")
    def _check_standard(self) -> Self:
        if [self.threshold is None, self.target is None] != [self.every, self.every]:
            raise ValueError('give "threshold" and "target", or else "every: true"')
        if self.threshold and self.target and self.target <= self.threshold:
            raise ValueError("target must be above threshold")
        return self


class Labels(Spec):
    """What precision, recall and the confusion matrix compare."""

    predicted: str
    """A CEL expression such as `output.label`."""
    actual: str
    """A CEL expression on `case`, such as `case.expected`."""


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
    expect: dict[Name, str | Expectation | JudgedExpectation] = {}
    """Named CEL conditions, Python functions or model judges. An item must also be accepted."""
    # The next two are left out of a dump where unset, so that older suites keep their digests.
    criteria: Annotated[dict[Name, Criterion], Field(exclude_if=operator.not_)] = {}
    labels: Annotated[Labels | None, Field(exclude_if=operator.not_)] = None
    threshold: _Rate
    """The pass rate that must be beaten."""
    target: _Rate
    """The pass rate that a healthy bundle has."""
    trials: Annotated[int, Field(ge=1, le=100)] = 1
    """How often each case is tried."""
    margin: _Rate = 0.05
    """With `--against`: how much worse than the release still counts as no worse."""
    factors: Factors = Factors()

    def withholds(self, column: str) -> bool:
        return column in self.withheld or column.lower().startswith("expected")

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.target <= self.threshold:
            raise ValueError("target must be above threshold")
        return self
