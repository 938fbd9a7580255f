"""What workers report that they are waiting for, as the flow's progress line and log show it."""

import math
import time

from pinfold.log import logger
from pinfold.models.client import DOWN_FOR
from pinfold.workers.consumer import WAITING_SECONDS

_STALE_SECONDS = 2.5 * WAITING_SECONDS
_OUTAGE_GAP_SECONDS = 30.0


class WaitingReports:
    """A worker repeats its report while it waits, so that of one that has died expires."""

    def __init__(self, *, warn: bool) -> None:
        self._warn = warn
        self._latest = "", -math.inf
        self._last_down: dict[str, float] = {}

    def add(self, reason: str) -> None:
        self._latest = reason, (now := time.monotonic())
        model, down, _ = reason.partition(DOWN_FOR)
        if down and self._warn:
            if now - self._last_down.get(model, -math.inf) > _OUTAGE_GAP_SECONDS:
                logger.warning(f"{model} is down; the workers go on when it answers again")
            self._last_down[model] = now

    def current(self) -> str:
        reason, at = self._latest
        return reason if time.monotonic() - at < _STALE_SECONDS else ""
