"""One test for all residual checks: is an error uncorrelated with some instruments?

Two things would spoil the textbook χ². Innovations are not independent, so the products get a
long-run covariance. And fitting has moved the errors along their gradients, so the instruments are
made orthogonal to those first; then no consistent estimator changes the test's distribution.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgeqrt

from lpem.estimators.influence import invert
from lpem.estimators.longrun import block_length, hotelling, long_run
from lpem.signals import Array

#: An instrument counts if this share of its length is left beside the gradients.
_NOVELTY = 0.1
_PIECE = 2048


class Correlogram(NamedTuple):
    """Correlations by lag, with the standard error of each if the true one is zero."""

    lags: Array
    values: Array
    stderr: Array


def lagged(signals: Sequence[Array], lags: Iterable[int]) -> Array:
    """Delayed copies of (N, C) signals, lag by lag, with experiments stacked and zero outside."""
    lags, channels = list(lags), signals[0].shape[1]
    out = np.zeros((len(lags), channels, sum(map(len, signals))))
    first = 0
    for signal in signals:
        n = len(signal)
        for column, lag in enumerate(lags):
            if abs(lag) < n:
                kept = signal[max(-lag, 0) : n - max(lag, 0)]
                out[column, :, first + max(lag, 0) : first + n + min(lag, 0)] = kept.T
        first += n
    return out.reshape(len(lags) * channels, first).T


def orthonormal(*parts: Array) -> Array:
    """An orthonormal basis for the span of all the columns, strongest direction first."""
    columns = np.concatenate([part.T for part in parts]).T
    if not columns.size:
        return columns[:, :0]
    # The factors of pieces that fit the cache have the same Gram matrix as the whole.
    pieces = np.array_split(columns, len(columns) // _PIECE + 1)
    factors = (dgeqrt(min(8, *piece.shape), piece)[0][: piece.shape[1]] for piece in pieces)
    return (invert(np.vstack([np.triu(R) for R in factors]))[0].T @ columns.T).T


def uncorrelated(
    errors: Array, instruments: Array, nuisance: Array, most: int
) -> tuple[float, int, float]:
    """(statistic, its degrees of freedom, p-value) for E[errors × instruments] = 0.

    `nuisance` has orthonormal columns. At most `most` combinations of the instruments are used:
    those that are largest beside it. With none left, the p-value is NaN.
    """
    gram = instruments.T @ instruments
    length = np.sqrt(gram.diagonal())
    unit = np.eye(len(gram))[:, length > 0] / length[length > 0]
    gram, shared = unit.T @ gram @ unit, nuisance.T @ instruments @ unit
    size, axes = np.linalg.eigh(gram - shared.T @ shared)
    whole = np.einsum("ij,ij->j", axes, gram @ axes)
    kept = np.flatnonzero(size > np.maximum(_NOVELTY**2 * whole, 1e-8))[::-1][:most]
    novel = _block_sums(errors, instruments) @ unit - _block_sums(errors, nuisance) @ shared
    return hotelling(novel @ (axes[:, kept] / np.sqrt(size[kept])), len(errors))


def correlogram(errors: Array, signals: Sequence[Array], lags: Sequence[int]) -> Correlogram:
    """The correlation of `errors` with delayed copies of one-channel `signals`."""
    errors = errors / (np.linalg.norm(errors) * np.linalg.norm(np.vstack(signals)) or 1.0)
    return Correlogram(np.array(lags, dtype=float), *products(errors, lagged(signals, lags)))


def products(errors: Array, columns: Array) -> tuple[Array, Array]:
    """Σ errors × each column, and its standard error."""
    terms = _block_sums(errors, columns)
    return terms.sum(axis=0), np.linalg.norm(long_run(terms, len(errors)), axis=0)


def _block_sums(errors: Array, columns: Array) -> Array:
    """Σ errors × each column, over each block of samples."""
    length = block_length(len(errors))
    count = len(errors) // length
    whole = count * length
    blocks = columns[:whole].reshape(count, length, columns.shape[1])
    sums = (errors[:whole].reshape(count, 1, length) @ blocks)[:, 0]
    return np.vstack([sums, errors[whole:] @ columns[whole:]]) if whole < len(errors) else sums
