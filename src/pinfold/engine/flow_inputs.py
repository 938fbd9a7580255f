"""`results:FLOW[@CHANNEL]`: one flow's latest accepted items, as the input of another."""

import heapq
import json
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Self

from pinfold import tables
from pinfold.documents.file import restore
from pinfold.engine import outputs, result_rows
from pinfold.engine.id_set import IdSet
from pinfold.errors import UsageError, suggest
from pinfold.log import logger
from pinfold.records.deliveries import Delivery
from pinfold.store import Store, deliveries, runs
from pinfold.store.backend import Missing
from pinfold.tables.rows import assign_ids

PREFIX = "results:"


class _Candidate(NamedTuple):
    time: datetime
    """When it started, or was reused. Its input is of no later time."""
    as_of: datetime
    channel: str | None
    run: runs.Run


@dataclass
class _Search:
    """The runs that together have the latest version of each of a flow's items."""

    store: Store
    flow: str
    channel: str | None
    any_channel: bool = False
    """Take the channel that the flow last ran on."""
    found: list[_Candidate] = field(default_factory=list)
    """Latest first."""
    complete: bool = False
    """Whether the last of them took its whole input."""
    passed_over: list[runs.Run] = field(default_factory=list)
    unfinished: list[runs.Run] = field(default_factory=list)
    """Those that have items which no run found has finished."""
    flows: set[str] = field(default_factory=set)
    seen: set[str] = field(default_factory=set)

    def run(self) -> Self:
        by_time = attrgetter("time")
        for each in heapq.merge(self._runs(), self._reuses(), key=by_time, reverse=True):
            if self.complete and each.time < self.found[-1].as_of:
                break
            if each.channel != self.channel and (self.found or not self.any_channel):
                continue
            self.unfinished += [each.run] if self._has_left_items(each.run) else []
            if not (each.run.end and each.run.end.results):
                self.passed_over += [] if self.found else [each.run]
            elif not each.run.folder.undo_begun():
                self.channel = each.channel
                self._add(each)
        return self

    def _has_left_items(self, run: runs.Run) -> bool:
        """It waits, or the latest run left items to it, and it then got no results for them."""
        if run.end and run.end.results:
            return run.status == "waiting"
        if not (self.found and self.found[0].run.plan.input.skipped):
            return False
        resumed = run.start.attempt > 1 and (not run.end or run.end.ended_at > self.found[0].as_of)
        return run.status == "waiting" or resumed

    def _add(self, new: _Candidate) -> None:
        self.found = sorted([*self.found, new], key=attrgetter("as_of"), reverse=True)
        # What an incremental run left out is in an earlier run of the same source.
        needed = None
        for number, each in enumerate(self.found):
            taken, source = each.run.plan.input, each.run.start.settings.get("input")
            some = taken.skipped or taken.partial or taken.source.startswith("run:")
            if not some and needed in (None, source):
                self.found, self.complete = self.found[: number + 1], True
                return
            needed = needed or (source if taken.skipped else None)
        self.complete = False

    def _runs(self) -> Iterator[_Candidate]:
        for run_id in runs.newest(self.store):
            if run := runs.load_unless_damaged(self.store, run_id):
                plan = run.plan
                self.seen.add(run_id)
                self.flows.add(plan.flow)
                if plan.flow == self.flow and plan.purpose == "run" and not run.is_dry:
                    yield _Candidate(run.began_at, run.as_of, plan.channel, run)

    def _reuses(self) -> Iterator[_Candidate]:
        for each in deliveries.reuses(self.store, self.flow):
            with suppress(Missing):
                run = runs.load(self.store, each.run_id, each.attempt)
                self.seen.add(run.id)
                yield _Candidate(each.as_of, each.as_of, each.channel, run)


def is_latest(store: Store, flow: str, reuse: Delivery) -> bool:
    search = _Search(store, flow, reuse.channel, any_channel=not reuse.channel).run()
    return [each.run.id for each in search.found] == [reuse.run_id]


def find_runs(store: Store, source: str, channel: str | None) -> list[runs.Run]:
    """The latest run that took its whole input, and each since that took a part. Latest first.

    With no channel in `source`, it is that of the run that reads it.
    """
    flow, _, named = source.removeprefix(PREFIX).partition("@")
    search = _Search(store, flow, named or channel, any_channel=not (named or channel)).run()
    for run in search.passed_over[:1]:
        logger.warning(f"{source} passes over run {run.id}, which is {run.status}, with no results")
    if not search.found:
        where = f" on the channel {search.channel}" if search.channel else ""
        known = flow in search.flows or not search.flows
        hint = "run it first" if known else suggest(flow, search.flows)
        raise UsageError(f'{source}: no run of "{flow}"{where} has results; {hint}')
    latest, *earlier = (each.run for each in search.found)
    for run in search.unfinished:
        logger.warning(
            f"{source} lacks items, or has old versions of them, since run {run.id} is "
            f"{run.status}, and has not finished them"
        )
    if latest.status not in ("succeeded", "waiting"):
        logger.warning(f"{source}: run {latest.id} failed, and only its accepted items are taken")
    base = search.found[-1].as_of
    logged = deliveries.since(store, flow, base, but=search.seen)
    lost = [each for each in logged if each.channel == search.channel and each.as_of > base]
    if lost or not search.complete:
        cause = f"run {lost[0].run_id} cannot be read" if lost else "no stored run took them all"
        logger.warning(
            f"{source} may lack items, or have old versions of them, since {cause}; run {flow} "
            "with --full, or read its output table"
        )
    return [latest, *(run for run in earlier if run.plan.input.items)]


def rows(
    found: list[runs.Run], source: str, needs: Collection[str], scratch: Path
) -> Iterator[tables.Row]:
    """Each has its input's fields, and its outputs by agent. `output` is the last of those."""
    return assign_ids(enumerate(_records(found, scratch), 1), source, needs)


def _records(found: list[runs.Run], scratch: Path) -> Iterator[dict[str, Any]]:
    superseded = IdSet()
    taken, results = scratch / "upstream-input.jsonl", scratch / "upstream-results.jsonl"
    for run in found:
        run.download_input(taken)
        run.download_results(results)
        with closing(sqlite3.connect("")) as inputs, taken.open("rb") as file:
            inputs.execute("CREATE TABLE inputs (id PRIMARY KEY, line)")
            lines = ((json.loads(line)["id"], line) for line in file)
            inputs.executemany("INSERT INTO inputs VALUES (?, ?)", lines)
            for result in outputs.read_results(results):
                item = result_rows.input_id(result)
                if result["status"] == "accepted" and item not in superseded:
                    own = item in result.get("inputs", [item])
                    stored = inputs.execute("SELECT line FROM inputs WHERE id = ?", [item])
                    yield _record(result, json.loads(stored.fetchone()[0]) if own else {})
        for result in outputs.read_results(results) if run is not found[-1] else ():
            superseded.add(result_rows.input_id(result))


def _record(result: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    fields = restore(row.get("fields", {}), row.get("files", ()))
    last = {result["agent"]: result["output"]} if result["agent"] else {}
    return {**fields, "id": result["id"], **result["earlier"], **last, "output": result["output"]}
