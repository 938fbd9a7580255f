"""Executes one run: a job, its attempts, and the steps of its flow."""
