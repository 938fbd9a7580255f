"""Commands that put a flow on a schedule, and that find out why one of its runs failed."""

import shlex
from dataclasses import asdict, replace
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, FlowName, RunName, command, document_of, the_store
from pinfold.cli.judging import Channel, release_document
from pinfold.errors import PinfoldError, UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.deploy.deployments import RegisteredDeployment
    from pinfold.records.experiments import Diagnosis
    from pinfold.records.releases import Release
    from pinfold.records.runs import Plan

_UNDECIDED = 3


def _listed(screen: "Screen", deployed: "list[RegisteredDeployment]") -> None:
    screen.table(
        ["deployment", "work pool", "schedule"],
        ([each.name, each.pool, "\n".join(each.schedules) or "none"] for each in deployed),
    )


@command()
def deploy(
    pool: Annotated[str | None, typer.Option(help="One work pool for all of them.")] = None,
) -> Answer:
    """Register the deployments in prefect.yaml. A later release needs no new deploy."""
    from pinfold.bundles.project import Project
    from pinfold.deploy import deployments

    project = Project.find()
    deployed = deployments.deploy(project, the_store(), pool)

    def show(screen: "Screen") -> None:
        _listed(screen, deployed)
        pools = dict.fromkeys(each.pool for each in deployed)
        screen.next(
            (f"export PINFOLD_PROJECT={shlex.quote(str(project.root))}", "where paths begin"),
            *((f"prefect worker start --pool {each}", "where it should run") for each in pools),
        )

    return Answer({"deployments": [asdict(each) for each in deployed]}, show)


@command()
def serve(
    port: Annotated[int, typer.Option(help="Of the Prefect server, if this starts one.")] = 4200,
) -> Answer:
    """Run the schedules on this machine: a Prefect server, the deployments and their workers."""
    import os

    from pinfold.bundles.project import Project
    from pinfold.cli.screen import Screen
    from pinfold.deploy import deployments, serve
    from pinfold.log import logger
    from pinfold.store import channels

    project, store = Project.find(), the_store()
    if not channels.names(store):
        logger.warning("no channel has a release yet, so runs will fail until: pinfold promote")
    os.environ.update(store.address.variables())
    with serve.prefect_server(port):
        deployed = deployments.deploy(project, store)
        _listed(Screen(), deployed)
        logger.info("Serving. Stop with Ctrl-C.")
        serve.run_workers({each.pool for each in deployed})
    return Answer({"deployments": [asdict(each) for each in deployed]}, lambda _: None)


@command()
def backfill(
    deployment: Annotated[str, typer.Argument(help="Its name in prefect.yaml.")],
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="A date or time.")],
    end: Annotated[str, typer.Option("--until", metavar="TIME", help="Not itself included.")],
) -> Answer:
    """Queue a run for each past time of a schedule that has had none."""
    from pinfold.bundles.project import Project
    from pinfold.deploy import backfills

    try:
        bounds = datetime.fromisoformat(start), datetime.fromisoformat(end)
    except ValueError:
        raise UsageError("--from and --until must be dates or times, such as 2026-03-01") from None
    filled = backfills.backfill(Project.find(), the_store(), deployment, *bounds)

    def show(screen: "Screen") -> None:
        screen.table(["scheduled for", "run", "status"], ([*each.values()] for each in filled))
        queued = sum(each["status"] == "queued" for each in filled)
        screen.line(f"{counted(queued, 'run')} queued, of {len(filled):,} in that range.")

    return Answer({"runs": filled}, show)


def _diagnosed(screen: "Screen", found: "Diagnosis") -> None:
    screen.line(f"Run {found.run_id}: ", found.verdict, f", {found.finding}")
    good = (found.known_good or "")[:12]
    trials = {
        f"what failed, on its own bundle {found.bundle_id[:12]}": found.same,
        f"what failed, on the known-good {good}": found.good,
        "items that passed before, on its own bundle": found.control,
    }
    for title, tried in trials.items():
        if tried.trials:
            screen.block(f"{title}: {tried.passed} of {tried.trials} passed")
            screen.block("\n".join(tried.reasons), 4)
    screen.block("\n".join(f"drifted: {each}" for each in found.drift))
    if found.new_rules:
        screen.block(
            f"Only new rules catch them ({', '.join(found.new_rules)}), and they may be right."
        )


def _next_step(found: "Diagnosis", plan: "Plan", live: "Release | None") -> tuple[str, str]:
    short = found.run_id[:8]
    if found.verdict == "release" and not found.new_rules:
        if live is None or live.bundle_id != plan.bundle_id:
            return f"pinfold diff {found.known_good or '':.12} {short}", "see what it changed"
        return f"pinfold rollback {plan.flow} --channel {live.channel}", "return to the good one"
    if not plan.input.read:
        return "pinfold backfill DEPLOYMENT --from TIME --until TIME", "once it can start"
    if found.verdict == "transient":
        return f"pinfold run --resume {short}", "try again what did not finish"
    if found.verdict == "environment":
        return f"pinfold run --resume {short}", "once the service or package is mended"
    return f"pinfold show {short} --item ID", "see what happened to an item"


@command()
def diagnose(run: RunName) -> Answer:
    """Try a run's failed items again, and say what is to blame. It takes no action."""
    from pinfold import cache
    from pinfold.experiments import diagnosis
    from pinfold.releases import lineage
    from pinfold.store import channels, runs

    store = the_store()
    failed = runs.find(store, run)
    plan = failed.plan
    history = channels.history(store, plan.flow, plan.channel or channels.DEFAULT)
    good = lineage.known_good_for(history, plan.bundle_id)
    with cache.scratch() as scratch:
        found = diagnosis.diagnose(failed, good.bundle_id if good else None, scratch)

    def show(screen: "Screen") -> None:
        _diagnosed(screen, found)
        screen.next(_next_step(found, plan, history[-1] if history else None))

    status = _UNDECIDED if found.verdict == "undecided" else 0
    return Answer(document_of(found, "diagnosis_id"), show, status)


@command()
def watch(
    flow: FlowName = None,
    channel: Channel = "production",
    undo: Annotated[bool, typer.Option("--undo", help="Undo the bad runs' actions.")] = False,
    reprocess: Annotated[
        bool, typer.Option("--reprocess", help="Run their input on the restored bundle.")
    ] = False,
) -> Answer:
    """Look once at a channel's runs, and roll it back if its release is proved to be at fault."""
    from pinfold import cache
    from pinfold.history import references
    from pinfold.releases import watcher

    store = the_store()
    name = references.flow_of_channel(store, flow, channel)
    with cache.scratch() as scratch:
        seen = watcher.watch(store, name, channel, scratch, undo=undo, reprocess=reprocess)

    def show(screen: "Screen") -> None:
        for each in seen.diagnoses:
            _diagnosed(screen, each)
        back = seen.rollback
        screen.line(
            f"Rolled {channel} back to {back.bundle_id[:12]}."
            if back
            else f"{channel} stays as it is."
        )
        for done in seen.mended:
            if done.undone is not None:
                screen.block(f"undid {counted(done.undone, 'action')} of run {done.run_id}")
            if done.reprocessed_as:
                screen.block(f"ran the input of {done.run_id} again, as run {done.reprocessed_as}")

    document = {
        "flow": name,
        "channel": channel,
        "diagnoses": [document_of(each, "diagnosis_id") for each in seen.diagnoses],
        "rollback": release_document(seen.rollback) if seen.rollback else None,
        "mended": [asdict(each) for each in seen.mended],
    }
    if seen.troubles:
        refusal = Answer.refusal(document, PinfoldError("\n".join(seen.troubles)))
        return replace(refusal, show=show)
    return Answer(document, show)
