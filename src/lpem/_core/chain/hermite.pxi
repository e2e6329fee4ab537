# Hermite coefficients of functions under a Gaussian, by quadrature on nodes that points share.

cdef inline vec gaussian(vec z) noexcept nogil:
    """exp(−z²/2) for |z| < 16, as the 1024th power of a short series: libm has no vector exp."""
    cdef vec x = z * z * (-0.5 / 1024)
    cdef vec square = x * x
    cdef int _
    # exp(x) − 1, which keeps its digits through the squaring
    cdef vec total = (x + square * (1.0 / 2 + x * (1.0 / 6))) + square * square * (
        (1.0 / 24 + x * (1.0 / 120)) + square * (1.0 / 720 + x * (1.0 / 5040))
        + square * square * (1.0 / 40320 + x * (1.0 / 362880))
    )
    for _ in range(10):
        total = total * (2.0 + total)
    return 1.0 + total


cdef inline double dot(const vec* a, const vec* b, int count) noexcept nogil:
    cdef vec total = ZERO
    cdef double result = 0
    cdef int i
    for i in range(count):
        total = total + a[i] * b[i]
    for i in range(WIDTH // 2):
        result += (<double*>&total)[i] + (<double*>&total)[i + WIDTH // 2]
    return result


cdef inline Py_ssize_t first_from(const double[::1] nodes, double x) noexcept nogil:
    cdef Py_ssize_t half, low = 0, count = nodes.shape[0]
    while count > 1:
        half = count // 2
        low, count = low + half * (nodes[low + half - 1] < x), count - half
    return low + 1 if count > 0 and nodes[low] < x else low


cdef inline void centre(vec* out, const double* x, int count, double level) noexcept nogil:
    """out = x − level, and zero in the rest of its last vector."""
    cdef int q
    out[(count - 1) // WIDTH] = ZERO
    for q in range(count // WIDTH):
        out[q] = (<const vec*>x)[q] - level
    for q in range(count // WIDTH * WIDTH, count):
        (<double*>out)[q] = x[q] - level


cdef void mehler(
    const double* h, int functions, int terms, bint rest, double sigma, double scale,
    const double* roots, double* out,
) noexcept nogil:
    """One point of `smoothed`, from h[k][j] = E[Fⱼ(m + σZ) Heₖ(Z)] / √k! for k < `terms` + 2.

    With `rest`, three more rows hold k = 0, 1, 2 for (F₀ − E F₀)(Fⱼ − E Fⱼ).
    """
    cdef int j, k, n = functions
    cdef double by_s, by_m, lead, ratio = 1, rate = 1 / sigma
    cdef const double* square = h + (terms + 2) * n
    cdef double* left = out + terms * (n + 2)
    if rest:  # var f − Σ hₖ²
        for j in range(n):
            left[j] = (2 if j else 1) * square[j]
        left[n], left[n + 1] = M_SQRT1_2 * square[2 * n] * rate * rate, square[n] * rate
    for k in range(terms):
        by_s = 0.5 * roots[k + 1] * roots[k + 2] * h[(k + 2) * n] * rate * rate
        by_m, lead = roots[k + 1] * h[(k + 1) * n] * rate, h[k * n]
        for j in range(n):
            out[j] = ratio * h[k * n + j]
        out[n], out[n + 1] = ratio * by_s, ratio * by_m
        if rest and k:
            for j in range(n):
                left[j] -= (2 if j else 1) * lead * h[k * n + j]
            left[n] -= lead * (2 * by_s + k * lead * rate * rate)  # hₖ also has the factor σᵏ
            left[n + 1] -= 2 * lead * by_m
        out, ratio = out + n + 2, ratio * scale * rate


def smoothed(
    const double[::1] m, const double[:] sigma, double reach, const double[::1] nodes,
    const double[::1] weights, const double[:, ::1] samples, int terms, bint rest, double scale,
):
    """Mehler's coefficients gₖ for k < `terms` at each (m, σ), then with `rest` the variance left.

    `samples` holds f at the ascending `nodes`, then its derivative by each coefficient. The last
    axis of the result has those too, and then the derivatives by σ² and by m. Only nodes within
    `reach` σ count; FloatingPointError says that a point has none.
    """
    cdef Py_ssize_t p, start, longest = 0, points = m.shape[0]
    cdef int i, j, k, count, vectors, functions = samples.shape[0], orders = terms + 2
    cdef double rate, level
    if not (
        sigma.shape[0] == points and nodes.shape[0] == weights.shape[0] == samples.shape[1]
        and min(functions, terms) > 0
    ):
        raise ValueError("the points, nodes and samples do not fit together")
    result = np.empty((points, terms + rest, functions + 2))
    cdef double[:, :, ::1] out = result
    cdef Arena arena = Arena()
    cdef int* windows = arena.take_ints(2 * points)
    for p in range(points):
        start = windows[2 * p] = first_from(nodes, m[p] - reach * sigma[p])
        count = windows[2 * p + 1] = first_from(nodes, m[p] + reach * sigma[p]) - start
        if count <= 0:
            raise FloatingPointError(f"no node is within reach of {m[p]}")
        longest = max(longest, padded(count))
    cdef vec* z = <vec*>arena.take(longest)
    cdef vec* basis = <vec*>arena.take(longest * orders)
    cdef vec* centred = <vec*>arena.take(longest)
    cdef vec* leading = <vec*>arena.take(longest)
    cdef double* roots = arena.take(2 * orders)  # √k, and then 1 / √k
    cdef double* h = arena.take((orders + 3) * functions)
    for k in range(1, orders):
        roots[k], roots[orders + k] = sqrt(k), 1 / sqrt(k)
    with nogil:
        for p in range(points):
            start, count, rate = windows[2 * p], windows[2 * p + 1], 1 / sigma[p]
            vectors = padded(count) // WIDTH
            centre(z, &nodes[start], count, m[p])
            centre(basis, &weights[start], count, 0)
            for i in range(vectors):
                z[i] = z[i] * rate
                basis[i] = basis[i] * (rate * 0.3989422804014327) * gaussian(z[i])
                basis[vectors + i] = basis[i] * z[i]
            for k in range(2, orders):
                rate, level = roots[orders + k], roots[k - 1]
                for i in range(vectors):
                    basis[k * vectors + i] = rate * (
                        z[i] * basis[(k - 1) * vectors + i] - level * basis[(k - 2) * vectors + i]
                    )
            for j in range(functions):
                # Taking out a typical value leaves errors relative to F's change over σ.
                level = samples[j, start + count // 2]
                centre(centred, &samples[j, start], count, level)
                for k in range(terms if j else orders):
                    h[k * functions + j] = dot(basis + k * vectors, centred, vectors)
                if rest:
                    for i in range(vectors):
                        if j == 0:
                            leading[i] = centred[i] - h[0]
                        centred[i] = leading[i] * (centred[i] - h[j])
                    for k in range(1 if j else 3):
                        h[(orders + k) * functions + j] = dot(basis + k * vectors, centred, vectors)
                h[j] += level
            mehler(h, functions, terms, rest, sigma[p], scale, roots, &out[p, 0, 0])
    return result
