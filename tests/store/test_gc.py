import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.services import eventually
from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.records.bundles import Claim
from pinfold.records.encoding import Record, now
from pinfold.records.releases import Release, ReleaseEvidence
from pinfold.store import channels, gc, runs
from pinfold.store.audit import Audit
from pinfold.store.gc import Retention
from pinfold.store.objects import bundle_keys

EVERYTHING = Retention(days=0, last=0)


@pytest.fixture(scope="module")
def three_runs(built_minimal, tmp_path_factory, shared_endpoint):
    """Each on a bundle of its own."""
    shared_endpoint.reset()
    project, made = built_minimal.copy(tmp_path_factory.mktemp("gc") / "project"), []
    for name in "abc":
        project.write("artifacts/prompts/classify.md", f"Prompt {name}")
        project.items([f"private words of {name}"])
        made.append(project.freeze().json("run"))
    return project, made


@pytest.fixture
def history(three_runs, endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "SETTLE_SECONDS", 0)
    return three_runs[0].copy(tmp_path / "project"), three_runs[1]


def _beside_deliveries(store):
    """A delivery outlives its run, so that an incremental run knows what it cannot know."""
    return {key for key in store.keys("") if not key.startswith("deliveries/")}


def _whole(store):
    examination = Audit(store)
    examination.check_all()
    return examination.problems == []


def test_gc_shows_its_plan_and_keeps_what_releases_and_kept_runs_need(history):
    project, (a, b, c) = history
    fields = {"flow": "classify", "channel": "production", "number": 1, "kind": "promote"}
    empty = dict.fromkeys(["previous", "commit", "reason"])
    more = {"dirty": False, "by": "t", "overrode": [], "evidence": ReleaseEvidence(), "writer": "w"}
    channels.append(
        project.store, Release(bundle_id=a["bundle_id"], at=now(), **fields, **empty, **more)
    )
    before = list(project.store.keys(""))
    assert project.json("gc")["runs"] == []

    plan = project.json("gc", "--keep-days", 0, "--keep-last", 1, status=2)
    assert (plan["deleted"], plan["bundles"]) == (False, [b["bundle_id"]])
    assert plan["runs"] == sorted([a["run_id"], b["run_id"]])
    assert list(project.store.keys("")) == before

    done = project.json("gc", "--keep-days", 0, "--keep-last", 1, "--yes")
    assert done == plan | {"deleted": True}
    assert list(runs.newest(project.store)) == [c["run_id"]]
    assert _whole(project.store)
    assert project.json("run", "--channel", "production")["bundle_id"] == a["bundle_id"]


def test_one_run_is_erased_on_request_with_all_of_its_words(history):
    project, (a, b, c) = history
    project.pinfold("gc", "--run", b["run_id"][:8], "--yes")

    store = project.store
    assert list(runs.newest(store)) == [c["run_id"], a["run_id"]]
    assert not [key for key in _beside_deliveries(store) if b["run_id"] in key]
    assert not [key for key in store.keys("") if b"words of b" in store.get(key)]
    assert _whole(store)


def test_gc_leaves_a_run_in_progress_alone(history, endpoint):
    project, _ = history
    asked, go_on = threading.Event(), threading.Event()
    endpoint.script = lambda request: (asked.set(), go_on.wait(60), {"label": "neutral"})[-1]
    command = project.start("run", "--json")
    assert asked.wait(60)

    store = project.store
    assert len(gc.sweep(store, EVERYTHING, gc.survey(store, EVERYTHING)).runs) == 3
    assert "still running" in project.pinfold("gc", "--run", "latest", "--yes", status=2).error
    go_on.set()

    assert project.json("replay", command.wait().json["run_id"])["identical"]


def test_what_a_writer_has_claimed_survives_a_plan_made_before(history):
    project, (a, _, _) = history
    store = project.store
    planned = gc.survey(store, EVERYTHING)
    keys = bundle_keys(store.manifest(a["bundle_id"]))

    with store.claiming(keys):
        gc.sweep(store, EVERYTHING, planned)

    assert _beside_deliveries(store) == {*keys, "store.json"}


def test_a_run_that_a_killed_writer_has_claimed_is_not_said_to_be_erased(history):
    project, (a, b, c) = history
    store = project.store
    store.create("claims/left.json", Claim(keys=[runs.RunFolder(store, a["run_id"]).input_key]))
    before = list(store.keys(""))

    assert "within a day" in project.pinfold("gc", "--run", a["run_id"], "--yes", status=2).error
    assert list(store.keys("")) == before
    assert list(gc.survey(store, EVERYTHING).runs) == sorted([b["run_id"], c["run_id"]])


def test_a_run_that_changed_after_the_plan_is_not_said_to_be_erased(history):
    project, (a, _, _) = history
    store, erasure = project.store, Retention(erase=a["run_id"])
    planned = gc.survey(store, erasure)
    store.create(runs.RunFolder(store, a["run_id"]).undone_key, Record())
    before = list(store.keys(""))

    with pytest.raises(UsageError, match="has changed since the plan"):
        gc.sweep(store, erasure, planned)
    assert list(store.keys("")) == before


def test_a_run_that_starts_during_a_sweep_waits_and_uploads_again(history, monkeypatch):
    project, _ = history
    store, deleting, go_on = project.store, threading.Event(), threading.Event()
    delete = store.backend.delete
    monkeypatch.setattr(
        store.backend, "delete", lambda key: (deleting.set(), go_on.wait(60), delete(key))
    )
    with ThreadPoolExecutor() as pool:
        sweep = pool.submit(gc.sweep, store, EVERYTHING, gc.survey(store, EVERYTHING))
        assert deleting.wait(60)
        command = project.start("run", "--json")
        eventually(lambda: "Waiting for a pinfold gc" in command.stderr)
        go_on.set()
        assert len(sweep.result().bundles) == 3

    run_id = command.wait().json["run_id"]
    assert list(runs.newest(store)) == [run_id]
    assert _whole(store)


def test_a_gc_that_stops_halfway_leaves_no_damage_and_can_be_finished(history, monkeypatch):
    store = history[0].store
    delete = store.backend.delete

    def failing(key):
        if key.endswith("start-1.json"):
            raise ServiceError("the store went away")
        delete(key)

    with monkeypatch.context() as patch:
        patch.setattr(store.backend, "delete", failing)
        with pytest.raises(ServiceError):
            gc.sweep(store, EVERYTHING, gc.survey(store, EVERYTHING))
    assert _whole(store)

    gc.sweep(store, EVERYTHING, gc.survey(store, EVERYTHING))
    assert _beside_deliveries(store) == {"store.json"}


def test_gc_deletes_nothing_while_it_cannot_tell_what_a_run_needs(history):
    project, (a, _, _) = history
    project.store.backend.overwrite(f"runs/{a['run_id']}/start-1.json", b"rot")

    with pytest.raises(DamageError, match="nothing was deleted"):
        gc.survey(project.store, Retention())
    assert list(gc.survey(project.store, Retention(erase=a["run_id"])).runs) == [a["run_id"]]
