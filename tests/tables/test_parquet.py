import gzip
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pinfold import tables
from pinfold.errors import UsageError
from pinfold.tables import limits


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_typed_columns_become_json_values(tmp_path, pack):
    path = tmp_path / "t.parquet"
    columns = {
        "id": [7],
        "Text": pa.array(["é"]).dictionary_encode(),
        "day": [date(2024, 1, 2)],
        "at": pa.array([1_000_001_001], pa.timestamp("ns")),
        "sum": [Decimal("1.10")],
        "tags": [[{"a": None}]],
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), path)
    path.write_bytes(pack(path.read_bytes()))
    fields = {
        "id": 7,
        "text": "é",
        "day": "2024-01-02",
        "at": "1970-01-01T00:00:01.000001",
        "sum": "1.10",
        "tags": [{"a": None}],
        "counts": {"a": 1},
    }
    assert list(tables.read(path, needs=["text"])) == [tables.Row("7", fields, 1)]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pa.table([[1], [2]], ["a", "a"]), '2 columns are called "a"'),
        (pa.table({"a": [1.0, float("nan")]}), ':2: "a" holds NaN'),
        (pa.table({"a": ["a" * 2_000_000]}), "compression bomb"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, monkeypatch, table, message):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1000)
    pq.write_table(table, tmp_path / "t.parquet", compression="zstd")
    with pytest.raises(UsageError, match=message):
        list(tables.read(tmp_path / "t.parquet"))
