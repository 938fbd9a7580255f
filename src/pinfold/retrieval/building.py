"""From a spec and its sources to an index file."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.retrieval import archive, chunks, sources
from pinfold.specs import Chunking, IndexSpec

_OWN_KEYS = ("id", "chunk", "text", "score")


@dataclass(frozen=True)
class Built:
    documents: int
    """The rows or files of the source."""
    embedded: int
    """The chunks whose vectors were not in the cache."""


def build(
    spec: IndexSpec, root: Path, target: Path, *, progress: Callable[[int, int], None] | None = None
) -> Built:
    """Write the index to `target`. `progress` hears how many chunks are embedded, of how many."""
    from pinfold.retrieval import lexical, vectors
    from pinfold.retrieval.embedder import Embedder, identify

    source = sources.read(spec, root)
    keys = _keys(source.columns)
    parts, texts = _stored(source.documents, keys, spec.chunk)
    embedding, embedded = None, 0
    if spec.search != "dense":
        parts |= lexical.parts(texts)
    if spec.search != "lexical" and spec.embedder:
        embedder = Embedder(*identify(spec.embedder, spec.pooling))
        embedding = embedder.embedding
        parts[archive.VECTORS], embedded = vectors.embed_all(embedder, texts, progress)
    header = archive.Header(
        format=archive.FORMAT,
        fingerprint=source.fingerprint,
        search=spec.search,
        fields=(*_OWN_KEYS, *keys.values()),
        documents=len(source.documents),
        chunks=len(texts),
        embedding=embedding,
    )
    archive.write(target, header, parts)
    return Built(len(source.documents), embedded)


def _keys(columns: Sequence[str]) -> dict[str, str]:
    """Each column's key in a hit: its name, with `source_` in front where a hit needs the name."""
    keys = {column: column for column in columns}
    for column in keys.keys() & _OWN_KEYS:
        while keys[column] in keys:
            keys[column] = f"source_{keys[column]}"
    return keys


def _stored(
    documents: Sequence[sources.Document], keys: Mapping[str, str], chunking: Chunking
) -> tuple[dict[str, bytes], list[str]]:
    """The parts that hold the documents and their chunks, and each chunk's text."""
    lines, places, texts = bytearray(), bytearray(), []
    for document in documents:
        fields = {key: document.fields.get(column) for column, key in keys.items()}
        record = {"id": document.id, "text": document.text, **fields}
        # Half a surrogate pair has no UTF-8, and this writes it as JSON's own escape.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        for number, (start, end) in enumerate(chunks.spans(document.text, chunking)):
            places += archive.CHUNK.pack(len(lines), len(line), number, start, end)
            texts.append(document.text[start:end])
        lines += line
    return {archive.DOCUMENTS: bytes(lines), archive.CHUNKS: bytes(places)}, texts
