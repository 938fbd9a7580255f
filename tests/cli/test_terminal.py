"""The command line, as a terminal gets it."""

import re

import pytest

from harness.commands import Started
from pinfold.cli.terminal import line, table

GREEN = "\x1b[32m"


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return monkeypatch


@pytest.mark.parametrize("columns", [20, 60, 80, 200])
def test_no_cell_is_cut_however_narrow_the_terminal(terminal, capsys, columns):
    terminal.setenv("COLUMNS", str(columns))
    header = ["run", "started", "flow", "accepted", "bundle", "note"]
    short = ["3f8bc486b578a6aa", "2026-12-25 20:52:08", "振り分け", "6/6", "43c8508f1218"]
    table(header, [[*short, "§" * 100]])

    shown = re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out)
    assert [each for each in header + short if each not in shown] == []
    assert shown.count("§") == 100


def test_no_color_takes_the_colour_away(terminal, capsys):
    line("accepted")
    assert GREEN in capsys.readouterr().out

    terminal.setenv("NO_COLOR", "1")
    line("accepted")
    assert capsys.readouterr().out == "accepted\n"


def test_a_shell_gets_completions(tmp_path):
    asking = {"_PINFOLD_COMPLETE": "complete_bash", "COMP_WORDS": "pinfold gc --k", "COMP_CWORD": 2}
    assert Started([], tmp_path, asking).wait().stdout.split() == ["--keep-days", "--keep-last"]
