"""Prefect deployments: registering, serving, backfills, events, and the watcher's flow."""
