"""The share of each value of an enumerated output field: in a run, over time, and in one case."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import dropwhile, islice, product
from operator import add, sub
from typing import NamedTuple

from pydantic import JsonValue, computed_field

from pinfold import cache
from pinfold.bundles import output_fields, transfer
from pinfold.bundles.output_fields import EnumeratedFields, values_at
from pinfold.engine.tally import ValueTally
from pinfold.errors import DamageError, UsageError
from pinfold.history import cases
from pinfold.history.cases import CaseResult, ResultLine
from pinfold.history.serialization import IsoTime
from pinfold.log import logger
from pinfold.recording.item_tree import ItemTree
from pinfold.recording.reader import Recording
from pinfold.records.encoding import Part
from pinfold.records.runs import StepSummary, base_name
from pinfold.store import runs
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run

RESULTS = "(results)"
"""Stands for a step whose outputs are the flow's results, whichever step gave them."""
MOST_RECOUNTED = 20_000
"""A history leaves out the runs with no stored counts once it has read this many of their items."""
_EARLIER_RUNS = 4
_RUNS_SEARCHED = 24


class StepField(NamedTuple):
    step: str
    field: str

    def __str__(self) -> str:
        return f"{self.step}.{self.field}"


class FieldShares(Part):
    """Where the field is a list, an output counts for each entry, so the shares may exceed 1."""

    step: str
    field: str
    outputs: int
    """How many outputs of the step were accepted."""
    counts: dict[str, int]

    @property
    def key(self) -> StepField:
        return StepField(self.step, self.field)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def shares(self) -> dict[str, float]:
        return {value: round(self.share(value), 6) for value in self.counts}

    def share(self, value: str) -> float:
        return self.counts.get(value, 0) / self.outputs

    def __add__(self, other: "FieldShares") -> "FieldShares":
        counts = self.counts | {v: self.counts.get(v, 0) + n for v, n in other.counts.items()}
        return self.model_copy(update={"outputs": self.outputs + other.outputs, "counts": counts})


class RunShares(Part):
    run_id: str
    bundle_id: str
    started_at: IsoTime
    items: int
    fields: list[FieldShares]

    def of(self, key: StepField) -> FieldShares | None:
        return next((each for each in self.fields if each.key == key), None)


def pooled(fields: Iterable[FieldShares]) -> dict[StepField, FieldShares]:
    totals: dict[StepField, FieldShares] = {}
    for each in fields:
        totals[each.key] = totals[each.key] + each if each.key in totals else each
    return totals


def most_notable(series: Sequence[FieldShares]) -> list[str]:
    """One field's values in some runs: those that moved beyond chance, and then the commonest."""
    total = reduce(add, series)

    def rank(value: str) -> tuple[float, float]:
        usual, shares = total.share(value), [each.share(value) for each in series]
        noise = [2 * math.sqrt(usual * (1 - usual) / each.outputs) for each in series]
        return max(max(map(sub, shares, noise)) - min(map(add, shares, noise)), 0), usual

    return sorted(total.counts, key=rank, reverse=True)


def is_sample(run: Run) -> bool:
    """Whether it says how the flow fares. A restatement redoes chosen items only."""
    return run.plan.purpose == "run" and run.plan.restates is None


class ShareReader:
    """Reads the counts in a run's end record, or else counts the outcomes in its recording.

    An earlier Pinfold stored no counts, and an erasure leaves none.
    """

    def __init__(self, in_results: EnumeratedFields | None = None) -> None:
        """`in_results` are fields to count in each run's results too, as the step `RESULTS`."""
        self._in_results = in_results
        self._fields: dict[str, dict[str, EnumeratedFields]] = {}

    def of(self, run: Run) -> RunShares:
        """A run with no results has no shares."""
        stored = (
            FieldShares(step=step.name, field=field, outputs=step.counts.accepted, counts=counts)
            for step in _output_steps(run)
            for field, counts in (step.values or {}).items()
        )
        fields = [
            *(self._recount(run) if _lacks_counts(run) else stored),
            *self._count_results(run),
        ]
        return RunShares(
            run_id=run.id,
            bundle_id=run.plan.bundle_id,
            started_at=run.start.started_at,
            items=run.plan.input.items,
            fields=[each for each in fields if each.counts],
        )

    def over_time(self, newest_first: Iterable[Run]) -> Iterator[RunShares]:
        """Of the runs that have any. A damaged one is left out, with a warning."""
        recounted = 0
        for run in newest_first:
            if self._in_results or _lacks_counts(run):
                if recounted >= MOST_RECOUNTED:
                    continue
                recounted += run.plan.input.items
            try:
                if (found := self.of(run)).fields:
                    yield found
            except (DamageError, UsageError) as error:
                logger.warning(f"the shares of run {run.id} cannot be read: {error}")

    def _recount(self, run: Run) -> Iterator[FieldShares]:
        declared, wanted = self._declared(run), {}
        for step in _output_steps(run):
            stored: EnumeratedFields = {field: [] for field in step.values or ()}
            if fields := stored | declared.get(base_name(step.name), {}):
                wanted[step.name] = fields
        if wanted:
            recording = Recording.of(run)
            for name, fields in wanted.items():
                accepted = (each for each in recording.outcomes(name) if each.status == "accepted")
                yield from _count(name, fields, (each.output for each in accepted))

    def _count_results(self, run: Run) -> list[FieldShares]:
        if not self._in_results:
            return []
        with cache.scratch() as scratch:
            return _count(RESULTS, self._in_results, _outputs(cases.stored_lines(run, scratch)))

    def _declared(self, run: Run) -> dict[str, EnumeratedFields]:
        if (bundle_id := run.plan.bundle_id) not in self._fields:
            with cache.scratch() as scratch:
                bundle = transfer.fetch_specs(run.folder.store, bundle_id, scratch)
                self._fields[bundle_id] = output_fields.of_bundle(bundle)
        return self._fields[bundle_id]


def _output_steps(run: Run) -> list[StepSummary]:
    steps = run.end.steps if run.end and run.end.results else []
    return [step for step in steps if step.kind in ("agent", "output") and step.counts.accepted]


def _lacks_counts(run: Run) -> bool:
    return any(step.values is None or run.erasures for step in _output_steps(run))


def _outputs(lines: Iterable[ResultLine]) -> Iterator[JsonValue]:
    return (line["output"] for line in lines if line["output"] is not None)


def _count(step: str, fields: EnumeratedFields, outputs: Iterable[JsonValue]) -> list[FieldShares]:
    tally, total = ValueTally(fields), 0
    for output in outputs:
        tally.add(output)
        total += 1
    counted = tally.counts.items()
    return [FieldShares(step=step, field=k, outputs=total, counts=counts) for k, counts in counted]


def with_earlier(run: Run) -> list[RunShares]:
    """A run's shares after those of the last few of its flow and channel. Empty if it has none."""
    reader, store, plan = ShareReader(), run.folder.store, run.plan
    if not (own := list(reader.over_time([run]))):
        return []
    listed = runs.newest(store) if plan.purpose != "trial" else iter(())
    older = islice(dropwhile(run.id.__ne__, listed), 1, _RUNS_SEARCHED + 1)
    alike = (
        each
        for each in in_parallel(partial(runs.load_unless_damaged, store), older)
        if each and is_sample(each) and each.plan.flow == plan.flow
        if each.plan.channel == (plan.channel or plan.parent_channel)
    )
    return [*own, *islice(reader.over_time(alike), _EARLIER_RUNS)][::-1]


class ShareChange(Part):
    step: str
    field: str
    value: str
    before: float
    after: float

    @property
    def change(self) -> float:
        return self.after - self.before


def share_changes(first: Run, second: Run) -> list[ShareChange]:
    """For each value of the fields that both have, the one that moved furthest first."""
    reader = ShareReader()
    if len(both := [each for run in (first, second) for each in reader.over_time([run])]) < 2:
        return []
    before, after = both
    found = (
        ShareChange(**new.key._asdict(), value=v, before=old.share(v), after=new.share(v))
        for new in after.fields
        if (old := before.of(new.key))
        for v in old.counts | new.counts
        if old.share(v) or new.share(v)
    )
    return sorted(found, key=lambda each: -abs(each.change))


CaseShares = dict[StepField, list[list[str]]]
"""For each field, the values in each of a case's accepted outputs. Its parts have one each."""


class CaseValues:
    """The values that a run gave each of its cases."""

    def __init__(self, run: Run, fields: Collection[StepField]) -> None:
        self._tree, self._fields = ItemTree(Recording.of(run)), fields
        # A summary beside the rows' own results belongs to no case.
        self._in_groups = bool(run.end and run.end.grouped_by)

    def of(self, result: CaseResult) -> CaseShares:
        nodes = [self._tree.input(row.id) for row in result.case.rows]
        seen = set(nodes)
        for node in nodes:
            for each in (*node.parts, *(node.groups if self._in_groups else ())):
                if each not in seen:
                    seen.add(each)
                    nodes.append(each)
        outcomes = (each for node in nodes for each in self._tree.outcomes(node))
        outputs = [(each.step, each.output) for each in outcomes if each.status == "accepted"]
        outputs += [(RESULTS, output) for output in _outputs(result.lines)]
        found: CaseShares = defaultdict(list)
        for (step, output), key in product(outputs, self._fields):
            if key.step == step and (values := values_at(output, key.field)):
                found[key].append(values)
        return dict(found)
