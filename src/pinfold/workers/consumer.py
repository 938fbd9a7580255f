"""A worker's end of a work queue: it claims chunks as slots come free, and uploads results."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from pinfold.engine.executor import ExecutableStep, ItemResult, LocalExecutor
from pinfold.items import Item
from pinfold.store.objects import in_parallel
from pinfold.threads import in_thread
from pinfold.workers.work_queue import WorkQueue

WAITING_SECONDS = 2.0
"""How often a task says what it is waiting for, for as long as it waits."""
_POLL_SECONDS, _FIRST_POLL_SECONDS = 1.0, 0.05
_UPLOAD_SECONDS = 1.0
_IDLE_SECONDS = 20.0
"""A task with no work for this long ends, or a flow that was killed would hold its thread."""


@dataclass(frozen=True)
class _Running:
    size: int
    results: list[ItemResult]
    future: Future[None]


@dataclass
class Consumer:
    """One task's work on a step. After `run`, the caller cancels what is left on the executor."""

    queue: WorkQueue
    task_id: str
    position: int
    workers: int
    step: ExecutableStep
    executor: LocalExecutor
    before_results: Callable[[], None]
    """Stores what results depend on, such as the calls that their outcomes name."""
    waiting_for: Callable[[], str]
    on_answered: Callable[[], None]

    def __post_init__(self) -> None:
        self._running: dict[int, _Running] = {}
        self._candidates = deque[int]()
        self._wake = threading.Event()
        self._upload: Future[None] | None = None
        self._lookahead = 0
        self._complete = False
        self._poll_seconds = _FIRST_POLL_SECONDS
        self._listed_at = self._uploaded_at = self._reported_at = -math.inf

    def run(self) -> None:
        """Work until no chunk is left to claim, or until the flow deletes the queue."""
        if self.queue.state().answered:
            self.on_answered()
        # Those of a worker that died with this task.
        for number in sorted(self.queue.claimed_by(self.task_id)):
            self._claim(number)
        busy_at = time.monotonic()
        while True:
            self._wake.clear()
            if time.monotonic() >= self._next_listing() and not self._list():
                self._clean_up()
                return
            while self._has_room() and self._candidates:
                if not self._claim(self._candidates.popleft()):
                    self._candidates.clear()  # The listing is stale.
                    self._complete = False
            self._upload_finished()
            self._report_waiting()
            if self._running or self._upload:
                busy_at = time.monotonic()
            elif self._complete or time.monotonic() - busy_at > _IDLE_SECONDS:
                return
            self._wake.wait(max(self._next_listing() - time.monotonic(), 0))

    def _has_room(self) -> bool:
        unfinished = sum(each.size - len(each.results) for each in self._running.values())
        return unfinished < self.executor.concurrency + self._lookahead

    def _next_listing(self) -> float:
        starved = not self._candidates and not self._complete and self._has_room()
        return self._listed_at + (self._poll_seconds if starved else _POLL_SECONDS)

    def _list(self) -> bool:
        """Look for chunks, and say whether the queue is still open."""
        state = self.queue.state()
        self._listed_at, self._complete = time.monotonic(), state.complete
        if state.answered:
            self.on_answered()
        # Each task tries different chunks first, so that few claims are contested.
        self._candidates = deque(
            sorted(state.unclaimed, key=lambda n: (n % self.workers != self.position, n))
        )
        slower = min(2 * self._poll_seconds, _POLL_SECONDS)
        self._poll_seconds = _FIRST_POLL_SECONDS if state.unclaimed else slower
        return state.open

    def _claim(self, number: int) -> bool:
        if number in self._running or (items := self.queue.claim(number, self.task_id)) is None:
            return False
        self._start(number, items)
        # Enough to keep slots busy during the next claim. Other tasks cannot take these items.
        self._lookahead = len(items) // 2
        return True

    def _start(self, number: int, items: list[Item]) -> None:
        results: list[ItemResult] = []

        def deliver(result: ItemResult) -> None:
            results.append(result)
            self._wake.set()

        future = in_thread(partial(self.executor.run, self.step, items, deliver))
        future.add_done_callback(lambda _: self._wake.set())
        self._running[number] = _Running(len(items), results, future)

    def _upload_finished(self) -> None:
        """Upload in another thread, since a slow store must not delay the next claim."""
        if self._upload:
            if not self._upload.done():
                return
            self._upload.result()
            self._upload = None
        numbers = [number for number, each in self._running.items() if each.future.done()]
        for number in numbers:
            self._running[number].future.result()  # Raises what an item did.
        # Each upload adds a segment to the recording, so chunks are gathered while others run.
        due = time.monotonic() - self._uploaded_at >= _UPLOAD_SECONDS
        if numbers and (due or len(numbers) == len(self._running)):
            finished = {number: self._running.pop(number).results for number in numbers}
            self._uploaded_at = time.monotonic()
            self._upload = in_thread(partial(self._put_results, finished))
            self._upload.add_done_callback(lambda _: self._wake.set())

    def _put_results(self, finished: dict[int, list[ItemResult]]) -> None:
        self.before_results()
        in_parallel(lambda number: self.queue.put_results(number, finished[number]), finished)

    def _report_waiting(self) -> None:
        due = time.monotonic() - self._reported_at >= WAITING_SECONDS
        if due and self._running and (reason := self.waiting_for()):
            self._reported_at = time.monotonic()
            self.queue.put_waiting(reason)

    def _clean_up(self) -> None:
        """Stop, and delete what this task wrote before it saw that the queue was gone."""
        self.executor.close()
        if self._upload:
            self._upload.exception()
        self.queue.delete()
