"""Commands that give a verdict on a bundle, and move a channel on it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pinfold.cli.frame import Answer, FlowName, command, moment_of, the_store
from pinfold.cli.running import Concurrency, Rev
from pinfold.errors import DamageError, UsageError

if TYPE_CHECKING:
    from pinfold.bundles.bundle import Bundle
    from pinfold.cli.screen import Screen
    from pinfold.records.experiments import Eval
    from pinfold.records.releases import Release
    from pinfold.store import Store

_MOST_RUNS = 20

Cases = Annotated[str | None, typer.Option(metavar="FILE", help="Other cases than the suite's.")]
Channel = Annotated[str, typer.Option(metavar="NAME", help="Each flow has its own channels.")]
Reason = Annotated[str | None, typer.Option(help="Why, for the record.")]
Seed = Annotated[int | None, typer.Option(help="The default is a new one, which is recorded.")]


@command("eval")
def evaluate(
    flow: FlowName = None,
    rev: Rev = None,
    cases: Cases = None,
    against: Annotated[
        str | None, typer.Option(metavar="CHANNEL", help="Compare with this release, case by case.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    threshold: Annotated[float | None, typer.Option(help="Another than the suite's.")] = None,
    target: Annotated[float | None, typer.Option(help="Another than the suite's.")] = None,
    seed: Seed = None,
    concurrency: Concurrency = None,
) -> Answer:
    """Judge a bundle by its pass rate on the flow's suite, stopping once the evidence decides."""
    from pinfold import cache, files
    from pinfold.bundles.project import Project
    from pinfold.cli import eval_views
    from pinfold.engine import planner
    from pinfold.experiments.evals import evaluation, suites
    from pinfold.experiments.evals import junit as junit_xml
    from pinfold.history import references

    if against and (threshold, target) != (None, None):
        raise UsageError("--against judges by the suite's margin; drop --threshold and --target")
    if junit:
        files.check_writable(junit)
    project, store = Project.find(), the_store()
    with cache.scratch() as scratch:
        pinned = planner.pin(project, rev, scratch)
        flow = planner.choose_flow(flow, pinned.bundle.manifest.flows)
        release = (
            references.from_channel(store, project, flow, against, scratch / "a")
            if against
            else None
        )
        bundles = [each.bundle for each in (pinned, release) if each]
        overrides = {"cases": cases, "threshold": threshold, "target": target}
        judge = suites.load(project, store, flow, bundles, scratch, overrides)
        compared = release.bundle.id if release else None
        earlier = evaluation.on_this_suite(store, flow, pinned.bundle.id, judge, compared)
        settings = planner.settings_of(project, flow, {"concurrency": concurrency})
        record = evaluation.evaluate(
            store, flow, pinned, judge, settings, scratch, against=release, seed=seed
        )
    if junit:
        junit_xml.write(record, junit)
    document = eval_views.document(record, earlier)
    document["outlook"] = asdict(evaluation.outlook(judge, comparing=bool(against)))
    return Answer(
        document, lambda screen: eval_views.show(screen, record, earlier), record.exit_status
    )


@command()
def promote(
    flow: FlowName = None,
    rev: Rev = None,
    channel: Channel = "production",
    reason: Reason = None,
    force: Annotated[
        bool, typer.Option("--force", help="Set objections aside, and run no eval. Needs --reason.")
    ] = False,
) -> Answer:
    """Release a bundle to a channel, once it has passed its eval."""
    from pinfold import cache
    from pinfold.bundles.project import Project
    from pinfold.cli import eval_views
    from pinfold.cli.screen import Screen
    from pinfold.engine import planner
    from pinfold.releases import moves, promotion
    from pinfold.store import channels

    if force and not (reason or "").strip():
        raise UsageError('--force is recorded, and needs a reason: --reason "why"')
    project, store = Project.find(), the_store()
    with cache.scratch() as scratch:
        pinned = planner.pin(project, rev, scratch)
        bundle = pinned.bundle
        name = planner.choose_flow(flow, bundle.manifest.flows)
        history = channels.history(store, name, channel)
        live = history[-1].bundle_id if history else None
        document: dict[str, Any] = {"flow": name, "channel": channel, "bundle_id": bundle.id}
        document |= {"previous": live, "promoted": False}
        if live == bundle.id:
            said = f"Bundle {bundle.id[:12]} is live on {channel} already."
            return Answer(document, lambda screen: screen.line(said))
        if live:
            _show_changes(store, live, bundle, scratch / "live")

        def verdict() -> "Eval | None":
            shown = partial(eval_views.show, Screen())
            return promotion.verdict(store, project, name, pinned, scratch, shown, force=force)

        try:
            release = promotion.promote(
                store, name, channel, pinned, history, verdict, force=force, reason=reason
            )
        except moves.Refused as refusal:
            return Answer.refusal(document, refusal)
    tag = promotion.tag(project, release)

    def show(screen: "Screen") -> None:
        screen.line(f"Release {release.number}: {channel} of {name} is now {bundle.id[:12]}")
        screen.block(eval_views.grounds(release))
        if tag:
            screen.next((f"git push origin {tag}", "keep the commit on the remote too"))

    return Answer(document | release_document(release) | {"promoted": True, "tag": tag}, show)


def _show_changes(store: "Store", live: str, bundle: "Bundle", scratch: Path) -> None:
    """Damage to the live bundle must not stand in the way of its replacement."""
    from pinfold.bundles import diff, transfer
    from pinfold.cli import diff_views
    from pinfold.cli.screen import Screen
    from pinfold.log import logger

    try:
        before = transfer.materialise(store, live, scratch)
    except DamageError as error:
        logger.warning(f"the changes cannot be shown: {error}")
        return
    logger.info(f"From {live[:12]} to {bundle.id[:12]}, this would change:")
    diff_views.changes(Screen(), diff.compare(before, bundle))


def release_document(release: "Release") -> dict[str, Any]:
    return release.model_dump(mode="json", exclude={"format", "writer"})


@command()
def rollback(
    flow: FlowName = None,
    to: Annotated[
        str | None, typer.Option(metavar="BUNDLE", help="A bundle id or release number.")
    ] = None,
    channel: Channel = "production",
    reason: Reason = None,
) -> Answer:
    """Return a channel to its last known-good bundle, code and artifacts together."""
    from pinfold.cli.screen import when
    from pinfold.history import references
    from pinfold.releases import moves, recovery, rollback
    from pinfold.store import channels

    store = the_store()
    name = references.flow_of_channel(store, flow, channel)
    history = channels.history(store, name, channel)
    bad = history[-1].bundle_id
    try:
        release = rollback.roll_back(store, history, to=to, reason=reason)
    except moves.Refused as refusal:
        unmoved = {"flow": name, "channel": channel, "bundle_id": bad, "previous": None}
        return Answer.refusal(unmoved, refusal)
    made = rollback.runs_on(store, name, channel, bad, _MOST_RUNS + 1)
    made, more = made[:_MOST_RUNS], len(made) > _MOST_RUNS
    listed = [
        {"run_id": run.id, "status": run.status} | recovery.manual_commands(run, channel, made)
        for run in made
    ]

    def show(screen: "Screen") -> None:
        screen.line(
            f"Release {release.number}: {channel} of {name} is back on {release.bundle_id[:12]}, "
            f"from {bad[:12]}. The next run uses it."
        )
        if made:
            screen.heading(f"The newest runs made on {bad[:12]}, and how to make good each")
        for run, commands in zip(made, listed, strict=True):
            screen.line(f"{run.id}  {when(run.start.started_at)}  ", run.status)
            screen.block(f"{commands['undo']}\n{commands['again']}")
        if more:
            screen.line(f"It has older runs too. Find {bad[:12]} in: pinfold runs --limit 1000")

    return Answer(release_document(release) | {"runs": listed, "more_runs": more}, show)


@command()
def history(
    flow: FlowName = None,
    channel: Channel = "production",
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="What was live then, in ISO 8601.")
    ] = None,
) -> Answer:
    """Show each move of a channel: who, when, why, and on what evidence."""
    from pinfold.cli import eval_views
    from pinfold.cli.screen import when
    from pinfold.history import references
    from pinfold.releases import lineage
    from pinfold.store import channels

    moment = moment_of(at, "--at") if at else None
    store = the_store()
    name = references.flow_of_channel(store, flow, channel)
    releases = channels.history(store, name, channel)
    live = lineage.live_at(releases, moment) if moment else releases[-1]

    def show(screen: "Screen") -> None:
        screen.table(
            ["", "when", "move", "bundle", "commit", "by", "why"],
            (
                [
                    f"{'→' if each is live else ' '} {each.number}",
                    when(each.at),
                    each.kind,
                    each.bundle_id[:12],
                    (each.commit or "none")[:12],
                    each.by,
                    eval_views.grounds(each),
                ]
                for each in reversed(releases)
            ),
        )
        if moment:
            was = f"release {live.number}, bundle {live.bundle_id[:12]}" if live else "nothing"
            screen.line(f"Live at {when(moment)}: {was}")

    document = {"flow": name, "channel": channel, "live": release_document(live) if live else None}
    return Answer({**document, "releases": [release_document(each) for each in releases]}, show)
