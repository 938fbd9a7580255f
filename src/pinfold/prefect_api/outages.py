"""Keeping a Prefect server that is down, or answers 503, from holding a command up.

Prefect retries each request for a minute, and at exit waits until every event has had its retries.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import TerminationSignal

from pinfold.errors import ServiceError
from pinfold.log import logger
from pinfold.prefect_api import internals

PATIENCE_SECONDS = 10.0
"""Prefect's retries come after about 2, 6 and 14 seconds, so this allows up to three."""
_FLUSH_SECONDS = 60
_UNAVAILABLE = (502, 503, 504)


class Outage(httpx.TransportError):
    """An error that Prefect's client does not retry."""


class RetryLimiter:
    """Once requests have failed for `PATIENCE_SECONDS`, it refuses them for as long again."""

    def __init__(self) -> None:
        self._failing_since: float | None = None
        self._last_failure = self._open_until = 0.0
        self._cause = ""

    @contextmanager
    def request(self) -> Iterator[Callable[[httpx.Response], httpx.Response]]:
        """Around one try of a request. Pass its response through the function that is yielded."""
        began = time.monotonic()
        if began < self._open_until:
            raise Outage(self._cause)

        def observe(response: httpx.Response) -> httpx.Response:
            if response.status_code in _UNAVAILABLE:
                self._fail(began, _describe_answer(response))
            else:
                self._failing_since = None
            return response

        try:
            yield observe
        except httpx.TransportError as error:
            if not isinstance(error, Outage):
                self._fail(began, describe(error))
            raise

    def _fail(self, began: float, cause: str) -> None:
        # After a long silence, this may be another outage, which gets its own retries.
        if self._failing_since is None or began - self._last_failure > 3 * PATIENCE_SECONDS:
            self._failing_since = began
        self._last_failure, self._cause = time.monotonic(), cause
        if self._last_failure - self._failing_since >= PATIENCE_SECONDS:
            self._open_until = self._last_failure + PATIENCE_SECONDS
            raise Outage(cause)


@contextmanager
def client_without_retries(seconds: float) -> Iterator[SyncPrefectClient]:
    with (
        internals.client_settings(max_retries=0),
        get_client(sync_client=True, httpx_settings={"timeout": seconds}) as client,
    ):
        yield client


@contextmanager
def bounded() -> Iterator[None]:
    """Within the block an outage soon ends Prefect's retries, and afterwards holds up no exit."""
    limiter = RetryLimiter()
    with internals.around_requests(limiter.request):
        try:
            yield
        finally:
            flush()


def flush() -> None:
    """Send the events and logs that are left, for as long as the server takes them."""
    deadline = time.monotonic() + _FLUSH_SECONDS
    while not internals.flush_events_and_logs(seconds=2):
        if time.monotonic() > deadline or not _is_up():
            internals.abandon_events_and_logs()
            return


def _is_up() -> bool:
    try:
        with client_without_retries(seconds=5) as client:
            client.read_flows(limit=1)
    except httpx.HTTPError:
        return False
    return True


@contextmanager
def flow_run(has_ended: Callable[[], bool]) -> Iterator[None]:
    """Around the call of a flow. Once its work has ended, Prefect cannot change the outcome."""
    try:
        yield
    except Exception as error:
        # Prefect reports an interruption to its server, and may raise that failure in its place.
        if any(isinstance(each, KeyboardInterrupt | TerminationSignal) for each in _chain(error)):
            raise KeyboardInterrupt from None
        if not has_ended():
            raise ServiceError(f"Prefect could not run the flow: {describe(error)}") from error
        if isinstance(error, httpx.HTTPError):
            logger.warning(
                f"Prefect may still show this as running, though the store has its end: "
                f"{describe(error)}"
            )


def describe(error: BaseException) -> str:
    """What went wrong with a request, in the server's own words where it gave any."""
    for each in _chain(error):
        if isinstance(each, Outage):
            return str(each)
        if isinstance(each, httpx.HTTPStatusError):
            return _describe_answer(each.response)
        if isinstance(each, httpx.HTTPError):
            return f"{type(each).__name__}: {each}".removesuffix(": ")
    return f"{type(error).__name__}: {error}"


def _describe_answer(response: httpx.Response) -> str:
    said = " ".join(response.text.split())[:300]
    return f"it answered {response.status_code} {response.reason_phrase} {said}".strip()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
