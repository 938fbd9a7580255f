"""The groups in which `pinfold --help` and docs/cli.md list the commands."""

from typing import Any

from typer.core import TyperGroup

GROUPS = {
    "Projects": ["init", "build", "doctor"],
    "Runs": ["run", "runs", "show", "diff", "report"],
    "Rebuilding a run": ["replay", "rerun", "checkout"],
    "Actions": ["undo", "settle"],
    "Releases": ["eval", "promote", "rollback", "history", "diagnose", "watch"],
    "Scheduling": ["deploy", "serve", "backfill"],
    "Experiments": ["fork", "ablate", "bisect", "shadow", "factors"],
    "The store": ["verify", "gc"],
}


class GroupedCommands(TyperGroup):
    """Lists the first line of each command's docstring. Typer would cut it to fit."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        summary = {name: (each.help or "").split("\n")[0] for name, each in self.commands.items()}
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary[name]) for name in names])
