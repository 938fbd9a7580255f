from datetime import UTC, datetime, timedelta

import pytest

from pinfold.databases import output_table
from pinfold.databases.address import TableAddress
from pinfold.databases.output_table import Entry
from pinfold.errors import PinfoldError, UsageError
from pinfold.store.objects import in_parallel

OUT = TableAddress("DW", "out")
CORE = """status TEXT, output JSON, violations JSON, error TEXT, run_id TEXT, bundle_id TEXT,
          model TEXT, cost REAL"""


def entry(row_id, **cells):
    row = {"id": row_id, "status": "accepted", "output": {"n": 1}, "violations": [], "run_id": "r"}
    return Entry(row_id.partition("/")[0], row | cells)


def write(*entries, day=0, address=OUT):
    as_of = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=day)
    return output_table.write(address, entries, as_of, {})


def test_a_new_field_adds_a_column_and_a_dropped_one_is_emptied(database):
    write(entry("a", output_old=1), entry("b", output_old=2))
    database.sql("ALTER TABLE out ADD reviewer TEXT")
    database.sql("UPDATE out SET reviewer = 'kept'")
    write(entry("a", output_flag=True, output_share=0.5, output_Name="x"), day=1)
    names = "output_old", "output_flag", "output_share", "output_Name", "reviewer", "output"
    assert {key: [row[n] for n in names] for key, row in database.rows("out").items()} == {
        "a": [None, True, 0.5, "x", "kept", {"n": 1}],
        "b": [2, None, None, None, "kept", {"n": 1}],
    }


def test_names_and_values_stay_text(database):
    odd = """'); DROP TABLE out; -- "%s" %(x)s :y ? $1"""
    write(entry("z"), address=(address := TableAddress("DW", odd)))
    for day in 1, 2:
        cells = {f"output_{odd}": odd, "output": {odd: "a\0b"}, "error": "\ud800"}
        write(entry(odd, **cells), day=day, address=address)
    row = database.rows(odd)[odd]
    assert [row[name] for name in cells] == [odd, {odd: "a\ufffdb"}, "\ufffd"]
    assert output_table.items_by_run(address) == {"r": 2}


def test_a_field_that_cannot_name_a_column_is_left_out_with_a_warning(database, caplog):
    write(entry("a", **{"output_x": 1, "output_X": 2, "output_" + "y" * 60: 3}))
    assert [name for name in database.rows("out")["a"] if "output_" in name] == ["output_x"]
    assert 'gets no column "output_X" or 1 more' in caplog.text


def test_values_of_several_types_share_a_column(database):
    write(entry("a", output_n=1, output_m=2**70), entry("b", output_n=0.5, output_m=True))
    found = database.sql("SELECT output_n, output_m FROM out ORDER BY id")
    assert found == [(1.0, str(2**70)), (0.5, "true")]


def test_an_earlier_version_does_not_replace_a_later_one(database):
    write(entry("a/1", run_id="later"), day=2)
    assert write(entry("a/1"), entry("a/2"), entry("b"), day=1) == 1
    assert database.sql("SELECT id, run_id FROM out ORDER BY id") == [("a/1", "later"), ("b", "r")]


def test_an_item_s_rows_are_replaced_as_a_whole(database):
    write(*(entry(f"a/{n}") for n in range(900)), entry("b"), entry("c"))
    write(entry("a/1"), entry("b/1"), Entry("c", None), entry("group"))
    assert sorted(database.rows("out")) == ["a/1", "b/1", "group"]


def test_a_write_that_fails_half_way_changes_nothing(database):
    database.sql(f"CREATE TABLE out (id TEXT PRIMARY KEY CHECK (id != 'z'), {CORE})")
    with pytest.raises(UsageError, match=r"(?i)db:DW/out: .*check constraint"):
        write(*(entry(str(n), output_new=n) for n in range(900)), entry("z"))
    assert database.rows("out") == {}
    with pytest.raises(Exception, match="output_new"):
        database.sql("SELECT output_new FROM out")


def test_runs_that_create_one_table_at_once_leave_the_latest_rows(database):
    def run(day):
        write(*(entry(str(n), run_id=str(day), **{f"output_{day}": 1}) for n in range(50)), day=day)

    in_parallel(run, range(4))
    assert output_table.items_by_run(OUT) == {"3": 50}


@pytest.mark.parametrize(
    ("definition", "problem"),
    [
        ("TABLE out (id TEXT PRIMARY KEY, text TEXT)", "it has no column status, output"),
        (f"TABLE out (id TEXT, {CORE})", "id is not its primary key"),
        (f"TABLE out (id INTEGER PRIMARY KEY, {CORE})", '"id" is INTEGER, and must hold text'),
        (f"TABLE out (id TEXT UNIQUE, {CORE}, output_label INTEGER)", '"output_label" is INTEGER'),
        (f"TABLE out (id TEXT PRIMARY KEY, {CORE}, owner TEXT NOT NULL)", "owner"),
        ("VIEW out AS SELECT 1 AS id", "it has no column"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(database, definition, problem):
    database.sql(f"CREATE {definition}")
    with pytest.raises(PinfoldError, match=problem):
        output_table.check(OUT, entry("1"), {}, {"output_label": [{str}]})


def test_a_check_leaves_no_mark(database):
    output_table.check(OUT, entry("1"), {"output_label": {str}}, {})
    assert database.tables == []


def test_a_team_s_own_table_keeps_its_types(database):
    own = CORE.replace("JSON", "TEXT")
    database.sql(f"CREATE TABLE out (id VARCHAR(9) PRIMARY KEY, {own}, output_due DATE)")
    write(entry("a", output_due="2030-01-31", cost=0))
    row = database.rows("out")["a"]
    assert (row["output"], str(row["output_due"]), row["cost"]) == ('{"n":1}', "2030-01-31", 0)
