"""Reading the HTTP bodies of Chat Completions, Responses and Anthropic's Messages."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pinfold.models import prices
from pinfold.records.encoding import dumps
from pinfold.records.recording import Reply, ToolCall
from pinfold.specs import Pointer

Json = dict[str, Any]

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
_FINISH = {
    "end_turn": "stop",
    "completed": "stop",
    "max_tokens": "length",
    "incomplete": "length",
    "tool_calls": "tool_call",
    "tool_use": "tool_call",
}


class IncompleteReply(Exception):
    """The status says success, but the body reports an error or is cut off."""


def transcript(request: Any) -> list[tuple[str, str]]:
    """Who said what in any recorded model request, for people to read."""
    body = request.get("body", request)
    said = []
    with suppress(*_MALFORMED):
        said.append(("system", _text(body.get("instructions") or body.get("system"))))
        turns = body.get("messages") or body.get("input") or []
        for turn in [turns] if isinstance(turns, str) else turns:
            said.append(("user", turn) if isinstance(turn, str) else _turn(turn))
    return [(role, text) for role, text in said if text]


def _turn(turn: Json) -> tuple[str, str]:
    lines = [_text(turn), *(_text(call["function"]) for call in turn.get("tool_calls") or ())]
    return turn.get("role", "tool"), "\n".join(filter(None, lines))


def _text(content: Any) -> str:
    match content:
        case str():
            return content
        case list():
            return "\n".join(filter(None, map(_text, content)))
        case {"name": name, "arguments": given} | {"name": name, "input": given}:
            return f"{name}({given if isinstance(given, str) else dumps(given)})"
        case {"text": inner} | {"content": inner} | {"output": inner}:
            return _text(inner)
    return ""


def parse_reply(pointer: Pointer, path: str, body: str, *, streamed: bool) -> Reply:
    """Parse a response body. For an API that is not known here, the reply is empty."""
    events = list(_events(body)) if streamed else []
    for event in events:
        if error := event.get("error") or (event.get("type") == "error" and event):
            raise IncompleteReply(f"the stream reported an error: {error_message(error)}")
    with suppress(*_MALFORMED):
        if path.endswith("/messages"):
            whole = _join_message_stream(events) if streamed else _parse_body(body)
            return _with_usage(_message(whole), whole, pointer, "anthropic", "default")
        if path.endswith("/responses"):
            whole = _last_response(events) if streamed else _parse_body(body)
            return _with_usage(_response(whole), whole, pointer, "openai", "responses")
        if path.endswith("/chat/completions"):
            whole = _join_chat_stream(events) if streamed else _parse_body(body)
            return _with_usage(_chat(whole), whole, pointer, "openai", "chat")
        if path.endswith("/embeddings"):
            return _with_usage(Reply(), _parse_body(body), pointer, "openai", "embeddings")
    return Reply()


def error_message(error: Any) -> str:
    """The provider's own message, from the JSON body of an error."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return str(error)


def _parse_body(body: str) -> Json:
    try:
        return dict(json.loads(body))
    except _MALFORMED:
        # Such as a proxy's page. Were it kept as a reply, a resumed run would get it again.
        raise IncompleteReply("the reply is not JSON") from None


def _events(body: str) -> Iterator[Json]:
    for data in re.findall(r"^data: ?(\{.*)$", body, re.MULTILINE):
        with suppress(ValueError):
            yield json.loads(data)


def _with_usage(read: Reply, whole: Json, pointer: Pointer, provider: str, api: str) -> Reply:
    fields = {"model": whole.get("model"), "finish": _FINISH.get(read.finish or "", read.finish)}
    fields |= prices.usage_of_body(pointer, whole, provider, api, read)
    return Reply.model_validate(dict(read) | fields)


def _chat(whole: Json) -> Reply:
    choice = whole["choices"][0]
    return Reply(
        text=_text(choice["message"].get("content")),
        tool_calls=[
            ToolCall(id=call["id"], name=function["name"], arguments=function["arguments"])
            for call in choice["message"].get("tool_calls") or ()
            if (function := call.get("function"))
        ],
        finish=choice.get("finish_reason"),
    )


def _join_chat_stream(events: list[Json]) -> Json:
    whole: Json = {}
    calls: dict[int, Json] = {}
    text, finish = "", None
    for event in events:
        whole |= {key: event[key] for key in ("model", "usage", "service_tier") if event.get(key)}
        for choice in (each for each in event.get("choices") or () if not each.get("index")):
            delta = choice.get("delta") or {}
            text += _text(delta.get("content"))
            finish = choice.get("finish_reason") or finish
            for part in delta.get("tool_calls") or ():
                empty = {"id": part.get("id") or "", "function": {"name": "", "arguments": ""}}
                function = calls.setdefault(part.get("index", 0), empty)["function"]
                for key in function:
                    function[key] += (part.get("function") or {}).get(key) or ""
    if finish is None:
        raise IncompleteReply("the stream broke off")
    message = {"content": text, "tool_calls": list(calls.values())}
    return whole | {"choices": [{"message": message, "finish_reason": finish}]}


def _message(whole: Json) -> Reply:
    blocks = whole["content"]
    return Reply(
        text="".join(each["text"] for each in blocks if each["type"] == "text"),
        tool_calls=[
            ToolCall(
                id=each["id"],
                name=each["name"],
                arguments=each.get("partial_json") or dumps(each["input"]),
            )
            for each in blocks
            if each["type"] == "tool_use"
        ],
        finish=whole.get("stop_reason"),
    )


def _join_message_stream(events: list[Json]) -> Json:
    whole: Json = {}
    for event in events:
        match event["type"]:
            case "message_start":
                whole = event["message"]
            case "content_block_start":
                whole["content"].append(event["content_block"])
            case "content_block_delta":
                block = whole["content"][event["index"]]
                for key in event["delta"].keys() & {"text", "partial_json"}:
                    block[key] = block.get(key, "") + event["delta"][key]
            case "message_delta":
                whole |= event["delta"]
                whole["usage"] |= {key: count for key, count in event["usage"].items() if count}
            case "message_stop":
                return whole
    raise IncompleteReply("the stream broke off")


def _response(whole: Json) -> Reply:
    return Reply(
        text=_text([each for each in whole["output"] if each["type"] == "message"]),
        tool_calls=[
            ToolCall(id=each["call_id"], name=each["name"], arguments=each["arguments"])
            for each in whole["output"]
            if each["type"] == "function_call"
        ],
        finish=whole.get("status"),
    )


def _last_response(events: list[Json]) -> Json:
    for event in reversed(events):
        if event.get("type") in ("response.completed", "response.incomplete"):
            return dict(event["response"])
    raise IncompleteReply("the stream broke off")
