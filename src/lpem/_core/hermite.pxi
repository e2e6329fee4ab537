# Hermite coefficients of functions under a Gaussian, by quadrature on nodes that points share.

cdef inline vec gaussian(vec z) noexcept nogil:
    """exp(−z²/2) for |z| < 16, as the 1024th power of a short series: libm has no vector exp."""
    cdef vec x = z * z * (-0.5 / 1024)
    cdef vec total = 1.0 - ZERO
    cdef int i
    for i in range(9, 1, -1):
        total = 1.0 + total * x * (1.0 / i)
    total = total * x  # exp(x) − 1, which keeps its digits through the squaring
    for i in range(10):
        total = total * (2.0 + total)
    return 1.0 + total


cdef inline double dot(const vec* a, const vec* b, int count) noexcept nogil:
    cdef vec total = ZERO
    cdef double result = 0
    cdef int i
    for i in range(count):
        total = total + a[i] * b[i]
    for i in range(WIDTH):
        result += (<double*>&total)[i]
    return result


def hermite(
    const double[::1] m, const double[::1] sigma, const Py_ssize_t[:, ::1] windows,
    const double[::1] nodes, const double[::1] weights, const double[:, ::1] samples,
    int orders, bint squares,
):
    """Coefficients h[point, k, j] = E[Fⱼ(m + σZ) Heₖ(Z)] / √k! for k < `orders`.

    `samples[j]` is Fⱼ at the `nodes`, of which `windows[point]` gives the range that matters. With
    `squares`, three more rows hold k = 0, 1, 2 for (F₀ − E F₀)(Fⱼ − E Fⱼ).
    """
    cdef Py_ssize_t p, q, start, middle, longest = 0
    cdef int i, j, k, count, vectors, functions = samples.shape[0]
    cdef double rate
    result = np.empty((m.shape[0], orders + 3 * squares, functions))
    cdef double[:, :, ::1] h = result
    for p in range(m.shape[0]):
        longest = max(longest, padded(windows[p, 1] - windows[p, 0]))
    cdef Arena arena = Arena()
    cdef vec* z = <vec*>arena.take(longest)
    cdef vec* basis = <vec*>arena.take(longest * orders)
    cdef vec* centred = <vec*>arena.take(longest)
    cdef vec* leading = <vec*>arena.take(longest)
    cdef double* roots = arena.take(orders)
    for k in range(orders):
        roots[k] = sqrt(k)
    with nogil:
        for p in range(m.shape[0]):
            start, count = windows[p, 0], windows[p, 1] - windows[p, 0]
            vectors, middle, rate = padded(count) // WIDTH, start + count // 2, 1 / sigma[p]
            z[vectors - 1] = ZERO
            basis[vectors - 1] = ZERO
            for q in range(count):
                (<double*>z)[q] = (nodes[start + q] - m[p]) * rate
                (<double*>basis)[q] = weights[start + q] * rate * 0.3989422804014327
            for i in range(vectors):
                basis[i] = basis[i] * gaussian(z[i])
                basis[vectors + i] = basis[i] * z[i]
            for k in range(2, orders):
                rate = 1 / roots[k]
                for i in range(vectors):
                    basis[k * vectors + i] = rate * (
                        z[i] * basis[(k - 1) * vectors + i]
                        - roots[k - 1] * basis[(k - 2) * vectors + i]
                    )
            for j in range(functions):
                # Taking out a typical value leaves errors relative to F's change over σ.
                centred[vectors - 1] = ZERO
                for q in range(count):
                    (<double*>centred)[q] = samples[j, start + q] - samples[j, middle]
                for k in range(orders):
                    h[p, k, j] = dot(basis + k * vectors, centred, vectors)
                if squares:
                    for i in range(vectors):
                        if j == 0:
                            leading[i] = centred[i] - h[p, 0, 0]
                        centred[i] = leading[i] * (centred[i] - h[p, 0, j])
                    for k in range(3):
                        h[p, orders + k, j] = dot(basis + k * vectors, centred, vectors)
                h[p, 0, j] += samples[j, middle]
    return result
