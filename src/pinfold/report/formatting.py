"""Formatting numbers, times and results. Every function here is also a template filter."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.records.recording import Usage
    from pinfold.records.runs import StepSummary


def utc_time(moment: datetime) -> str:
    """Format a time in UTC, since a report is read far from where it was made."""
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}"


def number(value: float) -> str:
    return f"{value:,.10g}"


def percent(share: float) -> str:
    """Format a share, never as 100% or 0% if it is only near them."""
    rounded = round(share * 100, 1)
    if 0 < share < 1 and rounded in (0, 100):
        return ">99.9%" if rounded else "<0.1%"
    return f"{rounded:g}%"


def points(difference: float) -> str:
    rounded = round(difference * 100)
    return f"{rounded:+}".replace("-", "\N{MINUS SIGN}") if rounded else "0"


def money(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:.4f}" if 0 < cost < 0.1 else f"${cost:,.2f}"


def usage_cost(usage: "Usage") -> str:
    """Format a cost, or as much of it as is known."""
    if usage.cost is None and usage.known_cost:
        return f"at least {money(usage.known_cost)}"
    return money(usage.cost)


def usage_tokens(usage: "Usage") -> str:
    """Format a count of tokens with its cached share, or as much of it as is known."""
    tokens = counted(usage.tokens, "token")
    if usage.calls_without_usage:
        tokens = f"at least {tokens}" if usage.tokens else "tokens unknown"
    cached = f" ({percent(usage.cached_share)} of input cached)" if usage.cached_share else ""
    return tokens + cached


def unknown_calls(usage: "Usage") -> str:
    """Say how many calls had no usage or no price. Empty where none did."""
    lacking = {"usage": usage.calls_without_usage, "price": usage.calls_without_price}
    return ", ".join(f"{counted(n, 'call')} with no {what}" for what, n in lacking.items() if n)


def fallback_notes(steps: "list[StepSummary]") -> list[str]:
    """Say which fallback answered on how many items of each step."""
    return [
        f"{step.name}: the fallback {name} answered on {items:,} of "
        + counted(step.counts.total, "item")
        for step in steps
        for name, items in step.fallbacks.items()
    ]


def action_notes(steps: "list[StepSummary]") -> list[str]:
    """Say for each action how often it was taken, and why not where it was not."""
    from pinfold.records.runs import action_counts

    notes = []
    for name, counts in action_counts(steps).items():
        elsewhere = ", ".join(
            f"{number:,} " + (f"on the channel {channel}" if channel else "with no channel")
            for channel, number in counts.done_on.items()
        )
        others = {
            "done before" + (f" ({elsewhere})" if elsewhere else ""): counts.done_before,
            "not taken, since actions are off": counts.off,
            "skipped for want of an output": counts.without_output,
        }
        parts = [f"{counts.taken:,} taken", *(f"{n:,} {what}" for what, n in others.items() if n)]
        notes.append(f"{name}: {', '.join(parts)}")
    return notes


def shape_notes(steps: "list[StepSummary]") -> list[str]:
    """Say what was tried again and at what cost, and what a join or a group went on without."""
    notes = []
    for step in steps:
        if found := step.escalation:
            cost = f", for {usage_cost(found.usage)}" if found.usage.model_calls else ""
            notes.append(f"{step.name}: {found.items:,} escalated{cost}; {found.rescued:,} rescued")
        if step.left_out:
            what = counted(step.left_out, "part" if step.kind == "join" else "item")
            notes.append(f"{step.name}: went on without {what}, not accepted")
    return notes


def step_notes(steps: "list[StepSummary]") -> list[str]:
    return [*fallback_notes(steps), *shape_notes(steps), *action_notes(steps)]


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.1f} h"


def file_size(size: int) -> str:
    if size < 1000:
        return counted(size, "byte")
    return f"{size / 1000:.1f} kB" if size < 999_950 else f"{size / 1_000_000:.1f} MB"


def money_tick(cost: float) -> str:
    """Format an axis label, which has few digits and needs all of them."""
    digits = number(cost)
    return f"${digits}0" if digits[-2:-1] == "." else f"${digits}"


def time_tick(seconds: float) -> str:
    return f"{number(seconds * 1000)} ms" if 0 < seconds < 1 else f"{number(seconds)} s"


def as_text(value: Any, indent: int | None = None) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, indent=indent, ensure_ascii=False)


def truncate(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def result_fields(result: dict[str, Any]) -> list[tuple[str, str]]:
    """List the error, violations or outputs in a line of a results file, as labels and values."""
    if result["error"]:
        return [("error", result["error"])]
    if result["violations"]:
        return [(each["rule"], each["message"]) for each in result["violations"]]
    outputs = [*result["earlier"].items(), (result["agent"], result["output"])]
    return [
        (name, as_text(value))
        for agent, output in outputs
        if output is not None
        for name, value in (output if isinstance(output, dict) else {agent: output}).items()
    ]


def result_details(result: dict[str, Any]) -> list[tuple[str, str]]:
    """List the `result_fields`, after the part that they are about if one stopped the item."""
    part = result.get("failed_part")
    return [("failed part", part), *result_fields(result)] if part else result_fields(result)
