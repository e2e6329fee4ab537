"""Autoregressions of a signal that may have gaps."""

from libc.math cimport fabs, log
from scipy.linalg.cython_blas cimport ddot, drotm

import numpy as np


def autoregression(const double[::1] x, int most):
    """The monic A of up to `most` lags for which A x is whitest by BIC, and the variance of A x.

    It is Burg's method, so 1/A is stable. Zeros and NaN in x count as missing.
    """
    cdef int t, k, order = 0, one = 1, n = x.shape[0], length, count = 0
    cdef double[:, ::1] work = np.zeros((3, n + 1))
    cdef double* forward = &work[0, 0]
    cdef double* backward = &work[1, 0]
    cdef double* seen = &work[2, 0]
    cdef double reflection, power, variance, best, score = 0, least = 0
    cdef double rotation[5]
    coefficients, chosen = np.zeros(most + 1), np.zeros(most + 1)
    cdef double[::1] a = coefficients, kept = chosen
    for t in range(n):
        seen[t] = x[t] == x[t] and x[t] != 0
        forward[t] = backward[t] = x[t] if seen[t] else 0.0
        count += <int>seen[t]
    cdef bint gaps = count < n
    a[0] = kept[0] = 1
    best = variance = ddot(&n, forward, &one, forward, &one) / max(count, 1)
    for k in range(1, most + 1):
        length, forward = n - k, forward + 1
        count = 0 if gaps else length
        for t in range(length if gaps else 0):
            seen[t] *= seen[t + 1]
            forward[t], backward[t] = forward[t] * seen[t], backward[t] * seen[t]
            count += <int>seen[t]
        if count < 5 * k or k > order + 4:
            break
        power = ddot(&length, forward, &one, forward, &one)
        power += ddot(&length, backward, &one, backward, &one)
        reflection = -2 * ddot(&length, forward, &one, backward, &one) / power if power else 1.0
        if not fabs(reflection) < 1 - 1e-12:
            break
        rotation[0], rotation[2], rotation[3] = 0, reflection, reflection
        drotm(&length, forward, &one, backward, &one, rotation)
        for t in range(k // 2 + 1):
            a[t], a[k - t] = a[t] + reflection * a[k - t], a[k - t] + reflection * a[t]
        variance *= 1 - reflection * reflection
        score += count * log(1 - reflection * reflection) + log(count)
        if score < least:
            least, order, best = score, k, variance
            kept[:] = a
    return chosen[: order + 1], best


def innovations(const double[::1] a, const double[::1] x):
    """A x, where a missing value, zero or NaN, is replaced by its prediction."""
    cdef Py_ssize_t t, k
    cdef double predicted
    result = np.zeros(x.shape[0])
    cdef double[::1] out = result, filled = np.empty(x.shape[0])
    for t in range(x.shape[0]):
        predicted = 0
        for k in range(1, min(a.shape[0], t + 1)):
            predicted -= a[k] * filled[t - k]
        filled[t] = x[t] if x[t] == x[t] and x[t] != 0 else predicted
        out[t] = filled[t] - predicted
    return result
