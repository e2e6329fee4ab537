"""One test for all residual checks: is an error uncorrelated with some instruments?

The textbook χ² needs two changes. Fitting has moved the errors along their gradients, so the
instruments are made orthogonal to those first; then no consistent estimator changes the test's
distribution. And the errors may be coloured or dependent, which `score_covariance` allows for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg.lapack import dgeqrt

from lpem._core.linear.burg import autoregression, innovations
from lpem.data.signals import Array
from lpem.inference.scores import score_covariance
from lpem.solve.rank import invert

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


def whitened(errors: Array) -> Array:
    """The errors without their colour, at the same size: as a right model would leave them."""
    errors = np.ascontiguousarray(errors)
    white = innovations(autoregression(errors, 12)[0], errors)
    return white * (np.linalg.norm(errors) / (np.linalg.norm(white) or 1.0))


def uncorrelated(
    errors: Array,
    known: Array,
    instruments: Array,
    most: int,
    null: tuple[Array, Array] | None = None,
) -> tuple[float, int, float]:
    """(statistic, its degrees of freedom, p-value) for E[errors × instruments] = 0.

    At most `most` combinations of the instruments are used: the ones that are largest beside the
    orthonormal columns `known`. With none left, the p-value is NaN. Where the instruments are past
    errors, their variance is taken from the errors and instruments of the `null` hypothesis, or it
    would grow with the misfit.
    """
    length = np.linalg.norm(instruments, axis=0)
    unit = np.eye(len(length))[:, length > 0] / length[length > 0]
    gram, shared = unit.T @ (instruments.T @ instruments) @ unit, known.T @ instruments @ unit
    size, axes = np.linalg.eigh(gram - shared.T @ shared)
    whole = np.einsum("ij,ij->j", axes, gram @ axes)
    kept = np.flatnonzero(size > np.maximum(_NOVELTY**2 * whole, 1e-8))[::-1][:most]
    mix = axes[:, kept] / np.sqrt(size[kept])

    def rows(errors: Array, instruments: Array) -> Array:
        return np.vstack([errors, (unit @ mix).T @ instruments.T - (shared @ mix).T @ known.T])

    observed, count = rows(errors, instruments), int(np.count_nonzero(errors))
    if not 0 < len(kept) < count - known.shape[1]:
        return np.nan, 0, np.nan
    series = observed if null is None else rows(*null)
    Q, dof, _ = score_covariance([[(0, series)]], len(kept), len(errors), null is None)
    values, vectors = np.linalg.eigh(Q)
    told = values > _RESOLVED * values[-1]
    statistic, k = (
        float(np.sum((observed[1:] @ errors @ vectors[:, told]) ** 2 / values[told])),
        int(told.sum()),
    )
    return (
        statistic,
        k,
        float(special.fdtrc(k, min(dof, count) * k, statistic / k)) if k else np.nan,
    )


def correlogram(
    errors: Array, signals: Sequence[Array], lags: Sequence[int], own: bool = False
) -> Correlogram:
    """The correlation of `errors` with delayed copies of one-channel `signals`, or their `own`."""
    scale = np.linalg.norm(errors) * np.linalg.norm(np.vstack(signals)) or 1.0
    values = errors @ lagged(signals, lags) / scale
    if own:
        errors = whitened(errors)
        signals = np.split(errors[:, None], np.cumsum([len(x) for x in signals])[:-1])
    stderr = products(errors / scale, lagged(signals, lags), not own)[1]
    return Correlogram(np.array(lags, dtype=float), values, stderr)


def products(errors: Array, columns: Array, coloured: bool = True) -> tuple[Array, Array]:
    """Σ errors × each column, and its standard error."""
    Q = score_covariance(
        [[(0, np.vstack([errors, columns.T]))]], columns.shape[1], len(errors), coloured
    ).Q
    return errors @ columns, np.sqrt(np.abs(Q.diagonal()))
