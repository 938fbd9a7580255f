"""Moving channels: promotion on evidence, rollback, and the watcher that rolls back unaided."""
