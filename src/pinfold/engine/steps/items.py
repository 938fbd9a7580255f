"""`pinfold.Items` and `pinfold.Results`: what a flow hands from step to step."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from pydantic import BaseModel

from pinfold.engine.context import RunContext
from pinfold.engine.lineage import Lineage
from pinfold.engine.steps import group, merge, split
from pinfold.engine.steps.field import FieldStep
from pinfold.engine.steps.output import OutputStep
from pinfold.errors import UsageError
from pinfold.items import Item, ItemFile
from pinfold.records.recording import Status


class Items:
    """A flow's input. Iterating gives the items accepted so far, in input order.

    A function that a method takes may be a Prefect task. It runs on several items at once, for up
    to `seconds` each, and must be pure: a replay calls it again.
    """

    def __init__(self, file: ItemFile, lineage: Lineage | None = None) -> None:
        self._file, self._lineage = file, lineage or Lineage()

    def __len__(self) -> int:
        self._wait_for_all()
        return len(self._file)

    def __iter__(self) -> Iterator[Item]:
        self._wait_for_all()
        self._lineage.mark_read()
        return iter(self._file)

    def _wait_for_all(self) -> None:
        if self._file.waiting:
            RunContext.current("a look at the items").waits.halt()

    def with_field(
        self, name: str, function: Callable[[Item], Any], *, seconds: float | None = 300
    ) -> Self:
        """The same items with one more field, which agents may then see."""
        run = self._read_by("with_field")
        step = FieldStep(run, name, function, seconds)
        value = run.computes(step.title, is_output=False)
        return type(self)(step.map(self._file), self._lineage.plus(name, value))

    def with_output(
        self,
        function: Callable[[Item], Any],
        *,
        schema: type[BaseModel] | None = None,
        policy: str | None = None,
        name: str | None = None,
        seconds: float | None = 300,
    ) -> "Results":
        """The same items with a computed output, such as a vote or a total.

        It must pass `schema`, and the checks and rules of `policy`, where those are given.
        Among an item's outputs it has the `name`, by default the function's.
        """
        run = self._read_by("with_output")
        own_name = getattr(function, "__name__", "")
        usable = own_name.isidentifier() and own_name not in run.job.bundle.catalog.agents
        name = name or (own_name if usable else "computed")
        step = OutputStep(run, name, function, schema, policy, seconds)
        value = run.computes(step.title, is_output=True)
        return Results(step.map(self._file), self._lineage.answered(name, step.label, value))

    def split(self, function: split.Splitter, *, seconds: float | None = 300) -> Self:
        """An item for each dict that `function` yields, with those fields over its parent's.

        Their ids are `PARENT/1`, `PARENT/2` and so on.
        """
        step = split.SplitStep(self._read_by("split"), function, seconds)
        parents, parts = step.parents_and_parts(self._file)
        return type(self)(parts, self._lineage.but(parents=(parents, self._lineage)))

    def join(self, name: str, *, allow_failed: bool = False) -> Self:
        """The parents of these parts, each with the field `name`: its parts' outputs, in order.

        A part that is not accepted gives its parent its status and reason. With `allow_failed`
        it is None in the list instead, unless no part is left.
        """
        run = RunContext.current("join")
        if self._lineage.parents is None:
            raise UsageError(f'join("{name}") takes the parts that one split made; these are not')
        parents, lineage = self._lineage.parents
        joined, dropped = split.join(run, parents, self._file, name, allow_failed=allow_failed)
        self._lineage.mark_outputs_read(but=dropped)
        value = run.computes(f"the joined field {name}", is_output=False)
        return type(self)(joined, lineage.plus(name, value))

    def group(self, field: str | None = None) -> "Items":
        """An item for each value of `field`, with that as its id, or the one item `all`.

        Its field `members` has each item's fields, `id` and `output`. Its field `left_out` has
        the ids of those that belong in it but were not accepted.
        """
        grouped = group.group(self._read_by("group"), self._file, field)
        return Items(grouped, self._lineage.grouped(field))

    @property
    def rejected(self) -> "Items":
        """The rejected items, as they entered the step that stopped them."""
        return self._stopped("rejected")

    @property
    def errored(self) -> "Items":
        """The errored items, as they entered the step that stopped them."""
        return self._stopped("errored")

    def merge(self, other: "Items") -> Self:
        """Both by id, in input order. An accepted item replaces one that is not."""
        run = RunContext.current("merge")
        if not isinstance(other, Items):
            raise UsageError(f"merge takes an earlier step's Results, not {type(other).__name__}")
        kind: Any = Results if isinstance(other, Results) else type(self)
        lineage = self._lineage.merged(other._lineage)
        merged = merge.merge(run, self._file, other._file, lineage.last)
        return kind(merged, lineage)  # type: ignore[no-any-return]

    def _stopped(self, status: Status) -> "Items":
        found = merge.stopped(RunContext.current(status), self._file, status)
        self._lineage.mark_outputs_read()  # An agent may be there only to reject.
        return Items(found, self._lineage.but(whole=False))

    def _read_by(self, what: str) -> RunContext:
        self._lineage.mark_read()
        return RunContext.current(what)


class Results(Items):
    """Items that have been through an agent and its gate. A flow returns these."""
