"""The chain kernels' linear filter, on whole signals."""

include "../vector.pxi"
include "../filter.pxi"

cdef enum:
    RUN = 256


cdef int load(
    Filter* f, Arena arena, const double[:] b, const double[:] a, double centre
) except -1:
    cdef int i, order = max(b.shape[0], a.shape[0]) - 1
    if not (b.shape[0] and a.shape[0] and a[0] != 0):
        raise ValueError("a filter needs a numerator, and a[0] other than zero")
    cdef double* terms = arena.take(2 * order + 2)
    for i in range(b.shape[0]):
        terms[i] = b[i] / a[0]
    for i in range(a.shape[0]):
        terms[order + 1 + i] = a[i] / a[0]
    return make_filter(f, arena, terms, terms + order + 1, order, centre, 1, RUN)


def add_filtered(
    const double[:] b, const double[:] a, const double[:] x, double[:] out, size_t delay=0,
    double centre=0,
):
    """out += q^−delay b/a x, from rest. The two signals end together, and may differ in length."""
    cdef int count
    cdef Py_ssize_t t = 0, end = x.shape[0] - <Py_ssize_t>delay, shift = out.shape[0] - end
    cdef Py_ssize_t x_step = x.strides[0] // 8, out_step = out.strides[0] // 8
    cdef Arena arena = Arena()
    cdef double* unwanted = arena.take(RUN)
    cdef Filter f
    load(&f, arena, b, a, centre)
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


def held_state(const double[:] b, const double[:] a, double centre):
    """The state that a constant input of 1 holds; zero for an integrator."""
    cdef Arena arena = Arena()
    cdef double one = 1, scratch
    cdef Filter f
    load(&f, arena, b, a, centre)
    equilibrate(&f, &one, &scratch)
    return export(f.z, f.order, 1, 0)[:, 0]


def state_covariance(
    const double[:] b, const double[:] a, double centre, const double[:] x, double level,
    Py_ssize_t span,
):
    """The mean square of the state that x − `level` drives, from rest every `span` samples."""
    cdef Arena arena = Arena()
    cdef Filter f
    load(&f, arena, b, a, centre)
    cdef Py_ssize_t i, j, t = 0, since = 0, n = f.order, looks = 0
    cdef int count, step = <int>max(min(x.shape[0] // (32 + 4 * n), span // 8), 1)
    cdef double* run = arena.take(2 * RUN)
    result = np.zeros((n, n))
    cdef double[:, ::1] out = result
    with nogil:
        while t < x.shape[0]:
            # Uneven steps, or a periodic input could show the same state at every look.
            count = <int>min(1 + looks * 37 % (2 * step), RUN, x.shape[0] - t)
            for i in range(count):
                run[i] = x[t + i] - level
            run_filter(&f, 1, run, 1, run + RUN, 1, count, False)
            t, since, looks = t + count, since + count, looks + 1
            for i in range(n):
                for j in range(n):
                    out[i, j] += (f.z[i] * f.z[j] - out[i, j]) / looks
            if since >= span:
                since = 0
                memset(f.z, 0, n * sizeof(double))
    return result
