"""The index file: a header and named parts in a zip that can be read in place.

This is a stored format, described in docs/retrieval.md.
"""

import json
import mmap
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, JsonValue

from pinfold import files
from pinfold.errors import DamageError, UsageError
from pinfold.specs import Weights

FORMAT = 2
"""The newest that can be read. Only an index with a hosted embedder needs more than format 1."""

HEADER = "index.json"
DOCUMENTS = "documents.jsonl"
CHUNKS = "chunks.i64"
TERMS = "lexical/terms.txt"
TERM_STARTS = "lexical/starts.i64"
TERM_CHUNKS = "lexical/chunks.i32"
TERM_SCORES = "lexical/scores.f32"
VECTORS = "dense/vectors.f32"

CHUNK = struct.Struct("<5q")
"""A chunk: its document's offset and length in DOCUMENTS, then its number, start and end."""

_ENTRY = struct.Struct("<26xHH")  # A zip entry's fixed start, which ends with two lengths.
_PADDING = struct.Struct("<HH")
_PADDING_ID = 0xD935


class EmbedderInfo(BaseModel, frozen=True):
    """The weights, tokenizer and pooling that an index's vectors were made with."""

    weights: Weights
    tokenizer_sha256: str
    pooling: Literal["mean", "cls"]


class HostedInfo(BaseModel, frozen=True):
    """The pointer that an index's vectors were made with: its name, and what it said then."""

    pointer: str
    model: dict[str, JsonValue]


class IndexHeader(BaseModel, frozen=True):
    format: int
    fingerprint: str
    search: Literal["lexical", "dense", "hybrid"]
    fields: tuple[str, ...]
    documents: int
    chunks: int
    embedding: EmbedderInfo | None
    hosted: Annotated[HostedInfo | None, Field(exclude_if=lambda info: info is None)] = None


def write(target: Path, header: IndexHeader, parts: Mapping[str, bytes]) -> None:
    entries = {HEADER: header.model_dump_json(indent=2).encode(), **parts}
    with (
        files.atomic_write(target) as draft,
        draft.open("wb") as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        for name, content in entries.items():
            info = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            info.create_system = 3  # Unix, whichever system this is.
            info.external_attr = 0o100444 << 16
            # NumPy is slow on floats that do not start at a multiple of their size.
            gap = -(stream.tell() + _ENTRY.size + len(name) + _PADDING.size) % 4
            info.extra = _PADDING.pack(_PADDING_ID, gap) + bytes(gap)
            archive.writestr(info, content)


class IndexFile:
    """An index file, mapped read-only. Opening it reads the header alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checked: dict[str, memoryview] = {}
        try:
            with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
                self._entries = {info.filename: info for info in archive.infolist()}
                self._bytes = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise self._damage(f"it cannot be read ({error.strerror})") from error
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise self._damage("it is not a complete zip file") from error
        self.header = self._header()

    def part(self, name: str) -> memoryview:
        """The bytes of a part, without a copy, checked on first use."""
        if name not in self._checked:
            info = self._entries.get(name)
            if info is None or not 0 <= info.header_offset <= len(self._bytes) - _ENTRY.size:
                raise self._damage(f"it has no {name}")
            name_size, extra_size = _ENTRY.unpack_from(self._bytes, info.header_offset)
            start = info.header_offset + _ENTRY.size + name_size + extra_size
            content = self._bytes[start : start + info.file_size]
            if zlib.crc32(content) != info.CRC:
                raise self._damage(f"{name} fails its checksum")
            self._checked[name] = content
        return self._checked[name]

    def _header(self) -> IndexHeader:
        try:
            stored = json.loads(bytes(self.part(HEADER)))
            if stored["format"] > FORMAT:
                raise UsageError(
                    f"{self.path} has index format {stored['format']}, and this Pinfold reads up "
                    f"to format {FORMAT}; upgrade Pinfold"
                )
            return IndexHeader.model_validate(stored)
        except (ValueError, TypeError, KeyError) as error:
            raise self._damage(f"{HEADER} is not a valid index header") from error

    def _damage(self, reason: str) -> DamageError:
        return DamageError(
            f"the index {self.path} is damaged: {reason}. Fetch it again, "
            f"or build it again with: dvc repro --force index"
        )
