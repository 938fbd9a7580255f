"""`pinfold restate`: bring a channel's past items in line with its bundle."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command, confirm
from pinfold.errors import PinfoldError
from pinfold.progress import counted
from pinfold.report.formatting import money

if TYPE_CHECKING:
    from pinfold.releases.restate.report import ListedAction, RestateReport

_MOST_LISTED = 20


@command()
def restate(
    flow: options.FlowArg = None,
    channel: options.ChannelOpt = "production",
    since: options.RecentOpt = None,
    yes: options.YesOpt = False,
    undo: Annotated[
        bool, Option("--undo/--no-undo", help="Undo the actions whose arguments change.")
    ] = True,
    concurrency: options.ConcurrencyOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Redo the past items and actions that a release affects."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.flows import launcher
    from pinfold.history import references
    from pinfold.history.current_items import CurrentItems
    from pinfold.history.run_filter import parse_since
    from pinfold.prefect_api import server
    from pinfold.releases.restate.planning import RestatePlan
    from pinfold.releases.restate.restater import Restater
    from pinfold.store import channels

    environment.choose(env)
    moment, store = parse_since(since), options.open_store()
    name = references.flow_of_channel(store, flow, channel)
    releases = channels.history(store, name, channel)
    with cache.scratch() as scratch:
        pinned = references.of_release(store, Project.nearest(), releases[-1], scratch)
        environment.enter_bundle(pinned.bundle.root)
        store.probe()
        with server.connection() as ready:
            items = CurrentItems(store, releases, pinned.bundle.id, moment, unfinished=True)
            ready()
            plan = RestatePlan(store, releases, pinned, items, undoes=undo)
            if (report := plan.report).runs or (yes and report.left):
                if not confirm(yes, _print, report):
                    return Output(report, lambda: _print(report)).unconfirmed()
                if yes:
                    _print_plan(report)
                restater = Restater(plan, {"concurrency": concurrency})
                report = restater.apply(lambda job: launcher.run_live(job, ready))
    output = Output(report, lambda: _print(report))
    if not report.errors:
        return output
    error = PinfoldError("\n".join(report.errors))
    error.exit_status = report.exit_status
    return output.failed(error)


def _print(report: "RestateReport") -> None:
    (_print_outcome if report.applied else _print_plan)(report)


def _print_plan(report: "RestateReport") -> None:
    from pinfold.report.impact import calls

    older = ""
    if report.since and report.has_older:
        older = f" since {terminal.local_time(report.since)} (for older ones: --since)"
    terminal.line(
        f"Bundle {report.bundle_id[:12]} affects {report.affected:,} of the "
        f"{counted(report.items, 'item')} of {report.flow} on {report.channel}{older}."
    )
    if report.runs:
        terminal.line(f"Restating them takes {calls(report.live_calls, report.cost)}.")
        rows = ([x.restates, f"{x.items:,}", x.output] for x in report.runs[:_MOST_LISTED])
        terminal.table(["of run", "items to run", "writes"], rows, len(report.runs))
    _print_actions("To undo", report.to_undo)
    _print_actions("To undo if the new answer changes their arguments", report.may_undo)
    _print_actions("To take", report.to_take)
    if report.live_calls and report.takes_actions:
        terminal.line("An item that needs a new answer takes the actions which that leads to.")
    _print_rest(report)


def _print_outcome(report: "RestateReport") -> None:
    terminal.line(
        f"{len(report.changed_items):,} of the {counted(report.affected, 'affected item')} have "
        f"another result now. That took {counted(report.live_calls, 'model call')}, for "
        f"{money(report.cost)}, and undid {counted(len(report.undone), 'action')}."
    )
    listed = report.runs[:_MOST_LISTED]
    rows = ([x.run_id, x.status or "failed", x.restates, f"{x.items:,}", x.output] for x in listed)
    terminal.table(["run", "status", "restates", "items", "output"], rows, len(report.runs))
    for action, times in report.taken.items():
        terminal.indented(f"{action}: {times:,} taken")
    _print_actions("Still to undo", report.to_undo)
    _print_actions("Not in effect, and still to take", report.to_take)
    _print_rest(report)
    if report.errors:
        terminal.next_steps(("the same command again", "go on, and pay for no call twice"))


def _print_rest(report: "RestateReport") -> None:
    _print_actions("Irreversible, and so left in effect", report.irreversible)
    _print_actions("Left in effect", report.left)
    for run_id, file in report.stale_files.items():
        terminal.line("warning", f": {file}, of run {run_id}, is not rewritten, and may be wrong")
    for note in report.notes:
        terminal.line("warning", f": {note}")


def _print_actions(title: str, actions: "list[ListedAction]") -> None:
    if actions:
        terminal.heading(f"{title}: {counted(len(actions), 'action')}")
        rows = ([x.action, x.key, x.item, x.detail] for x in actions[:_MOST_LISTED])
        terminal.table(["action", "key", "item", ""], rows, len(actions))
