"""Retrieval indexes: built from a table or a folder into one immutable file, and searched there.

NumPy, bm25s and the embedder are slow to import, so they wait for the first build or search.
"""

from pinfold.retrieval.builder import IndexStats, build
from pinfold.retrieval.index import Index
from pinfold.retrieval.sources import fingerprint

__all__ = ["Index", "IndexStats", "build", "fingerprint"]
