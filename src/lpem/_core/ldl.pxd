# Factor the row-major n × n matrix whose lower triangle is in `a`, in place and without pivoting.
# Afterwards the lower triangle holds L, and `pivots` (n / block, block, block) holds Λ.
# Returns -1, or the index of the first block whose pivot is not positive definite.
cdef int ldl(double* a, int n, int block, double* pivots) noexcept nogil
