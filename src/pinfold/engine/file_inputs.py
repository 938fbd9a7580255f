"""Input rows that have files: those of a folder or a glob, and of columns that hold paths."""

import os
import posixpath
import re
import sqlite3
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import JsonValue

from pinfold.documents import UnreadableDocument
from pinfold.documents.file import File, from_chunks, unusable
from pinfold.errors import UsageError
from pinfold.store import Store, input_files
from pinfold.store.backend import Missing
from pinfold.tables import Row

FIELD = "file"
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_LITTER = re.compile(
    r"\..*|~\$.*|thumbs\.db|ehthumbs\.db|desktop\.ini|icon\r|__macosx|\$recycle\.bin|"
    r"system volume information|lost\+found|_success|.*_\$folder\$|.*:zone\.identifier",
    re.IGNORECASE | re.DOTALL,
)


def names_files(place: str, store: Store) -> bool:
    """Whether an absolute path or a URL is a folder or a glob. A table that exists is neither."""
    if not place.startswith("s3://"):
        return _is_folder(place) or (not os.path.lexists(place) and bool(split_glob(place)[1]))
    backend, key = input_files.locate(place, store)
    if not key or key.endswith("/"):
        return True
    if backend.size(key) is not None:
        return False
    return bool(_WILDCARD.search(key) or next(backend.list(f"{key}/", page=1), None))


def split_glob(place: str) -> tuple[str, list[str]]:
    """The folder that a glob starts in, and its other parts. An existing folder is no pattern."""
    parts = place.rstrip("/").split("/")
    for count, part in enumerate(parts):
        if _WILDCARD.search(part) and not _is_folder("/".join(parts[: count + 1])):
            return "/".join(parts[:count]), parts[count:]
    return "/".join(parts), []


def folder_rows(place: str, source: str, store: Store, needs: Collection[str]) -> Iterator[Row]:
    """A row for each file, in the order of their ids. `source` is what messages call `place`."""
    if missing := [each for each in needs if each not in ("id", FIELD)]:
        raise UsageError(
            f'{source}: the items of a folder have only the field "{FIELD}", and an agent sees '
            f'"{missing[0]}"; compute that with with_field or split, or change "sees"'
        )
    folder, pattern = split_glob(place)

    def read(numbered: tuple[int, tuple[str, bytes]]) -> Row:
        number, (name, path) = numbered
        return Row(name, {FIELD: _read(f"{folder}/{os.fsdecode(path)}", name, store)}, number)

    with closing(sqlite3.connect("", check_same_thread=False)) as table:
        table.execute("CREATE TABLE files (name PRIMARY KEY, path) WITHOUT ROWID")
        for path in _paths(folder, pattern, store):
            try:
                table.execute("INSERT INTO files VALUES (?, ?)", [_name(path), os.fsencode(path)])
            except sqlite3.IntegrityError:
                raise UsageError(
                    f"{source}: two files are named {_name(path)}, in different Unicode forms; "
                    "rename one"
                ) from None
        if not table.total_changes:
            raise UsageError(f"{source}: {'matches' if pattern else 'has'} no file; check the path")
        listed = table.execute("SELECT name, path FROM files ORDER BY name")
        yield from input_files.for_each(read, enumerate(listed, 1))


def with_files(
    rows: Iterable[Row], columns: Collection[str], folder: str, source: str, store: Store
) -> Iterator[Row]:
    """The rows, with a `File` for each path in these columns. A path starts from `folder`."""

    def convert(value: JsonValue, where: str) -> JsonValue:
        if isinstance(value, list):
            return [convert(each, where) for each in value]
        if not isinstance(value, str | None):
            raise UsageError(f"{where} must hold a path or a list of paths; change it, or `files`")
        if not (path := (value or "").strip()):
            return None
        return _read(_resolve(path, folder, where), _name(posixpath.basename(path) or path), store)

    def read(row: Row) -> Row:
        where = f"{source}:{row.line}: the column"
        found = {name: convert(row.fields[name], f'{where} "{name}"') for name in columns}
        return replace(row, fields=row.fields | found)

    return input_files.for_each(read, rows) if columns else iter(rows)


def _resolve(path: str, folder: str, where: str) -> str:
    if path.startswith("s3://"):
        return path
    if "://" in path:
        raise UsageError(f"{where} has a URL that is not s3://; download that file first")
    if not folder.startswith("s3://"):
        return str(Path(folder, os.path.expanduser(path)))  # noqa: PTH111 (it never raises)
    if path.startswith("/"):
        raise UsageError(f"{where} has a local path, in a table on S3; make it relative")
    return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{path}")


def _read(origin: str, name: str, store: Store) -> File:
    """A fault of the file's own is its item's. An error of S3's is the run's."""
    if origin.startswith("s3://"):
        backend, key = input_files.locate(origin, store)
        with suppress(Missing):
            if key and (size := backend.size(key)) is not None:
                return from_chunks(name, size, backend.read(key), origin)
        return unusable(name, "no such file; check the path")
    # A table and a file system may spell an accent in different ways.
    spellings = [origin, unicodedata.normalize("NFC", origin), unicodedata.normalize("NFD", origin)]
    try:
        return File(next(filter(os.path.lexists, spellings), origin), name)
    except UnreadableDocument as error:
        return unusable(name, str(error).removeprefix(f"{name}: "))


def _name(path: str) -> str:
    """The same on every file system, and valid UTF-8."""
    return unicodedata.normalize("NFC", os.fsencode(path).decode(errors="backslashreplace"))


def _is_folder(place: str) -> bool:
    return os.path.isdir(place)  # noqa: PTH112 (it never raises)


def _paths(folder: str, pattern: list[str], store: Store) -> Iterator[str]:
    found: Iterator[str]
    if folder.startswith("s3://"):
        backend, prefix = input_files.locate(f"{folder}/", store)
        keys = (entry.key.removeprefix(prefix) for entry in backend.list(prefix))
        found = (key for key in keys if key and not key.endswith("/"))
    else:
        depth = len(pattern) if pattern and "**" not in pattern else -1
        found = _walk(Path(folder or "/"), "", depth, ())
    wanted = [_name(part).lower() for part in pattern]
    for path in found:
        parts = _name(path).lower().split("/")
        if not any(map(_LITTER.fullmatch, parts)) and (not wanted or _matches(parts, wanted)):
            yield path


def _walk(folder: Path, prefix: str, depth: int, above: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, as DVC may make them, but not back into a folder above."""
    try:
        if not depth or (real := folder.resolve()) in above:
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                if not _is_folder(entry.path):
                    yield prefix + entry.name
                elif not _LITTER.fullmatch(entry.name):
                    inner = f"{prefix}{entry.name}/"
                    yield from _walk(Path(entry.path), inner, depth - 1, (*above, real))
    except OSError as error:
        raise UsageError(f"{folder}: cannot be listed ({error.strerror}); check the path") from None


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        rest = pattern[1:]
        return not rest or any(_matches(parts[skip:], rest) for skip in range(len(parts)))
    same = parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0])
    return same and _matches(parts[1:], pattern[1:])
