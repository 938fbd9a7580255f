"""Both ends of a step's work queue, in one process and on a store in a folder."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import Future

import pytest

from harness.services import eventually
from pinfold.engine.executor import ItemResult, LocalExecutor
from pinfold.items import Item, ItemFile, ItemState
from pinfold.recording.divergence import Diverged, Divergence
from pinfold.records.recording import Outcome
from pinfold.store import Address, Store
from pinfold.store.runs import RunFolder
from pinfold.threads import in_thread
from pinfold.workers import consumer, producer, waiting
from pinfold.workers.work_queue import QueuedStep, WorkQueue


class Rig:
    """A queue, and a step that holds up the items in `blocked`."""

    name = label = "step"

    def __init__(self, folder):
        self.folder, self.store = folder, Store(Address(str(folder / "store")))
        self.queue = WorkQueue(RunFolder(self.store, "run"), 1, "queue")
        self.step = QueuedStep(agent="step", label="step", concurrency=5, workers=2)
        self.blocked, self.started, self.reason, self.reports = set(), [], "", []
        self.before_results, self.told = lambda: None, set()

    async def process(self, item):
        self.started.append(item.id)
        while item.id in self.blocked:
            await asyncio.sleep(0.01)
        if item.id == "raise":
            raise RuntimeError("from the item")
        return ItemResult(item.id, Outcome(step="step", item=item.id, status="accepted"), 1)

    def start_task(self, position):
        executor = LocalExecutor(self.step.slots(position))
        ends = self.queue, f"task{position}", position, self.step.workers, self, executor
        hooks = self.before_results, lambda: self.reason, lambda: self.told.add(position)
        return in_thread(consumer.Consumer(*ends, *hooks).run)

    def map(self, ids, start_task=None):
        items = ItemFile.write(self.folder / "items", (ItemState(id=i, fields={}) for i in ids))
        start = start_task or self.start_task
        results = producer.Producer(self.queue, self.step, items, start, self.reports.append)
        return in_thread(lambda: sorted(each.id for each in results.results()))

    def keys(self):
        return {key.rpartition("/")[2] for key in self.store.keys("runs/")}


def numbered(count):
    return [f"{number:04d}" for number in range(count)]


@pytest.fixture
def rig(tmp_path, monkeypatch):
    for name in "_POLL_EMPTY", "_POLL_BUSY", "_POLL_QUIET", "_TASK_END_SECONDS":
        monkeypatch.setattr(producer, name, 0.02)
    for name in "_POLL_SECONDS", "_UPLOAD_SECONDS":
        monkeypatch.setattr(consumer, name, 0.05)
    yield (made := Rig(tmp_path))
    made.blocked.clear()
    made.queue.delete()


def test_every_item_behind_a_straggler_runs_once_and_leaves_the_store(rig):
    rig.blocked = {"0000"}
    done = rig.map(ids := numbered(1000))
    eventually(lambda: rig.keys() == {"step", "complete", "answered", "0.items", "0.claim"})
    assert sorted(rig.started) == ids
    rig.blocked.clear()
    assert done.result(30) == ids
    assert rig.keys() == {"step", "complete", "answered"}
    assert rig.told == {0, 1}


def test_the_shares_add_up_and_the_flow_writes_only_a_window_ahead(rig):
    rig.blocked, rig.reason = set(ids := numbered(1000)), "model, by its rate limit"
    done = rig.map(ids)
    eventually(lambda: len(rig.started) == 5 and rig.reports)
    assert rig.reports[0] == rig.reason
    assert len(rig.keys()) < 40
    assert len(rig.started) == 5
    rig.queue.delete()
    assert done.exception(30)


def test_a_task_that_never_gets_a_thread_holds_nothing_back(rig):
    done = rig.map(numbered(40), lambda position: Future() if position else rig.start_task(0))
    assert done.result(30) == numbered(40)


def test_a_task_that_is_run_again_takes_up_only_its_own_unfinished_chunks(rig):
    rig.queue.create(rig.step)
    for number, owner in enumerate(["task0", "task0", "task1", None]):
        rig.queue.put(number, [Item(str(number), {})])
        if owner:
            assert rig.queue.claim(number, owner)
    rig.queue.put_results(0, [])
    rig.queue.mark_complete()
    rig.start_task(0).result(30)
    assert sorted(rig.started) == ["1", "3"]


def test_a_chunk_goes_to_one_task_and_not_again_once_it_is_removed(rig):
    rig.queue.put(0, items := [Item("a", {"z": 1, "y": [1.5]}, {"first": None})])
    assert rig.queue.claim(0, "one") == items
    assert rig.queue.claim(0, "other") is None
    rig.queue.put_results(0, [ItemResult("a", Diverged(Divergence(reason="why")))])
    assert rig.queue.take_results(0)[0].outcome.divergence.reason == "why"
    assert rig.queue.claim(0, "other") is None
    assert not rig.keys()


def test_results_that_come_twice_are_given_once(rig):
    rig.blocked = {"0001"}
    done = rig.map(numbered(2))
    eventually(lambda: rig.keys() == {"step", "complete", "answered", "1.items", "1.claim"})
    again = ItemResult("0000", Outcome(step="step", item="0000", status="accepted"))
    rig.queue.put_results(0, [again])
    rig.blocked.clear()
    assert done.result(30) == numbered(2)


def test_a_task_stops_when_the_queue_is_deleted_and_leaves_nothing(rig):
    uploading, deleted = threading.Event(), threading.Event()
    rig.before_results = lambda: uploading.set() or deleted.wait()
    rig.blocked = {"1"}
    rig.queue.create(rig.step)
    for number in range(2):
        rig.queue.put(number, [Item(str(number), {})])
    task = rig.start_task(0)
    assert uploading.wait(30)
    assert not rig.queue.state().finished, "results come after the calls that they name"
    rig.queue.delete()
    deleted.set()
    task.result(30)
    assert not rig.keys()


def test_a_task_gives_up_on_a_silent_flow(rig, monkeypatch):
    monkeypatch.setattr(consumer, "_IDLE_SECONDS", 0.1)
    rig.queue.create(rig.step)
    rig.start_task(0).result(30)


def test_the_flow_replaces_tasks_that_gave_up(rig):
    starts = Counter()

    def start_task(position):
        starts[position] += 1
        return rig.start_task(position) if starts[position] > 1 else in_thread(lambda: None)

    assert rig.map(numbered(10), start_task).result(30) == numbered(10)


def test_a_tasks_error_reaches_the_flow(rig):
    with pytest.raises(RuntimeError, match="from the item"):
        rig.map(["fine", "raise"]).result(30)


def test_an_outage_is_warned_of_once_and_a_report_expires(monkeypatch):
    monkeypatch.setattr(waiting.logger, "warning", (warnings := []).append)
    reports = waiting.WaitingReports(warn=True)
    for reason in "big, by its rate limit", "big, down for 1 s", "big, down for 3 s":
        reports.add(reason)
        assert reports.current() == reason
    assert [each.partition(";")[0] for each in warnings] == ["big is down"]
    monkeypatch.setattr(waiting, "_STALE_SECONDS", 0)
    assert reports.current() == ""
