"""Printing text and tables. What comes from data is never markup or a control sequence."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pinfold import credentials
from pinfold.progress import counted
from pinfold.report.formatting import (
    result_fields,
    truncate,
    unknown_calls,
    usage_cost,
    usage_tokens,
)

if TYPE_CHECKING:
    from pinfold.records.recording import Usage

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 120
_FOLD_PAST = 24
_STYLES = {
    "green": {"accepted", "succeeded", "ok", "pass", "identical", "undone", "matters"},
    "yellow": {"rejected", "warning", "undecided", "running", "waiting", "interrupted", "dirty"},
    "red": {"errored", "failed", "crashed", "fail", "diverged", "damaged", "missing", "harms"},
}


def escape(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], credentials.redact(text))


def _styled(value: object) -> tuple[str, str]:
    text = escape("" if value is None else str(value))
    return text, next((style for style, words in _STYLES.items() if text in words), "")


def _print(*spans: tuple[str, str]) -> None:
    from rich import console, text

    console.Console().print(text.Text.assemble(*spans), soft_wrap=True)


def line(*parts: object) -> None:
    """Print the parts on one line. A part that is a status or a verdict is coloured."""
    _print(*map(_styled, parts))


def heading(text: str) -> None:
    line()
    _print((escape(text), "bold"))


def indented(text: str, indent: int = 2) -> None:
    for each in text.splitlines():
        line((" " * indent + each).rstrip())


def diff(text: str) -> None:
    for each in escape(text).splitlines():
        _print((f"  {each}", {"+": "green", "-": "red", "@": "dim"}.get(each[:1], "")))


def table(header: Sequence[str] | None, rows: Iterable[Sequence[object]], total: int = 0) -> None:
    """Print a table, and how many of `total` rows it omits. Long cells are folded, never cut."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
    cells = [[Text(*_styled(cell)) for cell in row] for row in rows]
    least = 0
    for number, column in enumerate(zip(*cells, strict=True)):
        title = Text(*_styled(header[number] if header else ""))
        widest = max(cell.cell_len for cell in (title, *column))
        grid.add_column(title, overflow="fold", no_wrap=widest <= _FOLD_PAST)
        least += min(widest, _FOLD_PAST) + 2
    for row in cells:
        grid.add_row(*row)
    console = Console()
    width = max(console.width, least - 2, 0 if console.is_terminal else _PIPE_WIDTH)
    for segments in console.render_lines(grid, console.options.update_width(width), pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        console.print(text, soft_wrap=True)
    if total > len(cells):
        line(f"… and {total - len(cells):,} more")


def next_steps(*commands: tuple[str, str]) -> None:
    """Suggest commands, each with its purpose."""
    heading("Next")
    width = max(len(each) for each, _ in commands)
    for each, purpose in commands:
        _print((f"  {escape(each):{width}}", ""), (f"  # {purpose}", "dim"))


def compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def one_line(value: Any, most: int = 400) -> str:
    """Format a JSON value in at most `most` characters."""
    if isinstance(value, dict):
        return truncate(", ".join(f"{k}: {one_line(v, most)}" for k, v in value.items()), most)
    text = " ".join(value.split()) if isinstance(value, str) else compact_json(value)
    return truncate(text, most)


def local_time(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def format_usage(usage: "Usage") -> str:
    cost = usage_cost(usage) if usage.cost is not None or usage.known_cost else "cost unknown"
    text = f"{counted(usage.model_calls, 'model call')}, {usage_tokens(usage)}, {cost}"
    return "; ".join(filter(None, [text, unknown_calls(usage)]))


def format_result(result: dict[str, Any]) -> str:
    """Format the output, violations or error in a line of a results file."""
    if result["error"]:
        return one_line(result["error"])
    return "\n".join(f"{label}: {one_line(text)}" for label, text in result_fields(result))
