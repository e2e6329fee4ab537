"""The C-level face of a running predictor, the same for every instruction set."""

import numpy as np


cdef class Stream:
    """The moment and innovation kernels of one model on one growing record. See stream.pxd."""

    cdef int run(
        self, const double* u, const double* y, Py_ssize_t n,
        double* mean, double* predicted, double* var, bint keep,
    ) except -1 nogil:
        with gil:
            raise TypeError("a Stream comes from lpem.stream_kernel(model)")

    def __call__(self, const double[:, ::1] u, const double[:, ::1] y, bint keep=True):
        """(mean, predicted, var) of `run`."""
        cdef Py_ssize_t n = y.shape[0]
        if n == 0 or (u.shape[0], u.shape[1], y.shape[1]) != (n, self.nu, self.ny):
            raise ValueError(f"u must have shape (n, {self.nu}) and y (n, {self.ny}), with n > 0")
        result = np.empty((n, self.ny)), np.empty((n, self.ny)), np.empty((n, self.ny, self.ny))
        cdef double[:, ::1] mean = result[0], predicted = result[1]
        cdef double[:, :, ::1] var = result[2]
        with nogil:
            self.run(
                &u[0, 0] if self.nu else NULL, &y[0, 0], n,
                &mean[0, 0], &predicted[0, 0], &var[0, 0, 0], keep,
            )
        return result

    def step(self, double u, double y):
        """(predicted, var) of `run` for one sample of one input and one output."""
        cdef double mean, predicted, var
        if self.nu != 1 or self.ny != 1:
            raise ValueError(f"the model has {self.nu} inputs and {self.ny} outputs")
        self.run(&u, &y, 1, &mean, &predicted, &var, True)
        return predicted, var
