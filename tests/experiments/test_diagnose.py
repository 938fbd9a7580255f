"""A planted case for each diagnosis, and what the watcher does about it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import production
from harness.endpoint import Fail, Say
from harness.production import MISTAKE, POLICY, PROMPT, Deployments, release
from pinfold.errors import PinfoldError
from pinfold.records.diagnoses import Diagnosis
from pinfold.releases import rollback, watcher
from pinfold.store import channels, evidence, runs


@pytest.fixture(scope="module")
def healthy(built_minimal, shared_endpoint, tmp_path_factory):
    """One release, and a run of it that passed."""
    shared_endpoint.reset()
    project = built_minimal.copy(tmp_path_factory.mktemp("healthy") / "project")
    project.edit("params.yaml", "concurrency: 8", "retries: 0")
    release(project)
    run(project, ["easy"] * 20)
    return project


@pytest.fixture
def project(healthy, endpoint, tmp_path):
    endpoint.script = production.script
    return healthy.copy(tmp_path / "project")


def run(project, texts, status=0):
    project.items(texts, "var/input.csv")
    arguments = ("--channel", "production", "--input", "var/input.csv")
    return project.json("run", *arguments, status=status)["run_id"]


def release_with(project, words):
    project.append(PROMPT, words)
    return release(project)


def moves(project):
    return [each.kind for each in channels.history(project.store, "classify", "production")]


def stands(project):
    """The one diagnosis of a watcher that must leave the channel as it is."""
    seen = project.json("watch")
    assert (seen["rollback"], "rollback" in moves(project)) == (None, False)
    [found] = seen["diagnoses"]
    assert found["diagnosis_id"] in {
        each.id for each in evidence.list_all(project.store, Diagnosis)
    }
    return found


def passes(found):
    return [(found[side]["passed"], found[side]["trials"]) for side in ("same", "good", "control")]


def test_an_outage_is_the_environment_while_it_lasts_and_transient_after(project, endpoint):
    release_with(project, "Be brief.")
    endpoint.script = lambda request: Fail(503)
    failed = run(project, ["new"] * 4, status=4)
    found = stands(project)
    assert (found["verdict"], passes(found)) == ("environment", [(0, 8), (0, 8), (0, 8)])
    assert project.json("watch")["diagnoses"] == []

    endpoint.reset()
    said = project.pinfold("diagnose", failed).stdout
    assert f"Run {failed}: transient" in said
    assert f"pinfold run --resume {failed[:8]}" in said
    assert len(endpoint.requests) == 16


@pytest.mark.slow
def test_an_outage_of_what_only_the_new_release_uses_is_not_its_fault(project, endpoint):
    project.point_at(endpoint, name="newer")
    production.add_suite(project)
    project.freeze().pinfold("promote")
    endpoint.script = lambda request: (
        Fail(503) if request.body["model"] == "newer" else {"label": "positive"}
    )
    run(project, ["new"] * 8, status=4)
    found = stands(project)
    assert (found["verdict"], passes(found)) == ("environment", [(0, 8), (8, 8), (0, 8)])


def test_garbage_is_blamed_on_the_input_and_drift_is_still_told(project, endpoint):
    release_with(project, "Be brief.")
    endpoint.script = lambda request: Say(json.dumps(production.script(request)), model="newer")
    run(project, ["garbage"] * 8, status=1)
    found = stands(project)
    assert "newer" in found["drift"][0]
    assert (found["verdict"], passes(found)) == ("input", [(0, 8), (0, 8), (8, 8)])


def test_a_new_rule_raises_an_alarm_and_stands(project):
    project.append(POLICY, "rules: {wary: \"item.text != 'odd'\"}")
    release(project)
    failed = run(project, ["odd"] * 8, status=1)
    found = stands(project)
    assert (found["verdict"], found["new_rules"]) == ("release", ["classify.wary"])
    assert production.event_about("pinfold.alarm", run_id=failed, new_rules=["classify.wary"])


@pytest.mark.slow
def test_an_old_rule_under_another_name_is_not_new(project):
    project.append(POLICY, "rules: {calm: \"output.label != 'negative'\"}")
    release(project)
    project.edit(POLICY, "calm", "serene")
    release_with(project, MISTAKE)
    found = project.json("diagnose", run(project, ["easy"] * 8, status=1))
    assert (found["verdict"], found["new_rules"]) == ("release", [])


def test_a_bundle_that_fails_on_import_is_rolled_back(project, tmp_path, monkeypatch):
    good = channels.current(project.store, "classify", "production").bundle_id
    project.append("flows/classify.py", "import os\nassert 'IN_PRODUCTION' not in os.environ\n")
    release(project)
    monkeypatch.setenv("IN_PRODUCTION", "1")
    deployments = Deployments(project)
    [nightly] = deployments.deploy(nightly={})
    with pytest.raises(PinfoldError, match=r"flows/classify.py:9: AssertionError"):
        deployments.pull(production.new_flow_run(nightly), tmp_path / "worker")
    assert runs.find(project.store, "latest").status == "failed"

    # The watcher's machine need not have the input.
    (project.root / "data/items.csv").unlink()
    seen = project.json("watch")
    assert seen["diagnoses"][0]["finding"] == "only this bundle fails to start"
    assert seen["rollback"]["bundle_id"] == good


@pytest.mark.slow
def test_two_watchers_that_see_the_pass_rate_fall_roll_back_once(project, tmp_path, monkeypatch):
    project.edit(POLICY, "0.2", "1")
    release_with(project, MISTAKE)
    run(project, ["easy"] * 9 + ["garbage"])
    assert project.json("watch")["diagnoses"] == []
    worse = run(project, ["hard"] * 12)
    found = project.json("diagnose", worse)
    assert (found["verdict"], passes(found)) == ("release", [(0, 8), (8, 8), (0, 0)])

    together, roll_back = threading.Barrier(2, timeout=120), rollback.roll_back

    def at_the_same_moment(*arguments, **options):
        together.wait()
        return roll_back(*arguments, **options)

    def watch(store):
        return watcher.watch(store, "classify", "production", undo=False, reprocess=False)

    monkeypatch.setattr(rollback, "roll_back", at_the_same_moment)
    with ThreadPoolExecutor() as pool:
        rounds = list(pool.map(watch, [project.store, project.store]))
    [back] = [each.rollback for each in rounds if each.rollback]
    assert back.reason == f"the pass rate fell in run {worse}"
    assert [each.errors for each in rounds] == [[], []]
    assert moves(project) == ["promote", "promote", "rollback"]
