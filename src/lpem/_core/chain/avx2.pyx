"""The chain kernels, built for avx2."""

include "kernels.pxi"
