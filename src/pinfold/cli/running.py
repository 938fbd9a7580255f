"""Commands that execute a flow."""

import shlex
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pinfold.cli.frame import Answer, FlowName, Handover, command, moment_of, the_store
from pinfold.errors import UsageError

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.engine.job import AttemptResult, Job
    from pinfold.store import Store
    from pinfold.store.runs import Run

Out = Annotated[
    str | None, typer.Option(metavar="FILE", help="Write the results: .jsonl, .csv or .parquet.")
]
Rev = Annotated[str | None, typer.Option(help="Use a commit or tag, not the working tree.")]
Concurrency = Annotated[int | None, typer.Option(min=1, help="Items in progress at once.")]
TaskRunner = Annotated[
    Literal["threads", "processes", "dask"] | None, typer.Option(help="Where agent tasks run.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run them on the Dask scheduler there.")
]
Env = Annotated[
    Literal["current", "recorded"],
    typer.Option(help="`recorded` builds the packages that the run had, and runs with those."),
]


def past_run(store: "Store", name: str, env: str) -> "tuple[Run, list[str]]":
    """A stored run, and how the packages here differ from the ones that it had."""
    from pinfold.environments import snapshot, virtualenvs
    from pinfold.log import logger
    from pinfold.store import runs

    found = runs.find(store, name)
    if env == "recorded":
        python = virtualenvs.recorded_python(found.start.environment, store)
        raise Handover(python, virtualenvs.variables(python), "--env=current")
    if changes := snapshot.changes_since(found.start.environment):
        logger.info(
            f"The environment differs from the run's: {snapshot.summarise(changes)}. "
            "For the run's own, add: --env recorded"
        )
    return found, changes


def workers(task_runner: str | None, scheduler: str | None) -> dict[str, Any]:
    if scheduler and task_runner not in (None, "dask"):
        raise UsageError(f"--scheduler is Dask's; drop it, or else --task-runner {task_runner}")
    return {"task_runner": "dask" if scheduler else task_runner, "scheduler": scheduler}


@command()
def run(
    flow: FlowName = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--input",
            metavar="SRC",
            help="A table's path or s3:// URL, MODULE:FUNCTION, or run:RUN.",
        ),
    ] = None,
    out: Out = None,
    metrics: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write counts and usage for DVC.")
    ] = None,
    rev: Rev = None,
    channel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use the bundle that a channel points at.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="The scheduled time that the input is for.")
    ] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on from where a run stopped.")
    ] = None,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="Replay a run of this bundle and input, if one exists.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Take no action, and write only to --out.")
    ] = False,
    concurrency: Concurrency = None,
    rate_limit: Annotated[float | None, typer.Option(help="Model requests a minute.")] = None,
    task_runner: TaskRunner = None,
    scheduler: Scheduler = None,
    env: Env = "current",
) -> Answer:
    """Build what is stale, push it, run a flow, and record exactly what ran."""
    from pinfold import cache, files
    from pinfold.bundles import pipeline
    from pinfold.bundles.project import Project
    from pinfold.engine import inputs, outputs, planner
    from pinfold.flows import launcher, replays
    from pinfold.history import references
    from pinfold.prefect_api import server

    if resume and (source or rev or channel or at or reuse or dry_run):
        raise UsageError("--resume keeps the run's own bundle, input and actions; drop the others")
    if rev and channel:
        raise UsageError("--rev and --channel each name a bundle; give one")
    if env == "recorded" and not resume:
        raise UsageError("--env recorded goes with --resume, since only a past run has a record")
    moment = moment_of(at, "--at") if at else None
    overrides = {"input": source, "concurrency": concurrency, "rate_limit": rate_limit}
    overrides |= workers(task_runner, scheduler)
    # On record, so that a resumed run writes where this one would have.
    overrides["output"] = out if not out or "://" in out else str(Path(out).absolute())
    project = Project.around() if resume or channel else Project.find()
    store = the_store()
    if resumed := past_run(store, resume, env)[0] if resume else None:
        resumed.check_flow(flow)
    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        if metrics:
            files.check_writable(metrics)
        store.probe()
        with server.connection() as ready:
            if resumed:
                job = planner.resume_job(resumed, overrides, scratch)
            else:
                if channel:
                    flow = references.flow_of_channel(store, flow, channel)
                    pinned = references.from_channel(store, project, flow, channel, scratch)
                else:
                    pinned = planner.pin(Project.find(), rev, scratch)
                job = planner.new_job(
                    store, pinned, flow, overrides, scratch, actions=not dry_run, at=moment
                )
            configured = _configured_output(job, project.root if project else None)
            destination = out if out and "{" not in out else configured
            if destination and not out:
                outputs.check_writable(destination, scratch)
            if destination and not resumed:
                base = project.root if project and not source else Path.cwd()
                outputs.check_not_input(inputs.absolute(job.plan.input.source, base), destination)
            if reuse:
                locked = pipeline.locked_md5(project, Path(out)) if project and out else None
                job, finish = replays.reuse_or_run(job, locked, ready)
            else:
                finish = launcher.run_live(job, ready)
        if metrics:
            outputs.write_metrics(finish.end, metrics)
        return ran(job, finish, destination)


def _configured_output(job: "Job", root: Path | None) -> str | None:
    output = job.settings.output
    return str(root / output) if output and root and "://" not in output else output


def ran(
    job: "Job",
    finish: "AttemptResult",
    destination: str | None,
    instead_of_results: "Callable[[Screen], None] | None" = None,
) -> Answer:
    from pinfold.cli import run_views
    from pinfold.cli.screen import spent
    from pinfold.engine import outputs
    from pinfold.store import runs

    end, stored = finish.end, runs.load(job.store, job.plan.run_id, job.replay)
    usage = run_views.usage_of(stored)
    preview: list[dict[str, Any]] = []
    if end.results:
        preview = list(islice(outputs.read_results(job.results), run_views.PREVIEW_ITEMS))
        if destination:
            outputs.write_results(job.results, destination, job.store)

    def show(screen: "Screen") -> None:
        if preview:
            screen.line()
            if instead_of_results:
                instead_of_results(screen)
            else:
                run_views.results(screen, preview, end.counts.total)
            screen.line()
        run_views.verdict(screen, stored)
        screen.line(f"  bundle {run_views.origin(stored)}")
        if usage:
            screen.line(f"  {spent(usage)}{', all replayed' if job.replay else ''}")
        if destination and end.results:
            screen.line(f"  results in {destination}")
        short = stored.id[:8]
        suggestions = [(f"pinfold show {short}", "the exact versions that it used")]
        if preview:
            telling = next((each for each in preview if each["status"] != "accepted"), preview[0])
            item = f"--item {shlex.quote(telling['id'])}"
            suggestions.append((f"pinfold show {short} {item}", "one item, step by step"))
        if end.counts.errored or not end.results:
            suggestions.append((f"pinfold run --resume {short}", "try again what did not finish"))
        screen.next(*suggestions, (f"pinfold replay {short}", "the same results, with no model"))

    document = run_views.document(stored, job.bundle.manifest, usage)
    document |= {"live_calls": end.live_calls, "reused": bool(job.replay)}
    return Answer(document, show, end.exit_status)
