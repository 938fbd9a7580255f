"""Text and tables for a person. What comes from data is never markup or a control sequence."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pinfold.records.encoding import dumps
from pinfold.records.recording import Usage
from pinfold.report.figures import money

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 120
_FOLD_PAST = 24
_STYLES = {
    "green": {"accepted", "succeeded", "ok", "pass", "identical", "undone", "matters"},
    "yellow": {"rejected", "warning", "undecided", "running", "interrupted", "dirty"},
    "red": {"errored", "failed", "crashed", "fail", "diverged", "damaged", "missing", "harms"},
}


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _styled(value: object) -> Text:
    text = harmless("" if value is None else str(value))
    return Text(text, next((style for style, words in _STYLES.items() if text in words), ""))


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        if not self._console.is_terminal:
            self._console.width = max(self._console.width, _PIPE_WIDTH)

    def line(self, *parts: object) -> None:
        self._console.print(Text.assemble(*map(_styled, parts)), soft_wrap=True)

    def heading(self, text: str) -> None:
        self._console.print()
        self._console.print(Text(harmless(text), "bold"), soft_wrap=True)

    def block(self, text: str, indent: int = 2) -> None:
        for line in text.splitlines():
            self.line((" " * indent + line).rstrip())

    def diff(self, text: str) -> None:
        for line in harmless(text).splitlines():
            style = {"+": "green", "-": "red", "@": "dim"}.get(line[:1], "")
            self._console.print(Text(f"  {line}", style), soft_wrap=True)

    def table(self, header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
        """Long cells are folded and none is cut, so a narrow terminal may have to wrap lines."""
        table = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
        cells = [[_styled(cell) for cell in row] for row in rows]
        least = 0
        for number, column in enumerate(zip(*cells, strict=True)):
            title = _styled(header[number] if header else "")
            widest = max(cell.cell_len for cell in (title, *column))
            table.add_column(title, overflow="fold", no_wrap=widest <= _FOLD_PAST)
            least += min(widest, _FOLD_PAST) + 2
        for row in cells:
            table.add_row(*row)
        room = self._console.options.update_width(max(self._console.width, least - 2))
        for line in self._console.render_lines(table, room, pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            self._console.print(text, soft_wrap=True)

    def next(self, *commands: tuple[str, str]) -> None:
        self.heading("Next")
        width = max(len(each) for each, _ in commands)
        for each, purpose in commands:
            line = Text.assemble(f"  {harmless(each):{width}}", (f"  # {purpose}", "dim"))
            self._console.print(line, soft_wrap=True)


def brief(value: Any, most: int = 400) -> str:
    """A JSON value on one line."""
    if isinstance(value, dict):
        text = ", ".join(f"{key}: {brief(each, most)}" for key, each in value.items())
    else:
        text = " ".join(value.split()) if isinstance(value, str) else dumps(value)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def when(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def spent(usage: Usage) -> str:
    calls = f"{usage.model_calls:,} model call{'' if usage.model_calls == 1 else 's'}"
    cost = "price unknown" if usage.cost is None else money(usage.cost)
    return f"{calls}, {usage.tokens:,} tokens, {cost}"
