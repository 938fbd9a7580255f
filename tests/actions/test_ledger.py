"""One key takes effect once, and can be taken back: real processes, stores and SQLite."""

import importlib
import multiprocessing
import os
import signal
import socket
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest

import pinfold
from harness.bench import action_runner
from harness.projects import REPOSITORY
from pinfold.actions import ledger, undo
from pinfold.actions.action import Action
from pinfold.actions.ledger import KeyHistory
from pinfold.artifacts import code
from pinfold.errors import UsageError
from pinfold.items import Item
from pinfold.recording.journal import Journal
from pinfold.recording.reader import Recording
from pinfold.recording.tape import CallFailed
from pinfold.records.encoding import now
from pinfold.records.recording import Call, Outcome
from pinfold.store import Address, Store, liveness, objects, runs

FORKS = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class World:
    """The root project's queue, behind an action that a test can vary and trip."""

    def __init__(self, folder, monkeypatch):
        self.database, self.store = folder / "helpdesk.db", Store(Address(str(folder / "store")))
        monkeypatch.setenv("HELPDESK_DB", str(self.database))
        self.queue = queue = _root_queue(monkeypatch)
        monkeypatch.setattr(code, "resolve", lambda *_: SimpleNamespace(_action=self.action))
        self.declare(check=queue.is_queued)
        with queue.helpdesk.connect():
            pass

    def declare(self, before=lambda: None, after=lambda: None, **options):
        def route_ticket(ticket):
            before()
            self.queue.route_ticket.__wrapped__(ticket)
            after()
            return {"row": ticket.id}

        usual = {"undo": self.queue.withdraw, "irreversible": False, "check": None}
        self.action = Action(
            route_ticket, key=lambda ticket: ticket.id, **usual | {"idempotent": False} | options
        )

    def actions(self, run="a", attempt=1):
        return action_runner(self.store, run, attempt)

    def route(self, *keys, run="a", attempt=1, cap=100, answer="Sorry."):
        actions = self.actions(run, attempt)
        outputs = {"classify": {"intent": "billing"}, "reply": {"answer": answer}}
        return [
            actions.once(self.action, key, {"ticket": Item(key, {}, outputs)}, key, cap).effect
            for key in keys
        ]

    def undo(self, run="a"):
        reversals = undo.undo(undo.in_effect(self.store, run))
        return [(each.key, each.result) for each in reversals]

    @property
    def queued(self):
        with closing(sqlite3.connect(self.database)) as database:
            return [key for (key,) in database.execute("SELECT ticket_id FROM queue")]


def _root_queue(monkeypatch):
    """Imported so as to leave no `tasks` package behind for the tests of other projects."""
    monkeypatch.syspath_prepend(REPOSITORY)
    others = {name: sys.modules.pop(name) for name in [*sys.modules] if _is_tasks(name)}
    try:
        return importlib.import_module("tasks.queue")
    finally:
        for name in [*filter(_is_tasks, sys.modules)]:
            del sys.modules[name]
        sys.modules.update(others)


def _is_tasks(module):
    return module.partition(".")[0] == "tasks"


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fail(*_):
    raise ConnectionError("the line dropped")


def killed(work):
    process = FORKS.Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def crash(world, moment, **options):
    """Route T-1 in a process that is killed at this moment of it."""

    def work():
        if moment == "before the intent":
            KeyHistory.append = die
        elif moment == "in the transaction":

            def half():
                with world.queue.helpdesk.connect() as database:
                    database.execute("INSERT INTO queue VALUES ('T-1', '', '')")
                    die()

            world.declare(before=half)
        elif moment == "after the receipt":
            world.route("T-1", cap=1)
            die()
        else:
            world.declare(**{moment.split()[0]: die})
        world.route("T-1", cap=1)

    killed(work)
    if options:
        world.declare(**options)


MOMENTS = [
    "before the intent",
    "before the effect",
    "in the transaction",
    "after the effect",
    "after the receipt",
]


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_ticket_is_queued_once_whenever_its_run_is_killed(world, moment):
    crash(world, moment)
    assert world.route("T-1", attempt=2, cap=1) == ["done"]
    assert world.route("T-1", run="b") == ["done before"]
    assert world.queued == ["T-1"]
    assert (world.undo("b"), world.undo("a"), world.queued) == ([], [("T-1", "undone")], [])
    assert (world.route("T-1", run="c"), world.queued) == (["done"], ["T-1"])


def test_eight_processes_racing_on_minio_queue_each_ticket_once(world, minio_bucket):
    keys, start, effects = ["T-1", "T-2", "T-3"], FORKS.Barrier(8), FORKS.SimpleQueue()

    def race(run):
        world.store = minio_bucket.store()
        list(world.store.keys("ledger/"))
        for key in keys:
            start.wait()
            effects.put((key, *world.route(key, run=run), run))

    racers = [FORKS.Process(target=race, args=[f"{n}"]) for n in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 8
    winners = [each for _ in range(24) if (each := effects.get())[1] == "done"]
    assert [key for key, *_ in winners] == world.queued == keys
    world.store = minio_bucket.store()
    undone = [(key, f"{n}") for n in range(8) for key, _ in world.undo(f"{n}")]
    assert (sorted(undone), world.queued) == ([(key, run) for key, _, run in winners], [])


def test_a_retry_does_not_repeat_an_effect_that_is_still_under_way(world, monkeypatch):
    monkeypatch.setattr(ledger, "BUSY_TIMEOUT_SECONDS", 0)
    begun, go_on = threading.Event(), threading.Event()
    world.declare(before=lambda: (begun.set(), go_on.wait()), check=world.queue.is_queued)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(world.route, "T-1")
        begun.wait()
        try:
            with pytest.raises(CallFailed, match="still taking route_ticket"):
                world.route("T-1", attempt=2)
        finally:
            go_on.set()
    assert (first.result(), world.route("T-1", attempt=2)) == (["done"], ["done"])
    assert world.queued == ["T-1"]


def test_a_paused_process_keeps_its_key(world, monkeypatch):
    monkeypatch.setattr(ledger, "BUSY_TIMEOUT_SECONDS", 0)

    def work():
        world.declare(before=lambda: os.kill(os.getpid(), signal.SIGSTOP))
        world.route("T-1")

    paused = FORKS.Process(target=work)
    paused.start()
    os.waitpid(paused.pid, os.WUNTRACED)
    try:
        with pytest.raises(CallFailed, match="still taking route_ticket"):
            world.route("T-1", run="b")
        with pytest.raises(UsageError, match="wait for it to end"):
            undo.settle(world.store, "route_ticket", "T-1", in_effect=False)
        assert world.undo() == [("T-1", "failed")]
    finally:
        os.kill(paused.pid, signal.SIGCONT)
        paused.join()
    assert (world.route("T-1", run="b"), world.queued) == (["done before"], ["T-1"])


def test_a_worker_elsewhere_has_stored_its_reasons_and_keeps_its_key_until_it_is_silent(
    world, monkeypatch
):
    folder = runs.RunFolder(world.store, "a")
    said = {"step": "reply", "item": "T-1", "kind": "model", "name": "default", "request": None}
    answer = Call(**said, id="1", key="1", occurrence=0, response="Sorry.", seconds=0)

    def work():
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        (journal := Journal(folder, 1, "batch")).append(answer)
        actions = world.actions().with_journal(journal)
        world.actions = lambda *_: actions
        world.declare(after=die, check=world.queue.is_queued)
        world.route("T-1")

    killed(work)
    assert Recording.so_far(folder).reusable("reply", "T-1") == ([answer], None)
    monkeypatch.setattr(ledger, "BUSY_TIMEOUT_SECONDS", 0)
    with pytest.raises(CallFailed, match="still taking route_ticket"):
        world.route("T-1")

    later = world.store.backend.now() + liveness.HEARTBEAT_TIMEOUT * 1.01
    monkeypatch.setattr(world.store.backend, "now", lambda: later)
    assert world.route("T-1") == ["done"]
    assert world.queued == ["T-1"]


@pytest.mark.parametrize("way", ["check", "idempotent"])
def test_a_doubt_is_settled_with_the_arguments_that_it_was_begun_with(world, way):
    sent, line_down = set(), [True]

    def send(text: str):
        sent.add(text)
        return check(text)

    def check(text):
        return fail() if line_down else text in sent

    options = {"check": check if way == "check" else None, "idempotent": way == "idempotent"}
    world.action = Action(
        send, key=str, undo=lambda t: sent.remove(t), irreversible=False, **options
    )
    with pytest.raises(ConnectionError):
        world.actions("a").once(world.action, "T-1", {"text": "billing"}, "T-1", 9)
    line_down.clear()
    effect = world.actions("b").once(world.action, "T-1", {"text": "returns"}, "T-1", 9)
    assert (effect.effect, sent) == ("done before", {"billing"})
    assert (world.undo("a"), sent) == ([("T-1", "undone")], set())


def test_an_action_that_its_name_does_not_lead_to_is_refused():
    nested = pinfold.action(key=str, irreversible=True)(lambda item: None)
    with pytest.raises(UsageError, match="could never be undone"):
        Action.declared_by(nested).check_importable()
    assert [name for name in dir(nested) if not name.startswith("_")] == ["map"]


def test_an_idempotent_action_is_repeated_after_a_crash(world):
    crash(world, "before the effect", idempotent=True)
    assert (world.route("T-1", attempt=2, cap=1), world.queued) == (["done"], ["T-1"])


@pytest.mark.parametrize("moment", ["before the effect", "after the effect"])
def test_with_no_way_to_tell_it_is_in_doubt_until_a_person_settles_it(world, moment):
    crash(world, moment, check=None)
    found = world.queued
    with pytest.raises(CallFailed, match="pinfold settle route_ticket T-1 --in-effect"):
        world.route("T-1", run="b")
    assert (world.undo(), world.queued) == ([("T-1", "in doubt")], found)
    undo.settle(world.store, "route_ticket", "T-1", in_effect=bool(found))
    assert world.route("T-1", run="b") == ["done before" if found else "done"]
    assert world.queued == ["T-1"]
    with pytest.raises(UsageError, match="nothing to settle"):
        undo.settle(world.store, "route_ticket", "T-1", in_effect=False)


def test_an_effect_that_raises_is_not_taken_to_have_done_nothing(world):
    world.declare(after=fail, check=world.queue.is_queued)
    assert world.route("lost reply") == ["done"]
    for key, check in ("refused", world.queue.is_queued), ("unknown", None):
        world.declare(before=fail, check=check)
        with pytest.raises(ConnectionError):
            world.route(key)
    world.declare()
    assert world.route("refused") == ["done"]
    with pytest.raises(CallFailed, match="in doubt"):
        world.route("unknown")
    assert world.queued == ["lost reply", "refused"]


def test_the_cap_holds_across_attempts_and_counts_only_the_runs_own(world):
    world.route("T-0", run="earlier")
    assert world.route("T-0", "T-1", cap=2) == ["done before", "done"]
    with pytest.raises(CallFailed, match="reached its cap of 2"):
        world.route("T-1", "T-2", "T-3", attempt=2, cap=2)
    assert world.queued == ["T-0", "T-1", "T-2"]


def test_undo_goes_newest_first_with_the_arguments_and_receipt_of_what_took_effect(world):
    world.declare(before=fail, check=world.queue.is_queued)
    with pytest.raises(ConnectionError):
        world.route("T-1", answer="never sent")
    seen = []
    world.declare(undo=lambda ticket, receipt: seen.append((ticket.output["answer"], receipt)))
    world.route("T-2", "T-1", answer="sent")
    assert world.undo() == [("T-1", "undone"), ("T-2", "undone")]
    assert seen == [("sent", {"row": "T-1"}), ("sent", {"row": "T-2"})]


def test_an_undo_that_failed_or_was_killed_goes_on_in_the_same_order(world):
    queue = world.queue
    world.route("T-1", "T-2", "T-3")
    world.declare(undo=fail, check=queue.is_queued)
    assert world.undo() == [("T-3", "failed"), ("T-2", "failed"), ("T-1", "failed")]

    def withdraw_and_die(ticket):
        queue.withdraw(ticket)
        if ticket.id == "T-2":
            die()

    world.declare(undo=withdraw_and_die, check=queue.is_queued)
    killed(world.undo)
    assert world.queued == ["T-1"]
    assert world.undo() == [("T-2", "undone"), ("T-1", "undone")]
    assert (world.queued, world.undo()) == ([], [])


def test_undo_finds_that_a_crashed_action_never_happened(world):
    crash(world, "before the effect")
    assert world.undo() == [("T-1", "never happened")]


def test_an_action_says_how_it_is_undone_and_cannot_be_called(world):
    with pytest.raises(UsageError, match="either undo=… or irreversible=True"):
        pinfold.action(key=str)(lambda item: None)
    with pytest.raises(UsageError, match=r"use route_ticket\.map"):
        world.queue.route_ticket(Item("T-1", {}))


def test_on_a_slow_store_undos_keep_their_order_and_an_interruption_leaves_no_more_in_doubt(
    world, monkeypatch
):
    keys, seen = [f"T-{n}" for n in range(9)], []

    def withdraw(ticket):
        if seen.append(ticket.id) or seen == keys[:4:-1]:
            raise KeyboardInterrupt
        world.queue.withdraw(ticket)

    world.declare(undo=withdraw)
    world.route(*keys)
    create = world.store.backend.create
    monkeypatch.setattr(world.store.backend, "create", lambda *a: time.sleep(0.1) or create(*a))
    with pytest.raises(KeyboardInterrupt):
        world.undo()
    assert world.undo() == [("T-5", "in doubt"), *((key, "undone") for key in keys[4::-1])]
    assert (seen, world.queued) == (keys[::-1], ["T-5"])


def test_undo_goes_newest_first_though_the_clock_was_set_back(world, monkeypatch):
    world.route("T-1")
    earlier = now() - timedelta(hours=1)
    for module in ledger, objects:
        monkeypatch.setattr(module, "now", lambda: earlier)
    world.route("T-2")
    world.store = Store(world.store.address)
    world.route("T-3")
    assert [key for key, _ in world.undo()] == ["T-3", "T-2", "T-1"]


def test_an_outcome_that_a_superseded_attempt_sent_late_yields_to_the_next_ones_answer(world):
    folder, place = runs.RunFolder(world.store, "a"), {"step": "reply", "item": "T-1"}
    said = place | {"kind": "model", "name": "default", "request": None, "key": "1", "seconds": 0}
    late, acted_on = (Call(**said, id=text, occurrence=0, response=text) for text in "AB")
    outcome = Outcome(**place, status="accepted", output="A", calls=["A"])
    for attempt, lines in (1, [late, outcome]), (2, [acted_on]):
        with closing(Journal(folder, attempt)) as journal:
            for line in lines:
                journal.append(line)
    assert Recording.so_far(folder).reusable("reply", "T-1") == ([late, acted_on], None)


def test_context_is_for_actions_alone():
    with pytest.raises(UsageError, match="works only in an action"):
        pinfold.context()
