"""Minimising a criterion: SciPy takes the steps, and one test judges convergence."""
