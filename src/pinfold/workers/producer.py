"""The flow's end of a work queue: it keeps chunks ahead of the tasks, and collects results."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice

from pinfold.engine.executor import ItemResult
from pinfold.errors import PinfoldError
from pinfold.items import Item, ItemFile
from pinfold.records.recording import Outcome
from pinfold.store.objects import in_parallel
from pinfold.workers.work_queue import QueuedStep, QueueState, WorkQueue

_CHUNK_SECONDS = 0.5
"""A chunk is about this much of one worker's time, so requests do not grow with throughput."""
_RATE_SECONDS = 2.0
_CHUNKS_AHEAD = 6
"""For each worker, beyond the items that would fill every slot."""
_MAX_CHUNK = 50
_POLL_EMPTY, _POLL_BUSY, _POLL_QUIET = 0.1, 0.5, 1.0
_TASK_END_SECONDS = 2.0


class Producer:
    """Runs one step through a queue. `start_task` starts the task for a position among workers."""

    def __init__(
        self,
        queue: WorkQueue,
        step: QueuedStep,
        items: ItemFile,
        start_task: Callable[[int], Future[None]],
        on_waiting: Callable[[str], None],
    ) -> None:
        self._queue, self._step = queue, step
        self._start_task, self._on_waiting = start_task, on_waiting
        self._source, self._unsent, self._chunks_sent = iter(items), len(items), 0
        self._unclaimed: dict[int, int] = {}
        """The size of each chunk that no task has yet."""
        self._unfinished: set[int] = set()
        self._recent_claims = deque[tuple[float, int]]()

    def results(self) -> Iterator[ItemResult]:
        """One result for each item, in any order. The caller deletes the queue."""
        self._queue.create(self._step)
        self._top_up()
        tasks = [self._start_task(position) for position in range(self._step.workers)]
        pause = _POLL_EMPTY
        while self._unfinished or self._unsent:
            if running := [each for each in tasks if not each.done()]:
                wait(running, pause, FIRST_COMPLETED)
            else:
                time.sleep(_POLL_EMPTY)
            ended = [position for position, each in enumerate(tasks) if each.done()]
            for position in ended:
                tasks[position].result()  # Raises what the task did.
            state = self._queue.state()
            if not state.open:
                raise PinfoldError("the workers' queue was deleted; another process has this run")
            claimed = self._note_claims(state)
            if self._unsent and not self._unclaimed:
                pause = _POLL_EMPTY
            else:
                pause = _POLL_BUSY if claimed or state.finished else _POLL_QUIET
            self._top_up()
            if self._unclaimed:
                for position in ended:  # It gave up on a flow that had stalled.
                    tasks[position] = self._start_task(position)
            for reason in in_parallel(self._queue.take_waiting, state.waiting):
                self._on_waiting(reason)
            results = list(self._collect(sorted(state.finished)))
            if not state.answered and any(map(_was_answered, results)):
                self._queue.mark_answered()
            yield from results
        # So that the next step finds their threads free. One may never have had a thread at all.
        wait(tasks, _TASK_END_SECONDS)

    def _note_claims(self, state: QueueState) -> int:
        """Count the items that have been claimed since the last listing."""
        claimed = sum(self._unclaimed.pop(n) for n in self._unclaimed.keys() - state.unclaimed)
        self._recent_claims.append((now := time.monotonic(), claimed))
        while self._recent_claims[0][0] < now - _RATE_SECONDS:
            self._recent_claims.popleft()
        return claimed

    def _top_up(self) -> None:
        workers, concurrency = self._step.workers, self._step.concurrency
        rate = sum(count for _, count in self._recent_claims) / _RATE_SECONDS / workers
        size = max(min(int(rate * _CHUNK_SECONDS), _MAX_CHUNK), concurrency // workers // 4, 1)
        room = concurrency + _CHUNKS_AHEAD * workers * size - sum(self._unclaimed.values())
        chunks: dict[int, list[Item]] = {}
        while self._unsent and room > 0:
            # The last chunks shrink to one item, so that the workers finish together.
            items = list(islice(self._source, min(size, math.ceil(self._unsent / (2 * workers)))))
            chunks[number := self._chunks_sent] = items
            self._unclaimed[number] = len(items)
            self._unfinished.add(number)
            self._chunks_sent += 1
            self._unsent -= len(items)
            room -= len(items)
        in_parallel(lambda number: self._queue.put(number, chunks[number]), chunks)
        if chunks and not self._unsent:
            self._queue.mark_complete()

    def _collect(self, finished: list[int]) -> Iterator[ItemResult]:
        taken = in_parallel(self._queue.take_results, finished)
        for number, results in zip(finished, taken, strict=True):
            # A worker that Dask took for dead may answer after its successor has.
            if number in self._unfinished:
                self._unfinished.remove(number)
                yield from results


def _was_answered(result: ItemResult) -> bool:
    outcome = result.outcome
    return bool(result.live_calls and isinstance(outcome, Outcome) and not outcome.failure)
