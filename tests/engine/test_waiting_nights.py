"""The nightly job, while an earlier night's run waits."""

import json
from datetime import timedelta

import pytest

from pinfold.engine import delivery, flow_inputs
from pinfold.engine.incremental import holds
from pinfold.flows.waiting import cancel
from pinfold.recording.tools import current_tape
from pinfold.recording.waiting import Pending
from pinfold.records.encoding import now

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def unanswered(nights):
    """An item with one of these texts waits, for the kind that the text names."""
    texts, answer = {"batch", "approval"}, nights.hooks.answer

    def ask(text):
        if text in texts:
            raise Pending(text, None)

    def answer_later(item):
        current_tape().call("tool", "ask", None, lambda: ask(item["text"]))
        return answer(item)

    nights.hooks.answer = answer_later
    return texts


def taken(night):
    return [json.loads(line)["id"] for line in night.job.input.read_text().splitlines()]


def labels(database):
    return dict(database.sql("SELECT id, output_label FROM labels"))


def test_held_items_are_left_out_and_a_late_run_replaces_no_newer_row(nights, database, unanswered):
    database.put_tickets({"a": "approval", "b": "approval", "c": "fine", "d": "boom"})
    first = nights.night()
    assert (first.end.status, labels(database)) == ("waiting", {"c": "FINE", "d": None})
    assert delivery.is_logged(first.job, 1)

    database.put_tickets({"b": "edited", "e": "new"})
    assert taken(nights.night()) == ["b", "d", "e"]
    assert nights.plan(channel="staging", output=None).plan.input.items == 5

    unanswered.clear()
    database.put_tickets({"d": "mended"})
    assert nights.execute(first.job).end.status == "succeeded"
    assert (labels(database)["a"], labels(database)["b"]) == ("APPROVAL", "EDITED")
    assert not list(nights.store.keys("incremental/classify/waiting/"))
    assert taken(nights.night()) == ["d"]


@pytest.mark.parametrize("how", ["cancelled", "failed", "abandoned"])
def test_they_are_taken_again_if_the_run_will_not_finish_them(
    nights, database, unanswered, how, monkeypatch
):
    database.put_tickets({"a": "batch", "b": "fine"})
    first = nights.night(incremental=False)
    assert taken(nights.night()) == []
    unanswered.clear()

    with monkeypatch.context() as patch:
        if how == "cancelled":
            cancel(first.job)
        elif how == "failed":
            patch.setattr(nights.hooks, "after", lambda items: 1 / 0)
            assert nights.execute(first.job, deliver=False).end.status == "failed"
            patch.undo()
        else:
            patch.setattr(holds, "now", lambda: now() + timedelta(days=8))
        assert taken(nights.night()) == ["a", "b"]


def test_a_run_holds_its_items_until_it_has_delivered_them(nights, database, unanswered):
    database.put_tickets({"a": "batch"})
    first = nights.night()
    unanswered.clear()
    nights.execute(first.job, deliver=False)

    assert taken(nights.night()) == []


def test_a_file_names_the_items_that_wait_and_a_late_run_leaves_a_newer_one_alone(
    nights, database, unanswered, tmp_path, caplog
):
    def statuses():
        return {each["id"]: each["status"] for each in map(json.loads, file.open())}

    file = tmp_path / "out.jsonl"
    settings = {"output": str(file), "incremental": False, "output_versions": True}
    nights.hooks.before = lambda items: items.split(lambda _: [{}])
    database.put_tickets({"a": "approval", "b": "fine"})
    first = nights.night(**settings)
    assert statuses() == {"b/1": "accepted", "a": "waiting"}
    assert "is not final" in caplog.text

    second = nights.night(**settings)
    unanswered.clear()
    nights.execute(second.job)
    assert statuses() == {"a/1": "accepted", "b/1": "accepted"}
    newer = file.read_text()
    nights.execute(first.job)
    assert file.read_text() == newer
    assert f"keeps the results of run {second.id}" in caplog.text


@pytest.mark.parametrize("kind", ["approval", "batch"])
def test_a_flow_that_reads_the_results_is_told_what_they_lack(
    nights, database, unanswered, kind, caplog
):
    def warnings():
        caplog.clear()
        flow_inputs.find_runs(nights.store, "results:classify", "production")
        return caplog.text

    database.put_tickets({"a": "fine"})
    nights.night()
    database.put_tickets({"b": kind})
    held = nights.night()
    nights.night()
    assert f"lacks items, or has old versions of them, since run {held.id} is waiting" in warnings()

    unanswered.clear()
    nights.execute(held.job)
    assert warnings() == ""
