"""Evals, diagnoses and ablations: the one execution path, many times, and a judge."""
