"""What is known of a collection of items from the steps that made it, without reading it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from pinfold.items import ItemFile
from pinfold.records.runs import base_name


@dataclass(eq=False)
class Computed:
    """A field or an output that a step made. The flow is told if nothing ever reads it."""

    title: str
    is_output: bool
    read: bool = False


@dataclass(frozen=True)
class Lineage:
    computed: Mapping[str, tuple[Computed, ...]] = field(default_factory=dict)
    """By name. After a merge, a name may come from several steps."""
    parents: "tuple[ItemFile, Lineage] | None" = None
    """For parts, what they were split from."""
    grouped_by: tuple[str | None, ...] = ()
    """For each `group` on the way: its input column, or None where it took no such column."""
    last: frozenset[str] = frozenset()
    """The step that gave the items their last output, or after a merge each such step."""
    whole: bool = True
    """Whether it accounts for every input item, as `rejected` and `errored` do not."""

    def but(self, **changes: object) -> Self:
        return replace(self, **changes)  # type: ignore[arg-type]

    def plus(self, name: str, value: Computed) -> Self:
        return self.but(computed={**self.computed, name: (value,)})

    def answered(self, name: str, step: str, value: Computed) -> Self:
        return self.plus(name, value).but(last=frozenset([step]))

    @property
    def earlier(self) -> set[str]:
        """What was computed before the last output. An item that stopped early lacks some of it."""
        return self.computed.keys() - {base_name(step) for step in self.last}

    def mark_read(self, names: Iterable[str] | None = None) -> None:
        """Those names, or else all: a function of the project may read any."""
        for name in self.computed if names is None else names:
            for value in self.computed.get(name, ()):
                value.read = True

    def mark_outputs_read(self, but: Collection[str] = ()) -> None:
        for name, values in self.computed.items():
            for value in values:
                value.read |= value.is_output and name not in but

    def grouped(self, by: str | None) -> "Lineage":
        is_column = by and "." not in by and by not in (*self.computed, "output", "parent")
        column = by if is_column and not (self.parents or self.grouped_by) else None
        return Lineage(grouped_by=(*self.grouped_by, column), whole=self.whole)

    def merged(self, other: "Lineage") -> "Lineage":
        both = (self, other)
        names = dict.fromkeys([*self.computed, *other.computed])
        # Where one side has a line for each input item, a group on the other is only a summary.
        by_item = any(each.whole and not each.grouped_by for each in both)
        same_parents = self.parents and other.parents and self.parents[0] == other.parents[0]
        return Lineage(
            computed={n: (*self.computed.get(n, ()), *other.computed.get(n, ())) for n in names},
            parents=self.parents if same_parents else None,
            grouped_by=() if by_item else tuple(dict.fromkeys(self.grouped_by + other.grouped_by)),
            last=self.last | other.last,
            whole=self.whole or other.whole,
        )
