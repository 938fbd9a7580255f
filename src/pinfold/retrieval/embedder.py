"""An ONNX model that turns a text into a vector of length one."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pinfold.errors import UsageError, require
from pinfold.models.weights import Fetched, fetch
from pinfold.retrieval.archive import Embedding
from pinfold.specs import Weights

_TOKENIZER = "tokenizer.json"
# What BERT and its kin can read. A tokenizer's own limit is often 128: half a default chunk.
_MOST_TOKENS = 512


def identify(weights: Weights, pooling: Literal["mean", "cls"]) -> tuple[Fetched, Embedding]:
    """An embedder's files, and the hashes that they really have."""
    model = fetch(weights, "onnx/model.onnx", also=[_TOKENIZER])
    return model, Embedding(
        weights=weights.model_copy(update={"sha256": model.sha256}),
        tokenizer_sha256=hashlib.sha256((model.folder / _TOKENIZER).read_bytes()).hexdigest(),
        pooling=pooling,
    )


class Embedder:
    """Safe to share between threads."""

    def __init__(self, model: Fetched, embedding: Embedding) -> None:
        # onnxruntime reports to its makers from the moment it is imported, unless this is set.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        runtime = require("onnxruntime", extra="dense", purpose="Dense search")
        tokenizers = require("tokenizers", extra="dense", purpose="Dense search")
        self.embedding = embedding
        self.identity = hashlib.sha256(
            f"{model.sha256} {embedding.tokenizer_sha256} {embedding.pooling} {_MOST_TOKENS} "
            f"{runtime.__version__} {tokenizers.__version__}".encode()
        ).hexdigest()
        """Equal on one machine only for embedders that give the same vectors, bit for bit."""

        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # The order of a sum must not depend on the cores.
        options.log_severity_level = 4  # Failures are raised, so they need no log line as well.
        with self._explained():
            tokenizer = tokenizers.Tokenizer.from_file(model.folder / _TOKENIZER)
            tokenizer.padding = None
            tokenizer.truncation = tokenizers.Truncation(_MOST_TOKENS)
            self._tokenizer = tokenizer.compile()
            self._session = runtime.InferenceSession(
                model.file, options, providers=["CPUExecutionProvider"]
            )
        self._inputs = {node.name for node in self._session.get_inputs()}
        self._output = self._session.get_outputs()[0].name

    def embed(self, text: str) -> NDArray[np.float32]:
        """One text at a time: in a batch, its neighbours' lengths would change its last bits."""
        with self._explained():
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
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Neither library's errors have a narrower base.
            raise UsageError(
                f"{self.embedding.weights.name} does not work as an embedder; name an ONNX text "
                f'encoder with its tokenizer.json in the index\'s "embedder". The cause: {error}'
            ) from error
