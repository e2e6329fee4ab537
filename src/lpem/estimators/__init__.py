"""Criteria, start values and the hand-over to SciPy's solvers."""
