"""Taking a step over many items as Prefect tasks: one each for a few, one a batch for many."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture

from pinfold import progress
from pinfold.items import Item, Row
from pinfold.orchestration.course import Course
from pinfold.orchestration.session import Done, Session
from pinfold.orchestration.streams import Items, Results
from pinfold.orchestration.tally import Tally
from pinfold.recording.tape import Diverged, Tape
from pinfold.records.recording import Outcome

MOST_FOR_A_TASK_EACH = 50
_BATCH = range(50, 251)


class Step(Protocol):
    name: str

    def seconds(self, session: Session) -> float | None: ...

    async def work(self, session: Session, item: Item, tape: Tape) -> Outcome: ...

    def passed(self, row: Row, outcome: Outcome) -> Row: ...


class _Parcel:
    """A task's argument or result, in a type that Prefect does not search through or copy."""

    def __init__(self, *contents: Any) -> None:
        self.contents = contents


@prefect.task(cache_policy=NO_CACHE, persist_result=False, retries=0)
def _task(batch: _Parcel) -> _Parcel:
    session, step, step_name, items = batch.contents
    return _Parcel(
        *session.work_on(
            step_name,
            items,
            lambda item, tape: step.work(session, item, tape),
            step.seconds(session),
        )
    )


def apply(course: Course, step: Step, tally: Tally, items: Items, wanted: bytes) -> Results:
    course.tallies.append(tally)
    with progress.meter(tally.name, len(items)) as advance:

        def rows() -> Iterator[Row]:
            passed = 0
            for row, done in _in_order(course.session, step, tally.name, items, wanted):
                advance(passed := passed + (row.status == "accepted"))
                if isinstance(done, Diverged):
                    raise done
                if done is None:
                    yield row
                    continue
                course.note(done)
                tally.add(outcome := done.outcome)
                accepted = outcome.status == "accepted"
                yield step.passed(row, outcome) if accepted else row.stopped_by(outcome)

        return Results._written(course.new_file(), rows())


def _in_order(
    session: Session, step: Step, step_name: str, items: Items, wanted: bytes
) -> Iterator[tuple[Row, Done | Diverged | None]]:
    concurrency = session.job.settings.concurrency
    size = 1
    if len(items) > MOST_FOR_A_TASK_EACH:
        size = min(max(len(items) // 20, _BATCH[0]), _BATCH[-1])
    # With a batch to spare, the items of one start as the stragglers of another finish.
    width = concurrency if size == 1 else math.ceil(concurrency / size) + 1
    free = threading.Semaphore(width)
    waiting = deque[tuple[list[Row], set[str], PrefectFuture[_Parcel] | None]]()

    def collected() -> Iterator[tuple[Row, Done | Diverged | None]]:
        rows, chosen, future = waiting.popleft()
        results = iter(future.result().contents if future else ())
        return ((row, next(results) if row.id in chosen else None) for row in rows)

    source, flags = items._rows(), iter(wanted)
    while rows := list(islice(source, size)):
        chosen = [row.item for row in rows if row.status == "accepted" and next(flags)]
        future = None
        if chosen:
            free.acquire()
            ids = chosen[0].id if len(chosen) == 1 else f"{chosen[0].id} to {chosen[-1].id}"
            title = f"{step_name} {ids}"[:200].replace("{", "{{").replace("}", "}}")
            task = _task.with_options(name=step.name, task_run_name=title)
            future = task.submit(_Parcel(session, step, step_name, chosen))
            future.add_done_callback(lambda _: free.release())
        waiting.append((rows, {item.id for item in chosen}, future))
        while len(waiting) > 2 * width:
            yield from collected()
    while waiting:
        yield from collected()
