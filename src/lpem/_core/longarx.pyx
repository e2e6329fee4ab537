"""The two loops behind linear start values: lagged products, and reweighted least squares."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport sqrt
from scipy.linalg.cython_blas cimport ddot, dgemv, dsyrk
from scipy.linalg.cython_lapack cimport dposv

import numpy as np


def lagged_gram(const double[:, ::1] z, const unsigned char[::1] seen, int lags):
    """Centred Σ z[i, t − a] z[j, t − b] over the `seen` t, at [i lags + a, j lags + b].

    z is (signals, N) and zero before its start. Only the first row of each block takes a pass over
    the data: a step down its diagonal moves each run of seen rows back by one sample.
    """
    cdef int n = z.shape[1], one = 1
    cdef Py_ssize_t k = z.shape[0], i, j, a, b, t, count = 0
    gram = np.empty((k * lags, k * lags))
    cdef double[:, ::1] G = gram
    cdef double[:, ::1] padded = np.zeros((k, lags + n))
    cdef double[::1] masked = np.empty(n), sums = np.empty(k * lags)
    # Each run of rows gains the sample before its first, and loses its last.
    cdef Py_ssize_t[::1] ends = np.empty(n + 1, dtype=np.intp)
    cdef Py_ssize_t runs = 0
    cdef double total
    cdef const double* x
    cdef const double* y
    padded[:, lags:] = z
    for t in range(n + 1):
        if (t < n and seen[t]) != (t > 0 and seen[t - 1]):
            ends[runs] = lags + t - 1
            runs += 1
        count += t < n and seen[t]
    for i in range(k):
        total = 0
        for t in range(n):
            masked[t] = z[i, t] if seen[t] else 0
            total += masked[t]
        for a in range(lags):
            sums[i * lags + a] = total
            for t in range(0, runs, 2):
                total += padded[i, ends[t] - a] - padded[i, ends[t + 1] - a]
        for j in range(k):
            PyErr_CheckSignals()
            with nogil:
                for b in range(lags):
                    total = ddot(&n, &masked[0], &one, &padded[j, lags - b], &one)
                    G[i * lags, j * lags + b] = G[j * lags + b, i * lags] = total
    for i in range(k):
        for j in range(i + 1):
            PyErr_CheckSignals()
            for a in range(1, lags):
                x = &padded[i, 0] + 1 - a
                for b in range(1, lags):
                    y, total = &padded[j, 0] + 1 - b, G[i * lags + a - 1, j * lags + b - 1]
                    for t in range(0, runs, 2):
                        total += x[ends[t]] * y[ends[t]] - x[ends[t + 1]] * y[ends[t + 1]]
                    G[i * lags + a, j * lags + b] = G[j * lags + b, i * lags + a] = total
    for a in range(k * lags if count else 0):
        total = sums[a] / count
        for b in range(k * lags):
            G[a, b] -= total * sums[b]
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
    cdef double unit = 1, zero = 0, real
    thetas, misfits = np.zeros((starts.shape[0], q)), np.empty(starts.shape[0])
    cdef double[:, ::1] theta = thetas, scaled = np.empty((q, rows)), gram = np.empty((q, q))
    cdef double[::1] misfit = misfits, weight = np.empty(width), errors = np.empty(rows)
    for s in range(starts.shape[0]):
        PyErr_CheckSignals()
        for i in range(m):
            theta[s, i] = starts[s, i]
        theta[s, p] = 1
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
            if step == steps or not p:
                break
            dsyrk("U", "T", &q, &rows, &unit, &scaled[0, 0], &rows, &zero, &gram[0, 0], &q)
            for i in range(p):  # a ridge just above rounding
                gram[i, i] += 1e-13 * gram[i, i] + 1e-300
            dposv("U", &p, &one, &gram[0, 0], &q, &gram[p, 0], &q, &info)
            if info:
                break
            for i in range(p):
                theta[s, i] = -gram[p, i]
        dgemv(
            "N", &rows, &q, &unit, &scaled[0, 0], &rows, &theta[s, 0], &one, &zero, &errors[0], &one
        )
        misfit[s] = ddot(&rows, &errors[0], &one, &errors[0], &one)
    return thetas[:, :p], misfits
