"""Runs whose model requests go through a provider's batch API."""

import base64
import gzip
import json
import random
import threading
from datetime import timedelta

import pytest

from harness import erasure
from harness.batch_endpoint import DROPPED, EXPIRED, LOST, MISSING, BatchEndpoint
from harness.batched import Batched, script
from harness.endpoint import Fail
from pinfold.engine.batches import collecting, rounds
from pinfold.errors import DamageError, UsageError
from pinfold.history import totals
from pinfold.history.queries import run_details
from pinfold.history.run_filter import RunFilter
from pinfold.models.batches.anthropic_api import AnthropicBatches
from pinfold.models.batches.openai_api import OpenAIBatches
from pinfold.recording.reader import Recording, segment_names
from pinfold.store import audit, local

slow = pytest.mark.slow
BOTH = pytest.mark.parametrize("api", ["chat", pytest.param("messages", marks=slow)])
LIVE, HALF = 0.11, 0.055


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    with BatchEndpoint() as endpoint, Batched(tmp_path_factory.mktemp("b"), endpoint) as project:
        yield project


@pytest.fixture
def project(built, tmp_path):
    return built.reset(tmp_path)


@pytest.fixture
def provider(project):
    return project.endpoint


def numbers(count):
    return [f"number {n}" for n in range(1, count + 1)]


def sizes(provider):
    return [each.size for each in provider.batches.values()]


def amounts(project, run):
    return [(each["output"] or {}).get("amount") for each in project.results(run)]


def total_cost(project):
    [total] = totals.totals(project.store, [], RunFilter())
    return total.cost


def recorded(run):
    return b"".join(gzip.decompress(run.folder.segment(n)) for n in segment_names(run.folder))


@pytest.mark.parametrize(
    "api", ["chat", *(pytest.param(api, marks=slow) for api in ("responses", "messages"))]
)
def test_two_agents_give_the_live_results_at_half_the_cost_in_the_fewest_rounds(
    project, provider, api
):
    texts = ["1", "wrong 2", "3 \u2028"]
    run = project.start("two", texts, api)

    # The longest conversation: a tool call, a wrong answer, its repair, and the second agent.
    assert (run.status, sizes(provider), provider.live) == ("succeeded", [3, 3, 3, 1], [])
    assert (total_cost(project), provider.leftovers) == (pytest.approx(10 * HALF), [])
    live = project.start("two", texts, api, batch=False)
    assert (run.end.results, amounts(project, run)) == (live.end.results, [20, 40, 60])
    assert run.end.usage.cost == pytest.approx(live.end.usage.cost / 2)

    provider.on_request = lambda *_: pytest.fail("a replay asked the provider")
    replayed = project.replay(run)
    assert (replayed.divergence, replayed.end.results) == (None, run.end.results)
    (checked := audit.Audit(project.store)).check_all()
    assert not checked.problems


@slow
def test_a_stream_that_the_sdk_asks_for_is_answered_from_a_batch(project, provider):
    model = {"name": "claude-sonnet-5-5", "stream": True}
    run = project.start("two", ["1"], "messages", model)

    assert (amounts(project, run), provider.live) == ([20], [])


def test_a_large_step_tries_one_request_live_and_uses_its_answer(project, provider):
    run = project.start("read", numbers(4), batch_probe=4)

    assert (amounts(project, run), len(provider.live), sizes(provider)) == ([1, 2, 3, 4], 1, [3])
    assert run.end.usage.cost == total_cost(project) == pytest.approx(LIVE + 3 * HALF)


@slow
def test_a_step_whose_requests_are_refused_live_sends_no_batch(project, provider):
    provider.script = lambda _: Fail(400, message="temperature is out of range")
    run = project.start(
        "capped", numbers(6), pointer={"price": {"input": 1, "output": 1}}, batch_probe=6
    )

    assert (run.status, len(provider.live), sizes(provider)) == ("failed", 3, [])
    assert "temperature is out of range" in run.end.reason


@slow
def test_a_probe_whose_reply_is_lost_is_not_bought_again_until_a_resume(project, provider):
    provider.faults["live"] = [LOST]
    run = project.start("read", numbers(3), batch_probe=3)

    [error] = [each["error"] for each in project.results(run) if each["status"] == "errored"]
    assert ("may have been paid for" in str(error), max(provider.bought.values())) == (True, 1)
    assert amounts(project, project.resume(run)) == [1, 2, 3]


@BOTH
def test_failed_lines_join_the_next_round_for_as_long_as_that_may_help(project, provider, api):
    fates = {
        "1": [EXPIRED],
        "2": [Fail(529), MISSING],
        "3": [Fail(400, message="bad image")],
        "4": [Fail(500)] * 3,
        "5": [Fail(400, message="prompt is too long")],
    }
    provider.script = lambda asked: (fates[asked.text] or [script(asked)]).pop(0)
    run = project.start("read", list(fates), api, retries=2)

    statuses = [each["status"] for each in project.results(run)]
    assert statuses == ["accepted", "accepted", "errored", "errored", "rejected"]
    assert (sizes(provider), total_cost(project)) == ([5, 3, 2], pytest.approx(2 * HALF))
    assert amounts(project, project.resume(run)) == [1, 2, 3, 4, None]


@slow
@pytest.mark.parametrize("api", ["chat", "messages"])
def test_a_round_is_split_at_the_limits_on_count_and_bytes(project, provider, api, monkeypatch):
    kind, name = (OpenAIBatches, "openai") if api == "chat" else (AnthropicBatches, "anthropic")
    for limit, value in ("max_requests", 3), ("max_bytes", 10_000):
        monkeypatch.setattr(kind, limit, value)
        getattr(provider, limit)[name] = value
    texts = [*numbers(4), "5 " + "é" * 3000, "6 " + "é" * 3000, "7 " + "é" * 5000]
    run = project.start("read", texts, api, concurrency=1)

    assert (amounts(project, run), sizes(provider)) == ([1, 2, 3, 4, 5, 6, None], [3, 2, 1])


def test_a_full_queue_gets_less_at_a_time(project, provider):
    provider.queue_cap = 3
    run = project.start("read", numbers(8))

    assert (amounts(project, run), run.start.attempt) == (list(range(1, 9)), 2)
    assert (sizes(provider)[:3], max(provider.bought.values())) == ([8, 4, 2], 1)
    assert provider.leftovers == []


@BOTH
def test_no_lost_reply_buys_a_request_twice(project, provider, api):
    provider.faults["upload"] = [LOST, None, DROPPED]
    provider.faults["create"] = [LOST, DROPPED, Fail(429), Fail(500), LOST]
    run = project.start("two", ["1", "2"], api)

    assert (amounts(project, run), sizes(provider)) == ([20, 40], [2, 2, 2])
    assert (provider.faults["create"], provider.leftovers) == ([], [])


@slow
def test_a_batch_that_may_be_anothers_is_waited_for_and_left_alone(project, provider, caplog):
    provider.hold = True
    other = project.start("read", ["7", "8"], "messages", wait=False)
    provider.faults["create"] = [DROPPED]
    run = project.resume(project.start("read", ["1", "2"], "messages", wait=False), wait=False)
    run = project.cancel(run)

    [theirs] = provider.batches.values()
    assert (theirs.status, f"cannot be known until {theirs.id}" in caplog.text) == (
        "in_progress",
        True,
    )
    provider.hold = False
    assert [amounts(project, project.resume(each)) for each in (run, other)] == [[1, 2], [7, 8]]


def test_two_processes_that_go_on_at_once_send_one_batch(project, provider):
    provider.hold, job = True, project.job("read", numbers(3))
    run = project.attempt(job)
    threads = [threading.Thread(target=rounds.advance, args=[job, run]) for _ in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))

    assert sizes(provider) == [3]


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("api", "seed"), [("chat", 1), pytest.param("messages", 2, marks=slow)])
def test_a_process_that_dies_at_any_write_between_attempts_buys_nothing_twice(
    project, provider, api, seed, monkeypatch
):
    chance, create, dead = random.Random(seed), local.LocalBackend.create, []

    def dying(backend, key, content):
        if dead or (("/batches/" in key or "-answers" in key) and chance.random() < 0.3):
            dead.append(key)
            raise Killed
        return create(backend, key, content)

    monkeypatch.setattr(local.LocalBackend, "create", dying)
    monkeypatch.setattr(collecting, "SEND_LEASE", timedelta(0))
    job, deaths, run = project.job("two", ["1", "2"], api), 0, None
    while not run:
        try:
            run = project.drive(job)
        except Killed:
            deaths += 1
            dead.clear()

    assert (amounts(project, run), deaths > 3, provider.leftovers) == ([20, 40], True, [])
    assert (sum(provider.bought.values()), total_cost(project)) == (6, pytest.approx(6 * HALF))


def test_a_budget_holds_before_a_batch_is_sent(project, provider):
    run = project.start(
        "capped", numbers(30), pointer={"settings": {"max_tokens": 10}}, batch_probe=0
    )

    assert (run.status, "budget of $1 is spent" in run.end.reason) == ("failed", True)
    # As in a live run, the last request begins while something is left.
    assert 1 <= total_cost(project) == pytest.approx(sum(sizes(provider)) * HALF)
    assert (total_cost(project) < 1 + HALF, sizes(provider)[0] > 1) == (True, True)


@BOTH
def test_what_a_cancelled_batch_had_finished_is_counted_and_used(project, provider, api):
    provider.hold = True
    run = project.start("read", numbers(3), api, wait=False)
    [batch] = provider.batches.values()
    provider.work(batch, 2)

    run = project.cancel(run)

    assert (run.status, batch.status, provider.leftovers) == ("interrupted", "cancelled", [])
    assert Recording.of(run).usage().cost == total_cost(project) == pytest.approx(2 * HALF)
    assert (amounts(project, project.resume(run, batch=False)), len(provider.live)) == (
        [1, 2, 3],
        1,
    )


@pytest.mark.parametrize(
    ("settings", "status", "live"),
    [
        ({"batch_stragglers": 1}, "succeeded", 1),
        ({"batch_live_after": 1e-6}, "succeeded", 1),
        ({"batch": False}, "succeeded", 1),
        ({}, "failed", 0),
    ],
)
def test_the_rest_go_live_only_where_a_setting_allows_it(
    project, provider, settings, status, live, monkeypatch
):
    provider.hold = True
    run = project.start("read", numbers(3), wait=False)
    provider.work(*provider.batches.values(), 2)
    for module in () if settings else ("engine.waiting", "engine.batches.rounds", "flows.waiting"):
        monkeypatch.setattr(f"pinfold.{module}.now", lambda: run.end.waiting.deadline)

    last = project.resume(run, **settings)

    assert (last.status, len(provider.live), provider.leftovers) == (status, live, [])
    assert total_cost(project) == pytest.approx(2 * HALF + live * LIVE)


def test_function_agents_take_part_and_one_that_catches_the_wait_buys_nothing_else(
    project, provider
):
    by_http, by_capability = (project.start(f, ["1", "2"]) for f in ("by_http", "by_capability"))

    assert (amounts(project, by_http), amounts(project, by_capability)) == ([1, 2], [10, 20])
    assert (sizes(provider), provider.live) == ([2, 2, 2], [])
    assert project.replay(by_capability).end.results == by_capability.end.results


@pytest.mark.parametrize(
    ("flow", "text", "reason", "bought"),
    [
        ("by_http", "stream", "stream=True cannot go in a batch", 0),
        ("by_http", "clock", "makes another request each time", 2),
        ("by_capability", "own", "a model of its own cannot use batches", 0),
    ],
)
@slow
def test_what_cannot_take_part_is_refused_by_name(project, provider, flow, text, reason, bought):
    run = project.start(flow, [text])

    assert (run.status, reason in run.end.reason) == ("failed", True)
    assert total_cost(project) == run_details(run).usage.cost == pytest.approx(bought * HALF)


@slow
def test_another_provider_is_refused_before_the_run_begins(project):
    with pytest.raises(UsageError, match=r"default.yaml.*no batch API for the provider ollama"):
        project.start("read", ["1"], "ollama")


@slow
def test_a_file_is_sent_whole_and_is_not_stored_again(project, provider):
    folder = project.pdfs({"a.pdf": "page 1"})
    run = project.start("look", folder)

    content = base64.b64encode((folder / "a.pdf").read_bytes())
    assert (run.status, sizes(provider)) == ("succeeded", [1])
    assert content.decode() in json.dumps(provider.requests[0].body)
    assert content not in recorded(run)


@slow
def test_a_request_that_holds_a_secret_goes_live_as_it_is(project, provider, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "Copy each digit")  # It is in the prompt.
    run = project.start("read", ["1"])

    assert (sizes(provider), "Copy each digit" in json.dumps(provider.live)) == ([], True)
    assert b"Copy each digit" not in recorded(run)


def test_answers_that_the_store_has_lost_are_damage_and_are_not_bought_again(project, provider):
    job = project.job("read", ["1"])
    run = project.drive(job, wait=False)
    assert rounds.advance(job, run)
    project.store.backend.delete(run.folder.segments("0001-answers")[0].key)

    with pytest.raises(DamageError, match=r"answers.* is missing"):
        project.resume(run)
    assert sizes(provider) == [1]


def test_an_erasure_takes_questions_and_answers_and_keeps_their_cost(project, provider):
    provider.script = lambda asked: {"amount": 918273645 if "Zebulon" in asked.text else 1}
    project.start("read", ["Zebulon Quirk", "2"])
    assert erasure.traces(project.store, "918273645")

    erasure.erase(project.store, "id=1")

    assert erasure.traces(project.store, "Zebulon", "918273645") == []
    assert (erasure.problems(project.store), total_cost(project)) == ([], pytest.approx(2 * HALF))
