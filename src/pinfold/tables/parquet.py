"""Reading and writing Parquet, a batch at a time."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from pydantic import JsonValue

from pinfold.errors import UsageError, require
from pinfold.tables.limits import check_expansion, file_size
from pinfold.tables.rows import RawRow
from pinfold.tables.values import json_fields

_BATCH = 1024
_ROW_GROUP = 10_000
_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string"}


def import_pyarrow() -> tuple[ModuleType, ModuleType]:
    load = partial(require, extra="parquet", purpose="A Parquet file")
    return load("pyarrow"), load("pyarrow.parquet")


def read_rows(file: IO[bytes], name: str, needs: Collection[str]) -> Iterator[RawRow]:
    arrow, parquet = import_pyarrow()
    if not (packed := file_size(file)):
        return
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        check_expansion(packed, sum(group.total_byte_size for group in groups), name)
        for column, count in Counter(table.schema_arrow.names).items():
            if count > 1:
                raise UsageError(
                    f'{name}: {count} columns are called "{column}"; keep the name for one'
                )
        batches = table.iter_batches(_BATCH, use_threads=False)
        rows = (row for batch in batches for row in _rows(arrow, batch))
        for number, row in enumerate(rows, 1):
            yield number, json_fields(row, f"{name}:{number}")
    except (arrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UsageError(f"{name}: cannot be read as Parquet ({error}); export it again") from error


def _rows(arrow: ModuleType, batch: Any) -> Any:
    # Arrow gives nanoseconds only where pandas is installed, and a row must not depend on that.
    schema = arrow.schema(
        field.with_type(arrow.timestamp("us", field.type.tz))
        if arrow.types.is_timestamp(field.type)
        else field
        for field in batch.schema
    )
    return batch.cast(schema, safe=False).to_pylist(maps_as_pydicts="strict")


def write(path: Path, columns: Mapping[str, type], rows: Iterable[dict[str, JsonValue]]) -> None:
    arrow, parquet = import_pyarrow()
    schema = arrow.schema((column, _TYPES[kind]) for column, kind in columns.items())
    rest = iter(rows)
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(rest, _ROW_GROUP)):
            writer.write_table(arrow.Table.from_pylist(group, schema))
