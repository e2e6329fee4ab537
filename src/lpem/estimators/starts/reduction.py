"""A long ARX model of one output, and its reduction to the orders that the user asked for.

The long model needs no search, is consistent under feedback, and holds nearly all that the data
say about G and H. Low orders are fitted to its frequency response, which costs the same for any
length of record, so many starts can be tried at once.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lpem._core.longarx import lagged_gram, reweighted
from lpem.estimators.starts.approximation import solve_normal
from lpem.signals import Array

Spectrum: TypeAlias = NDArray[np.complex128]

_ITERATIONS = 6


class Reduced(NamedTuple):
    """Low-order fits, best first: one row of coefficients for each start."""

    theta: Array
    #: What each adds to the long model's sum of squared errors, in noise variances.
    misfit: Array
    #: How many leading coefficients are the denominator that was searched.
    poles: int = 0


class LongArx:
    """A y = Σ B_i u_i + e with `taps` coefficients in each polynomial.

    `u` (N, nu) has its delays applied, so B_i starts at lag 0. Only rows that are `seen` count.
    """

    def __init__(self, u: Array, y: Array, seen: Any, taps: int) -> None:
        self.taps, self.count, nu = taps, max(int(np.count_nonzero(seen)), 1), u.shape[1]
        gram, moment, total = arx_equations(u, y, seen, taps)
        coefficients = solve_normal(gram, moment)
        spare = max(self.count - len(moment), self.count / 4)
        self.variance = max(total - float(coefficients @ moment), 1e-10 * total, 1e-300) / spare
        self.shifts, share = _grid(taps)
        a, *b = coefficients.reshape(1 + nu, taps)
        self.A = 1 - a @ self.shifts[1:]
        self.G = [one @ self.shifts[:-1] / self.A for one in b]
        #: The weight of an error in H, and in each G, at each frequency.
        self.unit = np.sqrt(share * self.count)
        self.excitation = [
            self.unit * self._amplitude(gram[k : k + taps, k : k + taps])
            for k in range(taps, len(gram), taps)
        ]

    def transfer(self, i: int, nb: int, starts: Array, whitened: bool = True) -> Reduced:
        """[f, b] with B/F near G_i, from each row of `starts` as F's coefficients."""
        weight = self.excitation[i] * (np.abs(self.A) if whitened else 1.0)
        past, G = self.shifts[1 : starts.shape[1] + 1], self.G[i]
        return _minimise(np.vstack([G * past, -self.shifts[:nb], G]) * weight, past, starts)

    def armax(self, na: int, nbs: list[int], starts: Array) -> Reduced:
        """[c, a, b_0, ...] for A y = Σ B_i u_i + C e. With no `nbs`, C/A is near H alone."""
        nc = starts.shape[1]
        past, first = self.shifts[1 : nc + 1], nc + na
        columns = np.zeros((first + sum(nbs) + 1, 1 + len(nbs), len(self.A)), complex)
        # e drives the error (A H − C)/C, and u_i the error (A G_i − B_i)/C.
        responses = np.array([1 / self.A, *self.G[: len(nbs)]])
        columns[nc:first], columns[-1] = self.shifts[1 : na + 1, None] * responses, responses
        columns[:nc, 0] = -past
        columns[-1, 0] -= 1
        for i, nb in enumerate(nbs, 1):
            columns[first : first + nb, i] = -self.shifts[:nb]
            first += nb
        columns *= np.array([self.unit, *self.excitation[: len(nbs)]])
        return _minimise(columns.reshape(len(columns), -1), past, starts)

    def _amplitude(self, gram: Array) -> Array:
        """An input's amplitude spectrum over the noise's, from an autoregression on its lags."""
        a = solve_normal(gram[1:, 1:], gram[0, 1:])
        power = max(gram[0, 0] - a @ gram[0, 1:], 1e-12 * gram[0, 0]) / self.count
        return np.sqrt(power / self.variance) / np.abs(1 - a @ self.shifts[1:-1])


def arx_equations(u: Array, y: Array, seen: Any, taps: int) -> tuple[Array, Array, float]:
    """ΦᵀΦ, Φᵀy and yᵀy of y on its lags 1, ..., taps and each input's lags 0, ..., taps − 1."""
    signals = np.ascontiguousarray(np.vstack([y, u.T]))
    signals -= signals.sum(axis=1, keepdims=True) / len(y)  # an operating point would cost digits
    # With the inputs one sample ahead, every signal's regressors are lags 1, ..., taps.
    signals[1:, :-1] = signals[1:, 1:]
    k, gram = len(signals), lagged_gram(signals, seen.view(np.uint8), taps + 1)
    blocks = gram.reshape(k, taps + 1, k, taps + 1)
    return blocks[:, 1:, :, 1:].reshape(k * taps, -1), blocks[0, 0, :, 1:].ravel(), gram[0, 0]


@lru_cache(maxsize=8)
def _grid(taps: int) -> tuple[Spectrum, Array]:
    """e^{−iωk} for k ≤ taps by rows, and each ω's share of (0, π). Slow poles get a finer grid."""
    edges = np.linspace(0, 1, max(128, 4 * taps) + 1)
    edges *= 1.1 * edges / (edges + 0.1)
    omega = np.pi * (edges[1:] + edges[:-1]) / 2
    return np.exp(-1j * np.outer(np.arange(taps + 1), omega)), np.diff(edges)


def _minimise(columns: Spectrum, past: Spectrum, starts: Array) -> Reduced:
    """Minimise ‖[θ, 1] columns / D‖², where D = 1 + θ[:m] past, from each start for θ[:m]."""
    steps = _ITERATIONS if len(past) else 1
    theta, misfit = reweighted(columns.view(float), past.view(float), starts, steps)
    order = np.argsort(misfit)
    return Reduced(theta[order], misfit[order], len(past))
