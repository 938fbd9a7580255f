"""Evals, diagnoses, forks, ablations and bisections, which judge a bundle by trial runs."""
