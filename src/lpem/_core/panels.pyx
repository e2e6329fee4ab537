"""Grids that are fine only near given points, for smoothing a nonlinearity."""

from libc.math cimport INFINITY

import numpy as np


def lattice(
    const double[::1] centres, int below, int above, double step, const double[::1] extra
):
    """The sorted union of `extra` and of step·(centre − below), ..., step·(centre + above).

    Both arrays ascend, and the centres are whole numbers.
    """
    cdef Py_ssize_t i, j = 0, count = 0
    cdef int k
    cdef double x, last = -INFINITY, reached = -INFINITY
    result = np.empty(centres.shape[0] * (below + above + 1) + extra.shape[0])
    cdef double[::1] out = result
    for i in range(centres.shape[0] + 1):
        k = above if i == centres.shape[0] else -below
        if i < centres.shape[0] and reached - centres[i] >= k:
            k = <int>min(reached - centres[i], above) + 1
        for k in range(k, above + 1):
            reached = INFINITY if i == centres.shape[0] else centres[i] + k
            x = step * reached
            while j < extra.shape[0] and extra[j] <= x:
                if extra[j] > last:
                    out[count] = last = extra[j]
                    count += 1
                j += 1
            if last < x < INFINITY:
                out[count] = last = x
                count += 1
    return result[:count]


def panels(const double[::1] edges, double widest, const double[::1] x, const double[::1] w):
    """Nodes and weights: the rule (x, w) on (0, 1) in each interval that is not over `widest`."""
    cdef Py_ssize_t i, k, count = 0
    cdef double width
    if w.shape[0] != x.shape[0]:
        raise ValueError("the rule needs one weight for each node")
    result = np.empty((2, edges.shape[0] * x.shape[0]))
    cdef double[:, ::1] out = result
    for i in range(edges.shape[0] - 1):
        width = edges[i + 1] - edges[i]
        for k in range(x.shape[0] if width <= widest else 0):
            out[0, count], out[1, count] = edges[i] + width * x[k], width * w[k]
            count += 1
    return result[0, :count], result[1, :count]
