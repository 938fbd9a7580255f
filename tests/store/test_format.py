"""A store that an earlier version wrote. These tests may grow; the fixture must never change."""

import shutil

import pytest

from harness.projects import REPOSITORY, Project

FIXTURES = REPOSITORY / "tests/fixtures"


@pytest.mark.usefixtures("prefect_server")
def test_a_store_of_format_1_opens_whole_and_replays(tmp_path):
    here = Project(tmp_path)
    here.env = {"PINFOLD_STORE": shutil.copytree(FIXTURES / "store-1", tmp_path / "store")}

    assert here.json("verify")["problems"] == []
    run = here.json("show", "latest", "--item", "1")
    assert (run["status"], run["attempt"]) == ("succeeded", 2)
    kinds = {call["kind"] for step in run["item"]["steps"] for call in step["calls"]}
    assert kinds == {"random", "retrieval", "model", "tool", "action"}
    assert here.json("history")["live"]["bundle_id"] == run["bundle_id"]

    here.pinfold("replay", "latest", "--out", "results.jsonl", env={"TOOLS_ARE_DOWN": "1"})
    assert here.read("results.jsonl") == (FIXTURES / "store-1.results.jsonl").read_text()
    assert len(here.json("undo", "latest", "--yes")["undone"]) == run["counts"]["accepted"] > 0
