"""A step's work queue in the store: chunks of items, the claims on them, and their results.

It is one folder, so that one listing gives its whole state:

| key | written by | says |
|---|---|---|
| `step` | the flow | what to run. Deleting it cancels the step |
| `N.items` | the flow | the items of chunk N |
| `complete` | the flow | no more chunks will come |
| `answered` | the flow | a model has answered, so a failure from now on is an outage |
| `N.claim` | a task | which task has chunk N |
| `N.results` | that task | a result for each item of chunk N |
| `RANDOM.waiting` | a task | what holds its requests back |
"""

import secrets
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pinfold.documents.file import hashes_in, restore
from pinfold.engine.executor import ItemResult
from pinfold.items import Item
from pinfold.recording.divergence import Diverged, Divergence
from pinfold.recording.seal import Unrecorded
from pinfold.records.encoding import Part, Record
from pinfold.records.recording import Outcome
from pinfold.store.backend import Missing
from pinfold.store.objects import in_parallel
from pinfold.store.runs import RunFolder


class QueuedStep(Record):
    agent: str
    label: str
    concurrency: int
    workers: int
    """How many tasks share the run's limits."""

    def slots(self, position: int) -> int:
        """The share of the task at `position`. The shares add up to `concurrency`."""
        each, left_over = divmod(self.concurrency, self.workers)
        return each + (position < left_over)


class _Chunk(Record):
    items: list[Item]
    files: dict[str, list[str]] = {}
    """By item, the hashes of the files that its fields refer to."""

    def restored(self) -> list[Item]:
        return [replace(i, fields=restore(i.fields, self.files.get(i.id, ()))) for i in self.items]


class _Claim(Record):
    task_id: str


class _Result(Part):
    id: str
    outcome: Outcome | None
    divergence: Divergence | None
    live_calls: int
    unrecorded: tuple[Unrecorded, ...] = ()


class _Results(Record):
    results: list[_Result]


@dataclass(frozen=True)
class QueueState:
    """What one listing showed. Chunks are given by number."""

    open: bool
    complete: bool
    answered: bool
    unclaimed: set[int]
    in_progress: set[int]
    finished: set[int]
    waiting: list[str]
    """The names of the reports that `take_waiting` reads."""


class WorkQueue:
    def __init__(self, folder: RunFolder, attempt: int, queue_id: str) -> None:
        self._store = folder.store
        self._prefix = f"{folder.work}{attempt}/queues/{queue_id}/"

    def state(self) -> QueueState:
        found = defaultdict[str, list[str]](list)
        for key in self._store.keys(self._prefix):
            name, _, kind = key.removeprefix(self._prefix).rpartition(".")
            found[kind].append(name)
        chunks, claims, results = (set(map(int, found[k])) for k in ("items", "claim", "results"))
        return QueueState(
            open="step" in found,
            complete="complete" in found,
            answered="answered" in found,
            unclaimed=chunks - claims - results,
            in_progress=(chunks & claims) - results,
            finished=results,
            waiting=found["waiting"],
        )

    def create(self, step: QueuedStep) -> None:
        self._store.create(f"{self._prefix}step", step)

    def step(self) -> QueuedStep | None:
        """None once the step has ended or been cancelled."""
        with suppress(Missing):
            return self._store.read(f"{self._prefix}step", QueuedStep)
        return None

    def delete(self) -> None:
        self._store.backend.delete(f"{self._prefix}step")
        in_parallel(self._store.backend.delete, self._store.keys(self._prefix))

    def put(self, number: int, items: list[Item]) -> None:
        files = {item.id: found for item in items if (found := hashes_in(item.fields))}
        self._store.create(self._key(number, "items"), _Chunk(items=items, files=files))

    def mark_complete(self) -> None:
        self._store.backend.create(f"{self._prefix}complete", b"")

    def mark_answered(self) -> None:
        self._store.backend.create(f"{self._prefix}answered", b"")

    def claim(self, number: int, task_id: str) -> list[Item] | None:
        """The chunk's items, unless another task has it or it is gone. A task may claim twice."""
        key = self._key(number, "claim")
        try:
            if self._store.create(key, _Claim(task_id=task_id)):
                return self._store.read(self._key(number, "items"), _Chunk).restored()
        except Missing:  # The flow has removed the chunk since it was listed.
            self._store.backend.delete(key)
        return None

    def claimed_by(self, task_id: str) -> set[int]:
        """The chunks that this task has claimed and not finished."""

        def is_own(number: int) -> bool:
            with suppress(Missing):
                return self._store.read(self._key(number, "claim"), _Claim).task_id == task_id
            return False

        numbers = list(self.state().in_progress)
        return {n for n, own in zip(numbers, in_parallel(is_own, numbers), strict=True) if own}

    def put_results(self, number: int, results: Sequence[ItemResult]) -> None:
        stored = [
            _Result(
                id=each.id,
                outcome=each.outcome if isinstance(each.outcome, Outcome) else None,
                divergence=each.outcome.divergence if isinstance(each.outcome, Diverged) else None,
                live_calls=each.live_calls,
                unrecorded=each.unrecorded,
            )
            for each in results
        ]
        self._store.create(self._key(number, "results"), _Results(results=stored))

    def take_results(self, number: int) -> list[ItemResult]:
        """Read a finished chunk's results, and remove the chunk."""
        results = []
        for each in self._store.read(self._key(number, "results"), _Results).results:
            outcome = Diverged(each.divergence) if each.divergence else each.outcome
            assert outcome
            results.append(ItemResult(each.id, outcome, each.live_calls, each.unrecorded))
        # The items go first, or the chunk would look as if it were still to be done.
        for kind in "items", "claim", "results":
            self._store.backend.delete(self._key(number, kind))
        return results

    def put_waiting(self, reason: str) -> None:
        self._store.backend.create(self._key(secrets.token_hex(4), "waiting"), reason.encode())

    def take_waiting(self, name: str) -> str:
        reason = self._store.get(key := self._key(name, "waiting")).decode()
        self._store.backend.delete(key)
        return reason

    def _key(self, name: int | str, kind: str) -> str:
        return f"{self._prefix}{name}.{kind}"
