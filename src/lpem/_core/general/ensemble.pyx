"""Many realisations at once: their noise, their propagation in time, and their two moments."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fabs
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport daxpy, ddot, dgemv

from lpem._core.general.callback cimport Callback

import numpy as np

from lpem.errors import Infeasible

include "../splitmix.pxi"

cdef int UNIT = 1
cdef double DIVERGED = 1e150  # for a sum of squares

cdef enum:
    TILE = 512


cdef class Lattice:
    """Standard normal draws from a Korobov lattice of prime size M, randomly shifted.

    Draw j of point m is quantiles[(m aʲ + shift(j)) mod M]. The points are kept in the order
    m = a⁰, a¹, …, 0 for the primitive root a, which makes m aʲ a slice of the powers of a.
    """

    cdef const double[::1] quantiles  # twice over, to save the remainder
    cdef const int[::1] powers  # likewise
    cdef int size
    cdef uint64_t seed

    def __init__(self, quantiles, powers, seed):
        self.quantiles, self.powers, self.size = quantiles, powers, len(quantiles) // 2
        self.seed = splitmix(seed + 1)

    cdef void draw(self, double* z, long long j) noexcept nogil:
        cdef int m, period = self.size - 1
        cdef const double* table = &self.quantiles[splitmix(self.seed + <uint64_t>j) % self.size]
        cdef const int* index = &self.powers[(j % period + period) % period]
        for m in range(period):
            z[m] = table[index[m]]
        z[period] = table[0]

    def draws(self, long long first, int count):
        """Draws `first` to `first + count` of every point, (count, M)."""
        result = np.empty((count, self.size))
        cdef double[:, ::1] z = result
        cdef int j
        for j in range(count):
            self.draw(&z[j, 0], first + j)
        return result


cdef _aligned(int rows, int columns):
    """Zeros that start on a cache line, so that no vector load straddles two."""
    cdef double[::1] room = np.zeros(rows * columns + 8)
    cdef int skip = (64 - <size_t>&room[0] % 64) // sizeof(double)
    return np.asarray(room)[skip : skip + rows * columns].reshape(rows, columns)


cdef class Tally:
    """Takes one entry of `size` realisations at a time, and keeps only the last `width`.

    `mean[i]` is the mean of entry i, and `band[i, k]` its covariance with entry i − k.
    """

    cdef readonly object mean, band
    cdef double[::1] _mean, products, ones
    cdef double[:, ::1] _band, ring
    cdef int size, width
    cdef Py_ssize_t count

    def __init__(self, Py_ssize_t entries, int size, int width):
        self.size, self.width = size, width
        self._mean = self.mean = np.empty(entries)
        self._band = self.band = np.zeros((entries, width))
        self.ring, self.products = _aligned(width, (size + 7) // 8 * 8), np.empty(width)
        self.ones = _aligned(1, size)[0]
        self.ones[:] = 1.0

    cdef bint add(self, double* y) noexcept nogil:
        """Returns whether the entry is finite and of a size that can be squared."""
        cdef Py_ssize_t i = self.count
        cdef int k, slot, size = self.size, width = self.width, stride = self.ring.shape[1]
        cdef double mean = ddot(&size, y, &UNIT, &self.ones[0], &UNIT) / size
        if fabs(mean) < 1e-13 * (fabs(y[0]) + fabs(y[size // 3]) + fabs(y[size // 2])):
            mean = 0  # or a search would fit the rounding errors of a symmetric ensemble
        cdef double shift = -mean, share = 1.0 / size, zero = 0
        self._mean[i] = mean
        self.count += 1
        if not width:
            return mean * mean < DIVERGED
        slot = i % width
        cdef double* centred = &self.ring[slot, 0]
        memcpy(centred, y, sizeof(double) * size)
        daxpy(&size, &shift, &self.ones[0], &UNIT, centred, &UNIT)
        dgemv(
            "T", &size, &width, &share, &self.ring[0, 0], &stride, centred, &UNIT,
            &zero, &self.products[0], &UNIT,
        )
        for k in range(width):
            self._band[i, k] = self.products[slot - k if k <= slot else slot - k + width]
        return mean * mean + self._band[i, 0] < DIVERGED


def add_products(const double[:, ::1] y, const double[::1] centre, double[:, ::1] products):
    """products[k, i] += Σ d[i] d[i − k] over the rows d of y − `centre`."""
    cdef Py_ssize_t n = y.shape[1], width = products.shape[0], part, first, count, row, i, j, k
    # Four rows of a tile at a time, after the `width` entries before it, stay in the cache.
    cdef double[:, ::1] tile = np.zeros((4, width + TILE))
    cdef double* a = &tile[0, width]
    cdef double* b = &tile[1, width]
    cdef double* c = &tile[2, width]
    cdef double* d = &tile[3, width]
    cdef double* out
    with nogil:
        for part in range((n + TILE - 1) // TILE):
            first = part * TILE
            count = min(<Py_ssize_t>TILE, n - first)
            for row in range(0, y.shape[0], 4):
                for j in range(4):
                    out = &tile[j, width]
                    if row + j >= y.shape[0]:
                        memset(out - width, 0, sizeof(double) * (width + TILE))
                        continue
                    for i in range(-min(width, first), count):
                        out[i] = y[row + j, first + i] - centre[first + i]
                for k in range(width):
                    out = &products[k, first]
                    for i in range(count):
                        out[i] += (
                            a[i] * a[i - k] + b[i] * b[i - k] + c[i] * c[i - k] + d[i] * d[i - k]
                        )


cdef class _Run:
    cdef Callback f, g
    cdef Lattice lattice
    cdef Tally tally
    cdef double[:, ::1] x, moved, y
    cdef const double[:, ::1] root, shocks
    cdef double[::1] z
    cdef bint shocked
    cdef long long first

    cdef int advance(self, long long begin, long long end) except -1 nogil:
        cdef int nx = self.f.nx, size = self.f.size, total = nx * size, i, j
        cdef int noises = self.root.shape[1], samples = self.f.samples
        cdef long long t, sample
        cdef double gain
        cdef double* x = &self.x[0, 0]
        cdef double* moved = &self.moved[0, 0]
        cdef double* z = &self.z[0]
        for t in range(begin, end):
            sample = t if t >= 0 else samples - 1 - (-1 - t) % samples
            if t >= 0:
                self.g.call(&self.y[0, 0], x, sample)
                for i in range(self.g.rows):
                    if not self.tally.add(&self.y[i, 0]):
                        with gil:
                            raise refusal("g", np.asarray(self.y), sample)
                if t == samples - 1:
                    break
            self.f.call(moved, x, sample)
            if not ddot(&total, moved, &UNIT, moved, &UNIT) < DIVERGED:
                with gil:
                    raise refusal("f", np.asarray(<double[:total]>moved), sample)
            # x = f(x, u) + root z
            for j in range(noises):
                if self.shocked:
                    z[0] = self.shocks[t - self.first, j]
                else:
                    self.lattice.draw(z, t * noises + j)
                for i in range(nx):
                    gain = self.root[i, j]
                    daxpy(&size, &gain, z, &UNIT, moved + i * size, &UNIT)
            x, moved = moved, x
        if x != &self.x[0, 0]:
            memcpy(moved, x, sizeof(double) * total)
        return 0


def refusal(name, values, sample):
    """The error for `values` that a user's function should not have returned."""
    if np.isnan(values).any():
        return Infeasible(f"{name} returned NaN at sample {sample}")
    largest = np.abs(values).max()
    return Infeasible(f"{name} returned {largest:.3g} at sample {sample}: the trajectory diverges")


def propagate(Callback f, Callback g, x, root, noise, long long first, long long last, Tally tally):
    """Move the states `x` (nx, M) from sample `first` to `last` in place, and tally g(x).

    Samples before 0 take the inputs cyclically and are not tallied. `noise` is a `Lattice`, or
    for M = 1 the draws themselves, one row for each sample.
    """
    cdef _Run run = _Run()
    cdef long long begin, end
    run.f, run.g, run.tally, run.first, run.root = f, g, tally, first, root
    run.x, run.moved = _aligned(f.nx, f.size), _aligned(f.nx, f.size)
    run.y, run.z = _aligned(g.rows, g.size), _aligned(1, g.size)[0]
    np.asarray(run.x)[...] = x
    run.shocked = not isinstance(noise, Lattice)
    if run.shocked:
        run.shocks = noise
    else:
        run.lattice = noise
    for begin in range(first, last, 128):
        end = min(begin + 128, last)
        if f.compiled != NULL and g.compiled != NULL:
            with nogil:
                run.advance(begin, end)
        else:
            run.advance(begin, end)
        PyErr_CheckSignals()
    x[...] = np.asarray(run.x)
