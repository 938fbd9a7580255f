"""BM25. bm25s scores each term in each chunk as the index is built; a query only adds them up.

The scores are stored as plain arrays, so an old index does not depend on bm25s's own files.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pinfold.retrieval import archive
from pinfold.retrieval.terms import terms


def parts(texts: Sequence[str]) -> dict[str, bytes]:
    import bm25s

    numbers: dict[str, int] = {}
    corpus = [[numbers.setdefault(term, len(numbers)) for term in terms(text)] for text in texts]
    matrix = {"indptr": [0], "indices": [], "data": []}
    if numbers:
        matrix = bm25s.BM25(method="lucene", k1=1.5, b=0.75).build_index_from_ids(
            list(numbers.values()), corpus, show_progress=False
        )
    return {
        archive.TERMS: "\n".join(numbers).encode(),
        archive.TERM_STARTS: np.asarray(matrix["indptr"], "<i8").tobytes(),
        archive.TERM_CHUNKS: np.asarray(matrix["indices"], "<i4").tobytes(),
        archive.TERM_SCORES: np.asarray(matrix["data"], "<f4").tobytes(),
    }


class Lexical:
    def __init__(self, file: archive.Archive) -> None:
        vocabulary = str(file.part(archive.TERMS), "utf-8").split("\n")
        self._numbers = {term: number for number, term in enumerate(vocabulary)}
        self._starts = np.frombuffer(file.part(archive.TERM_STARTS), "<i8")
        self._chunks = np.frombuffer(file.part(archive.TERM_CHUNKS), "<i4")
        self._scores = np.frombuffer(file.part(archive.TERM_SCORES), "<f4")
        self._count = file.header.chunks

    def scores(self, query: str) -> NDArray[np.float64]:
        """A score for each chunk, which is NaN where it shares no term with the query."""
        totals = np.zeros(self._count)
        for term in terms(query):
            if (number := self._numbers.get(term)) is not None:
                postings = slice(self._starts[number], self._starts[number + 1])
                totals[self._chunks[postings]] += self._scores[postings]
        return np.where(totals > 0, totals, np.nan)
