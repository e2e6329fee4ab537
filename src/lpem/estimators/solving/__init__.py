"""Bounded minimisation, which knows nothing of models: SciPy's steps, and a verdict."""
