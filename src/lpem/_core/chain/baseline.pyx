"""The chain kernels, built for baseline."""

include "kernels.pxi"
