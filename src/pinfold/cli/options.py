"""The arguments and options that several commands share, and the functions that interpret them."""

import os
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pinfold.errors import UsageError

if TYPE_CHECKING:
    from pinfold.store import Store
    from pinfold.store.runs import Run

RunArg = Annotated[str, Argument(metavar="RUN", help="A run id, a prefix of one, or `latest`.")]
FlowArg = Annotated[
    str | None, Argument(metavar="[FLOW]", help="Needed where the project has several.")
]
CasesOpt = Annotated[str | None, Option(metavar="FILE", help="Use these cases, not the suite's.")]
ChannelOpt = Annotated[str, Option(metavar="NAME", help="The flow's release channel.")]
ConcurrencyOpt = Annotated[int | None, Option(min=1, help="Items in progress at once.")]
EnvOpt = Annotated[
    Literal["locked", "current"] | None,
    Option(help="The packages: those of the bundle's lock, as by default, or the installed ones."),
]
RunEnvOpt = Annotated[
    Literal["locked", "current", "recorded"] | None,
    Option(
        help="The packages: the bundle's lock, the installed ones, or all that the run had. "
        "The default is the lock, except for the working tree and runs that did not have it."
    ),
]
OutOpt = Annotated[
    str | None, Option(metavar="FILE", help="Write the results: .jsonl, .csv or .parquet.")
]
FromOpt = Annotated[
    str | None, Option("--from", metavar="CHANNEL", help="Use the bundle that this channel has.")
]
RecentOpt = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Take the runs since this day, time or age, such as 7d. The default is the 30 days "
        "up to the channel's latest run.",
    ),
]
RevOpt = Annotated[str | None, Option(help="Use a commit or tag, not the working tree.")]
SchedulerOpt = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to use.")]
TaskRunnerOpt = Annotated[
    Literal["threads", "processes", "dask"] | None, Option(help="Where agent tasks run.")
]
YesOpt = Annotated[bool, Option("--yes", help="Go ahead without asking.")]
ItemOpt = Annotated[str | None, Option(metavar="ID", help="Only this item of the run.")]
SetOpt = Annotated[
    list[str] | None,
    Option("--set", metavar="FACTOR=VALUE", help="The value is YAML, or @FILE. Repeatable."),
]


def open_store() -> "Store":
    """Open the current project's store. With PINFOLD_STORE set, no project is needed."""
    from pinfold.bundles.project import Project, store_address
    from pinfold.store import Store

    project = Project.nearest()
    if project:
        os.environ.setdefault("PINFOLD_PROJECT", str(project.root))
    return Store(store_address(project))


def find_run(name: str) -> "Run":
    from pinfold.store import runs

    return runs.find(open_store(), name)


def worker_settings(task_runner: str | None, scheduler: str | None) -> dict[str, Any]:
    if scheduler and task_runner not in (None, "dask"):
        raise UsageError(f"--scheduler needs Dask; drop it, or drop --task-runner {task_runner}")
    return {"task_runner": "dask" if scheduler else task_runner, "scheduler": scheduler}


def parse_at(text: str | None) -> datetime | None:
    """Parse `--at`. A time with no offset is local time."""
    try:
        moment = datetime.fromisoformat(text) if text else None
    except ValueError:
        raise UsageError("--at must be a time such as 2026-03-01T02:00+01:00") from None
    return moment.astimezone() if moment and not moment.tzinfo else moment
