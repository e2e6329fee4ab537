"""The chain kernels' linear filter, on whole signals."""

include "vector.pxi"
include "filter.pxi"

cdef enum:
    RUN = 256


def add_filtered(
    const double[:] b, const double[:] a, const double[:] x, double[:] out, Py_ssize_t delay=0
):
    """out += q^−delay b/a x, from rest. The two signals end together, and may differ in length."""
    cdef int i, count, order = max(b.shape[0], a.shape[0]) - 1
    cdef Py_ssize_t t = 0, end = x.shape[0] - delay, shift = out.shape[0] - end
    cdef Py_ssize_t x_step = x.strides[0] // 8, out_step = out.strides[0] // 8
    if not (b.shape[0] and a.shape[0] and a[0] != 0) or delay < 0:
        raise ValueError("a filter needs a numerator, a[0] other than zero and no negative delay")
    cdef Arena arena = Arena()
    cdef double* terms = arena.take(2 * order + 2)
    cdef double* unwanted = arena.take(RUN)
    cdef Filter f
    for i in range(b.shape[0]):
        terms[i] = b[i] / a[0]
    for i in range(a.shape[0]):
        terms[order + 1 + i] = a[i] / a[0]
    make_filter(&f, arena, terms, terms + order + 1, order, 1, RUN)
    with nogil:
        while t < end:
            if t + shift < 0:
                count = <int>min(RUN, -shift - t)
                run_filter(&f, 1, &x[t], x_step, unwanted, 1, count, False)
            else:
                count = <int>min(RUN, end - t)
                run_filter(&f, 1, &x[t], x_step, &out[t + shift], out_step, count, True)
            t += count


def filtered(b, a, x):
    """`scipy.signal.lfilter(b, a, x, axis=0)`, whose import takes longer than most fits."""
    b, a = np.array(b, float, ndmin=1), np.array(a, float, ndmin=1)
    x = np.require(x, float, "A")
    out = np.zeros(x.shape)
    if x.size:
        for column, target in zip(x.reshape(len(x), -1).T, out.reshape(len(x), -1).T):
            add_filtered(b, a, column, target)
    return out
