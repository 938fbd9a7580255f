"""Every use of Prefect's private or undocumented API. pyproject.toml bounds the version for it."""

import asyncio
import functools
import logging
import os
import pickle
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import cloudpickle
import prefect
from httpx import Response
from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient
from prefect.context import (
    FlowRunContext,
    SettingsContext,
    SyncClientContext,
    get_settings_context,
    hydrated_context,
    serialize_context,
)
from prefect.utilities.callables import parameter_schema
from prefect.utilities.timeout import timeout

from pinfold import log

P = ParamSpec("P")
T = TypeVar("T")

_HOOKS = ("completion", "failure", "cancellation", "crashed", "running")
_BUSY_PAUSES = (0.1, 0.2, 0.3, 0.4, 0.5)


def with_function(flow: prefect.Flow[..., Any], function: Callable[[], Any]) -> Any:
    """A copy of the flow that calls `function` in place of its own."""
    bound = flow.with_options()
    bound.fn = functools.wraps(flow.fn)(lambda *_, **__: function())
    return bound


def without_side_effects(flow: prefect.Flow[..., Any], **options: Any) -> Any:
    """A copy of the flow with no retry, time limit or hook. `with_options` cannot remove those."""
    plain = flow.with_options(retries=0, **options)
    plain.timeout_seconds = None
    remove_hooks(plain)
    return plain


def remove_hooks(flow: prefect.Flow[..., Any]) -> None:
    for event in _HOOKS:
        setattr(flow, f"on_{event}_hooks", [])


def move_time_limit(flow: prefect.Flow[..., Any], function: Callable[P, T]) -> Callable[P, T]:
    """Take the flow's time limit off it, and put it on each call of the function."""
    seconds, flow.timeout_seconds = flow.timeout_seconds, None

    def limited(*args: P.args, **kwargs: P.kwargs) -> T:
        with timeout(seconds):
            return function(*args, **kwargs)

    return limited


def result_of(state: Any) -> Any:
    """The data of a state that a flow has returned. `State.result` refuses one that is paused."""
    return state.data.result


def _stand_in() -> None:
    """Stands for the project's flow in another process, which could not unpickle that."""


@contextmanager
def portable_context(**changes: Any) -> Iterator[None]:
    """The current flow run's context, in a form that can be sent to another process."""
    context = FlowRunContext.get()
    assert context
    flow = prefect.Flow(_stand_in, name=context.flow.name if context.flow else None)
    with context.model_copy(update={"flow": flow, **changes}):
        yield


def dump_context() -> bytes:
    return bytes(cloudpickle.dumps(serialize_context()))


@contextmanager
def restored_context(dumped: bytes) -> Iterator[None]:
    # Without a client context, each task would make a Prefect client of its own.
    # The sender has checked the server's version, and work goes on if that has since gone down.
    with (
        hydrated_context(pickle.loads(dumped)),
        client_settings(server_version_check_enabled=False),
        SyncClientContext.get_or_create(),
    ):
        yield


def detach_console_logs() -> None:
    """Take Prefect's own log lines off the terminal. They still reach its server.

    Its handler leaves the root logger, so a project's `logging` calls work as in plain Python.
    """
    import prefect.main  # It sets logging up, which must come first.

    if os.environ.get("PINFOLD_DEBUG"):
        return
    for name in ["", *logging.root.manager.loggerDict]:
        logger = logging.getLogger(name)
        for handler in [each for each in logger.handlers if each.name in ("console", "debug")]:
            logger.removeHandler(handler)
            if name:
                logger.addHandler(logging.NullHandler())
    for name in "EventsWorker", "APILogWorker":  # These log under their classes' bare names.
        logging.getLogger(name).addHandler(logging.NullHandler())
    if (logger := logging.getLogger("prefect")).propagate:
        # What a project says through `get_run_logger` is shown too.
        own, shown = Path(prefect.__file__).parent, log.StderrHandler()
        shown.addFilter(lambda record: not Path(record.pathname).is_relative_to(own))
        logger.addHandler(shown)
        logger.propagate = False


@functools.cache
def redact_outgoing() -> None:
    """Take secrets out of Prefect's states, logs and spans, which quote a task's exception."""
    from prefect.client.schemas.objects import State
    from prefect.logging.handlers import APILogHandler, PrefectConsoleHandler
    from prefect.telemetry.run_telemetry import RunTelemetry

    make_state = State.__init__

    def init(self: State[Any], /, **fields: Any) -> None:
        if isinstance(message := fields.get("message"), str):
            fields["message"] = log.scrub(message)
        make_state(self, **fields)

    def format_log(self: logging.Handler, record: logging.LogRecord) -> str:
        return log.scrub(logging.Handler.format(self, record))

    def record_exception(self: RunTelemetry, exc: BaseException) -> None:
        if self.span:
            stack = "".join(traceback.format_exception(exc))
            said = {"exception.message": str(exc), "exception.stacktrace": stack}
            self.span.record_exception(exc, {key: log.scrub(text) for key, text in said.items()})

    for owner, name, method in [
        (State, "__init__", init),
        (APILogHandler, "format", format_log),
        (PrefectConsoleHandler, "format", format_log),
        (RunTelemetry, "record_exception", record_exception),
    ]:
        setattr(owner, name, method)


@contextmanager
def client_settings(**changes: object) -> Iterator[None]:
    """Change the client's settings. `temporary_settings` would read every source of them anew."""
    context = get_settings_context()
    client = context.settings.client.model_copy(update=changes)
    settings = context.settings.model_copy(update={"client": client})
    with SettingsContext(profile=context.profile, settings=settings):
        yield


def _database_is_busy(response: Response) -> bool:
    """Whether Prefect itself answered 503, as it does at once while another request writes."""
    return response.status_code == 503 and '"exception_message"' in response.text


@contextmanager
def around_requests(
    each_try: Callable[[], AbstractContextManager[Callable[[Response], Response]]],
) -> Iterator[None]:
    """Wrap every try of every request, by any of this process's Prefect clients.

    A busy SQLite is free for moments only, which Prefect's few retries can all miss. So a request
    that meets one is tried again several times before each of those.
    """

    def wrap(send: Callable[..., Response]) -> Callable[..., Response]:
        def wrapped(*args: Any, **kwargs: Any) -> Response:
            for pause in (0, *_BUSY_PAUSES):
                time.sleep(pause)
                with each_try() as observe:
                    if not _database_is_busy(response := observe(send(*args, **kwargs))):
                        break
            return response

        return wrapped

    def wrap_async(send: Callable[..., Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:
        async def wrapped(*args: Any, **kwargs: Any) -> Response:
            for pause in (0, *_BUSY_PAUSES):
                await asyncio.sleep(pause)
                with each_try() as observe:
                    if not _database_is_busy(response := observe(await send(*args, **kwargs))):
                        break
            return response

        return wrapped

    def patch(stack: ExitStack, client: Any, wrapper: Callable[[Any], Any]) -> None:
        retrying = client._send_with_retry
        stack.callback(setattr, client, "_send_with_retry", retrying)
        client._send_with_retry = lambda self, send, **rest: retrying(
            self, send=wrapper(send), **rest
        )

    with ExitStack() as stack:
        patch(stack, PrefectHttpxSyncClient, wrap)
        patch(stack, PrefectHttpxAsyncClient, wrap_async)
        yield


def _senders() -> list[Any]:
    """The background services that still have events or logs to send, or may get some."""
    from prefect._internal.concurrency.services import _active_services
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    ours = (s for s in list(_active_services) if isinstance(s, EventsWorker | APILogWorker))
    return [each for each in ours if each._done_event and not each._done_event.is_set()]


def flush_events_and_logs(seconds: float) -> bool:
    """Whether all were sent in that time."""
    return not wait([each._drain() for each in _senders()], timeout=seconds).not_done


def abandon_events_and_logs() -> None:
    """Mark the services as done, since Prefect would wait for them at exit with no time limit."""
    for each in _senders():
        each._loop.call_soon_threadsafe(each._done_event.set)


def pulls_in_engine() -> bool:
    """Whether this process runs the flow after its pull steps, as under a job's own `command`."""
    main = getattr(sys.modules["__main__"].__spec__, "name", None)
    return main in ("prefect.engine", "prefect.flow_engine")


def openapi_schema(function: Callable[..., Any]) -> dict[str, Any]:
    return parameter_schema(function).model_dump_for_openapi()


async def schedule_dates(
    schedule: Any, start: datetime, end: datetime, most: int
) -> list[datetime]:
    """The times of a client-side schedule, as the server computes them."""
    from prefect.server.schemas import schedules

    own = getattr(schedules, type(schedule).__name__)(**schedule.model_dump())
    return list(await own.get_dates(n=most, start=start, end=end))


def temporary_server_app() -> Any:
    from prefect.server.api.server import create_app

    return create_app(ephemeral=True, final=True)
