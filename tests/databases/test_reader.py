from datetime import UTC, datetime

import pytest

from harness import services
from harness.databases import PASSWORD
from pinfold.databases import reader
from pinfold.databases.address import TableAddress
from pinfold.errors import ServiceError, UsageError

MOMENT = datetime(2030, 1, 2, tzinfo=UTC)
postgres_only = pytest.mark.parametrize("database", ["postgres"], indirect=True)


def table(name, needs=()):
    return [(r.id, r.fields) for r in reader.read_table(TableAddress("DW", name), needs)]


def query(text):
    return [r.fields for r in reader.read_query(TableAddress("DW", "q.sql"), text, MOMENT, ())]


def test_a_table_or_view_is_read_in_the_order_of_its_ids(database):
    database.put_tickets({"b": "two", "a": "one"})
    database.sql('CREATE VIEW "Open %s; --" AS SELECT id, text AS "Text" FROM tickets')
    expected = [("a", {"id": "a", "text": "one"}), ("b", {"id": "b", "text": "two"})]
    assert table("tickets") == table("Open %s; --", ["text"]) == expected
    assert table("public.tickets" if database.is_postgres else "main.tickets") == expected


def test_a_primary_key_stands_in_for_an_id_and_a_row_number_never_does(database):
    database.sql("CREATE TABLE keyed (number INTEGER PRIMARY KEY, text TEXT)")
    database.sql("INSERT INTO keyed VALUES (7, 'x')")
    assert table("keyed") == [("7", {"id": 7, "number": 7, "text": "x"})]
    database.sql("CREATE TABLE loose (text TEXT)")
    for read in lambda: table("loose"), lambda: query("SELECT text FROM keyed"):
        with pytest.raises(UsageError, match="has no column id"):
            read()


def test_a_name_is_never_sql(database):
    database.put_tickets({"a": "one"})
    for name in "tickets; DROP TABLE tickets", 'tickets" --', "ticket":
        with pytest.raises(UsageError, match="there is no table or view"):
            table(name)
    assert database.tables == ["tickets"]


def test_a_query_is_sent_as_written_but_for_the_scheduled_time(database):
    database.put_tickets({"a": "50% off", "b": "none"})
    written = """-- Why: a note:here
        SELECT id, '{"n":1} :x 12:30' AS odd FROM tickets
        WHERE text LIKE '%off' AND :scheduled > '2030-01-01' AND :scheduled < '2030-01-03';
    """
    assert query(written) == [{"id": "a", "odd": '{"n":1} :x 12:30'}]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("DELETE FROM tickets RETURNING id", "readonly|read-only|syntax"),
        ("SELECT id, text, id FROM tickets", 'two columns "id"'),
        ("SELECT id, txet FROM tickets", "txet"),
        ("SELECT id FROM tickets UNION ALL SELECT id FROM tickets", "is already on line 1"),
    ],
)
def test_a_bad_query_is_refused_and_changes_nothing(database, text, problem):
    database.put_tickets({"a": "one"})
    with pytest.raises((UsageError, ServiceError), match=rf"db:DW/q\.sql.*({problem})"):
        query(text)
    assert len(table("tickets")) == 1


@postgres_only
def test_values_become_json_whatever_the_time_zone(database, monkeypatch):
    monkeypatch.setenv("PGTZ", "Asia/Tokyo")
    found = query("""SELECT 1::int AS id, 1.10::numeric AS amount, ARRAY[1] AS list,
        '{"a": null}'::jsonb AS doc, '2030-01-01 00:00Z'::timestamptz AS at""")
    at = "2030-01-01T00:00:00+00:00"
    assert found == [{"id": 1, "amount": "1.10", "list": [1], "doc": {"a": None}, "at": at}]


@postgres_only
def test_rows_stream(database):
    # The last row cannot be computed, so a client that fetched all would give none.
    text = "SELECT n AS id, 1 / (50000 - n) AS x FROM generate_series(1, 50000) n"
    rows = reader.read_query(TableAddress("DW", "q.sql"), text, MOMENT, ())
    assert next(rows).id == "1"
    rows.close()


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("", "DW is not set"),
        (f"team {PASSWORD}", "not a SQLAlchemy URL"),
        (f"postgresql://team:a@{PASSWORD}@127.0.0.1/x", "%40"),
        (f"nosuch://team:{PASSWORD}@127.0.0.1/x", 'no driver for "nosuch"'),
        ("sqlite:///relative.db", "whole path"),
        ("sqlite://", "whole path"),
        ("sqlite:///{folder}/absent.db", "there is no .*absent.db"),
        (f"postgres://team:{PASSWORD}@127.0.0.1:{{port}}/x", "onnection"),
    ],
)
def test_a_bad_url_is_explained_and_not_shown(monkeypatch, tmp_path, url, problem):
    monkeypatch.setenv("DW", url.format(folder=tmp_path, port=services.free_port()))
    kind = ServiceError if "port" in url else UsageError
    with pytest.raises(kind, match=problem) as caught:
        table("tickets")
    assert PASSWORD not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_url_in_the_place_of_a_variable_is_refused_and_not_shown():
    with pytest.raises(UsageError, match="db:VARIABLE/TABLE") as caught:
        TableAddress.parse(f"db:postgresql://team:{PASSWORD}@127.0.0.1/tickets")
    assert PASSWORD not in str(caught.value)
