"""Getting a run back from git and DVC."""

import random
import shutil

import pytest

from harness.commands import Started
from harness.endpoint import Fail
from harness.projects import Project

PROMPT = "artifacts/prompts/classify.md"


def _fickle(request):
    return {"label": random.choice(["positive", "negative", "neutral"])}


@pytest.mark.slow
def test_both_dvc_routes_give_the_original_bytes_with_no_model_call(
    project, endpoint, bucket, tmp_path
):
    project.use(bucket).items(range(30))
    endpoint.script = _fickle
    project.pinfold("run", "--out", "earlier.jsonl")
    assert "so this one is live" not in project.dvc("repro").stderr
    assert project.read("build/results.jsonl") == project.read("earlier.jsonl")
    # Now dvc.lock is made to name a later run, which must then win over the earliest.
    later = project.json("run", "--out", "build/results.jsonl")
    project.dvc("commit", "--force", "run")
    original, metrics = project.read("build/results.jsonl"), project.read("build/metrics.json")
    assert original != project.read("earlier.jsonl")
    project.dvc("push")
    commit = project.commit()
    project.append(PROMPT, "A later edit")
    project.commit()
    endpoint.reset()
    endpoint.script = lambda request: Fail(500)

    clone = project.clone(tmp_path / "clone")
    clone.git("checkout", "-q", commit)
    clone.dvc("pull")
    forced = clone.dvc("repro", "-f", "-s", "run")

    assert f"Replaying run {later['run_id']}" in forced.stderr
    assert (clone.read("build/results.jsonl"), clone.read("build/metrics.json")) == (
        original,
        metrics,
    )
    assert clone.git("status", "--porcelain") == ""

    # The team squashes its history, loses its caches and collects its remote.
    project.write(PROMPT, "Nothing of the old prompt")
    project.build().git("checkout", "-q", "--orphan", "squashed")
    project.commit()
    project.dvc("gc", "-w", "-c", "--force")
    shutil.rmtree(project.root / ".dvc/cache")
    prompt = next(each for each in later["artifacts"] if each["kind"] == "prompt")
    assert f"files/md5/{prompt['md5'][:2]}/{prompt['md5'][2:]}" not in bucket.keys()  # noqa: SIM118
    audit = Project(tmp_path / "audit")
    project.pinfold("checkout", later["run_id"], audit.root, env={"PINFOLD_CACHE": tmp_path / "c"})
    for key in bucket.keys():  # noqa: SIM118
        bucket.client.delete_object(Bucket=bucket.name, Key=key)

    for _ in range(2):
        assert f"Replaying run {later['run_id']}" in audit.dvc("repro").stderr
        assert audit.read("build/results.jsonl") == original
    audit.append(PROMPT, "Forged")
    assert f"{PROMPT} is not the file that ran" in audit.dvc("repro", status=255).stderr
    assert endpoint.requests == []


def test_reuse_runs_live_where_no_run_fits_and_says_so(project, tmp_path):
    dry = project.json("run", "--dry-run")
    live = project.pinfold("run", "--reuse", "--json")
    assert "so this one is live" in live.stderr
    assert (live.json["live_calls"], live.json["run_id"] == dry["run_id"]) == (5, False)

    reused = project.json("run", "--reuse")
    assert (reused["run_id"], reused["live_calls"]) == (live.json["run_id"], 0)

    project.pinfold("promote", "--force", "--reason", "a test")
    command = ["run", "--channel=production", "--reuse", "--json", "--input"]
    store = {"PINFOLD_STORE": project.store.backend.url}
    elsewhere = Started([*command, project.root / "data/items.csv"], tmp_path, store).wait()
    assert elsewhere.json["reused"]


def test_a_past_commit_runs_without_touching_the_working_tree(project, endpoint):
    project.git("tag", "v1")
    at_v1 = project.json("run")
    project.write(PROMPT, "Second prompt")
    project.edit("tasks/schemas.py", "label:", "mood:")
    project.commit()
    project.write(PROMPT, "Uncommitted prompt")
    untouched = project.git("status", "--porcelain", "--ignored"), project.read("dvc.lock")
    endpoint.reset()

    run = project.json("run", "--rev", "v1")

    assert (run["bundle_id"], run["commit"], run["dirty"]) == (
        at_v1["bundle_id"],
        at_v1["commit"],
        False,
    )
    assert run["counts"]["accepted"] == 5
    assert endpoint.requests[0].system.startswith("You label")
    assert (
        project.git("status", "--porcelain", "--ignored"),
        project.read("dvc.lock"),
    ) == untouched
    assert "no commit or tag" in project.pinfold("run", "--rev", "v9", status=2).error


def _worktree(project, folder):
    project.git("worktree", "add", "-q", "--detach", folder)
    return Project(folder)


def _shallow_and_detached(project, folder):
    clone = project.clone(folder, "--depth", "1")
    clone.git("checkout", "-q", "--detach")
    return clone


def _subfolder(project, folder):
    nested = project.clone(folder / "teams" / "support desk")
    shutil.rmtree(nested.root / ".git")
    Project(folder).git("init", "-q")
    Project(folder).commit()
    return nested


@pytest.mark.parametrize("arrange", [_worktree, _shallow_and_detached, _subfolder])
def test_any_kind_of_checkout_runs_a_commit_and_replays(project, arrange, tmp_path):
    expected = project.read("build/bundle/_frozen/manifest.json")
    other = arrange(project, tmp_path / "other")

    run = other.json("run")
    past = other.json("run", "--rev", "HEAD")

    assert other.read("build/bundle/_frozen/manifest.json") == expected
    assert (run["commit"], run["dirty"]) == (other.git("rev-parse", "HEAD"), False)
    assert (past["bundle_id"], past["commit"]) == (run["bundle_id"], run["commit"])
    assert other.json("replay", run["run_id"])["identical"]
