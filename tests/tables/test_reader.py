import gzip
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pytest

from pinfold import tables
from pinfold.errors import UsageError
from pinfold.tables import limits


def test_the_name_gives_the_format_and_is_what_messages_say(tmp_path):
    path = tmp_path / "download"
    path.write_bytes(gzip.compress(b'{"id": 1}\n{"id": 1}\n'))
    with pytest.raises(UsageError, match=r"^s3://b/T\.JSONL\.gz:2: the id"):
        list(tables.read(path, name="s3://b/T.JSONL.gz"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", None, "no such file"),
        ("t.xls", b"", "names no format"),
        ("t.csv.gz", gzip.compress(b"a\n1\n", mtime=0)[:-6], "damaged or cut short"),
        ("t.parquet", b"id,text\n", "cannot be read as Parquet"),
        ("t.xlsx", b"id,text\n", "is not an Excel workbook"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        list(tables.read(tmp_path / name))


def test_a_compression_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a" * 2_000_000))
    with pytest.raises(UsageError, match="compression bomb"):
        list(tables.read(tmp_path / "t.csv.gz"))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_file_is_never_held_in_memory(tmp_path, name):
    tables.write(tmp_path / name, ({"id": f"{n:0500}", "text": "a" * 9500} for n in range(2000)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in tables.read(tmp_path / name)) == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 3


def test_reading_may_go_on_in_another_thread():
    rows = tables.from_records([{"id": "a"}, {"id": "b"}], name="source")
    assert next(rows).id == "a"
    with ThreadPoolExecutor() as pool:
        assert [row.id for row in pool.submit(list, rows).result()] == ["b"]


def test_records_become_json_values():
    record = {
        "id": np.int64(7),
        "Day": date(2024, 1, 2),
        "at": (datetime(2024, 1, 2, 3, tzinfo=UTC),),
        "sum": {"eur": Decimal("1.10")},
    }
    fields = {
        "id": 7,
        "day": "2024-01-02",
        "at": ["2024-01-02T03:00:00+00:00"],
        "sum": {"eur": "1.10"},
    }
    rows = tables.from_records([record], name="source", needs=["day"])
    assert list(rows) == [tables.Row("7", fields, 1)]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"id": "1"}, 'the id "1" is already on line 1'),
        ({"id": 2, "photo": b"x"}, '"photo" holds a value of type bytes'),
        ({"id": 2, "counts": {1: 2}}, '"counts" has a name or key that is not text'),
        ("text", "a row must be an object"),
    ],
)
def test_records_are_checked_like_the_rows_of_a_file(second, message):
    with pytest.raises(UsageError, match=f"^source:2: {message}"):
        list(tables.from_records([{"id": 1}, second], name="source"))


def test_importing_the_readers_loads_no_heavy_library():
    code = "import sys, pinfold.tables, pinfold.yaml_reader; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "openpyxl", "numpy"} & set(loaded)
