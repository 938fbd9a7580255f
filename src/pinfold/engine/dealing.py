"""A step's items as Prefect tasks in this process: one each for a few, one a batch for many."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import prefect
from prefect.cache_policies import NO_CACHE

from pinfold.engine.session import Done, Session, Step
from pinfold.items import Item
from pinfold.recording.tape import Diverged

T = TypeVar("T")

MOST_FOR_A_TASK_EACH = 50
_BATCH = range(50, 251)

Pending = Callable[[], Sequence[Done | Diverged]]
"""Waits for what became of a batch's items."""


class _Parcel:
    """A task's argument or result, in a type that Prefect does not search through or copy.

    Prefect holds on to both until the flow ends, so a parcel is emptied as it is opened.
    """

    def __init__(self, contents: Any) -> None:
        self._contents = [contents]

    def open(self) -> Any:
        return self._contents.pop()


def _here(work: _Parcel) -> _Parcel:
    return _Parcel(work.open()())


def batch_size(items: int) -> int:
    return min(max(items // 20, _BATCH[0]), _BATCH[-1])


class Dealer:
    """`width` tasks are under way at once, each with up to `size` items."""

    def __init__(self, session: Session, step: Step, name: str, items: int) -> None:
        self.session, self.step, self.name = session, step, name
        concurrency = session.job.settings.concurrency
        self.size = 1 if items <= MOST_FOR_A_TASK_EACH else batch_size(items)
        # With a batch to spare, the items of one start as the stragglers of another finish.
        self.width = concurrency if self.size == 1 else math.ceil(concurrency / self.size) + 1

    def deal(self, items: Sequence[Item], when_done: Callable[[], None]) -> Pending:
        work = _Parcel(lambda: self.session.work_on(self.step, self.name, items))
        future = self._task(_here, items).submit(work)
        future.add_done_callback(lambda _: when_done())
        return lambda: future.result().open()

    def _task(self, function: Callable[..., T], items: Sequence[Item]) -> prefect.Task[..., T]:
        ids = items[0].id if len(items) == 1 else f"{items[0].id} to {items[-1].id}"
        return prefect.Task(
            function,
            name=self.step.name,
            task_run_name=f"{self.name} {ids}"[:200].replace("{", "{{").replace("}", "}}"),
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=0,
        )
