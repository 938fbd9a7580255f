"""What a reply costs, with cached tokens and service tiers, whichever way the model is called."""

import pytest

from harness.bench import GOOD
from harness.callers import CALLERS, USAGE, bench_for, completion, message, without_certificates
from harness.endpoint import Raw
from pinfold.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")

CACHED = USAGE | {"prompt_tokens_details": {"cached_tokens": 800}}
OWN = {"input": 2, "output": 8}
GPT_5, GPT_41 = "gpt-5-2025-08-07", "gpt-4.1-2025-04-14"


@pytest.fixture
def ask(tmp_path, endpoint):
    """The outcome and the recorded reply, for a pointer and what its model sends."""

    def ask(caller, pointer, reply):
        bench = bench_for(caller, tmp_path, endpoint, pointer=pointer)
        outcome = bench.ask(reply)
        assert (outcome.failure, outcome.output) == (None, GOOD)
        return outcome.usage, bench.calls[0].response

    with without_certificates():
        yield ask


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(
    ("pointer", "usage", "tier", "millionths"),
    [
        ({"name": GPT_5}, USAGE, "default", 1000 * 1.25 + 100 * 10),
        ({"name": GPT_5}, USAGE, "priority", 1000 * 2.5 + 100 * 20),
        ({"name": GPT_5}, USAGE, "flex", 1000 * 0.625 + 100 * 5),
        ({"name": GPT_5}, CACHED, "priority", 200 * 2.5 + 800 * 0.25 + 100 * 20),
        ({"name": GPT_5, "settings": {"service_tier": "priority"}}, USAGE, "default", 2250),
        ({"price": OWN | {"cache_read": 0.2}}, CACHED, None, 200 * 2 + 800 * 0.2 + 100 * 8),
        ({"price": OWN, "settings": {"service_tier": "flex"}}, USAGE, "flex", 2800),
        ({"price": OWN | {"tiers": {"flex": {"input": 1, "output": 4}}}}, USAGE, "flex", 1400),
        ({"price": {"input": 0, "output": 0}}, CACHED, "flex", 0),
    ],
)
def test_cost_follows_the_cache_and_the_tier_that_served(
    ask, caller, pointer, usage, tier, millionths
):
    reply = completion(usage, pointer.get("name", "scripted"), service_tier=tier)
    used, _ = ask(caller, pointer, reply)
    assert used.cost == pytest.approx(millionths / 1e6)
    assert used.cached_share == (0.8 if usage is CACHED else 0)


@pytest.mark.parametrize("caller", ["spec", "streamed"])
def test_a_stream_has_its_tier_too(ask, caller):
    reply = completion(model=GPT_5, stream=True, service_tier="priority")
    assert ask(caller, {"name": GPT_5, "stream": True}, reply)[0].cost == 0.0045


@pytest.mark.parametrize("caller", ["spec", "capability", "anthropic_http_client"])
@pytest.mark.parametrize("price", [None, {"input": 3, "output": 15}])
def test_cache_writes_have_their_own_price(ask, caller, price):
    usage = {"input_tokens": 100, "output_tokens": 10, "service_tier": "standard"}
    usage |= {"cache_read_input_tokens": 600, "cache_creation_input_tokens": 300}
    pointer = {"provider": "anthropic", "name": "claude-sonnet-4-6", "settings": {"max_tokens": 99}}
    pointer["price"] = price and price | {"cache_read": 0.3, "cache_write": 3.75}
    used, _ = ask(caller, pointer, message(usage, pointer["name"]))
    assert (used.input_tokens, used.cache_read_tokens, used.cache_write_tokens) == (1000, 600, 300)
    assert used.cost == pytest.approx((100 * 3 + 600 * 0.3 + 300 * 3.75 + 10 * 15) / 1e6)


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(
    ("pointer", "usage", "tier", "missing"),
    [
        ({}, USAGE, None, "price"),
        ({"price": OWN}, CACHED, None, "price.cache_read"),
        ({"price": OWN}, USAGE, "priority", "price.tiers.priority"),
        ({"name": GPT_41}, USAGE, "flex", "price.tiers.flex"),
        ({"price": OWN}, None, None, "usage"),
        ({"name": GPT_41}, dict.fromkeys(USAGE, 0), None, "usage"),
        ({"price": OWN}, USAGE | {"completion_tokens": 0}, None, "usage"),
    ],
)
def test_a_cost_that_cannot_be_known_is_not_guessed(ask, caller, pointer, usage, tier, missing):
    name = pointer.get("name", "scripted")
    used, reply = ask(caller, pointer, completion(usage, name, service_tier=tier))
    bound = {"at_most": 0.0028} if usage is CACHED else {}
    assert (used.cost, reply["unknown"]) == (None, {"missing": missing, "model": name} | bound)
    lacking = (1, 0) if missing == "usage" else (0, 1)
    assert (used.calls_without_usage, used.calls_without_price) == lacking


def test_a_provider_that_does_not_name_the_tier_is_taken_to_use_the_one_asked_for(ask):
    content = [{"text": '{"label": "positive"}'}]
    body = {"output": {"message": {"role": "assistant", "content": content}}}
    body |= {"stopReason": "end_turn", "usage": {"inputTokens": 100, "outputTokens": 10}}
    body["usage"]["totalTokens"] = 110
    pointer = {"provider": "bedrock", "name": "amazon.nova-pro-v1:0"}
    _, reply = ask("spec", pointer | {"settings": {"service_tier": "priority"}}, Raw(body))
    assert reply["unknown"]["missing"] == "price.tiers.priority"


def test_a_usd_budget_refuses_to_build_with_a_tier_that_has_no_price(tmp_path, endpoint):
    pointer = {"name": GPT_41, "settings": {"openai_service_tier": "flex"}}
    with pytest.raises(UsageError, match=r'default\.yaml a "price\.tiers\.flex"'):
        bench_for("spec", tmp_path, endpoint, pointer=pointer, policy={"budget": {"usd": 1}})
