"""The kernels of the block and linear models."""
