"""Reading every line that a run has stored, of all its attempts, checked against the hashes."""

import gzip
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pinfold import cache
from pinfold.recording.reader import segment_names
from pinfold.records.encoding import check_format
from pinfold.records.runs import End
from pinfold.store.runs import Run


class StoredLine(NamedTuple):
    data: bytes
    value: dict[str, Any]


def input_lines(run: Run) -> Iterator[StoredLine]:
    return _lines(run, run.folder.input_key, run.plan.input.sha256)


def ends(run: Run) -> list[End]:
    earlier = map(run.folder.end, range(1, run.start.attempt))
    return list(filter(None, [*earlier, run.end]))


def result_lines(run: Run, end: End) -> Iterator[StoredLine]:
    if end.results:
        yield from _lines(run, run.folder.results_key(end.attempt), end.results.sha256)


def segment_lines(run: Run, name: str) -> list[StoredLine]:
    """The first is the header."""
    data = gzip.decompress(run.folder.segment(name))
    lines = [StoredLine(line + b"\n", json.loads(line)) for line in data.splitlines()]
    check_format(lines[0].value["format"], name)
    return lines


def entries(run: Run) -> Iterator[dict[str, Any]]:
    """The calls and outcomes, also those that a later attempt replaced or no end record lists."""
    for name in segment_names(run.folder):
        values = (line.value for line in segment_lines(run, name))
        yield from (each for each in values if each.get("entry") in ("call", "outcome"))


def _lines(run: Run, key: str, sha256: str) -> Iterator[StoredLine]:
    with cache.scratch() as scratch:
        run.folder.store.download(key, sha256, scratch / "lines")
        with (scratch / "lines").open("rb") as file:
            yield from (StoredLine(line, json.loads(line)) for line in file)
