"""The two loops behind linear start values: lagged products, and reweighted least squares."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fabs, sqrt
from scipy.linalg.cython_blas cimport ddot, dgemv, dsyrk
from scipy.linalg.cython_lapack cimport dposv

import numpy as np


cdef enum:
    RUN = 1024  # samples that stay in the first-level cache


cdef inline double entry(const double* x, Py_ssize_t t) noexcept nogil:
    return x[t] if t >= 0 else 0.0


def lagged_gram(
    const double[:, ::1] z, const unsigned char[::1] seen, int lags, double[::1] means=None
):
    """Centred Σ z[i, t − a] z[j, t − b] over the `seen` t, at [i lags + a, j lags + b].

    z is (signals, N) and zero before its start. Only the first row of each block takes a pass over
    the data: a step down its diagonal moves each run of seen rows back by one sample. `means`
    receives what was taken out.
    """
    cdef Py_ssize_t k = z.shape[0], n = z.shape[1], i, j, a, b, t, run, first, skip
    cdef Py_ssize_t count = 0, runs = 0
    cdef int size, length, taken, one = 1
    if means is None:
        means = np.empty(k * lags)
    if seen.shape[0] != n or means.shape[0] != k * lags or min(n, lags) < 1:
        raise ValueError("the signals, their mask and the means do not fit together")
    gram = np.zeros((k * lags, k * lags))
    cdef double[:, ::1] G = gram
    # Each run of rows gains the sample before its first, and loses its last.
    cdef Py_ssize_t[::1] ends = np.empty(n + 1, dtype=np.intp)
    cdef double[RUN] masked, ones
    cdef double total
    cdef double* x
    cdef const double* y
    means[:] = 0
    for t in range(RUN):
        ones[t] = 1
    for run in range((n + RUN - 1) // RUN):
        PyErr_CheckSignals()
        first = run * RUN
        size, taken = <int>min(RUN, n - first), 0
        with nogil:
            for t in range(first, first + size):
                taken += seen[t] != 0
            count += taken
            for t in range(first, first + (size if taken < size else 1)):
                if (seen[t] != 0) != runs % 2:
                    ends[runs] = t - 1
                    runs += 1
            for i in range(k):
                x = <double*>&z[i, first]
                if taken < size:
                    for t in range(size):
                        masked[t] = x[t] if seen[first + t] else 0.0
                    x = masked
                means[i * lags] += ddot(&size, x, &one, ones, &one)
                for j in range(k):
                    for b in range(min(lags, first + size)):
                        skip = max(b - first, 0)
                        length = <int>(size - skip)
                        G[i * lags, j * lags + b] += ddot(
                            &length, x + skip, &one, <double*>&z[j, first + skip - b], &one
                        )
    if runs % 2:
        ends[runs] = n - 1
    for i in range(k):
        x = <double*>&z[i, 0]
        for b in range(k * lags):
            G[b, i * lags] = G[i * lags, b]
        for a in range(1, lags):
            total = means[i * lags + a - 1]
            for t in range(0, runs, 2):
                total += entry(x, ends[t] + 1 - a) - entry(x, ends[t + 1] + 1 - a)
            means[i * lags + a] = total
    for i in range(k):
        for j in range(i + 1):
            PyErr_CheckSignals()
            x, y = <double*>&z[i, 0], &z[j, 0]
            for a in range(1, lags):
                for b in range(1, lags if j < i else a + 1):
                    total = G[i * lags + a - 1, j * lags + b - 1]
                    for t in range(0, runs, 2):
                        total += (
                            entry(x, ends[t] + 1 - a) * entry(y, ends[t] + 1 - b)
                            - entry(x, ends[t + 1] + 1 - a) * entry(y, ends[t + 1] + 1 - b)
                        )
                    G[i * lags + a, j * lags + b] = G[j * lags + b, i * lags + a] = total
    for a in range(k * lags):
        means[a] /= max(count, 1)
    for a in range(k * lags):
        for b in range(k * lags):
            G[a, b] -= count * means[a] * means[b]
    return gram


def reweighted(
    const double[:, ::1] columns, const double[:, ::1] past, const double[:, ::1] starts, int steps
):
    """For each start, θ that lowers ‖[θ, 1] columns / D‖², and that value.

    `columns` is (p + 1, rows). D = 1 + θ[:m] `past` at each of K frequencies, where `past` is
    (m, 2 K) with real and imaginary parts in turn; the rows repeat that pattern. Each step freezes
    D, which leaves a linear problem (Sanathanan and Koerner).
    """
    cdef int q = columns.shape[0], p = q - 1, rows = columns.shape[1], one = 1, info
    cdef int m = past.shape[0], width = past.shape[1]
    cdef Py_ssize_t s, step, i, t, first
    cdef double unit = 1, zero = 0, real, moved
    thetas, misfits = np.zeros((starts.shape[0], q)), np.empty(starts.shape[0])
    cdef double[:, ::1] theta = thetas, scaled = np.empty((q, rows)), gram = np.empty((q, q))
    cdef double[::1] misfit = misfits, weight = np.empty(width), errors = np.empty(rows)
    for s in range(starts.shape[0]):
        PyErr_CheckSignals()
        for i in range(m):
            theta[s, i] = starts[s, i]
        theta[s, p], moved = 1, 1
        for step in range(steps + 1):
            weight[:] = 0
            for i in range(m):
                for t in range(width):
                    weight[t] += theta[s, i] * past[i, t]
            for t in range(0, width, 2):
                real = 1 + weight[t]
                real = 1 / sqrt(real * real + weight[t + 1] * weight[t + 1] + 1e-24)
                weight[t] = weight[t + 1] = real
            for i in range(q):
                for first in range(rows // width):
                    for t in range(width):
                        scaled[i, first * width + t] = columns[i, first * width + t] * weight[t]
            if step == steps or not p or moved < 1e-4:
                break
            dsyrk("U", "T", &q, &rows, &unit, &scaled[0, 0], &rows, &zero, &gram[0, 0], &q)
            for i in range(p):  # a ridge just above rounding
                gram[i, i] += 1e-13 * gram[i, i] + 1e-300
            dposv("U", &p, &one, &gram[0, 0], &q, &gram[p, 0], &q, &info)
            if info:
                break
            moved = 0
            for i in range(m):
                moved += fabs(theta[s, i] + gram[p, i])
            for i in range(p):
                theta[s, i] = -gram[p, i]
        dgemv(
            "N", &rows, &q, &unit, &scaled[0, 0], &rows, &theta[s, 0], &one, &zero, &errors[0], &one
        )
        misfit[s] = ddot(&rows, &errors[0], &one, &errors[0], &one)
    return thetas[:, :p], misfits
