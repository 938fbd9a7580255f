"""Cosine similarity between a query and every stored vector."""

import numpy as np
from numpy.typing import NDArray

from pinfold.errors import UsageError
from pinfold.retrieval import archive
from pinfold.retrieval.embedder import Embedder, identify


class Dense:
    def __init__(self, file: archive.Archive, built_with: archive.Embedding) -> None:
        self._vectors = np.frombuffer(file.part(archive.VECTORS), "<f4")
        # The hash is compared here, where the message can name the index.
        weights = built_with.weights
        model, found = identify(weights.model_copy(update={"sha256": None}), built_with.pooling)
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
