# The curvature that JᵀJ leaves out. Where residuals are large, as under a wrong model, it is what
# makes Gauss-Newton converge only linearly. Past steps measure it, and BFGS updates add it.
#
# A factor [T t] stands for ‖t + T δ‖²: half its gradient is Tᵀt, and half its Hessian TᵀT.

from scipy.linalg.cython_blas cimport dsymv, dsyr, dtrmm, dtrmv, dtrsv


cdef object unexplained_change(
    const double[:, :] before, const double[:, :] after, const double[::1] step
):
    """[step, the change of the gradient over it less what TᵀT at both ends accounts for]."""
    cdef Py_ssize_t i, j, n = step.shape[0]
    cdef double first, last
    result = np.zeros((2, n))
    cdef double[:, ::1] pair = result
    for i in range(n):
        first, last, pair[0, i] = before[i, n], after[i, n], step[i]
        for j in range(i, n):
            first, last = first + before[i, j] * step[j] / 2, last - after[i, j] * step[j] / 2
        for j in range(i, n):
            pair[1, j] += after[i, j] * last - before[i, j] * first
    return result


cdef object with_curvature(factor, list pairs):
    """`factor` with the same gradient, and the curvature that the `pairs` have shown."""
    cdef int i, n = len(factor), width = n + 1, one = 1
    cdef double unit = 1, zero = 0, held, seen, share
    cdef const double[:, ::1] pair
    result = factor.copy()
    cdef double[:, ::1] T = result, B = np.eye(n), work = np.empty((3, n))
    cdef double* s = &work[0, 0]
    cdef double* y = &work[1, 0]
    cdef double* Bs = &work[2, 0]
    for pair in pairs:  # in coordinates in which TᵀT is the identity
        work[:2] = pair
        dtrmv("L", "T", "N", &n, &T[0, 0], &width, s, &one)
        dtrsv("L", "N", "N", &n, &T[0, 0], &width, y, &one)
        dsymv("L", &n, &unit, &B[0, 0], &n, s, &one, &zero, Bs, &one)
        held = seen = 0
        for i in range(n):
            y[i] += s[i]
            held, seen = held + s[i] * Bs[i], seen + s[i] * y[i]
        if not held > 0:
            continue
        if seen < 0.2 * held:  # Powell's damping keeps B positive definite
            share, seen = 0.8 * held / (held - seen), 0.2 * held
            for i in range(n):
                y[i] = share * y[i] + (1 - share) * Bs[i]
        held, seen = -1 / held, 1 / seen
        dsyr("L", &n, &held, Bs, &one, &B[0, 0], &n)
        dsyr("L", &n, &seen, y, &one, &B[0, 0], &n)
    if not cholesky(&B[0, 0], n, n):
        return factor
    dtrmm("R", "L", "N", "N", &n, &n, &unit, &B[0, 0], &n, &T[0, 0], &width)
    dtrsv("L", "N", "N", &n, &B[0, 0], &n, &T[0, n], &width)
    return result


cdef double promised(const double[:, :] T, const double[::1] step) noexcept:
    """‖t‖² − ‖t + T step‖²."""
    cdef Py_ssize_t i, j, n = step.shape[0]
    cdef double moved, total = 0
    for i in range(n):
        moved = 0
        for j in range(i, n):
            moved += T[i, j] * step[j]
        total -= moved * (2 * T[i, n] + moved)
    return total
