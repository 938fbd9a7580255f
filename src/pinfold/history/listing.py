"""Listing runs, for `pinfold runs` and `Client.runs`."""

from collections.abc import Callable, Mapping
from itertools import islice, takewhile
from typing import Annotated, TypeVar

from pinfold.errors import DamageError
from pinfold.history.item_versions import ItemVersions, VersionFinder
from pinfold.history.queries import RunSummary, run_summary
from pinfold.history.run_filter import RunFilter
from pinfold.log import logger
from pinfold.records.runs import OMITTED_IF_NONE
from pinfold.store import Store, runs
from pinfold.store.item_index import ItemIndex
from pinfold.store.objects import in_parallel

A = TypeVar("A")
B = TypeVar("B")

_EVERY_RUN = RunFilter()
_LISTING = "listings/runs/"
_AT_ONCE = 256


class ListedRun(RunSummary):
    item: Annotated[ItemVersions | None, OMITTED_IF_NONE] = None


def list_runs(
    store: Store, limit: int | None, only: RunFilter = _EVERY_RUN, item: str | None = None
) -> list[ListedRun]:
    """The newest runs that match, and that had `item` in their input if it is given.

    A damaged one is left out, with a warning.
    """
    selective = bool(only.flow or only.channel or item)
    markers = store.keys(_LISTING, page=1000 if selective else min(limit or 1000, 1000))
    if item is not None:
        index, finder, every = ItemIndex(store), VersionFinder(store, item), list(markers)
        index.keep_only(every)
        markers = iter(every)

    def select(marker: str) -> runs.Run | None:
        if item is not None and not index.may_have(marker, item):
            return None
        run = runs.load(store, runs.listed_run(marker))
        return run if only.matches(run.plan.flow, run.plan.channel) else None

    def describe(run: runs.Run) -> ListedRun | None:
        if item is None:
            return ListedRun(**dict(run_summary(run)))
        versions = finder.in_run(run)
        return ListedRun(**dict(run_summary(run)), item=versions) if versions else None

    found: list[ListedRun] = []
    markers, batch_size = takewhile(only.lists, markers), min(limit or _AT_ONCE, _AT_ONCE)
    while len(found) != limit and (batch := list(islice(markers, batch_size))):
        selected = iter(_undamaged(select, {runs.listed_run(each): each for each in batch}))
        while some := {run.id: run for run in islice(selected, limit and limit - len(found))}:
            found += _undamaged(describe, some)
        batch_size = _AT_ONCE if selective or not limit else min(limit - len(found), _AT_ONCE)
    return found


def _undamaged(read: Callable[[A], B | None], by_run: Mapping[str, A]) -> list[B]:
    """What `read` finds for each run. One damaged run must not hide the others."""

    def attempt(run_id: str) -> B | None:
        try:
            return read(by_run[run_id])
        except DamageError as error:
            logger.warning(f"{error}; see: pinfold verify {run_id}")
            return None

    return [each for each in in_parallel(attempt, by_run) if each is not None]
