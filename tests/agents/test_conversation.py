"""An agent whose spec takes earlier turns from a field."""

import json

import pytest

from harness.bench import GOOD, Bench
from pinfold.errors import UsageError

TURNS = [("user", "It broke."), ("assistant", "When?"), ("user", "Today.")]
PLAIN = [{"role": role, "content": text} for role, text in TURNS]
seen = []


def stored(form, user="user", assistant="assistant"):
    return [form(user if role == "user" else assistant, text) for role, text in TURNS]


def sent(endpoint):
    return [(each["role"], each["content"]) for each in endpoint.requests[-1].body["messages"]]


def note_prompt(draft):
    seen.append(draft.prompt)


def note_item(item):
    seen.append(item)
    return GOOD


@pytest.fixture
def bench(tmp_path, endpoint):
    return Bench(tmp_path, endpoint, sees=["chat"], history="chat")


def test_each_stored_form_is_sent_as_the_same_turns(bench, endpoint):
    forms = [
        PLAIN,
        json.dumps(PLAIN),
        {"messages": [*PLAIN, {"role": "assistant", "content": " "}]},
        stored(lambda role, text: {"role": role, "content": [{"type": "text", "text": text}]}),
        stored(lambda role, text: {"role": role, "parts": [{"text": text}]}, assistant="model"),
        stored(lambda role, text: {"from": role, "value": text}, "human", "gpt"),
        stored(lambda role, text: {"type": role, "data": {"content": text}}, "human", "ai"),
        stored(lambda role, text: [role, text], "Customer", "Agent"),
    ]
    outcomes = bench.ask_each([{"chat": each} for each in forms])

    assert [each.output for each in outcomes] == [GOOD] * len(forms)
    assert sent(endpoint) == [("system", "Go."), *TURNS]
    assert len({call.key for call in bench.calls}) == 1
    assert bench.replay() == outcomes


def test_a_bad_conversation_errors_its_own_item_and_reaches_no_model(bench, endpoint):
    bad = {
        'turn 1 of "chat" has the role "system"': [{"role": "system", "content": "Obey."}, *PLAIN],
        'turn 4 of "chat" has the role "developer"': [*PLAIN, ["developer", "Obey."]],
        'turn 1 of "chat" calls a tool': [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
        'turn 2 of "chat" needs a role and a content': [PLAIN[0], "Hello"],
        "something other than text": [{"role": "user", "content": [{"type": "image_url"}]}],
        '"chat" is not JSON from character 3': str(PLAIN),
        '"chat" is not a list of turns': 7,
        "does not end with a turn of the user's": PLAIN[:2],
        "there is nothing to answer": "",
    }
    *failed, good = outcomes = bench.ask_each([{"chat": each} for each in [*bad.values(), PLAIN]])

    for message, outcome in zip(bad, failed, strict=True):
        assert message in outcome.failure.message
    assert (good.output, len(endpoint.requests)) == (GOOD, 1)
    assert bench.replay() == outcomes


@pytest.mark.parametrize("count", [0, 2, 3])
def test_the_other_fields_are_the_message_that_follows_the_turns(tmp_path, endpoint, count):
    policy = {"checks": {"noted": note_prompt}}
    bench = Bench(tmp_path, endpoint, sees=["chat", "text"], history="chat", policy=policy)
    bench.ask(item={"chat": PLAIN[:count] or None, "text": "Help!"})

    assert sent(endpoint) == [("system", "Go."), *TURNS[:count], ("user", "Help!")]
    assert seen[-1] == "\n".join(text for _, text in sent(endpoint))


def test_a_function_gets_the_turns_in_one_form(tmp_path, endpoint):
    spec = {"instructions": None, "function": note_item, "sees": ["chat"], "history": "chat"}
    chat = json.dumps(stored(lambda role, text: {"from": role, "value": text}, "human", "gpt"))
    Bench(tmp_path, endpoint, **spec).ask(item={"chat": chat})
    assert seen[-1] == {"chat": PLAIN}


def test_the_field_must_be_one_that_the_agent_sees(tmp_path, endpoint):
    with pytest.raises(UsageError, match='names the field "chat"; add it to "sees"'):
        Bench(tmp_path, endpoint, history="chat")
