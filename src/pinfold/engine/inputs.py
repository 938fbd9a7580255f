"""A run's input: read and checked in full before any call, and kept as a snapshot."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from pinfold import hashes, tables
from pinfold.artifacts import code
from pinfold.bundles.bundle import Bundle, activated
from pinfold.databases.address import TableAddress, check_place, fill_channel, is_table
from pinfold.documents.file import files_in, hashes_in, restore
from pinfold.engine import file_inputs, flow_inputs
from pinfold.engine.incremental.selection import Incremental, PendingRows
from pinfold.errors import PinfoldError, ServiceError, UsageError, suggest
from pinfold.log import logger
from pinfold.records.encoding import dumps
from pinfold.records.runs import Input
from pinfold.specs import RunSettings
from pinfold.store import Store, input_files, runs
from pinfold.store.backend import Missing
from pinfold.store.deliveries import DeliveryScope
from pinfold.tables.decoding import open_text

UNREADABLE = "the input cannot be read: "
_IDS_TO_SUGGEST = 1000
_SCHEDULED = re.compile(r"\{scheduled(?::([^{}]*))?\}")
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")


@dataclass(frozen=True)
class Selection:
    """`--item` and `--limit`: a few items of an input, for trying a flow out."""

    ids: Sequence[str] = ()
    limit: int | None = None

    def __bool__(self) -> bool:
        return bool(self.ids or self.limit)

    def of(
        self, rows: Iterable[tables.Row], source: str, pending: PendingRows
    ) -> Iterator[tables.Row]:
        """It reads no further than it must."""
        return islice(pending.of(self._with_ids(rows, source) if self.ids else rows), self.limit)

    def _with_ids(self, rows: Iterable[tables.Row], source: str) -> Iterator[tables.Row]:
        left, first = dict.fromkeys(self.ids), list[str]()
        for row in rows:
            first += [row.id] * (len(first) < _IDS_TO_SUGGEST)
            if row.id in left:
                del left[row.id]
                yield row
            if not left:
                return
        absent = next(iter(left))
        raise UsageError(f'{source} has no item "{absent}"; {suggest(absent, first)}')


@dataclass(frozen=True)
class InputSpec:
    """What a run is to read, and which of its items."""

    source: str
    """A table, a folder, a glob, `db:VARIABLE/NAME`, `results:FLOW`, `run:ID` or a function."""
    moment: datetime
    """The time that fills in `{scheduled}`, and that a function is called with."""
    encoding: str | None = None
    files: Sequence[str] = ()
    """The columns that hold paths."""
    only: Selection = Selection()
    columns: Sequence[str] = ()
    """Those that it must have, beside the ones that the flow's agents see."""
    channel: str | None = None
    incremental: Incremental | None = None

    @classmethod
    def of(
        cls, source: str, moment: datetime, settings: RunSettings, flow: str, channel: str | None
    ) -> "InputSpec":
        table = settings.output if is_table(settings.output) else None
        table = table and fill_channel(table, channel)
        scope = DeliveryScope(flow, channel, table, settings.actions)
        return cls(
            source,
            moment,
            settings.encoding,
            settings.files,
            columns=[name for name in settings.output_columns if name.lower() != "id"],
            channel=channel,
            incremental=Incremental(scope, settings.retry_errored)
            if settings.incremental
            else None,
        )


def table_rows(
    source: str,
    base: Path,
    store: Store,
    scratch: Path,
    *,
    needs: Sequence[str] = (),
    encoding: str | None = None,
    files: Sequence[str] = (),
) -> Iterator[tables.Row]:
    """`source` is a path from `base`, or an s3:// URL that the store's credentials reach."""
    path = base / Path(source).expanduser()
    place = source if source.startswith("s3://") else str(path.absolute())
    if file_inputs.names_files(place, store):
        return file_inputs.folder_rows(place, source, store, needs)
    if source.startswith("s3://"):
        backend, key = input_files.locate(source, store)
        try:
            hashes.save(backend.read(key), path := scratch / "download")
        except Missing:
            raise UsageError(f"{source} does not exist; check the name") from None
    rows = tables.read(path, name=source, needs=[*needs, *files], encoding=encoding)
    return file_inputs.with_files(rows, files, place.rpartition("/")[0] or "/", source, store)


def project_root() -> Path:
    """The base of a scheduled run's relative paths. Its working directory is the bundle."""
    return Path(os.environ.get("PINFOLD_PROJECT") or Path.home())


def is_path(place: str) -> bool:
    """As opposed to a URL, a database's table, a function, or another run's input or results."""
    named = is_table(place) or place.startswith(flow_inputs.PREFIX) or _FUNCTION.fullmatch(place)
    return not (named or "://" in place)


def check_output(output: str | None, *, incremental: bool) -> None:
    """As it was written, before its time is filled in."""
    if output:
        check_place(output)
    if output and incremental and is_table(output) and _SCHEDULED.search(output):
        raise UsageError(
            f"{output} is another table for each run, so an incremental run would take every "
            "item; name one table, or turn incremental off"
        )


def absolute(place: str, base: Path) -> str:
    """A path made absolute, so that a message or a record says where it was. URLs are kept."""
    return str(base / Path(place).expanduser()) if is_path(place) else place


def from_project_root(place: str) -> str:
    return absolute(place, project_root())


def output_of(run: runs.Run) -> str | None:
    """Where a run wrote its results, or was to."""
    written = run.start.settings.get("output")
    return from_project_root(str(written)) if written else None


def fill_time(template: str, moment: datetime) -> str:
    """A path or URL with each `{scheduled}` or `{scheduled:%Y-%m-%d}` in it filled in."""
    return _SCHEDULED.sub(lambda found: moment.strftime(found[1] or "%Y-%m-%dT%H%M%S%z"), template)


def read_input(
    spec: InputSpec, base: Path, store: Store, bundle: Bundle, flow: str, target: Path
) -> Input:
    """Write the input's snapshot to `target`."""
    source, pending = fill_channel(spec.source, spec.channel), PendingRows(store, spec.incremental)
    needs = [*bundle.manifest.flows[flow].needs, *spec.columns]
    folder, scratch, began = str(base.absolute()), target.parent, store.steady_time()
    # A source that takes the time may give the rows as they were then.
    then = min(began, spec.moment.astimezone(UTC))

    def take(rows: Iterable[tables.Row], as_of: datetime, **more: object) -> Input:
        chosen = spec.only.of(rows, source, pending)
        taken = snapshot(source, _warning_of_files(chosen), target)
        known = {"as_of": as_of, "partial": bool(spec.only), "skipped": pending.skipped}
        return taken.model_copy(update=known | more)

    timed = bool(_SCHEDULED.search(source))
    if not is_table(source) and ((base / source).exists() or is_path(source) or "://" in source):
        source = fill_time(source, spec.moment)
        rows = table_rows(
            source, base, store, scratch, needs=needs, encoding=spec.encoding, files=spec.files
        )
        return take(rows, then if timed else began)
    if is_table(source):
        from pinfold.databases import reader

        address = TableAddress.parse(source := fill_time(source, spec.moment))
        if address.is_query:
            query = _query_of(address, bundle)
            timed |= reader.takes_time(query)
            rows = reader.read_query(address, query, spec.moment, [*needs, *spec.files])
        else:
            rows = reader.read_table(address, [*needs, *spec.files])
        rows = file_inputs.with_files(rows, spec.files, folder, source, store)
        return take(rows, then if timed else began)
    if source.startswith(flow_inputs.PREFIX):
        latest, *others = found = flow_inputs.find_runs(store, source, spec.channel)
        rows = flow_inputs.rows(found, source, needs, scratch)
        return take(rows, began, from_run=latest.id, earlier_runs=[run.id for run in others])
    if source.startswith("run:"):
        earlier = runs.find(store, source.removeprefix("run:"))
        source, before = f"run:{earlier.id}", earlier.plan.input
        if spec.only or spec.incremental:
            lineage = before.model_dump(include={"from_run", "earlier_runs"})
            return take(stored_rows(earlier, scratch), earlier.as_of, **lineage)
        earlier.download_input(target)
        return before.model_copy(update={"source": source, "as_of": earlier.as_of, "skipped": 0})
    with activated(bundle):
        function = code.resolve(source, "the input")
        try:
            records = (_without_files(each, source) for each in function(spec.moment))
            rows = tables.from_records(records, name=source, needs=[*needs, *spec.files])
            return take(file_inputs.with_files(rows, spec.files, folder, source, store), then)
        except PinfoldError:
            raise
        except Exception as error:
            cause = code.describe_error(error)
            raise ServiceError(f"the source {source} failed: {cause}") from None


def _query_of(address: TableAddress, bundle: Bundle) -> str:
    known = [file.path for file in bundle.manifest.files if file.path.lower().endswith(".sql")]
    if (path := posixpath.normpath(address.name)) not in known:
        hint = suggest(path, known) if known else "put it under artifacts/"
        raise UsageError(f"{address}: the bundle has no {path}; {hint}")
    with (bundle.root / path).open("rb") as file, open_text(file, path, None) as text:
        return text.read()


def _without_files(record: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    if file := next(files_in(record), None):
        raise UsageError(
            f"{source} gives {file!r}; give its path, and name the column in the run setting files"
        )
    return record


def _warning_of_files(rows: Iterable[tables.Row]) -> Iterator[tables.Row]:
    count, first = 0, ""
    for row in rows:
        for file in files_in(row.fields):
            if problem := file.get("problem"):
                count, first = count + 1, first or f"{file.name}: {problem}"
        yield row
    if count:
        logger.warning(first + (f" (and {count - 1:,} more cannot be used)" if count > 1 else ""))


def stored_rows(run: runs.Run, scratch: Path) -> Iterator[tables.Row]:
    run.download_input(path := scratch / f"input-{run.id}.jsonl")
    with path.open("rb") as file:
        for number, row in enumerate(map(json.loads, file), 1):
            yield tables.Row(row["id"], restore(row["fields"], row.get("files", ())), number)


def snapshot(source: str, read: Iterable[tables.Row], target: Path) -> Input:
    items = with_files = 0

    def lines() -> Iterator[bytes]:
        nonlocal items, with_files
        for items, row in enumerate(read, 1):  # noqa: B007
            line: dict[str, Any] = {"id": row.id, "fields": row.fields}
            if files := hashes_in(row.fields):
                line["files"], with_files = files, with_files + 1
                for file in files_in(row.fields):
                    origins.add(file)
            yield dumps(line).encode() + b"\n"

    with input_files.Origins(target) as origins:
        sha256 = hashes.save(lines(), target)
    return Input(source=source, sha256=sha256, items=items, files=with_files)
