"""Dense search: embedding texts, caching their vectors, and scoring them by cosine similarity."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pinfold import cache, files, hashes
from pinfold.errors import UsageError, require
from pinfold.models.weights import Fetched, fetch
from pinfold.retrieval.index_file import VECTORS, EmbedderInfo, IndexFile
from pinfold.specs import Weights

_TOKENIZER = "tokenizer.json"
# The limit of BERT-like models. A tokenizer's own limit is often 128: half a default chunk.
_MAX_TOKENS = 512
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_BATCH = 64  # Within what the hosted embedders take at once. Also bounds how long Ctrl-C waits.


class BatchEmbedder(Protocol):
    identity: str
    """The key of its vectors in the cache."""

    def embed_batch(self, texts: Sequence[str]) -> list[bytes]: ...


def fetch_embedder(
    weights: Weights, pooling: Literal["mean", "cls"]
) -> tuple[Fetched, EmbedderInfo]:
    """Fetch an embedder's files, and hash them."""
    model = fetch(weights, "onnx/model.onnx", also=[_TOKENIZER])
    return model, EmbedderInfo(
        weights=weights.model_copy(update={"sha256": model.sha256}),
        tokenizer_sha256=hashes.sha256((model.folder / _TOKENIZER).read_bytes()),
        pooling=pooling,
    )


class Embedder:
    """An ONNX model and its tokenizer, which turn a text into a unit vector. Thread-safe."""

    def __init__(self, model: Fetched, embedding: EmbedderInfo) -> None:
        # onnxruntime reports to its makers from the moment it is imported, unless this is set.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require("onnxruntime", extra="dense", purpose="Dense search")
        tokenizers = require("tokenizers", extra="dense", purpose="Dense search")
        self.embedding = embedding
        setup = f"{model.sha256} {embedding.tokenizer_sha256} {embedding.pooling} {_MAX_TOKENS}"
        versions = f"{runtime.__version__} {tokenizers.__version__}"
        self.identity = hashes.sha256(f"{setup} {versions}".encode())
        """The cache key: on one machine, equal keys mean bit-identical vectors."""

        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # The order of a sum must not depend on the cores.
        options.log_severity_level = 4  # Failures are raised, so they need no log line as well.
        with self._model_errors():
            tokenizer = tokenizers.Tokenizer.from_file(model.folder / _TOKENIZER)
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(_MAX_TOKENS)
            self._tokenizer = tokenizer.compile()
            providers = ["CPUExecutionProvider"]
            self._session = runtime.InferenceSession(model.file, options, providers=providers)
        self._inputs = {node.name for node in self._session.get_inputs()}
        self._output = self._session.get_outputs()[0].name

    def embed(self, text: str) -> NDArray[np.float32]:
        """Embed one text. In a batch, padding would change the vector's last bits."""
        with self._model_errors():
            encoding = self._tokenizer.encode(
                text.encode(errors="replace").decode(),  # JSON can carry half a surrogate pair.
                encode_special_tokens=True,  # "[SEP]" in a text is only text.
            )
            given = {
                "input_ids": encoding.ids,
                "attention_mask": encoding.attention_mask,
                "token_type_ids": encoding.type_ids,
            }
            feed = {name: np.array([given[name]], np.int64) for name in self._inputs & set(given)}
            # A model that pools for itself gives one row.
            rows = np.atleast_2d(self._session.run([self._output], feed)[0][0]).astype(np.float64)
        vector = rows[0] if self.embedding.pooling == "cls" else rows.mean(axis=0)
        return np.asarray(vector / (np.linalg.norm(vector) or 1), "<f4")

    def embed_batch(self, texts: Sequence[str]) -> list[bytes]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return [vector.tobytes() for vector in pool.map(self.embed, texts)]

    @contextmanager
    def _model_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Neither library's errors have a narrower base.
            raise UsageError(
                f"{self.embedding.weights.name} does not work as an embedder; name an ONNX text "
                f'encoder with its tokenizer.json in the index\'s "embedder". The cause: {error}'
            ) from error


def embed_all(
    embedder: BatchEmbedder, texts: Sequence[str], progress: Callable[[int, int], None] | None
) -> tuple[bytes, int]:
    """The texts' vectors, concatenated, and how many of them were not in the cache."""
    # A file for each vector needs no lock, and lets an interrupted build resume.
    folder = cache.folder("embeddings", embedder.identity)
    known = {text: _read_cached(_cache_path(folder, text)) for text in dict.fromkeys(texts)}
    missing = [text for text, vector in known.items() if not vector]
    for first in range(0, len(missing), _BATCH):
        batch = missing[first : first + _BATCH]
        for index, vector in enumerate(embedder.embed_batch(batch), first):
            known[missing[index]] = vector
            _write_cached(_cache_path(folder, missing[index]), vector)
            if progress:
                progress(index + 1, len(missing))
    if len(set(map(len, known.values()))) > 1:
        raise UsageError(
            "the embedder's vectors differ in length, so its model has changed since some were "
            f"cached; delete {folder}, and build again"
        )
    return b"".join(known[text] for text in texts), len(missing)


def _cache_path(folder: Path, text: str) -> Path:
    key = hashes.sha256(text.encode(errors="surrogatepass"))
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
    def __init__(self, file: IndexFile, built_with: EmbedderInfo) -> None:
        self._file = file
        file.part(VECTORS)  # Verifies its checksum.
        # The hash is compared here, where the message can name the index.
        weights = built_with.weights
        unpinned = weights.model_copy(update={"sha256": None})
        model, found = fetch_embedder(unpinned, built_with.pooling)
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
        return cosines(self._file, self._embedder.embed(query).tobytes())


def cosines(file: IndexFile, query: bytes) -> NDArray[np.float64]:
    """The similarity of each chunk to a query's unit vector."""
    vectors, vector = np.frombuffer(file.part(VECTORS), "<f4"), np.frombuffer(query, "<f4")
    if len(vectors) != file.header.chunks * len(vector):
        raise UsageError(
            f"the vectors in {file.path.name} are not of the query's {len(vector)} dimensions, so "
            "the embedder has changed; name the model that built the index in its pointer"
        )
    # Not @: BLAS sums some rows in another order, so equal vectors would not always tie.
    return np.asarray(np.einsum("ij,j->i", vectors.reshape(-1, len(vector)), vector), np.float64)
