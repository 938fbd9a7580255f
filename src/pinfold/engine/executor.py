"""A step's executor: the protocol, and the one that runs items in this process as Prefect tasks."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

import prefect
from prefect.cache_policies import NO_CACHE

from pinfold import threads
from pinfold.items import Item, ItemFile
from pinfold.recording.divergence import Diverged
from pinfold.recording.seal import Unrecorded
from pinfold.records.recording import Outcome

T = TypeVar("T")

_MAX_SINGLE_ITEM_TASKS = 50
_MIN_BATCH, _MAX_BATCH = 50, 250
_GATHER_SECONDS = 0.05
"""Results are taken several at a time, since each change of thread holds up the event loop."""


@dataclass(frozen=True)
class ItemResult:
    id: str
    outcome: Outcome | Diverged
    live_calls: int = 0
    unrecorded: tuple[Unrecorded, ...] = ()
    """What a worker's seal has seen since its last result."""


class ExecutableStep(Protocol):
    """A step, as an executor sees it."""

    name: str
    label: str

    async def process(self, item: Item) -> ItemResult: ...


class Executor(Protocol):
    @property
    def waiting_for(self) -> str:
        """What holds its workers back, for the progress line."""

    def map(self, step: ExecutableStep, items: ItemFile) -> Iterator[ItemResult]:
        """One result for each item, in any order."""

    def close(self) -> None: ...


class LocalExecutor:
    """Runs up to `concurrency` items at once on the process's event loop.

    A free slot takes the next item. A batch is only how Prefect shows items: its task stays open
    for a straggler, and holds nothing back.
    """

    waiting_for = ""

    def __init__(self, concurrency: int) -> None:
        self.concurrency, self._slots = concurrency, asyncio.Semaphore(concurrency)
        self._running: set[Future[Any]] = set()
        self._tasks: set[Future[Any]] = set()
        self._closed = False

    def map(self, step: ExecutableStep, items: ItemFile) -> Iterator[ItemResult]:
        size = 1 if len(items) <= _MAX_SINGLE_ITEM_TASKS else batch_size(len(items))
        # Enough items to fill every slot, and some to take the slots that come free next.
        window = self.concurrency + (2 * size if size > 1 else 0)
        done, source = queue.SimpleQueue[ItemResult | Future[None]](), iter(items)
        unfinished = open_tasks = 0
        while True:
            while unfinished + size <= window and (batch := list(islice(source, size))):
                work = _Box(partial(self.run, step, batch, done.put))
                batch_task = task(_run_boxed, step, _id_range(batch))
                self._start(batch_task, work).add_done_callback(done.put)
                unfinished, open_tasks = unfinished + len(batch), open_tasks + 1
            if not open_tasks:
                return
            if size > 1 and done.empty():
                time.sleep(_GATHER_SECONDS)
            if isinstance(result := done.get(), ItemResult):
                unfinished -= 1
                yield result
            else:
                open_tasks -= 1
                result.result()  # Raises what the task did.

    def run(
        self, step: ExecutableStep, items: Sequence[Item], deliver: Callable[[ItemResult], None]
    ) -> None:
        """Block until the event loop has processed these items. It delivers each as it ends."""

        async def one(item: Item) -> None:
            async with self._slots:
                deliver(await step.process(item))

        async def every() -> None:
            try:
                async with asyncio.TaskGroup() as group:
                    for item in items:
                        group.create_task(one(item))
            except ExceptionGroup as several:
                raise several.exceptions[0] from None

        self._running.add(future := asyncio.run_coroutine_threadsafe(every(), threads.event_loop()))
        try:
            if self._closed:
                future.cancel()
            future.result()
        finally:
            self._running.discard(future)

    def close(self) -> None:
        """Cancel the items in progress, and any that are submitted later."""
        self._closed = True
        for future in self._running.copy():
            future.cancel()
        wait(self._tasks.copy(), timeout=2)  # For Prefect to note how its tasks ended.

    def _start(self, batch_task: prefect.Task[..., T], box: "_Box") -> Future[T]:
        """Not on the flow's task runner, where it could starve the tasks that its items submit."""
        self._tasks.add(future := threads.in_thread(lambda: batch_task(box)))
        future.add_done_callback(self._tasks.discard)
        return future


def batch_size(items: int) -> int:
    return min(max(items // 20, _MIN_BATCH), _MAX_BATCH)


def _id_range(items: Sequence[Item]) -> str:
    return items[0].id if len(items) == 1 else f"{items[0].id} to {items[-1].id}"


def task(function: Callable[..., T], step: ExecutableStep, part: str) -> prefect.Task[..., T]:
    """The Prefect task that shows a part of a step in the UI."""
    return prefect.Task(
        function,
        name=step.name,
        task_run_name=f"{step.label} {part}"[:200].replace("{", "{{").replace("}", "}}"),
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=0,
    )


class _Box:
    """A task's argument, in a type that Prefect does not search through or copy.

    Prefect holds on to it until the flow ends, so taking the contents empties the box.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._contents = [work]

    def take(self) -> Callable[[], None]:
        return self._contents.pop()


def _run_boxed(box: _Box) -> None:
    box.take()()
