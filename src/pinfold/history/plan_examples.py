"""The sampled items that a plan's candidate answers differently, read from the plan's trials."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from pinfold import cache
from pinfold.errors import DamageError
from pinfold.history import cases, outcomes
from pinfold.history.cases import CaseResult, ResultIndex, ResultLine
from pinfold.records.encoding import Part
from pinfold.records.impacts import Impact, TrialPair
from pinfold.store import Store, runs


class PlanExample(Part):
    run_id: str
    item: str
    fields: dict[str, Any]
    """Those of its first input item."""
    recorded: list[ResultLine]
    candidate: list[ResultLine]
    noise: bool
    """The current bundle, asked again, differs from the record too."""


def examples(store: Store, impact: Impact, most: int) -> list[PlanExample]:
    """Those that the current bundle still answers as before come first."""
    found: list[PlanExample] = []
    for pair in impact.sample.trials if impact.sample else ():
        with suppress(DamageError):  # `gc` has taken a run.
            found += _differing(store, pair, impact.sample.fields if impact.sample else [])
    return list(islice(sorted(found, key=lambda each: each.noise), most))


def _differing(store: Store, pair: TrialPair, fields: list[str]) -> Iterator[PlanExample]:
    with cache.scratch() as scratch:
        current, candidate = (
            ResultIndex(cases.stored_lines(run, scratch), run.end.grouped_by if run.end else ())
            for run in (runs.load(store, each) for each in (pair.current, pair.candidate))
        )
        for recorded in cases.of_run(runs.load(store, pair.run_id), scratch):
            old, new = current.of(recorded.case), candidate.of(recorded.case)
            if new.lines and _differs(new, recorded, fields):
                yield PlanExample(
                    run_id=pair.run_id,
                    item=recorded.case.id,
                    fields=recorded.case.rows[0].fields,
                    recorded=recorded.lines,
                    candidate=new.lines,
                    noise=_differs(old, recorded, fields),
                )


def _differs(one: CaseResult, other: CaseResult, fields: list[str]) -> bool:
    return outcomes.by_line(one, fields) != outcomes.by_line(other, fields)
