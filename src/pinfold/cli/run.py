"""`pinfold run`, and the summary that it, `rerun` and `fork` end with."""

import shlex
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.show import format_origin, print_status
from pinfold.errors import UsageError
from pinfold.report.formatting import step_notes

if TYPE_CHECKING:
    from pinfold.engine.job import AttemptResult, Job
    from pinfold.records.runs import Plan

_PREVIEW_ITEMS = 10
_SOURCES = (
    "A table, folder or glob, local or s3://; db:VARIABLE/TABLE, MODULE:FUNCTION, results:FLOW, "
    "or run:RUN."
)


@command()
def run(
    flow: options.FlowArg = None,
    source: Annotated[str | None, Option("--input", metavar="SRC", help=_SOURCES)] = None,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, help="Take only the first N items.")
    ] = None,
    items: Annotated[
        list[str] | None, Option("--item", metavar="ID", help="Take only this item. Repeatable.")
    ] = None,
    out: options.OutOpt = None,
    metrics: Annotated[
        Path | None, Option(metavar="FILE", help="Write counts and usage for DVC.")
    ] = None,
    rev: options.RevOpt = None,
    channel: Annotated[str | None, Option(metavar="NAME", help="Run a channel's bundle.")] = None,
    at: Annotated[
        str | None, Option(metavar="TIME", help="The scheduled time that the input is for.")
    ] = None,
    resume: Annotated[str | None, Option(metavar="RUN", help="Continue a stopped run.")] = None,
    reuse: Annotated[
        bool, Option("--reuse", help="Replay a run of this bundle and input, if one exists.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Take no action, and write only to --out.")
    ] = False,
    incremental: Annotated[
        bool | None, Option("--incremental/--full", help="Take only new and changed items, or all.")
    ] = None,
    batch: Annotated[
        bool | None, Option("--batch/--live", help="Use the provider's batch API, or do not.")
    ] = None,
    wait: Annotated[
        bool, Option("--wait/--no-wait", help="Stay until the batches have ended, or exit with 5.")
    ] = True,
    concurrency: options.ConcurrencyOpt = None,
    rate_limit: Annotated[float | None, Option(help="Model requests a minute.")] = None,
    token_limit: Annotated[float | None, Option(help="Model tokens a minute.")] = None,
    patience: Annotated[
        float | None, Option(metavar="SECONDS", help="How long to wait for a provider.")
    ] = None,
    task_runner: options.TaskRunnerOpt = None,
    scheduler: options.SchedulerOpt = None,
    env: options.RunEnvOpt = None,
) -> Output:
    """Build and push what is stale, run a flow, and record what ran."""
    from pinfold import cache, files
    from pinfold.bundles import dvc_pipeline
    from pinfold.bundles.project import Project
    from pinfold.databases.address import is_table
    from pinfold.engine import delivery, inputs, outputs, planner
    from pinfold.flows import launcher, replays
    from pinfold.history import references
    from pinfold.prefect_api import server
    from pinfold.store import runs

    if resume and (source or limit or items or rev or channel or at or reuse or dry_run):
        raise UsageError("--resume keeps the run's own bundle, input and actions; drop the others")
    if reuse and incremental:
        raise UsageError("--reuse stands for a run of the whole input; drop it, or --incremental")
    if resume and incremental is not None:
        raise UsageError("--resume keeps the run's own input; drop --incremental or --full")
    incremental = False if reuse else incremental
    if rev and channel:
        raise UsageError("--rev and --channel each name a bundle; give one")
    if env == "recorded" and not resume:
        raise UsageError("--env recorded goes with --resume, since only a past run has a record")
    on_lock = env or rev or channel  # The working tree runs on what is installed.
    moment = options.parse_at(at)
    overrides = {"input": source, "concurrency": concurrency, "rate_limit": rate_limit}
    overrides |= {"token_limit": token_limit, "patience": patience, "incremental": incremental}
    overrides["batch"] = batch
    overrides |= options.worker_settings(task_runner, scheduler)
    # On record, so that a resumed run writes where this one would have.
    overrides["output"] = out and inputs.absolute(out, Path.cwd())
    project = Project.nearest() if resume or channel else Project.find()
    store = options.open_store()
    if resumed := runs.find(store, resume) if resume else None:
        resumed.check_flow(flow)
        environment.enter_run(resumed, env)
    elif on_lock:
        environment.choose(env)
    with cache.scratch() as scratch:
        if out:
            outputs.check_destination(out, scratch)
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
                    pinned = planner.pin(Project.find(), rev, scratch, flow)
                if on_lock:
                    environment.enter_bundle(pinned.bundle.root)
                only = inputs.Selection(items or (), limit)
                job = planner.new_job(
                    store,
                    pinned,
                    flow,
                    overrides,
                    scratch,
                    actions=not dry_run,
                    at=moment,
                    only=only,
                )
            configured = job.settings.output
            if configured and project:
                configured = inputs.absolute(configured, project.root)
            destination = out if out and "{" not in out and not is_table(out) else configured
            delivery.check(job, destination)
            if destination and not resumed:
                base = project.root if project and not source else Path.cwd()
                outputs.check_not_input(inputs.absolute(job.plan.input.source, base), destination)
            asked = job.plan
            if reuse:
                locked = dvc_pipeline.locked_md5(project, Path(out)) if project and out else None
                job, attempt = replays.reuse_or_run(job, locked, ready, wait=wait)
            else:
                attempt = launcher.run_live(job, ready, wait=wait)
        if metrics and not attempt.end.waiting:
            outputs.write_metrics(attempt.end, metrics)
        nothing_new = resumed and resumed.start.attempt == attempt.end.attempt and not out
        delivered = bool(nothing_new and delivery.is_logged(job, attempt.end.attempt))
        return finish_run(job, attempt, destination, asked=asked, delivered=delivered)


def finish_run(
    job: "Job",
    attempt: "AttemptResult",
    destination: str | None,
    print_results: Callable[[], None] | None = None,
    asked: "Plan | None" = None,
    *,
    delivered: bool = False,
    **extra: object,
) -> Output:
    """Write a run's results and summarise it. `print_results` replaces the preview of them."""
    from pinfold.engine import delivery, outputs
    from pinfold.history.queries import run_details
    from pinfold.store import runs

    end = attempt.end
    details = run_details(runs.load(job.store, job.plan.run_id, job.replay), job.bundle.manifest)
    preview = list(islice(outputs.read_results(job.results), _PREVIEW_ITEMS)) if end.results else []
    written = not delivered and delivery.deliver(job, end, destination, asked)

    def render() -> None:
        if preview:
            terminal.line()
            if print_results:
                print_results()
            else:
                rows = ([r["id"], r["status"], terminal.format_result(r)] for r in preview)
                terminal.table(["item", "status", "output"], rows, end.counts.total)
            terminal.line()
        print_status(details)
        terminal.line(f"  bundle {format_origin(details)}")
        if usage := details.usage:
            replayed = ", all replayed" if job.replay else ""
            terminal.line(f"  {terminal.format_usage(usage)}{replayed}")
        terminal.indented("\n".join(step_notes(details.steps)))
        if written:
            terminal.line(f"  results in {destination}")
        short = details.run_id[:8]
        steps = [(f"pinfold show {short}", "the exact versions that it used")]
        if preview:
            item = next((each for each in preview if each["status"] != "accepted"), preview[0])
            flag = f"--item {shlex.quote(item['id'])}"
            steps.append((f"pinfold show {short} {flag}", "one item, step by step"))
        if end.waiting:
            if "approval" in end.waiting.needs:
                steps.append((f"pinfold approve {short}", "decide what waits for a person"))
            # Only a plain run has its output on record.
            out = destination if job.plan.purpose != "run" else None
            flag = f" --out {shlex.quote(out)}" if out else ""
            steps.append((f"pinfold run --resume {short}{flag}", "go on with what has come in"))
        elif end.counts.errored or not end.results:
            steps.append((f"pinfold run --resume {short}", "try again what did not finish"))
        if not (end.unrecorded_connections or end.waiting):
            steps.append((f"pinfold replay {short}", "the same results, with no model"))
        terminal.next_steps(*steps)

    this_attempt = {"live_calls": end.live_calls, "reused": bool(job.replay)}
    skipped = {"skipped": details.input.skipped}
    return Output(details, render, end.exit_status, this_attempt | skipped | extra)
