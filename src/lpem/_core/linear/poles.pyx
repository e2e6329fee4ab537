"""How fast a filter forgets, without finding its poles.

A denominator is in descending powers of q − `centre`, as in filter.pxi.
"""

from libc.math cimport INFINITY, exp, expm1, fabs, log

cdef enum:
    LONGEST = 1024  # coefficients


cdef bint inside(const double[:] a, double rate, double* work) noexcept nogil:
    """Whether every root is smaller than exp(−rate), by the Schur-Cohn recursion."""
    cdef Py_ssize_t i, m
    cdef double k, low, high, scale = 1 / a[0], factor = exp(rate)
    for i in range(a.shape[0]):
        work[i] = a[i] * scale if a[i] != 0 else 0.0
        scale *= factor
    for m in range(a.shape[0] - 1, 0, -1):
        k = work[m]
        if not fabs(k) < 1:
            return False
        scale = 1 / (1 - k * k)
        for i in range(1, m // 2 + 1 if k != 0 else 0):
            low, high = work[i], work[m - i]
            work[i], work[m - i] = (low - k * high) * scale, (high - k * low) * scale
    return True


cdef bint inside_by_routh(const double[:] a, double rate, double* p) noexcept nogil:
    """The same for powers of δ = q − 1. With q = r (1 + s)/(1 − s), s must lie in the left half."""
    cdef Py_ssize_t i, k, n = a.shape[0] - 1
    cdef double low = expm1(-rate), high = low + 2, ratio
    cdef double* power = p + n + 2  # (1 − s)ᵏ
    p[0], power[0] = a[0], 1
    for k in range(1, n + 1):  # Horner's rule in δ = (low + high s)/(1 − s), ascending in s
        p[k] = power[k] = 0
        for i in range(k, -1, -1):
            power[i] -= power[i - 1] if i else 0.0
            p[i] = low * p[i] + (high * p[i - 1] if i else 0.0) + a[k] * power[i]
    p[n + 1] = 0
    for k in range(n):
        if not p[k] * p[k + 1] > 0:
            return False
        ratio = p[k] / p[k + 1]
        for i in range(k + 2, n + 1, 2):
            p[i] -= ratio * p[i + 1]
    return True


cpdef double decay_rate(const double[:] a, double centre=0) except? -1:
    """−log of the largest pole's size, rounded down by up to 5 %.

    It is 0 within 1e-10 of the unit circle, and −inf if a coefficient is not finite.
    """
    cdef Py_ssize_t _
    cdef double middle, sign = 1, low = log(1e-10), high = log(10.0)  # bracket log |rate|
    cdef double work[2 * LONGEST + 4]
    cdef bint (*test)(const double[:], double, double*) noexcept nogil
    if a.shape[0] > LONGEST:
        raise ValueError(f"a denominator has at most {LONGEST} coefficients")
    test = inside_by_routh if centre else inside
    if not test(a, exp(low), work):
        if test(a, -exp(low), work):
            return 0
        if not test(a, -exp(high), work):
            return -INFINITY
        sign, low, high = -1, high, low
    for _ in range(9):
        middle = 0.5 * (low + high)
        if test(a, sign * exp(middle), work):
            low = middle
        else:
            high = middle
    return sign * exp(low)


cpdef long long settling_time(const double[:] a, double centre=0) except -2:
    """Samples until the impulse response of 1/a is down to rounding; −1 if it never is."""
    cdef Py_ssize_t order = a.shape[0] - 1, poles = order
    while poles and not centre and a[poles] == 0:
        poles -= 1
    if poles == 0:
        return order
    cdef double rate = decay_rate(a[: poles + 1], centre)
    # Repeated poles multiply the decay by a power of time; the term in `poles` allows for it.
    return order + 1 + <long long>((27 + 3 * min(poles, 8)) / rate) if rate > 0 else -1
