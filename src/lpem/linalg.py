"""The factorisation Σ = L Λ Lᵀ of a dense covariance whose rows are in the order of time."""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem._core import ldl as kernel
from lpem.data.signals import Array, as_real, check_count
from lpem.errors import NotPositiveDefinite

__all__ = ["NotPositiveDefinite", "ldl"]

MAX_ROWS = 20_000  # 3.2 GB
_ASYMMETRY = 1e-6  # as a correlation; lets the rounding of single precision pass


def ldl(sigma: Any, block: int = 1) -> tuple[Array, Array]:
    """Factor a covariance as Σ = L Λ Lᵀ, without pivoting.

    Parameters
    ----------
    sigma : (n, n) array_like
        Symmetric and positive definite, with at most 20,000 rows. It is not changed.
    block : int
        The size of the pivots: the number of channels in each sample.

    Returns
    -------
    L : (n, n) ndarray
        Lower triangular, with identity blocks on its diagonal.
    Λ : ndarray
        The diagonal, (n,), or for `block` > 1 the diagonal blocks, (n / block, block, block).

    Raises
    ------
    NotPositiveDefinite
        A ValueError whose `sample` is the index of the first bad pivot.

    Examples
    --------
    >>> L, var = ldl([[4, 2], [2, 3]])
    >>> L.tolist(), var.round(12).tolist()
    ([[1.0, 0.0], [0.5, 1.0]], [4.0, 2.0])
    """
    sigma, block = as_real(sigma, "sigma"), check_count(block, "block", 1)
    if sigma.ndim != 2 or not 0 < sigma.shape[0] == sigma.shape[1]:
        raise ValueError(f"sigma has shape {sigma.shape}; it must be a square matrix")
    n = check_count(len(sigma), "the number of rows of sigma", 1, MAX_ROWS)
    if n % block:
        raise ValueError(f"sigma has {n} rows, which is not a multiple of block = {block}")
    L, pivots = np.zeros((n, n)), np.empty((n // block, block, block))
    slack = np.sqrt(_ASYMMETRY * np.abs(np.nan_to_num(sigma.diagonal())))
    if (entry := kernel.copy_lower(sigma, L, slack)) is not None:
        i, j = entry
        for at in (i, j), (j, i):
            if not np.isfinite(sigma[at]):
                raise ValueError(f"sigma{list(at)} is {sigma[at]}; every value must be finite")
        raise ValueError(
            f"sigma is not symmetric: [{i}, {j}] is {sigma[i, j]} but [{j}, {i}] is {sigma[j, i]}"
        )
    if (sample := kernel.factor(L, pivots)) >= 0:
        raise NotPositiveDefinite(sample)
    return L, pivots.reshape(n) if block == 1 else pivots
