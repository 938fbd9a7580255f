"""Whole runs over files: through the steps, into the store and out of it again."""

import shutil
from unittest import mock

import pytest

import pinfold
from harness.documents import write_pdf
from pinfold import cache
from pinfold.documents import limits
from pinfold.engine import inputs
from pinfold.errors import DamageError, ServiceError, UsageError
from pinfold.history import compare, verify
from pinfold.history.gc import collect_garbage
from pinfold.store import Address, Store, file_cache, gc, input_files, runs
from pinfold.store.objects import INPUT_FILES, file_key
from pinfold.tables import Row

a = pinfold.agent("a")


@pytest.fixture
def flows(flows, tmp_path, monkeypatch):
    """With a store and a cache of its own."""
    monkeypatch.setattr(flows, "store", Store(Address(str(tmp_path / "store"))))
    monkeypatch.setattr(gc, "SETTLE_SECONDS", 0)
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path / "cache"))
    return flows


@pytest.fixture
def pdf(tmp_path):
    return lambda name, *pages, **more: {
        "file": pinfold.File(write_pdf(tmp_path / "in" / name, *pages, **more))
    }


def texts(items):
    return items.with_output(lambda item: item["file"].text())


def stored(flows):
    return set(flows.store.keys(INPUT_FILES))


def key(row):
    return file_key(row["file"].sha256)


def load(flows, ran):
    return runs.load(flows.store, ran.end.run_id)


def erase(flows, ran):
    return collect_garbage(flows.store, gc.Retention(erase=ran.end.run_id), lambda _: True)


def test_files_go_through_every_step_and_replay_with_no_original(flows, pdf, bucket, tmp_path):
    def body(items):
        kept = items.with_field("kept", lambda item: [item["file"]])
        parts = items.merge(kept).split(lambda item: [{"own": {"f": item["kept"][0]}}])
        groups = a.map(parts).group()
        return groups.with_output(lambda all: [m["own"]["f"].pages() for m in all["members"]])

    flows.store = bucket.store()
    ran = flows.run(body, {"x": pdf("x.pdf", "one", "two"), "y": pdf("y.pdf", "three")})
    assert ran.lines[0]["output"] == [["one", "two"], ["three"]]
    shutil.rmtree(tmp_path / "in")
    shutil.rmtree(cache.folder("files"))
    flows.store = bucket.store()  # So that the sealed replay has to connect.
    assert flows.replay(ran).lines == ran.lines
    assert (ran.end.unrecorded_connections, load(flows, ran).start.format) == (0, 2)


def test_data_that_looks_like_a_reference_stays_data(flows, pdf):
    real, other = pdf("x.pdf", "one"), pdf("y.pdf", "two")
    rows = {"x": real | {"like": dict(other["file"])}, "y": {"like": dict(real["file"])}}

    def body(items):
        return items.with_output(lambda item: type(item["like"]).__name__)

    assert [line["output"] for line in flows.run(body, rows).lines] == ["dict", "dict"]
    assert stored(flows) == {key(real)}
    assert load(flows, flows.run(body, {"y": rows["y"]})).start.format == 1


def test_a_step_cannot_add_a_file_that_is_not_stored(flows, pdf):
    new = pdf("new.pdf", "new")
    for step in (lambda i: i.with_field("f", lambda _: new), lambda i: i.split(lambda _: [new])):
        [line] = flows.run(lambda items, step=step: a.map(step(items)), ["x"]).lines
        assert "new.pdf is not one of this item's files" in line["error"]


def test_a_bad_file_fails_its_own_item_by_name(flows, pdf, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 5000)
    rows = {"good": pdf("good.pdf", "fine"), "locked": pdf("locked.pdf", "x", password="p")}
    for name, content in {"empty": b"", "damaged": b"%PDF-1.4 cut", "large": b"x" * 5001}.items():
        (path := tmp_path / f"{name}.pdf").write_bytes(content)
        rows[name] = {"file": pinfold.File(path)}
    ran = flows.run(texts, rows)
    why = {
        "locked": "is encrypted",
        "empty": "is empty",
        "damaged": "is damaged",
        "large": "has over",
    }
    assert all(f"{name}.pdf: {why[name]}" in ran.by_id[name]["error"] for name in why)
    assert ran.by_id["good"]["output"] == "fine"
    assert stored(flows) == {key(rows[name]) for name in ("good", "locked", "damaged")}
    assert flows.replay(ran).lines == ran.lines


def test_a_store_that_is_down_when_a_file_is_read_is_an_outage_that_replays(flows, pdf, tmp_path):
    def down():
        def download(store, key, *rest):
            if key.startswith(INPUT_FILES):
                raise ServiceError("S3 is down")
            return real(store, key, *rest)

        real = Store.download
        return mock.patch.object(Store, "download", download)

    with down():
        ran = flows.run(texts, {"x": pdf("x.pdf", "one")})
    assert (ran.end.exit_status, "x.pdf: S3 is down" in ran.lines[0]["error"]) == (4, True)
    assert flows.replay(ran).lines == ran.lines

    whole = flows.run(texts, {"x": pdf("x.pdf", "one")})
    shutil.rmtree(cache.folder("files"))
    with down():
        again = flows.replay(whole).end
    assert (again.exit_status, "S3 is down" in again.reason) == (4, True)


def test_a_file_that_changes_after_it_was_hashed_is_not_stored(flows, pdf):
    row = pdf("x.pdf", "one")
    pdf("x.pdf", "two")
    with pytest.raises(UsageError, match=r"x\.pdf changed while it was being read"):
        flows.run(texts, {"x": row})
    assert not stored(flows)


def test_gc_keeps_a_shared_file_and_erases_the_rest_from_the_cache_too(flows, pdf):
    shared, own = pdf("shared.pdf", "one"), pdf("own.pdf", "two")
    first = flows.run(texts, {"a": shared, "b": own, "copy": shared})
    second = flows.run(texts, {"a": shared})
    assert stored(flows) == {key(shared), key(own)}
    erase(flows, first)
    assert stored(flows) == {key(shared)}
    assert [each.name for each in cache.folder("files").iterdir()] == [shared["file"].sha256]
    assert flows.replay(second).lines == second.lines


def test_gc_leaves_the_files_of_a_run_that_is_starting(flows, pdf, tmp_path, monkeypatch):
    monkeypatch.setattr(input_files, "_BATCH", 1)
    rows = [Row(name, pdf(f"{name}.pdf", name), 1) for name in "xy"]
    taken = inputs.snapshot("rows", rows, tmp_path / "input.jsonl")
    with input_files.publishing(flows.store, tmp_path / "input.jsonl", taken):
        assert not gc.survey(flows.store, gc.Retention()).files
    assert len(gc.survey(flows.store, gc.Retention()).files) == 2


def test_a_run_on_another_runs_rows_needs_its_files_in_the_store(flows, pdf, tmp_path):
    first = flows.run(texts, {"x": (row := pdf("x.pdf", "one"))})
    rows = {each.id: each.fields for each in inputs.stored_rows(load(flows, first), tmp_path)}
    assert flows.run(texts, rows).lines == first.lines
    flows.store.backend.delete(key(row))
    with pytest.raises(DamageError, match=r"x\.pdf is missing or damaged"):
        flows.run(texts, rows)


def test_verify_names_a_damaged_file_and_repairs_it_from_the_cache(flows, pdf):
    ran = flows.run(texts, {"x": (row := pdf("x.pdf", "one"))})
    flows.store.backend.overwrite(key(row), b"other")
    [problem] = verify.verify_store(flows.store, None).problems
    assert (problem.what, problem.runs) == ("the input file x.pdf", [ran.end.run_id])
    with pytest.raises(DamageError, match=r"x\.pdf is damaged"):
        flows.replay(ran)
    assert verify.verify_store(flows.store, None, repair=True).ok


def test_the_cache_is_verified_and_bounded(flows, pdf, monkeypatch):
    monkeypatch.setattr(file_cache, "MAX_BYTES", 4 << 16)
    ran = flows.run(texts, {name: pdf(f"{name}.pdf", name) for name in "abcdefghijklmnop"})
    assert flows.run(texts, {"q": pdf("q.pdf", "q")}).lines[0]["output"] == "q"
    kept = list(cache.folder("files").iterdir())
    assert 0 < len(kept) <= 4
    for path in kept:
        path.chmod(0o600)
        path.write_bytes(b"spoiled")
    assert flows.replay(ran).lines == ran.lines


def test_a_diff_names_the_items_whose_files_changed(flows, pdf):
    same = pdf("x.pdf", "one")
    both = [flows.run(texts, {"x": same, "y": pdf("y.pdf", text)}) for text in ("old", "new")]
    report = compare.diff(flows.store, None, *(each.end.run_id for each in both), None)
    assert (report.same_input, report.changed_files) == (False, ["y"])
