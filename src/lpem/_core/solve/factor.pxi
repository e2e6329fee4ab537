# Small dense algebra. LAPACK's column-major matrices are the transposes of these.

from libc.math cimport INFINITY, exp, fabs, log, sqrt
from scipy.linalg.cython_lapack cimport dgelqf, dpotrf

import numpy as np


cdef double squared(const double[:] z) noexcept:
    cdef Py_ssize_t i
    cdef double total = 0
    for i in range(z.shape[0]):
        total += z[i] * z[i]
    return total


cdef void column_norms(const double[:, ::1] R, double[::1] norms) noexcept:
    """The length of each column; 1 for an empty one."""
    cdef Py_ssize_t i, j
    norms[:] = 0
    for i in range(R.shape[0]):
        for j in range(R.shape[1]):
            norms[j] += R[i, j] * R[i, j]
    for j in range(R.shape[1]):
        norms[j] = sqrt(norms[j]) if norms[j] > 0 else 1.0


cdef object ridged_factor(
    const double[::1] z, const double[:, ::1] R, const double[::1] norms, double ridge,
    const unsigned char[::1] held,
):
    """[T t], with T upper triangular, such that ‖t + Tδ‖² is ‖z + Rδ‖² + ‖ridge·norms·δ‖² + c.

    The columns of R that are `held` count as zero.
    """
    cdef int i, j, info, m = R.shape[0], q = R.shape[1], width = q + 1, rows = m + q + 1
    cdef int room = 32 * width
    stacked = np.zeros((rows + 33, width))
    cdef double[:, ::1] A = stacked
    for i in range(m):
        for j in range(q):
            A[i, j] = 0.0 if held is not None and held[j] else R[i, j]
        A[i, q] = z[i]
    for j in range(q):
        A[m + j, j] = ridge * norms[j]
    dgelqf(&width, &rows, &A[0, 0], &width, &A[rows, 0], &A[rows + 1, 0], &room, &info)
    for i in range(q):
        for j in range(i):
            A[i, j] = 0
    return stacked[:q]


cdef void back_substitute(const double[:, ::1] T, double[::1] step, Py_ssize_t count) noexcept:
    """Set the first `count` entries of `step` so that those rows of t + T·step vanish."""
    cdef Py_ssize_t i, j, q = T.shape[0]
    cdef double total
    for i in range(count - 1, -1, -1):
        total = T[i, q]
        for j in range(i + 1, q):
            total += T[i, j] * step[j]
        step[i] = -total / T[i, i]


cdef bint cholesky(double* A, int n, int stride) noexcept nogil:
    """Overwrite the upper triangle with U, where UᵀU = A. False if A is not positive definite."""
    cdef int info = 0
    if n:
        dpotrf("L", &n, A, &stride, &info)
    return info == 0
