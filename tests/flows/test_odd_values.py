"""Odd values and files, through a whole run."""

import json

import pytest

from harness.documents import write_pdf, write_png
from pinfold.records.nesting import MAX_DEPTH

pytestmark = pytest.mark.slow

FIELDS = f"""
import numpy as np


@pinfold.tool
def measure(depth: int):
    value = {{"mean": np.float32("nan"), "counts": np.arange(2)[0], "raw": b"ok"}}
    for _ in range(depth - 1):
        value = [value]
    return value


def measured(items):
    depths = {{"a": {MAX_DEPTH}, "too deep": 210}}
    return items.with_field("deep", lambda item: measure(depths[item["text"]]))
"""


def test_odd_values_replay_and_a_prompt_with_no_heading_can_be_forked(project, endpoint):
    project.append("flows/classify.py", FIELDS)
    project.edit("flows/classify.py", ".map(items)", ".map(measured(items))")
    project.write("artifacts/prompts/classify.md", "Label the text.\n")
    rows = [{"text": "a"}] * 9 + [{"text": "too deep"}]
    project.write("in.json", json.dumps({"version": 1, "examples": rows}))
    run = project.freeze().json("run", "--input", "in.json", "--out", "out.jsonl")["run_id"]

    *accepted, errored = project.read("out.jsonl").splitlines()
    assert [json.loads(line)["status"] for line in accepted] == ["accepted"] * 9
    assert f"nested over {MAX_DEPTH} levels" in errored
    replay = project.json("replay", run)
    assert (replay["identical"], replay["on_stored_wheel"]) == (True, False)
    assert '"mean": null' in json.dumps(project.json("show", run, "--item", "1"))

    project.pinfold("fork", run, "--set", "prompt:classify=Be brief.", "--item", "1")
    assert "Be brief." in json.dumps(endpoint.requests[-1].body)
    project.pinfold("fork", run, "--without", "prompt:classify", "--item", "1")
    assert "Label the text." not in json.dumps(endpoint.requests[-1].body)


def test_a_run_names_the_files_that_its_index_skips(project):
    write_pdf(project.root / "data/help/terms.pdf", "Refunds take a week")
    write_png(project.root / "data/help/logo.png")
    project.write("artifacts/indexes/help.yaml", "source: data/help\n")
    stage = "  index:\n    cmd: pinfold build indexes\n    deps: [artifacts/indexes, data/help]\n"
    project.edit("dvc.yaml", "stages:\n", f"stages:\n{stage}    outs: [build/indexes]\n")
    project.edit("dvc.yaml", "      - artifacts\n", "      - artifacts\n      - build/indexes\n")

    shown = project.pinfold("run").stderr

    assert "warning: the index skips data/help/logo.png" in shown
    assert "Indexed help: 1 document" in shown
