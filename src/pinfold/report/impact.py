"""A plan in words and tables, which its page, its Markdown and the terminal share."""

import re
from collections.abc import Iterable, Sequence

from pinfold import credentials
from pinfold.history import plan_examples
from pinfold.history.cases import ResultLine
from pinfold.history.plan_examples import PlanExample
from pinfold.progress import counted
from pinfold.records.impacts import ChangeImpact, Estimate, ExpectedShift, Impact, ImpactSample
from pinfold.report.attachments import without_content
from pinfold.report.diff import side_by_side
from pinfold.report.formatting import as_text, money, percent, result_fields, truncate, utc_time
from pinfold.report.rendering import PageLinks, render
from pinfold.store import Store

CHANGE_COLUMNS = ["change", "items"]
SHIFT_COLUMNS = ["field", "value", "on record", "shift in points", "95% interval"]
EXAMPLE_COLUMNS = ["item", "input", "on record", "candidate"]
_PAGE_EXAMPLES = 200
_SHOWN_DOCUMENTS = 5


def scope(impact: Impact) -> str:
    older = f" since {utc_time(impact.since)} UTC" if impact.since and impact.has_older else ""
    return f"{counted(impact.runs, 'run')} of {impact.flow} on {impact.channel}{older}"


def summary(impact: Impact) -> list[str]:
    if not impact.items:
        since = " in that time" if impact.has_older else " yet"
        return [f"No run of {impact.flow} on {impact.channel} has results{since}."]
    share = f" ({percent(impact.affected / impact.items)})" if impact.affected else ""
    items = counted(impact.items, "item")
    lines = [f"{impact.affected:,} of {items} affected{share}, in {scope(impact)}."]
    if impact.affected:
        lines.append(f"Redoing them takes {calls(impact.live_calls, impact.cost)}.")
    if impact.known and impact.live_calls:
        lines.append(f"{impact.known:,} of them need no new call.")
    return lines


def calls(number: int, cost: float | None) -> str:
    if not number:
        return "no model call"
    price = "at an unknown cost" if cost is None else f"for about {money(cost)}"
    return f"about {counted(number, 'model call')}, {price}"


def sample_summary(sample: ImpactSample) -> list[str]:
    low, high = sample.changed.interval
    lines = [
        f"About {sample.changed.estimate:,.0f} of the {sample.of:,} change beyond the model's own "
        f"noise (95% interval: {int(low):,} to {-int(-high // 1):,}).",
        f"In a sample of {sample.size:,}, the candidate differs from the record on "
        f"{sample.candidate_differs:,}, and the current bundle on {sample.current_differs:,} "
        f"(compared: {', '.join(['status', *sample.fields])}).",
    ]
    before, after = sample.cost_before, sample.cost_after
    if before is None or after is None:
        return [*lines, "The change in cost is unknown, since a call had no price or usage."]
    change = f" ({after / before - 1:+.0%})" if before else ""
    return [*lines, f"Their cost goes from about {money(before)} to {money(after)}{change}."]


def change_rows(impact: Impact) -> list[list[str]]:
    rows = [[each.change, items_of(each)] for each in impact.changes]
    return rows + [["(only several changes together)", f"{impact.together:,}"]] * bool(
        impact.together
    )


def items_of(change: ChangeImpact) -> str:
    if change.items is None:
        return "not tried alone"
    top = list(change.documents.items())[:_SHOWN_DOCUMENTS]
    documents = ", ".join(f"{name.partition('#')[2]}: {items:,}" for name, items in top)
    more = ", …" * (len(change.documents) > len(top))
    return f"{change.items:,}" + (f" (by document, {documents}{more})" if top else "")


def shift_row(each: ExpectedShift) -> list[str]:
    return [each.field, each.value, percent(each.recorded), *_in_points(each.shift)]


def _in_points(shift: Estimate) -> tuple[str, str]:
    estimate, low, high = (f"{100 * each:+.1f}" for each in (shift.estimate, *shift.interval))
    return estimate, f"{low} to {high}"


def example_row(example: PlanExample, most: int = 120) -> list[str]:
    fields = {name: value for name, value in example.fields.items() if name != "id"}
    given = ", ".join(f"{name}: {as_text(each)}" for name, each in without_content(fields).items())
    cells = [given, _results(example.recorded), _results(example.candidate)]
    noise = " (the current bundle differs too)" * example.noise
    return [example.item + noise, *(truncate(" ".join(each.split()), most) for each in cells)]


def _results(lines: Sequence[ResultLine]) -> str:
    def described(line: ResultLine) -> str:
        status = "" if line["status"] == "accepted" else f"{line['status']}, "
        fields = result_fields(without_content(line))
        return status + ", ".join(f"{name}: {value}" for name, value in fields)

    return "; ".join(map(described, lines))


def impact_page(store: Store, impact: Impact, links: PageLinks) -> str:
    return render(
        "impact.html",
        links,
        record=impact,
        scope=scope(impact),
        sentences=sample_summary(impact.sample) if impact.sample else [],
        shifts=map(shift_row, impact.sample.shifts if impact.sample else ()),
        side_by_side=side_by_side,
        examples=plan_examples.examples(store, impact, _PAGE_EXAMPLES),
    )


def markdown(impact: Impact, examples: Sequence[PlanExample]) -> str:
    """For a pull request. All that comes from the project or its data is set as code."""
    move = f"{_code(impact.live[:12])} → {_code(impact.bundle_id[:12])}"
    parts = [f"### Pinfold plan: {move}", _escaped(" ".join(summary(impact)))]
    parts += (f"> {_code(note)}" for note in impact.notes)
    parts.append(_table(CHANGE_COLUMNS, change_rows(impact)))
    if sample := impact.sample:
        parts.append(_escaped(" ".join(sample_summary(sample))))
        parts.append(_table(SHIFT_COLUMNS, map(shift_row, sample.shifts[:20])))
        parts.append(_table(EXAMPLE_COLUMNS, map(example_row, examples)))
    parts.append(f"The whole plan: {_code(f'pinfold report {impact.id[:8]}')}")
    return credentials.redact("\n\n".join(filter(None, parts)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [[_code(cell).replace("|", r"\|") for cell in row] for row in rows]
    lines = [header, ["---"] * len(header), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _code(text: str) -> str:
    """A code span, in which no link, tag or @mention is live."""
    text = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{text}{space}{fence}" if text else ""


def _escaped(sentences: str) -> str:
    return re.sub(r"[\\`*_<\[$@]", lambda found: "\\" + found[0], sentences)
