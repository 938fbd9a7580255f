"""`pinfold diagnose` and `watch`: find out why a run failed, and roll back a bad release."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import UNDECIDED, Output, command
from pinfold.errors import PinfoldError
from pinfold.progress import counted
from pinfold.report.formatting import percent, points

if TYPE_CHECKING:
    from pinfold.records.diagnoses import Diagnosis, MeasuredShift, ValueShift
    from pinfold.records.releases import Release
    from pinfold.records.runs import Plan

_MOST_VALUES = 4
_UNCOUNTED = "the runs of this release lack that field, or it has too many values to count"


@command()
def diagnose(run: options.RunArg, env: options.EnvOpt = None) -> Output:
    """Retry a run's failed items, with no action, to find the cause."""
    from pinfold.experiments import diagnosis
    from pinfold.releases import lineage
    from pinfold.store import channels

    environment.choose(env)
    failed = options.find_run(run)
    plan = failed.plan
    history = channels.history(failed.folder.store, plan.flow, plan.channel or channels.DEFAULT)
    good = lineage.known_good_for(history, plan.bundle_id)
    found = diagnosis.diagnose(failed, good.bundle_id if good else None)

    def render() -> None:
        _print_diagnosis(found)
        terminal.next_steps(_next_step(found, plan, history[-1] if history else None))

    return Output(found, render, UNDECIDED if found.verdict == "undecided" else 0)


def _print_diagnosis(found: "Diagnosis") -> None:
    terminal.line(f"Run {found.run_id}: ", found.verdict, f", {found.finding}")
    trials = {
        f"failed items, on the run's bundle {found.bundle_id[:12]}": found.same,
        f"failed items, on the known-good {(found.known_good or '')[:12]}": found.good,
        "items that passed before, on the run's bundle": found.control,
    }
    for title, tried in trials.items():
        if tried.trials:
            terminal.indented(f"{title}: {tried.passed} of {tried.trials} passed")
            terminal.indented("\n".join(tried.reasons), 4)
    if found.shift:
        terminal.indented("\n".join(map(_describe_shift, found.shift.values[:_MOST_VALUES])))
    terminal.indented("\n".join(f"drifted: {each}" for each in found.drift))
    if rules := ", ".join(found.new_rules):
        terminal.indented(f"Only new rules catch them ({rules}), and they may be right.")
    if found.shift and found.verdict == "release" and found.shift.values[0].max_shift is None:
        terminal.indented("No max_shift holds for this, so a person must decide: pinfold rollback")


def _describe_shift(shift: "ValueShift") -> str:
    def share(hits: int, outputs: int) -> str:
        return f"{percent(hits / outputs)} of {outputs:,}"

    def measured(found: "MeasuredShift") -> str:
        low, high = map(points, found.interval)
        return (
            f"{points(found.estimate)} points ({low} to {high}) in {counted(found.pairs, 'pair')}"
        )

    many = f"any of {len(shift.values)} values that rose"
    value = terminal.one_line(shift.values[0], 60) if len(shift.values) == 1 else many
    before = f", and was {share(*shift.before)}" if shift.before[1] else ""
    lines = [f"{shift.step}.{shift.field} = {value}: {share(*shift.now)} in production{before}"]
    if shift.by_release.pairs:
        lines.append(f"  this bundle against the known-good one: {measured(shift.by_release)}")
    if shift.by_model:
        lines.append(f"  the known-good one against its recordings: {measured(shift.by_model)}")
    return "\n".join(lines)


def _next_step(found: "Diagnosis", plan: "Plan", live: "Release | None") -> tuple[str, str]:
    short = found.run_id[:8]
    if found.verdict == "release" and not found.new_rules:
        if live is None or live.bundle_id != plan.bundle_id:
            return f"pinfold diff {found.known_good or '':.12} {short}", "see what it changed"
        return f"pinfold rollback {plan.flow} --channel {live.channel}", "restore the good release"
    if not plan.input.read:
        return "pinfold backfill DEPLOYMENT --from TIME --until TIME", "once the cause is fixed"
    if found.verdict == "transient":
        return f"pinfold run --resume {short}", "try again what did not finish"
    if found.verdict == "environment":
        return f"pinfold run --resume {short}", "once the service or package is fixed"
    return f"pinfold show {short} --item ID", "see what happened to an item"


@command()
def watch(
    flow: options.FlowArg = None,
    channel: options.ChannelOpt = "production",
    undo: Annotated[bool, Option("--undo", help="Undo the bad runs' actions.")] = False,
    reprocess: Annotated[
        bool, Option("--reprocess", help="Restate the bad runs' items on the restored bundle.")
    ] = False,
) -> Output:
    """Check a channel's runs once, and roll back a release proved bad."""
    from pinfold.history import references
    from pinfold.releases import watcher

    store = options.open_store()
    name = references.flow_of_channel(store, flow, channel)
    seen = watcher.watch(store, name, channel, undo=undo, reprocess=reprocess)

    def render() -> None:
        for each in seen.diagnoses:
            _print_diagnosis(each)
        for name in seen.unwatched:
            terminal.line(f"{name} has a monitor and is not watched: {_UNCOUNTED}.")
        if seen.rollback:
            terminal.line(f"Rolled {channel} back to {seen.rollback.bundle_id[:12]}.")
        else:
            terminal.line(f"{channel} stays as it is.")
        for run in seen.recovered:
            if run.undone is not None:
                terminal.indented(f"undid {counted(run.undone, 'action')} of run {run.run_id}")
            if again := run.reprocessed_as:
                terminal.indented(f"ran the input of {run.run_id} again, as run {again}")

    found = {"diagnoses": seen.diagnoses, "rollback": seen.rollback, "mended": seen.recovered}
    output = Output(
        {"flow": name, "channel": channel, **found, "unwatched": seen.unwatched}, render
    )
    return output.failed(PinfoldError("\n".join(seen.errors))) if seen.errors else output
