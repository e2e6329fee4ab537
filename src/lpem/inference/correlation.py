"""One test for all residual checks: is an error uncorrelated with some instruments?

Two things would spoil the textbook χ². Innovations are not independent, so the products get a
long-run covariance. And fitting has moved the errors along their gradients, so the instruments are
made orthogonal to those first; then no consistent estimator changes the test's distribution.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lpem.estimators.influence import invert
from lpem.estimators.longrun import block_length, hotelling, long_run
from lpem.signals import Array

#: An instrument counts if this share of its length is left beside the gradients.
_NOVELTY = 0.1


class Correlogram(NamedTuple):
    """Correlations by lag, with the standard error of each if the true one is zero."""

    lags: Array
    values: Array
    stderr: Array


def lagged(signals: Sequence[Array], lags: Iterable[int]) -> Array:
    """Delayed copies of (N, C) signals, lag by lag, with experiments stacked and zero outside."""
    lags, channels = list(lags), signals[0].shape[1]
    out = np.zeros((sum(map(len, signals)), len(lags), channels))
    first = 0
    for signal in signals:
        n = len(signal)
        for column, lag in enumerate(lags):
            if abs(lag) < n:
                kept = signal[max(-lag, 0) : n - max(lag, 0)]
                out[first + max(lag, 0) : first + n + min(lag, 0), column] = kept
        first += n
    return out.reshape(len(out), len(lags) * channels)


def orthonormal(columns: Array) -> Array:
    """An orthonormal basis for the span of `columns`, strongest direction first."""
    if not columns.size:
        return columns[:, :0]
    return columns @ invert(columns)[0]


def uncorrelated(
    errors: Array, instruments: Array, nuisance: Array, most: int
) -> tuple[float, int, float]:
    """(statistic, its degrees of freedom, p-value) for E[errors × instruments] = 0.

    `nuisance` has orthonormal columns. At most `most` combinations of the instruments are used:
    those that are largest beside it. With none left, the p-value is NaN.
    """
    length = np.linalg.norm(instruments, axis=0)
    instruments = instruments[:, length > 0] / length[length > 0]
    novel = instruments - nuisance @ (nuisance.T @ instruments)
    size, axes = np.linalg.eigh(novel.T @ novel)
    whole = np.einsum("ij,ij->j", axes, instruments.T @ instruments @ axes)
    kept = np.flatnonzero(size > np.maximum(_NOVELTY**2 * whole, 1e-8))[::-1][:most]
    terms = _block_sums(errors[:, None] * (novel @ (axes[:, kept] / np.sqrt(size[kept]))))
    return hotelling(terms, len(errors))


def correlogram(errors: Array, signals: Sequence[Array], lags: Sequence[int]) -> Correlogram:
    """The correlation of `errors` with delayed copies of one-channel `signals`."""
    norm = np.linalg.norm(errors) * np.linalg.norm(np.vstack(signals))
    terms = errors[:, None] * lagged(signals, lags) / (norm or 1.0)
    return Correlogram(np.array(lags, dtype=float), terms.sum(axis=0), block_stderr(terms))


def block_stderr(terms: Array) -> Array:
    """The standard error of the sum of each column of `terms`, one row a sample."""
    return np.linalg.norm(long_run(_block_sums(terms), len(terms)), axis=0)


def _block_sums(terms: Array) -> Array:
    return np.add.reduceat(terms, np.arange(0, len(terms), block_length(len(terms))))
