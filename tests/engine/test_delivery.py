import csv
import json
from types import SimpleNamespace

import pytest

from harness.databases import PASSWORD
from pinfold.engine import delivery, outputs, planner, result_rows
from pinfold.errors import UsageError
from pinfold.records.recording import Outcome, Usage

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def test_every_item_lands_with_its_versions(nights, database):
    database.put_tickets({"a": "fine", "b": "bad", "c": "boom"})
    night = nights.night(output="db:DW/labels_{channel}", output_columns=["id", "text"])
    a, b, c = map(database.rows("labels_production").get, "abc")
    assert a.pop("as_of").second == night.job.plan.input.as_of.second
    assert a == {
        "id": "a",
        "status": "accepted",
        "output": {"label": "FINE", "length": 4, "note": None, "tags": []},
        "violations": [],
        "error": None,
        "run_id": night.id,
        "bundle_id": night.job.plan.bundle_id,
        "model": None,
        "cost": 0,
        "input_id": "a",
        "text": "fine",
        "output_label": "FINE",
        "output_length": 4,
        "output_note": None,
    }
    assert (b["status"], b["output_label"], b["violations"][0]["rule"]) == (
        "rejected",
        None,
        "fine",
    )
    assert (c["status"], "no answer" in c["error"]) == ("errored", True)
    assert database.sql("SELECT count(*) FROM labels_production WHERE output IS NULL") == [(2,)]


def test_a_column_of_another_type_is_refused_before_any_call(nights, database):
    database.put_tickets({"a": "fine"})
    nights.night()
    database.sql("ALTER TABLE labels DROP output_label")
    database.sql("ALTER TABLE labels ADD output_label INTEGER")
    with pytest.raises(UsageError, match='"output_label" is INTEGER, and must hold text'):
        nights.night(incremental=False)
    assert len(list(nights.store.keys("listings/runs/"))) == 1


def test_a_resume_delivers_what_could_not_be_written(nights, database, tmp_path):
    database.put_tickets({"a": "fine"})
    night = nights.execute(nights.plan(), deliver=False)
    database.sql("CREATE TABLE labels (id TEXT)")
    with pytest.raises(UsageError, match=f"does not fit.*pinfold run --resume {night.id}$"):
        delivery.deliver(night.job, night.end, "db:DW/labels")
    database.sql("DROP TABLE labels")
    nights.execute(planner.resume_job(night.run, {}, tmp_path / "again"))
    assert database.sql("SELECT output_label, run_id FROM labels") == [("FINE", night.id)]
    assert nights.night().skipped == 1


@sqlite_only
def test_only_a_real_run_writes_a_table(nights, database, tmp_path, caplog):
    database.put_tickets({"a": "fine"})
    night = nights.night(dry_run=True)
    assert "a dry run writes no table" in caplog.text
    with pytest.raises(UsageError, match="a dry run writes no table"):
        delivery.check(planner.resume_job(night.run, {}, tmp_path / "again"), "db:DW/labels")
    with pytest.raises(UsageError, match="only pinfold run and deployments write a table"):
        outputs.check_writable("db:DW/labels", tmp_path)
    assert database.tables == ["tickets"]


@sqlite_only
def test_a_result_file_carries_more_only_on_request(nights, database, tmp_path):
    database.sql("CREATE TABLE tickets (id, text, status)")
    database.sql("INSERT INTO tickets VALUES ('a', 'fine', '=open')")
    plain = nights.night(output=str(tmp_path / "plain.jsonl"), incremental=False)
    assert (tmp_path / "plain.jsonl").read_bytes() == plain.job.results.read_bytes()
    more = {"output_columns": ["status"], "output_versions": True, "incremental": False}
    night = nights.night(output=str(tmp_path / "wide.csv"), **more)
    [row] = csv.DictReader((tmp_path / "wide.csv").read_text().splitlines())
    assert (row["status"], row["input_status"], row["run_id"]) == ("accepted", "'=open", night.id)
    assert night.job.results.read_bytes() == plain.job.results.read_bytes()
    with pytest.raises(UsageError, match='no column "state"'):
        nights.night(output_columns=["state"])


@sqlite_only
def test_parts_and_groups_have_rows_and_their_inputs_columns(nights, database):
    database.put_tickets({"a": "x y z", "b": "x y z"})
    nights.hooks.before = lambda items: items.split(
        lambda i: [{"text": w} for w in i["text"].split()]
    )
    nights.night(output_columns=["text"], actions=False)
    database.put_tickets({"a": "q"})
    assert nights.night(output_columns=["text"], actions=False).skipped == 1
    found = database.sql("SELECT id, input_id, text, output_label FROM labels ORDER BY id")
    assert found[:2] == [("a/1", "a", "q", "Q"), ("b/1", "b", "x y z", "X")]
    assert len(found) == 4

    nights.hooks.before = lambda items: items.group("text")
    nights.night(output_columns=["text"], actions=False, incremental=False)
    assert database.sql("SELECT id, text FROM labels ORDER BY id") == [("q", "q"), ("x y z",) * 2]


@sqlite_only
def test_the_url_is_not_stored(nights, database, tmp_path):
    database.put_tickets({"a": "fine"})
    night = nights.night()
    stored = b"".join(map(nights.store.get, nights.store.keys(f"runs/{night.id}/")))
    assert json.dumps("db:DW/labels").encode() in stored
    assert database.url.rpartition("/")[2].encode() not in stored


@sqlite_only
def test_row_numbers_do_not_replace_the_configured_table_s_rows(nights, database, tmp_path):
    (tmp_path / "x.csv").write_text("text\nplaying\n")
    with pytest.raises(UsageError, match="its row numbers would replace the rows of db:DW/labels"):
        nights.plan(configured={"incremental": False}, input=str(tmp_path / "x.csv"))


@sqlite_only
@pytest.mark.parametrize("setting", ["input", "output"])
@pytest.mark.parametrize("prefix", ["", "db:"])
def test_a_url_with_a_password_is_refused_unquoted(nights, setting, prefix):
    with pytest.raises(UsageError, match="db:VARIABLE/TABLE") as caught:
        nights.plan(**{setting: f"{prefix}postgresql://team:{PASSWORD}@127.0.0.1/x"})
    assert PASSWORD not in str(caught.value)


@sqlite_only
def test_an_input_column_that_outgrows_its_type_is_refused_before_any_call(nights, database):
    database.sql("CREATE TABLE tickets (id, text, amount)")
    database.sql("INSERT INTO tickets VALUES ('a', 'fine', 10)")
    nights.night(output_columns=["amount"])
    database.sql("INSERT INTO tickets VALUES ('b', 'fine', 1), ('c', 'fine', 10.5)")
    with pytest.raises(UsageError, match='"amount" is BIGINT, and must hold fractions'):
        nights.night(output_columns=["amount"])
    assert nights.hooks.filed == {"a"}


def test_the_costs_of_parts_add_up_with_what_came_before_the_split(monkeypatch):
    def outcome(step, item, cost, model, output=None):
        usage, models = Usage(cost=cost), [model] if model else []
        fields = {"output": output, "usage": usage, "answered_by": models}
        return Outcome(step=step, item=item, status="accepted", **fields)

    recorded = [
        outcome("whole", "a", 4, "big"),
        outcome("split", "a", 0, None, {"parts": 2, "sha256": ""}),
        *(outcome("page", part, 1, "small") for part in ("a/1", "a/2")),
    ]
    by_place = {(each.step, each.item): each for each in recorded}
    recording = SimpleNamespace(
        steps=["whole", "split", "page"],
        outcomes=lambda step: [each for each in recorded if each.step == step],
        outcome=lambda *place: by_place.get(place),
        calls=lambda *place: [],
    )
    monkeypatch.setattr(result_rows.Recording, "of", lambda run: recording)
    run = SimpleNamespace(id="r", plan=SimpleNamespace(bundle_id="b"))
    rows = result_rows.with_versions([{"id": "a/1"}, {"id": "a/2"}], run)
    assert [(row["cost"], row["model"]) for row in rows] == [(5, "big, small"), (1, "big, small")]
