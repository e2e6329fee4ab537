cdef class Stream:
    # The numbers of inputs and outputs.
    cdef readonly int nu, ny

    # Take the next n samples: u is n × nu and y is n × ny, in C order, with NaN for a missing
    # output. Gives the mean (n × ny), the one-step prediction (n × ny) and the covariance of its
    # error (n × ny × ny); the innovation is y − predicted. Unless `keep`, the samples are forgotten
    # again. After an error the stream is spent.
    cdef int run(
        self, const double* u, const double* y, Py_ssize_t n,
        double* mean, double* predicted, double* var, bint keep,
    ) except -1 nogil
