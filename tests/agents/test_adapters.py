"""A project's own functions, SDK calls and Pydantic AI agents, under Pinfold."""

import asyncio
import gzip
import inspect
import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import anthropic
import openai
import pytest
from pydantic_ai import Agent, ModelRetry, NativeOutput, UsageLimits
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability, NativeCompaction
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import pinfold
from harness import building
from harness.bench import GOOD, Bench, Sentiment, rules
from harness.endpoint import BreakOff, Endpoint, Fail, Raw, Say
from harness.projects import REPOSITORY
from pinfold.bundles.bundle import Bundle
from pinfold.errors import UsageError
from pinfold.experiments import factor_discovery
from pinfold.gate import guarantees
from pinfold.recording.divergence import Diverged

PAGE = (REPOSITORY / "docs/existing-agents.md").read_text()
EXAMPLES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
AGENTS = ["plain", "streamed", "graph", "typed"]
KEY = "sk-planted-0123456789abcdef"
BAD = {"label": "ecstatic"}
DOCS = [{"id": "refunds", "text": "A refund takes 5 days."}, {"id": "post", "text": "We ship."}]
PRICED = {"price": {"input": 2, "output": 8}}
HTTP, ASYNC_HTTP = pinfold.http_client(), pinfold.async_http_client()
EFFECTS = []


def script(request):
    if "define" in request.tools and not request.results:
        return Say(calls=[("define", {"word": "mint"})])
    if request.text == "Denied":
        return Fail(401, message=f"Incorrect key: {KEY}")
    if request.text == "Overjoyed" and not request.tools and not request.anthropic:
        return BAD
    return GOOD if "## Labels" in request.system else {"label": "neutral"}


@pytest.fixture(scope="module")
def recorded(built_minimal, tmp_path_factory):
    """The page's agents, one after another: run, forked, and then left with no endpoint."""
    project = built_minimal.copy(tmp_path_factory.mktemp("existing") / "project")
    for path, text in EXAMPLES.items():
        project.write(path, text)
    steps = "items"
    for name in AGENTS:
        steps = f'pinfold.agent("{name}").map({steps})'
    project.edit("flows/classify.py", 'pinfold.agent("classify").map(items)', steps)
    project.items(["Mint", "Overjoyed", "Mint too", "Mint again", "Denied"])
    with Endpoint() as endpoint:
        endpoint.script = script
        project.point_at(endpoint, api_key_env="MODEL_LOGIN")
        claude = {"provider": "anthropic", "name": "scripted", "base_url": endpoint.url}
        project.write(
            "artifacts/models/claude.yaml", json.dumps(claude | {"api_key_env": "MODEL_LOGIN"})
        )
        env = {"MODEL_LOGIN": KEY}
        run = project.freeze().json("run", "--out", "first.jsonl", env=env)
        requests, endpoint.requests = endpoint.requests, []
        without = ["--without", "prompt:classify#labels", "--item", "1", "--out", "fork.jsonl"]
        project.pinfold("fork", run["run_id"], *without, env=env)
    return SimpleNamespace(project=project, run=run, requests=requests, forked=endpoint.requests)


def test_every_kind_replays_to_the_same_bytes_with_no_endpoint_and_no_key(recorded):
    project = recorded.project
    report = project.json("replay", recorded.run["run_id"], "--out", "again.jsonl")
    assert (report["identical"], report["live_calls"]) == (True, 0)
    assert project.read("again.jsonl") == project.read("first.jsonl")
    *accepted, denied = project.lines("first.jsonl")
    for line in accepted:
        assert line["earlier"] | {line["agent"]: line["output"]} == dict.fromkeys(AGENTS, GOOD)
    assert denied["status"] == "errored"
    # Six calls for each of four items, one repair, and one refused key.
    assert recorded.run["live_calls"] == len(recorded.requests) == 26


def test_the_gate_repairs_through_feedback_and_both_frameworks_use_their_tool(recorded):
    [repair] = [each.text for each in recorded.requests if "\n" in each.text]
    assert repair.startswith("Overjoyed\nlabel")
    assert [each.results for each in recorded.requests if each.results] == [["excellent"]] * 8


def test_a_fork_without_a_prompt_section_reaches_every_kind(recorded):
    assert len(recorded.forked) == 6
    assert all("## Answer" in each.system for each in recorded.forked)
    [line] = recorded.project.lines("fork.jsonl")
    assert [*line["earlier"].values(), line["output"]] == [{"label": "neutral"}] * 4


def test_the_key_reaches_the_endpoint_and_no_stored_byte(recorded):
    assert all(KEY in str(each.headers) for each in recorded.requests)
    files = [each.read_bytes() for each in recorded.project.root.rglob("*") if each.is_file()]
    stored = b"".join(gzip.decompress(each) if each[:2] == b"\x1f\x8b" else each for each in files)
    assert b'"path":"/v1/chat/completions"' in stored
    assert b"Incorrect key: [" in stored
    assert KEY.encode() not in stored


def test_show_tells_what_each_kind_was_asked(recorded):
    shown = recorded.project.pinfold("show", recorded.run["run_id"], "--item", "1").stdout
    assert shown.count("user | Mint") == 4, "each message is told once"
    assert shown.count("tool | excellent") == 2


def test_the_prompts_and_indexes_in_a_functions_code_are_checked_and_become_factors(project):
    building.add_index(project)
    project.write("artifacts/prompts/unused.md", "## Spare\n")
    project.write("artifacts/prompts/tone.md", "## Kind\n{{ mood }}\n")
    project.write("artifacts/agents/classify.yaml", EXAMPLES["artifacts/agents/plain.yaml"])
    project.write("tasks/plain.py", "from .parts import tone\ndef classify(item): ...\n")
    parts = "from pinfold import index, prompt as text\nfound = index('examples')\n"
    parts += "def tone(): return text('tone', mood=1)\n"
    for old, new, message in [
        ("'tone'", "'tnoe'", "tasks/parts.py:3: there is no artifacts/prompts/tnoe.md; did you"),
        ("'examples'", "'x'", "tasks/parts.py:2: there is no artifacts/indexes/x.yaml"),
        ("mood", "mode", 'artifacts/prompts/tone.md:2: "mood" is undefined'),
    ]:
        project.write("tasks/parts.py", parts.replace(old, new))
        assert building.refusal(project).startswith(message)
    project.write("tasks/parts.py", parts)
    bundle = Bundle(project.root / "build/bundle", building.build(project))
    names = [each.name for each in factor_discovery.discover(bundle, "classify")]
    found = [each for each in names if each.startswith(("prompt:", "index:"))]
    assert found == ["prompt:tone#kind", "index:examples"]
    promised = " ".join(guarantees.describe(bundle.catalog, bundle.root, ["classify"])["classify"])
    assert "calls that it makes through Pinfold" in promised
    assert "can ask for no tool" not in promised


@pytest.fixture
def hosted(tmp_path, endpoint, monkeypatch):
    """Makes a bench whose agent is a function, which may be one that the test itself defines."""

    def make(function, **options):
        monkeypatch.setitem(globals(), "under_test", function)
        reference = f"{__name__}:under_test"
        return Bench(tmp_path, endpoint, **{"instructions": None, "function": reference} | options)

    EFFECTS.clear()
    with mock.patch("ssl.SSLContext.load_verify_locations"):
        yield make


def sdk(kind, http):
    model = pinfold.model()
    return kind(base_url=model.base_url, api_key=model.api_key, http_client=http)


def asking(item):
    return {"model": "scripted", "max_tokens": 9, "messages": [{"role": "user", "content": item}]}


def chat(item):
    reply = sdk(openai.OpenAI, HTTP).chat.completions.create(**asking(item["text"]))
    return reply.choices[0].message.content


async def chat_streamed(item):
    client = sdk(openai.AsyncOpenAI, ASYNC_HTTP)
    stream = await client.chat.completions.create(**asking(item["text"]), stream=True)
    return "".join([each.choices[0].delta.content or "" async for each in stream])


def message(item):
    return sdk(anthropic.Anthropic, HTTP).messages.create(**asking(item["text"])).content[0].text


def message_streamed(item):
    with sdk(anthropic.Anthropic, HTTP).messages.stream(**asking(item["text"])) as stream:
        return stream.get_final_text()


def response(item):
    return sdk(openai.OpenAI, HTTP).responses.create(model="scripted", input="Hi").output_text


RESPONSE = {
    "model": "scripted-2026-01-01",
    "status": "completed",
    "output": [{"type": "message", "content": [{"type": "output_text", "text": json.dumps(GOOD)}]}],
    "usage": {"input_tokens": 100, "output_tokens": 10},
}


@pytest.mark.parametrize(
    ("function", "provider", "replies"),
    [
        (chat, "openai", [Fail(429, {"Retry-After": "0"}), GOOD]),
        (chat_streamed, "openai", [Raw('data: {"choices": []}\n\n', "text/event-stream"), GOOD]),
        (message, "anthropic", [BreakOff(), GOOD]),
        (message_streamed, "anthropic", [Fail(529, {"Retry-After": "0"}), GOOD]),
        (response, "openai", [Raw("<html>Log in</html>", "text/html"), Raw(RESPONSE)]),
    ],
)
def test_a_request_is_retried_and_is_one_call_with_its_text_and_cost(
    hosted, endpoint, function, provider, replies
):
    bench = hosted(function, pointer=PRICED | {"provider": provider})
    outcome = bench.ask(*replies)
    assert (outcome.output, outcome.answered_by) == (GOOD, ["scripted-2026-01-01"])
    assert (outcome.usage.tokens, outcome.usage.cost) == (110, 0.00028)
    [call] = bench.calls
    assert (call.response["text"], call.response["finish"]) == (json.dumps(GOOD), "stop")
    assert bench.replay() == [outcome]
    assert len(endpoint.requests) == 2


def stubborn(item):
    for _ in range(3):
        with suppress(Exception):
            chat(item)
    return GOOD


@pytest.mark.parametrize(
    ("failure", "requests"),
    [
        (Fail(503, {"Retry-After": "0"}), 2),
        (Fail(429, {"Retry-After": "3600"}), 1),
        (Fail(429, code="insufficient_quota"), 1),
    ],
)
def test_a_swallowed_outage_is_errored_and_retries_do_not_multiply(
    hosted, endpoint, failure, requests
):
    bench = hosted(stubborn)
    outcome = bench.ask(failure, retries=1)
    assert (outcome.status, outcome.failure.kind) == ("errored", "service")
    assert bench.replay() == [outcome]
    assert len(endpoint.requests) == requests


@pytest.mark.parametrize("limits", [{"model_calls": 2}, {"tokens": 200}])
def test_a_swallowed_limit_is_rejected(hosted, endpoint, limits):
    outcome = hosted(stubborn, policy={"limits": limits}).ask(GOOD)
    assert (rules(outcome), len(endpoint.requests)) == ([f"limits.{name}" for name in limits], 2)


def test_a_spent_budget_stops_a_functions_calls(hosted, endpoint):
    outcome = hosted(stubborn, policy={"budget": {"tokens": 100}}).ask(GOOD)
    assert (outcome.failure.kind, len(endpoint.requests)) == ("stopped", 1)


def test_each_message_of_an_sdks_conversation_is_stored_once(hosted, endpoint):
    def chatty(item):
        create, said = sdk(openai.OpenAI, HTTP).chat.completions.create, []
        for turn in range(4):
            said.append({"role": "user", "content": f"Question {turn}"})
            reply = create(model="scripted", messages=said).choices[0].message.content
            said.append({"role": "assistant", "content": reply})
        return reply

    bench = hosted(chatty)
    outcome = bench.ask()
    stored = json.dumps([call.request for call in bench.calls])
    assert [stored.count(f"Question {turn}") for turn in range(4)] == [1] * 4
    assert len(endpoint.requests[-1].said) == 4
    assert bench.replay() == [outcome]


def test_a_swallowed_divergence_is_a_divergence(hosted, endpoint):
    texts = iter(["first", "second"])
    bench = hosted(lambda item: stubborn({"text": next(texts)}))
    bench.ask(GOOD)
    with pytest.raises(Diverged) as caught:
        bench.replay()
    assert '+    "content": "second"' in caught.value.divergence.difference
    assert len(endpoint.requests) == 3


def test_a_request_from_a_thread_that_lost_its_item_is_never_sent(hosted, endpoint, monkeypatch):
    def careless(item):
        create = sdk(openai.OpenAI, HTTP).chat.completions.create
        with ThreadPoolExecutor() as pool:
            return pool.submit(create, **asking("Hi")).result()

    bench = hosted(careless)
    monkeypatch.setattr("pinfold.artifacts.code._root", bench.root)
    assert "copy_context" in bench.ask().failure.message
    assert endpoint.requests == []


def test_outside_pinfold_the_clients_only_pass_requests_on(endpoint):
    options = {"base_url": f"{endpoint.url}/v1", "api_key": "none"}

    async def awaited():
        async with openai.AsyncOpenAI(**options, http_client=pinfold.async_http_client()) as client:
            return await client.chat.completions.create(**asking("Hi"))

    with openai.OpenAI(**options, http_client=pinfold.http_client()) as client:
        replies = [client.chat.completions.create(**asking("Hi")), asyncio.run(awaited())]
    assert [each.choices[0].message.content for each in replies] == [json.dumps(GOOD)] * 2
    with pytest.raises(UsageError, match="not at import"):
        pinfold.prompt("classify")


def test_a_violation_is_repaired_only_through_feedback_and_only_so_often(hosted):
    def hopeless(item, feedback):
        EFFECTS.append(len(feedback))
        return BAD

    assert rules(hosted(hopeless, policy={"repairs": 2}).ask()) == ["schema"]
    assert EFFECTS == [0, 1, 1]
    assert len(hosted(lambda item: BAD).ask().refusals) == 1


def test_the_gate_sees_what_was_found_and_not_what_the_function_made_of_it(hosted):
    def searching(item):
        [hit] = pinfold.index("docs").search(item["text"], 1)
        EFFECTS.append(pinfold.prompt("it", who="you"))
        hit["id"] = item["text"] = "changed"
        return Sentiment(label="positive")

    rule = "retrieved[0].id == 'refunds' && item.text == 'refund'"
    prompt = "{{ who }} {{ retrieved[0].id }}"
    bench = hosted(searching, docs=DOCS, prompt=prompt, policy={"rules": {"found": rule}})
    outcome = bench.ask(item={"text": "refund"})
    assert (outcome.output, EFFECTS) == (GOOD, ["you refunds"])
    assert [call.kind for call in bench.calls] == ["retrieval"]
    assert bench.replay() == [outcome]


def test_a_function_that_hangs_or_exits_errors_its_item(hosted, monkeypatch):
    assert "SystemExit" in hosted(lambda item: sys.exit(3)).ask().failure.message
    monkeypatch.setattr("pinfold.recording.time_limit.GRACE_SECONDS", 0)
    release = threading.Event()
    outcome = hosted(lambda item: release.wait(), policy={"limits": {"seconds": 0.01}}).ask()
    release.set()
    assert outcome.failure.kind == "timeout"


def test_a_local_model_is_served_live_and_needs_no_weights_in_a_replay(hosted, endpoint):
    bench = hosted(chat, pointer={"provider": "local", "base_url": None})
    served = SimpleNamespace(base_url=f"{endpoint.url}/v1", api_key="made-up")
    with mock.patch("pinfold.models.local.llama_server.serve", return_value=served):
        outcome = bench.ask(GOOD)
    assert (outcome.output, outcome.usage.cost) == (GOOD, 0)
    assert bench.replay() == [outcome]


@pytest.mark.parametrize(
    ("function", "spec", "said"),
    [
        (chat, {"instructions": "it"}, 'give one of "instructions" and "function"'),
        (chat, {"message": "Hi"}, 'remove "message"'),
        (lambda: None, {}, "must be a function of the item"),
    ],
)
def test_a_spec_that_cannot_work_is_refused(hosted, function, spec, said):
    with pytest.raises(UsageError, match=rf"it\.yaml:1: .*{said}"):
        hosted(function, **spec)


def account(number: int) -> str:
    """An account's plan."""
    EFFECTS.append(number)
    if number == 0:
        raise ModelRetry("Count from 1.")
    return "plus"


ACCOUNTS = {"tools": ["account"], "tool_rules": {"account": {"own": "arguments.number < 100"}}}


def asks(number):
    return Say(calls=[("account", {"number": number})])


def test_a_functions_tools_are_held_to_the_policy(hosted):
    def calling(item):
        pinfold.tool(account)(item["text"])
        return GOOD

    bench = hosted(calling, policy=ACCOUNTS | {"rules": {"seen": "calls[0].result == 'plus'"}})
    assert bench.ask(item={"text": 1}).output == GOOD
    assert rules(bench.ask(item={"text": 500})) == ["own"]
    assert "policy does not allow" in hosted(calling).ask(item={"text": 2}).failure.message
    assert EFFECTS == [1]


def typed(*arguments, capabilities=(), output_type=Sentiment, **options):
    capabilities = [pinfold.capability(), *capabilities]
    return Agent(*arguments, output_type=output_type, capabilities=capabilities, **options)


def test_a_pydantic_ai_agent_is_told_of_a_broken_rule_and_replays_without_its_tools(
    hosted, endpoint
):
    agent = typed(tools=[account], system_prompt="Be brief.")
    bench = hosted(lambda item: agent.run_sync(item["text"]).output, policy=ACCOUNTS)
    outcome = bench.ask(asks(500), asks(0), asks(1), BAD, GOOD)
    assert outcome.output == GOOD
    refused, retried, answered, _ = endpoint.requests[-1].results
    assert "arguments.number < 100" in refused
    assert "Count from 1." in retried
    assert answered == "plus"
    assert bench.replay() == [outcome]
    assert EFFECTS == [0, 1]
    assert rules(bench.ask(asks(500))) == ["own"]


def test_a_pydantic_ai_agent_streams_with_the_pointers_settings(hosted, endpoint):
    async def streaming(item):
        async with typed(output_type=NativeOutput(Sentiment)).run_stream(item["text"]) as run:
            return [each async for each in run.stream_output()][-1]

    bench = hosted(streaming, pointer={"settings": {"temperature": 0.25}})
    outcome = bench.ask(GOOD)
    assert (outcome.output, bench.replay()) == (GOOD, [outcome])
    [request] = endpoint.requests
    assert (request.body["stream"], request.body["temperature"]) == (True, 0.25)


def test_a_pydantic_ai_agent_keeps_its_own_model_across_items(hosted, endpoint):
    provider = OpenAIProvider(base_url=f"{endpoint.url}/v1", api_key="none")
    agent = typed(OpenAIChatModel("own", provider=provider))
    bench = hosted(lambda item: agent.run_sync(item["text"]).output)
    outcomes = bench.ask_each([{"text": "Hi"}] * 8, together=True)
    assert [each.output for each in outcomes] == [GOOD] * 8
    assert not provider.client.is_closed()
    assert bench.replay() == outcomes
    assert [each.body["model"] for each in endpoint.requests] == ["own"] * 8


@pytest.mark.parametrize("whole", [True, False])
def test_a_tool_may_search_only_if_a_replay_runs_it_too(hosted, whole):
    agent = typed()

    @agent.tool_plain(metadata={"recorded": whole})
    def search(query: str) -> list:
        return pinfold.index("docs").search(query, 1)

    policy = {"tools": ["search"], "rules": {"found": "retrieved[0].id == 'refunds'"}}
    bench = hosted(lambda item: agent.run_sync("Hi").output, docs=DOCS, policy=policy)
    outcome = bench.ask(Say(calls=[("search", {"query": "refund"})]), GOOD)
    assert '"recorded": False' in outcome.failure.message if whole else outcome.output == GOOD
    assert bench.replay() == [outcome]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"usage_limits": UsageLimits(count_tokens_before_request=True)}, "record count_tokens"),
        ({"capabilities": [NativeCompaction()]}, "take NativeCompaction off"),
        ({}, 'uses "account", which its policy does not allow'),
    ],
)
def test_what_cannot_be_recorded_or_allowed_is_refused_before_any_request(
    hosted, endpoint, options, said
):
    outcome = hosted(lambda item: typed(tools=[account]).run_sync("Hi", **options).output).ask()
    assert said in outcome.failure.message
    assert endpoint.requests == []


def test_pydantic_ai_still_has_the_private_method_that_the_capability_overrides():
    assert "_model_is_default" in vars(AbstractCapability)
    assert "_model_is_default" in inspect.getsource(CombinedCapability.get_model)
