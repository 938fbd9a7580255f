"""The vectors of many texts, kept in this machine's cache so that each is computed once.

A file for each vector needs no lock, and lets an interrupted build go on where it stopped.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pinfold import cache, files
from pinfold.retrieval.embedder import Embedder

_CHECKSUM_SIZE = hashlib.sha256().digest_size
_QUEUED = 64  # Also bounds how long Ctrl-C waits.


def embed_all(
    embedder: Embedder, texts: Sequence[str], progress: Callable[[int, int], None] | None
) -> tuple[bytes, int]:
    """The vectors end to end, and how many of them had to be computed."""
    folder = cache.folder("embeddings", embedder.identity)
    known = {text: _recall(_path(folder, text)) for text in dict.fromkeys(texts)}
    missing = [text for text, vector in known.items() if not vector]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for first in range(0, len(missing), _QUEUED):
            queued = missing[first : first + _QUEUED]
            for offset, vector in enumerate(pool.map(embedder.embed, queued)):
                text = queued[offset]
                known[text] = vector.tobytes()
                _remember(_path(folder, text), known[text])
                if progress:
                    progress(first + offset + 1, len(missing))
    return b"".join(known[text] for text in texts), len(missing)


def _path(folder: Path, text: str) -> Path:
    key = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
    return folder / key[:2] / key[2:]


def _recall(path: Path) -> bytes:
    """A cached vector, or no bytes where it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return b""
    checksum, vector = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
    return vector if hashlib.sha256(vector).digest() == checksum else b""


def _remember(path: Path, vector: bytes) -> None:
    with files.replacing(path) as draft:
        draft.write_bytes(hashlib.sha256(vector).digest() + vector)
