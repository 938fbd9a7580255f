"""The command line: arguments in, tables or JSON out. Commands import what they need late."""

import importlib

from pinfold import heap, log
from pinfold.cli.frame import app, take_termination_as_interruption

# Each adds its commands as it is imported, and `--help` lists them in this order.
for _group in (
    "projects",
    "running",
    "inspecting",
    "rebuilding",
    "judging",
    "production",
    "varying",
    "reporting",
    "undoing",
    "upkeep",
):
    importlib.import_module(f"{__name__}.{_group}")


def main() -> None:
    heap.tune()
    log.to_stderr()
    take_termination_as_interruption()
    app(prog_name="pinfold")
