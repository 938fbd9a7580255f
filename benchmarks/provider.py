"""A scripted provider with a real one's latency, quotas and outages, and a log of its requests.

It speaks OpenAI's Chat Completions on loopback, in a process of its own. A request names its item
as `Item 17:` and its step as `Step 2.`. Those alone fix its latency, so every contender meets the
same stragglers.
"""

import asyncio
import json
import math
import random
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

MINUTE = 60
AMPLE = {"requests": 30_000, "tokens": 150_000_000}
"""The limits a minute that no scenario reaches. OpenAI's headers always report both."""

_ANSWER, _ANSWER_TOKENS = '{"label": "positive"}', 6
_ITEM, _STEP = re.compile(rb"Item (\d+):"), re.compile(rb"Step (\d+)\.")
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Terms:
    """How a provider treats its callers. A refused request costs nothing of the quota."""

    unit: str = "requests"
    limit: int = AMPLE["requests"]
    """So many of `unit` a minute."""
    kind: str = "bucket"
    headers: bool = True
    retry_after: int | None = None
    outage_after: int | None = None
    """It answers 503 once it has admitted this many requests, but finishes those."""
    outage_seconds: float = 0
    seed: int = 1


class Request(NamedTuple):
    """A line of the log. Times are in seconds, by the provider's clock."""

    arrived: float
    ended: float
    status: int
    item: int
    step: int
    tokens: int


def latency(seed, item, step):
    """Log-normal with a median of 1 s and a sigma of 0.3, but 2% take 20 s."""
    draws = random.Random(f"{seed} {item} {step}")
    return 20 if draws.random() < 0.02 else draws.lognormvariate(0, 0.3)


class Bucket:
    """Starts full, holds a minute's limit and refills evenly, as at OpenAI and Anthropic."""

    def __init__(self, limit, now):
        self.limit, self.left, self._now = limit, limit, now

    def advance(self, now):
        self.left = min(self.left + (now - self._now) * self.limit / MINUTE, self.limit)
        self._now = now

    def seconds_until_full(self):
        return (self.limit - self.left) * MINUTE / self.limit

    @staticmethod
    def shortest_time(work, limit):
        return max(work - limit, 0) * MINUTE / limit


class Window:
    """Gives the whole limit anew each minute, counted from the first request."""

    def __init__(self, limit, now):
        self.limit, self.left, self._now, self._ends = limit, limit, now, now + MINUTE

    def advance(self, now):
        self._now = now
        while self._ends <= now:
            self.left, self._ends = self.limit, self._ends + MINUTE

    def seconds_until_full(self):
        return self._ends - self._now

    @staticmethod
    def shortest_time(work, limit):
        return (math.ceil(work / limit) - 1) * MINUTE


KINDS = {"bucket": Bucket, "window": Window}


class _Server:
    def __init__(self, terms, log):
        self._terms, self._log = terms, log
        self._quotas, self._admitted, self._down_until = {}, 0, None

    async def serve(self):
        """Until standard input closes, as it does when the parent ends."""
        server = await asyncio.start_server(self._converse, "127.0.0.1", 0, backlog=4096)
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)

    async def _converse(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while True:
                length = _LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
                body = await reader.readexactly(int(length[1]) if length else 0)
                writer.write(await self._respond(body))
        writer.close()

    async def _respond(self, body):
        arrived, item, step = time.monotonic(), _ITEM.search(body), _STEP.search(body)
        if not (item and step):
            return _http(400, {}, _error("The request names no item and step.", "invalid_request"))
        item, step, request = int(item[1]), int(step[1]), json.loads(body)
        tokens = len(json.dumps([request["messages"], request.get("tools")])) // 4 + _ANSWER_TOKENS
        status, headers = self._admit(arrived, {"requests": 1, "tokens": tokens})
        if status == 200:
            await asyncio.sleep(latency(self._terms.seed, item, step))
            reply = _completion(request, tokens)
        elif status == 429:
            reply = _error(f"Rate limit reached for {self._terms.unit}.", "rate_limit_exceeded")
        else:
            reply = _error("The service is unavailable.", "server_error")
        print(json.dumps([arrived, time.monotonic(), status, item, step, tokens]), file=self._log)
        return _http(status, headers, reply)

    def _admit(self, now, costs):
        """The status and headers. These are as of the request's arrival, however late it ends."""
        terms = self._terms
        if self._admitted == terms.outage_after:
            self._down_until = self._down_until or now + terms.outage_seconds
            if now < self._down_until:
                return 503, {}
        if not self._quotas:
            self._quotas = {unit: Bucket(limit, now) for unit, limit in AMPLE.items()}
            self._quotas[terms.unit] = KINDS[terms.kind](terms.limit, now)
        for quota in self._quotas.values():
            quota.advance(now)
        fits = all(costs[unit] <= quota.left for unit, quota in self._quotas.items())
        self._admitted += fits
        headers = {"retry-after": terms.retry_after} if terms.retry_after and not fits else {}
        for unit, quota in self._quotas.items():
            quota.left -= costs[unit] if fits else 0
            if terms.headers:
                headers[f"x-ratelimit-limit-{unit}"] = quota.limit
                headers[f"x-ratelimit-remaining-{unit}"] = int(quota.left)
                headers[f"x-ratelimit-reset-{unit}"] = _duration(quota.seconds_until_full())
        return 200 if fits else 429, headers


def _duration(seconds):
    """As OpenAI writes one: `20ms`, `8.64s` or `1m0s`."""
    milliseconds = math.ceil(seconds * 1000)
    if milliseconds < 1000:
        return f"{milliseconds}ms"
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes}m{rest / 1000:g}s" if minutes else f"{rest / 1000:g}s"


def _completion(request, tokens):
    message, reason = {"role": "assistant", "content": _ANSWER}, "stop"
    if any(tool["function"]["name"] == "final_result" for tool in request.get("tools") or ()):
        function = {"name": "final_result", "arguments": _ANSWER}
        call = {"id": "call_1", "type": "function", "function": function}
        message, reason = message | {"content": None, "tool_calls": [call]}, "tool_calls"
    return {
        "id": "chatcmpl-scripted",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": tokens - _ANSWER_TOKENS,
            "completion_tokens": _ANSWER_TOKENS,
            "total_tokens": tokens,
        },
    }


def _error(message, code):
    return {"error": {"message": message, "type": code, "param": None, "code": code}}


def _http(status, headers, reply):
    body = json.dumps(reply)
    headers = headers | {"content-type": "application/json", "content-length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}\r\n{body}".encode()


class Provider:
    """Starts the server, which logs each request to a file as it ends."""

    def __init__(self, terms, log):
        self._log = log
        command = [sys.executable, __file__, json.dumps(asdict(terms)), log]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def has_answered(self):
        return self._log.stat().st_size > 0

    def close(self):
        self._process.communicate()

    def requests(self):
        """In order of arrival."""
        return sorted(Request(*json.loads(line)) for line in self._log.read_text().splitlines())


if __name__ == "__main__":
    with Path(sys.argv[2]).open("w", buffering=1) as file:
        asyncio.run(_Server(Terms(**json.loads(sys.argv[1])), file).serve())
