"""A step's executor: the protocol, and the one that runs items in this process as Prefect tasks."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypeVar

import prefect
from prefect.cache_policies import NO_CACHE

from pinfold import threads
from pinfold.items import Item, ItemFile
from pinfold.recording.divergence import Diverged
from pinfold.records.recording import Outcome

T = TypeVar("T")

_MAX_SINGLE_ITEM_TASKS = 50
_MIN_BATCH, _MAX_BATCH = 50, 250


@dataclass(frozen=True)
class ItemResult:
    id: str
    outcome: Outcome | Diverged
    live_calls: int = 0


class ExecutableStep(Protocol):
    """A step, as an executor sees it."""

    name: str
    label: str

    async def process(self, item: Item) -> ItemResult: ...


class Executor(Protocol):
    def map(self, step: ExecutableStep, items: ItemFile) -> Iterator[ItemResult]:
        """One result for each item, in any order."""

    def close(self) -> None: ...


class LocalExecutor:
    """Runs up to `concurrency` items at once on the process's event loop."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency, self._slots = concurrency, asyncio.Semaphore(concurrency)
        self._running: set[Future[Any]] = set()
        self._tasks: set[Future[Any]] = set()
        self._closed = False

    def map(self, step: ExecutableStep, items: ItemFile) -> Iterator[ItemResult]:
        size = 1 if len(items) <= _MAX_SINGLE_ITEM_TASKS else batch_size(len(items))
        # With a batch to spare, the items of one start as the stragglers of another finish.
        width = self._concurrency if size == 1 else math.ceil(self._concurrency / size) + 1

        def submit(batch: Sequence[Item]) -> Future[_Box]:
            return self._start(task(_run_boxed, step, batch), _Box(lambda: self.run(step, batch)))

        for box in in_batches(submit, items, size, width):
            yield from box.take()

    def run(self, step: ExecutableStep, items: Sequence[Item]) -> list[ItemResult]:
        """Block until the event loop has processed these items."""

        async def one(item: Item) -> ItemResult:
            async with self._slots:
                return await step.process(item)

        async def every() -> list[ItemResult]:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(item)) for item in items]
            except ExceptionGroup as several:
                raise several.exceptions[0] from None
            return [each.result() for each in tasks]

        self._running.add(future := asyncio.run_coroutine_threadsafe(every(), threads.event_loop()))
        try:
            if self._closed:
                future.cancel()
            return future.result()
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


def in_batches(
    submit: Callable[[Sequence[Item]], Future[T]], items: ItemFile, size: int, width: int
) -> Iterator[T]:
    """Submit `size` items at a time, with at most `width` batches running. Yields their results."""
    free, pending, source = threading.Semaphore(width), deque[Future[T]](), iter(items)
    while batch := list(islice(source, size)):
        free.acquire()
        pending.append(future := submit(batch))
        future.add_done_callback(lambda _: free.release())
        if len(pending) > 2 * width:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def task(
    function: Callable[..., T], step: ExecutableStep, items: Sequence[Item]
) -> prefect.Task[..., T]:
    """The Prefect task that shows a batch in the UI."""
    ids = items[0].id if len(items) == 1 else f"{items[0].id} to {items[-1].id}"
    return prefect.Task(
        function,
        name=step.name,
        task_run_name=f"{step.label} {ids}"[:200].replace("{", "{{").replace("}", "}}"),
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=0,
    )


class _Box:
    """A task's argument or result, in a type that Prefect does not search through or copy.

    Prefect holds on to both until the flow ends, so taking the contents empties the box.
    """

    def __init__(self, contents: Any) -> None:
        self._contents = [contents]

    def take(self) -> Any:
        return self._contents.pop()


def _run_boxed(work: _Box) -> _Box:
    return _Box(work.take()())
