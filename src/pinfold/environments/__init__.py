"""The packages around a run: a snapshot, the lock, the overlay that supplies it, and the wheel."""
