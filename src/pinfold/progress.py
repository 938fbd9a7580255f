"""The progress line on standard error, and counts in words."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from pinfold import debugging
from pinfold.log import logger

_SECONDS_BETWEEN_LINES = 10


class _Meter:
    def __init__(self, total: int, details: Callable[[], list[str]]) -> None:
        self.done, self._total, self._details = 0, total, details
        self._began = time.monotonic()

    def advance(self, done: int) -> None:
        self.done = done

    def __str__(self) -> str:
        parts = [f"{self.done:,} of {self._total:,}"]
        if rate := self.done / (time.monotonic() - self._began):
            left = timedelta(seconds=round((self._total - self.done) / rate))
            parts += [f"{rate:,.{1 if rate >= 1 else 2}f}/s", f"{left} left"]
        return ", ".join(parts + self._details())


@contextmanager
def meter(
    label: str, total: int, details: Callable[[], list[str]] = list
) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count done. Shows a bar on a terminal, else log lines.

    Both go on while nothing finishes, so `details` is called from another thread.
    """
    state, ended = _Meter(total, details), threading.Event()
    if sys.stdin and sys.stdin.isatty():
        debugging.watch()
    if (
        sys.stderr.isatty()
        and logger.isEnabledFor(logging.INFO)
        and not debugging.reached_breakpoint()
    ):
        from rich import console, live, progress_bar, table, text

        def render() -> table.Table:
            line, bar = (
                table.Table.grid(padding=(0, 1)),
                progress_bar.ProgressBar(total, state.done, 12),
            )
            line.add_row(text.Text(label), bar, text.Text(str(state)))
            return line

        stderr = console.Console(stderr=True)
        with live.Live(console=stderr, transient=True, get_renderable=render) as display:
            debugging.on_breakpoint.add(display.stop)
            try:
                yield state.advance
            finally:
                debugging.on_breakpoint.discard(display.stop)
        return

    def log_lines() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LINES) and not debugging.reached_breakpoint():
            logger.info(f"{label}: {state}")

    threading.Thread(target=log_lines, daemon=True).start()
    try:
        yield state.advance
    finally:
        ended.set()


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"
