"""Quotas and fallbacks over HTTP, for each way that an agent can reach a model."""

import json
import threading
import time

import httpx2
import openai
import pytest
from pydantic_ai import Agent

import pinfold
from harness.bench import GOOD, Bench, Sentiment
from harness.endpoint import Endpoint, Fail
from pinfold.models import http_relay
from pinfold.specs import Pointer

HTTP = pinfold.http_client()


def by_sdk(item):
    model = pinfold.model()
    keys = {"api_key": "for-main", "default_query": {"key": "for-main"}}
    keys["default_headers"] = {"gateway-key": "for-main"}
    client = openai.OpenAI(base_url=model.base_url, http_client=HTTP, **keys)
    asked = [{"role": "user", "content": item["text"]}]
    return (
        client.chat.completions.create(model=model.name, messages=asked).choices[0].message.content
    )


def by_pydantic_ai(item):
    agent = Agent(output_type=Sentiment, capabilities=[pinfold.capability()])
    settings = {"extra_headers": {"gateway-key": "for-main"}}
    return agent.run_sync(item["text"], model_settings=settings).output


KINDS = {
    "spec": {},
    "http_client": {"function": by_sdk, "instructions": None},
    "capability": {"function": by_pydantic_ai, "instructions": None},
}


def _items(count):
    return [{"text": f"text {n}"} for n in range(count)]


class Window:
    """A script with a quota: so many requests each half second, and then a bare 429."""

    def __init__(self, limit, headers=None):
        self.limit, self.refusal = limit, Fail(429, headers or {})
        self.lock, self.served = threading.Lock(), []

    def __call__(self, request):
        with self.lock:
            window = time.monotonic() // 0.5
            if self.served.count(window) >= self.limit:
                return self.refusal
            self.served.append(window)
            return GOOD


@pytest.mark.parametrize("kind", KINDS)
def test_being_throttled_uses_up_no_retry(tmp_path, endpoint, kind):
    endpoint.script = Window(10)
    bench = Bench(tmp_path, endpoint, **KINDS[kind])
    outcomes = bench.ask_each(_items(30), together=True, retries=0)
    assert [each.output for each in outcomes] == [GOOD] * 30


def test_waiting_for_a_quota_does_not_count_against_the_time_limit(tmp_path, endpoint):
    bench = Bench(tmp_path, endpoint, policy={"limits": {"seconds": 3}})
    assert bench.ask(Fail(429, {"Retry-After": "4"}), GOOD).output == GOOD


def test_two_clients_that_share_a_quota_lose_nothing(tmp_path, endpoint):
    endpoint.script, outcomes = Window(10, {"Retry-After": "1"}), []
    benches = [Bench(tmp_path / name, endpoint) for name in "ab"]
    runs = [
        threading.Thread(target=lambda b=b: outcomes.extend(b.ask_each(_items(15), together=True)))
        for b in benches
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for run in runs:
            step(run)
    assert [each.output for each in outcomes] == [GOOD] * 30


def by_either_pointer(item):
    model = pinfold.model("other") if item["text"] == "other" else pinfold.model()
    client = openai.OpenAI(base_url=model.base_url, api_key="none", http_client=HTTP)
    asked = [{"role": "user", "content": item["text"]}]
    reply = client.chat.completions.create(model=model.name, messages=asked)
    return reply.choices[0].message.content


def test_one_endpoints_retry_after_holds_back_no_other(tmp_path, endpoint):
    with Endpoint() as other:
        pointer = {"provider": "openai", "name": "scripted", "base_url": f"{other.url}/v1"}
        (tmp_path / "artifacts/models").mkdir(parents=True)
        (tmp_path / "artifacts/models/other.yaml").write_text(json.dumps(pointer))
        endpoint.script = lambda request: Fail(429, {"Retry-After": "3600"})
        bench = Bench(tmp_path, endpoint, function=by_either_pointer, instructions=None)
        throttled, free = bench.ask_each([{"text": "own"}, {"text": "other"}])
    assert "asks for a wait of 3,600 s" in throttled.failure.message
    assert free.output == GOOD


@pytest.mark.parametrize("kind", KINDS)
def test_a_fallback_gets_its_own_name_and_key_and_is_on_record(
    tmp_path, endpoint, monkeypatch, kind
):
    monkeypatch.setenv("SPARES", "the-spares-own-key")
    with Endpoint() as spare:
        pointer = {"provider": "openai", "name": "spare", "base_url": f"{spare.url}/v1"}
        pointer |= {"api_key_env": "SPARES", "price": {"input": 1, "output": 10}}
        (tmp_path / "artifacts/models").mkdir(parents=True)
        (tmp_path / "artifacts/models/spare.yaml").write_text(json.dumps(pointer))
        spare.script = lambda request: GOOD
        bench = Bench(tmp_path, endpoint, pointer={"fallback": ["spare"]}, **KINDS[kind])

        outcome = bench.ask(Fail(503), retries=0)

    [request] = spare.requests
    assert request.body["model"] == "spare"
    assert "for-main" not in f"{request.path} {request.headers}"
    assert request.headers["authorization"] == "Bearer the-spares-own-key"
    assert (outcome.output, outcome.fallbacks, outcome.usage.cost) == (GOOD, ["spare"], 0.0002)
    assert bench.replay() == [outcome]


def test_a_provider_that_hangs_is_down_even_where_the_time_limit_comes_first(
    tmp_path, endpoint, caplog
):
    release = threading.Event()

    def script(request):
        if 1 < len(endpoint.requests) <= 4:
            release.wait(30)
        return GOOD

    endpoint.script = script
    bench = Bench(tmp_path, endpoint, policy={"limits": {"seconds": 1}})
    try:
        bench.ask_each(_items(5))
    finally:
        release.set()
    assert "scripted is down (scripted did not answer in time)" in caplog.text


def test_a_proxy_on_loopback_is_not_taken_for_the_free_local_model():
    request = httpx2.Request("POST", "http://localhost:4000/v1/chat/completions")
    known = [Pointer(provider="local", name="small/model")]
    assert http_relay.pointer_for(request, {"model": "gpt-4o"}, known).provider == "openai"
