"""Commands that execute a flow."""

import shlex
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pinfold.cli.frame import Answer, FlowName, RunName, command, the_store
from pinfold.errors import PinfoldError, UsageError

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen
    from pinfold.orchestration.job import Finish, Job

Out = Annotated[
    str | None, typer.Option(metavar="FILE", help="Write the results: .jsonl, .csv or .parquet.")
]
Rev = Annotated[str | None, typer.Option(help="Use a commit or tag, not the working tree.")]
Concurrency = Annotated[int | None, typer.Option(min=1, help="Items in progress at once.")]


@command()
def run(
    flow: FlowName = None,
    source: Annotated[
        str | None, typer.Option("--input", metavar="SRC", help="A table: a path or s3:// URL.")
    ] = None,
    out: Out = None,
    metrics: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write counts and usage for DVC.")
    ] = None,
    rev: Rev = None,
    resume: Annotated[
        str | None, typer.Option(metavar="RUN", help="Go on from where a run stopped.")
    ] = None,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="Replay a run of this bundle and input, if one exists.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Take no action.")] = False,
    concurrency: Concurrency = None,
    rate_limit: Annotated[float | None, typer.Option(help="Model requests a minute.")] = None,
) -> Answer:
    """Build what is stale, push it, run a flow, and record exactly what ran."""
    from pinfold import cache, progress
    from pinfold.bundles import pipeline
    from pinfold.bundles.project import Project
    from pinfold.orchestration import outputs, planning, running, server
    from pinfold.store import runs

    if resume and (source or rev or reuse or dry_run):
        raise UsageError("--resume keeps the run's own bundle, input and actions; drop the others")
    overrides = {"input": source, "concurrency": concurrency, "rate_limit": rate_limit}
    project = None if resume else Project.find()
    store = the_store()
    with cache.scratch() as scratch:
        if out:
            outputs.check(out, scratch)
        store.probe()
        with server.connection() as ready:
            if project:
                pinned = planning.pin(project, rev, scratch)
                job = planning.new_job(store, pinned, flow, overrides, scratch, actions=not dry_run)
            else:
                job = running.resumption(runs.find(store, resume or ""), overrides, scratch)
            destination = out or _configured_output(job, project.root if project else None)
            if destination and not out:
                outputs.check(destination, scratch)
            earlier = None
            if project and reuse:
                locked = pipeline.locked_md5(project, Path(out)) if out else None
                if not (earlier := running.reusable(job, locked)):
                    progress.note("No run has this bundle and input yet, so this one is live")
            if earlier:
                job = running.replica(earlier, scratch / "reused")
                finish = running.replay(job, ready)
                if finish.divergence:
                    raise PinfoldError(
                        f"run {earlier.id} no longer replays: {finish.divergence.reason}; "
                        f"see: pinfold replay {earlier.id}"
                    )
            else:
                finish = running.live(job, ready)
        if metrics:
            outputs.write_metrics(finish.end, metrics)
        return _ran(job, finish, destination)


def _configured_output(job: "Job", root: Path | None) -> str | None:
    output = job.settings.output
    return str(root / output) if output and root and "://" not in output else output


def _ran(job: "Job", finish: "Finish", destination: str | None) -> Answer:
    from pinfold.cli import run_views
    from pinfold.cli.screen import spent
    from pinfold.orchestration import outputs
    from pinfold.store import runs

    end, ran = finish.end, runs.load(job.store, job.plan.run_id)
    preview: list[dict[str, Any]] = []
    if end.results:
        preview = list(islice(outputs.lines(job.results), run_views.PREVIEW_ITEMS))
        if destination:
            outputs.deliver(job.results, destination, job.store)

    def show(screen: "Screen") -> None:
        if preview:
            screen.line()
            run_views.results(screen, preview, end.counts.total)
            screen.line()
        run_views.verdict(screen, ran)
        screen.line(f"  bundle {run_views.origin(ran)}")
        screen.line(f"  {spent(end.usage)}{', all replayed' if job.replay else ''}")
        if destination and end.results:
            screen.line(f"  results in {destination}")
        short = ran.id[:8]
        suggestions = [(f"pinfold show {short}", "the exact versions that it used")]
        if preview:
            telling = next((each for each in preview if each["status"] != "accepted"), preview[0])
            item = f"--item {shlex.quote(telling['id'])}"
            suggestions.append((f"pinfold show {short} {item}", "one item, step by step"))
        if end.counts.errored or not end.results:
            suggestions.append((f"pinfold run --resume {short}", "try again what did not finish"))
        screen.next(*suggestions, (f"pinfold replay {short}", "the same results, with no model"))

    document = run_views.document(ran, job.bundle.manifest)
    document |= {"live_calls": end.live_calls, "reused": job.replay}
    return Answer(document, show, end.exit_status)


@command()
def replay(run: RunName, out: Out = None, concurrency: Concurrency = None) -> Answer:
    """Execute a run's own code again, with every outside answer served from its recording."""
    from pinfold import cache
    from pinfold.orchestration import outputs, running, server
    from pinfold.store import runs

    store = the_store()
    with cache.scratch() as scratch:
        if out:
            outputs.check(out, scratch)
        found = runs.find(store, run)
        job = running.replica(found, scratch)
        with server.connection(any_will_do=True) as ready:
            finish = running.replay(job, ready)
        if out and finish.end.results and not finish.divergence:
            outputs.deliver(job.results, out, store)
    return Answer(
        {"identical": not finish.divergence, "divergence": finish.divergence},
        lambda s: s.line(finish.divergence),
    )
