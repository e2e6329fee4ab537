"""The classical linear models: ARX, ARMAX, output error and Box-Jenkins."""
