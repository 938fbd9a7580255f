"""Scratch folders, in a cache that containers may share."""

import subprocess
import sys
from pathlib import Path

from pinfold import cache

LEAVE = "from pinfold import cache; s = cache.scratch(); print(s.__enter__(), flush=True); "


def test_scratch_folders_go_when_their_process_has_died_and_never_before(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path))
    with cache.scratch() as in_use:
        # To this process no pid exists, as if it were in another PID namespace.
        blind = "import os, psutil; psutil.pid_exists = lambda pid: False; "
        command = [sys.executable, "-c", blind + LEAVE + "os._exit(0)"]
        left = subprocess.check_output(command, text=True).strip()
        assert in_use.exists()
        assert Path(left).exists()
        with cache.scratch() as third:
            assert set(in_use.parent.iterdir()) == {in_use, third}


def test_a_relative_cache_stays_where_it_first_was(tmp_path, monkeypatch):
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setenv("PINFOLD_CACHE", "../cache")
    for folder in "a", "a/b":
        monkeypatch.chdir(tmp_path / folder)
        assert cache.folder("locks") == tmp_path / "cache/locks"
