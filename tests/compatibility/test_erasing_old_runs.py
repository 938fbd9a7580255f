"""The commands on stores of an earlier release, after `gc --where`."""

import json
import shutil
import zipfile

import pytest

from compatibility.stored_release import FIXTURES, StoredRelease
from harness.erasure import contents, problems, traces
from harness.projects import Project
from pinfold.store import Address, Store, runs

pytestmark = pytest.mark.usefixtures("prefect_server")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def old(tmp_path, endpoint):
    return StoredRelease("release-2816551", tmp_path, endpoint)


def test_an_item_is_erased_from_both_attempts_of_a_run_of_format_1(tmp_path):
    here, folder = Project(tmp_path), shutil.copytree(FIXTURES / "store-1", tmp_path / "store")
    here.env, store = {"PINFOLD_STORE": folder}, Store(Address(str(folder)))
    before, actions = contents(store), here.json("undo", "latest", status=2)["planned"]
    assert traces(store, "repeat repeat")

    plan = here.pinfold("gc", "--where", "text=repeat repeat", status=2).stdout
    assert "To erase: 1 item from 1 run" in plan
    assert "Prefect's database" in plan
    assert contents(store) == before
    done = here.json("gc", "--where", "text=repeat repeat", "--yes")
    assert (done["erased"], done["deleted"], done["actions"]) == (1, True, 1)
    assert (traces(store, "repeat repeat"), here.json("verify")["problems"]) == ([], [])

    replay = here.json("replay", "latest", "--out", "results.jsonl")
    assert (replay["identical"], replay["erased"], replay["divergence"]) == (False, 1, None)
    stored = (FIXTURES / "store-1.results.jsonl").read_text().splitlines(keepends=True)
    assert here.read("results.jsonl") == "".join(x for x in stored if json.loads(x)["id"] != "2")
    said = here.pinfold("replay", "latest").stdout
    assert ("identical" in said, "1 item" in said) == (False, True)
    assert "erased on" in here.pinfold("show", "latest").stderr
    undone = here.json("undo", "latest", "--yes")["undone"]
    assert [each["item"] for each in undone] == [a["item"] for a in actions if a["item"] != "2"]


def test_receipts_go_the_action_is_not_repeated_and_the_old_pinfold_refuses(old):
    store, first = Store(Address(str(old.store_folder))), old.runs["first"]
    old.write("again.csv", "id,text\nA3,refund once\n")
    assert old.json("gc", "--where", "id=A3", "--yes")["actions"] == 2
    assert traces(store, '"A3"', "refund A3") == []

    with zipfile.ZipFile(
        old.store_folder / runs.load(store, first).start.environment.pinfold.key
    ) as wheel:
        wheel.extractall(old.root / "release")
    refused = old.pinfold("show", first, status=2, env={"PYTHONPATH": old.root / "release"})
    assert "has format 2" in refused.error

    assert "cannot be resumed" in old.pinfold("run", "--resume", first, status=2).error
    old.json("run", "--channel", "production", "--input", "again.csv")
    assert [line for line in old.world_log() if not line.startswith("read ")] == []


def test_a_crashed_run_stays_crashed_and_an_erased_run_leaves_a_record(old):
    store, crashed = Store(Address(str(old.store_folder))), old.runs["crashed"]
    old.json("gc", "--where", "id=C5", "--yes")
    assert (runs.load(store, crashed).status, traces(store, '"C5"')) == ("crashed", [])

    record = json.loads(store.get(old.json("gc", "--run", crashed, "--yes")["record"]))["record"]
    assert (record["runs"], record["items"], record["field"]) == ([crashed], 8, None)
    assert problems(store) == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--where", "id"],
        ["--where", "id=A1", "--where", "id=A2"],
        ["--where", "a=1", "--run", "96"],
    ],
)
def test_an_unclear_request_is_refused(old, flags):
    assert "--where" in old.pinfold("gc", *flags, "--yes", status=2).error
    assert not (old.store_folder / "erasures").exists()
