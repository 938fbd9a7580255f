"""`pinfold replay`, `rerun`, `fork` and `checkout`: rebuild or repeat a past run."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from pinfold.cli import environment, options, terminal
from pinfold.cli.command import Output, command
from pinfold.cli.diff import print_agreement
from pinfold.cli.run import finish_run
from pinfold.progress import counted

if TYPE_CHECKING:
    from pinfold.engine.job import Job
    from pinfold.store.runs import Run


@command()
def replay(
    run: options.RunArg,
    out: options.OutOpt = None,
    concurrency: options.ConcurrencyOpt = None,
    env: options.RunEnvOpt = None,
    sources: Annotated[
        Path | None, Option(metavar="DIR", help="Fail unless DIR has the files that ran.")
    ] = None,
) -> Output:
    """Execute a run's code again, with each call served as recorded."""
    from pinfold.history.replay import replay_run

    found = options.find_run(run)
    changes = environment.enter_run(found, env, replay=True)
    report = replay_run(found, out, concurrency, sources)
    end, divergence = report.end, report.divergence

    def render() -> None:
        title = f"Replay of {found.id} "
        if divergence is None:
            counts = f": {end.counts}" if end.results else ""
            if found.erasures:
                # Its status is left out: with fewer items, a share of failures is another one.
                terminal.line(f"{title}matches in what was not erased{counts}")
                terminal.indented(found.erasure_note)
            else:
                terminal.line(title, "identical", counts)
                terminal.indented(f"It failed as the run did: {end.reason}" if end.reason else "")
            served = counted(end.usage.model_calls, "model call")
            terminal.indented(f"{served} served, {end.live_calls} live")
            terminal.indented(f"results in {out}" if out and end.results else "")
            return
        item = f"item {divergence.item}, " if divergence.item else ""
        at = f" at {item}step {divergence.step}" if divergence.step else ""
        terminal.line(title, "diverged", f"{at}: {divergence.reason}")
        if divergence.refused_connection:
            return
        terminal.diff(divergence.difference)
        if found.erasures:
            terminal.line(
                f"The erasure may be the cause, if the flow's own code looks across items "
                f"({found.erasure_note})."
            )
        terminal.line(
            "The packages differ from the run's; try: --env recorded"
            if changes
            else "Code that reads files, the clock or random numbers must do so through "
            "@pinfold.tool, pinfold.now() or pinfold.random()."
        )

    return Output(report, render, 1 if divergence else 0, {"environment_changes": changes})


@command()
def rerun(
    run: options.RunArg,
    out: options.OutOpt = None,
    actions: Annotated[bool, Option("--actions", help="Take the flow's actions.")] = False,
    concurrency: options.ConcurrencyOpt = None,
    task_runner: options.TaskRunnerOpt = None,
    scheduler: options.SchedulerOpt = None,
    env: options.RunEnvOpt = None,
) -> Output:
    """Repeat a run against the live model, and compare the results."""
    from pinfold.engine import planner

    before = options.find_run(run)
    environment.enter_run(before, env)
    overrides = {"concurrency": concurrency} | options.worker_settings(task_runner, scheduler)

    def plan(scratch: Path) -> "tuple[Job, str]":
        return planner.rerun_job(before, overrides, scratch, actions=actions), ""

    return _run_and_compare(before, plan, out)


@command()
def fork(
    run: options.RunArg,
    settings: options.SetOpt = None,
    without: Annotated[
        list[str] | None, Option(metavar="FACTOR", help="Leave this factor out. Repeatable.")
    ] = None,
    item: options.ItemOpt = None,
    out: options.OutOpt = None,
    env: options.EnvOpt = None,
) -> Output:
    """Repeat a run with a change, and compare the results.

    Only the calls that the change affects run live, and no action is taken.
    """
    from pinfold.experiments import forks

    parent, values = options.find_run(run), [forks.parse_setting(each) for each in settings or ()]
    environment.enter_run(parent, env)
    return _run_and_compare(parent, partial(forks.job, parent, values, without or (), item), out)


def _run_and_compare(
    before: "Run", plan: "Callable[[Path], tuple[Job, str]]", out: str | None
) -> Output:
    """Repeat a run. Given a scratch folder, `plan` returns the job and what it changes, if any."""
    from pinfold import cache
    from pinfold.engine import outputs
    from pinfold.flows import launcher
    from pinfold.history.compare import compare_results
    from pinfold.prefect_api import server
    from pinfold.store import runs

    with cache.scratch() as scratch:
        if out:
            outputs.check_writable(out, scratch)
        with server.connection() as ready:
            job, changes = plan(scratch)
            attempt = launcher.run_live(job, ready)
        agreement = compare_results(before, runs.load(job.store, job.plan.run_id))

        def render() -> None:
            if changes:
                terminal.line(f"With {changes}:")
                shared = agreement.model_copy(update={"only_before": 0}) if agreement else None
                print_agreement(shared, ("as it ran", "forked"))
            else:
                print_agreement(agreement, (before.id[:8], job.plan.run_id[:8]))

        return finish_run(job, attempt, out, render, agreement=agreement)


@command()
def checkout(
    run: options.RunArg,
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="A new folder.")] = None,
    branch: Annotated[
        str | None, Option(metavar="NAME", help="In place of DIR: a new branch of this repository.")
    ] = None,
) -> Output:
    """Export a run as a project, or a branch, that `dvc repro` replays."""
    from pinfold.errors import UsageError
    from pinfold.history.checkout import check_out

    if branch and not folder:
        return _check_out_branch(options.find_run(run), branch)
    if branch or not folder:
        raise UsageError("give either a new folder, or --branch NAME")
    found = options.find_run(run)
    check_out(found, folder)

    def render() -> None:
        terminal.line(f"Wrote run {found.id} to {folder}. AUDIT.md there explains it.")
        terminal.next_steps((f"cd {shlex.quote(str(folder))} && dvc repro", "replay it there"))

    return Output({"run_id": found.id, "path": folder.absolute()}, render)


def _check_out_branch(run: "Run", name: str) -> Output:
    from pinfold.bundles.project import Project
    from pinfold.history.checkout_branch import RESULTS, create_branch

    made, store = create_branch(run, Project.find(), name), run.folder.store.address.url

    def render() -> None:
        terminal.line(f"Made the branch {name} of run {run.id}, at {made.commit[:12]}.")
        if made.parent and made.parent == run.plan.commit:
            edits = ", and has the edits that were not committed" if run.plan.dirty else ""
            terminal.indented(f"It starts from the run's commit {made.parent[:12]}{edits}.")
        else:
            start = "HEAD" if made.parent else "nothing"
            terminal.indented(
                f"This repository has no commit of the run, so it starts from {start}."
            )
        terminal.indented(
            f"It replays from the store at {store}, until gc deletes the run there."
            + ("" if "://" in store else " A clone on another machine needs that folder too.")
        )
        gives = f"into {RESULTS}" if run.end and run.end.results else "up to its failure"
        terminal.next_steps((f"git switch {shlex.quote(name)} && dvc repro", f"replay it, {gives}"))

    return Output({"run_id": run.id, **made._asdict()}, render)
