"""Choosing the rows of an input that are new, changed, or due for another try."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from pinfold import tables
from pinfold.databases.address import TableAddress
from pinfold.engine.incremental import holds
from pinfold.engine.incremental.checkpoints import current_state
from pinfold.engine.incremental.state import State
from pinfold.log import logger
from pinfold.progress import counted
from pinfold.store import Store
from pinfold.store.deliveries import DeliveryScope

_AT_ONCE = 100
"""Enough to spread the cost of a query, and few enough for rows that are large."""


@dataclass(frozen=True)
class Incremental:
    scope: DeliveryScope
    retry_errored: int


class PendingRows:
    """A filter of rows, which counts those that it leaves out."""

    def __init__(self, store: Store, settings: Incremental | None) -> None:
        self._store, self._settings, self.skipped = store, settings, 0

    def of(self, rows: Iterable[tables.Row]) -> Iterable[tables.Row]:
        return self._filter(rows, self._settings) if self._settings else rows

    def _filter(self, rows: Iterable[tables.Row], settings: Incremental) -> Iterator[tables.Row]:
        given_up, first = 0, ""
        # Before the log is read: a run that ends meanwhile is then in one of the two.
        holders = holds.holders(self._store, settings.scope)
        with current_state(self._store, settings.scope, save=False) as state:
            if settings.scope.table:
                _compare_with_table(state, TableAddress.parse(settings.scope.table))
            state.drop_void()
            for run in holders:
                holds.apply(run, state)
            for row, errors in _with_errors(state, iter(rows)):
                if errors is not None and errors <= settings.retry_errored:
                    yield row
                    continue
                self.skipped += 1
                if errors is not None:
                    given_up, first = given_up + 1, first or row.id
        if given_up:
            logger.warning(
                f'left out after repeated errors: {counted(given_up, "item")}, such as "{first}"; '
                "to try again, change the item, or raise the run setting retry_errored"
            )


def _with_errors(
    state: State, rows: Iterator[tables.Row]
) -> Iterator[tuple[tables.Row, int | None]]:
    while some := list(islice(rows, _AT_ONCE)):
        yield from zip(some, state.errors(some), strict=True)


def _compare_with_table(state: State, address: TableAddress) -> None:
    """An item is finished only while the table has the rows of the run that finished it.

    They may have been deleted, or replaced by another channel or by a run that was then killed.
    """
    from pinfold.databases import output_table

    if not state.items_by_run().items() <= output_table.items_by_run(address).items():
        lost = state.keep_only(output_table.run_of_each_item(address))
        logger.warning(
            f"{address} lacks the rows of {counted(lost, 'finished item')}, or has them from a run "
            "of another channel or one that was killed; any that the input has are run again"
        )
