"""Reading and mending the HTTP bodies of Chat Completions, Responses and Anthropic's Messages."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pinfold.models import errors, prices
from pinfold.models.unwrapping import exact_dumps, exact_loads, objects_in
from pinfold.records.encoding import dumps
from pinfold.records.recording import Reply, ToolCall, Violation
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
    "refusal": "content_filter",
}
_GEMINI_FILTERS = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII|MODEL_ARMOR")
_EVENT_DATA = re.compile(r"^data: ?(\{[^\r\n]*)", re.MULTILINE)


class IncompleteReply(Exception):
    """The status says success, but the body is cut off or is no reply."""


class ReportedError(Exception):
    """The status says success, but the body reports an error, which is the one argument."""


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
    lines = [*(f"<file {file['name']}>" for file in turn.get("files") or ()), _text(turn)]
    lines += [_text(call["function"]) for call in turn.get("tool_calls") or ()]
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


def tool_schemas(request: Any) -> dict[str, Json]:
    """The schemas of the tools that a request's body offers, by name."""
    with suppress(*_MALFORMED):
        tools = [each.get("function", each) for each in request["tools"]]
        return {
            each.get("name"): each.get("parameters") or each.get("input_schema") or {}
            for each in tools
        }
    return {}


def output_schema(request: Any) -> Json | None:
    """The schema of the JSON that a request's body asks for as text, if it asks for any."""
    match request:
        case (
            {"response_format": {"json_schema": {"schema": dict(schema)}}}
            | {"text": {"format": {"schema": dict(schema)}}}
            | {"output_config": {"format": {"schema": dict(schema)}}}
            | {"output_format": {"schema": dict(schema)}}
        ):
            return schema
        case {"response_format": {"type": "json_object"}} | {
            "text": {"format": {"type": "json_object"}}
        }:
            return {}
    return None


def parse_reply(
    pointer: Pointer, path: str, body: str, *, streamed: bool, tier: str | None = None
) -> Reply:
    """Parse a response body. For an API that is not known here, the reply is empty.

    `tier` is the one to price it in, whatever the body says.
    """
    events = list(_events(body)) if streamed else []
    for event in events:
        _check_no_error(event)
    with suppress(*_MALFORMED):
        if path.endswith("/messages"):
            whole = _join_message_stream(events) if streamed else _parse_body(body, "content")
            return _with_usage(_message(whole), whole, pointer, "anthropic", "default", tier)
        if path.endswith("/responses"):
            whole = _last_response(events) if streamed else _parse_body(body, "output")
            return _with_usage(_response(whole), whole, pointer, "openai", "responses", tier)
        if path.endswith("/chat/completions"):
            done = streamed and "[DONE]" in body[-20:]
            whole = _join_chat_stream(events, done) if streamed else _parse_body(body, "choices")
            return _with_usage(_chat(whole), whole, pointer, "openai", "chat", tier)
        if path.endswith("/embeddings"):
            return _with_usage(Reply(), _parse_body(body, "data"), pointer, "openai", "embeddings")
        documents = events if streamed else [json.loads(body)]
        if not streamed and "id" not in documents[0]:  # A stored job's error is not this request's.
            _check_no_error(documents[0])
        return Reply(rejection=next(filter(None, map(_gemini_refusal, documents)), None))
    return Reply()


def reported_error(document: Any) -> Any:
    """The error inside a reply or a stream's event, or None."""
    match document:
        case {"error": error} | {"choices": [{"error": error}, *_]} if error:
            return error
        case {"type": "error"}:
            return document
        case {"type": "response.failed", "response": dict(response)}:
            return reported_error(response | {"status": "failed"})
        case {"status": "failed"}:
            return "the response failed"
    return None


def _check_no_error(document: Any) -> None:
    if error := reported_error(document):
        raise ReportedError(error)


def _parse_body(body: str, needed: str) -> Json:
    # Were a proxy's page or an empty object kept as a reply, a resumed run would get it again.
    try:
        # Only in Messages are a tool's arguments part of the body's own JSON.
        whole = dict(exact_loads(body) if needed == "content" else json.loads(body))
    except _MALFORMED:
        raise IncompleteReply("the reply is not JSON") from None
    _check_no_error(whole)
    is_listing = "data" in whole
    if not is_listing and (whole.get(needed) is None or whole.get("choices") == []):
        raise IncompleteReply(f'the reply has no "{needed}"')
    return whole


def _events(body: str) -> Iterator[Json]:
    for data in _EVENT_DATA.findall(body):
        with suppress(ValueError):
            yield json.loads(data)


def _with_usage(
    read: Reply, whole: Json, pointer: Pointer, provider: str, api: str, tier: str | None = None
) -> Reply:
    fields = {"model": whole.get("model"), "finish": _FINISH.get(read.finish or "", read.finish)}
    fields |= prices.usage_of_body(pointer, whole, provider, api, read, tier)
    return Reply.model_validate(dict(read) | fields)


def new_call_id() -> str:
    """An id for a tool call that came with none, by which its result can name it."""
    return f"call_{secrets.token_hex(12)}"


def _tool_call(call_id: str | None, name: str, arguments: Any) -> ToolCall:
    """Where the call lacks an id or has arguments that are not text, `unwrapped` is set."""
    text = arguments if isinstance(arguments, str) else exact_dumps(arguments or {})
    unwrapped = None if call_id and isinstance(arguments, str) else text or "{}"
    return ToolCall(id=call_id or new_call_id(), name=name, arguments=text, unwrapped=unwrapped)


def _gemini_refusal(document: Json) -> Violation | None:
    match document:
        case {"promptFeedback": {"blockReason": str(reason)} as feedback}:
            return errors.refusal(
                ": ".join(filter(None, [reason, feedback.get("blockReasonMessage")]))
            )
        case {"candidates": [{"finishReason": str(reason)}, *_]} if _GEMINI_FILTERS.search(reason):
            return errors.refusal(reason)
    return None


def _chat(whole: Json) -> Reply:
    choice = whole["choices"][0]
    message, finish = choice.get("message") or {}, choice.get("finish_reason") or None
    reason = message.get("refusal") or (finish == "content_filter" and finish)
    return Reply(
        text=_text(message.get("content")),
        tool_calls=[
            _tool_call(call.get("id"), function["name"], function.get("arguments"))
            for call in message.get("tool_calls") or ()
            if (function := call.get("function"))
        ],
        finish=finish,
        rejection=errors.refusal(reason) if reason else None,
    )


def _join_chat_stream(events: list[Json], done: bool) -> Json:
    whole: Json = {}
    calls: dict[int, Json] = {}
    text, refusal, finish = "", "", None
    for event in events:
        whole |= {key: event[key] for key in ("model", "usage", "service_tier") if event.get(key)}
        for choice in (each for each in event.get("choices") or () if not each.get("index")):
            delta = choice.get("delta") or {}
            text += _text(delta.get("content"))
            refusal += delta.get("refusal") or ""
            finish = choice.get("finish_reason") or finish
            for part in delta.get("tool_calls") or ():
                empty = {"id": part.get("id") or "", "function": {"name": "", "arguments": ""}}
                function = calls.setdefault(part.get("index", 0), empty)["function"]
                for key in function:
                    function[key] += (part.get("function") or {}).get(key) or ""
    if finish is None and not (done and (text or refusal or calls)):
        raise IncompleteReply("the stream broke off")
    message = {"content": text, "refusal": refusal, "tool_calls": list(calls.values())}
    return whole | {"choices": [{"message": message, "finish_reason": finish}]}


def _message(whole: Json) -> Reply:
    blocks, finish = whole["content"], whole.get("stop_reason")
    reason = (whole.get("stop_details") or {}).get("explanation") or "refusal"
    return Reply(
        text="".join(each["text"] for each in blocks if each["type"] == "text"),
        tool_calls=[
            _tool_call(
                each.get("id"), each["name"], each.get("partial_json") or exact_dumps(each["input"])
            )
            for each in blocks
            if each["type"] == "tool_use"
        ],
        finish=finish,
        rejection=errors.refusal(reason) if finish == "refusal" else None,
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
    said = [each for each in whole["output"] if each["type"] == "message"]
    reasons = [part["refusal"] for part in objects_in(said) if part.get("type") == "refusal"]
    if (whole.get("incomplete_details") or {}).get("reason") == "content_filter":
        reasons.append("content_filter")
    return Reply(
        text=_text(said),
        tool_calls=[
            _tool_call(each.get("call_id"), each["name"], each.get("arguments"))
            for each in whole["output"]
            if each["type"] == "function_call"
        ],
        finish="content_filter" if reasons else whole.get("status"),
        rejection=errors.refusal(reasons[0]) if reasons else None,
    )


def _last_response(events: list[Json]) -> Json:
    for event in reversed(events):
        if event.get("type") in ("response.completed", "response.incomplete"):
            return dict(event["response"])
    raise IncompleteReply("the stream broke off")


def mend(body: str, reply: Reply, *, streamed: bool, text_is_json: bool) -> str:
    """The body for the project's SDK: with what `reply` has unwrapped in place of the original."""
    text = reply.unwrapped if text_is_json else None
    if not (text or any(call.unwrapped for call in reply.tool_calls)):
        return body
    writer = _BodyWriter(reply.tool_calls, text)
    with suppress(*_MALFORMED):
        if streamed:
            return _EVENT_DATA.sub(lambda event: f"data: {writer.rewrite(event[1])}", body)
        return writer.rewrite(body)
    return body


class _BodyWriter:
    """Writes tool calls and a text over those of a body, or of each event of a stream in turn.

    A value that comes in pieces is written whole into the first, and the others are emptied.
    """

    def __init__(self, calls: list[ToolCall], text: str | None) -> None:
        self._calls, self._text = calls, text
        self._by_index: dict[int, ToolCall] = {}
        self._written: set[int | str] = set()

    def rewrite(self, data: str) -> str:
        document = exact_loads(data)
        (self._write_text if self._text else self._write_calls)(document)
        return exact_dumps(document)

    def _once(self, what: int | str, value: str | None) -> str | None:
        value = "" if what in self._written else value
        self._written.add(what)
        return value

    def _write_text(self, document: Json) -> None:
        match document:
            case {"choices": [{"message": dict(part)} | {"delta": dict(part)} as choice, *_]}:
                if part.get("content") and not choice.get("index"):
                    part["content"] = self._once("text", self._text)
            case {"type": "response.output_text.delta"}:
                document["delta"] = self._once("text", self._text)
            case _:
                for part in (each for each in objects_in(document) if each.get("text")):
                    if part.get("type") in ("text", "text_delta"):
                        part["text"] = self._once("text", self._text)
                    elif part.get("type") in ("output_text", "response.output_text.done"):
                        part["text"] = self._text

    def _call(self, index: int) -> tuple[str, str]:
        """The id and the arguments of the call at this place in the body."""
        if index not in self._by_index:
            self._by_index[index] = self._calls[len(self._by_index)]
        call = self._by_index[index]
        return call.id, call.unwrapped or call.arguments

    def _write_calls(self, document: Json) -> None:
        match document:
            case {"choices": [{"message": dict(part)} | {"delta": dict(part)} as choice, *_]}:
                calls = () if choice.get("index") else part.get("tool_calls") or ()
                for place, call in enumerate(each for each in calls if each.get("function")):
                    index = call.get("index", 0) if "delta" in choice else place
                    call_id, arguments = self._call(index)
                    if index not in self._written:
                        call |= {"id": call_id, "type": "function"}
                    call["function"]["arguments"] = self._once(index, arguments)
            case {"content": list(blocks)}:
                for index, block in enumerate(blocks):
                    if block["type"] == "tool_use":
                        block["id"], arguments = self._call(index)
                        block["input"] = exact_loads(arguments)
            case {"content_block": {"type": "tool_use"} as block, "index": index}:
                block["id"] = self._call(index)[0]
            case {"delta": {"partial_json": _} as delta, "index": index} if index in self._by_index:
                delta["partial_json"] = self._once(index, self._call(index)[1])
            case {"output": list(items)} | {"response": {"output": list(items)}}:
                for index, item in enumerate(items):
                    if item["type"] == "function_call":
                        item["call_id"], item["arguments"] = self._call(index)
            case {"item": {"type": "function_call"} as item, "output_index": index}:
                item["call_id"], arguments = self._call(index)
                item["arguments"] = arguments if document["type"].endswith(".done") else ""
            case {"type": "response.function_call_arguments.delta", "output_index": index}:
                document["delta"] = self._once(index, self._call(index)[1])
            case {"type": "response.function_call_arguments.done", "output_index": index}:
                document["arguments"] = self._call(index)[1]
