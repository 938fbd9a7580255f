"""From a query to the best chunks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pinfold.retrieval.archive import Archive
from pinfold.retrieval.dense import Dense
from pinfold.retrieval.lexical import Lexical

_PLACES = 6
_DAMPING = 60  # The customary constant of reciprocal rank fusion.

Scores = NDArray[np.float64]
"""One for each chunk. NaN stands for no match."""


class Ranker:
    def __init__(self, file: Archive) -> None:
        self._scorers: list[Lexical | Dense] = []
        if file.header.search != "dense":
            self._scorers.append(Lexical(file))
        if file.header.embedding:
            self._scorers.append(Dense(file, file.header.embedding))

    def best(self, query: str, k: int) -> list[tuple[int, float]]:
        """The positions and scores of up to `k` chunks. Of equals, the earlier comes first."""
        # Rounding comes first, so that scores that look equal are equal.
        each = [scorer.scores(query).round(_PLACES) for scorer in self._scorers]
        scores = each[0] if len(each) == 1 else _fused(each).round(_PLACES)
        matches = np.flatnonzero(~np.isnan(scores))
        if len(matches) > k:
            matches = matches[scores[matches] >= np.partition(scores[matches], -k)[-k]]
        order = matches[np.argsort(-scores[matches], kind="stable")]
        return [(int(chunk), float(scores[chunk])) for chunk in order[:k]]


def _fused(each: Sequence[Scores]) -> Scores:
    fused = np.zeros_like(each[0])
    for scores in each:
        matches = ~np.isnan(scores)
        costs = -scores[matches]
        # Equals share a rank, or the order of the source would count as evidence.
        ranks = 1 + np.searchsorted(np.sort(costs), costs)
        fused[matches] += 1 / (_DAMPING + ranks)
    return fused
