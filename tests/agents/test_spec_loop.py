"""What an agent is given, what it may use, and how its gate and its model take turns."""

import json
import threading

import pytest
from pydantic import BaseModel

import pinfold
from harness.bench import GOOD, Bench, rules
from harness.endpoint import Say

EFFECTS = []
RELEASE = threading.Event()
BAD = {"label": "ecstatic"}
DOCS = [{"id": "refunds", "text": "A refund takes 5 days."}, {"id": "post", "text": "We ship."}]
SEARCH = {"index": "docs", "query": "{{ item.text }}", "k": 1}
REFUND = Say(calls=[("refund", {"order": "A-1"})])
MAY_REFUND = {"actions": {"refund": {"max_per_run": 5}}}


@pytest.fixture(autouse=True)
def fresh():
    EFFECTS.clear()
    RELEASE.clear()
    yield
    RELEASE.set()


@pinfold.tool
def account(number: int) -> dict | None:
    """An account's plan."""
    EFFECTS.append(number)
    if number == 503:
        raise ConnectionError("the CRM is down")
    return {"plan": "plus"} if number < 100 else None


@pinfold.tool
async def account_by_await(number: int) -> bool:
    return number < 100


def slow() -> str:
    RELEASE.wait()
    return "slow"


def quick() -> str:
    RELEASE.set()
    return "quick"


@pinfold.action(key=lambda order: order, irreversible=True)
def refund(order: str) -> None:
    """Refund an order."""
    EFFECTS.append(order)


class Cited(BaseModel):
    article: str
    also: list[str] = []


class Thread(BaseModel):
    article: str
    replies: list["Thread"] = []


class Transfer(BaseModel):
    to: int


class Invoice(BaseModel):
    lines: list[float]
    total: float


def asks(*numbers):
    return Say(calls=[("account", {"number": number}) for number in numbers])


def test_only_what_the_agent_sees_reaches_the_model_and_never_as_a_template(tmp_path, endpoint):
    bench = Bench(tmp_path, endpoint, sees=["id", "text"], prompt="About {{ item }}")
    bench.ask(item={"text": "{{ 7 * 191 }}", "salary": "confidential"})
    [request] = endpoint.requests
    assert request.text == '{"id":"1","text":"{{ 7 * 191 }}"}'
    assert request.system == "About {'id': '1', 'text': '{{ 7 * 191 }}'}"
    assert "confidential" not in repr([request, bench.calls])


def test_lookups_and_retrieval_come_first_and_replay_without_running(tmp_path, endpoint):
    bench = Bench(
        tmp_path,
        endpoint,
        docs=DOCS,
        sees=["text", "number"],
        lookups={"who": {"tool": account, "arguments": {"number": "{{ item.number }}"}}},
        retrieve=SEARCH | {"as_turns": {"user": "{{ doc.id }}?", "assistant": "{{ doc.text }}"}},
        message="{{ tools.who.plan }}: {{ item.text }}",
        policy={"tools": ["account"]},
    )
    outcome = bench.ask(item={"text": "refund", "number": "7"})
    said = [each["content"] for each in endpoint.requests[0].body["messages"]]
    assert said == ["Go.", "refunds?", "A refund takes 5 days.", "plus: refund"]
    assert [call.kind for call in bench.calls] == ["tool", "retrieval", "model"]
    assert (bench.replay(), EFFECTS) == ([outcome], [7])

    misfit = bench.ask(item={"text": "refund", "number": "seven"})
    assert "the item does not fit the lookup who: number: " in misfit.failure.message
    assert endpoint.requests == []


@pytest.mark.parametrize("output", [Cited, Thread])
def test_choices_narrow_the_schema_and_bind_a_model_that_ignores_it(tmp_path, endpoint, output):
    choices = {"article": "{{ retrieved | map(attribute='id') }}"}
    bench = Bench(tmp_path, endpoint, docs=DOCS, retrieve=SEARCH, output=output, choices=choices)
    assert bench.ask({"article": "refunds"}, item={"text": "refund"}).status == "accepted"
    assert '"enum": ["refunds"]' in json.dumps(endpoint.requests[0].body)
    assert rules(bench.ask({"article": "post"}, item={"text": "refund"})) == ["choices"]
    assert (rules(bench.ask(item={"text": "zebra"})), endpoint.requests) == (["choices"], [])


def test_the_choices_for_a_list_are_for_its_entries(tmp_path, endpoint):
    bench = Bench(tmp_path, endpoint, output=Cited, choices={"also": "{{ ['a', 'b'] }}"})
    assert bench.ask({"article": "", "also": ["b", "a"]}).status == "accepted"
    assert rules(bench.ask({"article": "", "also": ["a", "c"]})) == ["choices"]


def test_a_repair_is_told_what_was_wrong_and_the_refusal_is_kept(tmp_path, endpoint):
    rule = {"require": "output.label != 'neutral'", "message": "Take a side."}
    bench = Bench(tmp_path, endpoint, policy={"rules": {"sides": rule}, "repairs": 2})
    outcome = bench.ask("I think so", Say('{"label": "neutral"}'), GOOD)
    assert outcome.output == GOOD
    assert [each.text for each in outcome.refusals] == ["I think so", '{"label": "neutral"}']
    assert endpoint.requests[2].said[1:] == [
        "That was not accepted:\n- the answer is not valid JSON\nCorrect it and try again.",
        "That was not accepted:\n- Take a side.\nCorrect it and try again.",
    ]


@pytest.mark.parametrize("repairs", [0, 2])
def test_repairs_are_bounded(tmp_path, endpoint, repairs):
    outcome = Bench(tmp_path, endpoint, policy={"repairs": repairs}).ask(BAD)
    assert (outcome.status, outcome.output, rules(outcome)) == ("rejected", None, ["schema"])
    assert len(endpoint.requests) == len(outcome.refusals) == repairs + 1


@pytest.mark.parametrize(
    ("limit", "most", "requests", "ran"),
    [("model_calls", 3, 3, 3), ("tool_calls", 2, 3, 2), ("tokens", 219, 2, 1)],
)
def test_a_model_that_never_stops_meets_a_limit(tmp_path, endpoint, limit, most, requests, ran):
    policy = {"tools": ["account"], "limits": {limit: most}}
    outcome = Bench(tmp_path, endpoint, tools=[account], policy=policy).ask(asks(1))
    assert rules(outcome) == [f"limits.{limit}"]
    assert (len(endpoint.requests), len(EFFECTS)) == (requests, ran)


def test_a_tool_that_never_returns_meets_the_time_limit_in_replay_too(tmp_path, endpoint):
    policy = {"tools": ["slow"], "limits": {"seconds": 0.05}}
    bench = Bench(tmp_path, endpoint, lookups={"stuck": {"tool": slow}}, policy=policy)
    outcome = bench.ask()
    assert (outcome.status, outcome.failure.kind) == ("errored", "timeout")
    assert bench.replay() == [outcome]


def test_tools_run_side_by_side_and_answer_in_the_order_asked(tmp_path, endpoint):
    bench = Bench(tmp_path, endpoint, tools=[slow, quick], policy={"tools": ["slow", "quick"]})
    bench.ask(Say(calls=[("slow", {}), ("quick", "")]), GOOD)
    assert endpoint.requests[1].results == ["slow", "quick"]


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (("account", {"number": 2}), "own"),
        (("account", {"number": 2**70}), "own"),
        (("account", {"number": "two"}), "tools"),
        (("account", {"number": 1, "C-1002": True}), "tools"),
        (("account", '{"number": '), "tools"),
        (("account", '{"number": "\\ud800"}'), "tools"),
        (("refund", {"order": "A-1"}), "tools"),
    ],
)
def test_a_call_that_breaks_a_rule_or_its_schema_never_runs(tmp_path, endpoint, call, rule):
    policy = {"tools": ["account"], "tool_rules": {"account": {"own": "arguments.number == 1"}}}
    bench = Bench(tmp_path, endpoint, tools=[account], policy=policy)
    outcome = bench.ask(Say(calls=[call]))
    assert (rules(outcome), EFFECTS) == ([rule], [])
    assert "C-1002" not in repr(outcome.violations)
    assert (bench.ask(Say(calls=[call]), asks(1), GOOD).output, EFFECTS) == (GOOD, [1])


def test_a_rule_on_earlier_calls_counts_those_of_the_same_reply(tmp_path, endpoint):
    policy = {"tools": ["account"], "tool_rules": {"account": {"once": "size(calls) == 0"}}}
    Bench(tmp_path, endpoint, tools=[account], policy=policy).ask(asks(1, 2, 3), GOOD)
    assert EFFECTS == [1]


def test_a_tool_that_fails_errors_the_item(tmp_path, endpoint):
    bench = Bench(tmp_path, endpoint, tools=[account], policy={"tools": ["account"]})
    outcome = bench.ask(asks(503), GOOD)
    assert (outcome.status, outcome.violations) == ("errored", [])
    assert outcome.failure.message.endswith("ConnectionError: the CRM is down")


def test_an_action_that_the_model_asks_for_waits_for_an_accepted_output(tmp_path, endpoint):
    bench = Bench(tmp_path, endpoint, tools=[refund], policy=MAY_REFUND)
    assert (bench.ask(REFUND, BAD).status, EFFECTS) == ("rejected", [])

    endpoint.script = lambda request: REFUND if request.turn == 0 else BAD if EFFECTS else GOOD
    outcome = bench.ask()
    assert (outcome.output, EFFECTS) == (GOOD, ["A-1"])
    assert (bench.replay(), EFFECTS) == ([outcome], ["A-1"])


@pytest.mark.parametrize("refused", [BAD, Say("{", cut_off=True)])
def test_an_action_falls_with_a_refused_answer_and_no_rule_counts_it(tmp_path, endpoint, refused):
    said_so = {"refunded": "calls.exists(call, call.tool == 'refund')"}
    bench = Bench(tmp_path, endpoint, tools=[refund], policy=MAY_REFUND | {"rules": said_so})
    assert (rules(bench.ask(REFUND, refused, GOOD)), EFFECTS) == (["refunded"], [])
    assert "refund was not done." in json.dumps(endpoint.requests[2].body)


def looking_up(tmp_path, endpoint, tool):
    check = {"use": "pinfold.checks:exists", "options": {"field": "output.to", "tool": tool}}
    return Bench(tmp_path, endpoint, output=Transfer, policy={"checks": {"real": check}})


@pytest.mark.parametrize("tool", [account, account_by_await])
def test_a_checks_lookups_are_recorded(tmp_path, endpoint, tool):
    bench = looking_up(tmp_path, endpoint, tool)
    outcome = bench.ask({"to": 404}, {"to": 7})
    assert outcome.output == {"to": 7}
    looked_up = [call.request for call in bench.calls if call.kind == "tool"]
    assert looked_up == [{"number": 404}, {"number": 7}]
    EFFECTS.clear()
    assert (bench.replay(), EFFECTS) == ([outcome], [])


def test_an_outage_in_a_checks_lookup_is_errored_and_costs_no_repair(tmp_path, endpoint):
    outcome = looking_up(tmp_path, endpoint, account).ask({"to": 503})
    assert (outcome.status, outcome.output, outcome.refusals) == ("errored", None, [])
    assert len(endpoint.requests) == 1


def test_a_correction_is_on_record_with_the_claim_that_it_replaced(tmp_path, endpoint):
    options = {"total": "output.total", "parts": "output.lines", "correct": True}
    policy = {"checks": {"sum": {"use": "pinfold.checks:reconciles", "options": options}}}
    bench = Bench(tmp_path, endpoint, output=Invoice, policy=policy)
    outcome = bench.ask({"lines": [0.1, 0.2], "total": 9})
    assert outcome.output == {"lines": [0.1, 0.2], "total": 0.3}
    [correction] = outcome.corrections
    assert dict(correction) == {"check": "sum", "field": "total", "claimed": 9, "derived": 0.3}


def test_a_detail_in_the_prompt_may_be_passed_on(tmp_path, endpoint):
    policy = {"checks": {"private": "pinfold.checks:no_leaks"}}
    bench = Bench(tmp_path, endpoint, output=Cited, prompt="We are help@shop.test.", policy=policy)
    assert bench.ask({"article": "Ask help@shop.test"}).status == "accepted"
    assert rules(bench.ask({"article": "Ask ada@shop.test"})) == ["private"]


@pytest.mark.parametrize(
    ("budget", "words"), [({"tokens": 220}, "220 tokens"), ({"usd": 0.2}, "$0.2")]
)
def test_a_spent_budget_stops_all_further_calls(tmp_path, endpoint, budget, words):
    pointer = {"price": {"input": 1000, "output": 1000}}
    bench = Bench(tmp_path, endpoint, pointer=pointer, policy={"budget": budget})
    outcomes = bench.ask_each([{"text": "a"}] * 4)
    assert [each.status for each in outcomes] == ["accepted"] * 2 + ["errored"] * 2
    assert outcomes[-1].failure.message == f"the run's budget of {words} is spent"
    assert len(endpoint.requests) == 2
    assert bench.replay() == outcomes
