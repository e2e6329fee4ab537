"""A fault monitor on lpem's kernels, with no Python in its loop."""

from lpem.kernels cimport Stream, ldl


def first_alarm(Stream stream, const double[::1] u, const double[::1] y, double limit):
    """The first sample whose innovation exceeds `limit` standard deviations, or -1."""
    cdef Py_ssize_t t, alarm = -1
    cdef double mean, predicted, var
    if stream.nu != 1 or stream.ny != 1 or len(u) != len(y):
        raise ValueError("the monitor takes one input and one output of equal length")
    with nogil:
        for t in range(u.shape[0]):
            stream.run(&u[t], &y[t], 1, &mean, &predicted, &var, True)
            if (y[t] - predicted) ** 2 > limit * limit * var:
                alarm = t
                break
    return alarm


def pivots(double[:, ::1] sigma, double[::1] out):
    """Overwrite `sigma` with L and `out` with Λ. Returns -1, or the first bad sample."""
    if not 0 < sigma.shape[0] == sigma.shape[1] == out.shape[0]:
        raise ValueError("sigma must be square, with one row for each entry of out")
    cdef int failed
    with nogil:
        failed = ldl(&sigma[0, 0], sigma.shape[0], 1, &out[0])
    return failed
