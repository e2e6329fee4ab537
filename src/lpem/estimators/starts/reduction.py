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

from lpem.estimators.starts.approximation import normal_equations, solve_normal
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
        self.variance = max(total - coefficients @ moment, 1e-10 * total, 1e-300) / spare
        self.shifts, share = _grid(taps)
        a, *b = coefficients.reshape(1 + nu, taps)
        self.A = 1 - self.shifts[:, 1:] @ a
        self.G = [self.shifts[:, :-1] @ one / self.A for one in b]
        #: The weight of an error in H, and in each G, at each frequency.
        self.unit = np.sqrt(share * self.count)
        self.excitation = [
            self.unit * self._amplitude(gram[k : k + taps, k : k + taps])
            for k in range(taps, len(gram), taps)
        ]

    def transfer(self, i: int, nb: int, starts: Array, whitened: bool = True) -> Reduced:
        """[f, b] with B/F near G_i, from each row of `starts` as F's coefficients."""
        weight = self.excitation[i] * (np.abs(self.A) if whitened else 1.0)
        past, G = self.shifts[:, 1 : starts.shape[1] + 1], self.G[i][:, None]
        columns = np.hstack([G * past, -self.shifts[:, :nb], G])
        return _minimise(columns * weight[:, None], past, starts)

    def armax(self, na: int, nbs: list[int], starts: Array) -> Reduced:
        """[c, a, b_0, ...] for A y = Σ B_i u_i + C e. With no `nbs`, C/A is near H alone."""
        nc, size = starts.shape[1], len(self.A)
        columns = np.zeros((1 + len(nbs), size, nc + na + sum(nbs) + 1), complex)
        # e drives the error (A H − C)/C, and u_i the error (A G_i − B_i)/C.
        H = 1 / self.A
        columns[0, :, :nc] = -self.shifts[:, 1 : nc + 1]
        columns[0, :, nc : nc + na] = H[:, None] * self.shifts[:, 1 : na + 1]
        columns[0, :, -1] = H - 1
        columns[0] *= self.unit[:, None]
        first = nc + na
        for part, G, weight, nb in zip(columns[1:], self.G, self.excitation, nbs, strict=False):
            part[:, nc : nc + na] = G[:, None] * self.shifts[:, 1 : na + 1]
            part[:, first : first + nb] = -self.shifts[:, :nb]
            part[:, -1] = G
            part *= weight[:, None]
            first += nb
        past = np.tile(self.shifts[:, 1 : nc + 1], (len(columns), 1))
        return _minimise(columns.reshape(len(past), -1), past, starts)

    def _amplitude(self, gram: Array) -> Array:
        """An input's amplitude spectrum over the noise's, from an autoregression on its lags."""
        a = solve_normal(gram[1:, 1:], gram[0, 1:])
        power = max(gram[0, 0] - a @ gram[0, 1:], 1e-12 * gram[0, 0]) / self.count
        return np.sqrt(power / self.variance) / np.abs(1 - self.shifts[:, 1:-1] @ a)


def arx_equations(u: Array, y: Array, seen: Any, taps: int) -> tuple[Array, Array, float]:
    """ΦᵀΦ, Φᵀy and yᵀy of y on its lags 1, ..., taps and each input's lags 0, ..., taps − 1."""
    y = y - y[seen].mean()
    regressors = np.column_stack([np.append(0.0, y[:-1]), u - u.mean(axis=0)])
    y = y * seen
    return *normal_equations(regressors, y, seen, taps), float(y @ y)


@lru_cache(maxsize=8)
def _grid(taps: int) -> tuple[Spectrum, Array]:
    """e^{−iωk} for k ≤ taps, and each ω's share of (0, π). Slow poles get a finer grid."""
    edges = np.linspace(0, 1, max(128, 4 * taps) + 1)
    edges *= 1.1 * edges / (edges + 0.1)
    omega = np.pi * (edges[1:] + edges[:-1]) / 2
    return np.exp(-1j * np.outer(omega, np.arange(taps + 1))), np.diff(edges)


def _minimise(columns: Spectrum, past: Spectrum, starts: Array) -> Reduced:
    """Minimise ‖columns [θ, 1] / D‖², where D = 1 + past θ[:m], from each start for θ[:m].

    With D frozen the problem is linear (Sanathanan and Koerner).
    """
    m, p = starts.shape[1], columns.shape[1] - 1
    real = np.vstack([columns.real, columns.imag])
    scale = np.sqrt(np.einsum("kp,kp->p", real, real)) + 1e-150
    real /= scale
    across, ridge = real.T.copy(), 1e-13 * np.eye(p)
    theta, back = np.ones((len(starts), p + 1)), scale[-1] / scale[:-1]

    def weights(denominators: Array) -> Array:
        w = 1 / (np.abs(1 + denominators @ past.T) ** 2 + 1e-24)
        return np.hstack([w, w])

    w = weights(starts)
    for _ in range(_ITERATIONS if m else 1):
        gram = (across * w[:, None]) @ real
        gram = gram[:, :p, :p] * (1 + ridge) + 1e-200 * ridge, gram[:, :p, p:]
        theta[:, :p] = -np.linalg.solve(*gram)[..., 0]
        w = weights(theta[:, :m] * back[:m])
    misfit = np.sum((theta @ across) ** 2 * w, axis=1) * scale[-1] ** 2
    order = np.argsort(misfit)
    return Reduced(theta[order, :p] * back, misfit[order], m)
