"""`pinfold deploy`, `serve` and `backfill`: run flows on a schedule."""

import os
import shlex
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.errors import UsageError
from pinfold.log import logger
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.deploy.deployments import RegisteredDeployment


@command()
def deploy(
    pool: Annotated[str | None, Option(help="Put every deployment on this work pool.")] = None,
) -> Output:
    """Register prefect.yaml's deployments. New releases need no deploy."""
    from pinfold.bundles.project import Project
    from pinfold.deploy import deployments

    project, store = Project.find(), options.open_store()
    deployed = deployments.deploy(project, store, pool)
    if withheld := store.address.withheld:
        logger.warning(f"Prefect is not told all the remote's options; on workers, set {withheld}")

    def render() -> None:
        _print_deployments(deployed)
        pools = dict.fromkeys(each.pool for each in deployed)
        terminal.next_steps(
            (f"export PINFOLD_PROJECT={shlex.quote(str(project.root))}", "for relative paths"),
            *((f"prefect worker start --pool {each}", "where it should run") for each in pools),
        )

    return Output({"deployments": deployed}, render)


def _print_deployments(deployed: "list[RegisteredDeployment]") -> None:
    rows = []
    for each in deployed:
        name = f"{each.name} (paused)" if each.paused else each.name
        rows.append([name, each.pool, "\n".join(each.schedules) or "none"])
    terminal.table(["deployment", "work pool", "schedule"], rows)


@command()
def serve(
    port: Annotated[int, Option(help="The Prefect server's port, if this starts one.")] = 4200,
) -> Output:
    """Run the schedules here, with a Prefect server and workers."""
    from pinfold.bundles.project import Project
    from pinfold.deploy import deployments, serve
    from pinfold.store import channels

    project, store = Project.find(), options.open_store()
    if not channels.names(store):
        logger.warning("no channel has a release yet, so runs will fail until: pinfold promote")
    os.environ.update(store.address.variables())
    with serve.prefect_server(port):
        deployed = deployments.deploy(project, store)
        _print_deployments(deployed)
        logger.info("Serving. Stop with Ctrl-C.")
        serve.run_workers({each.pool for each in deployed})
    return Output({"deployments": deployed})


@command()
def backfill(
    deployment: Annotated[str, Argument(help="The deployment's name in prefect.yaml.")],
    start: Annotated[str, Option("--from", metavar="TIME", help="The first date or time.")],
    end: Annotated[str, Option("--until", metavar="TIME", help="The end, which is excluded.")],
) -> Output:
    """Queue a run for each past scheduled time that has had none."""
    from pinfold.bundles.project import Project
    from pinfold.deploy import backfills

    try:
        bounds = datetime.fromisoformat(start), datetime.fromisoformat(end)
    except ValueError:
        raise UsageError("--from and --until must be dates or times, such as 2026-03-01") from None
    runs = backfills.backfill(Project.find(), options.open_store(), deployment, *bounds)

    def render() -> None:
        terminal.table(["scheduled for", "run", "status"], ([*each.values()] for each in runs))
        queued = sum(each["status"] == "queued" for each in runs)
        terminal.line(f"{counted(queued, 'run')} queued, of {len(runs):,} in that range.")

    return Output({"runs": runs}, render)
