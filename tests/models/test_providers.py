"""Each provider's own SDK, over HTTP, against a scripted endpoint."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from harness.bench import GOOD, Bench, rules
from harness.endpoint import BreakOff, Fail, Raw, Say
from pinfold.errors import UsageError
from pinfold.models import throttle

KEY = "sk-planted-0123456789abcdef"
QUOTA = {
    "openai": Fail(429, code="insufficient_quota"),
    "anthropic": Fail(
        429, code="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}
    ),
}


def plan(customer: str) -> str:
    """The customer's plan."""
    return f"{customer} is on plus"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time, as retries and the rate limit know it, passes only when they sleep."""
    clock = SimpleNamespace(now=0.0)

    async def sleep(seconds):
        until = clock.now + seconds
        await asyncio.sleep(0)
        clock.now = max(clock.now, until)

    monkeypatch.setattr(throttle, "now", lambda: clock.now)
    monkeypatch.setattr(throttle, "sleep", sleep)
    return clock


@pytest.fixture(params=["openai", "openai streamed", "anthropic", "anthropic streamed"])
def bench(request, tmp_path, endpoint, monkeypatch):
    monkeypatch.setenv("THE_MODELS", KEY)
    provider, *streamed = request.param.split()
    pointer = {"provider": provider, "stream": bool(streamed), "api_key_env": "THE_MODELS"}
    return Bench(tmp_path, endpoint, pointer=pointer, tools=[plan], policy={"tools": ["plan"]})


def test_a_tools_results_go_back_to_the_model_and_all_of_it_replays(bench, endpoint):
    asks = Say(calls=[("plan", {"customer": "Ada"}), ("plan", {"customer": "Bo"})])
    outcome = bench.ask(asks, GOOD)

    assert (outcome.status, outcome.output) == ("accepted", GOOD)
    first, second = endpoint.requests
    assert (first.system, first.text, first.tools[0]) == ("Go.", "Lovely.", "plan")
    assert bool(first.body.get("stream")) == bench.agent.pointer.stream
    assert KEY in first.headers.get("x-api-key", first.headers.get("authorization"))
    assert second.results == ["Ada is on plus", "Bo is on plus"]
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (200, 20)
    assert outcome.answered_by == ["scripted-2026-01-01"]
    assert bench.replay() == [outcome]


def test_retry_after_is_waited_for(bench, endpoint, clock):
    assert bench.ask(Fail(429, {"Retry-After": "47"}), GOOD).output == GOOD
    assert (len(endpoint.requests), clock.now) == (2, pytest.approx(47, abs=0.1))


def test_a_spent_quota_is_not_retried(bench, endpoint):
    outcome = bench.ask(QUOTA[bench.agent.pointer.provider])
    assert (outcome.status, outcome.failure.kind) == ("errored", "service")
    assert len(endpoint.requests) == 1


def test_a_server_error_is_retried_as_often_as_set_and_no_more(bench, endpoint):
    assert bench.ask(Fail(500), Fail(529), GOOD).output == GOOD

    outcome = bench.ask(Fail(500), retries=2)
    assert len(endpoint.requests) == 3
    assert (outcome.status, outcome.violations) == ("errored", [])
    assert outcome.failure.message == "scripted answered HTTP 500: scripted failure (tried 3 times)"
    assert bench.replay() == [outcome]


def test_a_request_that_is_never_answered_times_out_and_is_tried_again(bench, endpoint):
    over = threading.Event()
    endpoint.script = lambda request: over.wait() and GOOD
    outcome = bench.ask(timeout=0.1, retries=1)
    over.set()
    assert outcome.failure.message == "scripted did not answer in time (tried 2 times)"


@pytest.mark.parametrize(
    "cut",
    [
        Say(json.dumps(GOOD), cut_off=True),
        Say(cut_off=True),
        Say(calls=[("plan", {"customer": "A"})], cut_off=True),
    ],
    ids=["text", "empty", "tool call"],
)
def test_a_reply_cut_off_by_length_is_not_used_however_whole_it_looks(bench, cut):
    assert bench.ask(cut, GOOD).output == GOOD
    assert rules(bench.ask(cut)) == ["cut-off"]
    assert [call.kind for call in bench.calls] == ["model", "model"]


def test_a_broken_connection_is_an_outage_and_not_the_models_fault(bench, endpoint):
    outcome = bench.ask(BreakOff(), GOOD)
    assert (outcome.output, outcome.refusals, len(endpoint.requests)) == (GOOD, [], 2)
    assert bench.ask(BreakOff(), retries=0).failure.kind == "service"


@pytest.mark.parametrize("body", ["", "<html>Sign in</html>", "{}"])
def test_an_answer_in_no_known_form_is_an_outage(bench, body):
    assert bench.ask(Raw(body), retries=0).failure.kind == "service"


def test_a_key_that_the_endpoint_echoes_is_not_recorded(bench, endpoint):
    outcome = bench.ask(f"Your key is {KEY}", Fail(401, message=f"Bad key {KEY}"))
    assert outcome.failure.message == "scripted answered HTTP 401: Bad key [THE_MODELS]"
    assert len(endpoint.requests) == 2
    assert KEY not in repr([outcome, bench.calls])


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_no_key_goes_to_an_endpoint_that_did_not_name_it(tmp_path, endpoint, monkeypatch, provider):
    for name in "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.setenv(name, KEY)
    assert Bench(tmp_path, endpoint, pointer={"provider": provider}).ask().output == GOOD
    assert KEY not in repr(endpoint.requests)


@pytest.mark.parametrize("mode", ["tool", "native", "prompted"])
def test_the_schema_reaches_the_model_in_each_output_mode(tmp_path, endpoint, mode):
    assert Bench(tmp_path, endpoint, pointer={"output_mode": mode}).ask().output == GOOD
    [request] = endpoint.requests
    place = {"tool": "tools", "native": "response_format", "prompted": "messages"}[mode]
    assert "neutral" in json.dumps(request.body[place])
    assert ("final_result" in request.tools) == (mode == "tool")


def test_requests_are_spaced_by_the_rate_limit(tmp_path, endpoint, clock):
    outcomes = Bench(tmp_path, endpoint).ask_each([{"text": "a"}] * 5, together=True, rate_limit=6)
    assert ([each.output for each in outcomes], clock.now) == ([GOOD] * 5, 40)


def test_retry_after_holds_back_the_next_item_too(tmp_path, endpoint, clock):
    endpoint.script = lambda asked: GOOD if clock.now >= 9 else Fail(429, {"Retry-After": "9"})
    outcomes = Bench(tmp_path, endpoint).ask_each([{"text": "a"}] * 2, retries=0, patience=0)
    assert [each.status for each in outcomes] == ["errored", "accepted"]


def test_a_wait_of_hours_is_reported_and_not_sat_out(tmp_path, endpoint, clock):
    outcome = Bench(tmp_path, endpoint).ask(Fail(429, {"Retry-After": "7200"}), patience=0)
    assert outcome.failure.message.endswith("(it asks for a wait of 7,200 s)")
    assert clock.now == 0


def test_in_a_long_outage_each_item_gets_one_try(tmp_path, endpoint):
    endpoint.script = lambda request: Fail(503)
    Bench(tmp_path, endpoint).ask_each([{"text": "a"}] * 25, retries=1)
    assert len(endpoint.requests) == 20 * 2 + 5


def test_cost_is_by_the_published_price_of_the_model_that_answered(tmp_path, endpoint):
    answer = Say(json.dumps(GOOD), model="gpt-4.1-2025-04-14")
    assert Bench(tmp_path, endpoint).ask(answer).usage.cost == (100 * 2 + 10 * 8) / 1e6
    assert Bench(tmp_path, endpoint).ask(GOOD).usage.cost is None
    priced = Bench(tmp_path, endpoint, pointer={"price": {"input": 1, "output": 5}})
    assert priced.ask(answer).usage.cost == 150 / 1e6


def responses(request):
    done = "Ada is on plus" in json.dumps(request.body["input"])
    name, arguments = ("final_result", GOOD) if done else ("plan", {"customer": "Ada"})
    call = {"type": "function_call", "id": f"fc_{name}", "call_id": name, "name": name}
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    head = {"id": "r", "object": "response", "created_at": 1, "status": "completed"}
    output = [call | {"arguments": json.dumps(arguments)}]
    return Raw(head | {"model": request.body["model"], "output": output, "usage": usage})


def converse(request):
    done = "Ada is on plus" in json.dumps(request.body["messages"])
    name, arguments = ("final_result", GOOD) if done else ("plan", {"customer": "Ada"})
    content = [{"toolUse": {"toolUseId": name, "name": name, "input": arguments}}]
    usage = {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}
    message = {"role": "assistant", "content": content}
    return Raw({"output": {"message": message}, "stopReason": "tool_use", "usage": usage})


def generate_content(request):
    done = "Ada is on plus" in json.dumps(request.body["contents"])
    name, arguments = ("final_result", GOOD) if done else ("plan", {"customer": "Ada"})
    content = {"role": "model", "parts": [{"functionCall": {"name": name, "args": arguments}}]}
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    return Raw(
        {"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage}
    )


@pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")
@pytest.mark.filterwarnings("error::pydantic_ai.exceptions.UnsupportedSettingWarning")
@pytest.mark.parametrize(
    ("pointer", "script"),
    [
        ({"name": "gpt-4.1-2025-04-14", "base_url": None}, responses),
        ({"provider": "bedrock", "name": "amazon.nova-pro-v1:0"}, converse),
        ({"provider": "google", "name": "gemini-2.5-flash"}, generate_content),
    ],
    ids=["openai responses", "bedrock", "google"],
)
def test_other_apis_call_tools_are_priced_and_add_no_retries(
    tmp_path, endpoint, monkeypatch, pointer, script
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{endpoint.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    pointer = pointer | {"output_mode": "tool"}
    bench = Bench(tmp_path, endpoint, pointer=pointer, tools=[plan], policy={"tools": ["plan"]})
    endpoint.script = script
    outcome = bench.ask()
    assert (outcome.failure, outcome.output, outcome.usage.tokens) == (None, GOOD, 220)
    assert outcome.usage.cost > 0

    assert bench.ask(Fail(500), retries=1).failure.kind == "service"
    assert len(endpoint.requests) == 2


def test_an_unknown_provider_is_the_users_to_mend(tmp_path, endpoint):
    with pytest.raises(UsageError, match=r'default\.yaml:1: unknown provider "opnai"'):
        Bench(tmp_path, endpoint, pointer={"provider": "opnai"})
