"""Telling the person who waits what is going on. All of it goes to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_SECONDS_BETWEEN_LINES = 10
_muted = ContextVar("muted", default=False)


def note(text: str) -> None:
    if not _muted.get():
        print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    note(f"warning: {text}")


@contextmanager
def muted() -> Iterator[None]:
    """For work that is a small part of something with a meter of its own."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


@contextmanager
def meter(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A function to call with how much is done: a bar on a terminal, else a line now and then."""
    if sys.stderr.isatty() and not _muted.get():
        from rich import console, progress

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    last = time.monotonic()

    def line(done: int) -> None:
        nonlocal last
        if done < total and time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            note(f"{label}: {done:,} of {total:,}")

    yield line


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
