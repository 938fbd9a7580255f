"""Dense search: embedding chunks through a cache, and scoring them by cosine similarity."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pinfold import cache, files
from pinfold.errors import UsageError
from pinfold.retrieval import index_file
from pinfold.retrieval.embedder import Embedder, fetch_embedder

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_QUEUED = 64  # Also bounds how long Ctrl-C waits.


def embed_all(
    embedder: Embedder, texts: Sequence[str], progress: Callable[[int, int], None] | None
) -> tuple[bytes, int]:
    """The texts' vectors, concatenated, and how many of them were not in the cache."""
    # A file for each vector needs no lock, and lets an interrupted build resume.
    folder = cache.folder("embeddings", embedder.identity)
    known = {text: _read_cached(_cache_path(folder, text)) for text in dict.fromkeys(texts)}
    missing = [text for text, vector in known.items() if not vector]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for first in range(0, len(missing), _QUEUED):
            queued = missing[first : first + _QUEUED]
            for index, vector in enumerate(pool.map(embedder.embed, queued), first):
                known[missing[index]] = vector.tobytes()
                _write_cached(_cache_path(folder, missing[index]), vector.tobytes())
                if progress:
                    progress(index + 1, len(missing))
    return b"".join(known[text] for text in texts), len(missing)


def _cache_path(folder: Path, text: str) -> Path:
    key = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return folder / key[:2] / key[2:]


def _read_cached(path: Path) -> bytes:
    """A cached vector, or no bytes where it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return b""
    checksum, vector = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return vector if hashlib.sha256(vector).digest() == checksum else b""


def _write_cached(path: Path, vector: bytes) -> None:
    with files.atomic_write(path) as draft:
        draft.write_bytes(hashlib.sha256(vector).digest() + vector)


class DenseScorer:
    def __init__(self, file: index_file.IndexFile, built_with: index_file.EmbedderInfo) -> None:
        self._vectors = np.frombuffer(file.part(index_file.VECTORS), "<f4")
        # The hash is compared here, where the message can name the index.
        weights = built_with.weights
        model, found = fetch_embedder(
            weights.model_copy(update={"sha256": None}), built_with.pooling
        )
        for part, then, now in (
            ("weights", weights.sha256, found.weights.sha256),
            ("tokenizer", built_with.tokenizer_sha256, found.tokenizer_sha256),
        ):
            if then != now:
                raise UsageError(
                    f"{file.path} was built with the {part} {then}, but {weights.name} now has "
                    f"{now}. Restore that model, or build the index again with: "
                    f"dvc repro --force index"
                )
        self._embedder = Embedder(model, found)

    def scores(self, query: str) -> NDArray[np.float64]:
        vector = self._embedder.embed(query)
        # Not @: BLAS sums some rows in another order, so equal vectors would not always tie.
        cosines = np.einsum("ij,j->i", self._vectors.reshape(-1, len(vector)), vector)
        return np.asarray(cosines, np.float64)
