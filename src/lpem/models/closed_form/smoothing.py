"""A nonlinearity under Gaussian noise, as the tables that the kernels interpolate.

With f̄(m, s) = E f(m + w) and var w = s = σ², the columns are g₀ = f̄, Mehler's coefficients
g_k = scaleᵏ f̄⁽ᵏ⁾ / √k! up to some degree, and the variance of f that they leave out. All follow
from the Hermite coefficients h_k = σᵏ f̄⁽ᵏ⁾ / √k!, and so do their derivatives, because
∂f̄/∂s = ½ ∂²f̄/∂m². The quadrature is split where f bends, so a steep f costs no accuracy.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from lpem._core.dispatch import kernels
from lpem.blocks.nonlinear import Function, Nonlinearity
from lpem.models.point import Infeasible
from lpem.signals import Array

_REACH = 8.5  # in σ: the Gaussian is below rounding beyond
_CELL = 0.75  # in σ: degree 7 then follows f̄ to about 1e-9
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)


class Smoothed:
    """f with the coefficient jets `c`, under a noise whose stationary variance is the jet `s`.

    `degree` is the last of Mehler's terms, or None for the mean alone. Called with jets of m, and
    of a variance that differs from `s`, it gives the jets of the columns.
    """

    def __init__(self, f: Nonlinearity, c: Array, s: Array, degree: int | None) -> None:
        self.f, self.c, self.s, self.degree = f, c, s, degree
        self.values = np.ascontiguousarray(c[:, 0])
        self.varied = np.flatnonzero(c[:, 1:].any(axis=1))
        self.noisy = degree is not None or bool(s.any())
        self.scale = math.sqrt(s[0])
        # A variance at zero still needs its derivative, which takes a Gaussian of some width.
        self._least = 1e-6 if s[1:].any() or degree is not None else 1e-9
        self._tables: dict[tuple[float, float], kernels.Table] = {}
        if not isinstance(f, Function):
            breaks = self._breaks = f.breaks(self.values, -1, 1)
            self._extent = float(breaks[-1] - breaks[0]) or abs(float(breaks[0])) or 1.0
            self.scale = max(self.scale, self._least * self._extent)
        self.scale = self.scale or 1.0

    def table(self) -> kernels.Table | None:
        """The whole line, unless f is the user's: the others are straight beyond their breaks."""
        if isinstance(self.f, Function):
            return None
        return self._tabulate(self._breaks, self.scale, self._extent)

    def at(self, m: Array) -> Array:
        """The values of the columns at a few points, without a table."""
        s = np.broadcast_to(self.s, (len(m), len(self.s)))
        return np.nan_to_num(self._rising(m[:, None], s, m.min(), m.max())[..., 0])

    def __call__(self, m: Array, s: Array | None) -> Array:
        low, high = float(m[:, 0].min()), float(m[:, 0].max())
        if not math.isfinite(high - low):
            raise Infeasible("the input of the nonlinearity is not finite")
        if s is not None:
            result = self._rising(m, s, low, high)
        elif self.noisy:
            result = self._table_over(low, high)(m)
        else:
            result = self._plain(m, high - low)[:, None]
        if not np.isfinite(result).all():
            x = m[np.argwhere(~np.isfinite(result))[0, 0], 0]
            where = "within reach of the noise around" if self.noisy else "at"
            raise Infeasible(f"the function in {self.f!r} is not finite {where} x = {x:.6g}")
        return result

    def _samples(self, x: Array) -> Array:
        """f, and its derivative by each coefficient that has lanes, in rows."""
        value = self.f.evaluate(x, self.values)[None]
        if not len(self.varied):
            return value
        return np.concatenate([value, self.f.gradient(x, self.values)[self.varied]])

    def _jets(self, samples: Array, lanes: int) -> Array:
        """Turn a last axis of (value, derivatives by coefficients) into jets."""
        jets = np.zeros((*samples.shape[:-1], 1 + lanes))
        jets[..., 0] = samples[..., 0]
        if len(self.varied):
            jets[..., 1 : self.c.shape[1]] = samples[..., 1:] @ self.c[self.varied, 1:]
        return jets

    def _plain(self, m: Array, spread: float) -> Array:
        """f itself at the jets m."""
        x = m[:, 0]
        jets = self._jets(self._samples(x).T, m.shape[1] - 1)
        if m[:, 1:].any():
            step = 2e-6 * (spread or abs(x[0]) or 1.0)
            above, below = (self.f.evaluate(x + h, self.values) for h in (step, -step))
            # One-sided at the edge of f's domain.
            sides = np.array([above - jets[:, 0], jets[:, 0] - below]) / step
            slope = np.where(np.isfinite(sides), sides, sides[::-1]).mean(axis=0)
            jets[:, 1:] += slope[:, None] * m[:, 1:]
        return jets

    def _table_over(self, low: float, high: float) -> kernels.Table:
        """A table that covers this range. Ranges are rounded, so that a record shares a few."""
        unit = 2.0 ** math.ceil(
            math.log2(max(high - low, math.sqrt(self.s[0]), 1e-9 * abs(low)) or 1)
        )
        key = (unit * math.floor(low / unit), unit * (math.floor(high / unit) + 1))
        if key not in self._tables:
            sigma = max(math.sqrt(self.s[0]), self._least * unit)
            breaks = self.f.breaks(self.values, key[0] - _REACH * sigma, key[1] + _REACH * sigma)
            self._tables[key] = self._tabulate(breaks, sigma, unit, key)
        return self._tables[key]

    def _tabulate(
        self, breaks: Array, sigma: float, extent: float, limits: tuple[float, float] | None = None
    ) -> kernels.Table:
        edges = _cell_edges(breaks, sigma, self.f.smooth) if self.noisy else np.unique(breaks)
        if limits is None:
            margin = max(extent, sigma)
            limits = (edges[0] - margin, edges[-1] + margin)
        inner = edges[(edges > limits[0]) & (edges < limits[1])]
        edges = np.concatenate([limits[:1], inner, limits[1:]])
        points, to_powers = _chebyshev(7 if self.noisy else self.f.degree)
        m = (edges[:-1, None] + np.diff(edges)[:, None] * points).ravel()
        if self.noisy:
            s = np.broadcast_to(self.s, (len(m), len(self.s)))
            jets, _ = self._columns(m, np.full(len(m), sigma), s, breaks)
        else:
            jets = self._jets(self._samples(m).T, len(self.s) - 1)[:, None]
        cells = jets.reshape(len(edges) - 1, len(points), -1, len(self.s)).swapaxes(1, 2)
        coefficients = np.ascontiguousarray(to_powers @ cells)
        if not isinstance(self.f, Function):
            # The outer cells are straight, or flat; rounding must not grow along them.
            outer = coefficients[:: len(coefficients) - 1]
            outer[:, :, 2:] = 0
            outer[:, :, 1] *= np.abs(outer[:, :, 1]) > 1e-12 * np.abs(cells).max(axis=(0, 2))
        return kernels.Table(edges, coefficients)

    def _rising(self, m: Array, s: Array, low: float, high: float) -> Array:
        """The columns where each sample has a variance of its own."""
        result = np.zeros((len(m), 1 if self.degree is None else self.degree + 2, m.shape[1]))
        sigma = np.sqrt(s[:, 0])
        reach = _REACH * max(sigma.max(), 1e-6 * self.scale)
        breaks = self.f.breaks(self.values, low - reach, high + reach)
        sigma[s.any(axis=1)] = np.maximum(sigma[s.any(axis=1)], 1e-4 * self.scale)
        quiet = sigma == 0
        if quiet.any():
            result[quiet, 0] = self._plain(m[quiet], max(high - low, self.scale))
        octaves = np.frexp(sigma)[1]
        for octave in np.unique(octaves[~quiet]):
            rows = (octaves == octave) & ~quiet
            jets, slopes = self._columns(m[rows, 0], sigma[rows], s[rows], breaks)
            jets[..., 1:] += slopes[..., None] * m[rows, None, 1:]
            result[rows] = jets
        return result

    def _columns(self, m: Array, sigma: Array, s: Array, breaks: Array) -> tuple[Array, Array]:
        """The columns' jets at fixed m, and their slopes in m. σ spans at most an octave."""
        terms, second = (self.degree or 0) + 1, self.degree is not None
        bends = breaks[1::4] if self.f.smooth else breaks
        nodes, weights = _quadrature(m, sigma, bends)
        windows = np.searchsorted(nodes, m[:, None] + sigma[:, None] * [-_REACH, _REACH])
        if not (windows[:, 1] > windows[:, 0]).all():  # the kernel needs a node in every window
            raise Infeasible("the process noise is lost in the rounding of the signal it joins")
        samples = np.ascontiguousarray(self._samples(nodes))
        h = kernels.hermite(m, sigma, windows, nodes, weights, samples, terms + 2, second)
        k = np.arange(terms)
        columns = h[:, :terms]
        by_m = np.sqrt(k + 1) * h[:, 1 : terms + 1, 0]  # times σ
        by_s = np.sqrt((k + 1) * (k + 2)) / 2 * h[:, 2 : terms + 2, 0]  # times σ²
        if second:
            # The rest is var f − Σ h_k², where h_k also changes with s through σᵏ.
            lead, square = h[:, 1:terms, :1], h[:, terms + 2 :]
            rest = square[:, 0] - (lead * columns[:, 1:]).sum(axis=1)
            rest[:, 1:] *= 2
            lead = lead[..., 0]
            rest_by_m = square[:, 1, 0] - 2 * (lead * by_m[:, 1:]).sum(axis=1)
            rest_by_s = square[:, 2, 0] / math.sqrt(2)
            rest_by_s -= (lead * (2 * by_s[:, 1:] + k[1:] * lead)).sum(axis=1)
            ratio = (self.scale / sigma[:, None]) ** k
            columns = np.concatenate([columns * ratio[..., None], rest[:, None]], axis=1)
            by_m = np.column_stack([by_m * ratio, rest_by_m])
            by_s = np.column_stack([by_s * ratio, rest_by_s])
        jets = self._jets(columns, s.shape[1] - 1)
        jets[..., 1:] += (by_s / sigma[:, None] ** 2)[..., None] * s[:, None, 1:]
        return jets, by_m / sigma[:, None]


def _cell_edges(breaks: Array, sigma: float, smooth: bool) -> Array:
    """f's own breaks where they are far apart, and a lattice where the Gaussian sets the scale."""
    step = _CELL * sigma
    sharp = breaks[:-1][np.diff(breaks) < step] if smooth else breaks
    around = np.unique(np.rint(sharp / step))[:, None] + np.arange(-11, 12)
    return step * np.unique(np.concatenate([np.rint(breaks / step), around.ravel()]))


def _quadrature(m: Array, sigma: Array, bends: Array) -> tuple[Array, Array]:
    """Gauss-Legendre panels of at most 2σ within reach of each m, split where f bends."""
    step = 2 * sigma.min()
    reach = math.ceil(_REACH * sigma.max() / step)
    lattice = np.unique(np.floor(m / step))[:, None] + np.arange(-reach, reach + 2)
    edges = np.unique(np.concatenate([step * lattice.ravel(), bends]))
    half = np.diff(edges) / 2
    needed = half <= 0.51 * step  # wider ones span the gaps between windows
    half = half[needed, None]
    return (edges[:-1][needed, None] + half * (1 + _NODES)).ravel(), (half * _WEIGHTS).ravel()


@cache
def _chebyshev(degree: int) -> tuple[Array, Array]:
    """Interpolation points in (0, 1), and the map from values there to powers on (−1, 1)."""
    points = np.polynomial.chebyshev.chebpts1(degree + 1)
    return (points + 1) / 2, np.linalg.inv(np.vander(points, increasing=True)).astype(float)
