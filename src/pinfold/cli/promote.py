"""`pinfold promote`, `rollback` and `history`: move a channel, and list its moves."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.diff import print_changes
from pinfold.cli.eval import print_eval
from pinfold.errors import DamageError, PinfoldError, UsageError
from pinfold.log import logger
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.bundles.bundle import Bundle
    from pinfold.records.impacts import Impact
    from pinfold.records.releases import Release
    from pinfold.store import Store

_MOST_PLANNED = 20_000
"""A promotion replays no more items than this. `pinfold plan` has no such limit."""

ReasonOpt = Annotated[str | None, Option(help="Why. It is stored with the release.")]


@command()
def promote(
    flow: options.FlowArg = None,
    rev: options.RevOpt = None,
    origin: options.FromOpt = None,
    channel: options.ChannelOpt = "production",
    reason: ReasonOpt = None,
    force: Annotated[
        bool, Option("--force", help="Override any objection, and run no eval. Needs --reason.")
    ] = False,
    accept_shift: Annotated[
        list[str] | None,
        Option(metavar="FIELD", help="It is meant to move this output field: do not roll it back."),
    ] = None,
    env: options.EnvOpt = None,
) -> Output:
    """Release a bundle to a channel, once it has passed its eval."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.engine import planner
    from pinfold.history import references
    from pinfold.releases import moves, promotion
    from pinfold.store import channels

    if force and not (reason or "").strip():
        raise UsageError('--force is recorded, and needs a reason: --reason "why"')
    environment.choose(env)
    project, store = Project.find(), options.open_store()
    with cache.scratch() as scratch:
        if origin:
            flow = references.flow_of_channel(store, flow, origin)
        pinned = references.candidate(store, flow, rev, origin, scratch)
        bundle = pinned.bundle
        name = planner.choose_flow(flow, bundle.manifest.flows)
        history = channels.history(store, name, channel)
        live = history[-1].bundle_id if history else None
        unmoved = _unmoved(name, channel, bundle.id, live) | {"promoted": False}
        if live == bundle.id:
            message = f"Bundle {bundle.id[:12]} is live on {channel} already."
            return Output(unmoved, lambda: terminal.line(message))
        impact = None
        if live:
            _preview_changes(store, live, bundle, scratch / "live")
            impact = _preview_impact(store, history, bundle)
        verdict = partial(
            promotion.find_or_run_eval, store, project, name, pinned, print_eval, force=force
        )
        try:
            release = promotion.promote(
                store,
                name,
                channel,
                pinned,
                history,
                verdict,
                force=force,
                reason=reason,
                accepted_shifts=accept_shift or (),
            )
        except moves.MoveRefused as refusal:
            return Output(unmoved | {"plan": impact}).failed(refusal)
    tag = promotion.tag(project, release)

    def render() -> None:
        terminal.line(f"Release {release.number}: {channel} of {name} is now {bundle.id[:12]}")
        terminal.indented(_format_reasons(release))
        steps = [(f"git push origin {tag}", "keep the commit on the remote too")] if tag else []
        if impact and impact.affected:
            affected = counted(impact.affected, "affected item")
            steps.append((_restate_command(release), f"redo the {affected}"))
        if steps:
            terminal.next_steps(*steps)

    return Output(release, render, extra={"promoted": True, "tag": tag, "plan": impact})


def _restate_command(release: "Release") -> str:
    channel = "" if release.channel == "production" else f" --channel {release.channel}"
    return f"pinfold restate {release.flow}{channel}"


def _unmoved(flow: str, channel: str, bundle_id: str, previous: str | None) -> dict[str, object]:
    """The keys of a release that `--json` still has when no release is made."""
    return {"flow": flow, "channel": channel, "bundle_id": bundle_id, "previous": previous}


def _preview_changes(store: "Store", live: str, bundle: "Bundle", scratch: Path) -> None:
    from pinfold.bundles import diff, transfer

    try:
        before = transfer.materialise(store, live, scratch)
    except DamageError as error:
        # Damage to the live bundle must not stand in the way of its replacement.
        logger.warning(f"the changes cannot be shown: {error}")
        return
    logger.info(f"From {live[:12]} to {bundle.id[:12]}, this would change:")
    print_changes(diff.compare(before, bundle))


def _preview_impact(store: "Store", history: "list[Release]", bundle: "Bundle") -> "Impact | None":
    """It informs and never refuses, so nothing that goes wrong here stops a promotion."""
    from pinfold.experiments.impact import planning
    from pinfold.history.current_items import CurrentItems
    from pinfold.report import impact as wording

    try:
        impact = planning.stored_sample(store, history[-1], bundle.id)
        if impact:
            logger.info(f"Plan {impact.id[:8]} of {terminal.local_time(impact.at)} found:")
        else:
            items = CurrentItems(store, history, bundle.id, None, most=_MOST_PLANNED)
            if not len(items):
                return None
            impact = planning.plan(store, history[-1], bundle, items, causes=False).impact
    except PinfoldError as error:
        logger.warning(f"what it affects cannot be shown: {error}")
        return None
    sample = wording.sample_summary(impact.sample) if impact.sample else []
    terminal.line("\n".join([*wording.summary(impact), *sample, *impact.notes]))
    return impact


@command()
def rollback(
    flow: options.FlowArg = None,
    to: Annotated[
        str | None, Option(metavar="BUNDLE", help="A bundle id or release number.")
    ] = None,
    channel: options.ChannelOpt = "production",
    reason: ReasonOpt = None,
    force: Annotated[
        bool, Option("--force", help="Do not first check that its packages can be built here.")
    ] = False,
) -> Output:
    """Return a channel to its last known-good code and artifacts."""
    from pinfold.releases import moves, queries, rollback

    store = options.open_store()
    history = queries.channel_history(store, flow, channel)
    bad = history.releases[-1].bundle_id
    try:
        release = rollback.roll_back(store, history.releases, to=to, reason=reason, force=force)
    except moves.MoveRefused as refusal:
        return Output(_unmoved(history.flow, channel, bad, None)).failed(refusal)
    report = queries.rollback_report(store, release)

    def render() -> None:
        terminal.line(
            f"Release {release.number}: {channel} of {release.flow} is back on "
            f"{release.bundle_id[:12]}, from {bad[:12]}. The next run uses it."
        )
        if report.runs:
            terminal.heading(f"The newest runs made on {bad[:12]}, and how to undo and repeat each")
        for run in report.runs:
            terminal.line(f"{run.run_id}  {terminal.local_time(run.started_at)}  ", run.status)
            terminal.indented(f"{run.undo}\n{run.again}")
        if report.more_runs:
            terminal.line(f"It has older runs too. Find {bad[:12]} in: pinfold runs --limit 1000")
        if report.runs:
            terminal.next_steps((_restate_command(release), "redo only the items that it changed"))

    return Output(report, render)


@command()
def history(
    flow: options.FlowArg = None,
    channel: options.ChannelOpt = "production",
    at: Annotated[
        str | None, Option(metavar="TIME", help="Show what was live at this ISO 8601 time.")
    ] = None,
) -> Output:
    """List a channel's releases: who, when, why, and on what evidence."""
    from pinfold.releases.queries import channel_history

    moment = options.parse_at(at)
    found = channel_history(options.open_store(), flow, channel, moment)
    live = found.live

    def row(each: "Release") -> list[str]:
        number, at = f"{'→' if each == live else ' '} {each.number}", terminal.local_time(each.at)
        commit = (each.commit or "none")[:12]
        return [number, at, each.kind, each.bundle_id[:12], commit, each.by, _format_reasons(each)]

    def render() -> None:
        header = ["", "when", "move", "bundle", "commit", "by", "why"]
        terminal.table(header, map(row, reversed(found.releases)))
        if moment:
            was = f"release {live.number}, bundle {live.bundle_id[:12]}" if live else "nothing"
            terminal.line(f"Live at {terminal.local_time(moment)}: {was}")

    return Output(found, render)


def _format_reasons(release: "Release") -> str:
    evidence, reasons = release.evidence, [release.reason] if release.reason else []
    if evidence.eval_id and evidence.pass_rate is not None:
        reasons.append(f"eval: {evidence.verdict}, at {evidence.pass_rate:.0%}")
    if evidence.run_id:
        reasons.append(f"diagnosis of run {evidence.run_id[:8]}: {evidence.verdict}")
    if evidence.accepted_shifts:
        reasons.append(f"accepts a shift in {', '.join(evidence.accepted_shifts)}")
    if release.overrode:
        reasons.append(f"forced, although {' and '.join(release.overrode)}")
    return "; ".join(reasons)
