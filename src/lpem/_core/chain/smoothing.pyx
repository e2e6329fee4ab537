"""A nonlinearity under Gaussian noise, as the tables that the kernels interpolate.

With f̄(m, s) = E f(m + w) and var w = s = σ², the columns are g₀ = f̄, Mehler's coefficients
g_k = scaleᵏ f̄⁽ᵏ⁾ / √k! up to some degree, and the variance of f that they leave out. All follow
from the Hermite coefficients h_k = σᵏ f̄⁽ᵏ⁾ / √k!, and so do their derivatives, because
∂f̄/∂s = ½ ∂²f̄/∂m². The quadrature is split where f bends, so a steep f costs no accuracy.
"""

from libc.math cimport INFINITY, M_PI, ceil, fabs, floor, hypot, log2, rint, sqrt

from functools import cache

import numpy as np

from lpem._core.chain.dispatch import kernels
from lpem.errors import Infeasible

cdef double REACH = 8.5  # in σ: the Gaussian is below rounding beyond
cdef double CELL = 0.75  # in σ: degree 7 then follows f̄ to about 1e-9
cdef int AROUND = 11     # cells on each side of a sharp bend
cdef double[:, ::1] LEGENDRE = (np.polynomial.legendre.leggauss(10) + np.array([[1], [0]])) / 2


cdef class Smoothed:
    """f with the coefficient jets `c`, under a noise whose stationary variance is the jet `s`.

    `degree` is the last of Mehler's terms, or None for the mean alone. Called with jets of m, and
    of a variance that differs from `s`, it gives the jets of the columns.
    """

    cdef readonly double scale
    cdef object f, c, degree, values, varied, breaks
    cdef object parts  # what f and its derivatives, by the coefficients and by s, add to a jet
    cdef dict tables
    cdef bint noisy
    cdef double sigma, least, extent

    def __init__(self, f, c, const double[::1] s, degree):
        cdef const double[:, ::1] jets = c
        cdef Py_ssize_t i, j, lanes = s.shape[0] - 1
        cdef bint moves = False
        self.f, self.c, self.degree, self.values, self.tables = f, c, degree, c[:, 0].copy(), {}
        self.varied = []
        for i in range(jets.shape[0]):
            for j in range(1, 1 + lanes):
                if jets[i, j] != 0:
                    self.varied.append(i)
                    break
        self.parts = np.zeros((len(self.varied) + 2, 1 + lanes))
        cdef double[:, ::1] parts = self.parts
        parts[0, 0] = 1
        for j in range(1, 1 + lanes):
            parts[parts.shape[0] - 1, j], moves = s[j], moves or s[j] != 0
            for i in range(len(self.varied)):
                parts[1 + i, j] = jets[<Py_ssize_t>self.varied[i], j]
        self.sigma = self.scale = sqrt(s[0])
        self.noisy = degree is not None or s[0] != 0 or moves
        # A variance at zero still needs its derivative, which takes a Gaussian of some width.
        self.least = 1e-6 if moves or degree is not None else 1e-9
        if f.straight_beyond:
            self.breaks = np.ascontiguousarray(f.breaks(self.values, -1, 1), float)
            low, high = self.breaks[0], self.breaks[len(self.breaks) - 1]
            self.extent = (high - low) or abs(low) or 1.0
            self.scale = max(self.scale, self.least * self.extent)
        self.scale = self.scale or 1.0

    def table(self):
        """The whole line; None unless f is straight beyond its breaks."""
        if self.breaks is None:
            return None
        cdef double margin = max(self.extent, self.scale)
        margin += (AROUND + 1) * CELL * self.scale * self.noisy
        low, high = self.breaks[0], self.breaks[len(self.breaks) - 1]
        return self.tabulate(self.breaks, self.scale, low - margin, high + margin)

    def at(self, m):
        """The values of the columns at a few points, without a table."""
        sigma = max(self.sigma, 1e-4 * self.scale)
        breaks = self.breaks_within(m.min() - REACH * sigma, m.max() + REACH * sigma)
        columns = self.columns(np.sort(m), np.full(len(m), sigma), breaks)[..., 0]
        return np.where(np.isfinite(columns), columns, 0.0)

    def table_for(self, m):
        """A table that covers the jets m. Without noise there is none: f itself is called."""
        low, high = span(m)
        return self.table_over(low, high) if self.noisy else None

    def __call__(self, m, s):
        low, high = span(m)
        if s is not None:
            result = self.rising(m, s, low, high)
        elif self.noisy:
            result = self.table_over(low, high)(m)
        else:
            result = self.plain(m, high - low)[:, None]
        if not np.isfinite(result).all():
            x = m[np.argwhere(~np.isfinite(result))[0, 0], 0]
            where = "within reach of the noise around" if self.noisy else "at"
            raise Infeasible(f"the function in {self.f!r} is not finite {where} x = {x:.6g}")
        return result

    cdef breaks_within(self, double low, double high):
        return np.ascontiguousarray(self.f.breaks(self.values, low, high), float)

    cdef samples(self, x):
        """f, and its derivative by each coefficient that has lanes, in rows."""
        rows = np.empty((1 + len(self.varied), len(x)))
        rows[0] = self.f.evaluate(x, self.values)
        if self.varied:
            rows[1:] = self.f.gradient(x, self.values)[self.varied]
        return rows

    cdef jets(self, samples, Py_ssize_t lanes):
        """Turn a last axis that starts as `samples` does into jets."""
        count, own = len(self.parts) - 1, self.c.shape[1]
        jets = np.zeros((*samples.shape[: samples.ndim - 1], 1 + lanes))
        jets[..., 0] = samples[..., 0]
        jets[..., 1:own] = samples[..., 1:count] @ self.parts[1:count, 1:]
        return jets

    cdef plain(self, m, double spread):
        """f itself at the jets m."""
        x = m[:, 0]
        jets = self.jets(self.samples(x).T, m.shape[1] - 1)
        if m[:, 1:].any():
            step = 2e-6 * (spread or abs(x[0]) or 1.0)
            above = self.f.evaluate(x + step, self.values)
            below = self.f.evaluate(x - step, self.values)
            # One-sided at the edge of f's domain.
            sides = np.array([above - jets[:, 0], jets[:, 0] - below]) / step
            slope = np.where(np.isfinite(sides), sides, sides[::-1]).mean(axis=0)
            jets[:, 1:] += slope[:, None] * m[:, 1:]
        return jets

    cdef table_over(self, double low, double high):
        """A table that covers this range. Ranges are rounded, so that a record shares a few."""
        cdef double half = 2.0 ** ceil(log2(max(high - low, self.sigma, 1e-9 * fabs(low)) or 1)) / 2
        low, high = half * floor(low / half), half * (floor(high / half) + 1)
        if (low, high) not in self.tables:
            sigma = max(self.sigma, self.least * (high - low))
            breaks = self.breaks_within(low - REACH * sigma, high + REACH * sigma)
            self.tables[low, high] = self.tabulate(breaks, sigma, low, high)
        return self.tables[low, high]

    cdef tabulate(self, breaks, double sigma, double low, double high):
        cdef const double[::1] inner = cell_edges(breaks, sigma * self.noisy, self.f.smooth)
        rule, to_powers = chebyshev(7 if self.noisy else self.f.degree)
        cdef const double[::1] points = rule
        cdef Py_ssize_t i, k, cells = 0, n = points.shape[0]
        edges, places = np.empty(inner.shape[0] + 2), np.empty((inner.shape[0] + 1) * n)
        cdef double[::1] edge = edges, m = places
        edge[0] = low
        for i in range(inner.shape[0] + 1):
            if i == inner.shape[0] or low < inner[i] < high:
                edge[cells + 1] = high if i == inner.shape[0] else inner[i]
                for k in range(n):
                    m[cells * n + k] = edge[cells] + (edge[cells + 1] - edge[cells]) * points[k]
                cells += 1
        places, parts = places[: cells * n], self.parts
        if self.noisy:
            samples = self.columns(places, np.full(len(places), sigma), breaks)
        else:
            samples, parts = self.samples(places).T[:, None], parts[: len(parts) - 1]
        return kernels.Table(edges[: cells + 1], samples, to_powers, parts, self.breaks is not None)

    cdef rising(self, m, s, double low, double high):
        """The columns where each sample has a variance of its own."""
        result = np.zeros((len(m), 1 if self.degree is None else self.degree + 2, m.shape[1]))
        sigma = np.sqrt(s[:, 0])
        reach = REACH * max(sigma.max(), 1e-6 * self.scale)
        breaks = self.breaks_within(low - reach, high + reach)
        sigma[s.any(axis=1)] = np.maximum(sigma[s.any(axis=1)], 1e-4 * self.scale)
        quiet = sigma == 0
        if quiet.any():
            result[quiet, 0] = self.plain(m[quiet], max(high - low, self.scale))
        octaves, order = np.frexp(sigma)[1], np.argsort(m[:, 0])
        for octave in np.unique(octaves[~quiet]):
            rows = order[((octaves == octave) & ~quiet)[order]]
            parts = self.columns(m[rows, 0], sigma[rows], breaks)
            jets = self.jets(parts, m.shape[1] - 1)
            by_moments = parts[..., parts.shape[2] - 2 :]
            jets[..., 1:] += by_moments @ np.stack([s[rows, 1:], m[rows, 1:]], axis=1)
            result[rows] = jets
        return result

    cdef columns(self, m, sigma, breaks):
        """(point, column, part) as `kernels.smoothed` gives it. m ascends; σ spans an octave."""
        terms, rest = (self.degree or 0) + 1, self.degree is not None
        nodes, weights = quadrature(m, sigma, breaks, self.f.smooth, terms + 1)
        try:
            return kernels.smoothed(
                m, sigma, REACH, nodes, weights, self.samples(nodes), terms, rest, self.scale
            )
        except FloatingPointError:
            raise Infeasible(
                "the process noise is lost in the rounding of the signal it joins"
            ) from None


cdef tuple span(m):
    low, high = float(m[:, 0].min()), float(m[:, 0].max())
    if not fabs(high - low) < INFINITY:
        raise Infeasible("the input of the nonlinearity is not finite")
    return low, high


cpdef lattice(const double[:] centres, int below, int above, double step, const double[:] extra):
    """The sorted union of `extra` and of step·(centre − below), ..., step·(centre + above).

    Both arrays ascend, and the centres are whole numbers.
    """
    cdef Py_ssize_t i, j = 0, count = 0
    cdef int k
    cdef double x, last = -INFINITY, reached = -INFINITY
    result = np.empty(centres.shape[0] * (below + above + 1) + extra.shape[0])
    cdef double[::1] out = result
    for i in range(centres.shape[0] + 1):
        k = above if i == centres.shape[0] else -below
        if i < centres.shape[0] and reached - centres[i] >= k:
            k = <int>min(reached - centres[i], above) + 1
        for k in range(k, above + 1):
            reached = INFINITY if i == centres.shape[0] else centres[i] + k
            x = step * reached
            while j < extra.shape[0] and extra[j] <= x:
                if extra[j] > last:
                    out[count] = last = extra[j]
                    count += 1
                j += 1
            if last < x < INFINITY:
                out[count] = last = x
                count += 1
    return result[:count]


cdef cell_edges(const double[::1] breaks, double sigma, bint smooth):
    """f's own breaks where they are far apart, and a lattice where the Gaussian sets the scale."""
    cdef Py_ssize_t i, count = 0, n = breaks.shape[0]
    cdef double step = CELL * sigma
    cdef double[:, ::1] work = np.empty((2, n))
    for i in range(n):
        work[0, i] = step * rint(breaks[i] / step) if step else breaks[i]
        if step and (not smooth or (i + 1 < n and breaks[i + 1] - breaks[i] < step)):
            work[1, count] = rint(breaks[i] / step)
            count += 1
    return lattice(work[1, :count], AROUND, AROUND, step or 1.0, work[0])


cdef grid(const double[::1] m, double reach, double step, const double[:] bends):
    """Multiples of `step` within `reach` of each m, and the `bends`."""
    cdef Py_ssize_t i, count = 0
    cdef double[::1] centres = np.empty(m.shape[0])
    for i in range(m.shape[0]):
        centres[count] = floor(m[i] / step)
        count += count == 0 or centres[count] > centres[count - 1]
    cdef int steps = <int>ceil(reach / step)
    return lattice(centres[:count], steps, steps + 1, step, bends)


cdef tuple quadrature(
    const double[::1] m, const double[:] sigma, const double[::1] breaks, bint smooth, int order
):
    """Nodes and weights for f times Hermite functions up to `order`, within reach of each m."""
    cdef Py_ssize_t i, k, count = 0
    cdef double least = INFINITY, reach = 0, finest = INFINITY, step
    for i in range(sigma.shape[0]):
        least, reach = min(least, sigma[i]), max(reach, REACH * sigma[i])
    for i in range(1, breaks.shape[0]):
        finest = min(finest, breaks[i] - breaks[i - 1])
    if smooth and least / 6 < finest < INFINITY:
        # Equal steps are exact to 1e-13 if they resolve this frequency, in radians a σ.
        step = 2 * M_PI * least / (sqrt(order) + hypot(7.7, 5 * least / finest))
        nodes = grid(m, reach, step, breaks[:0])
        return nodes, np.full(len(nodes), step)
    # Gauss-Legendre panels of at most 2σ, split where f bends. Wider ones span gaps.
    cdef const double[:] bends = breaks
    if smooth:
        bends = bends[1::4]
    cdef const double[::1] edges = grid(m, reach, 2 * least, bends)
    result = np.empty((2, edges.shape[0] * LEGENDRE.shape[1]))
    cdef double[:, ::1] out = result
    for i in range(edges.shape[0] - 1):
        step = edges[i + 1] - edges[i]
        for k in range(LEGENDRE.shape[1] if step <= 2.04 * least else 0):
            out[0, count], out[1, count] = edges[i] + step * LEGENDRE[0, k], step * LEGENDRE[1, k]
            count += 1
    return result[0, :count], result[1, :count]


@cache
def chebyshev(degree):
    """Interpolation points in (0, 1), and the map from values there to powers on (−1, 1)."""
    points = np.polynomial.chebyshev.chebpts1(degree + 1)
    return (points + 1) / 2, np.linalg.inv(np.vander(points, increasing=True))
