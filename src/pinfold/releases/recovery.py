"""After a rollback: undoing the bad runs' actions, and processing their input again."""

import shlex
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


def _output_path(run: Run) -> str | None:
    written = run.start.settings.get("output")
    return inputs.from_project_root(str(written)) if written else None


def _rerun_options(run: Run, channel: str, others: Sequence[Run]) -> dict[str, Any]:
    """The options of `pinfold run` that do a run's work again, on the channel as it is by then.

    A file that several runs have written belongs to the last of them. A table keeps the
    later version of each item by itself.
    """
    plan, output = run.plan, _output_path(run)
    later = (each for each in others if each.start.started_at > run.start.started_at)
    return {
        "channel": channel,
        "dry-run": not plan.actions,
        "input": f"run:{run.id}" if plan.input.read else plan.input.source,
        "at": plan.scheduled_for and plan.scheduled_for.isoformat(),
        "out": None if output in map(_output_path, later) and not is_table(output) else output,
    }


def manual_commands(run: Run, channel: str, others: Sequence[Run]) -> dict[str, str]:
    """The commands that do by hand what `recover` does."""
    options = _rerun_options(run, channel, others).items()
    flags = ([f"--{name}"] + [value] * (value is not True) for name, value in options if value)
    words = [word for flag in flags for word in flag]
    again = shlex.join(["pinfold", "run", run.plan.flow, *words])
    return {"undo": f"pinfold undo {run.id}", "again": again}


def recover(
    bad_runs: Sequence[Run], channel: str, others: Sequence[Run], *, undo: bool, reprocess: bool
) -> list[RecoveryResult]:
    """Undo and reprocess runs, given oldest first. A run whose undo fails is not reprocessed."""
    outcomes = {run.id: RecoveryResult(run.id) for run in bad_runs}
    # Runs may share business keys, and a key that is still in effect is not acted on again.
    for run in reversed(bad_runs) if undo else ():
        try:
            outcomes[run.id].undone = len(_run_command(run, "undo", run.id, yes=True)["undone"])
        except PinfoldError as error:
            outcomes[run.id].error = str(error)
    for run in (each for each in bad_runs if reprocess and not outcomes[each.id].error):
        pace = {name: run.start.settings.get(name) for name in _PACE}
        try:
            options = _rerun_options(run, channel, others) | pace
            again = _run_command(run, "run", run.plan.flow, **options)
            outcomes[run.id].reprocessed_as = again["run_id"]
        except PinfoldError as error:
            outcomes[run.id].error = str(error)
    return list(outcomes.values()) if undo or reprocess else []


def _run_command(run: Run, *arguments: str, **options: object) -> dict[str, Any]:
    return commands.run(
        *arguments,
        options=options,
        cwd=inputs.project_root(),
        store=run.folder.store.address,
        env=children.worker_environment(),
    )
