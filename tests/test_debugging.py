"""`breakpoint()` in a project's code, at a real terminal."""

import os
import pty
import subprocess
import sys
import time

SCRIPT = """
import time

from pinfold import progress, threads
from pinfold.recording.time_limit import TimeLimit


def look(item):
    breakpoint()
    return item


limit = TimeLimit(0.2)
with progress.meter("Labelling", 3):
    time.sleep(0.1)
    threads.in_thread(lambda: look("T-" + "7")).result()
with progress.meter("Later", 3):
    print("expired:", limit.expired)
"""


def read_until(terminal, wanted):
    shown = ""
    while wanted not in shown:
        shown += os.read(terminal, 4096).decode(errors="replace")
    return shown


def test_the_progress_bar_and_the_time_limit_give_way_to_a_breakpoint():
    ours, theirs = pty.openpty()
    script = f"from pinfold import log; log.to_stderr()\n{SCRIPT}"
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(
        [sys.executable, "-c", script], **streams, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        assert "Labelling" in read_until(ours, "(Pdb) ")
        time.sleep(0.6)  # Time for two refreshes of the bar.
        os.write(ours, b"p item\nc\n")
        after = read_until(ours, "expired: False")
    os.close(ours)
    assert "'T-7'" in after
    assert "of 3" not in after
    assert "\x1b[2K" not in after
