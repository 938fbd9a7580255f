"""The throttle and the retry policy against a provider in simulated time: minutes in a moment."""

import asyncio
import math
import random
import selectors
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

from pinfold.errors import ServiceError
from pinfold.models import throttle
from pinfold.models.client import Connections, LiveRequest, ModelClient
from pinfold.models.errors import Throttled, TransientError
from pinfold.records.recording import Reply
from pinfold.specs import Pointer, RunSettings

POINTER = Pointer(provider="openai", name="main", base_url="http://127.0.0.1:1/v1")


class _VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer where a real loop would wait for it."""

    def __init__(self):
        self.now = 1000.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, seconds):
        self.now += max(seconds, 1e-6)
        return []

    def time(self):
        return self.now


def simulate(coroutine, seed=0):
    with asyncio.Runner(loop_factory=_VirtualTimeLoop) as runner:
        clock, jitter = runner.get_loop().time, random.Random(seed).uniform
        with patch.multiple(throttle, now=clock, jitter=jitter, sleep=asyncio.sleep):
            return runner.run(coroutine)


def now():
    return throttle.now() - 1000


@dataclass
class Quota:
    """`limit` a minute: a `bucket` refills continuously, and a `window` all at once."""

    unit: str
    limit: int
    kind: str = "bucket"
    headers: bool = True
    retry_after: float | None = None
    used: float = 0
    at: float = 0

    def take(self, tokens):
        """Whether the request fits, and the headers of its reply."""
        if self.kind == "bucket":
            self.used = max(self.used - (now() - self.at) * self.limit / 60, 0)
        elif now() // 60 > self.at // 60:
            self.used = 0
        self.at, cost = now(), tokens if self.unit == "tokens" else 1
        fits = self.used + cost <= self.limit
        self.used += cost * fits
        reset = self.used * 60 / self.limit if self.kind == "bucket" else 60 - now() % 60
        told = {"limit": self.limit, "remaining": int(self.limit - self.used), "reset": reset}
        told = {f"x-ratelimit-{name}-{self.unit}": f"{value:.3f}" for name, value in told.items()}
        return fits, told if self.headers else {}

    def least_seconds(self, cost):
        """When the last request could start, at the earliest."""
        minutes = cost / self.limit - 1
        return 60 * (minutes if self.kind == "bucket" else math.ceil(minutes))


@dataclass
class Provider:
    """Replies take about a second, and 2% of them take 20."""

    quota: Quota | None = None
    down: tuple[float, float] = (0, 0)
    fails: object = lambda item: None
    """Gives the error that an item's request meets, if any."""
    seconds_to_fail: float = 0.03
    random: object = field(default_factory=lambda: random.Random(1))
    requests: list = field(default_factory=list)
    """The time, the status and the tokens of each."""

    async def answer(self, item, tokens):
        error, headers = self.fails(item), {}
        if self.down[0] <= now() < self.down[1]:
            error = TransientError("503: down", 503)
        elif self.quota and not error:
            fits, headers = self.quota.take(tokens)
            error = None if fits else Throttled("429", 429, headers, self.quota.retry_after)
        self.requests.append((now(), error.status if error else 200, tokens))
        if error:
            await asyncio.sleep(self.seconds_to_fail)
            raise error
        slow = self.random.random() < 0.02
        await asyncio.sleep(20 if slow else self.random.lognormvariate(0, 0.3))
        return Reply(text="ok", input_tokens=tokens - 20, output_tokens=20), headers

    def times(self, status=None):
        return [at for at, got, _ in self.requests if status in (None, got)]


class _NoTimeLimit:
    paused, seconds, expired = nullcontext, None, False

    def refund(self, seconds):
        pass


def client_for(fallbacks=(), connections=None, **settings):
    return ModelClient(RunSettings(**settings), dict(fallbacks), connections or Connections())


async def run(providers, items, *, pointer=POINTER, client=None, concurrency=100, **options):
    """Each item's reply or error. `providers` is one for all models, or one for each by name."""
    client = client or client_for(concurrency=concurrency, **options)
    sizes, queue, results = random.Random(2), iter(range(items)), {}

    async def slot():
        for item in queue:
            tokens = sizes.randint(100, 900)

            def send(connections, pointer, timeout, item=item, tokens=tokens):
                provider = providers[pointer.name] if isinstance(providers, dict) else providers
                return provider.answer(item, tokens)

            try:
                request = LiveRequest(pointer, send)
                results[item] = await client.call(request, 3 * tokens, _NoTimeLimit())
            except ServiceError as error:
                results[item] = error

    await asyncio.gather(*(slot() for _ in range(concurrency)))
    return [results[item] for item in range(items)]


def lost(results):
    return [result for result in results if isinstance(result, Exception)]
