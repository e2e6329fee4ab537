# A linear filter on jets, in the transposed direct form of scipy.signal.lfilter:
#
#     y = b₀x + z₀,   zᵢ ← γzᵢ + zᵢ₊₁ + bᵢ₊₁x − aᵢ₊₁y
#
# b and a are in descending powers of q − γ. With the centre γ = 0 they are lfilter's. With γ = 1
# they are those of the δ operator, which keep their digits when the poles crowd round 1.
# The lanes obey the same recursion, driven by db·x − da·y.

cdef enum:
    IN_REGISTERS = 6  # the highest order with code of its own


cdef struct Filter:
    int order
    int stride       # of every jet below
    int source, target
    double centre
    double* b        # order + 1 jets
    double* a
    double* z        # order jets
    double* values   # scratch: a chunk of outputs
    double* work     # scratch: the state of one pass, for high orders


cdef int make_filter(
    Filter* f, Arena arena, double* b, double* a, int order, double centre, int stride, int chunk
) except -1:
    f.order, f.centre, f.stride, f.b, f.a = order, centre, stride, b, a
    f.z = arena.take(order * stride)
    f.values = arena.take(chunk)
    f.work = arena.take((order + 1) * WIDTH) if order > IN_REGISTERS else NULL
    return 0


cdef inline void filter_values(
    Filter* f, int n, double* z, const double* x, Py_ssize_t step, int count
) noexcept nogil:
    cdef int t, i
    cdef Py_ssize_t s = f.stride
    cdef double xt, head, drive, lead = f.b[0], centre = f.centre
    cdef const double* b = f.b
    cdef const double* a = f.a
    cdef double* out = f.values
    cdef double load[IN_REGISTERS]
    cdef double pole[IN_REGISTERS]
    for i in range(min(n, IN_REGISTERS)):
        pole[i] = a[(i + 1) * s]
        load[i] = b[(i + 1) * s] - pole[i] * lead
    if n:
        pole[0] -= centre
    for i in range(n):
        z[i] = f.z[i * s]
    z[n] = 0
    for t in range(count):
        xt = x[t * step]
        out[t] = lead * xt + z[0]
        # With y eliminated, only one multiplication waits for the step before.
        head = z[0]
        for i in range(min(n, IN_REGISTERS)):
            drive = load[i] * xt + centre * z[i] if i else load[i] * xt
            z[i] = (z[i + 1] + drive) - pole[i] * head
        for i in range(IN_REGISTERS, n):
            z[i] = (z[i + 1] + centre * z[i] + b[(i + 1) * s] * xt) - a[(i + 1) * s] * out[t]
    if s == 1:
        for i in range(n):
            f.z[i] = z[i]


cdef inline void filter_lanes(
    Filter* f, int n, vec* z, int lane, const double* x, Py_ssize_t x_step,
    double* y, Py_ssize_t y_step, int count, bint add,
) noexcept nogil:
    """One vector of each jet. In the first, the value rides along as a lane with no drive."""
    cdef int t, i
    cdef Py_ssize_t s = f.stride
    cdef double xt, yt, centre = f.centre
    cdef vec dx, dy
    cdef vec keep = (1.0 - ONE) if lane == 0 else (1.0 - ZERO)
    cdef const double* b = f.b
    cdef const double* a = f.a
    cdef const double* values = f.values
    cdef vec db[IN_REGISTERS + 1]
    cdef vec da[IN_REGISTERS + 1]
    cdef double b_value[IN_REGISTERS + 1]
    cdef double a_value[IN_REGISTERS + 1]
    for i in range(min(n, IN_REGISTERS) + 1):
        db[i], b_value[i] = (<vec*>(b + i * s + lane))[0] * keep, b[i * s]
        da[i], a_value[i] = (<vec*>(a + i * s + lane))[0] * keep, a[i * s]
    for i in range(n):
        z[i] = (<vec*>(f.z + i * s + lane))[0]
    z[n] = ZERO
    for t in range(count):
        xt, yt, dx = x[t * x_step], values[t], (<vec*>(x + t * x_step + lane))[0]
        dy = (b_value[0] * dx + xt * db[0]) + z[0]
        for i in range(1, min(n, IN_REGISTERS) + 1):
            z[i - 1] = (
                (b_value[i] * dx + xt * db[i] - yt * da[i] + centre * z[i - 1]) + z[i]
            ) - a_value[i] * dy
        for i in range(IN_REGISTERS + 1, n + 1):
            z[i - 1] = z[i] + centre * z[i - 1] + b[i * s] * dx - a[i * s] * dy + keep * (
                xt * (<vec*>(b + i * s + lane))[0] - yt * (<vec*>(a + i * s + lane))[0]
            )
        if add:
            dy = dy + (<vec*>(y + t * y_step + lane))[0]
        (<vec*>(y + t * y_step + lane))[0] = dy
    for i in range(n):
        (<vec*>(f.z + i * s + lane))[0] = z[i]


cdef inline void filter_order(
    Filter* f, int n, bint local, int active, const double* x, Py_ssize_t x_step,
    double* y, Py_ssize_t y_step, int count, bint add,
) noexcept nogil:
    cdef double z[IN_REGISTERS + 1]
    cdef vec dz[IN_REGISTERS + 1]
    cdef int t, i
    filter_values(f, n, &z[0] if local else f.work, x, x_step, count)
    if f.stride == 1:
        for t in range(count):
            y[t * y_step] = f.values[t] + (y[t * y_step] if add else 0.0)
    for i in range(active // WIDTH):
        filter_lanes(
            f, n, &dz[0] if local else <vec*>f.work, i * WIDTH, x, x_step, y, y_step, count, add
        )


cdef void run_filter(
    Filter* f, int active, const double* x, Py_ssize_t x_step,
    double* y, Py_ssize_t y_step, int count, bint add,
) noexcept nogil:
    """Filter the first `active` entries of `count` jets x into y, or onto y if `add`."""
    if f.order == 0:
        filter_order(f, 0, True, active, x, x_step, y, y_step, count, add)
    elif f.order == 1:
        filter_order(f, 1, True, active, x, x_step, y, y_step, count, add)
    elif f.order == 2:
        filter_order(f, 2, True, active, x, x_step, y, y_step, count, add)
    elif f.order == 3:
        filter_order(f, 3, True, active, x, x_step, y, y_step, count, add)
    elif f.order == 4:
        filter_order(f, 4, True, active, x, x_step, y, y_step, count, add)
    elif f.order == 5:
        filter_order(f, 5, True, active, x, x_step, y, y_step, count, add)
    elif f.order == 6:
        filter_order(f, 6, True, active, x, x_step, y, y_step, count, add)
    else:
        filter_order(f, f.order, False, active, x, x_step, y, y_step, count, add)
    flush(f.z, f.order * f.stride)


cdef inline void add_product(
    double* out, double factor, const double* a, const double* b, int stride
) noexcept nogil:
    """out += factor·a·b, for jets."""
    cdef int i
    out[0] += factor * a[0] * b[0]
    for i in range(1, stride):
        out[i] += factor * (a[0] * b[i] + a[i] * b[0])


cdef void equilibrate(Filter* f, const double* x, double* y) noexcept nogil:
    """Set the state that the constant input x holds, using the jet y as scratch.

    An integrator has none, and is left at zero.
    """
    cdef int i, j, s = f.stride, n = f.order, constant = n if f.centre else 0
    cdef double total = 0
    memset(f.z, 0, n * s * sizeof(double))
    for i in range(constant, n + 1):
        total += f.a[i * s]
    if fabs(total) <= (0.0 if f.centre else 1e-15):
        return
    memset(y, 0, s * sizeof(double))
    for i in range(constant, n + 1):  # y·A(1) = x·B(1)
        add_product(y, 1 / total, f.b + i * s, x, s)
    for i in range(constant, n + 1):
        for j in range(1, s):
            y[j] -= y[0] * f.a[i * s + j] / total
    for i in range(n):  # zᵢ = (1 − γ)zᵢ₋₁ + aᵢy − bᵢx
        if i and not f.centre:
            memcpy(f.z + i * s, f.z + (i - 1) * s, s * sizeof(double))
        add_product(f.z + i * s, 1, f.a + i * s, y, s)
        add_product(f.z + i * s, -1, f.b + i * s, x, s)
