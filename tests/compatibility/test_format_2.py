"""A stored run with files and each kind of step still opens, replays and keeps its files."""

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
