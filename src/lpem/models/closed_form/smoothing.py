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
from lpem._core.panels import lattice, panels
from lpem.blocks.nonlinear import Function, Nonlinearity
from lpem.models.point import Infeasible
from lpem.signals import Array

_REACH = 8.5  # in σ: the Gaussian is below rounding beyond
_CELL = 0.75  # in σ: degree 7 then follows f̄ to about 1e-9
_AROUND = 11  # cells on each side of a sharp bend
_NODES, _WEIGHTS = (np.polynomial.legendre.leggauss(10) + np.array([[1], [0]])) / 2  # on (0, 1)


class Smoothed:
    """f with the coefficient jets `c`, under a noise whose stationary variance is the jet `s`.

    `degree` is the last of Mehler's terms, or None for the mean alone. Called with jets of m, and
    of a variance that differs from `s`, it gives the jets of the columns.
    """

    def __init__(self, f: Nonlinearity, c: Array, s: Array, degree: int | None) -> None:
        self.f, self.c, self.s, self.degree = f, c, s, degree
        self.values = np.ascontiguousarray(c[:, 0])
        self.varied = np.nonzero(c[:, 1:].any(axis=1))[0]
        #: What f, its derivatives by the varied coefficients and that by s each add to a jet.
        self._parts = np.concatenate([s[None], c[self.varied], s[None]])
        self._parts[0] = self._parts[:, 0] = 0
        self._parts[0, 0] = 1
        spread, *lanes = s.tolist()
        self.noisy = degree is not None or bool(spread) or any(lanes)
        self.scale = math.sqrt(s[0])
        # A variance at zero still needs its derivative, which takes a Gaussian of some width.
        self._least = 1e-6 if any(lanes) or degree is not None else 1e-9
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
        sigma = max(math.sqrt(self.s[0]), 1e-4 * self.scale)
        breaks = self.f.breaks(self.values, m.min() - _REACH * sigma, m.max() + _REACH * sigma)
        columns = self._columns(m, np.full(len(m), sigma), breaks)[..., 0]
        return np.where(np.isfinite(columns), columns, 0.0)

    def table_for(self, m: Array) -> kernels.Table | None:
        """A table that covers the jets m. Without noise there is none: f itself is called."""
        return self._table_over(*_range(m)) if self.noisy else None

    def __call__(self, m: Array, s: Array | None) -> Array:
        low, high = _range(m)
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
        """Turn a last axis that starts as `_samples` does into jets."""
        jets, count = np.zeros((*samples.shape[:-1], 1 + lanes)), 1 + len(self.varied)
        jets[..., 0] = samples[..., 0]
        if len(self.varied):
            jets[..., 1 : self.c.shape[1]] = samples[..., 1:count] @ self.c[self.varied, 1:]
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
        half = unit / 2
        key = (half * math.floor(low / half), half * (math.floor(high / half) + 1))
        if key not in self._tables:
            sigma = max(math.sqrt(self.s[0]), self._least * (key[1] - key[0]))
            breaks = self.f.breaks(self.values, key[0] - _REACH * sigma, key[1] + _REACH * sigma)
            self._tables[key] = self._tabulate(breaks, sigma, unit, key)
        return self._tables[key]

    def _tabulate(
        self, breaks: Array, sigma: float, extent: float, limits: tuple[float, float] | None = None
    ) -> kernels.Table:
        if limits is None:
            margin = max(extent, sigma) + (_AROUND + 1) * _CELL * sigma * self.noisy
            limits = (breaks[0] - margin, breaks[-1] + margin)
        edges = _cell_edges(breaks, sigma if self.noisy else 0.0, self.f.smooth)
        first, last = edges.searchsorted(limits[0], "right"), edges.searchsorted(limits[1])
        edges = np.concatenate([limits[:1], edges[first:last], limits[1:]])
        points, to_powers = _chebyshev(7 if self.noisy else self.f.degree)
        m = (edges[:-1, None] + (edges[1:] - edges[:-1])[:, None] * points).ravel()
        if self.noisy:
            samples, parts = self._columns(m, np.full(len(m), sigma), breaks), self._parts
        else:
            samples, parts = self._samples(m).T[:, None], self._parts[:-1]
        return kernels.Table(edges, samples, to_powers, parts, not isinstance(self.f, Function))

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
            parts = self._columns(m[rows, 0], sigma[rows], breaks)
            jets = self._jets(parts, m.shape[1] - 1)
            jets[..., 1:] += parts[..., -2:] @ np.stack([s[rows, 1:], m[rows, 1:]], axis=1)
            result[rows] = jets
        return result

    def _columns(self, m: Array, sigma: Array, breaks: Array) -> Array:
        """(point, column, part) as `kernels.smoothed` gives it. σ spans at most an octave."""
        terms, rest = (self.degree or 0) + 1, self.degree is not None
        nodes, weights = _quadrature(m, sigma, breaks, self.f.smooth, terms + 1)
        samples = np.ascontiguousarray(self._samples(nodes))
        try:
            return kernels.smoothed(
                m, sigma, _REACH, nodes, weights, samples, terms, rest, self.scale
            )
        except FloatingPointError:
            raise Infeasible(
                "the process noise is lost in the rounding of the signal it joins"
            ) from None


def _range(m: Array) -> tuple[float, float]:
    low, high = float(m[:, 0].min()), float(m[:, 0].max())
    if not math.isfinite(high - low):
        raise Infeasible("the input of the nonlinearity is not finite")
    return low, high


def _cell_edges(breaks: Array, sigma: float, smooth: bool) -> Array:
    """f's own breaks where they are far apart, and a lattice where the Gaussian sets the scale."""
    breaks, step = np.ascontiguousarray(breaks, float), _CELL * sigma
    if not step:
        return lattice(breaks[:0], 0, 0, 1.0, breaks)
    rounded = np.rint(breaks / step)
    sharp = rounded[:-1][breaks[1:] - breaks[:-1] < step] if smooth else rounded
    return lattice(sharp, _AROUND, _AROUND, step, step * rounded)


def _quadrature(
    m: Array, sigma: Array, breaks: Array, smooth: bool, order: int
) -> tuple[Array, Array]:
    """Nodes and weights for f times Hermite functions up to `order`, within reach of each m."""
    least, reach = sigma.min(), _REACH * sigma.max()

    def grid(step: float, bends: Array) -> Array:
        steps, bends = math.ceil(reach / step), np.ascontiguousarray(bends, float)
        return lattice(np.sort(np.floor(m / step)), steps, steps + 1, step, bends)

    if smooth and len(breaks) > 1 and (finest := (breaks[1:] - breaks[:-1]).min()) > least / 6:
        # Equal steps are exact to 1e-13 if they resolve this frequency, in radians a σ.
        highest = math.sqrt(order) + math.hypot(7.7, 5 * least / finest)
        step = 2 * math.pi * least / highest
        nodes = grid(step, breaks[:0])
        return nodes, np.full(len(nodes), step)
    # Gauss-Legendre panels of at most 2σ, split where f bends. Wider ones span gaps.
    edges = grid(2 * least, breaks[1::4] if smooth else breaks)
    return panels(edges, 2.04 * least, _NODES, _WEIGHTS)


@cache
def _chebyshev(degree: int) -> tuple[Array, Array]:
    """Interpolation points in (0, 1), and the map from values there to powers on (−1, 1)."""
    points = np.polynomial.chebyshev.chebpts1(degree + 1)
    return (points + 1) / 2, np.linalg.inv(np.vander(points, increasing=True)).astype(float)
