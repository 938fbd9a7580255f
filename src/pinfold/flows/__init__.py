"""A run as a Prefect flow run: the decorator, the launcher, the pull step, and Prefect's UI."""
