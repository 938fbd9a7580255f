"""`pinfold.Items` and `pinfold.Results`: what a flow hands from step to step."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from pinfold.engine.context import RunContext
from pinfold.engine.field_step import FieldStep
from pinfold.errors import UsageError
from pinfold.items import Item, ItemFile


class Items:
    """A flow's input. Iterating gives the items accepted so far, in input order."""

    def __init__(self, file: ItemFile) -> None:
        self._file = file

    def __len__(self) -> int:
        return len(self._file)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._file)

    def with_field(
        self, name: str, function: Callable[[Item], Any], *, seconds: float | None = 300
    ) -> Self:
        """The same items with one more field, which agents may then see.

        `function` may be a Prefect task. It runs on several items at once, for up to `seconds`
        each, and must be pure: a replay calls it again.
        """
        run = RunContext.current("with_field")
        if seconds is not None and not seconds > 0:
            raise UsageError("with_field: seconds must be above 0, or None for no time limit")
        return type(self)(FieldStep(run, name, function, seconds).map(self._file))


class Results(Items):
    """Items that have been through an agent and its gate. A flow returns these."""
