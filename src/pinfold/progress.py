"""A progress bar on standard error, and counts in words."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pinfold.log import logger

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def meter(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count done. Shows a bar on a terminal, else log lines."""
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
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
            logger.info(f"{label}: {done:,} of {total:,}")

    yield line


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
