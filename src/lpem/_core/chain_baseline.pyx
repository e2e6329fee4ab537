"""The chain kernels, built for baseline."""

include "chain.pxi"
