"""What runs, evals and experiments have cost, added up by day, flow and the like."""

import gzip
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import islice, takewhile
from typing import Annotated

from pinfold.errors import DamageError, UsageError, suggest
from pinfold.history.run_filter import RunFilter, began_at
from pinfold.log import logger
from pinfold.recording.reader import Recording, segment_names
from pinfold.records.diagnoses import Diagnosis
from pinfold.records.encoding import Part
from pinfold.records.evals import Eval
from pinfold.records.experiments import Attribution, Shadow
from pinfold.records.impacts import Impact
from pinfold.records.recording import Reply, Usage
from pinfold.records.restatements import REHEARSAL
from pinfold.records.runs import OMITTED_IF_NONE
from pinfold.store import Store, batches, evidence, runs
from pinfold.store.objects import in_parallel

KEYS = ("day", "month", "flow", "channel", "kind")
_RUN_KINDS = ("run", "rerun", "fork", "restate")
_AT_ONCE = 256

_CallId = tuple[str, float]
"""A call's id and its seconds. A borrowed call has both in common with its original."""
_Key = Annotated[str | None, OMITTED_IF_NONE]


class Total(Part):
    """The spend of one group. Of its first five fields, it has those that were grouped by."""

    day: _Key = None
    month: _Key = None
    flow: _Key = None
    channel: _Key = None
    """Empty for what had no channel."""
    kind: _Key = None
    runs: int
    evals: int
    experiments: int
    model_calls: int
    input_tokens: int
    output_tokens: int
    cost: float | None
    """US dollars, or None where that of any call is unknown."""
    known_cost: float
    """The cost, or as much of it as is known."""
    unfinished: int
    """Runs and trials that were cut short or are still going. Their last calls may be missing."""


@dataclass(frozen=True)
class _Charge:
    at: datetime
    flow: str
    channel: str | None
    kind: str
    owner: str
    """The id of the run, the eval or the experiment."""
    usage: Usage
    unfinished: bool = False

    def key(self, name: str) -> str:
        if name in ("day", "month"):
            return self.at.astimezone().strftime("%Y-%m-%d" if name == "day" else "%Y-%m")
        return getattr(self, name) or ""


def parse_keys(by: str | Sequence[str]) -> list[str]:
    names = [each.strip() for each in (by.split(",") if isinstance(by, str) else by)]
    if unknown := [name for name in names if name not in KEYS]:
        raise UsageError(f'cannot total by "{unknown[0]}"; {suggest(unknown[0], KEYS)}')
    return list(dict.fromkeys(names))


def totals(store: Store, by: Sequence[str], only: RunFilter) -> list[Total]:
    """A total for each combination of the keys `by`, in their order."""
    groups = defaultdict[tuple[str, ...], list[_Charge]](list)
    for charge in _charges(store, only):
        groups[tuple(map(charge.key, by))].append(charge)
    return [_total(dict(zip(by, key, strict=True)), groups[key]) for key in sorted(groups)]


def _total(keys: dict[str, str], charges: list[_Charge]) -> Total:
    usage = sum((each.usage for each in charges), Usage())
    kinds = list({each.owner: each.kind for each in charges}.values())
    of_runs, of_evals = sum(kind in _RUN_KINDS for kind in kinds), kinds.count("eval")
    return Total(
        **keys,
        runs=of_runs,
        evals=of_evals,
        experiments=len(kinds) - of_runs - of_evals,
        model_calls=usage.model_calls,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cost=usage.cost,
        known_cost=usage.least_cost,
        unfinished=sum(each.unfinished for each in charges),
    )


def _charges(store: Store, only: RunFilter) -> Iterator[_Charge]:
    """An eval or a diagnosis counts by its record, and all else run by run.

    The record of another experiment would overstate: it includes the calls that its trials
    borrowed, and an experiment that is given again stores the same trials' usage again.
    """
    paid = _PaidUsage(store)
    for run, at in _listed(store, "runs", only):
        plan = run.plan
        usage = paid.less_borrowed(run, plan.parent) if plan.purpose == "fork" else paid.of(run)
        kind: str = "restate" if plan.restates else plan.purpose
        yield _Charge(at, plan.flow, plan.channel, kind, run.id, usage, _unfinished(run))
    if only.channel:  # No trial is of a channel.
        return
    evals = evidence.list_all(store, Eval)
    whole = {each.id: each for each in (*evals, *evidence.list_all(store, Diagnosis))}
    for record in whole.values():
        if only.matches(record.flow, None) and only.is_recent(record.at):
            kind = "eval" if isinstance(record, Eval) else "diagnose"
            yield _Charge(record.at, record.flow, None, kind, record.id, record.usage)
    others: dict[str, tuple[str, str | None]]
    others = {each.id: (each.kind, each.run_id) for each in evidence.list_all(store, Attribution)}
    shadows = {each.id: ("shadow", each.run_id) for each in evidence.list_all(store, Shadow)}
    others |= {each.id: ("plan", None) for each in evidence.list_all(store, Impact)}
    cases = [case for each in evals for case in each.cases]
    counted = frozenset(trial for case in cases for trial in case.runs)
    counted |= {each.run_id for case in cases for each in case.judgements}
    for trial, at in _listed(store, "trials", only, counted):
        if (parent := trial.plan.parent or "").startswith(REHEARSAL):
            usage, flow = paid.recorded(trial), trial.plan.flow
            yield _Charge(at, flow, None, "rehearsal", parent, usage, _unfinished(trial))
        elif parent not in whole:
            # An experiment that was killed, or is still going, has no record to say what it is.
            kind, lender = shadows.get(parent) or others.get(parent) or ("trial", None)
            borrows = lender or kind == "trial"
            usage = paid.less_borrowed(trial, lender) if borrows else paid.of(trial)
            yield _Charge(at, trial.plan.flow, None, kind, parent, usage, _unfinished(trial))


def _unfinished(run: runs.Run) -> bool:
    if not run.end or run.end.status in ("interrupted", "waiting") or run.end.cut_short:
        return True
    return run.end.attempt > 1 and any(each.is_open for each in batches.load(run.folder))


def _listed(
    store: Store, listing: str, only: RunFilter, without: frozenset[str] = frozenset()
) -> Iterator[tuple[runs.Run, datetime]]:
    def load(marker: str) -> runs.Run | None:
        return runs.load_unless_damaged(store, runs.listed_run(marker))

    recent = takewhile(only.lists, store.keys(f"listings/{listing}/"))
    markers = (each for each in recent if runs.listed_run(each) not in without)
    while batch := list(islice(markers, _AT_ONCE)):
        for marker, run in zip(batch, in_parallel(load, batch), strict=True):
            if run and only.matches(run.plan.flow, run.plan.channel):
                yield run, began_at(marker)


class _PaidUsage:
    """The usage of the calls that a run itself made, in all its attempts."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._calls_of: Callable[[str], set[_CallId]] = lru_cache(2)(self._read_call_ids)

    def of(self, run: runs.Run) -> Usage:
        if (
            (end := run.end)
            and end.results
            and end.attempt == 1
            and not (end.waiting or run.plan.restates)
        ):
            return end.usage
        return self.recorded(run)

    def recorded(self, run: runs.Run) -> Usage:
        """Only the recording tells borrowed calls, and those of a step cut short or done again."""
        try:
            return Recording.of(run).usage()
        except DamageError as error:
            logger.warning(f"{error}; see: pinfold verify {run.id}")
            return Usage(cost=None)

    def less_borrowed(self, run: runs.Run, lender: str | None) -> Usage:
        """For a fork or a trial, whose recording also has the calls that `lender` paid for."""
        recorded, end = self.of(run), run.end
        live = end.live_calls if end and end.attempt == 1 and end.results else None
        if live == 0:
            return Usage()
        # A failed call is live too, and has no usage.
        clean = end and not any(step.counts.errored for step in end.steps)
        if not recorded.model_calls or (clean and live == recorded.model_calls):
            return recorded
        with suppress(DamageError):
            if lender and (borrowed := self._calls_of(lender)):
                own = {key: reply for key, reply in _replies(run.folder) if key not in borrowed}
                return sum((Usage.of(Reply.model_validate(x)) for x in own.values()), Usage())
        return Usage(model_calls=live or 0, cost=None)

    def _read_call_ids(self, run_id: str) -> set[_CallId]:
        return {key for key, _ in _replies(runs.RunFolder(self._store, run_id))}


def _replies(folder: runs.RunFolder) -> Iterator[tuple[_CallId, object]]:
    for name in segment_names(folder):
        for entry in map(json.loads, gzip.decompress(folder.segment(name)).splitlines()):
            if entry.get("kind") == "model" and not entry.get("failure"):
                yield (entry["id"], entry["seconds"]), entry["response"]
