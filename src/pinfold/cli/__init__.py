"""The command line: arguments in, tables or JSON out. Commands import what they need late."""

from pinfold.cli import inspecting, projects, running  # noqa: F401  (They add their commands.)
from pinfold.cli.frame import app


def main() -> None:
    app(prog_name="pinfold")
