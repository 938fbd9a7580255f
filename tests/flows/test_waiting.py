"""Whole runs against a provider that is slow, throttles or goes down."""

import itertools
import json
import threading
import time

import pytest

from harness.endpoint import Endpoint, Fail, Say

GOOD = {"label": "neutral"}
DOWN = Fail(503, message="overloaded")


def _texts(count):
    return [f"text {n}" for n in range(1, count + 1)]


def _asked(endpoint):
    return {request.text for request in endpoint.requests}


def _with_fallback(project, endpoint, spare):
    project.point_at(endpoint, fallback=["spare"])
    pointer = {"provider": "anthropic", "name": "spare", "base_url": spare.url}
    project.write("artifacts/models/spare.yaml", json.dumps(pointer))
    spare.script = lambda request: Say(calls=[("final_result", GOOD)], model="spare-1")
    return project


def test_stragglers_hold_only_their_own_slots(project, endpoint):
    """Each of the first three batches has an item that waits for the very last to be asked."""
    project.items(_texts(400))
    last_asked, stuck = threading.Event(), []

    def script(request):
        if request.text == "text 400":
            last_asked.set()
        if request.text in ("text 1", "text 51", "text 101"):
            stuck.append(not last_asked.wait(60))
        return GOOD

    endpoint.script = script
    project.pinfold("run", "--concurrency", 4, "--out", "out.jsonl")

    assert stuck == [False] * 3
    assert [line["id"] for line in project.lines("out.jsonl")] == [str(n) for n in range(1, 401)]


@pytest.mark.slow
def test_a_run_pauses_for_an_outage_that_outlasts_an_items_time_limit(project, endpoint):
    project.append("artifacts/policies/classify.yaml", "limits: {seconds: 8}\n")
    project.freeze().items(_texts(60))
    began = []

    def script(request):
        if len(endpoint.requests) > 20 and not began:
            began.append(time.monotonic())
        return DOWN if began and time.monotonic() < began[0] + 10 else GOOD

    endpoint.script = script
    run = project.pinfold("run", "--json")

    assert run.json["counts"]["accepted"] == 60
    assert len(endpoint.requests) < 60 + 30
    assert "scripted is down (scripted answered HTTP 503: overloaded)" in run.stderr
    assert "waiting for scripted, down for" in run.stderr
    assert "scripted answers again" in run.stderr


def test_past_its_patience_a_run_stops_without_the_rest_and_resumes(project, endpoint):
    project.items(_texts(300))
    endpoint.script = lambda request: DOWN if len(endpoint.requests) > 20 else GOOD

    stopped = project.pinfold("run", "--patience", 2, status=4)

    assert "patience of 2 s" in stopped.stdout
    assert "--resume" in stopped.stdout
    assert len(_asked(endpoint)) <= 20 + 8
    endpoint.reset()
    resumed = project.json("run", "--resume", "latest")
    assert (resumed["counts"]["accepted"], len(endpoint.requests)) == (300, 280)
    project.pinfold("replay", "latest")


@pytest.mark.slow
def test_a_run_that_was_throttled_paused_and_stood_in_for_replays_with_no_request(
    project, endpoint
):
    with Endpoint() as spare:
        _with_fallback(project, endpoint, spare).freeze().items(_texts(60))
        turns, answer = itertools.count(), spare.script
        throttled = Fail(429, {"Retry-After": "1"})
        endpoint.script = lambda _: (
            GOOD if (n := next(turns)) < 10 else throttled if n < 14 else DOWN
        )
        spare.script = lambda request: DOWN if 20 < len(spare.requests) <= 34 else answer(request)

        run = project.pinfold("run", "--json", "--out", "first.jsonl")

    assert "spare is down" in run.stderr
    [step] = run.json["steps"]
    assert (step["answered_by"], step["fallbacks"]) == (
        {"scripted-2026-01-01": 10, "spare-1": 50},
        {"spare": 50},
    )
    endpoint.reset()
    replayed = project.pinfold("replay", "latest", "--out", "again.jsonl")
    assert project.read("again.jsonl") == project.read("first.jsonl")
    assert not endpoint.requests
    assert "down" not in replayed.stderr


@pytest.mark.parametrize(
    "command", [["eval"], ["fork", "latest", "--without", "prompt:classify#labels"]]
)
def test_an_experiment_never_asks_a_fallback(project, endpoint, command):
    with Endpoint() as spare:
        _with_fallback(project, endpoint, spare).edit(
            "params.yaml", "concurrency: 8", "concurrency: 8\n    retries: 0\n    patience: 1"
        )
        project.freeze().pinfold("run")
        endpoint.reset()
        endpoint.script = lambda request: DOWN if len(endpoint.requests) > 2 else GOOD

        project.pinfold(*command, status=4)

        assert not spare.requests
