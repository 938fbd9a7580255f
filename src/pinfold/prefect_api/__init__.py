"""Connecting to a Prefect server, or starting a temporary one."""
