"""An index, opened for reading."""

import json
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import JsonValue

from pinfold.errors import UsageError
from pinfold.retrieval.archive import CHUNK, CHUNKS, DOCUMENTS, Archive

if TYPE_CHECKING:
    from pinfold.retrieval.ranking import Ranker


class Index:
    """Reads only what each call needs, and never writes. Safe to share between threads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._archive: Archive | None = None
        self._ranker: Ranker | None = None

    @property
    def fingerprint(self) -> str:
        """What `fingerprint` gave for the spec and the bytes that this index was built from."""
        return self._opened().header.fingerprint

    @property
    def fields(self) -> tuple[str, ...]:
        """The keys of every hit."""
        return self._opened().header.fields

    def __len__(self) -> int:
        """The number of source documents."""
        return self._opened().header.documents

    def documents(self) -> Iterator[dict[str, JsonValue]]:
        """Each source document, whole and in order: a hit's keys without `chunk` and `score`."""
        for line in re.finditer(b".+", self._opened().part(DOCUMENTS)):
            yield json.loads(line[0])

    def prepare(self) -> None:
        """Check the file and load the embedder now, so that no search is the first to fail."""
        self._prepared()

    def search(self, query: str, k: int) -> list[dict[str, JsonValue]]:
        """Up to `k` chunks, best first. The query is plain text."""
        if k < 0:
            raise UsageError(f"cannot search {self.path} for {k} hits; k must not be negative")
        ranker = self._prepared()
        if k == 0 or not query.strip():
            return []
        return [self._hit(position, score) for position, score in ranker.best(query, k)]

    def _hit(self, position: int, score: float) -> dict[str, JsonValue]:
        file = self._opened()
        offset, size, chunk, start, end = CHUNK.unpack_from(
            file.part(CHUNKS), position * CHUNK.size
        )
        hit = json.loads(bytes(file.part(DOCUMENTS)[offset : offset + size]))
        hit.update(chunk=chunk, text=hit["text"][start:end], score=score)
        return {key: hit[key] for key in file.header.fields}

    def _opened(self) -> Archive:
        with self._lock:
            if self._archive is None:
                self._archive = Archive(self.path)
            return self._archive

    def _prepared(self) -> "Ranker":
        from pinfold.retrieval.ranking import Ranker

        with self._lock:
            if self._ranker is None:
                file = self._opened()
                for name in DOCUMENTS, CHUNKS:
                    file.part(name)
                self._ranker = Ranker(file)
            return self._ranker
