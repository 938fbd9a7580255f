"""A channel's recent items, and for each the run that has its latest version."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import NamedTuple

from pinfold import cache, hashes
from pinfold.databases.address import is_table
from pinfold.engine import inputs
from pinfold.errors import UsageError
from pinfold.history.run_filter import began_at
from pinfold.records.releases import Release
from pinfold.store import Store, deliveries, runs
from pinfold.store.objects import in_parallel
from pinfold.store.runs import Run
from pinfold.tables import Row

RECENT = timedelta(days=30)
"""Unless a time is given, the runs count that began this long before the channel's latest."""
_GOING_ON = ("running", "waiting")
_OLDER_LENDERS = 30
_AT_ONCE = 32


@dataclass(eq=False)
class Source:
    """A run, and those of its items that no other run has a later version or result of."""

    run: Run
    items: set[str] = field(default_factory=set)
    lenders: list[str] = field(default_factory=list)
    """Other runs that had some of those items, and so may have calls that fit them."""

    @property
    def is_whole(self) -> bool:
        """Whether they are all the items that were first run together."""
        plan = self.run.plan
        return len(self.items) == plan.input.items + (
            plan.restates.unaffected if plan.restates else 0
        )

    def rows(self, only: Iterable[str] | None = None) -> Iterator[Row]:
        wanted = self.items if only is None else set(only)
        return (row for row in _rows(self.run) if row.id in wanted)


class CurrentItem(NamedTuple):
    source: Source
    version: str
    """A digest of its fields."""


class CurrentItems:
    """`bundle_id` is the bundle that they will be tried on, whose own older runs lend calls.

    With `unfinished`, a run that ended with no results still has the latest version of its items.
    `most` shortens the time to that of the latest runs with so many items between them.
    """

    def __init__(
        self,
        store: Store,
        releases: list[Release],
        bundle_id: str,
        since: datetime | None,
        *,
        unfinished: bool = False,
        most: int | None = None,
    ) -> None:
        self._store, self._releases, self._bundle_id = store, releases, bundle_id
        self._current: dict[tuple[str, ...], CurrentItem] = {}
        self._tried: set[tuple[str, ...]] = set()
        """Each item with a bundle of which one run is already its source or a lender."""
        self.since, self.runs, self.has_older = since, list[Run](), False
        overlapping = self._find_runs(most)
        self._known = {run.id for run in (*self.runs, *overlapping)}
        self._delivered = deliveries.delivered_runs(store, releases[-1].flow)

        def stands(run: Run) -> bool:
            if run.status in _GOING_ON:
                return unfinished
            if run.plan.restates:
                return run.id in self._delivered
            return unfinished or bool(run.end and run.end.results)

        every = sorted([*self.runs, *overlapping], key=self._precedence, reverse=True)
        found = self._take(run for run in every if stands(run))
        self.running = [run for run in self.runs if run.status in _GOING_ON]
        self.overtaken = {x for each in found if each.run in self.running for x in each.items}
        """The items that are with a run which is still going, or which began after this look."""
        listed = {run.id for run in self.runs if run.status not in _GOING_ON}
        self.sources = [each for each in reversed(found) if each.items and each.run.id in listed]
        """Oldest first."""
        for run in (run for run in every if not stands(run)):
            self._lend(run, ((row, _version(row)) for row in _rows(run)), always=True)
        if any(each.run.plan.bundle_id != bundle_id for each in self.sources):
            older = (run for run in self._runs_on([bundle_id]) if run.id not in self._known)
            self._take(islice(older, _OLDER_LENDERS), lend_only=True)

    def __len__(self) -> int:
        return sum(len(source.items) for source in self.sources)

    def _find_runs(self, most: int | None) -> list[Run]:
        """Fill `runs`. Returns the earlier ones that may have a later version than a backfill."""
        overlapping, oldest_input, items = [], None, 0
        for run in self._runs_on({release.bundle_id for release in self._releases}):
            began = run.began_at
            self.since = self.since or began - RECENT
            items += run.plan.input.items
            if most and items > most and began >= self.since:
                if not self.runs:
                    raise UsageError(f"the latest run has over {most:,} items; see: pinfold plan")
                self.since = self.runs[-1].began_at
            if began >= self.since:
                self.runs.append(run)
                oldest_input = min(oldest_input or run.as_of, run.as_of)
                continue
            self.has_older = True
            if oldest_input is None or began < oldest_input:
                break
            overlapping.append(run)
        return overlapping

    def _runs_on(self, bundle_ids: Iterable[str], since: datetime | None = None) -> Iterator[Run]:
        """The channel's runs that had an item, newest first."""
        store, live = self._store, self._releases[-1]
        listings = (store.keys(f"listings/bundles/{each}/{live.flow}/") for each in bundle_ids)
        markers = heapq.merge(*listings, key=lambda marker: marker.rpartition("/")[2])
        while some := list(islice(markers, _AT_ONCE)):
            ids = [runs.listed_run(each) for each in some if not since or began_at(each) >= since]
            for run in filter(None, in_parallel(partial(runs.load_unless_damaged, store), ids)):
                plan = run.plan
                if plan.channel == live.channel and plan.input.items and not run.is_dry:
                    yield run
            if len(ids) < len(some):
                return

    def _take(self, by_precedence: Iterable[Run], *, lend_only: bool = False) -> list[Source]:
        sources, seen = [], set[tuple[str, str]]()
        for run in by_precedence:
            if (same_work := (run.plan.bundle_id, run.plan.input.sha256)) in seen:
                continue
            if run.end and run.end.results:
                seen.add(same_work)
            sources.append(source := Source(run))
            older = []
            for row in _rows(run):
                if self._find(run, row, version := _version(row)):
                    older.append((row, version))
                elif not lend_only:
                    source.items.add(row.id)
                    self._current[_key(run, row, version)] = CurrentItem(source, version)
                if len(older) >= 1000:
                    self._lend(run, older)
                    older.clear()
            self._lend(run, older)
        return sources

    def _lend(self, run: Run, rows: Iterable[tuple[Row, str]], *, always: bool = False) -> None:
        """One run of each bundle lends to an item, and only the new bundle's for other fields."""
        bundle_id, finished = run.plan.bundle_id, bool(run.end and run.end.results)
        for row, version in rows:
            if not (current := self._find(run, row, version)):
                continue
            source, same = current.source, current.version == version
            answered = source.run.plan.bundle_id == bundle_id and source.run.status == "succeeded"
            trial = (source.run.id, row.id, bundle_id, str(same))
            if always or not (answered or trial in self._tried):
                if (same or bundle_id == self._bundle_id) and run.id not in source.lenders:
                    source.lenders.append(run.id)
                if finished and not always:
                    self._tried.add(trial)

    def _find(self, run: Run, row: Row, version: str) -> CurrentItem | None:
        return self._current.get(_key(run, row, version))

    def of_run(self, run: Run) -> dict[str, tuple[Source, bool]]:
        """For each item of any run: its source, and whether that has the same version of it."""
        found = {}
        for row in _rows(run):
            if current := self._find(run, row, version := _version(row)):
                found[row.id] = current.source, current.version == version
        return found

    def drop_overtaken(self, ours: Iterable[str]) -> None:
        """Give up the items of each run that has begun since, other than `ours`."""
        self._known.update(ours)
        self._delivered = deliveries.delivered_runs(self._store, self._releases[-1].flow)
        bundle_ids = {release.bundle_id for release in self._releases}
        for run in self._runs_on(bundle_ids, self.runs[0].began_at):
            if run.id not in self._known:
                self._known.add(run.id)
                for item, (source, _) in self.of_run(run).items():
                    if self._precedence(run) > self._precedence(source.run):
                        source.items.discard(item)
                        self.overtaken.add(item)

    def _precedence(self, run: Run) -> tuple[bool, datetime, datetime]:
        """As in the output. A try-out replaces nothing there, nor does a write that failed."""
        to_table, end = is_table(inputs.output_of(run)), run.end
        logged = end and end.results and not any(step.kind == "group" for step in end.steps)
        undelivered = logged and run.id not in self._delivered
        return (
            not (undelivered if to_table else run.plan.skips_output),
            run.as_of,
            run.start.started_at,
        )


def _version(row: Row) -> str:
    return hashes.digest(row.fields)


def _key(run: Run, row: Row, version: str) -> tuple[str, ...]:
    """Another day's input has other items under the same row numbers, unless a table keys them."""
    numbered = "id" not in row.fields and row.id.isdecimal()
    return (row.id, version) if numbered and not is_table(inputs.output_of(run)) else (row.id,)


def _rows(run: Run) -> Iterator[Row]:
    with cache.scratch() as scratch:
        yield from inputs.stored_rows(run, scratch)
