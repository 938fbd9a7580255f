"""Answering the model requests of a run through the batch API of its provider."""
