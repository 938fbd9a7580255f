import json

import pytest

from pinfold.errors import UsageError
from pinfold.history import undo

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
