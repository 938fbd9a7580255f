"""Replies that an earlier release read strictly keep their verdicts, and a new run reads them."""

import shutil

import pytest

from compatibility import odd_replies
from compatibility.stored_release import FIXTURES, StoredRelease

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture
def old(tmp_path, endpoint):
    old = StoredRelease("odd-replies-2816551", tmp_path, endpoint)
    objects = FIXTURES / "release-2816551/store/files"  # The wheel is among them.
    shutil.copytree(objects, old.store_folder / "files", dirs_exist_ok=True)
    endpoint.script = odd_replies.script
    return old


def verdicts(lines):
    return {
        line["id"]: line["violations"][0]["rule"] if line["violations"] else line["status"]
        for line in lines
    }


def test_the_run_replays_to_its_bytes_and_a_new_run_accepts_the_replies(old, endpoint):
    run = old.runs["odd"]
    replay = old.json("replay", run, "--out", "then.jsonl")
    assert (replay["identical"], replay["on_stored_wheel"], endpoint.requests) == (True, False, [])
    assert (old.root / "then.jsonl").read_bytes() == old.expected_results(run)

    old.pinfold("rerun", run, "--out", "now.jsonl", status=None)
    then, now = old.lines("then.jsonl"), old.lines("now.jsonl")
    wrapped = ["prose", "thoughts", "quoted", "nested", "function-prose"]
    assert verdicts(then) == {
        **dict.fromkeys(["plain", "digits"], "accepted"),
        **dict.fromkeys([*wrapped, "refusal"], "schema"),
        **dict.fromkeys(["no-finish", "too-long"], "errored"),
    }
    assert verdicts(now) == {
        **dict.fromkeys(["plain", "digits", *wrapped, "no-finish"], "accepted"),
        "refusal": "refusal",
        "too-long": "context-length",
    }
    totals = [line["output"]["total"] for line in [*then, *now] if line["id"] == "digits"]
    assert totals == ["1234567890123456.8", odd_replies.LONG_TOTAL]


def test_a_resume_keeps_the_verdicts_and_asks_only_for_the_errored_items(old, endpoint):
    old.pinfold("run", "--resume", old.runs["odd"], "--out", "resumed.jsonl", status=1)
    assert sorted(each.text for each in endpoint.requests) == ["no-finish", "too-long"]
    before = old.expected_results(old.runs["odd"]).decode().splitlines()
    changed = [line for line in old.read("resumed.jsonl").splitlines() if line not in before]
    assert len(changed) == 2
