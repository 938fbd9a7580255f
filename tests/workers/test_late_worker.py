"""A worker that starts in the middle of a resumed run, in the place of one that died."""

import pytest

from harness.endpoint import Fail, Say

TOOL = """
import os
import time
from pathlib import Path

def ping() -> str:
    if not (died := Path({marker!r})).exists():
        died.touch()
        time.sleep(3)  # For its worker to upload the calls so far.
        os._exit(1)
    return "pong"
"""


@pytest.mark.slow
def test_it_counts_each_attempts_spending_once(project, endpoint, tmp_path):
    project.write("tasks/tools.py", TOOL.format(marker=str(tmp_path / "died")))
    project.append("artifacts/agents/classify.yaml", "tools: [tasks.tools:ping]\n")
    # 41 replies of 110 tokens fit. They would not if those before the death counted twice.
    project.append("artifacts/policies/classify.yaml", "tools: [ping]\nbudget: {tokens: 4800}\n")
    project.edit("params.yaml", "concurrency: 8", "concurrency: 1")
    project.freeze().items(f"text {n}" for n in range(1, 41))
    spent, good = Fail(429, code="insufficient_quota"), {"label": "neutral"}
    endpoint.script = lambda request: spent if request.text == "text 11" else good
    project.pinfold("run", status=4)

    def script(request):
        return Say(calls=[("ping", {})]) if (request.text, request.turn) == ("text 35", 0) else good

    endpoint.script = script
    resumed = project.json("run", "--resume", "latest", "--task-runner", "processes")

    assert (tmp_path / "died").exists()
    assert resumed["counts"]["accepted"] == 40
