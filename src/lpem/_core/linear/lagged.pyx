"""The products of signals at many lags, which are the normal equations of ARX models."""

from cpython.exc cimport PyErr_CheckSignals
from scipy.linalg.cython_blas cimport ddot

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
