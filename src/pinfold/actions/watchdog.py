"""A watchdog timer in the kernel, which kills this process unless it is put back in time.

No check before an effect can help a process that is paused just after the check. This does: the
kernel kills a paused process too, before it runs another instruction.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

_SIGEV_THREAD_ID, _TIMER_ABSTIME = 4, 1


class _SigEvent(ctypes.Structure):
    _fields_ = [
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_byte * 64),
    ]


def clock() -> float:
    """The timer's clock, which cannot be set or faked, and runs on in a suspended machine."""
    if sys.platform != "linux":
        return time.monotonic()
    _call("clock_gettime", time.CLOCK_BOOTTIME, moment := (ctypes.c_long * 2)())
    return float(moment[0] + moment[1] / 1e9)


@contextmanager
def armed() -> Iterator[Callable[[float], None]]:
    """Gives a function that sets the deadline, as a time of `clock`. Only Linux has the timer.

    It is not `signal.setitimer`, whose one timer Prefect uses, and whose signal can be caught.
    """
    if sys.platform != "linux":
        yield lambda deadline: None
        return
    timer = ctypes.c_void_p()
    event = _SigEvent(None, _fatal_signal(), _SIGEV_THREAD_ID, threading.get_native_id())
    _call("timer_create", time.CLOCK_BOOTTIME, ctypes.byref(event), ctypes.byref(timer))

    def kill_at(deadline: float) -> None:
        once_at = (ctypes.c_long * 4)(0, 0, int(deadline), int(deadline % 1 * 1e9))
        _call("timer_settime", timer, _TIMER_ABSTIME, once_at, None)

    try:
        yield kill_at
    finally:
        _call("timer_delete", timer)


def _fatal_signal() -> int:
    if os.getpid() != 1:
        return signal.SIGKILL
    # A container's first process is immune to that. It gets a handler that only exits.
    _librt().signal(number := signal.SIGRTMAX - 1, _librt()._exit)
    return number


def _call(name: str, *arguments: object) -> None:
    if getattr(_librt(), name)(*arguments):
        raise OSError(number := ctypes.get_errno(), f"{name}: {os.strerror(number)}")


@cache
def _librt() -> ctypes.PyDLL:
    return ctypes.PyDLL("librt.so.1", use_errno=True)
