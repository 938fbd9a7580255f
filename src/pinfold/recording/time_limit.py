"""An item's time limit in one step. Its clock stops while the item waits for a provider."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from pinfold import debugging

GRACE_SECONDS = 5
"""How long project code may outlast the limit, so that a call's own time-out comes first."""

_TIMER_SLACK = 0.002
"""The event loop's timers may fire a tick early."""


class TimeLimit:
    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self._ends_at = time.monotonic() + (seconds or math.inf)
        self._pauses, self._paused_at = 0, 0.0

    @property
    def left(self) -> float:
        if self.seconds and debugging.reached_breakpoint():
            return self.seconds  # A person is looking at an item, and may take their time.
        return self._ends_at - (self._paused_at if self._pauses else time.monotonic())

    @property
    def expired(self) -> bool:
        return self.left <= _TIMER_SLACK

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._paused_at = time.monotonic()
        self._pauses += 1
        try:
            yield
        finally:
            if self._pauses == 1:
                self._ends_at += time.monotonic() - self._paused_at
            self._pauses -= 1

    def refund(self, seconds: float) -> None:
        self._ends_at += seconds

    @asynccontextmanager
    async def enforced(self, *, grace: bool = False) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, with a deadline that a pause moves."""
        loop, extra = asyncio.get_running_loop(), GRACE_SECONDS if grace else 0
        if self.expired and not grace:
            raise TimeoutError

        def check() -> None:
            if (left := self.left + extra) <= _TIMER_SLACK and not self._pauses:
                timeout.reschedule(0)
            else:
                timers[0] = loop.call_later(min(max(left, 0.05 * bool(self._pauses)), 3600), check)

        async with asyncio.timeout(None) as timeout:
            timers = [loop.call_later(min(self.left + extra, 3600), check)]
            try:
                yield
            finally:
                timers[0].cancel()
