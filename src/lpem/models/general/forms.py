"""The forms in which a general model holds Σ, each able to predict.

Entries are stacked time by time, i = t ny + channel. A band is stored by rows: band[i, k] belongs
to entries i and i − k.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from lpem._core.general import stacked
from lpem.data.signals import Array, check_count
from lpem.errors import NotPositiveDefinite
from lpem.linalg import MAX_ROWS, ldl
from lpem.models.point import Prediction


class Form(ABC):
    """Σ of one record, and which of its entries were `seen` (N, ny)."""

    def __init__(self, values: Array, seen: Any) -> None:
        self.values, self.ny = values, seen.shape[1]
        self.seen = np.ascontiguousarray(seen).ravel()
        self._factors: Any = None

    def predict(self, columns: Array, steps: int = 1) -> Prediction:
        """As `Point.predict`."""
        if self._factors is None:
            self._factors = self._factor()
        flat = np.ascontiguousarray(columns).reshape(len(self.seen), -1)
        predicted, var = self._predict(flat, min(steps, len(columns) + 1))
        return Prediction(predicted.reshape(columns.shape), var)

    def dense(self) -> Array:
        """Σ as a matrix."""
        check_count(len(self.seen), "the number of rows of a dense covariance", 1, MAX_ROWS)
        return self._dense()

    @abstractmethod
    def _factor(self) -> Any: ...

    @abstractmethod
    def _predict(self, columns: Array, steps: int) -> tuple[Array, Array]: ...

    @abstractmethod
    def _dense(self) -> Array: ...

    def _check(self, entry: int) -> None:
        if entry >= 0:
            raise NotPositiveDefinite(entry // self.ny)


class Dense(Form):
    """`values` is Σ. It takes O(N³) to factor."""

    def colour(self, white: Array) -> Array:
        """L Λ^(1/2) `white`, for a record with nothing missing."""
        L, pivots, _ = self._factor()
        return L @ (np.sqrt(pivots) * white)

    def _factor(self) -> tuple[Array, Array, Array]:
        seen = np.flatnonzero(self.seen)
        if not len(seen):
            return np.empty((0, 0)), np.empty(0), np.empty((len(self.seen), 0))
        complete = self.seen.all()
        try:
            L, pivots = ldl(self.values if complete else self.values[np.ix_(seen, seen)])
        except NotPositiveDefinite as error:
            raise NotPositiveDefinite(int(seen[error.sample]) // self.ny) from None
        if complete:
            return L, pivots, L
        # gains[i, j] = cov(y_i, e_j) / λ_j, which is L where y_i is seen
        gains = np.empty((len(self.seen), len(seen)))
        gains[seen] = L
        gains[~self.seen] = _forward(L, self.values[np.ix_(seen, ~self.seen)]).T / pivots
        return L, pivots, gains

    def _predict(self, columns: Array, steps: int) -> tuple[Array, Array]:
        L, pivots, gains = self._factors
        e = _forward(L, columns[self.seen]) if len(L) else columns[:0]
        if steps == 1 and self.ny == 1 and gains is L:
            return columns - e, pivots.reshape(-1, 1, 1).copy()
        entries = np.arange(len(self.seen)).reshape(-1, self.ny)
        predicted, var = np.empty_like(columns), self.values[entries[:, :, None], entries[:, None]]
        known = np.concatenate([[0], np.cumsum(self.seen)[self.ny - 1 :: self.ny]])
        for t in range(len(var)):
            rows = slice(t * self.ny, (t + 1) * self.ny)
            past, old = known[t], known[max(t + 1 - steps, 0)]
            predicted[rows] = gains[rows, :old] @ e[:old]
            var[t] -= (gains[rows, :past] * pivots[:past]) @ gains[rows, :past].T
        return predicted, var

    def _dense(self) -> Array:
        return self.values.copy()


class Banded(Form):
    """`values` is the band of Σ; one column makes it diagonal. L has the same band."""

    def colour(self, white: Array) -> Array:
        """L Λ^(1/2) `white`, for a record with nothing missing."""
        L = self._factor()
        e = np.sqrt(L[:, 0]) * white
        coloured = e.copy()
        for k in range(1, L.shape[1]):
            coloured[k:] += L[k:, k] * e[:-k]
        return coloured

    def _factor(self) -> Array:
        L = self.values.copy()
        self._check(stacked.factor(L, self.seen.view(np.uint8)))
        return L

    def _predict(self, columns: Array, steps: int) -> tuple[Array, Array]:
        ny, width, seen = self.ny, self.values.shape[1], self.seen.view(np.uint8)
        predicted, var = np.zeros(columns.shape), np.zeros((len(columns) // ny, ny, ny))
        for c in range(ny):
            lags = self.values[c::ny, : c + 1]
            var[:, c, c + 1 - lags.shape[1] : c + 1] = lags[:, ::-1]
        if width > 1:
            stacked.predict_moving_average(self._factors, seen, columns, ny, steps, predicted, var)
        return predicted, var

    def _dense(self) -> Array:
        n, width = self.values.shape
        sigma, entries = np.zeros((n, n)), np.arange(n)
        for k in range(min(width, n)):
            later, earlier = entries[k:], entries[: n - k]
            sigma[later, earlier] = sigma[earlier, later] = self.values[k:, k]
        return sigma


class Autoregressive(Form):
    """`values` is a band of Σ, continued beyond it so that L⁻¹ has that band.

    Each entry is regressed on those in its band. That Σ is positive definite whenever each window
    is, which a sample covariance with zeros outside the band need not be.
    """

    def _factor(self) -> Array:
        coefficients = self.values.copy()
        self._check(stacked.regress(coefficients))
        return coefficients

    def _predict(self, columns: Array, steps: int) -> tuple[Array, Array]:
        predicted = np.zeros_like(columns)
        var = np.empty((len(columns) // self.ny, self.ny, self.ny))
        seen = self.seen.view(np.uint8)
        stacked.predict_autoregressive(self._factors, seen, columns, self.ny, steps, predicted, var)
        return predicted, var

    def _dense(self) -> Array:
        coefficients = self._factor()
        n, width = coefficients.shape
        sigma = np.zeros((n, n))
        for i, row in enumerate(coefficients):
            reach = min(i, width - 1)
            sigma[i, :i] = sigma[:i, i] = row[reach:0:-1] @ sigma[i - reach : i, :i]
            sigma[i, i] = self.values[i, 0]
        return sigma


def _forward(L: Array, columns: Array) -> Array:
    return solve_triangular(L, columns, lower=True, unit_diagonal=True, check_finite=False)
