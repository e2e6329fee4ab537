# A compiled f or g of a StateSpace: out[i * size + m] from x[j * size + m], for `size`
# trajectories m, the inputs `u` of one sample, and the parameters `p` in the model's order.
ctypedef void (*Compiled)(
    double* out, const double* x, const double* u, const double* p, int size, void* user_data
) noexcept nogil


cdef class Callback:
    cdef Compiled compiled  # NULL for a Python function
    cdef void* user_data
    cdef readonly int nx, rows, size, samples
    cdef readonly str name
    cdef object fn, p, u, x
    cdef const double[:, ::1] inputs
    cdef double[::1] theta
    cdef double[:, ::1] x_buffer

    # out (rows, size) = fn(x (nx, size), u[t], p). Takes the GIL only for a Python function.
    cdef int call(self, double* out, const double* x, Py_ssize_t t) except -1 nogil
    cdef int interpret(self, double* out, const double* x, Py_ssize_t t) except -1
    cdef bint take(self, double* out, value) noexcept
