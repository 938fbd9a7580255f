"""Whole runs that meet: in containers, with wrong clocks, paused, resumed and undone."""

import signal
import threading
import time

import psutil
import pytest

from harness import services, shop
from harness.endpoint import Fail
from pinfold.history.undo import undo_run
from pinfold.records.encoding import Record
from pinfold.store import runs

SHORT = {"PINFOLD_TESTS_HEARTBEAT": 4}
CONTAINER = {"PINFOLD_TESTS_CONTAINER": 1}


@pytest.fixture
def world(project, endpoint, tmp_path):
    """`ship` waits in mid-action for as long as the file `gate` exists."""
    endpoint.script = shop.script
    world = shop.Shop(project, tmp_path / "world")
    world.gate, world.waiting = tmp_path / "gate", tmp_path / "waiting"
    wait = f"""    while "SLOW" in os.environ and Path({str(world.gate)!r}).exists():
        Path({str(world.waiting)!r}).touch()
        time.sleep(0.02)
"""
    project.edit("tasks/shop.py", '    happen("ship"', wait + '    happen("ship"')
    project.edit("tasks/shop.py", "import secrets", "import os\nimport secrets")
    project.items(["1"])
    world.version(0)
    world.gate.touch()
    return world


def clock(tmp_path, ahead):
    (tmp_path / "clock").write_text(str(ahead))
    return {"PINFOLD_TESTS_CLOCK": tmp_path / "clock"}


def signal_all(command, number):
    for each in [process := psutil.Process(command.pid), *process.children(recursive=True)]:
        each.send_signal(number)


@pytest.mark.slow
def test_a_slow_action_keeps_its_key_against_a_container_whose_clock_is_ahead(
    project, world, tmp_path
):
    first = project.start("run", "--json", env=SHORT | {"SLOW": 1})
    services.eventually(world.waiting.exists)
    far = SHORT | CONTAINER | clock(tmp_path, 120)
    second = project.start("run", "--json", env=far)
    services.eventually(lambda: len(list(runs.newest(project.store))) == 2)
    time.sleep(6)  # Longer than a lease.
    assert [run["status"] for run in project.json("runs", env=far)["runs"]] == ["running"] * 2
    world.gate.unlink()
    counts = [each.wait().json["action_counts"]["ship"] for each in (first, second)]
    assert [(each["taken"], each["done_before"]) for each in counts] == [(1, 0), (0, 1)]
    assert world.effects() == {("ship", "1")}


@pytest.mark.slow
@pytest.mark.parametrize("where", [{}, CONTAINER], ids=["any process", "process 1"])
def test_a_process_paused_in_mid_action_never_wakes_to_repeat_it(project, world, where):
    first = project.start("run", env=SHORT | where | {"SLOW": 1})
    services.eventually(world.waiting.exists)
    signal_all(first, signal.SIGSTOP)
    paused = psutil.Process(first.pid)
    world.gate.unlink()
    second = project.json("run", env=SHORT | CONTAINER)
    if paused.is_running():
        signal_all(first, signal.SIGCONT)
    assert first.wait(None).status != 0
    assert second["action_counts"]["ship"]["taken"] == 1
    assert world.effects() == {("ship", "1")}


@pytest.mark.slow
def test_a_superseded_attempt_takes_no_action_and_writes_no_result(project, world, endpoint):
    project.edit("flows/classify.py", "@pinfold.flow", "@pinfold.flow(retries=1)")
    project.items(range(1, 7))
    project.freeze()
    asked, go_on = threading.Event(), threading.Event()
    endpoint.script = lambda _: (asked.set(), go_on.wait(), {"label": "negative"})[2]
    first = project.start("run", "--out", "first.jsonl", env=SHORT)
    asked.wait()
    first.signal(signal.SIGSTOP)
    endpoint.script = lambda _: {"label": "positive"}
    go_on.set()
    services.eventually(lambda: project.json("show", env=SHORT)["status"] == "crashed")
    # The second has its answers, and is about to act on the first, when the other wakes.
    slow, flags = SHORT | {"SLOW": 1}, ["--concurrency", 1, "--out", "second.jsonl", "--json"]
    second = project.start("run", "--resume", "latest", *flags, env=slow)
    services.eventually(world.waiting.exists)
    first.signal(signal.SIGCONT)
    services.eventually(lambda: any("/000002" in key for key in project.store.keys("ledger/")))
    world.gate.unlink()

    assert "was resumed elsewhere, as attempt 2" in first.wait(1).error
    run = runs.find(project.store, second.wait().json["run_id"])
    assert world.shipments() == {str(n): (run.id, "positive") for n in range(1, 7)}
    assert sorted(run.folder.records()) == ["end-2.json", "start-1.json", "start-2.json"]
    assert not (project.root / "first.jsonl").exists()


def test_a_run_that_is_resumed_while_undo_waits_at_its_prompt_is_undone_whole(
    project, world, endpoint
):
    project.items(range(1, 7))
    endpoint.script = lambda request: {"label": "neutral"} if request.text < "4" else Fail(400)
    project.pinfold("run", status=4)
    endpoint.script = shop.script

    def confirm(plan):
        assert len(plan.planned) == 3
        project.pinfold("run", "--resume", "latest")
        return len(world.effects()) == 6

    report = undo_run(runs.find(project.store, "latest"), confirm)
    assert (len(report.planned), len(report.undone), world.effects()) == (6, 6, set())


def test_a_run_that_is_being_undone_starts_no_more_actions(project, world):
    project.items(range(1, 7))
    running = project.start("run", "--concurrency", 1, "--out", "out.jsonl", env={"SLOW": 1})
    services.eventually(world.waiting.exists)
    project.store.create(runs.find(project.store, "latest").folder.undone_key, Record())
    world.gate.unlink()
    assert "is being undone" in running.wait(1).stdout
    assert (world.effects(), (project.root / "out.jsonl").exists()) == ({("ship", "1")}, False)
    project.pinfold("undo", "latest", "--yes")
    assert world.effects() == set()
