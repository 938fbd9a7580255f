"""Commands that put a flow on a schedule, and that find out why one of its runs failed."""

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, FlowName, RunName, command, the_store
from pinfold.cli.judging import Channel
from pinfold.errors import UsageError
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.orchestration.deploying import Deployed
    from pinfold.records.experiments import Diagnosis

_UNDECIDED = 3


def _listed(screen: "Screen", deployed: "list[Deployed]") -> None:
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
    from pinfold.orchestration import deploying

    deployed = deploying.deploy(Project.find(), the_store(), pool)

    def show(screen: "Screen") -> None:
        _listed(screen, deployed)
        pools = dict.fromkeys(each.pool for each in deployed)
        screen.next(
            *((f"prefect worker start --pool {each}", "where it should run") for each in pools)
        )

    return Answer({"deployments": [asdict(each) for each in deployed]}, show)


@command()
def serve(
    port: Annotated[int, typer.Option(help="Of the Prefect server, if this starts one.")] = 4200,
) -> Answer:
    """Run the schedules on this machine: a Prefect server, the deployments and their workers."""
    import os
    import signal

    from pinfold import progress
    from pinfold.bundles.project import Project
    from pinfold.cli.screen import Screen
    from pinfold.orchestration import deploying, serving
    from pinfold.store import channels

    project, store = Project.find(), the_store()
    if not channels.names(store):
        progress.warn("no channel has a release yet, so runs will fail until: pinfold promote")
    os.environ.update(store.address.variables())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving.a_server(port):
        deployed = deploying.deploy(project, store)
        _listed(Screen(), deployed)
        progress.note("Serving. Stop with Ctrl-C.")
        serving.work({each.pool for each in deployed})
    return Answer({"deployments": [asdict(each) for each in deployed]}, lambda _: None)


@command()
def backfill(
    deployment: Annotated[str, typer.Argument(help="Its name in prefect.yaml.")],
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="A date or time.")],
    end: Annotated[str, typer.Option("--until", metavar="TIME", help="Not itself included.")],
) -> Answer:
    """Queue a run for each past time of a schedule that has had none."""
    from pinfold.bundles.project import Project
    from pinfold.orchestration import deploying

    try:
        bounds = datetime.fromisoformat(start), datetime.fromisoformat(end)
    except ValueError:
        raise UsageError("--from and --until must be dates or times, such as 2026-03-01") from None
    filled = deploying.backfill(Project.find(), the_store(), deployment, *bounds)

    def show(screen: "Screen") -> None:
        screen.table(["scheduled for", "run", "status"], ([*each.values()] for each in filled))
        queued = sum(each["status"] == "queued" for each in filled)
        screen.line(f"{counted(queued, 'run')} queued, of {len(filled):,} in that range.")

    return Answer({"runs": filled}, show)


def _diagnosed(screen: "Screen", found: "Diagnosis") -> None:
    screen.line(f"Run {found.run_id}: ", found.verdict, f", {found.finding}")
    good = (found.known_good or "")[:12]
    trials = {
        f"the failed items, on its own bundle {found.bundle_id[:12]}": found.same,
        f"the failed items, on the known-good {good}": found.good,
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


@command()
def diagnose(run: RunName) -> Answer:
    """Try a run's failed items again, and say what is to blame. It takes no action."""
    from pinfold import cache
    from pinfold.experiments import diagnosing
    from pinfold.releases import watching
    from pinfold.store import runs

    store = the_store()
    failed = runs.find(store, run)
    with cache.scratch() as scratch:
        found = diagnosing.diagnose(failed, watching.known_good_for(store, failed), scratch)

    def show(screen: "Screen") -> None:
        _diagnosed(screen, found)
        resume = f"pinfold run --resume {failed.id[:8]}"
        look = f"pinfold show {failed.id[:8]} --item ID"
        screen.next(
            {
                "transient": (resume, "finish it; no recorded call is paid for twice"),
                "environment": (resume, "once the service or package is mended"),
                "input": (look, "see what is wrong with an item"),
                "release": (f"pinfold rollback {failed.plan.flow}", "return to the known-good one"),
                "undecided": (look, "see what happened to an item"),
            }[found.verdict]
        )

    status = _UNDECIDED if found.verdict == "undecided" else 0
    return Answer(found.model_dump(mode="json", exclude={"format"}), show, status)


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
    from pinfold.orchestration import naming
    from pinfold.releases import watching

    store = the_store()
    name = naming.flow_of_channel(store, flow, channel)
    with cache.scratch() as scratch:
        seen = watching.watch(store, name, channel, scratch, undo=undo, reprocess=reprocess)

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
            screen.block(
                ", ".join(f"{k.replace('_', ' ')} {v}" for k, v in done.items() if v is not None)
            )

    document = {
        "diagnoses": [each.model_dump(mode="json", exclude={"format"}) for each in seen.diagnoses],
        "rollback": seen.rollback.model_dump(mode="json") if seen.rollback else None,
        "mended": seen.mended,
    }
    return Answer(document, show, int(any(each["error"] for each in seen.mended)))
