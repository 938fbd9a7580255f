"""Building, pinning and materialising bundles. The only home of DVC and git."""
