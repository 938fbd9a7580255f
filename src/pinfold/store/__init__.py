"""Where bundles, runs, evals and channels live: S3, or a local folder."""

from pinfold.store.objects import Address, Store

__all__ = ["Address", "Store"]
