"""An ONNX model that turns a text into a unit vector."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pinfold.errors import UsageError, require
from pinfold.hashes import sha256
from pinfold.models.weights import Fetched, fetch
from pinfold.retrieval.index_file import EmbedderInfo
from pinfold.specs import Weights

_TOKENIZER = "tokenizer.json"
# The limit of BERT-like models. A tokenizer's own limit is often 128: half a default chunk.
_MAX_TOKENS = 512


def fetch_embedder(
    weights: Weights, pooling: Literal["mean", "cls"]
) -> tuple[Fetched, EmbedderInfo]:
    """Fetch an embedder's files, and hash them."""
    model = fetch(weights, "onnx/model.onnx", also=[_TOKENIZER])
    return model, EmbedderInfo(
        weights=weights.model_copy(update={"sha256": model.sha256}),
        tokenizer_sha256=sha256((model.folder / _TOKENIZER).read_bytes()),
        pooling=pooling,
    )


class Embedder:
    """A loaded ONNX model and its tokenizer. Thread-safe."""

    def __init__(self, model: Fetched, embedding: EmbedderInfo) -> None:
        # onnxruntime reports to its makers from the moment it is imported, unless this is set.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require("onnxruntime", extra="dense", purpose="Dense search")
        tokenizers = require("tokenizers", extra="dense", purpose="Dense search")
        self.embedding = embedding
        self.identity = sha256(
            f"{model.sha256} {embedding.tokenizer_sha256} {embedding.pooling} {_MAX_TOKENS} "
            f"{runtime.__version__} {tokenizers.__version__}".encode()
        )
        """The cache key: on one machine, equal keys mean bit-identical vectors."""

        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # The order of a sum must not depend on the cores.
        options.log_severity_level = 4  # Failures are raised, so they need no log line as well.
        with self._model_errors():
            tokenizer = tokenizers.Tokenizer.from_file(model.folder / _TOKENIZER)
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(_MAX_TOKENS)
            self._tokenizer = tokenizer.compile()
            self._session = runtime.InferenceSession(
                model.file, options, providers=["CPUExecutionProvider"]
            )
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

    @contextmanager
    def _model_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Neither library's errors have a narrower base.
            raise UsageError(
                f"{self.embedding.weights.name} does not work as an embedder; name an ONNX text "
                f'encoder with its tokenizer.json in the index\'s "embedder". The cause: {error}'
            ) from error
