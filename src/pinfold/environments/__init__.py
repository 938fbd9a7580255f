"""The packages around a run: a snapshot, the lock file, Pinfold's wheel, virtual environments."""
