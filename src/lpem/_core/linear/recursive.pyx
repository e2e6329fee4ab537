"""Recursive least squares in square-root form."""

from cpython.exc cimport PyErr_CheckSignals

import numpy as np

include "../givens.pxi"


def add_effects(
    const double[:, :, :] rows, Py_ssize_t age, const double[:, :, :] effects,
    double[:, :] mean, double[:, :, :] var,
):
    """Add E[effects[t] z] to `mean[t]`, and its covariance to `var[t]`, for a standard normal z.

    Each of `rows[s]` = [y, x] tells that y = x z + a standard normal error, and is known from the
    time s + `age`. The other arrays cover the last times of `rows`.
    """
    cdef Py_ssize_t ny = rows.shape[1], n = rows.shape[2] - 1, count = effects.shape[0]
    cdef Py_ssize_t t, i, j, k, first = rows.shape[0] - count
    cdef double x
    if (
        min(first, age, n - 1) < 0
        or (effects.shape[1], effects.shape[2], mean.shape[0], mean.shape[1]) != (ny, n, count, ny)
        or (var.shape[0], var.shape[1], var.shape[2]) != (count, ny, ny)
    ):
        raise ValueError("the rows, effects and moments do not fit together")
    # T = [R, R ẑ], where RᵀR is the information
    cdef double[:, ::1] T = np.eye(n, n + 1), work = np.empty((ny, n + 1))
    for t in range(rows.shape[0]):
        PyErr_CheckSignals()
        for i in range(ny if t >= age else 0):
            for j in range(n):
                work[0, j] = rows[t - age, i, j + 1]
            work[0, n] = rows[t - age, i, 0]
            absorb_row(&T[0, 0], n, &work[0, 0])
        for i in range(ny if t >= first else 0):
            for j in range(n):
                work[i, j] = effects[t - first, i, j]
            work[i, n] = 0
            for j in range(n):  # effects R⁻¹, and last minus its product with R ẑ
                x = work[i, j] = work[i, j] / T[j, j]
                for k in range(j + 1, n + 1):
                    work[i, k] -= x * T[j, k]
            mean[t - first, i] -= work[i, n]
            for k in range(i + 1):
                x = 0
                for j in range(n):
                    x += work[i, j] * work[k, j]
                var[t - first, i, k] += x
                if k < i:
                    var[t - first, k, i] += x
