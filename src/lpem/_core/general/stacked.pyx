"""Linear predictors for a Σ, or an L⁻¹, that is banded in the stacked entries i = t ny + channel.

A band is stored by rows: band[i, k] belongs to entries i and i − k. Functions that can fail
return -1, or the first entry whose pivot is not positive.
"""

from cpython.exc cimport PyErr_CheckSignals

import numpy as np

cdef double SINGULAR = 1e-14  # a pivot this small beside the entry's own variance is rounding


cdef inline int _interruptible(Py_ssize_t i, Py_ssize_t work) except -1 nogil:
    """Look for Ctrl-C now and then; `work` is the operations for each i."""
    if i % (1 + 50000000 // (work + 1)) == 0:
        with gil:
            PyErr_CheckSignals()
    return 0


def factor(double[:, ::1] band, const unsigned char[::1] seen):
    """Σ's band becomes L's, with λ in column 0. Entries that are not seen explain nothing."""
    cdef Py_ssize_t n = band.shape[0], width = band.shape[1], i, k, m, reach
    cdef double[::1] cross = np.empty(width)  # cov(y_i, e_{i−k})
    cdef double total, left
    with nogil:
        for i in range(n):
            _interruptible(i, width * width)
            reach, left = min(i, width - 1), band[i, 0]
            for k in range(reach, 0, -1):
                total = 0
                if seen[i - k]:
                    total = band[i, k]
                    for m in range(k + 1, reach + 1):
                        total -= cross[m] * band[i - k, m - k]
                cross[k] = total
                band[i, k] = total / band[i - k, 0] if seen[i - k] else 0
                left -= total * band[i, k]
            if seen[i] and not left > SINGULAR * band[i, 0]:
                with gil:
                    return i
            band[i, 0] = left
    return -1


def predict_moving_average(
    const double[:, ::1] L, const unsigned char[::1] seen, const double[:, ::1] columns,
    int ny, Py_ssize_t steps, double[:, ::1] predicted, double[:, :, ::1] var,
):
    """ŷ_i = Σ L_ij e_j over samples at least `steps` old. `predicted` starts as zeros.

    `var` starts as Σ's diagonal blocks, and loses what earlier samples explain.
    """
    cdef Py_ssize_t n = L.shape[0], width = L.shape[1], lanes = columns.shape[1], i, k, c, a, b
    cdef double[:, ::1] e = np.zeros((n, lanes))
    cdef double total, term
    with nogil:
        for i in range(n):
            _interruptible(i, width * lanes)
            a = i % ny
            for c in range(lanes):
                e[i, c] = columns[i, c] if seen[i] else 0
            for k in range(1, min(i + 1, width)):
                for c in range(lanes):
                    term = L[i, k] * e[i - k, c]
                    e[i, c] -= term
                    if k > a + (steps - 1) * ny:
                        predicted[i, c] += term
            for b in range(a + 1):
                total = var[i // ny, a, b]
                for k in range(a + 1, min(i + 1, width)):
                    total -= L[i, k] * L[i - a + b, k - a + b] * L[i - k, 0]
                var[i // ny, a, b] = var[i // ny, b, a] = total


def regress(double[:, ::1] band):
    """Regress each entry on those in its band: y_i = Σ band[i, k] y_{i−k} + e_i, λ = band[i, 0].

    This is Levinson's recursion for a covariance that varies with time. The forward error of
    order k at i and the backward one at i − 1 give both errors of order k + 1 at i.
    """
    cdef Py_ssize_t n = band.shape[0], width = band.shape[1], i, k, j, reach
    # back[i % 2, k, j] is the weight of y_{i−j} in the backward error of order k.
    cdef double[:, :, ::1] back = np.zeros((2, width, width))
    cdef double[:, ::1] back_var = np.empty((2, width))
    cdef double[::1] forward = np.empty(width)
    cdef double var, cross, ahead, behind
    cdef double* old
    cdef double* new
    cdef int now
    with nogil:
        for i in range(n):
            _interruptible(i, width * width)
            now, reach, var = i % 2, min(i, width - 1), band[i, 0]
            forward[0], back[now, 0, 0], back_var[now, 0] = 1, 1, var
            for k in range(1, reach + 1):
                old, new, cross = &back[1 - now, k - 1, 0], &back[now, k, 0], 0
                for j in range(k):
                    cross += old[j] * band[i, j + 1]
                ahead, behind = cross / back_var[1 - now, k - 1], cross / var
                forward[k], new[0] = 0, -behind
                for j in range(1, k + 1):
                    new[j] = old[j - 1] - behind * forward[j]
                    forward[j] -= ahead * old[j - 1]
                var -= ahead * cross
                back_var[now, k] = back_var[1 - now, k - 1] - behind * cross
            if not var > SINGULAR * band[i, 0]:
                with gil:
                    return i
            band[i, 0] = var
            for k in range(1, width):
                band[i, k] = -forward[k] if k <= reach else 0
    return -1


def predict_autoregressive(
    const double[:, ::1] A, const unsigned char[::1] seen, const double[:, ::1] columns,
    int ny, Py_ssize_t steps, double[:, ::1] predicted, double[:, :, ::1] var,
):
    """The Kalman filter for the recursion that `regress` found. `predicted` starts as zeros.

    Its state is the entries in the band, of which only those not seen have a covariance P.
    """
    cdef Py_ssize_t n = A.shape[0], width = A.shape[1], lanes = columns.shape[1]
    cdef Py_ssize_t ring = width + ny, t, first, i, j, k, c, a, b, count = 0, kept, target
    cdef double[:, ::1] estimate = np.zeros((n, lanes)), P = np.zeros((ring, ring))
    cdef double[:, ::1] ahead = np.zeros((n if steps > 1 else 1, lanes))
    # The uncertain entries, oldest first, and their rows in P.
    cdef Py_ssize_t[::1] entry = np.empty(ring, np.intp), slot = np.empty(ring, np.intp)
    cdef double total, own, gain
    with nogil:
        for t in range(n // ny):
            _interruptible(t, ring * ny * (ring + steps * lanes))
            first, kept = t * ny, 0
            for a in range(count):
                if not seen[entry[a]] and entry[a] > first - width:
                    entry[kept], slot[kept] = entry[a], slot[a]
                    kept += 1
            count = kept
            for i in range(first, first + ny):
                _recur(A, estimate, i)
                # P_ij = Σ A_ik P_{i−k, j},  P_ii = λ + Σ A_ik P_{i, i−k}
                k, own = i % ring, A[i, 0]
                for a in range(count):
                    total = 0
                    for b in range(count):
                        if i - entry[b] < width:
                            total += A[i, i - entry[b]] * P[slot[a], slot[b]]
                    P[k, slot[a]] = P[slot[a], k] = total
                    if i - entry[a] < width:
                        own += A[i, i - entry[a]] * total
                P[k, k], entry[count], slot[count] = own, i, k
                count += 1
            for a in range(ny):
                for b in range(ny):
                    var[t, a, b] = P[slot[kept + a], slot[kept + b]]
            target = (t + steps - 1) * ny
            if steps == 1:
                _copy(estimate, predicted, first, first + ny)
            elif target < n:
                _copy(estimate, ahead, max(first - width, 0), first + ny)
                for i in range(first + ny, target + ny):
                    _recur(A, ahead, i)
                _copy(ahead, predicted, target, target + ny)
            for i in range(first, first + ny):
                if not seen[i]:
                    continue
                k = slot[kept + i - first]
                for a in range(count):
                    j = entry[a]
                    if j <= i and seen[j]:
                        continue
                    gain = P[slot[a], k] / P[k, k]
                    for c in range(lanes):
                        estimate[j, c] += gain * (columns[i, c] - estimate[i, c])
                    for b in range(count):
                        if slot[b] != k:
                            P[slot[a], slot[b]] -= gain * P[k, slot[b]]
                _copy(columns, estimate, i, i + 1)


cdef inline void _recur(const double[:, ::1] A, double[:, ::1] y, Py_ssize_t i) noexcept nogil:
    cdef Py_ssize_t k, c
    cdef double total
    for c in range(y.shape[1]):
        total = 0
        for k in range(min(i, A.shape[1] - 1), 0, -1):
            total += A[i, k] * y[i - k, c]
        y[i, c] = total


cdef inline void _copy(
    const double[:, ::1] source, double[:, ::1] to, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef Py_ssize_t i, c
    for i in range(first, last):
        for c in range(to.shape[1]):
            to[i, c] = source[i, c]
