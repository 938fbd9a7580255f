"""What `pinfold --help` lists."""

import pytest
import typer.main

from harness.commands import Started
from pinfold.cli import app
from pinfold.cli.command import GROUPS

COMMANDS = typer.main.get_command(app).commands
SUMMARIES = {name: command.help.splitlines()[0] for name, command in COMMANDS.items()}


def test_every_command_is_in_exactly_one_group():
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(COMMANDS)


@pytest.mark.parametrize("columns", [None, 40, 80, 200])
def test_commands_are_listed_by_group_with_no_summary_cut_off(tmp_path, columns):
    shown = Started(["--help"], tmp_path, {"COLUMNS": columns}).wait().stdout

    # A narrow terminal wraps a summary, and may do so at a hyphen.
    unwrapped = "".join(shown.split())
    for title, names in GROUPS.items():
        section = f"{title}:" + "".join(name + SUMMARIES[name] for name in names)
        assert "".join(section.split()) in unwrapped


def test_each_summary_is_a_sentence_on_one_line_of_80_columns(tmp_path):
    shown = Started(["--help"], tmp_path, {"COLUMNS": 80}).wait().stdout

    assert max(map(len, shown.splitlines())) <= 80
    assert [each for each in SUMMARIES.values() if not each.endswith(".")] == []
    assert [each for each in SUMMARIES.values() if each not in shown] == []
