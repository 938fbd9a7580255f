import random
import shutil

import pytest

from pinfold.errors import DamageError, UsageError
from pinfold.records.encoding import Record, seal
from pinfold.store import audit, runs
from pinfold.store.audit import Audit


def _problems(store):
    examination = Audit(store)
    examination.check_all()
    return examination.problems


def _flip(file, generator=random):
    data = bytearray(file.read_bytes() or b"\0")
    data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
    file.write_bytes(data)


def test_any_flipped_byte_or_deleted_file_is_named_and_stops_a_replay(project):
    project.pinfold("run")
    run_id = project.json("run", "--resume", "latest")["run_id"]
    store, root, generator = project.store, project.root / ".pinfold/store", random.Random(1)
    logged = list(store.keys("deliveries/"))
    keys = [key for key in store.keys("") if key not in logged]
    assert {key.partition("/")[0] for key in keys} == {
        "bundles",
        "files",
        "listings",
        "runs",
        "store.json",
    }
    assert _problems(store) == []

    for key in keys:
        whole = (root / key).read_bytes()
        for fault in ["damaged"] * 3 + ["missing"]:
            _flip(root / key, generator) if fault == "damaged" else (root / key).unlink()
            assert [(p.key, p.fault, p.runs) for p in _problems(store)] == [(key, fault, [run_id])]
            with pytest.raises(DamageError):
                audit.check_replayable(runs.load(store, run_id))
            (root / key).write_bytes(whole)

    _flip(root / logged[0], generator)
    assert [(p.key, p.fault) for p in _problems(store)] == [(logged[0], "damaged")]


def test_an_edit_that_mends_its_own_seal_still_shows(project):
    project.pinfold("run")
    run = runs.find(project.store, "latest")
    for name, forged in {
        "start-1.json": run.start.model_copy(update={"prefect_run_id": "another"}),
        "end-1.json": run.end.model_copy(update={"live_calls": 0}),
    }.items():
        key = run.folder.prefix + name
        whole = project.store.get(key)
        project.store.backend.overwrite(key, seal(forged))
        assert [problem.key for problem in _problems(project.store)] == [key]
        project.store.backend.overwrite(key, whole)


def test_a_newer_format_is_refused_by_name_and_is_not_called_damage(project):
    project.store.create("runs/ab/start-1.json", Record(format=99))
    with pytest.raises(UsageError, match=r"runs/ab/start-1\.json has format 99.*upgrade Pinfold"):
        _problems(project.store)


def test_repair_restores_what_has_a_good_copy_and_reports_the_rest(project, bucket, tmp_path):
    project.use(bucket).env = {"PINFOLD_CACHE": tmp_path / "cache"}
    first, second = project.json("run"), project.json("run")
    store = project.store
    md5 = next(each["md5"] for each in first["artifacts"] if each["kind"] == "prompt")
    prompt = f"files/md5/{md5[:2]}/{md5[2:]}"
    [segment] = store.keys(f"runs/{second['run_id']}/recording/")
    store.backend.overwrite(prompt, b"rot")

    report = project.json("verify", status=1)
    [problem] = report["problems"]
    assert (report["ok"], problem["key"]) == (False, prompt)
    assert problem["runs"] == sorted([first["run_id"], second["run_id"]])
    assert "artifacts/prompts/classify.md" in project.pinfold("replay", "latest", status=1).error
    assert store.get(prompt) == b"rot"

    lost = [segment, f"bundles/{first['bundle_id']}.json", *store.keys("listings/")]
    for key in lost:
        store.backend.delete(key)
    # The prompt's only good copy is now on the DVC remote.
    shutil.rmtree(project.root / ".dvc/cache")
    (project.root / "build/bundle/artifacts/prompts/classify.md").unlink()
    report = project.json("verify", "--repair", status=1)

    assert [problem["key"] for problem in report["problems"]] == [segment]
    assert {each["key"] for each in report["repaired"]} == {prompt, *lost[1:]}
    assert project.json("verify", first["run_id"])["ok"]
    assert project.json("replay", first["run_id"])["identical"]
