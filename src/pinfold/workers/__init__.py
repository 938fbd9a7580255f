"""Executors that run an agent step on a process pool or on Dask."""
