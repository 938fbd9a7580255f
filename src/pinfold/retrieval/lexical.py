"""Lexical search with BM25. bm25s scores each term as the index is built; a query adds them up.

The scores are stored as plain arrays, so an old index does not depend on bm25s's own files.
Indexes store the terms too, so a change to `tokenize` needs a new index format.
"""

import functools
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pinfold.retrieval import index_file

# Marks that people leave out as they type: accents, Hebrew and Arabic vowels, emoji variants.
_OPTIONAL = re.compile("[\u0300-\u036f\u05b0-\u05bc\u064b-\u0652\ufe00-\ufe0f]")
# Scripts whose words spaces do not set apart.
_UNSPACED = re.compile(
    "(["
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3040-\u30ff\uac00-\ud7a3"  # Kana, Hangul
    "\u3400-\u9fff\U00020000-\U0003ffff"  # Han
    "]+)"
)


def tokenize(text: str) -> list[str]:
    """Words without case or accents. Where words run together: each character, and each pair."""
    if text.isascii():
        return re.findall("[a-z0-9]+", text.lower())
    plain = _OPTIONAL.sub("", unicodedata.normalize("NFKD", text).casefold())
    spaced = "".join(map(_letter_or_space, unicodedata.normalize("NFC", plain)))
    pieces = _UNSPACED.split(spaced)
    found = " ".join(pieces[::2]).split()
    for run in pieces[1::2]:
        found += [*run, *map("".join, pairwise(run))]
    return found


@functools.cache
def _letter_or_space(character: str) -> str:
    # Not \w, which leaves out marks and so breaks a Hindi or Tamil word at every vowel.
    return character if unicodedata.category(character)[0] in "LMN" else " "


def build_parts(texts: Sequence[str]) -> dict[str, bytes]:
    import bm25s

    numbers: dict[str, int] = {}
    corpus = [[numbers.setdefault(term, len(numbers)) for term in tokenize(text)] for text in texts]
    matrix = {"indptr": [0], "indices": [], "data": []}
    if numbers:
        matrix = bm25s.BM25(method="lucene", k1=1.5, b=0.75).build_index_from_ids(
            list(numbers.values()), corpus, show_progress=False
        )
    return {
        index_file.TERMS: "\n".join(numbers).encode(),
        index_file.TERM_STARTS: np.asarray(matrix["indptr"], "<i8").tobytes(),
        index_file.TERM_CHUNKS: np.asarray(matrix["indices"], "<i4").tobytes(),
        index_file.TERM_SCORES: np.asarray(matrix["data"], "<f4").tobytes(),
    }


class Bm25Scorer:
    def __init__(self, file: index_file.IndexFile) -> None:
        vocabulary = str(file.part(index_file.TERMS), "utf-8").split("\n")
        self._numbers = {term: number for number, term in enumerate(vocabulary)}
        self._starts = np.frombuffer(file.part(index_file.TERM_STARTS), "<i8")
        self._chunks = np.frombuffer(file.part(index_file.TERM_CHUNKS), "<i4")
        self._scores = np.frombuffer(file.part(index_file.TERM_SCORES), "<f4")
        self._count = file.header.chunks

    def scores(self, query: str) -> NDArray[np.float64]:
        """A score for each chunk, which is NaN where it shares no term with the query."""
        totals = np.zeros(self._count)
        for term in tokenize(query):
            if (number := self._numbers.get(term)) is not None:
                postings = slice(self._starts[number], self._starts[number + 1])
                totals[self._chunks[postings]] += self._scores[postings]
        return np.where(totals > 0, totals, np.nan)
