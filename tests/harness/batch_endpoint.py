"""The scripted model of `endpoint.py`, with Responses and the batch APIs of both providers.

What it returns of files and batches is checked against the SDKs' own types. Like the real ones it
takes a repeated create for a second batch, shuffles results, and fails a batch after accepting it.
"""

import json
import random
import re
import socket
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from harness.endpoint import Endpoint, Fail, Request, _anthropic, _as_say, _Handler, _openai

LOST = "lost"
"""In `faults`: the request takes effect, and the connection closes with no reply."""
DROPPED = "dropped"
"""In `faults`: the connection closes, and the request has no effect."""
EXPIRED, MISSING = object(), object()
"""From a script: the batch ends before this request's turn; or it has no line for it at all."""

_ERROR_TYPES = {400: "invalid_request_error", 429: "rate_limit_error", 529: "overloaded_error"}


class Refused(Exception):
    """Its arguments are a status and a message."""


@dataclass
class Batch:
    id: str
    path: str
    file: Path
    size: int
    bytes: int
    fields: dict = field(default_factory=dict)
    status: str = "in_progress"
    created_at: float = field(default_factory=time.time)
    lines: dict = field(default_factory=dict)
    """The results so far, by custom id."""
    deleted: bool = False

    @property
    def anthropic(self):
        return self.path == "/v1/messages"

    @property
    def is_open(self):
        return self.status in ("in_progress", "cancelling")

    def requests(self):
        with self.file.open("rb") as lines:
            for line in map(json.loads, lines):
                yield line["custom_id"], line.get("params") or line["body"]


def _as_chat(body):
    """A request to Responses, in the shape that scripts read."""
    messages = [{"role": "system", "content": body.get("instructions") or ""}]
    given = body["input"]
    for each in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if each.get("type") == "function_call_output":
            messages.append({"role": "tool", "content": each["output"]})
        elif each.get("type") == "function_call":
            messages.append({"role": "assistant", "content": ""})
        else:
            messages.append(each)
    return body | {"messages": messages}


def _responses(say, calls):
    text = {"type": "output_text", "text": say.text, "annotations": []}
    message = {"type": "message", "id": "msg", "role": "assistant", "status": "completed"}
    output = [message | {"content": [text]}] if say.text else []
    output += [
        {
            "type": "function_call",
            "id": f"fc_{key}",
            "call_id": key,
            "name": name,
            "arguments": text,
        }
        for key, name, text in calls
    ]
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    usage |= {"input_tokens_details": {"cached_tokens": 0}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
    head = {"id": "resp", "object": "response", "created_at": 1, "model": say.model}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return head | {"status": "completed", "output": output, "usage": usage}, []


class BatchEndpoint(Endpoint):
    """A batch ends when it is first polled, unless `hold` is set. `finish()` ends the open ones."""

    def __init__(self):
        self._folder, self.lock = tempfile.TemporaryDirectory(), threading.RLock()
        super().__init__()
        self.RequestHandlerClass = _BatchHandler

    def __exit__(self, *_):
        super().__exit__()
        self._folder.cleanup()

    def reset(self):
        super().reset()
        self.hold, self.queue_cap = False, None
        self.max_requests = {"openai": 50_000, "anthropic": 100_000}
        self.max_bytes = {"openai": 200_000_000, "anthropic": 256_000_000}
        self.faults = {"upload": [], "create": [], "live": []}
        """What the next requests of each kind meet: `LOST`, `DROPPED`, a `Fail` or None."""
        self.on_request = lambda kind, moment: None
        """Called `before` and `after` each request takes effect."""
        self.batches, self.files = {}, {}
        self.bought, self.live = Counter(), []
        """How often each body was billed, live or in a batch; and the requests that came live."""

    @property
    def leftovers(self):
        """The files and message batches that nobody has deleted."""
        kept = [each.id for each in self.batches.values() if each.anthropic and not each.deleted]
        return [*self.files, *kept]

    def new_file(self):
        return Path(self._folder.name, str(next(self.ids)))

    def answer(self, path, body):
        """A status, a body and a stream's events; or `EXPIRED` or `MISSING`."""
        request = Request(path, {}, _as_chat(body) if "input" in body else body)
        self.requests.append(request)
        if (reply := self.script(request)) in (EXPIRED, MISSING):
            return reply
        if isinstance(reply, Fail):
            kind = _ERROR_TYPES.get(reply.status, "api_error")
            error = {"type": kind, "code": reply.code, "message": reply.message}
            return reply.status, {"type": "error", "error": error}, []
        self.bought[json.dumps({**body, "stream": None}, sort_keys=True)] += 1
        say = _as_say(request, reply)
        calls = [
            (f"call_{next(self.ids)}", name, each if isinstance(each, str) else json.dumps(each))
            for name, each in say.calls
        ]
        write = _anthropic if request.anthropic else _responses if "input" in body else _openai
        return 200, *write(say, calls)

    def work(self, batch, most=None):
        """Answer up to `most` more of its requests."""
        with self.lock:
            left = (pair for pair in batch.requests() if pair[0] not in batch.lines)
            for key, body in list(left)[:most]:
                batch.lines[key] = self.answer(batch.path, body)

    def finish(self):
        with self.lock:
            for batch in list(self.batches.values()):
                self.end(batch)

    def end(self, batch):
        if not batch.is_open:
            return
        cancelled = batch.status == "cancelling"
        if not cancelled:
            self.work(batch)
        late = cancelled or EXPIRED in batch.lines.values()
        batch.status = "cancelled" if cancelled else "expired" if late else "completed"
        keys = [key for key, _ in batch.requests() if batch.lines.get(key) is not MISSING]
        random.Random(len(keys)).shuffle(keys)
        write = _anthropic_line if batch.anthropic else _openai_line
        lines = [write(key, batch.lines.get(key, EXPIRED), cancelled) for key in keys]
        if batch.anthropic:
            batch.fields["results"] = lines
            return
        good = [(each["response"] or {}).get("status_code") == 200 for each in lines]
        for name, wanted in ("output_file_id", True), ("error_file_id", False):
            if some := [each for each, kind in zip(lines, good, strict=True) if kind == wanted]:
                (path := self.new_file()).write_text(_jsonl(some))
                batch.fields[name] = self.add_file(path, "results.jsonl", "batch_output")["id"]

    def add_file(self, path, name, purpose):
        from openai.types import FileObject

        shown = {"id": f"file-{path.name}", "object": "file", "bytes": path.stat().st_size}
        shown |= {"created_at": int(time.time()), "filename": name, "purpose": purpose}
        FileObject.model_validate(shown := shown | {"status": "processed"})
        self.files[shown["id"]] = shown, path
        return shown

    def create_openai(self, asked):
        shown, path = self.files[asked["input_file_id"]]
        batch = Batch(f"batch_{next(self.ids)}", asked["endpoint"], path, 0, shown["bytes"], asked)
        ids, kinds = set(), set()
        with path.open("rb") as lines:
            for line in map(json.loads, lines):
                batch.size += 1
                ids.add(line["custom_id"])
                body = line["body"]
                kinds.add((line["method"], line["url"], body["model"], bool(body.get("stream"))))
        queued = sum(each.size for each in self.batches.values() if each.is_open)
        faults = {
            "duplicate_custom_id": len(ids) < batch.size,
            "mismatched_model": len(kinds) != 1,
            "invalid_request": any(
                (m, u, s) != ("POST", batch.path, False) for m, u, _, s in kinds
            ),
            "too_many_requests": batch.size > self.max_requests["openai"],
            "file_too_large": shown["bytes"] > self.max_bytes["openai"],
            "token_limit_exceeded": self.queue_cap and queued + batch.size > self.queue_cap,
        }
        self.batches[batch.id] = batch
        accepted = self.show(batch) | {"status": "validating"}
        if errors := [{"code": code, "message": code} for code in faults if faults[code]]:
            batch.status, batch.fields["errors"] = "failed", {"object": "list", "data": errors}
        return accepted

    def create_anthropic(self, data):
        if len(data) > self.max_bytes["anthropic"]:
            raise Refused(413, "the batch is too large")
        requests = json.loads(data)["requests"]
        ids = {each["custom_id"] for each in requests}
        if (
            not 0 < len(ids) == len(requests) <= self.max_requests["anthropic"]
            or not all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", each) for each in ids)
            or any(each["params"].get("stream") for each in requests)
        ):
            raise Refused(400, "the batch is not lawful")
        (path := self.new_file()).write_text(_jsonl(requests))
        batch = Batch(f"msgbatch_{next(self.ids)}", "/v1/messages", path, len(requests), len(data))
        self.batches[batch.id] = batch
        return self.show(batch)

    def show(self, batch):
        return self._show_anthropic(batch) if batch.anthropic else self._show_openai(batch)

    def _show_openai(self, batch):
        from openai.types import Batch as Typed

        counts = {"total": batch.size, "completed": len(batch.lines), "failed": 0}
        shown = {"id": batch.id, "object": "batch", "created_at": int(batch.created_at)}
        shown |= batch.fields | {"status": batch.status, "request_counts": counts}
        Typed.model_validate(shown)
        return shown

    def _show_anthropic(self, batch):
        from anthropic.types.messages import MessageBatch

        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        ended = Counter(each["result"]["type"] for each in batch.fields.get("results", ()))
        counts |= {"processing": batch.size} if batch.is_open else ended
        at = datetime.fromtimestamp(batch.created_at, UTC).isoformat()
        status = {"in_progress": "in_progress", "cancelling": "canceling"}
        url = None if batch.is_open else f"{self.url}/v1/messages/batches/{batch.id}/results"
        shown = {"id": batch.id, "type": "message_batch", "created_at": at, "expires_at": at}
        shown |= {"processing_status": status.get(batch.status, "ended"), "results_url": url}
        MessageBatch.model_validate(shown := shown | {"request_counts": counts})
        return shown


def _jsonl(values):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in values)


def _openai_line(key, answer, cancelled):
    line = {"id": f"batch_req_{key}", "custom_id": key, "response": None, "error": None}
    if answer is EXPIRED:
        code = "batch_cancelled" if cancelled else "batch_expired"
        return line | {"error": {"code": code, "message": "This request was not executed."}}
    return line | {"response": {"status_code": answer[0], "request_id": key, "body": answer[1]}}


def _anthropic_line(key, answer, cancelled):
    if answer is EXPIRED:
        result = {"type": "canceled" if cancelled else "expired"}
    elif answer[0] == 200:
        usage = answer[1]["usage"] | {"service_tier": "batch"}
        result = {"type": "succeeded", "message": answer[1] | {"usage": usage}}
    else:
        result = {"type": "errored", "error": answer[1]}
    return {"custom_id": key, "result": result}


def _page(values, query):
    """Newest first, and two at a time whatever the limit, so that a client must turn pages."""
    values, after = values[::-1], query.get("after") or query.get("after_id")
    ids = [each["id"] for each in values]
    start = ids.index(after) + 1 if after in ids else 0
    some = values[start : start + 2]
    ends = {"first_id": some[0]["id"], "last_id": some[-1]["id"]} if some else {}
    return {"object": "list", "data": some, "has_more": start + 2 < len(values)} | ends


class _BatchHandler(_Handler):
    def _handle(self):
        server, url = self.server, urlsplit(self.path)
        length = int(self.headers.get("Content-Length") or 0)
        if len(data := self.rfile.read(length)) < length:
            return None
        kind = "other"
        if self.command == "POST" and not url.path.endswith("/cancel"):
            kind = {"files": "upload", "batches": "create"}.get(url.path.split("/")[-1], "live")
        server.on_request(kind, "before")
        with server.lock:
            fault = server.faults[kind].pop(0) if server.faults.get(kind) else None
            try:
                if isinstance(fault, Fail):
                    raise Refused(fault.status, fault.message)
                if fault != DROPPED:
                    status, body = self._route(url.path, dict(parse_qsl(url.query)), data)
            except Refused as refusal:
                status, message = refusal.args
                body = {"type": "error", "error": {"type": "error", "message": message}}
        server.on_request(kind, "after")
        if fault in (LOST, DROPPED):
            self.close_connection = True
            return self.connection.shutdown(socket.SHUT_RDWR)
        if isinstance(body, list):
            return self._send(status, "".join(body), {"Content-Type": "text/event-stream"})
        return self._send(status, body if isinstance(body, str) else json.dumps(body), {})

    do_GET = do_POST = do_DELETE = _handle

    def _route(self, path, query, data):
        server = self.server
        match [self.command, *path.split("/")[2:]]:
            case ["POST", "files"]:
                return 200, self._upload(data)
            case ["GET", "files"]:
                files = [f for f, _ in server.files.values() if f["purpose"] == query["purpose"]]
                return 200, _page(files, query)
            case ["GET", "files", key, "content"] if key in server.files:
                return 200, server.files[key][1].read_text()
            case ["DELETE", "files", key] if server.files.pop(key, None):
                return 200, {"id": key, "object": "file", "deleted": True}
            case ["POST", "batches"]:
                return 200, server.create_openai(json.loads(data))
            case ["POST", "messages", "batches"]:
                return 200, server.create_anthropic(data)
            case ["GET", "batches"] | ["GET", "messages", "batches"]:
                own = (b for b in server.batches.values() if b.anthropic == ("messages" in path))
                listed = [each for each in own if not each.deleted]
                for each in () if server.hold else listed:
                    server.end(each)
                return 200, _page(list(map(server.show, listed)), query)
            case [_, "batches", key, *rest] | [_, "messages", "batches", key, *rest]:
                return 200, self._on_batch(server.batches.get(key), *rest)
            case ["POST", "responses" | "messages"] | ["POST", "chat", "completions"]:
                server.live.append(body := json.loads(data))
                status, whole, events = server.answer(path, body)
                return status, events if body.get("stream") and status == 200 else whole
        raise Refused(404, "there is no such thing")

    def _upload(self, data):
        boundary = self.headers["Content-Type"].partition("boundary=")[2].encode()
        name = re.search(rb'filename="(.*?)".*?\r\n\r\n', data, re.DOTALL)
        content = memoryview(data)[name.end() : data.index(b"\r\n--" + boundary, name.end())]
        (path := self.server.new_file()).write_bytes(content)
        return self.server.add_file(path, name[1].decode(), "batch")

    def _on_batch(self, batch, verb=None):
        if batch is None or batch.deleted:
            raise Refused(404, "there is no such batch")
        if batch.is_open != (verb == "cancel") and (verb or self.command == "DELETE"):
            raise Refused(400, f"the batch is {batch.status}")
        if verb == "results":
            return _jsonl(batch.fields["results"])
        if self.command == "DELETE":
            batch.deleted = True
            return {"id": batch.id, "type": "message_batch_deleted"}
        if verb == "cancel":
            batch.status = "cancelling"
        elif batch.status == "cancelling" or not self.server.hold:
            self.server.end(batch)
        return self.server.show(batch)
