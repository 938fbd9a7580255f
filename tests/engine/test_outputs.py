"""Which file a run's results go to, and which they must leave alone."""

import pytest

from harness import production
from harness.production import MISTAKE, PROMPT

LATEST = "var/latest.jsonl"


def _with_an_output(project):
    project.edit("params.yaml", "concurrency: 8", f"output: {LATEST}")
    return project


def test_a_trial_by_hand_leaves_the_configured_output_and_its_input_alone(project):
    _with_an_output(project).items(["one"], "one.csv")
    project.pinfold("run", "--input", "one.csv")
    assert len(project.lines(LATEST)) == 1

    project.pinfold("run", "--dry-run")
    assert len(project.lines(LATEST)) == 1
    rows = project.read("one.csv")
    refused = project.pinfold("run", "--input", "one.csv", "--out", "data/../one.csv", status=2)
    assert "is the input too" in refused.error
    assert project.read("one.csv") == rows


@pytest.mark.slow
def test_reprocessing_an_old_run_keeps_a_newer_ones_output(project, endpoint):
    endpoint.script = production.script
    production.release(_with_an_output(project))
    project.append(PROMPT, MISTAKE)
    production.release(project)
    for texts, status in (["hard"] * 8, 1), (["easy"] * 2, 0):
        project.items(texts)
        project.pinfold("run", "--channel", "production", status=status)

    older, _ = project.json("watch", "--reprocess")["mended"]

    # The newer run has later versions of the other two.
    assert project.json("show", older["reprocessed_as"])["counts"]["accepted"] == 6
    assert [line["output"]["label"] for line in project.lines(LATEST)] == ["positive"] * 2


def test_a_bad_argument_is_refused_before_any_call(project, endpoint):
    mistakes = {
        ("run", "--metrics", "data"): "data: is a folder",
        ("eval", "--junit", "data"): "data: is a folder",
        ("eval", "--against", "staging", "--threshold", 0.9): "drop --threshold",
        ("eval", "--against", ""): "--against is empty",
        ("run", "--channel", ""): "--channel is empty",
        ("run", "--input", ""): "--input is empty",
        ("rollback", "--to", ""): "--to is empty",
    }
    for command, message in mistakes.items():
        assert message in project.pinfold(*command, status=2).error
    assert not endpoint.requests
