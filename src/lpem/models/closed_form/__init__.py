"""The moments of a chain, worked out exactly by the kernels."""
