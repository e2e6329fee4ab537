"""The Schur complement that takes each experiment's start state out of its sums.

BLAS is column-major, so it sees each matrix here transposed.
"""

from libc.math cimport fabs, sqrt
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm
from scipy.linalg.cython_lapack cimport dgesv

import numpy as np


cdef inline void add_product(
    char* turns, int m, int n, int k, double scale, const double* a, int lda,
    const double* b, int ldb, double keep, double* c, int ldc,
) noexcept nogil:
    dgemm(turns, turns + 1, &m, &n, &k, &scale, <double*>a, &lda, <double*>b, &ldb, &keep, c, &ldc)


def complement(
    const double[:, :, ::1] sums, const double[:, :, ::1] spread, const double[::1] stiffness,
    const double[:, ::1] z,
):
    """Eliminate z, where a state is spread z plus a constant and costs stiffness ‖z‖².

    `sums` (E, m + n, m + n) have their values in the corner and the state's n lanes last.
    `spread` is (E, n, k), or (1, n, k) for all. Returns the sums (E, m, m) at the best z;
    the steps (E, m, k) of that z, first from the given one and then along each lane; and what the
    first step gains (E,).
    """
    cdef Py_ssize_t e, count = sums.shape[0]
    cdef int i, j, failed, n = spread.shape[1], k = spread.shape[2]
    cdef int size = sums.shape[1], m = size - n
    reduced, steps, gains = np.empty((count, m, m)), np.empty((count, m, k)), np.empty(count)
    cdef double[:, :, ::1] out = reduced, step = steps
    cdef double[::1] gain = gains
    cdef const double* S
    cdef double total, prior
    cdef double* rows = <double*>malloc((size + k + 1) * k * sizeof(double))
    if rows == NULL:
        raise MemoryError
    cdef double* H = rows + size * k
    with nogil:
        for e in range(count):
            S = &spread[e if spread.shape[0] > 1 else 0, 0, 0]
            add_product("NT", k, size, n, 1, S, k, &sums[e, m, 0], size, 0, rows, k)
            add_product("NT", k, k, n, 1, rows + m * k, k, S, k, 0, H, k)
            prior = 0
            for j in range(k):
                rows[j] += stiffness[e] * z[e, j]
                prior += stiffness[e] * z[e, j] * z[e, j]
                # Rounding in H must not outweigh the prior and make it indefinite.
                total = 0
                for i in range(n):
                    total += fabs(S[i * k + j]) * sqrt(sums[e, m + i, m + i])
                H[j * (k + 1)] += stiffness[e] + 1e-14 * total * total + 1e-300
            for i in range(m * k):
                (&step[e, 0, 0])[i] = -rows[i]
            dgesv(&k, &m, H, &k, <int*>(H + k * k), &step[e, 0, 0], &k, &failed)
            for i in range(m):
                memcpy(&out[e, i, 0], &sums[e, i, 0], m * sizeof(double))
            out[e, 0, 0] = 0
            add_product("TN", m, m, k, 1, rows, k, &step[e, 0, 0], k, 1, &out[e, 0, 0], m)
            gain[e] = -out[e, 0, 0]
            out[e, 0, 0] += sums[e, 0, 0] + prior
    free(rows)
    return reduced, steps, gains
