"""Effects on the outside world, each taking place once for its key, and the way back."""
