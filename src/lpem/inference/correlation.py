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
_RESOLVED = 1e-12  # the least eigenvalue that a Gram matrix of unit columns shows above rounding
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


def orthonormal(columns: Array) -> Array:
    """An orthonormal basis for the span of the columns, strongest direction first."""
    if not columns.size:
        return columns[:, :0]
    # The factors of pieces that fit the cache have the same Gram matrix as the whole.
    pieces = np.array_split(columns, len(columns) // _PIECE + 1)
    factors = (dgeqrt(min(8, *piece.shape), piece)[0][: piece.shape[1]] for piece in pieces)
    return (invert(np.vstack([np.triu(R) for R in factors]))[0].T @ columns.T).T


class Columns(NamedTuple):
    """Signals side by side, with the inner products that the tests of some errors need."""

    parts: tuple[Array, ...]  # each (N, some)
    gram: Array
    #: (blocks, all): Σ errors × each column, over each block of samples.
    sums: Array

    @classmethod
    def of(cls, errors: Array, columns: Array) -> Columns:
        """One pass over the columns."""
        return cls((columns,), columns.T @ columns, _block_sums(errors, columns))

    def beside(self, columns: Columns) -> Columns:
        """These, and then the others."""
        cross = np.block([[a.T @ b for b in columns.parts] for a in self.parts])
        gram = np.block([[self.gram, cross], [cross.T, columns.gram]])
        return Columns(self.parts + columns.parts, gram, np.hstack([self.sums, columns.sums]))


def uncorrelated(columns: Columns, most: int) -> tuple[float, int, float]:
    """(statistic, its degrees of freedom, p-value) for E[errors × the last part] = 0.

    At most `most` combinations of those instruments are used: the ones that are largest beside the
    earlier parts. With none left, the p-value is NaN.
    """
    samples, count = columns.parts[-1].shape
    length, first = np.sqrt(columns.gram.diagonal()), len(columns.gram) - count
    unit = np.eye(len(length))[:, length > 0] / length[length > 0]
    nuisance, unit = np.hsplit(unit, [np.count_nonzero(length[:first])])
    power, axes = np.linalg.eigh(nuisance.T @ columns.gram @ nuisance)
    nuisance = nuisance @ axes[:, power > _RESOLVED] / np.sqrt(power[power > _RESOLVED])
    gram, shared = unit.T @ columns.gram @ unit, nuisance.T @ columns.gram @ unit
    size, axes = np.linalg.eigh(gram - shared.T @ shared)
    whole = np.einsum("ij,ij->j", axes, gram @ axes)
    kept = np.flatnonzero(size > np.maximum(_NOVELTY**2 * whole, 1e-8))[::-1][:most]
    novel = (unit - nuisance @ shared) @ (axes[:, kept] / np.sqrt(size[kept]))
    return hotelling(columns.sums @ novel, samples)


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
