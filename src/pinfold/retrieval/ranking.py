"""Ranking chunks for a query by lexical, dense or hybrid scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pinfold.retrieval.dense import DenseScorer, cosines
from pinfold.retrieval.index_file import VECTORS, IndexFile
from pinfold.retrieval.lexical import Bm25Scorer

_DECIMALS = 6
_DAMPING = 60  # The customary constant of reciprocal rank fusion.

Scores = NDArray[np.float64]
"""A score for each chunk. NaN means no match."""


class Ranker:
    def __init__(self, file: IndexFile) -> None:
        self._file = file
        self._scorers: list[Bm25Scorer | DenseScorer] = []
        if file.header.search != "dense":
            self._scorers.append(Bm25Scorer(file))
        if file.header.embedding:
            self._scorers.append(DenseScorer(file, file.header.embedding))
        if file.header.hosted:
            file.part(VECTORS)  # Verifies its checksum.

    def best(self, query: str, k: int, vector: bytes | None) -> list[tuple[int, float]]:
        """The positions and scores of up to `k` chunks. Ties keep the source's order."""
        each = [scorer.scores(query) for scorer in self._scorers]
        each += [cosines(self._file, vector)] if vector else []
        # Rounding comes first, so that scores that look equal are equal.
        each = [scores.round(_DECIMALS) for scores in each]
        scores = each[0] if len(each) == 1 else _reciprocal_rank_fusion(each).round(_DECIMALS)
        matches = np.flatnonzero(~np.isnan(scores))
        if len(matches) > k:
            matches = matches[scores[matches] >= np.partition(scores[matches], -k)[-k]]
        order = matches[np.argsort(-scores[matches], kind="stable")]
        return [(int(chunk), float(scores[chunk])) for chunk in order[:k]]


def _reciprocal_rank_fusion(each: Sequence[Scores]) -> Scores:
    fused = np.zeros_like(each[0])
    for scores in each:
        matches = ~np.isnan(scores)
        costs = -scores[matches]
        # Ties share a rank, or the order of the source would count as evidence.
        ranks = 1 + np.searchsorted(np.sort(costs), costs)
        fused[matches] += 1 / (_DAMPING + ranks)
    return fused
