"""What providers really send, read alike for a spec, `capability()` and `http_client()`."""

import asyncio
import json
import socket
import threading
from decimal import Decimal
from enum import Enum
from unittest import mock

import anthropic
import jsonschema
import openai
import pytest
from pydantic import BaseModel, ConfigDict
from pydantic_ai import Agent, PromptedOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import pinfold
from harness.bench import GOOD, Bench, Sentiment, rules
from harness.endpoint import Endpoint, Fail, Raw, Say
from pinfold.agents import mcp
from pinfold.artifacts.catalog import Catalog
from pinfold.errors import UsageError
from pinfold.models.client import ModelClient
from pinfold.models.errors import (
    ProviderError,
    QuotaSpent,
    Throttled,
    TransientError,
    Unreachable,
)
from pinfold.models.messages import RequestSetup, Response
from pinfold.models.providers import connecting, sending
from pinfold.specs import Pointer

pytestmark = pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")

HTTP = pinfold.http_client()
JSON = json.dumps(GOOD)
TOTAL = "1234567890123456.78"
KINDS = ["spec", "capability", "http_client"]
APIS = ["openai", "openai streamed", "anthropic", "anthropic streamed"]
POINTERS = {
    "responses": {"name": "gpt-4.1-2025-04-14", "base_url": None},
    "bedrock": {"provider": "bedrock", "name": "amazon.nova-pro-v1:0"},
    "google": {"provider": "google", "name": "gemini-2.5-flash"},
}


class Line(BaseModel):
    amount: Decimal
    note: str = ""


class Invoice(BaseModel):
    lines: list[Line]


@pytest.fixture(autouse=True)
def _no_certificates():
    with mock.patch("ssl.SSLContext.load_verify_locations"):
        yield


def ask_sdk(api, streamed, schema, **more):
    """The text, or the first tool call's arguments, as a project's own code would take them."""
    model, said = pinfold.model(), [{"role": "user", "content": "Hi"}]
    options = {"base_url": model.base_url, "api_key": model.api_key, "http_client": HTTP}
    asked = {"model": model.name, **more}
    if api == "anthropic":
        asked |= {"messages": said, "max_tokens": 9}
        asked["tools"] = [{"name": "final_result", "input_schema": schema}] if schema else []
        messages = anthropic.Anthropic(**options).messages
        if streamed:
            with messages.stream(**asked) as stream:
                [block] = stream.get_final_message().content
        else:
            [block] = messages.create(**asked).content
        return block.text if block.type == "text" else block.id and block.input
    tool = {"name": "final_result", "parameters": schema}
    if api == "responses":
        asked |= {"input": "Hi", "tools": [tool | {"type": "function"}] if schema else []}
        create = openai.OpenAI(**options).responses.create
        reply = [*create(**asked, stream=True)][-1].response if streamed else create(**asked)
        return reply.output_text or (reply.output[0].call_id and reply.output[0].arguments)
    asked |= {"messages": said, "tools": [{"type": "function", "function": tool}] if schema else []}
    create = openai.OpenAI(**options).chat.completions.create
    if streamed:
        parts = [each.choices[0].delta for each in create(**asked, stream=True)]
    else:
        parts = [create(**asked).choices[0].message]
    if calls := [call for part in parts for call in part.tool_calls or ()]:
        return calls[0].id and json.loads("".join(call.function.arguments for call in calls))
    return "".join(part.content or "" for part in parts)


@pytest.fixture
def make(tmp_path, endpoint, monkeypatch):
    """A bench for a kind of agent on an API. It asks for a tool call, or else for text."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{endpoint.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")

    def make(kind, api="openai", *, output=Sentiment, tool=False, pointer=(), **spec):
        api, *streamed = api.split()
        usual = POINTERS.get(api, {"provider": api}) | {"stream": bool(streamed)}
        usual["output_mode"] = "tool" if tool else "prompted"

        def with_capability(item):
            wanted = output if tool else PromptedOutput(output)
            agent = Agent(output_type=wanted, capabilities=[pinfold.capability()], retries=0)
            return agent.run_sync("Hi").output

        def with_sdk(item):
            return ask_sdk(api, streamed, tool and output.model_json_schema())

        if kind != "spec":
            function = {"capability": with_capability, "http_client": with_sdk}.get(kind, kind)
            monkeypatch.setitem(globals(), "under_test", function)
            spec |= {"instructions": None, "function": f"{__name__}:under_test"}
        return Bench(tmp_path, endpoint, output=output, pointer=usual | dict(pointer), **spec)

    return make


def events(*documents, named=False, last=""):
    lines = (
        (f"event: {each['type']}\n" if named else "") + f"data: {json.dumps(each)}\n\n"
        for each in documents
    )
    return Raw("".join(lines) + last, "text/event-stream")


def chat(finish, **message):
    def reply(request):
        head = {"id": "r", "created": 1, "model": "scripted"}
        choice, said = {"index": 0, "finish_reason": finish}, {"role": "assistant", **message}
        if not request.body.get("stream"):
            return Raw(
                head | {"object": "chat.completion", "choices": [choice | {"message": said}]}
            )
        chunk = {"object": "chat.completion.chunk", "choices": [choice | {"delta": said}]}
        return events(head | chunk, last="data: [DONE]\n\n")

    return reply


def message(stop, block, **more):
    def reply(request):
        head = {"id": "r", "type": "message", "role": "assistant", "model": "scripted"}
        head["usage"] = usage = {"input_tokens": 1, "output_tokens": 1}
        if not request.body.get("stream"):
            return Raw(head | {"content": [block], "stop_reason": stop, **more})
        return events(
            {"type": "message_start", "message": head | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop, **more}, "usage": usage},
            {"type": "message_stop"},
            named=True,
        )

    return reply


def response(status, *output, **more):
    def reply(request):
        whole = {"id": "r", "object": "response", "created_at": 1, "model": "scripted"}
        whole |= {"status": status, "output": list(output), **more}
        if not request.body.get("stream"):
            return Raw(whole)
        begun = whole | {"status": "in_progress", "output": [], "error": None}
        return events(
            {"type": "response.created", "sequence_number": 0, "response": begun},
            {"type": f"response.{status}", "sequence_number": 1, "response": whole},
            named=True,
        )

    return reply


def converse(stop, block):
    usage = {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2}
    said = {"role": "assistant", "content": [block]}
    return Raw({"output": {"message": said}, "stopReason": stop, "usage": usage})


def scripted(bench, reply, **settings):
    """The outcome of an item that takes one request, and that replays."""
    bench.endpoint.script = reply if callable(reply) else lambda request: reply
    outcome = bench.ask(**settings)
    assert len(bench.endpoint.requests) == 1, outcome
    assert bench.replay() == [outcome]
    return outcome


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", KINDS)
def test_json_in_prose_or_after_thoughts_is_accepted(make, kind, api):
    bench = make(kind, api)
    for text in [f"Here is the answer:\n```json\n{JSON}\n```", f"some thoughts</think>{JSON}"]:
        assert scripted(bench, text).output == GOOD
        assert [bench.calls[0].response[key] for key in ("text", "unwrapped")] == [text, JSON]


def test_only_a_lone_candidate_is_taken(make):
    bench, other = make("spec", policy={"repairs": 0}), '{"label": "negative"}'
    for text in [
        f"Not {other}, I think.</think>\n{JSON}",
        f'Say {{"label": ...</think>{JSON} [1] {{sic}}',
        f"{JSON}\nAgain: {JSON}",
        json.dumps(JSON),
    ]:
        assert scripted(bench, text).output == GOOD, text
    for text in [
        f"Either {JSON} or {other}",
        f"{JSON}</think>I cannot say.",
        f"Hm. <thinking>Perhaps {JSON}",
        f'{{"wrong": {JSON}, ',
        f"{{wrong: {JSON}}}",
        f"All: [{JSON}]",
        'So: {"label": "ecstatic"}',
        '{"a":' * 5000,
    ]:
        assert rules(scripted(bench, text)) == ["schema"], text


def test_a_plain_reply_is_recorded_with_no_new_field(make):
    scripted(bench := make("spec", tool=True), GOOD)
    recorded = bench.calls[0].response
    assert not {"unwrapped", "rejection"} & {*recorded, *recorded["tool_calls"][0]}


@pytest.mark.parametrize("api", ["openai", "openai streamed"])
def test_an_sdk_gets_bare_json_only_where_it_asked_for_json(make, api):
    def parsing(item):
        wanted = {"response_format": {"type": "json_object"}} if item["text"] == "json" else {}
        return json.loads(ask_sdk("openai", "streamed" in api, None, **wanted))

    bench = make(parsing, api)
    assert bench.ask(f"Sure: {JSON}", item={"text": "json"}).output == GOOD
    assert "JSONDecodeError" in bench.ask(f"Sure: {JSON}", item={"text": "prose"}).failure.message


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("kind", KINDS)
def test_arguments_in_extra_quotes_are_read_and_a_decimal_keeps_its_digits(make, kind, api):
    bench = make(kind, api, output=Invoice, tool=True)
    lines = [{"amount": TOTAL, "note": "[1]"}]
    bare = json.dumps({"lines": lines}).replace(f'"{TOTAL}"', TOTAL)
    written = [json.dumps({"lines": json.dumps(lines)}), json.dumps(bare), bare]
    for arguments in written[: 1 if api == "anthropic" else 3]:
        outcome = scripted(bench, Say(calls=[("final_result", arguments)]))
        assert outcome.output == {"lines": lines}, outcome


@pytest.mark.parametrize(
    ("kind", "api"),
    [("http_client", "anthropic")]
    + [(kind, api) for kind in KINDS[:2] for api in ("anthropic", "bedrock", "google")],
)
def test_a_decimal_keeps_its_digits_where_the_sdk_parses_the_arguments(make, kind, api):
    given, name = {"lines": [{"amount": "TOTAL"}]}, {"name": "final_result"}
    parts = {"role": "model", "parts": [{"functionCall": name | {"args": given}}]}
    whole = {
        "anthropic": message("tool_use", name | {"type": "tool_use", "id": "c", "input": given}),
        "bedrock": lambda _: converse(
            "tool_use", {"toolUse": name | {"toolUseId": "c", "input": given}}
        ),
        "google": lambda _: Raw({"candidates": [{"content": parts, "finishReason": "STOP"}]}),
    }[api]

    def reply(request):
        return Raw(json.dumps(whole(request).body).replace('"TOTAL"', TOTAL))

    bench = make(kind, api, output=Invoice, tool=True, pointer={"settings": {"max_tokens": 9}})
    assert scripted(bench, reply).output == {"lines": [{"amount": TOTAL, "note": ""}]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_decimal_in_text_keeps_its_digits(make, kind):
    outcome = scripted(make(kind, output=Invoice), f'{{"lines": [{{"amount": {TOTAL}}}]}}')
    assert outcome.output["lines"][0]["amount"] == TOTAL


def add(numbers: list[int]) -> int:
    """The sum."""
    return sum(numbers)


def test_a_tools_own_arguments_are_unwrapped_too(make, endpoint):
    bench = make("spec", tool=True, tools=[add], policy={"tools": ["add"]})
    outcome = bench.ask(Say(calls=[("add", json.dumps('{"numbers": "[1, 2]"}'))]), GOOD)
    assert (outcome.refusals, endpoint.requests[1].results) == ([], ["3"])
    assert bench.replay() == [outcome]


@pytest.mark.parametrize("api", ["openai", "openai streamed"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_finish_reason_and_a_call_with_no_id_are_accepted(make, kind, api):
    bench = make(kind, api)
    for finish in "", "eos":
        assert scripted(bench, chat(finish, content=JSON)).output == GOOD
    bench = make(kind, api, tool=True)
    for arguments in [JSON] if "streamed" in api else [JSON, GOOD]:
        call = {"index": 0, "function": {"name": "final_result", "arguments": arguments}}
        assert scripted(bench, chat("tool_calls", tool_calls=[call])).output == GOOD


@pytest.mark.parametrize("kind", KINDS)
def test_other_apis_calls_need_no_id_either(make, kind):
    block = {"type": "tool_use", "name": "final_result", "input": GOOD}
    assert scripted(make(kind, "anthropic", tool=True), message("tool_use", block)).output == GOOD
    call = {"type": "function_call", "name": "final_result", "arguments": json.dumps(JSON)}
    assert scripted(make(kind, "responses", tool=True), response("completed", call)).output == GOOD


def test_the_pieces_of_a_streamed_responses_call_are_mended_like_the_whole(make, endpoint):
    def reading(item):
        client = openai.OpenAI(api_key="none", http_client=HTTP)
        *deltas, done, last = client.responses.create(model="scripted", input="Hi", stream=True)
        assert "".join(each.delta for each in deltas) == done.arguments == JSON
        return last.response.output[0].arguments

    text, piece = json.dumps(JSON), {"type": "response.function_call_arguments.delta"}
    call = {"type": "function_call", "call_id": "c", "name": "final_result", "arguments": text}
    stream = events(
        *(piece | {"output_index": 0, "delta": half} for half in (text[:5], text[5:])),
        {"type": "response.function_call_arguments.done", "output_index": 0, "arguments": text},
        {"type": "response.completed", "response": {"status": "completed", "output": [call]}},
    )
    assert scripted(make(reading, "responses"), stream).output == GOOD


def test_a_pydantic_ai_agents_own_model_is_read_the_same_way(make, endpoint):
    model = OpenAIChatModel("own", provider=OpenAIProvider(base_url=endpoint.url, api_key="none"))
    agent = Agent(model, capabilities=[pinfold.capability()])
    bench = make(lambda item: agent.run_sync("Hi").output)
    assert scripted(bench, chat("", content=f"Sure: {JSON}")).output == GOOD


SORRY = "I cannot help."
REFUSED = {"type": "message", "id": "m", "content": [{"type": "refusal", "refusal": SORRY}]}
WHOLE = {"type": "text", "text": JSON}
FILTERED = Fail(400, code="content_filter", message="It was filtered.")
REFUSALS = {
    "openai": [
        (chat("stop", content=None, refusal=SORRY), SORRY),
        (chat("content_filter", content=JSON), "content_filter"),
        (FILTERED, "It was filtered."),
    ],
    "anthropic": [
        (message("refusal", WHOLE), "refusal"),
        (message("refusal", WHOLE, stop_details={"type": "refusal", "explanation": SORRY}), SORRY),
    ],
    "responses": [
        (response("completed", REFUSED), SORRY),
        (response("incomplete", incomplete_details={"reason": "content_filter"}), "content_filter"),
    ],
    "azure": [(FILTERED, "It was filtered.")],
    "google": [
        (Raw({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}), "PROHIBITED_CONTENT"),
        (Raw({"candidates": [{"finishReason": "SAFETY"}]}), "SAFETY"),
    ],
    "bedrock": [(converse("guardrail_intervened", {"text": "Blocked."}), "guardrail_intervened")],
}


@pytest.mark.parametrize(
    ("kind", "api"),
    [(kind, api) for kind in KINDS for api in [*APIS, "responses"]]
    + [(kind, api) for kind in KINDS[:2] for api in ("azure", "google", "bedrock")],
)
def test_a_refusal_rejects_the_item_after_one_call_with_its_reason(make, kind, api):
    bench = make(kind, api, pointer={"api_version": "2024-10-21"} if api == "azure" else {})
    for reply, reason in REFUSALS[api.split()[0]]:
        outcome = scripted(bench, reply)
        assert outcome.status == "rejected", outcome
        [violation] = outcome.violations
        assert (violation.rule, violation.message) == ("refusal", f"the provider refused: {reason}")


def test_geminis_refusal_is_read_through_the_http_client(make, endpoint):
    url = f"{endpoint.url}/v1beta/models/gemini-2.5-flash:generateContent"
    bench = make(lambda item: HTTP.post(url, json={}) and GOOD, "google")
    for reply, reason in REFUSALS["google"]:
        assert scripted(bench, reply).violations[0].message.endswith(reason)


@pytest.mark.parametrize(
    ("kind", "api", "failure"),
    [(kind, "openai", Fail(400, code="context_length_exceeded")) for kind in KINDS]
    + [(kind, "anthropic", Fail(400, message="prompt is too long: 9 > 8")) for kind in KINDS]
    + [
        ("spec", "bedrock", Raw({"message": "Input is too long for this model."}, status=400)),
        ("spec", "google", Fail(400, message="It exceeds the maximum number of tokens allowed")),
    ],
)
def test_a_request_over_the_context_length_is_a_rejection_and_no_outage(make, kind, api, failure):
    outcome = scripted(make(kind, api), failure)
    assert (outcome.status, rules(outcome)) == ("rejected", ["context-length"])
    assert (outcome.failure, outcome.usage.cost, outcome.answered_by) == (None, 0, [])


@pytest.fixture
def sent(monkeypatch):
    """For each live request, which is sent just once: its pointer, and its response or error."""
    seen = []

    async def call(self, request, *_):
        try:
            result = await request.send(self._connections, request.pointer, 30)
        except ProviderError as error:
            seen.append((request.pointer, error))
            raise
        seen.append((request.pointer, result))
        return result.reply

    monkeypatch.setattr(ModelClient, "call", call)
    return seen


def error(status, said="No.", headers=(), **fields):
    return Raw({"error": {"message": said, **fields}}, status=status, headers=dict(headers))


TOO_LARGE = "Request too large for gpt on tokens per min (TPM): Limit 30000, Requested 40000."
DAILY = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}]
ERRORS = [
    (error(429, headers={"Retry-After": "7"}), Throttled, 429, 7),
    (
        error(429, "Limit 30000, Used 29000, Requested 2000", {"retry-after-ms": "250"}),
        Throttled,
        429,
        0.25,
    ),
    (error(429, details=[{"retryDelay": "14s"}]), Throttled, 429, 14),
    (error(429, TOO_LARGE, code="rate_limit_exceeded"), ProviderError, 429, None),
    (error(429, "Limit 10, Used 0, Requested 11"), ProviderError, 429, None),
    *(
        (error(429, code=code), QuotaSpent, 429, None)
        for code in ("insufficient_quota", "billing_hard_limit_reached", "credit_balance_exhausted")
    ),
    *(
        (error(429, code=f"{whose}_limit_exceeded"), QuotaSpent, 429, None)
        for whose in ("organization_spend", "project_spend", "organization_usage")
    ),
    (error(429, type="usage_limit_reached"), QuotaSpent, 429, None),
    (error(429, details={"error_code": "enforced_spend_limit_reached"}), QuotaSpent, 429, None),
    (error(429, details=DAILY), QuotaSpent, 429, None),
    (error(400, "Your credit balance is too low"), QuotaSpent, 400, None),
    (error(402), QuotaSpent, 402, None),
    (error(200, "No credit", code=402), QuotaSpent, 402, None),
    (error(200, code=429), Throttled, 429, None),
    (error(200, type="overloaded_error"), TransientError, 529, None),
    (error(200, type="invalid_request_error"), ProviderError, 400, None),
    (error(200), TransientError, None, None),
    *((error(status), TransientError, status, None) for status in (408, 409, 500, 503, 529)),
    *((error(status), ProviderError, status, None) for status in (400, 401, 403, 404, 413)),
    (error(500, headers={"x-should-retry": "false"}), ProviderError, 500, None),
]


@pytest.mark.parametrize("api", ["openai", "anthropic", "responses"])
def test_both_paths_give_an_error_the_same_kind_and_the_providers_words(make, sent, api):
    messages = []
    for kind in "spec", "http_client":
        bench = make(kind, api)
        replies = iter(reply for reply, *_ in ERRORS)
        bench.endpoint.script = lambda request, replies=replies: next(replies)
        sent.clear()
        outcomes = bench.ask_each([{"text": "Hi"}] * len(ERRORS))
        got = [(type(each), each.status, each.retry_after) for _, each in sent]
        assert got == [tuple(expected) for _, *expected in ERRORS]
        for (reply, *_), (_, raised) in zip(ERRORS, sent, strict=True):
            assert raised.message.endswith(f": {reply.body['error']['message']}")
            assert raised.headers["content-type"] == "application/json"
        messages.append([each.failure.message for each in outcomes])
    assert messages[0] == messages[1]


NO_CREDIT = {"code": "insufficient_quota", "type": "billing_error", "message": "No credit"}


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("responses", response("failed", error=NO_CREDIT)),
        ("responses streamed", response("failed", error=NO_CREDIT)),
        ("openai streamed", events({"error": NO_CREDIT})),
        ("anthropic streamed", events({"type": "error", "error": NO_CREDIT}, named=True)),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_an_error_inside_a_stream_or_a_failed_response_is_that_error(make, sent, kind, api, reply):
    assert scripted(make(kind, api), reply).failure.message.endswith(": No credit")
    assert type(sent[0][1]) is QuotaSpent


@pytest.mark.parametrize("kind", KINDS)
def test_no_reply_is_transient_and_no_connection_is_unreachable(make, sent, kind):
    bench = make(kind)
    for reply in Raw("<html>Sign in</html>", "text/html"), Raw({}), Raw("Down", status=502):
        scripted(bench, reply)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        make(kind, pointer={"base_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}).ask()
    assert [type(each) for _, each in sent] == [*[TransientError] * 3, Unreachable]


def test_bedrocks_errors_are_classed_by_their_codes(make, sent):
    bench = make("spec", "bedrock")
    for status, code, kind in [
        (429, "ThrottlingException", Throttled),
        (400, "ServiceQuotaExceededException", QuotaSpent),
        (424, "ModelErrorException", TransientError),
        (403, "AccessDeniedException", ProviderError),
    ]:
        scripted(bench, Raw({"message": "No."}, status=status, headers={"x-amzn-ErrorType": code}))
        assert (type(sent[-1][1]), str(sent[-1][1])[-5:]) == (kind, ": No.")


@pytest.mark.parametrize("api", [*APIS, "azure", "azure streamed"])
def test_a_successful_responses_headers_are_returned(make, sent, api):
    pointer = {"api_version": "2024-10-21"} if "azure" in api else {}
    bench = make("spec", api, pointer=pointer)
    bench.endpoint.script = lambda request: Say(JSON, headers={"X-Left": request.text})
    bench.ask_each([{"text": text} for text in "abc"], together=True)
    assert all(isinstance(each, Response) for _, each in sent)
    assert sorted(dict(each.headers)["x-left"] for _, each in sent) == ["a", "b", "c"]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_schema_that_anthropic_cannot_compile_goes_as_a_tool(make, endpoint, kind, monkeypatch):
    def script(request):
        too_large = Fail(
            400, code="invalid_request_error", message="The compiled grammar is too large"
        )
        return too_large if "format" in request.body.get("output_config", ()) else GOOD

    monkeypatch.setattr(sending, "_too_complex", set())
    endpoint.script, pointer = script, {"name": "claude-opus-5-5", "output_mode": None}
    bench = make(kind, "anthropic", tool=True, pointer=pointer)
    outcomes = bench.ask_each([{"text": "Hi"}] * 2)
    assert [each.output for each in outcomes] == [GOOD] * 2
    assert [each.tools for each in endpoint.requests] == [[], ["final_result"], ["final_result"]]
    assert bench.replay() == outcomes

    chosen = make("spec", "anthropic", pointer=pointer | {"output_mode": "native"})
    assert "grammar is too large" in chosen.ask().failure.message


class Colour(Enum):
    RED, BLUE = "red", "blue"


class Tagged(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tags: list[str] | None
    colours: list[Colour]
    either: str | list[str]
    pair: tuple[str, str]
    note: str | None


def test_choices_give_a_schema_that_allows_what_the_gate_allows(make, endpoint):
    choices = dict.fromkeys(Tagged.model_fields, "{{ ['red'] }}") | {"note": "{{ ['red', none] }}"}
    good = {"tags": ["red"], "colours": ["red"], "either": "red", "pair": ["red"] * 2, "note": None}
    bench = make("spec", output=Tagged, tool=True, choices=choices, policy={"repairs": 0})
    for change, allowed in [
        ({}, True),
        ({"either": ["red"], "note": "red", "tags": []}, True),
        *(({name: ["blue", "red"]}, False) for name in ("tags", "colours", "either", "pair")),
        ({"tags": None}, False),
        ({"note": "blue"}, False),
    ]:
        assert (scripted(bench, good | change).status == "accepted") == allowed
        schema = endpoint.requests[0].body["tools"][0]["function"]["parameters"]
        assert jsonschema.Draft202012Validator(schema).is_valid(good | change) == allowed, change


class Picked(BaseModel):
    pick: str


@pytest.mark.parametrize("mode", ["tool", "native"])
def test_choices_that_openai_refuses_in_strict_mode_are_not_sent_as_strict(make, endpoint, mode):
    spec = {"choices": {"pick": "{{ item.text }}"}, "pointer": {"output_mode": mode}}
    bench = make("spec", output=Picked, **spec)
    for more, strict in [(["b"], True), (['5" nail'], False), (list(map(str, range(1000))), False)]:
        assert bench.ask({"pick": "a"}, item={"text": ["a", *more]}).output == {"pick": "a"}
        assert ('"strict": true' in json.dumps(endpoint.requests[0].body)) == strict


def with_azure_sdk(item):
    model = pinfold.model()
    options = {"api_key": model.api_key, "api_version": model.api_version, "http_client": HTTP}
    client = openai.AzureOpenAI(azure_endpoint=model.base_url, **options)
    return client.chat.completions.create(model=model.name, messages=[]).choices[0].message.content


@pytest.mark.parametrize("kind", ["spec", "capability", with_azure_sdk])
def test_azures_endpoint_and_version_are_in_the_pointer(make, endpoint, monkeypatch, kind):
    monkeypatch.setenv("THE_MODELS", "planted-0123456789")
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "not-for-this-endpoint")
    pointer = {"api_version": "2024-10-21", "api_key_env": "THE_MODELS"}
    assert scripted(make(kind, "azure", pointer=pointer), GOOD).output == GOOD
    [request] = endpoint.requests
    assert request.path == "/openai/deployments/scripted/chat/completions?api-version=2024-10-21"
    assert request.headers["api-key"] == "planted-0123456789"
    assert "not-for-this-endpoint" not in str(request.headers)


def test_an_api_version_needs_no_quotes_and_is_for_azure_alone(tmp_path):
    (path := tmp_path / "artifacts/models/default.yaml").parent.mkdir(parents=True)
    path.write_text("provider: azure\nname: gpt\napi_version: 2024-10-21\n")
    assert Catalog.read(tmp_path).pointers["default"].api_version == "2024-10-21"
    path.write_text("provider: openai\nname: gpt\napi_version: 2024-10-21\n")
    with pytest.raises(UsageError, match="is for the provider azure"):
        Catalog.read(tmp_path)


QUERY = {"settings": {"extra_query": {"tenant": "a b"}}}


@pytest.mark.parametrize("api", ["openai", "anthropic streamed"])
@pytest.mark.parametrize("kind", KINDS)
def test_extra_query_is_sent(make, endpoint, kind, api):
    assert scripted(make(kind, api, pointer=QUERY), GOOD).output == GOOD
    assert endpoint.requests[0].path.endswith("tenant=a+b")


def test_extra_query_is_refused_by_name_where_it_cannot_be_sent(make, endpoint):
    assert '"extra_query"' in make("spec", "bedrock", pointer=QUERY).ask().failure.message
    assert endpoint.requests == []


def add_pointer(root, name, /, **pointer):
    (path := root / f"artifacts/models/{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"provider": "openai", **pointer}))


def asking(item):
    """Asks the pointer that the item names, or another model or endpoint than that pointer's."""
    model = pinfold.model(item["text"].get("pointer"))
    url, name = item["text"].get("url", model.base_url), item["text"].get("name", model.name)
    client = openai.OpenAI(base_url=url, api_key=model.api_key, http_client=HTTP)
    return client.chat.completions.create(model=name, messages=[]).choices[0].message.content


def test_a_request_is_attributed_to_the_pointer_for_its_model_and_endpoint(make, tmp_path, sent):
    with Endpoint() as second, Endpoint() as unnamed:
        price = {"input": 1, "output": 5}
        judge = {"name": "scripted", "base_url": f"{second.url}/v1", "price": price}
        add_pointer(tmp_path, "judge", **judge, fallback=["default"])
        bench = make(asking, pointer={"fallback": ["judge"]})
        asked = [{}, {"pointer": "judge"}, {"url": judge["base_url"]}]
        asked += [{"pointer": "judge", "name": "other"}, {"url": unnamed.url, "name": "other"}]
        outcomes = bench.ask_each([{"text": each} for each in asked])
    own, judge = bench.catalog.pointers["default"], bench.catalog.pointers["judge"]
    *named, other_model, elsewhere = (pointer for pointer, _ in sent)
    assert named == [own, judge, judge]
    assert [each.usage.cost for each in outcomes] == [None, 150 / 1e6, 150 / 1e6, None, None]
    assert (other_model.base_url, other_model.name, other_model.fallback) == (
        judge.base_url,
        "other",
        [],
    )
    assert elsewhere == Pointer(provider="openai", name="other", base_url=unnamed.url)
    assert bench.replay() == outcomes
    assert 'did you mean "judge"' in bench.ask(item={"text": {"pointer": "jugde"}}).failure.message


def test_a_second_pointers_fallback_answers_for_it(make, tmp_path, endpoint):
    url = f"{endpoint.url}/v1"
    add_pointer(tmp_path, "judge", name="judging", base_url=url, fallback=["spare"])
    add_pointer(tmp_path, "spare", name="standing-in", base_url=url)
    endpoint.script = lambda request: Fail(402) if request.body["model"] == "judging" else GOOD
    outcome = make(asking).ask(item={"text": {"pointer": "judge"}})
    assert (outcome.output, outcome.fallbacks) == (GOOD, ["spare"])


def test_the_build_refuses_a_second_pointer_that_does_not_exist(tmp_path, endpoint, monkeypatch):
    code = "import pinfold\ndef judge(item): pinfold.model('jugde')\n"
    (tmp_path / "names_no_pointer.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"pointer\.py:2: there is no artifacts/models/jugde"):
        Bench(tmp_path, endpoint, instructions=None, function="names_no_pointer:judge")


@pytest.mark.parametrize("api", ["bedrock", "openai"])
def test_128_requests_run_at_once_and_keep_their_connections(make, endpoint, api):
    everyone, connections = threading.Barrier(128, timeout=20), set()

    def script(request):
        connections.add(threading.current_thread())
        everyone.wait()
        return converse("end_turn", {"text": JSON}) if api == "bedrock" else GOOD

    endpoint.script, pointer = script, make("spec", api).agent.pointer
    model, setup = (
        connecting.connect(pointer, ""),
        RequestSetup(pointer, "", [], {"type": "object"}),
    )

    async def two_rounds():
        for _ in range(2):
            said = [{"role": "user", "text": "Hi"}]
            await asyncio.gather(
                *(sending.request(model, pointer, setup, said, 30) for _ in range(128))
            )

    asyncio.run(two_rounds())
    assert (len(endpoint.requests), len(connections)) == (256, 128)


LIBRARY = """
from mcp.server import MCPServer
from mcp.types import BlobResourceContents as Blob, EmbeddedResource, ResourceLink
from mcp.types import TextResourceContents as Text

def read():
    return [
        EmbeddedResource(resource=Text(uri="file:///a", text="Refunds take 5 days.")),
        EmbeddedResource(resource=Blob(uri="file:///b", blob="SGk=", mime_type="text/plain")),
        EmbeddedResource(resource=Blob(uri="file:///c", blob="SGk=")),
        ResourceLink(uri="file:///d", name="d"),
    ]

server = MCPServer("library")
server.add_tool(read)
server.run()
"""


def test_the_model_gets_the_text_of_an_mcp_results_embedded_resource(make, endpoint, request):
    servers = {"library": {"command": ["python", "-c", LIBRARY]}}
    bench = make("spec", mcp=servers, policy={"tools": ["read"]})
    request.addfinalizer(mcp.stop_all)
    bench.agent.mcp_clients[0].start(bench.agent.mcp_schemas["library"])
    bench.ask(Say(calls=[("read", {})]), GOOD)
    told = "Refunds take 5 days.\nHi\n[resource]\n[resource_link: file:///d]"
    assert endpoint.requests[1].results == [told]


def test_a_case_that_the_provider_declines_is_a_miss_in_an_eval(project, endpoint):
    texts = ["fine", "context_length_exceeded", "content_filter"]
    project.write("few.csv", "id,text,expected\n" + "".join(f"{n},{n},positive\n" for n in texts))
    endpoint.script = lambda asked: GOOD if asked.text == "fine" else Fail(400, code=asked.text)
    report = project.json("eval", "--cases", "few.csv", status=None)
    assert (report["cases"], report["pass_rate"]) == (3, pytest.approx(1 / 3))
    assert len(endpoint.requests) == 3
