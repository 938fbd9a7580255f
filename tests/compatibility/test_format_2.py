"""Stored runs with files, each kind of step, and waits still open and replay."""

import pytest

from compatibility import letters
from compatibility.stored_release import StoredRelease

pytestmark = pytest.mark.usefixtures("prefect_server")


def test_it_is_whole_after_gc_replays_to_its_bytes_and_runs_again(tmp_path, endpoint):
    old = StoredRelease("store-2", tmp_path, endpoint)
    run, endpoint.script = old.runs["letters"], letters.script
    old.pinfold("gc", "--yes")
    assert old.json("verify")["problems"] == []

    replay = old.json("replay", run, "--out", "then.jsonl")
    assert (replay["identical"], endpoint.requests) == (True, [])
    assert (old.root / "then.jsonl").read_bytes() == old.expected_results(run)

    old.pinfold("rerun", run, "--out", "now.jsonl")
    outputs = {line["id"]: line["output"] for line in old.lines("now.jsonl")}
    assert outputs == {line["id"]: line["output"] for line in old.lines("then.jsonl")}
    assert (outputs["smudged.txt"], outputs["stamp.png"]) == ({"sum": 11}, {"sum": 100})


def test_a_run_that_waited_for_a_batch_and_for_a_person_is_whole_and_replays(tmp_path, endpoint):
    old = StoredRelease("store-2-waited", tmp_path, endpoint)
    run = old.runs["payouts"]
    assert old.json("verify")["problems"] == []

    assert old.json("replay", run, "--out", "then.jsonl")["identical"]
    assert (old.root / "then.jsonl").read_bytes() == old.expected_results(run)
    outputs = [line["output"] for line in old.lines("then.jsonl")]
    assert outputs == [{"amount": 5}, {"amount": 200}, {"amount": 300}, None]
