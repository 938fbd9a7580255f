import gzip
import re
from datetime import UTC, datetime

import pytest

from pinfold.errors import ServiceError, UsageError
from pinfold.history import gc, undo
from pinfold.history.erasure.erase import erase_items
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.store.gc import Retention

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
both_outputs = pytest.mark.parametrize("output", ["db:DW/labels", None])


def delete_runs(nights, monkeypatch):
    monkeypatch.setattr("pinfold.store.gc.SETTLE_SECONDS", 0)
    assert gc.collect_garbage(nights.store, Retention(days=0, last=0), lambda _: True).runs


def delete_checkpoints(nights):
    [key] = nights.store.keys("incremental/")
    nights.store.backend.delete(key)


@both_outputs
def test_only_new_and_changed_items_run(nights, database, output):
    database.put_tickets({"a": "one", "b": "two", "c": "bad"})
    assert nights.night(output=output, incremental=False).asked == ["a", "b", "c"]
    database.put_tickets({"b": "edited", "d": "new"})
    second, quiet = nights.night(output=output), nights.night(output=output)
    assert (second.asked, second.skipped) == (["b", "d"], 2)
    assert (quiet.asked, quiet.skipped, quiet.end.status) == ([], 4, "succeeded")
    database.put_tickets({"b": "two", "c": "mended"})
    assert nights.night(output=output).asked == ["b", "c"]
    assert nights.replay(second).end.results == second.end.results


def test_an_errored_item_is_tried_on_so_many_later_runs(nights, database, caplog):
    database.put_tickets({"a": "one", "b": "boom"})
    asked = [nights.night(retry_errored=2).asked for _ in range(4)]
    assert asked == [["a", "b"], ["b"], ["b"], []]
    assert 'left out after repeated errors: 1 item, such as "b"' in caplog.text
    assert nights.night(retry_errored=3).asked == ["b"]


def test_an_item_is_not_blamed_for_the_run_s_limit(nights, database):
    database.put_tickets({f"{n:02}": "fine" for n in range(17)})
    assert [len(nights.night(retry_errored=0).asked) for _ in range(5)] == [17, 12, 7, 2, 0]
    assert len(nights.hooks.filed) == 17


def test_the_state_is_not_read_run_by_run_and_outlives_the_runs(nights, database, monkeypatch):
    database.put_tickets({"a": "one"})
    nights.night()
    delete_runs(nights, monkeypatch)
    assert nights.night().skipped == 1


@pytest.mark.parametrize("damage", [False, True])
def test_the_state_is_rebuilt_from_the_runs(nights, database, damage):
    for texts in {"a": "one", "b": "boom"}, {"a": "two"}:
        database.put_tickets(texts)
        nights.night()
    if damage:
        nights.store.backend.overwrite(next(nights.store.keys("incremental/")), b"junk")
    else:
        delete_checkpoints(nights)
    assert [nights.night(retry_errored=2).asked for _ in range(2)] == [["b"], []]


@both_outputs
def test_a_run_that_was_deleted_unread_hides_no_item(nights, database, monkeypatch, output):
    database.put_tickets({"a": "one"})
    nights.night(output=output)
    database.put_tickets({"a": "two"})
    nights.night(output=output, incremental=False)
    delete_runs(nights, monkeypatch)
    database.put_tickets({"a": "one"})
    assert nights.night(output=output).asked == ["a"]


@both_outputs
def test_what_was_undone_runs_again(nights, database, output):
    database.put_tickets({"a": "one", "b": "bad"})
    first = nights.night(output=output)
    database.put_tickets({"a": "edited", "c": "new"})
    nights.night(output=output)  # For `a`, it finds the action done before.
    undo.undo_run(first.run, lambda _: True)
    assert nights.hooks.filed == {"c"}
    assert [nights.night(output=output).asked for _ in range(2)] == [["a", "b"], []]
    assert nights.hooks.filed == {"a", "c"}


@both_outputs
def test_a_run_that_did_not_deliver_finished_nothing(nights, database, output):
    database.put_tickets({"a": "one"})
    nights.execute(nights.plan(output=output), deliver=False)
    nights.night(output=output, dry_run=True)
    nights.night(output=output, actions=False)
    nights.night(output=output, channel="staging")
    assert nights.night(output=output).asked == ["a"]


def test_rows_that_left_the_table_or_were_replaced_come_back(nights, database):
    database.put_tickets({"a": "one", "b": "two", "c": "three"})
    nights.night()
    database.sql("DELETE FROM labels WHERE id = 'a'")
    database.put_tickets({"b": "edited"})
    nights.night(channel="staging", only={"ids": ["b"]})
    database.put_tickets({"b": "two"})
    assert nights.night().asked == ["a", "b"]
    database.sql("DROP TABLE labels")
    assert nights.night().asked == ["a", "b", "c"]


def test_of_overlapping_runs_the_one_that_read_later_counts(nights, database):
    database.put_tickets({"a": "old"})
    slow = nights.plan()
    database.put_tickets({"a": "new"})
    nights.night()
    nights.execute(slow)
    assert database.sql("SELECT output_label FROM labels") == [("NEW",)]
    assert nights.night().asked == []


def test_a_backfill_fills_in_and_replaces_nothing_later(nights, database, tmp_path):
    (tmp_path / "02.csv").write_text("id,text\na,new\n")
    (tmp_path / "01.csv").write_text("id,text\na,old\nb,missed\n")
    for day in 2, 1:
        nights.night(
            input=f"{tmp_path}/{{scheduled:%d}}.csv", at=datetime(2020, 1, day, tzinfo=UTC)
        )
    assert database.sql("SELECT output_label FROM labels ORDER BY id") == [("NEW",), ("MISSED",)]


def test_a_limit_takes_the_next_items_that_are_due(nights, database):
    database.put_tickets(dict.fromkeys("abc", "fine"))
    asked = [nights.night(only={"limit": 2}).asked for _ in range(3)]
    assert asked == [["a", "b"], ["c"], []]


def test_a_group_is_refused_since_it_would_be_short(nights, database):
    database.put_tickets({"a": "one"})
    nights.hooks.before = lambda items: items.group("text")
    assert "a group would lack the items" in nights.night().end.reason


def test_a_file_that_would_lose_the_other_items_is_warned_of(nights, database, tmp_path, caplog):
    database.put_tickets({"a": "one"})
    for _ in range(2):
        assert "is replaced" not in caplog.text
        nights.night(output=str(tmp_path / "out.csv"))
    assert "out.csv is replaced by the results of this run's items alone" in caplog.text


def test_an_erasure_leaves_the_state_true_and_no_trace_in_it(nights, database, monkeypatch):
    monkeypatch.setattr("pinfold.store.gc.SETTLE_SECONDS", 0)
    database.put_tickets({"ada@example.org": "Lovelace", "b": "two"})
    nights.night()
    nights.night(input="results:classify", output=None, incremental=False, actions=False)
    database.sql("DELETE FROM tickets WHERE text = 'Lovelace'")

    erase_items(nights.store, FieldMatch.parse("text=Lovelace"), lambda _: True)

    for key in nights.store.keys(""):
        data = nights.store.get(key)
        data = gzip.decompress(data) if key.endswith(".gz") else data
        assert not re.search(rb"(?i)lovelace|ada@", data), key
    assert nights.night().asked == []
    delete_checkpoints(nights)
    assert nights.night().asked == []


def test_a_trial_with_a_limit_takes_no_item_from_the_configured_output(nights, database, tmp_path):
    database.put_tickets(dict.fromkeys("abc", "fine"))
    configured = {"output": str(tmp_path / "out.jsonl")}
    assert nights.night(configured=configured, only={"limit": 2}).asked == ["a", "b"]
    assert nights.night(configured=configured).asked == ["a", "b", "c"]


def test_a_table_for_each_night_is_refused(nights, database):
    with pytest.raises(UsageError, match="another table for each run"):
        nights.plan(output="db:DW/labels_{scheduled:%d}")


def test_an_old_access_policy_stops_only_incremental_runs(nights, database, monkeypatch):
    create = nights.store.backend.create

    def guarded(key, content):
        if key.startswith("deliveries/"):
            raise ServiceError("Access Denied")
        return create(key, content)

    monkeypatch.setattr(nights.store.backend, "create", guarded)
    database.put_tickets({"a": "one"})
    with pytest.raises(ServiceError, match="Access Denied"):
        nights.night()
    assert not nights.hooks.filed
    assert undo.undo_run(nights.night(incremental=False).run, lambda _: True).undone
