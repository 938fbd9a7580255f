"""The retry policy and the rate limit for model requests. No SDK's own retries are used."""

import asyncio
import copy
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pinfold.errors import ServiceError
from pinfold.records.recording import Reply
from pinfold.specs import RunSettings

_FIRST_BACKOFF = 0.5
_MAX_BACKOFF = 30.0
_MAX_RETRY_AFTER = 120.0
"""A provider that asks for a longer wait is taken to be down, and the run can be resumed."""
_OUTAGE_AFTER = 20
"""After this many requests in a row have failed for good, each gets one try until one succeeds."""


class RetryableError(ServiceError):
    """A transient failure, with the wait that the provider asked for."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass
class _ProviderHealth:
    not_before: float = 0
    failed_in_a_row: int = 0


class RetryPolicy:
    def __init__(self, settings: RunSettings) -> None:
        self._settings, self._health = settings, _ProviderHealth()
        self._queue = asyncio.Lock()
        self._interval = 60 / settings.rate_limit if settings.rate_limit else 0
        self._next_request = 0.0

    def share(self, workers: int) -> "RetryPolicy":
        """The same policy with one worker's share of the rate limit, for one batch.

        Its first request waits a turn, since the batch before it may just have made its last.
        """
        other = copy.copy(self)
        other._queue, other._interval = asyncio.Lock(), self._interval * workers
        other._next_request = time.monotonic() + other._interval
        return other

    async def call(self, request: Callable[[float], Awaitable[Reply]]) -> Reply:
        """Make a request, and retry it with backoff. `request` is given its timeout in seconds."""
        health = self._health
        retries = 0 if health.failed_in_a_row >= _OUTAGE_AFTER else self._settings.retries
        tries = 0
        while True:
            await self._wait_for_rate_limit()
            tries += 1
            try:
                reply = await request(self._settings.timeout)
            except RetryableError as error:
                asked = error.retry_after
                if asked and asked > _MAX_RETRY_AFTER:
                    raise ServiceError(f"{error} (it asks for a wait of {asked:,.0f} s)") from None
                if asked:
                    # The provider's limit is on the key, so every item waits, not just this one.
                    health.not_before = max(health.not_before, time.monotonic() + asked)
                if tries > retries:
                    health.failed_in_a_row += 1
                    message = f"{error} (tried {tries} times)" if retries else error
                    raise ServiceError(message) from None
                if asked is None:
                    backoff = min(_FIRST_BACKOFF * 2 ** (tries - 1), _MAX_BACKOFF)
                    await asyncio.sleep(random.SystemRandom().uniform(backoff / 2, backoff))
            else:
                health.failed_in_a_row = 0
                return reply

    async def _wait_for_rate_limit(self) -> None:
        # First come, first served: else one item could lose every race until its time ran out.
        async with self._queue:
            while (wait := max(self._next_request, self._health.not_before) - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            self._next_request = time.monotonic() + self._interval
