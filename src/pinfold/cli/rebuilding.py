"""Commands that bring a past run back, or set two side by side."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.frame import Answer, RunName, command, the_store
from pinfold.cli.running import Concurrency, Env, Out, Scheduler, TaskRunner, past_run, ran, workers

if TYPE_CHECKING:
    from pinfold.cli.screen import Screen

_SIDE = "A run, channel, bundle id or commit, or `.` for the working tree."


@command()
def replay(
    run: RunName,
    out: Out = None,
    concurrency: Concurrency = None,
    env: Env = "current",
    sources: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fail unless DIR has the files that ran.")
    ] = None,
) -> Answer:
    """Execute a run's own code again, with every outside answer served from its recording."""
    from pinfold import cache
    from pinfold.engine import outputs, planner
    from pinfold.flows import replays
    from pinfold.history import checkout
    from pinfold.prefect_api import server

    store = the_store()
    found, changes = past_run(store, run, env)
    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        job = planner.replay_job(found, {"concurrency": concurrency}, scratch)
        if sources:
            checkout.check_sources(job.bundle.manifest, sources)
        with server.connection(any_will_do=True) as ready:
            finish = replays.replay(job, ready)
        end, divergence = finish.end, finish.divergence
        if written := out if end.results and not divergence else None:
            outputs.write_results(job.results, written, store)

    def show(screen: "Screen") -> None:
        if divergence is None:
            screen.line(
                f"Replay of {found.id} ", "identical", f": {end.counts}" * bool(end.results)
            )
            if end.reason:
                screen.block(f"It failed as the run did: {end.reason}")
            screen.block(f"{end.usage.model_calls:,} model calls served, {end.live_calls} live")
            screen.block(f"results in {written}" if written else "")
            return
        place = [f"item {divergence.item}" * bool(divergence.item), f"step {divergence.step}"]
        at = f" at {', '.join(filter(None, place))}" if divergence.step else ""
        screen.line(f"Replay of {found.id} ", "diverged", f"{at}: {divergence.reason}")
        screen.diff(divergence.difference)
        screen.line(
            "The packages differ from the run's; try: --env recorded"
            if changes
            else "Code that reads files, the clock or random numbers must do so through "
            "@pinfold.tool, pinfold.now() or pinfold.random()."
        )

    document = {
        "run_id": found.id,
        "identical": divergence is None,
        "live_calls": end.live_calls,
        "divergence": divergence.model_dump() if divergence else None,
        "environment_changes": changes,
    }
    return Answer(document, show, int(divergence is not None))


@command()
def rerun(
    run: RunName,
    out: Out = None,
    actions: Annotated[bool, typer.Option("--actions", help="Take the flow's actions.")] = False,
    concurrency: Concurrency = None,
    task_runner: TaskRunner = None,
    scheduler: Scheduler = None,
    env: Env = "current",
) -> Answer:
    """Run the same bundle and input against the live model, and say how far the outputs agree."""
    from pinfold import cache
    from pinfold.cli import diff_views
    from pinfold.engine import outputs, planner
    from pinfold.flows import launcher
    from pinfold.history import compare
    from pinfold.prefect_api import server
    from pinfold.store import runs

    store = the_store()
    before, _ = past_run(store, run, env)
    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        with server.connection() as ready:
            overrides = {"concurrency": concurrency} | workers(task_runner, scheduler)
            job = planner.rerun_job(before, overrides, scratch, actions=actions)
            finish = launcher.run_live(job, ready)
        agreement = compare.of_runs(before, runs.load(store, job.plan.run_id), scratch)

        def compared(screen: "Screen") -> None:
            diff_views.agreement(screen, agreement, (before.id[:8], job.plan.run_id[:8]))

        answer = ran(job, finish, out, instead_of_results=compared)
    answer.document["agreement"] = agreement.model_dump() if agreement else None
    return answer


@command("checkout")
def check_out(
    run: RunName, folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")]
) -> Answer:
    """Write a run as a self-contained git and DVC project, where `dvc repro` replays it."""
    from pinfold.history import checkout
    from pinfold.store import runs

    found = runs.find(the_store(), run)
    checkout.write(found, folder)

    def show(screen: "Screen") -> None:
        screen.line(f"Wrote run {found.id} to {folder}. AUDIT.md there explains it.")
        screen.next((f"cd {shlex.quote(str(folder))} && dvc repro", "replay it from that alone"))

    return Answer({"run_id": found.id, "path": folder.absolute()}, show)


@command()
def diff(
    before: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    after: Annotated[str, typer.Argument(metavar="B", help="Likewise.")],
    flow: Annotated[str | None, typer.Option(help="Whose channel is meant.")] = None,
) -> Answer:
    """Show what the team changed, what drifted under it, and which outcomes moved."""
    from pinfold import cache
    from pinfold.bundles import diff as bundle_diff
    from pinfold.bundles.project import Project
    from pinfold.cli import diff_views
    from pinfold.history import compare, references

    store, project = the_store(), Project.around()
    with cache.scratch() as scratch:
        a = references.resolve(before, store, project, flow, scratch / "a")
        b = references.resolve(after, store, project, flow, scratch / "b")
        bundles = a.pinned.bundle, b.pinned.bundle
        changes = bundle_diff.compare(*bundles)
        drift = compare.drift(a.run, b.run, bundles) if a.run and b.run else None
        agreement = compare.of_runs(a.run, b.run, scratch) if a.run and b.run else None
    same_input = a.run.plan.input.sha256 == b.run.plan.input.sha256 if a.run and b.run else None

    def show(screen: "Screen") -> None:
        screen.table(
            None,
            (
                [side, each.title, f"bundle {each.pinned.bundle.id[:12]}"]
                for side, each in (("A", a), ("B", b))
            ),
        )
        screen.heading("Changed by the team" if changes else "The bundles are the same.")
        diff_views.changes(screen, changes)
        if drift is not None:
            screen.heading("Drifted underneath" if drift else "Nothing drifted underneath.")
            diff_views.drift(screen, drift)
        if a.run and b.run:
            screen.heading("Outcomes" if same_input else "Outcomes, on inputs that differ")
            diff_views.agreement(screen, agreement, ("A", "B"))

    document = {
        side: {"bundle_id": each.pinned.bundle.id, "run_id": each.run.id if each.run else None}
        for side, each in (("a", a), ("b", b))
    } | {
        "changes": [each.model_dump() for each in changes],
        "drift": None if drift is None else [each.model_dump() for each in drift],
        "same_input": same_input,
        "agreement": agreement.model_dump() if agreement else None,
    }
    return Answer(document, show)
