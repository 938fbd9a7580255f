"""`pinfold approve`: list the actions that wait for a person, and approve, deny or correct them."""

import shlex
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command, confirm
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.history.approvals import ApprovalReport, ApprovalRequest

_MOST_LISTED = 20


@command()
def approve(
    run: options.RunArg,
    item: Annotated[str | None, Option(metavar="ID", help="Decide on this item.")] = None,
    every: Annotated[bool, Option("--all", help="Decide on all that wait.")] = False,
    requests: Annotated[
        list[str] | None,
        Option("--request", metavar="ID", help="Decide on exactly what was listed. Repeatable."),
    ] = None,
    deny: Annotated[bool, Option("--deny", help="Reject the item, and take no action.")] = False,
    values: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=VALUE", help="Approve with this correction. Repeatable."),
    ] = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Why. It is stored.")] = None,
    yes: options.YesOpt = False,
) -> Output:
    """List, approve, deny or correct the actions that wait."""
    from pinfold.history import approvals

    named = item is not None or bool(requests)
    if (every and named) or (not (every or named) and (deny or values or reason)):
        raise UsageError("say what to decide on: --item ID, --request ID, or else --all")
    changes, found = _parse(values or []), options.find_run(run)
    if not (every or named):
        listing = approvals.list_requests(found)
        return Output(listing, lambda: _print_listing(listing, found.status))
    ballot = approvals.Ballot(
        found, approvals.DecisionRequest(item, frozenset(requests or ()), deny, changes, reason)
    )

    def print_plan(chosen: "list[ApprovalRequest]") -> None:
        _print_requests(chosen)
        corrected = f", with {' '.join(values)}" if values else ""
        terminal.line(f"\nTo {'deny' if deny else 'approve'}: {_counted(chosen)}{corrected}")

    # With an id, the person has seen just this. With no terminal, there is nobody to ask.
    asks = ballot.requests and not (yes or requests) and sys.stdin.isatty() and sys.stderr.isatty()
    if not confirm(not asks, print_plan, ballot.requests):
        return Output(approvals.list_requests(found)).unconfirmed()
    report = ballot.cast()
    output = Output(report, lambda: _print_decided(report))
    return output.failed(report.error) if report.error else output


def _parse(values: list[str]) -> dict[str, str]:
    from pinfold.history.edits import CommandLineValue

    pairs = [each.partition("=") for each in values]
    if not all(name and equals for name, equals, _ in pairs):
        raise UsageError("--set takes FIELD=VALUE, such as: --set amount=80")
    return {name: CommandLineValue(value) for name, _, value in pairs}


def _counted(requests: "list[ApprovalRequest]") -> str:
    return counted(len(requests), "request")


def _print_listing(report: "ApprovalReport", status: str) -> None:
    short = report.run_id[:8]
    if report.deadline is None:
        terminal.line(f"Run {report.run_id} waits for no person. Its status is ", status, ".")
        return
    until = terminal.local_time(report.deadline)
    if report.deadline <= datetime.now(UTC):
        terminal.line(f"Run {report.run_id} took decisions until {until}.")
        terminal.next_steps((f"pinfold run --resume {short}", "carry those out; the rest fail"))
        return
    terminal.line(f"Run {report.run_id} has {_counted(report.pending)} to decide, until {until}.")
    _print_requests(report.pending)
    steps = []
    if report.pending:
        first = report.pending[0]
        decide = f"pinfold approve {short} --request {first.request_id}"
        steps += [
            (f"pinfold show {short} --item {shlex.quote(first.item)}", "how it came about"),
            (decide, f"approve {first.item}, as shown"),
            (f"{decide} --set FIELD=VALUE", "correct it"),
            (f"{decide} --deny --reason TEXT", "deny it"),
        ]
    if decided := report.approved + report.denied:
        terminal.heading("DecidedItems")
        _print_decisions(decided)
        steps.append((f"pinfold run --resume {short}", "go on with what is decided"))
    if steps:
        terminal.next_steps(*steps)


def _print_requests(requests: "list[ApprovalRequest]") -> None:
    """Nothing is cut short, since a person answers for all of it."""
    for request in requests[:_MOST_LISTED]:
        terminal.heading(f"Item {_quoted(request.item)}, request {request.request_id}")
        terminal.table(None, ([f"  {label}", text] for label, text in _evidence(request)))
    if len(requests) > _MOST_LISTED:
        terminal.line(f"\n… and {len(requests) - _MOST_LISTED:,} more, which --json lists")


def _evidence(request: "ApprovalRequest") -> Iterator[tuple[str, str]]:
    for action in request.actions:
        yield "action", f"{action.name}, key {_quoted(action.key)}"
        yield from () if request.mapped else _fields("arguments", action.arguments)
    yield from (("held by", each) for each in request.reasons)
    yield from _fields("output", request.output)
    yield from _fields("item", request.fields)
    if earlier := request.decision:
        yield "earlier", f"{earlier} {terminal.one_line(earlier.changes)}"
    yield from (("gate refused", f"{each.rule}: {each.message}") for each in request.refused)


def _fields(root: str, value: Any) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict):
        yield root, _quoted(value)
        return
    for name, each in value.items():
        label = name if name.isidentifier() else _quoted(name)
        yield f"{root}.{label}", _quoted(each)


def _quoted(value: Any) -> str:
    """As JSON, with all that is invisible spelled out, so that no text can pass for another."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in terminal.compact_json(value))


def _print_decisions(requests: "list[ApprovalRequest]") -> None:
    def row(request: "ApprovalRequest") -> list[object]:
        assert request.decision
        values = {name: x for action in request.actions for name, x in action.arguments.items()}
        what = terminal.one_line(request.output if request.mapped else values, 60)
        said = [
            request.decision,
            terminal.one_line(request.decision.changes),
            request.decision.reason,
        ]
        names = ", ".join(each.name for each in request.actions)
        return [request.item, names, what, "; ".join(str(each) for each in said if each)]

    rows = map(row, requests[:_MOST_LISTED])
    terminal.table(["item", "action", "proposed", "decision"], rows, len(requests))


def _print_decided(report: "ApprovalReport") -> None:
    short, counts = report.run_id[:8], f"{len(report.approved):,} approved, {len(report.denied):,}"
    terminal.line(f"Run {report.run_id}: {counts} denied, {len(report.pending):,} pending.")
    if decided := report.approved + report.denied:
        _print_decisions(decided)
    steps = [(f"pinfold approve {short}", "what is left")] if report.pending else []
    if report.goes_on:
        terminal.line("Its deployment goes on by itself.")
        steps.append((f"pinfold show {short}", "how far it has come"))
    else:
        steps.append((f"pinfold run --resume {short}", "go on, unless a deployment will"))
    terminal.next_steps(*steps)
