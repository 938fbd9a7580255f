"""A run's results as typed values, and as an Arrow table."""

from collections.abc import Iterator
from typing import Any

from pinfold import cache, tables
from pinfold.engine import outputs
from pinfold.errors import require
from pinfold.records.encoding import Part, dumps
from pinfold.records.recording import Status
from pinfold.store.runs import Run

_COLUMNS = ("id", "status", "output", "violations", "error", "run_id", "bundle_id")


class ResultViolation(Part):
    step: str
    rule: str
    message: str


class ResultRow(Part):
    """A line of a results file."""

    id: str
    status: Status
    output: Any
    violations: list[ResultViolation]
    error: str | None
    agent: str | None
    earlier: dict[str, Any]
    parent: str | None = None
    inputs: list[str] | None = None
    left_out: list[str] = []
    failed_part: str | None = None


def read(run: Run) -> Iterator[ResultRow]:
    with cache.scratch() as scratch:
        run.download_results(path := scratch / "results.jsonl")
        yield from map(ResultRow.model_validate, outputs.read_results(path))


def to_arrow(run: Run) -> Any:
    arrow = require("pyarrow", extra="parquet", purpose="to_arrow")
    parquet = require("pyarrow.parquet", extra="parquet", purpose="to_arrow")
    if run.end and run.end.results and not run.end.counts.total:
        return arrow.schema((name, "string") for name in _COLUMNS).empty_table()
    with cache.scratch() as scratch:
        # By way of a file, so that a column has the type that it would have in a Parquet result.
        tables.write(path := scratch / "results.parquet", (_row(run, each) for each in read(run)))
        with path.open("rb") as file:
            return parquet.ParquetFile(file).read()


def _row(run: Run, result: ResultRow) -> dict[str, Any]:
    output = result.output
    as_json = None if output is None else dumps(output)
    violations = dumps([each.model_dump() for each in result.violations])
    cells = result.id, result.status, as_json, violations, result.error, run.id, run.plan.bundle_id
    fields = output.items() if isinstance(output, dict) else ()
    scalars = {f"output_{name}": x for name, x in fields if not isinstance(x, dict | list)}
    return dict(zip(_COLUMNS, cells, strict=True)) | scalars
