"""Gaussian draws for a whole ensemble, spread more evenly than independent ones.

Each trajectory is a point of a Korobov lattice, so the draws of any few successive samples are
nearly orthogonal across the ensemble, and so are their squares. A random shift for each draw keeps
every trajectory's noise white, and the errors at distant times independent.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from scipy.special import ndtri

from lpem._core.general.ensemble import Lattice
from lpem.data.signals import Array

#: Prime sizes, each with the primitive root that gave the least variance for products of 24
#: successive draws and their squares, weighted by 0.85 to the power of the lag. For the two
#: largest, the first 1500 roots were tried.
MULTIPLIERS = {
    31: 22, 61: 7, 127: 109, 251: 24, 509: 63, 1021: 469, 2039: 235,
    4093: 624, 8191: 1272, 16381: 6685,
}  # fmt: skip


def lattice(size: int, seed: int) -> Lattice:
    """The draws for `size` trajectories, one of `MULTIPLIERS`."""
    return Lattice(*_tables(size), seed)


@cache
def _tables(size: int) -> tuple[Array, Any]:
    z = ndtri((np.arange(size) + 0.5) / size)
    # Quantiles lack the far tails, so stretch them to the variance and kurtosis of a Gaussian.
    for _ in range(40):
        z /= z.std()
        z += (3 - np.mean(z**4)) / 30 * z**3
    z = (z - z[::-1]) / 2  # or the rounding of their sum would pass for an effect on μ
    # Up and down again: a lattice integrates best what is continuous round the circle.
    folded = np.concatenate([z[::2], z[1::2][::-1]]) / z.std()
    powers = np.array([pow(MULTIPLIERS[size], k, size) for k in range(size - 1)], dtype=np.intc)
    return np.tile(folded, 2), np.tile(powers, 2)
