"""How fast a filter forgets, without finding its poles."""

from libc.math cimport exp, fabs, log
from libc.stdlib cimport free, malloc


cdef bint inside(const double[:] a, double radius, double* work) noexcept nogil:
    """Whether every root lies inside `radius`, by the Schur-Cohn recursion."""
    cdef Py_ssize_t i, m
    cdef double k, low, high, scale = 1 / a[0]
    for i in range(a.shape[0]):
        work[i] = a[i] * scale if a[i] != 0 else 0.0
        scale /= radius
    for m in range(a.shape[0] - 1, 0, -1):
        k = work[m]
        if not fabs(k) < 1:
            return False
        scale = 1 / (1 - k * k)
        for i in range(1, m // 2 + 1 if k != 0 else 0):
            low, high = work[i], work[m - i]
            work[i], work[m - i] = (low - k * high) * scale, (high - k * low) * scale
    return True


def settling_time(const double[:] a):
    """Samples until the impulse response of 1/a(q) is down to rounding; -1 if it never is."""
    cdef Py_ssize_t _, order = a.shape[0] - 1, poles = order
    cdef double middle, slow = log(1e-10), fast = log(10.0)  # brackets log(−log radius)
    while poles and a[poles] == 0:
        poles -= 1
    if poles == 0:
        return order
    cdef double* work = <double*>malloc(a.shape[0] * sizeof(double))
    if work == NULL:
        raise MemoryError
    cdef bint stable = inside(a, exp(-exp(slow)), work)
    for _ in range(9 if stable else 0):
        middle = 0.5 * (slow + fast)
        if inside(a, exp(-exp(middle)), work):
            slow = middle
        else:
            fast = middle
    free(work)
    # Repeated poles multiply the decay by a power of time; the term in `poles` allows for it.
    return order + 1 + <long long>((27 + 3 * min(poles, 8)) / exp(slow)) if stable else -1
