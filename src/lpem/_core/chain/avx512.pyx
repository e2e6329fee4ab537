"""The chain kernels, built for avx512."""

include "kernels.pxi"
