"""A run's input: read and checked in full before any call, and kept as a snapshot."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pinfold import hashes, tables
from pinfold.artifacts import code
from pinfold.bundles.bundle import Bundle, activated
from pinfold.documents.file import hashes_in, restore
from pinfold.errors import PinfoldError, ServiceError, UsageError
from pinfold.records.encoding import dumps
from pinfold.records.runs import Input
from pinfold.store import Address, Store, runs
from pinfold.store.backend import Missing

UNREADABLE = "the input cannot be read: "
_SCHEDULED = re.compile(r"\{scheduled(?::([^{}]*))?\}")
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")


@dataclass(frozen=True)
class InputSpec:
    """What a run is to read: a table, `run:ID`, or `module:function`."""

    source: str
    moment: datetime
    """The time that fills in `{scheduled}`, and that a function is called with."""
    encoding: str | None = None


def table_rows(
    source: str, base: Path, store: Store, scratch: Path, **options: Any
) -> Iterator[tables.Row]:
    """`source` is a path from `base`, or an s3:// URL that the store's credentials reach."""
    path = base / Path(source).expanduser()
    if source.startswith("s3://"):
        folder, _, key = source.rpartition("/")
        try:
            backend = Address(folder, store.address.options).backend()
            hashes.save(backend.read(key), path := scratch / "download")
        except Missing:
            raise UsageError(f"{source} does not exist; check the name") from None
    return tables.read(path, name=source, **options)


def project_root() -> Path:
    """The base of a scheduled run's relative paths. Its working directory is the bundle."""
    return Path(os.environ.get("PINFOLD_PROJECT") or Path.home())


def absolute(place: str, base: Path) -> str:
    """A path made absolute, so that a message or a record says where it was. URLs are kept."""
    if "://" in place or _FUNCTION.fullmatch(place):
        return place
    return str(base / Path(place).expanduser())


def from_project_root(place: str) -> str:
    return absolute(place, project_root())


def fill_time(template: str, moment: datetime) -> str:
    """A path or URL with each `{scheduled}` or `{scheduled:%Y-%m-%d}` in it filled in."""
    return _SCHEDULED.sub(lambda found: moment.strftime(found[1] or "%Y-%m-%dT%H%M%S%z"), template)


def read_input(
    spec: InputSpec, base: Path, store: Store, bundle: Bundle, flow: str, target: Path
) -> Input:
    """Write the input's snapshot to `target`."""
    source, needs = spec.source, bundle.manifest.flows[flow].needs
    if (base / source).exists() or not _FUNCTION.fullmatch(source):
        source = fill_time(source, spec.moment)
        rows = table_rows(source, base, store, target.parent, needs=needs, encoding=spec.encoding)
        return snapshot(source, rows, target)
    if source.startswith("run:"):
        earlier = runs.find(store, source.removeprefix("run:"))
        earlier.download_input(target)
        return earlier.plan.input.model_copy(update={"source": f"run:{earlier.id}"})
    with activated(bundle):
        function = code.resolve(source, "the input")
        try:
            read = tables.from_records(function(spec.moment), name=source, needs=needs)
            return snapshot(source, read, target)
        except PinfoldError:
            raise
        except Exception as error:
            cause = code.describe_error(error)
            raise ServiceError(f"the source {source} failed: {cause}") from None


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
            yield dumps(line).encode() + b"\n"

    return Input(source=source, sha256=hashes.save(lines(), target), items=items, files=with_files)
