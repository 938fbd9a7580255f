import csv
import json
import os
import sys

import pyarrow.parquet as pq
import pytest

from pinfold import tables
from pinfold.errors import UsageError

NAMES = ["r.jsonl", "r.csv", "r.parquet"]
ROWS = [
    {"id": "007", "output": None, "score": 1, "ok": False},
    {"id": "é", "output": {"b": [1]}, "score": -0.5, "ok": True, "late": "a\r\nb"},
]


def cells(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_json_lines_are_compact_and_keep_the_order_of_keys(tmp_path):
    path = tmp_path / "new" / "r.jsonl"
    tables.write(path, iter([{"z": "é", "a": [1, None]}]))
    assert path.read_bytes() == '{"z":"é","a":[1,null]}\n'.encode()


def test_csv_has_every_column_and_nested_values_as_json(tmp_path):
    tables.write(tmp_path / "r.csv", iter(ROWS))
    assert cells(tmp_path / "r.csv") == [
        ["id", "output", "score", "ok", "late"],
        ["007", "", "1", "false", ""],
        ["é", '{"b":[1]}', "-0.5", "true", "a\r\nb"],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " =1"])
def test_text_that_begins_like_a_formula_stays_text_in_csv(tmp_path, text):
    tables.write(tmp_path / "r.csv", [{text: text}])
    assert cells(tmp_path / "r.csv") == [[f"'{text}"], [f"'{text}"]]


def test_parquet_keeps_plain_types_and_nested_values_as_json(tmp_path):
    tables.write(tmp_path / "r.parquet", iter(ROWS))
    assert pq.read_table(tmp_path / "r.parquet").to_pylist() == [
        {"id": "007", "output": None, "score": 1.0, "ok": False, "late": None},
        {"id": "é", "output": '{"b":[1]}', "score": -0.5, "ok": True, "late": "a\r\nb"},
    ]


def test_a_parquet_column_of_mixed_types_is_json_throughout(tmp_path):
    values = ["1", 1, 2**70, [True]]
    tables.write(tmp_path / "r.parquet", ({"a": value} for value in values))
    column = pq.read_table(tmp_path / "r.parquet")["a"].to_pylist()
    assert [json.loads(text) for text in column] == values


@pytest.mark.parametrize("name", NAMES)
def test_the_same_rows_give_the_same_bytes(tmp_path, name):
    rows = [*ROWS, {"id": "half an emoji \ud83d"}]
    for folder in "ab":
        tables.write(tmp_path / folder / name, rows)
    assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_no_rows_give_a_file_that_reads_as_none(tmp_path, name):
    tables.write(tmp_path / name, [])
    assert list(tables.read(tmp_path / name)) == []


@pytest.mark.parametrize("name", NAMES)
def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path, name):
    def rows():
        yield ROWS[0]
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        tables.write(tmp_path / name, rows())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("r.txt", "names no format"), (".", "is a folder"), ("file/a/r.csv", "not a folder")],
)
def test_a_bad_place_is_refused_early(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=message):
        tables.check_writable(tmp_path / name)


def test_a_read_only_folder_is_refused_early(tmp_path, monkeypatch):
    (tmp_path / "locked").mkdir(0o500)
    if os.geteuid() == 0:  # Root may write anywhere, so give the answer that others would get.
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & 0o200)  # noqa: PTH116
    with pytest.raises(UsageError, match="no permission"):
        tables.check_writable(tmp_path / "locked" / "r.csv")


def test_a_missing_extra_is_named_early(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match='"parquet" extra'):
        tables.check_writable(tmp_path / "r.parquet")
