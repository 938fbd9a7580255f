"""`pinfold replay`, `rerun` and `checkout`: rebuild a past run."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pinfold.cli import options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.diff import print_agreement
from pinfold.cli.run import finish_run


@command()
def replay(
    run: options.RunArg,
    out: options.OutOpt = None,
    concurrency: options.ConcurrencyOpt = None,
    env: options.EnvOpt = "current",
    sources: Annotated[
        Path | None, Option(metavar="DIR", help="Fail unless DIR has the files that ran.")
    ] = None,
) -> Output:
    """Execute a run's code again, with each call served as recorded."""
    from pinfold.history.replay import replay_run

    found = options.find_run(run)
    changes = options.check_environment(found, env)
    report = replay_run(found, out, concurrency, sources)
    end, divergence = report.end, report.divergence

    def render() -> None:
        title = f"Replay of {found.id} "
        if divergence is None:
            terminal.line(title, "identical", f": {end.counts}" if end.results else "")
            terminal.indented(f"It failed as the run did: {end.reason}" if end.reason else "")
            terminal.indented(
                f"{end.usage.model_calls:,} model calls served, {end.live_calls} live"
            )
            terminal.indented(f"results in {out}" if out and end.results else "")
            return
        item = f"item {divergence.item}, " if divergence.item else ""
        at = f" at {item}step {divergence.step}" if divergence.step else ""
        terminal.line(title, "diverged", f"{at}: {divergence.reason}")
        terminal.diff(divergence.difference)
        terminal.line(
            "The packages differ from the run's; try: --env recorded"
            if changes
            else "Code that reads files, the clock or random numbers must do so through "
            "@pinfold.tool, pinfold.now() or pinfold.random()."
        )

    return Output(report, render, 0 if report.identical else 1, {"environment_changes": changes})


@command()
def rerun(
    run: options.RunArg,
    out: options.OutOpt = None,
    actions: Annotated[bool, Option("--actions", help="Take the flow's actions.")] = False,
    concurrency: options.ConcurrencyOpt = None,
    task_runner: options.TaskRunnerOpt = None,
    scheduler: options.SchedulerOpt = None,
    env: options.EnvOpt = "current",
) -> Output:
    """Repeat a run against the live model, and compare the results."""
    from pinfold import cache
    from pinfold.engine import outputs, planner
    from pinfold.flows import launcher
    from pinfold.history.compare import compare_results
    from pinfold.prefect_api import server
    from pinfold.store import runs

    before = options.find_run(run)
    options.check_environment(before, env)
    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        with server.connection() as ready:
            workers = options.worker_settings(task_runner, scheduler)
            overrides = {"concurrency": concurrency} | workers
            job = planner.rerun_job(before, overrides, scratch, actions=actions)
            attempt = launcher.run_live(job, ready)
        agreement = compare_results(before, runs.load(job.store, job.plan.run_id))
        render = partial(print_agreement, agreement, (before.id[:8], job.plan.run_id[:8]))
        return finish_run(job, attempt, out, render, agreement=agreement)


@command()
def checkout(
    run: options.RunArg, folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")]
) -> Output:
    """Export a run as a git and DVC project that `dvc repro` replays."""
    from pinfold.history.checkout import check_out

    found = options.find_run(run)
    check_out(found, folder)

    def render() -> None:
        terminal.line(f"Wrote run {found.id} to {folder}. AUDIT.md there explains it.")
        terminal.next_steps((f"cd {shlex.quote(str(folder))} && dvc repro", "replay it there"))

    return Output({"run_id": found.id, "path": folder.absolute()}, render)
