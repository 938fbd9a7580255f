"""What a released version stored still opens, replays, resumes, forks and is undone."""

import json
from collections import Counter

import pytest

from compatibility.stored_release import FIXTURES, StoredRelease
from compatibility.support_desk import is_for_label
from harness import other_pinfold

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture
def command_variables(request, tmp_path):
    """Another Pinfold cannot be a warm fork, so it is `make test-cold` that rewords the gate."""
    return other_pinfold.reworded(tmp_path / "later") if request.config.getoption("cold") else {}


@pytest.fixture(params=sorted(each.name for each in FIXTURES.glob("release-*")))
def old(request, tmp_path, endpoint, command_variables):
    return StoredRelease(request.param, tmp_path, endpoint, command_variables)


def stored_runs(old):
    """Trials too, which `pinfold runs` leaves out."""
    return sorted(folder.name for folder in old.store_folder.glob("runs/*"))


def without_messages(results):
    """The wording of a violation is for people, and may change."""
    lines = [json.loads(line) for line in results.splitlines()]
    for violation in (each for line in lines for each in line["violations"]):
        del violation["message"]
    return lines


@pytest.mark.slow
def test_the_store_is_whole_and_its_runs_and_releases_are_listed(old):
    assert old.json("verify")["problems"] == []

    listed = {run["run_id"]: run["status"] for run in old.json("runs")["runs"]}
    assert {name: listed[run] for name, run in old.runs.items()} == {
        "first": "succeeded",
        "second": "succeeded",
        "fork": "succeeded",
        "raised": "failed",
        "crashed": "crashed",
    }
    first, second = old.json("history")["releases"]
    assert first["evidence"]["verdict"] == "pass"
    assert second["previous"] == first["bundle_id"]


@pytest.mark.slow
def test_a_run_and_an_items_steps_are_shown(old):
    first = old.runs["first"]
    assert "8 accepted, 12 rejected, 1 errored" in old.pinfold("show", first).stdout
    assert "the flow gave up" in old.json("show", old.runs["raised"])["reason"]

    steps = old.json("show", first, "--item", "A6")["item"]["steps"]
    assert [step["step"] for step in steps] == ["words", "label", "reply", "archive"]
    assert [call["kind"] for call in steps[2]["calls"]] == ["tool", "retrieval", "model", "model"]
    [refusal] = steps[2]["refusals"]
    assert refusal["violations"] == [
        {"rule": "soon", "message": "this must hold: output.days <= 7"}
    ]

    cut_off = old.json("show", old.runs["crashed"], "--item", "C6")["item"]["steps"][-1]
    assert (cut_off["step"], cut_off["status"]) == ("reply", None)


@pytest.mark.slow
def test_the_evidence_reaches_factors_and_the_report(old):
    factors = old.json("factors", "--channel", "production")["factors"]
    tested = {each["factor"]: each["ablation"]["state"] for each in factors if each["tested"]}
    assert tested == {"prompt:reply#sources": "matters"}

    pages = " ".join(old.json("report")["pages"])
    [evaluation], [ablation] = (
        [path.stem.partition("-")[2] for path in old.store_folder.glob(f"{kind}/**/*.json")]
        for kind in ("evals", "experiments")
    )
    assert [each for each in [*old.runs.values(), evaluation, ablation] if each not in pages] == []


@pytest.mark.cold
def test_every_ended_run_replays_to_its_recorded_bytes(old, endpoint):
    ended = [run for run in stored_runs(old) if run != old.runs["crashed"]]
    assert len(ended) > len(old.runs)
    for run in ended:
        out = old.root / f"{run}.jsonl"
        replay = old.json("replay", run, "--out", out)
        assert (replay["identical"], replay["on_stored_wheel"]) == (True, False)
        assert (out.read_bytes() if out.exists() else None) == old.expected_results(run)
    assert endpoint.requests == []
    assert old.world_log() == []


@pytest.mark.cold
def test_a_run_that_a_later_gate_would_judge_differently_replays_on_its_own_wheel(old, endpoint):
    run, strict = old.runs["second"], "    json_object(text)\n"
    later = other_pinfold.edited(
        old.root / "strict", "gate/parsing.py", strict, "    json_object('')\n"
    )

    replay = old.pinfold("replay", run, "--out", "again.jsonl", "--json", env=later)

    assert replay.json["on_stored_wheel"]
    assert "Trying the version that made the run" in replay.stderr
    assert (replay.json["identical"], replay.json["live_calls"]) == (True, 0)
    assert (old.root / "again.jsonl").read_bytes() == old.expected_results(run)
    assert (endpoint.requests, old.world_log()) == ([], [])


@pytest.mark.slow
def test_the_crashed_run_resumes_and_pays_only_for_what_it_had_not_recorded(old, endpoint):
    run = old.runs["crashed"]
    resumed = old.json("run", "--resume", run, "--out", "resumed.jsonl")

    assert (resumed["status"], resumed["attempt"]) == ("succeeded", 2)
    # C6 was waiting for its repair, and C8 and C9 need a second turn.
    asked = Counter((each.text.partition(":")[0], each.turn) for each in endpoint.requests)
    assert asked == Counter([("C6", 1), ("C7", 0), ("C8", 0), ("C8", 1), ("C9", 0), ("C9", 1)])
    # C1 had its refund before the crash, and C4 is rejected.
    assert sorted(old.world_log()) == [
        *(f"archive C{number}" for number in (1, 2, 3, 5, 6, 7, 8, 9)),
        *(f"read plan_of C{number}" for number in (7, 8, 9)),
        "refund C8",
    ]
    results = old.read("resumed.jsonl")
    assert without_messages(results) == without_messages(old.expected_results(run))

    so_far = len(endpoint.requests), old.world_log()
    assert old.json("replay", run, "--out", "replayed.jsonl")["identical"]
    assert old.read("replayed.jsonl") == results
    assert (len(endpoint.requests), old.world_log()) == so_far
    assert old.json("verify", run)["problems"] == []


@pytest.mark.slow
def test_a_fork_asks_only_what_its_change_reaches(old, endpoint, command_variables):
    change = "prompt:reply#tone=Be formal."
    fork = old.json("fork", old.runs["first"], "--set", change, "--out", "forked.jsonl")

    assert fork["parent"] == old.runs["first"]
    expected = old.expected_results(old.runs["first"])
    assert without_messages(old.read("forked.jsonl")) == without_messages(expected)
    # The first agent's calls come from the recording, but for a repair that has been reworded.
    again = [each for each in endpoint.requests if is_for_label(each)]
    assert [each.said for each in again if "Reworded" not in str(each.said)] == []
    assert bool(again) == bool(command_variables)
    assert {"Be formal." in each.system for each in endpoint.requests if each not in again} == {
        True
    }
    assert [line for line in old.world_log() if not line.startswith("read ")] == []
    assert old.json("replay", fork["run_id"])["identical"]


@pytest.mark.slow
def test_undo_reverses_each_action_that_a_run_took(old):
    # A1 was archived by the first run, so the second has only B1's two actions.
    assert old.json("undo", old.runs["second"], "--yes")["remaining"] == []
    assert old.world_log() == ["undo archive B1", "undo refund B1"]

    assert old.json("undo", old.runs["crashed"], "--yes")["remaining"] == []
    assert old.world_log()[2:] == ["undo refund C1"]

    assert old.json("undo", old.runs["first"], "--yes")["remaining"] == []
    assert sorted(old.world_log()[3:]) == sorted(
        [*(f"undo archive A{number}" for number in (1, 2, 3, 6, 7, 8, 9, 10)), "undo refund A3"]
    )
    assert old.json("undo", old.runs["first"])["planned"] == []
