"""A solver's bookkeeping at each iteration, which in NumPy would outweigh a short record's pass."""

import numpy as np

from libc.math cimport hypot

include "givens.pxi"


def survey(const double[:] z, const double[:, :] R, const double[:] theta, double ridge):
    """Triangularise [R/scale z; ridge I 0], where `scale` gives R columns of unit length.

    Returns the factor (p, p + 1), `scale`, the squared norm of the factor's last column, its least
    pivot, and ‖scale θ‖.
    """
    cdef Py_ssize_t rows = R.shape[0], p = R.shape[1], i, j
    cdef double norm, gain = 0, pivot = 1, reach = 0
    if z.shape[0] != rows or theta.shape[0] != p:
        raise ValueError("z, R and theta do not fit together")
    work = np.zeros((p + 2, p + 1))
    cdef double[:, ::1] T = work
    cdef double* row = &T[p, 0]
    cdef double* scale = &T[p + 1, 0]
    for j in range(p):
        norm = 0
        for i in range(rows):
            norm += R[i, j] * R[i, j]
        norm = sqrt(norm)
        reach = hypot(reach, norm * theta[j])
        scale[j] = norm if norm > 0 else 1
        T[j, j] = ridge
    for i in range(rows):
        for j in range(p):
            row[j] = R[i, j] / scale[j]
        row[p] = z[i]
        absorb_row(&T[0, 0], p, row)
    for j in range(p):
        gain += T[j, p] * T[j, p]
        pivot = min(pivot, T[j, j])
    return work[:p], work[p + 1, :p], gain, pivot, reach


def margin(const double[:] theta, const double[:] lower, const double[:] upper):
    """−1 if θ is outside the bounds, 0 if it is on one, and else 1."""
    cdef Py_ssize_t j
    cdef int least = 1
    if not theta.shape[0] == lower.shape[0] == upper.shape[0]:
        raise ValueError("theta and its bounds do not fit together")
    for j in range(theta.shape[0]):
        if theta[j] < lower[j] or theta[j] > upper[j]:
            return -1
        if theta[j] == lower[j] or theta[j] == upper[j]:
            least = 0
    return least
