"""Taking a step over many items, a batch at a time, and keeping them in their order."""

import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice

from pinfold import progress
from pinfold.engine.course import Course
from pinfold.engine.dealing import Dealer, Pending
from pinfold.engine.items import Items, Results
from pinfold.engine.session import Done
from pinfold.engine.tally import StepTally
from pinfold.items import ItemState
from pinfold.recording.tape import Diverged


def apply(course: Course, dealer: Dealer, tally: StepTally, items: Items, wanted: bytes) -> Results:
    course.tallies.append(tally)
    with progress.meter(tally.name, len(items)) as advance:

        def rows() -> Iterator[ItemState]:
            passed = 0
            for row, done in _in_order(dealer, items, wanted):
                advance(passed := passed + (row.status == "accepted"))
                if isinstance(done, Diverged):
                    raise done
                if done is None:
                    yield row
                    continue
                course.note(done)
                tally.add(outcome := done.outcome)
                accepted = outcome.status == "accepted"
                yield dealer.step.passed(row, outcome) if accepted else row.stopped_by(outcome)

        return Results._written(course.new_file(), rows())


def _in_order(
    dealer: Dealer, items: Items, wanted: bytes
) -> Iterator[tuple[ItemState, Done | Diverged | None]]:
    free = threading.Semaphore(dealer.width)
    waiting = deque[tuple[list[ItemState], set[str], Pending | None]]()

    def collected() -> Iterator[tuple[ItemState, Done | Diverged | None]]:
        rows, chosen, pending = waiting.popleft()
        results = iter(pending() if pending else ())
        return ((row, next(results) if row.id in chosen else None) for row in rows)

    source, flags = items._rows(), iter(wanted)
    while rows := list(islice(source, dealer.size)):
        chosen = [row.item for row in rows if row.status == "accepted" and next(flags)]
        pending = None
        if chosen:
            free.acquire()
            pending = dealer.deal(chosen, free.release)
        waiting.append((rows, {item.id for item in chosen}, pending))
        while len(waiting) > 2 * dealer.width:
            yield from collected()
    while waiting:
        yield from collected()
