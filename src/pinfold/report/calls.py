"""One recorded call, as labelled passages to read from top to bottom."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from pinfold.documents.file import File
from pinfold.models import wire_formats
from pinfold.records.recording import Call, Reply
from pinfold.report import attachments, formatting

LONGEST_PASSAGE = 50_000


class Passage(NamedTuple):
    label: str
    text: str
    kind: Literal["asked", "answered", "failed"]
    aside: str = ""


def passages(call: Call, files: Mapping[str, File] | None = None) -> list[Passage]:
    """Split a call's request and response into passages. An unknown shape is shown as JSON.

    `files` are the item's, by hash. They give a name to what an SDK sent without one.
    """
    request, response = map(attachments.without_content, (call.request, call.response))
    call = call.model_copy(update={"request": request, "response": response})
    found = _request_passages(call)
    if call.kind == "model" and isinstance(request, dict):
        sent = attachments.sent_with(request, files or {})
        found += [Passage("attached", each, "asked") for each in sent]
    if call.failure:
        found.append(Passage("failure", call.failure.message, "failed", call.failure.kind))
    else:
        found += _response_passages(call)
    return [each._replace(text=formatting.truncate(each.text, LONGEST_PASSAGE)) for each in found]


def _request_passages(call: Call) -> list[Passage]:
    request: Any = call.request
    is_chat = call.kind == "model" and isinstance(request, dict)
    if is_chat and (messages := wire_formats.transcript(request)):
        return [Passage(role, text, "asked") for role, text in messages]
    if call.kind == "retrieval" and _has_texts(request, "query"):
        return [Passage("query", request["query"], "asked")]
    label = "request" if call.kind == "model" else "arguments"
    return [Passage(label, formatting.as_text(request, 2), "asked")] if request else []


def _response_passages(call: Call) -> list[Passage]:
    response: Any = call.response
    if call.kind == "model" and (reply := list(_reply_passages(response))):
        return reply
    if call.kind == "retrieval" and _are_hits(response):
        return [
            Passage("document", hit["text"], "answered", f"{hit['id']}, score {hit['score']:.3g}")
            for hit in response
        ] or [Passage("documents", "None were found.", "answered")]
    return [Passage("result", formatting.as_text(response, 2), "answered")]


def _reply_passages(response: Any) -> Iterator[Passage]:
    try:
        reply = Reply.model_validate(response)
    except ValueError:
        return
    # One that is empty and does not say why it ended is of a shape that could not be read.
    if reply.text or (reply.finish and not reply.tool_calls):
        yield Passage("reply", reply.text, "answered", reply.model or "")
    for each in reply.tool_calls:
        yield Passage("tool call", each.arguments, "answered", each.name)


def _has_texts(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in keys)


def _are_hits(response: Any) -> bool:
    return isinstance(response, list) and all(
        _has_texts(hit, "text") and "id" in hit and isinstance(hit.get("score"), int | float)
        for hit in response
    )
