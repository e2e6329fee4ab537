"""A user's f or g, Python or compiled, behind one call that kernels can make without the GIL."""

from cpython.buffer cimport (
    PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.pycapsule cimport PyCapsule_GetContext, PyCapsule_GetName, PyCapsule_GetPointer
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

import numpy as np

from lpem.errors import Infeasible

cdef object ndarray = np.ndarray
cdef object float64 = np.dtype(float)


cdef bint _copy(double* out, value, int rows, int size) noexcept:
    """Copy `value` if it is a C-ordered float64 array of shape (rows, size), or a lone row."""
    cdef Py_buffer view
    if type(value) is not ndarray or value.dtype is not float64:
        return False
    PyObject_GetBuffer(value, &view, PyBUF_STRIDES)
    cdef bint fits = (
        0 < view.ndim <= 2 and view.shape[view.ndim - 1] == size
        and view.len == 8 * rows * size and PyBuffer_IsContiguous(&view, b"C")
    )
    if fits:
        memcpy(out, view.buf, view.len)
    PyBuffer_Release(&view)
    return fits


cdef class Callback:
    """`fn` bound to a record's inputs `u` and the values `p`. It serves one thread at a time."""

    def __init__(self, fn, str name, int nx, int rows, int size, u, dict p):
        self.fn, self.name, self.nx, self.rows, self.size, self.p = fn, name, nx, rows, size, p
        self.samples, self.inputs, self.u = len(u), u, u.view()
        self.u.flags.writeable = False
        if isinstance(fn, tuple):
            # A LowLevelCallable is a tuple that starts with a capsule, as SciPy's C code reads it.
            capsule = tuple.__getitem__(fn, 0)
            self.compiled = <Compiled>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))
            self.user_data = PyCapsule_GetContext(capsule)
            self.theta = np.array([*p.values(), 0.0])
        else:
            self.x_buffer = self.x = np.empty((nx, size))

    cdef int call(self, double* out, const double* x, Py_ssize_t t) except -1 nogil:
        cdef const double* u = NULL
        cdef int64_t last
        cdef int row
        if self.compiled == NULL:
            with gil:
                return self.interpret(out, x, t)
        if self.inputs.shape[1]:
            u = &self.inputs[t, 0]
        # A function that fails cannot raise. All bits set is a NaN that no arithmetic gives.
        memset(out, 0xFF, sizeof(double) * self.rows * self.size)
        self.compiled(out, x, u, &self.theta[0], self.size, self.user_data)
        for row in range(self.rows):
            memcpy(&last, out + (row + 1) * self.size - 1, sizeof(double))
            if last == -1:
                with gil:
                    raise Infeasible(f"{self.name} left row {row} unwritten at sample {t}")
        return 0

    cdef int interpret(self, double* out, const double* x, Py_ssize_t t) except -1:
        # fn gets a copy of x, which it is free to overwrite.
        memcpy(&self.x_buffer[0, 0], x, sizeof(double) * self.nx * self.size)
        try:
            value = self.fn(self.x, self.u[t], self.p)
        except Exception as error:
            error.add_note(
                f"in {self.name}(x, u, p) at sample {t}: x has shape {self.x.shape}, a row for each"
                f" row of Q; u has shape {self.u.shape[1:]}; p has the names {list(self.p)}"
            )
            if isinstance(error, (ArithmeticError, ValueError)):
                raise Infeasible(f"{self.name} raised {error!r} at sample {t}") from error
            raise
        if not self.take(out, value):
            self.take(out, self._converted(value, t))
        return 0

    cdef bint take(self, double* out, value) noexcept:
        """Copy `value` if it is whole rows of float64, as it nearly always is."""
        cdef int i
        if type(value) is not list and type(value) is not tuple:
            return _copy(out, value, self.rows, self.size)
        if len(value) != self.rows:
            return False
        for i in range(self.rows):
            if not _copy(out + i * self.size, value[i], 1, self.size):
                return False
        return True

    def _converted(self, value, t):
        """Take a list of rows, of which some may be constants, or a lone row."""
        listed, out = isinstance(value, (list, tuple)), np.empty((self.rows, self.size))
        if not listed:
            value = np.asarray(value)
        rows = value if listed or value.ndim > 1 else (value,)
        if len(rows) == self.rows:
            for i, row in enumerate(rows):
                row = np.asarray(row)
                whole = row.shape in ((self.size,), (1, self.size))
                if row.dtype.kind not in "biuf" or not (whole or listed and row.size == 1):
                    break
                out[i] = row
            else:
                return out
        if listed:
            found = f"a list with the shapes {[np.shape(row) for row in value[:8]]}"
        else:
            found = f"shape {value.shape} of {value.dtype}"
        raise ValueError(
            f"{self.name} returned {found} at sample {t}; it must return real numbers of shape "
            f"{out.shape}: a row for each row of {'Q' if self.name == 'f' else 'R'}, and a "
            "column for each column of x"
        )

    def __call__(self, const double[:, ::1] x, Py_ssize_t t):
        """fn(x, u[t], p) as a new array. From then on, `size` is that of this x."""
        if x.shape[0] != self.nx or not x.shape[1] or not 0 <= t < self.samples:
            raise ValueError(f"x must have {self.nx} rows and t must be a sample")
        if x.shape[1] != self.size:
            self.size = x.shape[1]
            self.x_buffer = self.x = np.empty((self.nx, self.size))
        result = np.empty((self.rows, self.size))
        cdef double[:, ::1] out = result
        self.call(&out[0, 0], &x[0, 0], t)
        return result
