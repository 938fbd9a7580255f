"""`pinfold runs` and `show`: list and total runs, and inspect one run or one of its items."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.terminal import compact_json, local_time, one_line
from pinfold.errors import UsageError
from pinfold.progress import counted
from pinfold.report.formatting import money, percent, step_notes, usage_cost

if TYPE_CHECKING:
    from pinfold.history.listing import ListedRun
    from pinfold.history.queries import ItemHistory, RunDetails, RunSummary
    from pinfold.history.shares import FieldShares, RunShares
    from pinfold.history.totals import Total
    from pinfold.records.recording import Call
    from pinfold.records.runs import StepSummary

_MOST_RELATIVES = 20
_MOST_VALUES = 10
_NO_RUN_YET = "There is no run yet. Start one: pinfold run"


@command()
def runs(
    limit: Annotated[int, Option(min=1, help="How many to list.")] = 20,
    flow: Annotated[str | None, Option(metavar="NAME", help="Only this flow's.")] = None,
    channel: Annotated[str | None, Option(metavar="NAME", help="Only this channel's.")] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="A day, a time, or an age such as 12h or 7d.")
    ] = None,
    item: Annotated[
        str | None, Option(metavar="ID", help="Those that had this item, and what handled it.")
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="KEYS", help="Total the cost by any of day,month,flow,channel,kind."),
    ] = None,
) -> Output:
    """List runs, newest first, or total their cost."""
    from pinfold.history import totals
    from pinfold.history.listing import list_runs
    from pinfold.history.run_filter import RunFilter, parse_since

    if item and by:
        raise UsageError("--by totals whole runs; for one item's cost: pinfold show RUN --item ID")
    only, keys = RunFilter(flow, channel, parse_since(since)), by and totals.parse_keys(by)
    store = options.open_store()
    found = list_runs(store, limit, only, item)
    if keys:
        spent = totals.totals(store, keys, only)
        return Output({"runs": found, "totals": spent}, lambda: _print_totals(keys, spent))

    def render() -> None:
        if not found:
            which = "No such run" if only != RunFilter() else "No run"
            none = "No run matches." if only != RunFilter() else _NO_RUN_YET
            terminal.line(f'{which} had an item "{item}" in its input.' if item else none)
        elif item:
            _print_item_versions(item, found)
        else:
            header = ["run", "started", "flow", "status", "accepted", "bundle", ""]
            terminal.table(header, map(_run_row, found))
        if len(found) == limit:
            terminal.line(f"These are the newest {limit:,}. For any others, raise --limit.")

    return Output({"runs": found}, render)


def _run_row(run: "RunSummary") -> list[str]:
    total = run.counts.total if run.has_results and not run.waiting else run.input.items
    known = run.ended_at and (run.has_results or not run.waiting)
    accepted = f"{run.counts.accepted if known else '?'}/{total}"
    started, tags = local_time(run.started_at), " ".join(_tags(run))
    return [run.run_id, started, run.flow, run.status, accepted, run.bundle_id[:12], tags]


def _tags(run: "RunSummary") -> list[str]:
    purpose = "restate" if run.restates else run.purpose
    kind = purpose if purpose != "run" else None if run.actions else "no-actions"
    marks = [run.channel, "dirty" if run.dirty else None, kind, "undone" if run.undone else None]
    needs = run.waiting.needs.items() if run.waiting else ()
    return [*filter(None, marks), *(f"{kind}:{items:,}" for kind, items in needs)]


def _print_item_versions(item: str, found: "list[ListedRun]") -> None:
    terminal.line(f"Item {item}")
    for run in found:
        assert run.item
        terminal.heading(f"Run {run.run_id} of {', '.join([run.flow, *_tags(run)])}")
        facts = {
            "started": f"{local_time(run.started_at)} by {run.started_by}",
            "status": run.item.status or f"no result; the run's status is {run.status}",
            "bundle": format_origin(run),
            "steps": ", ".join(run.item.steps),
            "answered by": ", ".join(run.item.models),
        }
        for kind in "prompt", "index", "model":
            files = (each for each in run.item.artifacts if each.kind == kind)
            facts[kind] = ", ".join(f"{each.name} {each.sha256[:12]}" for each in files)
        terminal.table(None, (pair for pair in facts.items() if pair[1]))
    command = f"pinfold show {found[0].run_id[:8]} --item {shlex.quote(item)}"
    terminal.next_steps((command, "its calls and outputs, step by step"))


def _print_totals(keys: list[str], totals: "list[Total]") -> None:
    if not totals:
        terminal.line("No run, eval or experiment matches.")
        return

    def row(labels: list[str], some: "list[Total]") -> list[str]:
        names = "runs", "evals", "experiments", "model_calls"
        counts = [f"{sum(getattr(each, name) for each in some):,}" for name in names]
        known = sum(each.known_cost for each in some)
        if all(each.cost is not None and not each.unfinished for each in some):
            return [*labels, *counts, money(known)]
        return [*labels, *counts, f"at least {money(known)}" if known else "unknown"]

    rows = [row([getattr(each, key) or "(none)" for key in keys], [each]) for each in totals]
    if len(rows) > 1:
        rows.append(row(["total", *[""] * (len(keys) - 1)], totals))
    terminal.table([*keys, "runs", "evals", "experiments", "model calls", "cost"], rows)
    terminal.line()
    if any(each.cost is None for each in totals):
        terminal.line("The cost of some calls is unknown, as where a model has no price.")
    if unfinished := sum(each.unfinished for each in totals):
        which = counted(unfinished, "run")
        terminal.line(f"The last calls of {which}, cut short or still going, may be missing.")
    terminal.line("Runs that pinfold gc has deleted are not counted.")


@command()
def show(
    run: options.RunArg = "latest",
    item: Annotated[
        str | None, Option(metavar="ID", help="One item's steps; if empty, the flow's own calls.")
    ] = None,
    guarantees: Annotated[
        bool, Option("--guarantees", help="What the run's bundle can never emit or do.")
    ] = False,
) -> Output:
    """Show exactly what a run used and did."""
    from pinfold.history import queries, shares

    found = options.find_run(run)
    details = queries.run_details(found)
    if guarantees:
        rules, computed = queries.run_guarantees(found)
        extra = {"guarantees": rules, "output_guarantees": computed}
        return Output(details, lambda: _print_rules(details, rules, computed), extra=extra)
    if item is not None:
        history = queries.item_history(found, item)
        return Output(details, lambda: _print_item(details, history), extra={"item": history})
    recent = shares.with_earlier(found)
    return Output(details, lambda: _print_details(details, recent), extra={"shares": recent})


def format_origin(run: "RunSummary") -> str:
    commit = f"commit {run.commit[:12]}" if run.commit else "no commit"
    channel = f", from the channel {run.channel}" if run.channel else ""
    return f"{run.bundle_id[:12]}, {commit}{', dirty' if run.dirty else ''}{channel}"


def print_status(run: "RunSummary") -> None:
    counts = run.counts if run.input.items or run.counts.total else "no items to process"
    terminal.line(f"Run {run.run_id} ", run.status, f": {counts}" if run.has_results else "")
    terminal.indented(run.reason or "")
    if skipped := run.input.skipped:
        terminal.indented(f"{counted(skipped, 'item')} skipped as unchanged")
    if run.input.from_run:
        terminal.indented(f"its input is the results of run {run.input.from_run}")
    if run.unrecorded_connections:
        made = counted(run.unrecorded_connections, "unrecorded connection")
        terminal.indented(f"{made}, which a replay will refuse")


def _print_details(run: "RunDetails", recent: "list[RunShares]") -> None:
    print_status(run)
    terminal.line()
    env, attempt = run.environment, f", attempt {run.attempt}" if run.attempt > 1 else ""
    borrows = run.has_results and (run.restates or run.purpose == "fork")
    borrowed = ", with the calls that it reused" if borrows else ""
    facts = {
        "flow": run.flow + ("" if run.actions else ", with actions off"),
        "bundle": format_origin(run),
        run.purpose + " of": run.parent,
        "restates": run.restates and run.restates.run_id,
        "input": f"{run.input.source}, {run.input.items:,} items, {run.input.sha256[:12]}",
        "started": f"{local_time(run.started_at)} by {run.started_by}{attempt}",
        "took": run.ended_at and f"{(run.ended_at - run.started_at).total_seconds():.1f} s",
        "used": run.usage and terminal.format_usage(run.usage) + borrowed,
        "ran on": f"Python {env.python} with {len(env.distributions)} packages, {env.platform}",
        "prefect": run.prefect_run_id,
        "undone": run.undone and f"some or all actions; see: pinfold undo {run.run_id[:8]}",
    }
    terminal.table(None, (pair for pair in facts.items() if pair[1]))
    if run.steps:
        terminal.heading("Steps")
        header = ["step", "accepted", "rejected", "errored", "cost", "asked", "answered"]
        terminal.table(header, map(_step_row, run.steps))
        terminal.indented("\n".join(step_notes(run.steps)))
    catches = [
        [step.name, rule, f"{caught:,} of {total:,}", f"{caught / total:.1%}"]
        for step in run.steps
        if (total := step.counts.total)
        for rule, caught in step.catches.items()
    ]
    if catches:
        terminal.heading("Catches by rule, repaired or not")
        terminal.table(["step", "rule", "items", "rate"], catches)
    for field in recent[-1].fields if recent else ():
        _print_shares(field, recent)
    terminal.heading("Artifacts")
    rows = ([file.kind, file.name, file.md5, file.sha256[:12]] for file in run.artifacts)
    terminal.table(["kind", "name", "md5", "sha256"], rows)


def _print_shares(field: "FieldShares", recent: "list[RunShares]") -> None:
    """A column for each run, oldest first. `field` is that of the last."""
    from pinfold.history.shares import most_notable

    columns = [(run, found) for run in recent if (found := run.of(field.key))]
    values = most_notable([found for _, found in columns])
    terminal.heading(f"Shares of {field.key}" + (", after earlier runs" if columns[1:] else ""))
    rows = [["(bundle)", *(run.bundle_id[:8] for run, _ in columns)]] if columns[1:] else []
    rows += [["(outputs)", *(f"{found.outputs:,}" for _, found in columns)]]
    rows += [
        [one_line(value, 60), *(percent(found.share(value)) for _, found in columns)]
        for value in values[:_MOST_VALUES]
    ]
    header = ["value", *(f"run {run.run_id[:8]}" for run, _ in columns[:-1]), "this run"]
    terminal.table(header, rows, len(rows) + len(values[_MOST_VALUES:]))


def _step_row(step: "StepSummary") -> list[object]:
    cost = usage_cost(step.usage) if step.asked else ""
    return [step.name, *dict(step.counts).values(), cost, step.asked, ", ".join(step.answered_by)]


def _print_rules(
    run: "RunSummary", by_agent: dict[str, list[str]], by_policy: dict[str, list[str]]
) -> None:
    terminal.line(f"Whatever its models say, bundle {run.bundle_id[:12]} guarantees this.")
    titled = {f"Agent {name}": each for name, each in by_agent.items()}
    titled |= {f"An output computed under the policy {name}": x for name, x in by_policy.items()}
    for title, sentences in titled.items():
        terminal.heading(title)
        terminal.table(None, (["-", sentence] for sentence in sentences))


def _print_item(run: "RunSummary", history: "ItemHistory") -> None:
    terminal.line(f"Item {history.id} of run {run.run_id}")
    relatives = list(_relatives(history))
    facts = {
        "part of": history.parent,
        "member of": ", ".join(history.groups),
        "used": relatives and f"{terminal.format_usage(history.usage)}, with the items below",
    }
    terminal.table(None, (pair for pair in facts.items() if pair[1]))
    _print_steps(history, "Step ")
    # Where there are too many to read, those that went wrong are the ones to show.
    by_need = sorted(relatives, key=lambda pair: not pair[1].stopped)
    shown = {each.id for _, each in by_need[:_MOST_RELATIVES]}
    for kind, each in relatives:
        if each.id in shown:
            used = f": {terminal.format_usage(each.usage)}" if each.usage.model_calls else ""
            terminal.heading(f"{kind} {each.id}{used}")
            _print_steps(each, f"{each.id}, step ")
    unlisted = history.unlisted + sum(each.unlisted for _, each in relatives)
    if more := len(relatives) - len(shown) + unlisted:
        terminal.line()
        terminal.line(f"… and {more:,} more; see any with: pinfold show {run.run_id[:8]} --item ID")


def _relatives(history: "ItemHistory") -> "Iterator[tuple[str, ItemHistory]]":
    kinds = {"Part": history.parts, "Member": history.members, "Left out": history.left_out}
    for kind, found in kinds.items():
        for each in found:
            yield kind, each
            yield from _relatives(each)


def _print_steps(history: "ItemHistory", title: str) -> None:
    for step in history.steps:
        terminal.heading(f"{title}{step.step}")
        for call in step.calls:
            _print_call(call)
        if (outcome := step.outcome) is None:
            terminal.line("  The run stopped before this step did.")
            continue
        for refusal in outcome.refusals:
            terminal.indented(f"refused: {one_line(refusal.text)}")
            for each in refusal.violations:
                terminal.indented(f"{each.rule}: {each.message}", 4)
        for fix in outcome.corrections:
            change = f"{compact_json(fix.claimed)} to {compact_json(fix.derived)}"
            terminal.indented(f"{fix.check} corrected {fix.field} from {change}")
        rules = ", ".join(dict.fromkeys(each.rule for each in outcome.violations))
        text = outcome.failure.message if outcome.failure else rules or compact_json(outcome.output)
        terminal.line("  ", outcome.status, "" if text == "null" else f": {text}")


def _print_call(call: "Call") -> None:
    from pinfold.report.calls import passages

    terminal.line(f"  {call.kind} {call.name} ({call.seconds:.2f} s)")
    for each in passages(call):
        in_full = call.kind == "model" or each.kind == "failed"
        most = 90 if each.label == "document" else 400
        text = each.text if in_full else one_line(each.text, most)
        note = f"{each.aside}: " if each.aside and each.label != "reply" else ""
        for number, line in enumerate(f"{note}{text}".strip().splitlines() or [""]):
            terminal.indented(f"{'' if number else each.label:>9} | {line}")
