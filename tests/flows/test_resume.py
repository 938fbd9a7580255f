import random
import signal
import threading
import time
from collections import Counter

import pytest

from harness.endpoint import Fail, Say
from harness.services import eventually
from pinfold.recording import journal
from pinfold.records.encoding import now
from pinfold.store import liveness, runs

CONCURRENCY = 3


def _two_calls_an_item(project):
    project.write("tasks/tools.py", "def ping() -> str:\n    return 'pong'\n")
    project.append("artifacts/agents/classify.yaml", "tools: [tasks.tools:ping]\n")
    project.append("artifacts/policies/classify.yaml", "tools: [ping]\n")
    project.edit("params.yaml", "concurrency: 8", f"concurrency: {CONCURRENCY}")
    return project.freeze()


def _reply(request):
    return {"label": "neutral"} if request.turn else Say(calls=[("ping", {})])


def _asked(endpoint):
    return Counter((request.text, request.turn) for request in endpoint.requests)


@pytest.mark.slow
def test_twenty_kills_lose_no_item_and_repeat_only_calls_in_flight(project, endpoint):
    _two_calls_an_item(project).items(f"text {n}" for n in range(120))
    generator = random.Random(5)
    arguments = ["run"]
    for kills in range(20):
        point = len(endpoint.requests) + generator.randint(1, 9)
        delay, reached = generator.random() / 100, threading.Event()

        def script(request, point=point, reached=reached):
            if len(endpoint.requests) >= point:
                reached.set()
                time.sleep(0.004)
            return _reply(request)

        endpoint.script = script
        command = project.start(*arguments)
        assert reached.wait(60), command.stderr
        time.sleep(delay)
        command.signal(signal.SIGKILL)
        command.wait(-signal.SIGKILL)
        assert runs.find(project.store, "latest").status == "crashed"
        # What an attempt repeats is what the one before it had in flight.
        assert len(endpoint.requests) - len(_asked(endpoint)) <= kills * CONCURRENCY
        arguments = ["run", "--resume", "latest"]
    [listed] = project.json("runs")["runs"]
    assert listed["status"] == "crashed"
    assert "--resume" in project.pinfold("replay", "latest", status=2).error

    endpoint.script = _reply
    finished = project.json(*arguments, "--out", "out.jsonl")

    assert (finished["run_id"], finished["attempt"]) == (listed["run_id"], 21)
    assert [line["id"] for line in project.lines("out.jsonl")] == [str(n) for n in range(1, 121)]
    assert finished["counts"]["accepted"] == 120
    assert len(_asked(endpoint)) == 240
    assert len(endpoint.requests) <= 240 + 20 * CONCURRENCY
    project.pinfold("replay", "latest", "--out", "again.jsonl")
    assert project.read("again.jsonl") == project.read("out.jsonl")
    assert project.json("verify")["ok"]


def _stall_at(endpoint, text):
    """Answers until the item with this text. Gives events for having stalled and going on."""
    stalled, go_on = threading.Event(), threading.Event()

    def script(request):
        if request.text == text and not go_on.is_set():
            stalled.set()
            go_on.wait(60)
        return {"label": "neutral"}

    endpoint.script = script
    return stalled, go_on


def test_another_machine_resumes_from_what_was_uploaded(project, endpoint, bucket, tmp_path):
    project.use(bucket).freeze().items("abcdef")
    stalled, go_on = _stall_at(endpoint, "e")
    command = project.start("run", "--concurrency", 1)
    assert stalled.wait(60)
    run = runs.find(project.store, "latest")
    assert "still running" in project.pinfold("run", "--resume", run.id, status=2).error
    eventually(lambda: not journal.spooled(run.id))
    command.signal(signal.SIGKILL)
    command.wait(None)
    go_on.set()
    endpoint.requests.clear()

    (tmp_path / "empty").mkdir()
    elsewhere = {
        "PINFOLD_CACHE": tmp_path / "another-cache",
        "PINFOLD_STORE": f"{bucket.url}/pinfold",
        "AWS_ENDPOINT_URL": bucket.endpoint_url,
    }
    finished = type(project)(tmp_path / "empty").json("run", "--resume", run.id, env=elsewhere)

    assert finished["counts"]["accepted"] == 6
    assert [request.text for request in endpoint.requests] == ["e", "f"]


def test_a_run_on_another_machine_is_crashed_once_it_falls_silent(project, monkeypatch):
    project.pinfold("run")
    finished = runs.find(project.store, "latest")
    far_away = finished.start.started_by.model_copy(update={"namespace": "elsewhere"})
    start = finished.start.model_copy(update={"started_by": far_away})

    assert runs.Run(finished.folder, start, None).status == "running"
    later = now() + liveness.HEARTBEAT_TIMEOUT
    monkeypatch.setattr(finished.folder.store.backend, "now", lambda: later)
    assert runs.Run(finished.folder, start, None).status == "crashed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_says_so_and_what_it_spent_and_resumes(project, endpoint, number):
    project.items(range(60))
    stalled, go_on = _stall_at(endpoint, "2")
    command = project.start("run", "--concurrency", 1, "--json")
    assert stalled.wait(60)
    command.signal(number)
    stopped = command.wait(130)
    assert "pinfold run --resume" in stopped.stderr
    assert stopped.json == {"error": "interrupted"}
    go_on.set()
    paid = len(endpoint.requests) - 1
    shown = project.json("show", "latest")
    assert (shown["status"], shown["usage"]["model_calls"]) == ("interrupted", paid)
    assert "Nothing can be compared" in project.pinfold("diff", "latest", "latest").stdout

    resumed = project.json("run", "--resume", "latest", "--concurrency", 8)
    assert resumed["live_calls"] == 60 - paid


def test_prefects_retry_pays_only_for_what_failed(project, endpoint):
    project.edit("flows/classify.py", "@pinfold.flow", "@pinfold.flow(retries=1)")
    project.freeze().items("abcd")

    def script(request):
        first_time = _asked(endpoint)[request.text, 0] == 1
        return Fail(400) if request.text in "ab" and first_time else {"label": "neutral"}

    endpoint.script = script
    run = project.json("run")

    assert (run["status"], run["attempt"], run["counts"]["accepted"]) == ("succeeded", 2, 4)
    assert sorted(request.text for request in endpoint.requests) == [*"aabbcd"]
    assert (run["live_calls"], run["usage"]["model_calls"]) == (6, 4)
    assert project.json("replay", "latest")["identical"]


def test_reuse_finds_the_attempt_that_was_locked_though_the_run_went_on(project, endpoint):
    endpoint.script = lambda request: Fail(400) if "zip" in request.text else {"label": "neutral"}
    run = project.json("run", "--out", "out.jsonl")
    first = project.read("out.jsonl")
    endpoint.reset()

    assert project.json("run", "--resume", "latest")["live_calls"] == 1
    assert project.lines("out.jsonl")[1]["status"] == "accepted"
    assert project.json("run", "--reuse", "--out", "out.jsonl")["attempt"] == 1
    assert project.read("out.jsonl") == first

    project.store.backend.delete(f"runs/{run['run_id']}/end-1.json")
    assert "is missing" in project.pinfold("run", "--reuse", status=1).error
    assert len(endpoint.requests) == 1
