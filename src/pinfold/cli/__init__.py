"""The command line. Each command parses its arguments, calls a layer below and prints the result.

Every module here is imported at start-up, so each command imports the layers below it late.
"""

import importlib
import pkgutil

from pinfold import gc_tuning, log
from pinfold.cli.command import app, interrupt_on_termination

# Importing a module registers its commands.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def main() -> None:
    gc_tuning.tune()
    log.to_stderr()
    interrupt_on_termination()
    app(prog_name="pinfold")
