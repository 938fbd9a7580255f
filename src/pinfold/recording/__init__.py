"""Recording what a run gets from outside, and serving it again in a replay or a resume."""
