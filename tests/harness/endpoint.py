"""A scripted model on loopback that speaks OpenAI's Chat Completions and Anthropic's Messages.

A script is a function from a `Request` to one of these:
  a dict      the final answer, given in whichever way the request asks for it
  a str       plain text
  Say         text and tool calls, in full
  Fail        an HTTP error
  BreakOff    half a reply, and then the connection closes
  Raw         this body, for any other API
"""

import itertools
import json
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    """Pairs of a tool's name and its arguments, as a dict or as raw text."""
    cut_off: bool = False
    model: str = "scripted-2026-01-01"
    headers: dict = field(default_factory=dict)


@dataclass
class Fail:
    status: int
    headers: dict = field(default_factory=dict)
    message: str = "scripted failure"
    code: str | None = None
    details: dict | None = None


class BreakOff:
    pass


@dataclass
class Raw:
    body: dict | str
    content_type: str = "application/json"
    status: int = 200
    headers: dict = field(default_factory=dict)


def _text(content):
    if isinstance(content, list):
        return "".join(block.get("text", "") for block in content)
    return content or ""


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def anthropic(self):
        return "/messages" in self.path

    @property
    def system(self):
        own = [each["content"] for each in self.body["messages"] if each["role"] == "system"]
        return "".join(map(_text, [self.body.get("system"), *own]))

    @property
    def said(self):
        """The user's messages."""
        texts = (_text(each["content"]) for each in self.body["messages"] if each["role"] == "user")
        return [text for text in texts if text]

    @property
    def text(self):
        """The first user message: the item's, unless the agent shows examples first."""
        return self.said[0]

    @property
    def tools(self):
        return [each.get("function", each)["name"] for each in self.body.get("tools", ())]

    @property
    def results(self):
        """What tools have returned so far, and what the gate said of answers given as a tool."""
        found = []
        for message in self.body["messages"]:
            if message["role"] == "tool":
                found.append(_text(message["content"]))
            elif isinstance(message["content"], list):
                blocks = [each for each in message["content"] if each["type"] == "tool_result"]
                found += [_text(each["content"]) for each in blocks]
        return found

    @property
    def turn(self):
        """How many times the assistant has spoken."""
        return sum(each["role"] == "assistant" for each in self.body["messages"])


class Endpoint(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 2048

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ids = itertools.count(1)
        self.reset()

    def reset(self):
        self.requests = []
        self.script = lambda request: {"label": "positive"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        with suppress(ConnectionError):
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(Request(self.path, {}, {}))
        self._send(200, json.dumps({"path": self.path}), {})

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        if len(data := self.rfile.read(length)) < length:
            return None
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.path, headers, json.loads(data))
        self.server.requests.append(request)
        reply = self.server.script(request)
        if isinstance(reply, Fail):
            error = {"type": reply.code or "error", "code": reply.code, "message": reply.message}
            error |= {"details": reply.details} if reply.details else {}
            return self._send(reply.status, json.dumps({"error": error}), reply.headers)
        if isinstance(reply, Raw):
            text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            return self._send(
                reply.status, text, {"Content-Type": reply.content_type} | reply.headers
            )
        broken = isinstance(reply, BreakOff)
        say = _as_say(request, "Half of this" if broken else reply)
        calls = [
            (
                f"call_{next(self.server.ids)}",
                name,
                each if isinstance(each, str) else json.dumps(each),
            )
            for name, each in say.calls
        ]
        whole, events = (_anthropic if request.anthropic else _openai)(say, calls)
        if request.body.get("stream"):
            headers = say.headers | {"Content-Type": "text/event-stream"}
            return self._send(200, "".join(events), headers, broken)
        return self._send(200, json.dumps(whole), say.headers, broken)

    def _send(self, status, text, headers, broken=False):
        data = text.encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if broken else data)
        if broken:
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True


def _as_say(request, reply):
    if isinstance(reply, dict):
        as_tool = "final_result" in request.tools
        return Say(calls=[("final_result", reply)]) if as_tool else Say(json.dumps(reply))
    return Say(reply) if isinstance(reply, str) else reply


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _openai(say, calls):
    finish = "length" if say.cut_off else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    head = {"id": "reply", "created": 1, "model": say.model}
    tool_calls = [
        {"index": n, "id": call, "type": "function", "function": {"name": name, "arguments": text}}
        for n, (call, name, text) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": say.text or None, "tool_calls": tool_calls or None}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    deltas = [{"role": "assistant", "content": half} for half in _halves(say.text) if half]
    deltas += [{"tool_calls": [each]} for each in tool_calls]
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage})
    events = [json.dumps(head | {"object": "chat.completion.chunk"} | each) for each in chunks]
    return (
        head | {"object": "chat.completion", "choices": [choice], "usage": usage},
        [f"data: {each}\n\n" for each in [*events, "[DONE]"]],
    )


def _anthropic(say, calls):
    stop = "max_tokens" if say.cut_off else "tool_use" if calls else "end_turn"
    usage = {"input_tokens": 100, "output_tokens": 10}
    head = {"id": "reply", "type": "message", "role": "assistant", "model": say.model}
    blocks = [({"type": "text", "text": ""}, "text", say.text)] if say.text else []
    blocks += [
        ({"type": "tool_use", "id": call, "name": name, "input": {}}, "partial_json", text)
        for call, name, text in calls
    ]
    content = [
        block | ({"text": text} if key == "text" else {"input": json.loads(text)})
        for block, key, text in blocks
    ]
    events = [{"type": "message_start", "message": head | {"content": [], "usage": usage}}]
    for index, (block, key, text) in enumerate(blocks):
        kind = "text_delta" if key == "text" else "input_json_delta"
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [
            {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: half}}
            for half in _halves(text)
        ]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage})
    events.append({"type": "message_stop"})
    return (
        head | {"content": content, "stop_reason": stop, "usage": usage},
        [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events],
    )
