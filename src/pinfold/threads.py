"""Threads and the event loop: blocking code runs in the first, and model calls on the second."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_starting = threading.Lock()


def event_loop() -> asyncio.AbstractEventLoop:
    """The one loop of this process, so that all its tasks share connections."""
    with _starting:
        return _start_loop(os.getpid())


@cache
def _start_loop(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="pinfold", daemon=True).start()
    return loop


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Call it in a daemon thread, so that one that never returns cannot keep the process alive."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return future


async def to_thread(function: Callable[[], T]) -> T:
    """`asyncio.to_thread`, with a daemon thread and no limit on their number."""
    return await asyncio.wrap_future(in_thread(function))


def finished(future: Future[Any]) -> asyncio.Future[None]:
    """An awaitable for the end of `future`, even by an error. Cancelling it leaves `future` be."""
    done = Future[None]()
    done.set_running_or_notify_cancel()
    future.add_done_callback(lambda _: done.set_result(None))
    return asyncio.wrap_future(done)


async def result_of(future: Future[T]) -> T:
    """Await a future of another event loop, without cancelling it if the caller is cancelled."""
    await finished(future)
    return future.result()
