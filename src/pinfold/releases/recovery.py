"""After a rollback: undoing the bad runs' actions, and restating their items."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.databases.address import is_table
from pinfold.engine import inputs
from pinfold.errors import PinfoldError
from pinfold.processes import children, commands
from pinfold.store.runs import Run

_PACE = ("concurrency", "rate_limit", "token_limit", "patience")


@dataclass
class RecoveryResult:
    run_id: str
    undone: int | None = None
    """The number of actions undone."""
    reprocessed_as: str | None = None
    error: str | None = None


def _rerun_options(run: Run, channel: str, others: Sequence[Run]) -> dict[str, Any]:
    """The options of `pinfold run` that do a run's work again, on the channel as it is by then.

    A file that several runs have written belongs to the last of them. A table keeps the
    later version of each item by itself.
    """
    plan, output = run.plan, inputs.output_of(run)
    later = (each for each in others if each.start.started_at > run.start.started_at)
    return {
        "channel": channel,
        "dry-run": not plan.actions,
        "input": f"run:{run.id}" if plan.input.read else plan.input.source,
        "at": plan.scheduled_for and plan.scheduled_for.isoformat(),
        "out": None if output in map(inputs.output_of, later) and not is_table(output) else output,
    }


def manual_commands(run: Run, channel: str, others: Sequence[Run]) -> dict[str, str]:
    """The commands that undo one run, and do all its work again."""
    options = _rerun_options(run, channel, others).items()
    flags = ([f"--{name}"] + [value] * (value is not True) for name, value in options if value)
    words = [word for flag in flags for word in flag]
    again = shlex.join(["pinfold", "run", run.plan.flow, *words])
    return {"undo": f"pinfold undo {run.id}", "again": again}


def recover(
    bad_runs: Sequence[Run], channel: str, others: Sequence[Run], *, undo: bool, reprocess: bool
) -> list[RecoveryResult]:
    """`others` are all the runs of the bad release, oldest first. `reprocess` restates them all."""
    results = {run.id: RecoveryResult(run.id) for run in bad_runs}
    if reprocess and bad_runs:
        _restate(bad_runs, channel, others, results, undo=undo)
    elif undo:
        for run in reversed(bad_runs):  # Runs may share business keys.
            try:
                results[run.id].undone = len(_run_command(run, "undo", run.id, yes=True)["undone"])
            except PinfoldError as error:
                results[run.id].error = str(error)
    return list(results.values()) if undo or reprocess else []


def _restate(
    bad_runs: Sequence[Run],
    channel: str,
    others: Sequence[Run],
    results: dict[str, RecoveryResult],
    *,
    undo: bool,
) -> None:
    def result(run_id: str) -> RecoveryResult:
        return results.setdefault(run_id, RecoveryResult(run_id))

    first = min([*bad_runs, *others], key=lambda run: run.began_at)
    options = {"channel": channel, "since": first.began_at.isoformat(), "no_undo": not undo}
    try:
        report = _run_command(first, "restate", first.plan.flow, yes=True, **options)
    except commands.CommandFailed as failure:
        report, results[bad_runs[0].id].error = failure.answer, str(failure)
    undone = Counter(each["run_id"] for each in report.get("undone", ()))
    for run_id in [*results, *undone] if undo else ():
        result(run_id).undone = undone[run_id]
    for each in report.get("runs", ()):
        result(each["restates"]).reprocessed_as = each["run_id"]
    for run in bad_runs if "runs" in report else ():
        again = _rerun_options(run, channel, others)
        if run.plan.input.read:
            if run.id not in report["stale_files"]:
                continue
            again["dry-run"] = True  # Only its file is left, whose items later runs have.
        try:
            pace = {name: run.start.settings.get(name) for name in _PACE}
            rerun = _run_command(run, "run", run.plan.flow, **again | pace)["run_id"]
            results[run.id].reprocessed_as = results[run.id].reprocessed_as or rerun
        except PinfoldError as error:
            results[run.id].error = str(error)


def _run_command(run: Run, *arguments: str, **options: object) -> dict[str, Any]:
    return commands.run(
        *arguments,
        options=options,
        cwd=inputs.project_root(),
        store=run.folder.store.address,
        env=children.worker_environment(),
    )
