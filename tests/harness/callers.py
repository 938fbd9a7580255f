"""The three ways in which an agent calls a model, and replies with any usage, for a `Bench`."""

import json
from functools import cache
from unittest import mock

import anthropic
import openai
from pydantic_ai import Agent

import pinfold
from harness.bench import GOOD, Bench
from harness.endpoint import Raw

CALLERS = ["spec", "capability", "http_client"]
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}


@cache
def _http_client():
    return pinfold.http_client()


def sdk(kind=openai.OpenAI):
    model = pinfold.model()
    return kind(base_url=model.base_url, api_key=model.api_key, http_client=_http_client())


def asking(item, model=None):
    messages = [{"role": "user", "content": item["text"]}]
    return {"model": model or pinfold.model().name, "max_tokens": 9, "messages": messages}


def capability(item):
    return Agent(capabilities=[pinfold.capability()]).run_sync(item["text"]).output


def http_client(item):
    return sdk().chat.completions.create(**asking(item)).choices[0].message.content


def streamed(item):
    stream = sdk().chat.completions.create(**asking(item), stream=True)
    return "".join(each.choices[0].delta.content or "" for each in stream)


def anthropic_http_client(item):
    return sdk(anthropic.Anthropic).messages.create(**asking(item)).content[0].text


def bench_for(caller, root, endpoint, *, pointer=(), **options):
    """`caller` is `spec`, the name of a function here, or a function."""
    if caller == "spec":
        pointer = dict(pointer) | {"output_mode": "prompted"}
        return Bench(root, endpoint, pointer=pointer, **options)
    function = globals()[caller] if isinstance(caller, str) else caller
    return Bench(root, endpoint, pointer=pointer, instructions=None, function=function, **options)


def without_certificates():
    """Reading them, which plain HTTP never needs, would be most of a test's time."""
    return mock.patch("ssl.SSLContext.load_verify_locations")


def completion(usage=USAGE, model="scripted", *, stream=False, **fields):
    said = {"role": "assistant", "content": json.dumps(GOOD)}
    choice = {"index": 0, "delta" if stream else "message": said, "finish_reason": "stop"}
    kind = "chat.completion.chunk" if stream else "chat.completion"
    body = {"id": "reply", "object": kind, "created": 1, "model": model, "choices": [choice]}
    body |= fields | ({"usage": usage} if usage else {})
    if stream:
        return Raw(f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n", "text/event-stream")
    return Raw(body)


def message(usage, model="scripted"):
    content = [{"type": "text", "text": json.dumps(GOOD)}]
    head = {"id": "reply", "type": "message", "role": "assistant", "model": model}
    return Raw(head | {"content": content, "stop_reason": "end_turn", "usage": usage})
