"""Searching an index file and listing its documents."""

import json
import re
import threading
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from pinfold.errors import UsageError
from pinfold.retrieval.index_file import CHUNK, CHUNKS, DOCUMENTS, HostedInfo, IndexFile

if TYPE_CHECKING:
    from pinfold.retrieval.ranking import Ranker


class Index:
    """A read-only index, loaded lazily. Thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._ranker: Ranker | None = None

    @property
    def fingerprint(self) -> str:
        """The `fingerprint` of the spec and sources that this index was built from."""
        return self._file.header.fingerprint

    @property
    def fields(self) -> tuple[str, ...]:
        """The keys of every hit."""
        return self._file.header.fields

    @property
    def hosted(self) -> HostedInfo | None:
        """The hosted embedder that it was built with, which must embed each query too."""
        return self._file.header.hosted

    def __len__(self) -> int:
        """The number of source documents."""
        return self._file.header.documents

    def documents(self) -> Iterator[dict[str, JsonValue]]:
        """Each source document, whole and in order: a hit's keys without `chunk` and `score`."""
        for line in re.finditer(b".+", self._file.part(DOCUMENTS)):
            yield json.loads(line[0])

    def prepare(self) -> None:
        """Check the file and load the embedder now, so that no search is the first to fail."""
        self._load_ranker()

    def search(self, query: str, k: int, vector: bytes | None = None) -> list[dict[str, JsonValue]]:
        """Up to `k` chunks, best first. The query is plain text, and `vector` is `hosted`'s."""
        if k < 0:
            raise UsageError(f"cannot search {self.path} for {k} hits; k must not be negative")
        ranker = self._load_ranker()
        if k == 0 or not query.strip():
            return []
        if self.hosted and not vector:
            raise UsageError(
                f"{self.path} has a hosted embedder; search it from an agent, with its "
                '"retrieve" or pinfold.index'
            )
        return [self._hit(position, score) for position, score in ranker.best(query, k, vector)]

    def _hit(self, position: int, score: float) -> dict[str, JsonValue]:
        chunks, documents = self._file.part(CHUNKS), self._file.part(DOCUMENTS)
        offset, size, chunk, start, end = CHUNK.unpack_from(chunks, position * CHUNK.size)
        hit = json.loads(bytes(documents[offset : offset + size]))
        hit.update(chunk=chunk, text=hit["text"][start:end], score=score)
        return {key: hit[key] for key in self.fields}

    @cached_property
    def _file(self) -> IndexFile:
        return IndexFile(self.path)

    def _load_ranker(self) -> "Ranker":
        from pinfold.retrieval.ranking import Ranker

        with self._lock:
            if self._ranker is None:
                for name in DOCUMENTS, CHUNKS:
                    self._file.part(name)  # Verifies its checksum.
                self._ranker = Ranker(self._file)
            return self._ranker
