# Least squares a row at a time.

from libc.math cimport sqrt


cdef inline void absorb_row(double* T, Py_ssize_t p, double* row) noexcept nogil:
    """Rotate a `row` of p + 1 entries into the triangular factor T, which is (p, p + 1)."""
    cdef Py_ssize_t j, k
    cdef double norm, c, s, x
    for j in range(p):
        if row[j] != 0:
            norm = sqrt(T[j] * T[j] + row[j] * row[j])
            c, s = T[j] / norm, row[j] / norm
            for k in range(j, p + 1):
                x = T[k]
                T[k] = c * x + s * row[k]
                row[k] = c * row[k] - s * x
        T += p + 1
