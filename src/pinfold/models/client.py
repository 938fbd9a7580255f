"""The live models of a run, with its rate limit and the only retries that there are."""

import asyncio
import copy
import random
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pinfold.agents.conversation import History, Setup
from pinfold.errors import ServiceError
from pinfold.models import pointers
from pinfold.records.recording import Reply
from pinfold.specs import Pointer, RunSettings

if TYPE_CHECKING:
    import httpx2
    from pydantic_ai.models import Model

_FIRST_WAIT = 0.5
_LONGEST_WAIT = 30.0
_LONGEST_ASKED = 120.0
"""A provider that asks for a longer wait is taken to be down, and the run can be resumed."""
_OUTAGE_AFTER = 20
"""After this many requests in a row have failed for good, each gets one try until one succeeds."""


class RetryableError(ServiceError):
    """A failure that may pass, with the wait that the provider asked for."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass
class _Health:
    """What the providers' failures have taught this process."""

    not_before: float = 0
    failed_in_a_row: int = 0


class ModelClient:
    """Its coroutines must all run on one event loop, which the clients' connections belong to."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._connected: dict[str, Model] = {}
        self._clients: dict[bool, httpx2.AsyncClient] = {}
        self._connecting = threading.Lock()
        self._health = _Health()
        self._queue = asyncio.Lock()
        self._gap = 60 / settings.rate_limit if settings.rate_limit else 0
        self._next_turn = 0.0

    def share(self, workers: int) -> "ModelClient":
        """The same connections, with one worker's share of the rate limit, for one batch.

        Its first request waits a turn, since the batch before it may just have made its last.
        """
        other = copy.copy(self)
        other._queue, other._gap = asyncio.Lock(), self._gap * workers
        other._next_turn = time.monotonic() + other._gap
        return other

    def connect(self, pointer: Pointer, where: str) -> None:
        """Check the key, or load the weights. It blocks, so it comes before the first item."""
        from pinfold.models import providers

        pointers.api_key(pointer, where)
        with self._connecting:
            if (key := pointer.model_dump_json()) not in self._connected:
                self._connected[key] = providers.connect(pointer, where)

    def connected(self, pointer: Pointer) -> "Model":
        return self._connected[pointer.model_dump_json()]

    def http(self, *, direct: bool) -> "httpx2.AsyncClient":
        """For the requests of a project's own SDK. A `direct` client uses no proxy."""
        import httpx2

        if direct not in self._clients:
            unlimited = httpx2.Limits(max_connections=None)
            self._clients[direct] = httpx2.AsyncClient(trust_env=not direct, limits=unlimited)
        return self._clients[direct]

    async def send(self, setup: Setup, history: History) -> Reply:
        from pinfold.models import providers

        model = self.connected(setup.pointer)
        return await self.retrying(partial(providers.request, model, setup, history))

    async def retrying(self, attempt: Callable[[float], Awaitable[Reply]]) -> Reply:
        """`attempt` makes one request within the seconds that it is given."""
        health = self._health
        retries = 0 if health.failed_in_a_row >= _OUTAGE_AFTER else self._settings.retries
        tries = 0
        while True:
            await self._turn()
            tries += 1
            try:
                reply = await attempt(self._settings.timeout)
            except RetryableError as error:
                asked = error.retry_after
                if asked and asked > _LONGEST_ASKED:
                    raise ServiceError(f"{error} (it asks for a wait of {asked:,.0f} s)") from None
                if asked:
                    # The provider's limit is on the key, so every item waits, not just this one.
                    health.not_before = max(health.not_before, time.monotonic() + asked)
                if tries > retries:
                    health.failed_in_a_row += 1
                    raise ServiceError(
                        f"{error} (tried {tries} times)" if retries else error
                    ) from None
                if asked is None:
                    longest = min(_FIRST_WAIT * 2 ** (tries - 1), _LONGEST_WAIT)
                    await asyncio.sleep(random.SystemRandom().uniform(longest / 2, longest))
            else:
                health.failed_in_a_row = 0
                return reply

    async def _turn(self) -> None:
        # First come, first served: else one item could lose every race until its time ran out.
        async with self._queue:
            while (wait := max(self._next_turn, self._health.not_before) - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._next_turn = time.monotonic() + self._gap
