"""Building an index file from a spec and its sources."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pinfold.models import pointers
from pinfold.retrieval import chunks, index_file, sources
from pinfold.specs import Chunking, IndexSpec, Pointer

_RESERVED_KEYS = ("id", "chunk", "text", "score")


@dataclass(frozen=True)
class IndexStats:
    documents: int
    """The rows or files of the source."""
    embedded: int
    """The chunks whose vectors were not in the cache."""
    cost: float | None = 0.0
    """What a hosted embedder charged for those, in US dollars, or None where that is unknown."""


def build(
    spec: IndexSpec,
    root: Path,
    target: Path,
    *,
    pointer: tuple[Pointer, str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> IndexStats:
    """Write the index to `target`. `progress` is called with chunks embedded and their total.

    `pointer` is the one that the spec's `model` names, with its place for errors.
    """
    from pinfold.retrieval import dense, hosted, lexical

    source = sources.read(spec, root)
    keys = _hit_keys(source.columns)
    parts, texts = _document_parts(source.documents, keys, spec.chunk)
    embedding, hosted_info, embedded = None, None, 0
    cost: float | None = 0.0
    if spec.search != "dense":
        parts |= lexical.build_parts(texts)
    if spec.search != "lexical" and spec.embedder:
        embedder = dense.Embedder(*dense.fetch_embedder(spec.embedder, spec.pooling))
        embedding = embedder.embedding
        parts[index_file.VECTORS], embedded = dense.embed_all(embedder, texts, progress)
    if spec.model:
        assert pointer
        remote = hosted.HostedEmbedder(*pointer)
        hosted_info = index_file.HostedInfo(pointer=spec.model, model=pointers.identity(pointer[0]))
        parts[index_file.VECTORS], embedded = dense.embed_all(remote, texts, progress)
        cost = remote.usage.cost
    header = index_file.IndexHeader(
        # A reader of format 1 would search such an index by its words alone.
        format=2 if hosted_info else 1,
        fingerprint=source.fingerprint,
        search=spec.search,
        fields=(*_RESERVED_KEYS, *keys.values()),
        documents=len(source.documents),
        chunks=len(texts),
        embedding=embedding,
        hosted=hosted_info,
    )
    index_file.write(target, header, parts)
    return IndexStats(len(source.documents), embedded, cost)


def _hit_keys(columns: Sequence[str]) -> dict[str, str]:
    """Each column's key in a hit: its name, prefixed with `source_` if that is reserved."""
    keys = {column: column for column in columns}
    for column in keys.keys() & _RESERVED_KEYS:
        while keys[column] in keys:
            keys[column] = f"source_{keys[column]}"
    return keys


def _document_parts(
    documents: Sequence[sources.SourceDocument], keys: Mapping[str, str], chunking: Chunking
) -> tuple[dict[str, bytes], list[str]]:
    """The parts that hold the documents and their chunks, and each chunk's text."""
    lines, places, texts = bytearray(), bytearray(), []
    for document in documents:
        fields = {key: document.fields.get(column) for column, key in keys.items()}
        record = {"id": document.id, "text": document.text, **fields}
        # Half a surrogate pair has no UTF-8, and this writes it as JSON's own escape.
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        for number, (start, end) in enumerate(chunks.spans(document.text, chunking)):
            places += index_file.CHUNK.pack(len(lines), len(line), number, start, end)
            texts.append(document.text[start:end])
        lines += line
    return {index_file.DOCUMENTS: bytes(lines), index_file.CHUNKS: bytes(places)}, texts
