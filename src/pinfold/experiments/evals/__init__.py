"""Evals: suites, verdicts and JUnit XML."""
