"""`show --item` gives an item with its parts or members, and what they cost together."""

import json

import pytest
from typer.testing import CliRunner

from pinfold.cli import app, options
from pinfold.history import queries

ACCOUNTS = {
    "1": {"text": "5", "customer": "2"},
    "2": {"text": "6", "customer": "2"},
    "3": {"text": "0", "customer": "2"},
    "4": {"text": "0", "customer": "z"},
}


@pytest.fixture
def show(ledgers, monkeypatch):
    monkeypatch.setattr(options, "open_store", lambda: ledgers.store)

    def show(run, item, *more, status=0):
        result = CliRunner().invoke(app, ["show", run.id, "--item", item, *more])
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)["item"] if more else result.output

    return show


def ids(histories):
    return [each["id"] for each in histories]


def test_a_document_has_its_parts_and_their_cost(ledgers, show):
    run = ledgers.run("invoices", ledgers.pdfs({"a.pdf": "1|2|3", "b.pdf": "4"}))
    document = show(run, "a.pdf", "--json")
    assert [each["step"] for each in document["steps"]] == ["split", "join", "total"]
    assert ids(document["parts"]) == ["a.pdf/1", "a.pdf/2", "a.pdf/3"]
    assert document["usage"]["model_calls"] == 3
    assert document["usage"]["cost"] == pytest.approx(run.end.usage.cost * 3 / 4)
    assert document["usage"]["cost"] > 0

    page = show(run, "a.pdf/2", "--json")
    assert (page["parent"], page["usage"]["model_calls"]) == ("a.pdf", 1)
    said = show(run, "a.pdf")
    assert "3 model calls" in said
    assert "Part a.pdf/3: 1 model call" in said
    assert "b.pdf" not in said
    assert "recorded nothing" in show(run, "a.pdf/4", status=2)


def test_of_many_parts_those_that_failed_are_shown(ledgers, show, monkeypatch):
    run = ledgers.run("tolerant", ledgers.table({"d": "1|2|3|0"}))
    monkeypatch.setattr("pinfold.cli.show._MOST_RELATIVES", 1)
    said = show(run, "d")
    assert (said.count("Part d/"), "Part d/4" in said, "and 3 more" in said) == (1, True, True)

    monkeypatch.setattr(queries, "MOST_RELATIVES", 2)
    document = show(run, "d", "--json")
    assert (ids(document["parts"]), document["unlisted"]) == (["d/1", "d/4"], 2)
    assert document["usage"]["model_calls"] == 4


def test_a_group_has_its_members_and_the_rows_that_it_left_out(ledgers, show):
    run = ledgers.run("accounts", ledgers.table(ACCOUNTS))
    group = show(run, "2", "--json")
    assert (ids(group["members"]), ids(group["left_out"])) == (["1", "2 (input)"], ["3"])
    assert group["usage"]["model_calls"] == 3
    assert "Left out 3" in show(run, "2")

    member = show(run, "2 (input)", "--json")
    assert (member["groups"], [each["step"] for each in member["steps"]]) == (["2"], ["read"])
    assert ids(show(run, "z", "--json")["left_out"]) == ["4"]


def test_an_escalated_item_has_both_attempts(ledgers, show):
    item = show(ledgers.run("escalated", ledgers.table({"a": "-3"})), "a", "--json")
    statuses = {each["step"]: each["status"] for each in item["steps"]}
    assert statuses == {"read": "rejected", "strong": "accepted"}
    assert item["usage"]["model_calls"] == 2
