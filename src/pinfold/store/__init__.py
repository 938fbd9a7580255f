"""Where bundles, runs, evals and channels live: S3, or a local folder."""

from pinfold.store.address import Address
from pinfold.store.objects import Store

__all__ = ["Address", "Store"]
