"""A run's input: read and checked in full before any call, and kept as a snapshot."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from pinfold import hashes, tables
from pinfold.artifacts import code
from pinfold.bundles.bundle import Bundle, activated
from pinfold.documents.file import files_in, hashes_in, restore
from pinfold.engine import file_inputs
from pinfold.errors import PinfoldError, ServiceError, UsageError, suggest
from pinfold.log import logger
from pinfold.records.encoding import dumps
from pinfold.records.runs import Input
from pinfold.store import Store, input_files, runs
from pinfold.store.backend import Missing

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

    def of(self, rows: Iterable[tables.Row], source: str) -> Iterator[tables.Row]:
        """It reads no further than it must."""
        return islice(self._with_ids(rows, source) if self.ids else rows, self.limit)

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
    """What a run is to read: a table, a folder, a glob, `run:ID`, or `module:function`."""

    source: str
    moment: datetime
    """The time that fills in `{scheduled}`, and that a function is called with."""
    encoding: str | None = None
    files: Sequence[str] = ()
    """The columns that hold paths."""
    only: Selection = Selection()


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
    named = place.startswith(("db:", "results:")) or _FUNCTION.fullmatch(place)
    return not (named or "://" in place)


def absolute(place: str, base: Path) -> str:
    """A path made absolute, so that a message or a record says where it was. URLs are kept."""
    return str(base / Path(place).expanduser()) if is_path(place) else place


def from_project_root(place: str) -> str:
    return absolute(place, project_root())


def fill_time(template: str, moment: datetime) -> str:
    """A path or URL with each `{scheduled}` or `{scheduled:%Y-%m-%d}` in it filled in."""
    return _SCHEDULED.sub(lambda found: moment.strftime(found[1] or "%Y-%m-%dT%H%M%S%z"), template)


def read_input(
    spec: InputSpec, base: Path, store: Store, bundle: Bundle, flow: str, target: Path
) -> Input:
    """Write the input's snapshot to `target`."""
    began = store.backend.now()
    taken = _read(spec, base, store, bundle, flow, target)
    return taken.model_copy(update={"read_at": taken.read_at or began})


def _read(
    spec: InputSpec, base: Path, store: Store, bundle: Bundle, flow: str, target: Path
) -> Input:
    source, needs = spec.source, bundle.manifest.flows[flow].needs
    if (base / source).exists() or not _FUNCTION.fullmatch(source):
        source = fill_time(source, spec.moment)
        rows = table_rows(
            source,
            base,
            store,
            target.parent,
            needs=needs,
            encoding=spec.encoding,
            files=spec.files,
        )
        return snapshot(source, _warning_of_files(spec.only.of(rows, source)), target)
    if source.startswith("run:"):
        earlier = runs.find(store, source.removeprefix("run:"))
        if spec.only:
            rows = spec.only.of(stored_rows(earlier, target.parent), source)
            return snapshot(f"run:{earlier.id}", rows, target)
        earlier.download_input(target)
        return earlier.plan.input.model_copy(update={"source": f"run:{earlier.id}"})
    folder = str(base.absolute())
    with activated(bundle):
        function = code.resolve(source, "the input")
        try:
            records = (_without_files(each, source) for each in function(spec.moment))
            rows = tables.from_records(records, name=source, needs=[*needs, *spec.files])
            rows = file_inputs.with_files(rows, spec.files, folder, source, store)
            return snapshot(source, _warning_of_files(spec.only.of(rows, source)), target)
        except PinfoldError:
            raise
        except Exception as error:
            cause = code.describe_error(error)
            raise ServiceError(f"the source {source} failed: {cause}") from None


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
