"""`pinfold.File`: a file as the value of an item's field, and its reference in JSON.

A reference is never recognised by its shape alone, which a table or a model could imitate.
Whatever holds references also lists their hashes, and `restore` is given that list.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic_core import core_schema

from pinfold import gc_tuning, hashes
from pinfold.documents import limits, media_types, reader
from pinfold.documents.errors import UnreadableDocument
from pinfold.errors import UsageError

_KEYS = {"name", "media_type", "size", "sha256"}


class File(dict[str, Any]):
    """A file of a run's input. In a unit test, make one from a path: `File("invoice.pdf")`.

    It is also the dict of its `name`, `media_type`, `size` and `sha256`. That is all that a rule,
    a recording or any other JSON gets of it.
    """

    _fetch: ClassVar[Callable[["File"], AbstractContextManager[Path]] | None] = None
    """Lends a local copy from the store that this process works on."""
    _origin: str | None = None
    """The path or URL that it was read from. A run's items have only the store's copy."""

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        path = Path(path).absolute()
        name = name or path.name
        with media_types.opened(path, name) as file:
            chunks = iter(lambda: file.read(hashes.CHUNK), b"")
            read = from_chunks(name, os.fstat(file.fileno()).st_size, chunks, str(path))
        super().__init__(read)
        self._origin = read._origin

    @classmethod
    def _of(cls, reference: Mapping[str, Any], origin: str | None = None) -> Self:
        file = cls.__new__(cls)
        file.update(reference)
        file._origin = origin
        return file

    @property
    def name(self) -> str:
        """Its path inside the input's folder, or the last part of the path in a table."""
        return str(self["name"])

    @property
    def media_type(self) -> str:
        return str(self["media_type"])

    @property
    def size(self) -> int:
        return int(self["size"])

    @property
    def sha256(self) -> str:
        """Blank for a file that was missing, empty or too large, and so was not stored."""
        return str(self["sha256"])

    def read_bytes(self) -> bytes:
        with self._local() as path:
            return path.read_bytes()

    def text(self) -> str:
        """The text of a PDF, HTML, Word or plain-text file. It is never blank."""
        return self._read().text

    def pages(self) -> list[str]:
        """The text of each page of a PDF. Any other type is one page."""
        return self._read().pages

    def _read(self) -> reader.DocumentText:
        with self._local() as path:
            return reader.read(path, self.name)

    @contextmanager
    def _local(self) -> Iterator[Path]:
        check_usable(self)
        gc_tuning.note_buffer(self.size)
        if self._origin and Path(self._origin).is_file():
            yield Path(self._origin)
        elif File._fetch:
            with File._fetch(self) as path:
                yield path
        else:
            raise UnreadableDocument(f"{self.name}: no such file; check the path")

    def __repr__(self) -> str:
        return f"File({self.name!r})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        """Lets a tool's parameter be a `File`, which no JSON from a model can then fill."""
        return core_schema.is_instance_schema(cls)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: object) -> dict[str, Any]:
        return {"type": "object"}


def from_chunks(name: str, size: int, chunks: Iterable[bytes], origin: str) -> File:
    """All of the reference comes from one reading. A file of too large a `size` is not read."""
    hashed, start = hashlib.sha256(), b""
    if size <= limits.MAX_FILE_BYTES:
        size = 0
        for chunk in chunks:
            hashed.update(chunk)
            start, size = (start + chunk[:16])[:16], size + len(chunk)
    if problem := _size_problem(size):
        return unusable(name, problem, size)
    reference = {"name": name, "media_type": media_types.by_content(start, name), "size": size}
    return File._of(reference | {"sha256": hashed.hexdigest()}, origin)


def _size_problem(size: int) -> str | None:
    if size > limits.MAX_FILE_BYTES:
        return f"has over {limits.MAX_FILE_BYTES:,} bytes; split it into smaller files"
    return None if size else "is empty; save or download it again"


def unusable(name: str, problem: str, size: int = 0) -> File:
    """Stands for a file that is not stored. It fails its item as soon as a step needs it."""
    reference = {"name": name, "media_type": media_types.by_ending(name), "size": size}
    return File._of(reference | {"sha256": "", "problem": problem})


def is_absent(file: File) -> bool:
    """Whether it could not even be opened."""
    return file.get("problem") not in (None, _size_problem(file.size))


def check_usable(file: File) -> None:
    if problem := file.get("problem"):
        raise UnreadableDocument(f"{file.name}: {problem}")


def files_in(value: object) -> Iterator[File]:
    """The files in a value, at any depth, in order."""
    if isinstance(value, File):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from files_in(each)


def by_name(value: Any) -> Any:
    """A value as a model reads it, with each file's name in the file's place."""
    if isinstance(value, File):
        return value.name
    if isinstance(value, dict):
        return {key: by_name(each) for key, each in value.items()}
    return [by_name(each) for each in value] if isinstance(value, list) else value


def hashes_in(value: object) -> list[str]:
    """What to keep beside a value's JSON, for `restore`."""
    return list(dict.fromkeys(file.sha256 for file in files_in(value)))


def restore(value: Any, known: Collection[str]) -> Any:
    """A JSON value with a `File` for each reference to one of the `known` hashes."""
    if not known:
        return value
    if isinstance(value, list):
        return [restore(each, known) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() - {"problem"} == _KEYS and str(value["sha256"]) in known:
        return File._of(value)
    return {key: restore(each, known) for key, each in value.items()}


def check_passed_on(value: object, fields: object) -> None:
    """Refuse a file in a step's result that is not from the item's `fields`, and so not stored."""
    if found := list(files_in(value)):
        known = hashes_in(fields)
        if foreign := next((file for file in found if file.sha256 not in known), None):
            raise UsageError(
                f"{foreign.name} is not one of this item's files, and a step cannot add one; "
                "make it part of the input, or pass on its text"
            )
