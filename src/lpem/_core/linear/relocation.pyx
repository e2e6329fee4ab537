"""The regression that places the poles of a linear model."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fabs
from libc.string cimport memset
from scipy.linalg.cython_blas cimport dsyrk, dtrsm, dtrsv
from scipy.linalg.cython_lapack cimport dpotrf

import numpy as np

cdef enum:
    RUN = 128  # samples whose regressors stay in the first-level cache


cdef inline void run_basis(
    const double* a, int m, double centre, double* state, const double* x, int count,
    int columns, double* out,
) noexcept nogil:
    """out[k] = (q − centre)ᵏ x / a for k < `columns`, where a is monic and of order m."""
    cdef int t, k
    cdef double top
    cdef double local[4]
    cdef double* s = &local[0] if m <= 4 else state
    for k in range(m if m <= 4 else 0):
        local[k] = state[k]
    for t in range(count):
        top = x[t]
        for k in range(m):
            top -= a[m - k] * s[k]
        for k in range(m):
            if k < columns:
                out[k * RUN + t] = s[k]
            s[k] = centre * s[k] + (s[k + 1] if k + 1 < m else top)
        if columns > m:
            out[m * RUN + t] = top
    for k in range(m):
        state[k] = 0.0 if fabs(s[k]) < 1e-100 else s[k]


cdef void basis(
    const double* a, int m, double centre, double* state, const double* x, int count,
    int columns, double* out,
) noexcept nogil:
    if m == 1:
        run_basis(a, 1, centre, state, x, count, columns, out)
    elif m == 2:
        run_basis(a, 2, centre, state, x, count, columns, out)
    elif m == 3:
        run_basis(a, 3, centre, state, x, count, columns, out)
    elif m == 4:
        run_basis(a, 4, centre, state, x, count, columns, out)
    else:
        run_basis(a, m, centre, state, x, count, columns, out)


cdef bint eliminate(double* G, int n, int k, double ridge) noexcept nogil:
    """Factor the first k rows of a Gram matrix, and leave the complement in the others."""
    cdef int i, info = 0, m = n - k
    cdef double one = 1, minus = -1
    for i in range(k):
        G[i * (n + 1)] += ridge * G[i * (n + 1)] + 1e-280
    if k:
        dpotrf("L", &k, G, &n, &info)
    if k and m and not info:
        dtrsm("R", "L", "T", "N", &m, &k, &one, G, &n, G + k, &n)
        dsyrk("L", "N", &m, &k, &minus, G + k, &n, &one, G + k * (n + 1), &n)
    return info == 0


def filtered_regression(
    const double[:, ::1] signals, const double[::1] weights, edges, counts, delays,
    const double[::1] a, double centre, residuals=None,
):
    """One step of Steiglitz and McBride: fit A y = Σ Bᵢ uᵢ + constant, all filtered by 1/a.

    `signals` has the inputs and then y. Polynomial i has counts[i] coefficients after delays[i]
    samples, in descending powers of q − `centre`; so has `a`, which is padded to the highest order.
    The experiments lie between the `edges`, each with a start state of its own, and a row counts
    `weights` times. Returns the sum of squared errors with A = a and those Bᵢ end to end; and the
    Bᵢ and then the A that leave the least. `residuals` receives the first of these errors.
    """
    cdef int i, j, k, t, count, run = RUN, m = a.shape[0] - 1, inputs = signals.shape[0] - 1
    cdef int size = sum(counts) + 1, n = m + size, na = counts[inputs] - 1, nb = size - na - 1
    cdef Py_ssize_t first, last, at, shift
    cdef double unit = 1, cost, ridge = 1e-16
    cdef double[::1] powers = np.zeros(size)
    cdef double[:, ::1] rows = np.empty((n + 2, RUN)), states = np.empty((inputs + 3, m + 1))
    cdef double[:, ::1] gram = np.empty((n, n)), total = np.zeros((size, size))
    cdef double[:, ::1] kept = None if residuals is None else np.empty((n, signals.shape[1]))
    cdef double[:, :, ::1] starts = np.empty((len(edges) - 1, m, n))
    cdef double* x = &rows[n, 0]
    # The columns: the start state, a constant (a drift, to an integrator), and the signals from
    # their lowest power up.
    for e in range(len(edges) - 1):
        first, last = edges[e], edges[e + 1]
        gram[:, :] = 0
        states[:, :] = 0
        states[inputs + 1, max(m - 1, 0)] = 1
        for at in range(first, last, RUN):
            count = <int>min(RUN, last - at)
            memset(x, 0, RUN * sizeof(double))
            basis(&a[0], m, centre, &states[inputs + 1, 0], x, count, m, &rows[0, 0])
            rows[n, :] = 1
            basis(&a[0], m, centre, &states[inputs + 2, 0], x, count, 1, &rows[m, 0])
            j = m + 1
            for i in range(inputs + 1):
                k = counts[i]
                shift = at + m + 1 - k - <Py_ssize_t>delays[i]
                for t in range(count):
                    x[t] = signals[i, min(max(shift + t, first), last - 1)]
                basis(&a[0], m, centre, &states[i, 0], x, count, k, &rows[j, 0])
                j += k
            for j in range(n):
                for t in range(count):
                    rows[j, t] *= weights[at + t]
                if kept is not None:
                    kept[j, at : at + count] = rows[j, :count]
            dsyrk("L", "T", &n, &count, &unit, &rows[0, 0], &run, &unit, &gram[0, 0], &n)
        PyErr_CheckSignals()
        for i in range(size):
            powers[i] += gram[m + i, m + i]
        if not eliminate(&gram[0, 0], n, m, 1e-10):
            raise FloatingPointError("the filtered signals are not finite")
        starts[e] = gram[:m]
        for i in range(size):
            for j in range(i, size):
                total[i, j] += gram[m + i, m + j]
    # The differences just taken have lost more digits, the more the start states explain.
    for i in range(size):
        total[i, i] *= 1 + 1e-12
    cdef double[:, ::1] summed = total.copy()
    while not eliminate(&total[0, 0], size, size - 1, 1e-12):
        ridge *= 100
        if ridge > 1:
            raise FloatingPointError("the filtered signals are not finite")
        total[:, :] = summed
        for i in range(size):
            total[i, i] += ridge * powers[i]

    # With the factor U, the errors of coefficients c have the squared norm ‖U c‖².
    fits = np.zeros((2, size))
    cdef double[:, ::1] c = fits
    cdef double entry
    for j in range(na + 1):
        c[0, nb + j] = padless(a, centre, na, j)
    c[1, size - 1], cost = 1, total[size - 1, size - 1]
    for i in range(nb, size - 1):
        entry = 0
        for j in range(i, size):
            entry += total[i, j] * c[0, j]
        cost += entry * entry
    for k in range(2):
        for i in range((size - 1 if k else nb) - 1, -1, -1):
            entry = 0
            for j in range(i + 1, size):
                entry += total[i, j] * c[k, j]
            c[k, i] = -entry / total[i, i]
    if kept is not None:
        for e in range(len(edges) - 1):
            state = -np.asarray(starts[e, :, m:]).dot(fits[0])
            if m:
                solve_upper(starts[e], state)
            part = np.asarray(kept[:, edges[e] : edges[e + 1]])
            residuals[edges[e] : edges[e + 1]] = np.concatenate([state, fits[0]]).dot(part)
    order, j = [], 1
    for k in counts:
        order += range(j + k - 1, j - 1, -1)
        j += k
    fits[:, :nb] *= -1
    return cost, fits[0, order[: nb - 1]], fits[1, order]


cdef void solve_upper(double[:, ::1] U, double[::1] x) noexcept:
    cdef int m = U.shape[0], n = U.shape[1], one = 1
    dtrsv("L", "T", "N", &m, &U[0, 0], &n, &x[0], &one)


cdef double padless(const double[::1] a, double centre, int order, int power) noexcept:
    """A coefficient of a / qᵏ, which is of that `order`."""
    cdef double quotient[1024]
    cdef int i, m = a.shape[0] - 1
    for i in range(order + 1):
        quotient[i] = a[i]
    for _ in range(m - order):
        for i in range(1, order + 1):
            quotient[i] -= centre * quotient[i - 1]
    return quotient[order - power]
