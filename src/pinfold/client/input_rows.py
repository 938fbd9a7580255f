"""Rows from Python as a run's input: written by the client, and read by the run's process."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from pinfold.documents.file import files_in
from pinfold.errors import UsageError, require
from pinfold.records.encoding import dumps
from pinfold.tables.values import json_fields

SOURCE = "pinfold.client:rows"
"""The input function below, as the run records it."""
VARIABLE = "PINFOLD_CLIENT_ROWS"
_SLICE = 1024


def write(given: object, target: Path) -> None:
    """Write dicts, a dataframe or an Arrow table as JSON Lines."""
    with target.open("wb") as file:
        for number, record in enumerate(_records(given), 1):
            where = f"row {number}"
            if found := next(files_in(record), None):
                raise UsageError(
                    f"{where} has {found!r}; give its path, and name the column in the run "
                    "setting files"
                )
            file.write(dumps(json_fields(record, where)).encode() + b"\n")


def rows(scheduled: datetime) -> Iterator[dict[str, Any]]:
    if not (path := os.environ.get(VARIABLE)):
        raise UsageError(
            f"{SOURCE} is the rows that were given to Client.run; for those of an earlier run, "
            "use the input run:RUN"
        )
    with Path(path).open("rb") as file:
        yield from map(json.loads, file)


def _records(given: Any) -> Iterable[Any]:
    if hasattr(given, "itertuples"):
        return _from_pandas(given)
    if hasattr(given, "__arrow_c_stream__"):
        return _from_arrow(given)
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise UsageError(
            f"cannot run on a value of type {type(given).__name__}; give a list of dicts, a "
            "dataframe, an Arrow table, or an input as text"
        )
    return given


def _from_pandas(frame: Any) -> Iterator[dict[str, Any]]:
    # A named index is data, such as the ids after `set_index("id")`.
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=named) if named else frame
    _check_unique(columns := list(frame.columns))
    pair = (each.itertuples(index=False, name=None) for each in (frame, frame.isna()))
    for values, gaps in zip(*pair, strict=True):
        cells = zip(columns, values, gaps, strict=True)
        yield {column: None if missing else value for column, value, missing in cells}


def _from_arrow(table: object) -> Iterator[dict[str, Any]]:
    arrow = require("pyarrow", extra="parquet", purpose="An Arrow table")
    batches = arrow.RecordBatchReader.from_stream(table)
    _check_unique(batches.schema.names)
    for batch in batches:
        for start in range(0, batch.num_rows, _SLICE):
            yield from batch.slice(start, _SLICE).to_pylist(maps_as_pydicts="strict")


def _check_unique(columns: Iterable[object]) -> None:
    for column, count in Counter(columns).items():
        if count > 1:
            raise UsageError(f'{count} columns are called "{column}"; keep the name for one')
