"""Listing runs, for `pinfold runs` and `Client.runs`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice, takewhile
from typing import Annotated, TypeVar

from pinfold import cache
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
    if item is None:
        size = _AT_ONCE if only.flow or only.channel else min(limit or _AT_ONCE, _AT_ONCE)
        return _first(store, store.keys(_LISTING, page=size), limit, only, _listed)
    finder, markers = VersionFinder(store, item), list(store.keys(_LISTING))

    def with_versions(run: runs.Run) -> ListedRun | None:
        versions = finder.in_run(run)
        return _listed(run, versions) if versions else None

    with cache.scratch() as scratch:
        (index := ItemIndex(store, scratch)).keep_only(markers)
        return _first(
            store, markers, limit, only, with_versions, partial(index.may_have, item=item)
        )


def _listed(run: runs.Run, item: ItemVersions | None = None) -> ListedRun:
    return ListedRun(**dict(run_summary(run)), item=item)


def _first(
    store: Store,
    markers: Iterable[str],
    limit: int | None,
    only: RunFilter,
    describe: Callable[[runs.Run], ListedRun | None],
    worth_loading: Callable[[str], bool] = lambda marker: True,
) -> list[ListedRun]:
    """Loads runs in growing batches, and describes no more of them than `limit` needs."""

    def load(marker: str) -> runs.Run | None:
        run = runs.load(store, runs.listed_run(marker)) if worth_loading(marker) else None
        return run if run and only.matches(run.plan.flow, run.plan.channel) else None

    found: list[ListedRun] = []
    recent, size = takewhile(only.lists, markers), min(limit or _AT_ONCE, _AT_ONCE)
    while len(found) != limit and (batch := list(islice(recent, size))):
        loaded = iter(_undamaged(load, {runs.listed_run(each): each for each in batch}))
        while some := {run.id: run for run in islice(loaded, limit and limit - len(found))}:
            found += _undamaged(describe, some)
        size = min(2 * size, _AT_ONCE)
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
