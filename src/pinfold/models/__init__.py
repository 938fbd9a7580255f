"""Calling a model: pointers, providers, retries and prices."""
