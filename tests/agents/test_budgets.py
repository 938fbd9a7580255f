"""Budgets and token limits fail closed: what cannot be counted stops the run."""

import asyncio
import gzip
import json
from types import SimpleNamespace

import anthropic
import pytest

from harness.bench import GOOD, in_turn
from harness.callers import (
    CALLERS,
    USAGE,
    asking,
    bench_for,
    completion,
    http_client,
    sdk,
    without_certificates,
)
from harness.endpoint import Raw
from pinfold.agents.budgets import SharedSpending, Spending
from pinfold.cli.terminal import format_usage
from pinfold.engine import outputs
from pinfold.engine.context import RunContext
from pinfold.errors import UsageError
from pinfold.models import prices
from pinfold.records.encoding import Record, encode
from pinfold.records.recording import Call, Reply, Unknown, Usage
from pinfold.records.runs import Counts
from pinfold.specs import Pointer, Policy, RunSettings
from pinfold.store import Address, Store, runs

PRICED = {"price": {"input": 2, "output": 8}}
ITEMS = [{"text": "Lovely."}] * 3
POLICIES = {
    "budget.tokens": {"budget": {"tokens": 100}},
    "budget.usd": {"budget": {"usd": 1}},
    "limits.tokens": {"limits": {"tokens": 100}},
}
NO_USAGE = Reply(unknown=Unknown(missing="usage", model="mute"))
OLD_UNPRICED = Reply(model="rare", input_tokens=9)


@pytest.fixture
def make(tmp_path, endpoint):
    def make(caller, policy=(), pointer=PRICED):
        return bench_for(caller, tmp_path, endpoint, pointer=pointer, policy=policy)

    with without_certificates():
        yield make


def refusal(spending, policy, step="it"):
    failure = asyncio.run(spending.refusal(Policy.model_validate(policy), step))
    return failure and failure.message


@pytest.mark.parametrize("caller", [*CALLERS, "streamed"])
@pytest.mark.parametrize("key", POLICIES)
def test_a_reply_with_no_usage_stops_the_run(make, endpoint, caller, key):
    bench = make(caller, POLICIES[key])
    endpoint.script = in_turn(completion(None, stream=caller == "streamed"))
    outcomes = bench.ask_each(ITEMS)
    assert len(endpoint.requests) == 1
    for outcome in outcomes:
        assert outcome.failure.stops_the_run
        assert outcome.failure.message.startswith(
            f"{key} cannot be enforced: scripted reported no token usage"
        )
    assert bench.replay() == outcomes


def test_cached_tokens_with_no_rate_count_at_the_most_that_they_can_cost(make, endpoint):
    bench = make("spec", {"budget": {"usd": 0.005}})
    endpoint.script = in_turn(completion(USAGE | {"prompt_tokens_details": {"cached_tokens": 800}}))
    first, second, third = bench.ask_each(ITEMS)
    assert (first.output, second.output, first.usage.cost) == (GOOD, GOOD, None)
    assert third.failure.message == "the run's budget of $0.005 is spent"


def second_model(item):
    sdk().chat.completions.create(**asking(item, "rare"))
    return http_client(item)


def test_a_second_model_with_no_price_stops_a_usd_budget_alone(make, endpoint):
    endpoint.script = lambda request: completion(model=request.body["model"])
    outcomes = make(second_model, POLICIES["budget.usd"]).ask_each(ITEMS)
    assert len(endpoint.requests) == 1
    assert {each.failure.message for each in outcomes} == {
        'budget.usd cannot be enforced: no price is known for rare; give it a pointer with "price",'
        " or remove budget.usd"
    }

    usage = make(second_model, {"budget": {"tokens": 9000}}).ask().usage
    assert (usage.cost, usage.known_cost, usage.calls_without_price) == (None, 0.0028, 1)
    assert format_usage(usage + usage) == (
        "4 model calls, 4,400 tokens, at least $0.0056; 2 calls with no price"
    )


@pytest.mark.parametrize("caller", CALLERS)
def test_with_no_budget_the_run_goes_on_and_claims_no_zero(make, caller):
    outcome = make(caller).ask(completion(None))
    assert outcome.output == GOOD
    assert format_usage(outcome.usage) == (
        "1 model call, tokens unknown, cost unknown; 1 call with no usage"
    )


def test_a_free_model_needs_no_usage_for_a_usd_budget(make):
    bench = make("spec", POLICIES["budget.usd"], {"price": {"input": 0, "output": 0}})
    usage = (outcome := bench.ask(completion(None))).usage
    assert (outcome.output, usage.cost, usage.calls_without_usage) == (GOOD, 0, 1)


def counts_tokens(item):
    messages = asking(item)["messages"]
    sdk(anthropic.Anthropic).messages.count_tokens(model="scripted", messages=messages)
    return GOOD


def draws(item):
    sdk().images.generate(model="painter", prompt=item["text"])
    return GOOD


def test_a_free_request_is_not_unknown_usage_but_one_to_another_api_is(make):
    policy = {"budget": {"tokens": 100, "usd": 1}, "limits": {"tokens": 100}}
    counted = make(counts_tokens, policy).ask(Raw({"input_tokens": 7}))
    assert (counted.output, counted.usage) == (GOOD, Usage(model_calls=1))
    listing = {"method": "GET", "path": "/v1/models", "body": None}
    assert prices.mark_unmetered(Reply(), Pointer(provider="openai", name="x"), listing).cost == 0

    drawn = make(draws, policy).ask(Raw({"created": 1, "data": []}))
    assert "painter reported no token usage" in drawn.failure.message


def test_a_fallback_needs_a_price_under_a_usd_budget(make, tmp_path):
    (spare := tmp_path / "artifacts/models/spare.yaml").parent.mkdir(parents=True)
    spare.write_text("{provider: openai, name: rare}")
    with pytest.raises(UsageError, match=r'for rare; give artifacts/models/spare\.yaml a "price"'):
        make("spec", POLICIES["budget.usd"], PRICED | {"fallback": ["spare"]})


def test_an_unpriced_reply_resets_nothing_that_was_spent():
    spending = Spending()
    spending.carry_over(("it", each) for each in [Reply(cost=0.6), OLD_UNPRICED, Reply(cost=0.6)])
    assert refusal(spending, {"budget": {"usd": 1}}) == "the run's budget of $1 is spent"
    assert "no price is known for rare" in refusal(spending, {"budget": {"usd": 2}})
    assert refusal(spending, {"budget": {"tokens": 10}}) is None


def test_a_worker_learns_what_another_could_not_count(tmp_path):
    store = Store(Address(str(tmp_path)))
    one, other = (SharedSpending(store, "work/spent/") for _ in range(2))
    one.add("it", Reply(input_tokens=40, cost=0.1))
    one.add("it", NO_USAGE)
    assert refusal(one, POLICIES["limits.tokens"])
    other.sync()
    for policy in POLICIES.values():
        assert "mute reported no token usage" in refusal(other, policy)
    assert refusal(other, POLICIES["limits.tokens"], "another step") is None
    assert refusal(other, {"budget": {"tokens": 40}}) == "the run's budget of 40 tokens is spent"


def test_a_worker_that_joins_a_resumed_run_late_counts_this_attempt_once(make, tmp_path):
    store, reply = Store(Address(str(tmp_path / "store"))), Reply(input_tokens=40)
    folder = runs.RunFolder(store, runs.new_id())
    for attempt in "12":
        place = {"id": attempt, "step": "it", "item": attempt, "name": "default", "key": ""}
        exchange = {"request": None, "response": reply.model_dump(), "seconds": 0}
        call = Call(kind="model", occurrence=0, **place, **exchange)
        lines = encode(Record()) + b"\n" + encode(call)
        folder.add_segment(f"000{attempt}-a-000000", gzip.compress(lines))
    early, late = (SharedSpending(store, f"{folder.work}2/spent/") for _ in range(2))
    early.add("it", reply)
    early.sync()

    job = SimpleNamespace(store=store, settings=RunSettings(), replay=0, fallbacks={})
    job.borrowed, job.in_batches = None, False
    job.plan = SimpleNamespace(run_id=folder.run_id, flow="", bundle_id="", channel="production")
    job.plan.actions = False
    job.bundle = SimpleNamespace(id="", catalog=make("spec", POLICIES["budget.tokens"]).catalog)
    RunContext(job, 2, SimpleNamespace(variation=None), late)
    late.sync()

    assert refusal(late, {"budget": {"tokens": 80}})
    assert refusal(late, {"budget": {"tokens": 81}}) is None


def test_the_metrics_of_an_old_run_with_an_unpriced_reply_gain_no_key(tmp_path):
    usage = Usage.of(Reply(input_tokens=1, cost=0.5)) + Usage.of(OLD_UNPRICED)
    outputs.write_metrics(SimpleNamespace(counts=Counts(), usage=usage), path := tmp_path / "m")
    keys = list(json.loads(path.read_text()))
    assert keys[-4:] == ["model_calls", "input_tokens", "output_tokens", "cost"]


def test_a_run_that_met_no_usage_says_so_and_stays_stopped_when_resumed(project, endpoint):
    project.point_at(endpoint, price=PRICED["price"] | {"cache_read": 1}, output_mode="prompted")
    project.append("artifacts/policies/classify.yaml", "budget: {usd: 1}\n")
    cached = completion(USAGE | {"prompt_tokens_details": {"cached_tokens": 800}})
    endpoint.script = in_turn(cached, completion(None), cached)

    ran = project.freeze().pinfold("run", "--concurrency", 1, "--metrics", "m.json", status=1)

    assert (
        "2 model calls, at least 1,100 tokens (80% of input cached), at least $0.0020; "
        "1 call with no usage"
    ) in ran.stdout
    metrics = json.loads(project.read("m.json"))
    assert [metrics[key] for key in ("cost", "known_cost", "calls_without_usage")] == [
        None,
        0.002,
        1,
    ]
    resumed = project.json("run", "--resume", "latest", status=1)
    assert "budget.usd cannot be enforced: scripted reported no" in resumed["reason"]
    assert (resumed["cached_share"], len(endpoint.requests)) == (0.8, 2)
