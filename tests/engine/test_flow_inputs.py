import json
from datetime import UTC, datetime

import pytest

from pinfold.engine import delivery
from pinfold.errors import UsageError
from pinfold.history import gc, undo
from pinfold.history.erasure.erase import erase_items
from pinfold.history.erasure.field_match import FieldMatch
from pinfold.store.gc import Retention

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def read(nights, source="results:classify", **options):
    job = nights.plan(input=source, output=None, incremental=False, **options)
    rows = map(json.loads, job.input.read_bytes().splitlines())
    return job.plan.input, {row["id"]: row["fields"] for row in rows}


def labels(nights, *source, **options):
    return {key: row["output"]["label"] for key, row in read(nights, *source, **options)[1].items()}


def test_accepted_items_come_with_their_fields_outputs_and_run(nights, database):
    database.put_tickets({"a": "one", "b": "bad", "c": "boom"})
    night = nights.night()
    nights.night(dry_run=True, incremental=False)
    taken, rows = read(nights)
    output = {"label": "ONE", "length": 3, "note": None, "tags": []}
    assert rows == {"a": {"id": "a", "text": "one", "label": output, "output": output}}
    assert (taken.from_run, taken.earlier_runs) == (night.id, [])


def test_incremental_runs_give_the_latest_version_of_every_item(nights, database):
    ids = []
    for texts in dict.fromkeys("abc", "one"), {"a": "two", "b": "bad"}, {"d": "new"}, {"d": "new"}:
        database.put_tickets(texts)
        ids.insert(0, nights.night().id)
    assert labels(nights) == {"a": "TWO", "c": "ONE", "d": "NEW"}
    taken, _ = read(nights)
    assert [taken.from_run, *taken.earlier_runs] == ids


def test_an_undone_run_and_another_channel_are_passed_over(nights, database):
    database.put_tickets({"a": "live"})
    nights.night(actions=False)
    database.put_tickets({"a": "undone"})
    undo.undo_run(nights.night().run, lambda _: True)
    database.put_tickets({"a": "staged"})
    nights.night(channel="staging")
    assert labels(nights) == labels(nights, "results:classify@production", channel=None)
    assert labels(nights) == {"a": "LIVE"}
    assert labels(nights, channel=None) == {"a": "STAGED"}


def test_a_part_has_the_fields_of_its_input_item(nights, database):
    database.put_tickets({"a": "x y"})
    nights.hooks.before = lambda items: items.split(
        lambda i: [{"text": w} for w in i["text"].split()]
    )
    nights.night()
    rows = read(nights)[1]
    assert [(r["id"], r["text"], r["output"]["label"]) for r in rows.values()] == [
        ("a/1", "x y", "X"),
        ("a/2", "x y", "Y"),
    ]


def test_a_flow_with_no_results_is_named(nights, database):
    database.put_tickets({"a": "one"})
    nights.night()
    with pytest.raises(UsageError, match=r'no run of "clasify".*did you mean "classify"'):
        read(nights, "results:clasify")
    with pytest.raises(UsageError, match="on the channel staging has results; run it first"):
        read(nights, "results:classify@staging")


def test_a_run_of_another_source_or_a_backfill_hides_no_item(nights, database, tmp_path):
    database.put_tickets({"a": "one"})
    nights.night()
    (tmp_path / "01.csv").write_text("id,text\na,old\n")
    (tmp_path / "x.csv").write_text("id,text\nz,odd\n")
    nights.night(input=str(tmp_path / "x.csv"))
    database.put_tickets({"b": "two"})
    nights.night()
    nights.night(input=f"{tmp_path}/{{scheduled:%d}}.csv", at=datetime(2020, 1, 1, tzinfo=UTC))
    assert labels(nights) == {"a": "ONE", "b": "TWO", "z": "ODD"}


def test_a_reused_run_is_the_latest_again(nights, database):
    ran = {}
    for text in "one", "two", "one", "two":
        database.put_tickets({"a": text})
        job = nights.plan(incremental=False)
        if text in ran:
            reused = nights.replay(ran[text])
            delivery.deliver(reused.job, reused.end, None, job.plan)
        else:
            ran[text] = nights.execute(job)
        assert labels(nights) == {"a": text.upper()}


def test_a_deleted_night_is_warned_of(nights, database, monkeypatch, caplog):
    monkeypatch.setattr("pinfold.store.gc.SETTLE_SECONDS", 0)
    ids = []
    for texts in {"a": "old", "c": "same"}, {"a": "new"}, {"b": "new"}:
        database.put_tickets(texts)
        ids.append(nights.night().id)
    read(nights)
    assert "may lack items" not in caplog.text
    gc.collect_garbage(nights.store, Retention(erase=ids[1]), lambda _: True)
    read(nights)
    assert f"may lack items, or have old versions of them, since run {ids[1]}" in caplog.text


def test_an_erasure_spares_an_item_that_has_since_become_another_s(nights, database):
    for texts in {"1": "same", "2": "Lovelace"}, {"2": "Hopper"}:
        database.put_tickets(texts)
        nights.night()
    fed = nights.night(input="results:classify", output=None, incremental=False, channel=None)
    erase_items(nights.store, FieldMatch.parse("text=Lovelace"), lambda _: True)
    assert fed.run.plan.input.items == 2
