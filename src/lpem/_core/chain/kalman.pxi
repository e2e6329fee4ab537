# The Kalman filter of a System. Its innovations and their variances are e and Λ of Σ = L Λ Lᵀ.
#
# One step is a congruence, Z = M P Mᵀ + Q, the joint covariance of [y; x'], and one LDLᵀ pivot for
# each observed channel. What is left of Z is the next P.
#
# Covariances are `number`s and the filtered signals are `column`s. (dual, dual) gives the exact
# derivatives of e and λ; (double, vector) whitens several signals with fixed gains.

cdef extern from *:
    """
    /* GCC would load as vectors what it has just stored as numbers, and each such load stalls. */
    struct lpem_kalman;
    struct lpem_chunk;
    #if defined(__GNUC__) && !defined(__clang__)
    __attribute__((optimize("no-tree-vectorize")))
    #endif
    static int lpem_filter_chunk(struct lpem_kalman*, struct lpem_chunk*);
    """

ctypedef fused column:
    double
    vec

cdef enum:
    SMALL = 5  # up to this many states, one y, one w and no window: code of fixed size


cdef struct Kalman "lpem_kalman":
    System system
    Window window
    Group group
    int states        # the system's r, then the window's
    int signals       # how many `column`s are filtered
    double* x         # [signal][states]
    double* next      # rows
    double* W
    double* diagonal  # of P, a step earlier
    double* gains     # [channel][ld]
    double* prior     # [channel][channel]: the block of Λ
    # A system without w has constant gains once P has converged.
    Py_ssize_t calm, steady_at
    # Extra states that are propagated but never corrected: [y; states][passive].
    int passive
    double* kept
    # For predictions further `ahead`, they are a ring of the last filtered states of each column.
    int ahead, columns, slot


cdef struct Chunk "lpem_chunk":
    int count
    bint sequential
    bint predictions      # whether `e` receives the predictions in place of the errors
    const double* g       # jets, `g_step` apart in time
    Py_ssize_t g_step
    int g_stride
    const char* seen      # [time][channel]
    const double* residual
    double* e
    int stride            # of `residual` and `e`; the jets in `var` are `g_stride` long
    double* var
    double* blocks        # [time][channel][channel], or NULL


cdef inline column times(number a, column x) noexcept nogil:
    if number is double:
        return a * x
    elif column is double:
        return 0  # never called: derivatives of the gains need lanes in the signal
    else:
        return mul[vec](a, x)


cdef inline column row_times(
    System* s, int n, int i, column* x, Py_ssize_t step, number one, column unit
) noexcept nogil:
    """Row i of M times x. n ≥ 0 is the number of states of a small system."""
    cdef number* row = <number*>s.M + i * (s.ld if n < 0 else leading(n + 1, one))
    cdef column even = 0.0 * unit, odd
    cdef int k
    if n < 0:
        for k in range(s.starts[i], s.starts[i + 1]):
            even += times(row[s.used[k]], x[s.used[k] * step])
    if n <= 0:
        return even
    if 0 < i <= s.decoupled:
        return times(row[i - 1], x[(i - 1) * step])
    if number is vec and column is vec:  # the two halves of the product rule
        even, odd = first(row[0]) * x[0], first(x[0]) * row[0]
        for k in range(1, n):
            even += first(row[k]) * x[k * step]
            odd += first(x[k * step]) * row[k]
        return even + lanes_of(odd)
    even = times(row[0], x[0])
    if n == 1:
        return even
    odd = times(row[1], x[step])  # two sums wait half as long as one
    for k in range(2, n):
        if k % 2:
            odd += times(row[k], x[k * step])
        else:
            even += times(row[k], x[k * step])
    return even + odd


cdef inline void product(
    System* s, const double* source, const double* base, double* out
) noexcept nogil:
    """out = M·source + base, for plain numbers: whole rows at a time, two vectors wide."""
    cdef Py_ssize_t i, j, e, ld = s.ld
    cdef const int* starts = s.starts
    cdef const int* used = s.used
    cdef const double* M
    cdef const vec* row
    cdef vec left, right
    cdef double entry
    for j in range(ld // (2 * WIDTH)):
        for i in range(s.rows):
            M, left, right = s.M + i * ld, ZERO, ZERO
            if base != NULL:
                left, right = (<vec*>(base + i * ld))[2 * j], (<vec*>(base + i * ld))[2 * j + 1]
            for e in range(starts[i], starts[i + 1]):
                entry, row = M[used[e]], <vec*>(source + used[e] * ld) + 2 * j
                left, right = left + entry * row[0], right + entry * row[1]
            (<vec*>(out + i * ld))[2 * j], (<vec*>(out + i * ld))[2 * j + 1] = left, right


cdef inline void dense_product(System* s, const double* W, double* Z) noexcept nogil:
    """Z = W Mᵀ + Q for rows of two vectors, where zeros cost less than turning W round."""
    cdef Py_ssize_t i, j, k
    cdef const vec* turned = <vec*>s.turned
    cdef const double* rows
    cdef vec total[8]
    for i in range((s.rows + 3) // 4):
        rows = W + 8 * i * WIDTH + s.ny
        for k in range(8):
            total[k] = (<vec*>s.Q)[8 * i + k]
        for j in range(s.r):
            for k in range(8):
                total[k] += rows[k // 2 * 2 * WIDTH + j] * turned[2 * j + k % 2]
        for k in range(8):
            (<vec*>Z)[8 * i + k] = total[k]


cdef inline void dual_product(System* s, const vec* source, bint second, vec* out) noexcept nogil:
    """The first product, out = (M·source)ᵀ, or the lower triangle of out = M·source + Q."""
    cdef Py_ssize_t i, j, k, e, ld = s.ld
    cdef const int* starts = s.starts
    cdef const int* used = s.used
    cdef const vec* M
    cdef const vec* row
    cdef vec total[4]
    for i in range(s.rows):
        M = <vec*>s.M + i * ld
        for j in range(((i + 1 if second else s.r) + 3) // 4):
            for k in range(4):
                total[k] = (<vec*>s.Q)[i * ld + 4 * j + k] if second else ZERO
            for e in range(starts[i], starts[i + 1]):
                row = source + used[e] * ld + 4 * j
                for k in range(4):
                    total[k] = total[k] + first(M[used[e]]) * row[k]
                    total[k] = total[k] + (<double*>(row + k))[0] * lanes_of(M[used[e]])
            for k in range(4):
                out[i * ld + 4 * j + k if second else (4 * j + k) * ld + i] = total[k]


cdef inline void congruence(
    System* s, int n, number* P, number* W, number* Z, number one
) noexcept nogil:
    """Z = M P Mᵀ + Q, at least its lower triangle. n ≥ 0 is a small size, packed n + 1 wide."""
    cdef int i, j, k
    if n < 0:
        if number is double:
            # P's rows are read from the start of Z's, so that they are aligned.
            product(s, P - s.ny, NULL, W)
            if s.turned != NULL:
                dense_product(s, W, Z)
                return
            for i in range(s.r):
                for j in range(padded(s.rows) // WIDTH):
                    k = j * WIDTH * s.ld + s.ny + i
                    (<vec*>(W + (s.ld + i) * s.ld))[j] = strided(W + k, s.ld)
            product(s, W + s.ld * s.ld, s.Q, Z)
        else:
            dual_product(s, P, False, W)
            dual_product(s, W, True, Z)
        return
    for i in range(n + 1):
        for j in range(n):
            W[j] = row_times(s, n, i, P + j, n + 1, one, one)
        for j in range(n + 1):  # only loops of a constant length are unrolled
            if j <= i:
                k = i * leading(n + 1, one) + j
                Z[i * (n + 1) + j] = (<number*>s.Q)[k] + row_times(s, n, j, W, 1, one, one)


cdef inline bint absorb(
    number* Z, int n, int rows, int ld, int channel, double prior, number* gains, bint whole
) noexcept nogil:
    """Condition Z on one channel: Z −= k λ kᵀ. False if the pivot is not positive.

    Z is `whole`, in rows of full vectors, or else only its lower triangle is kept.
    """
    cdef int i, j
    cdef number pivot = Z[channel * ld + channel]
    if not value(pivot) > 1e-14 * fabs(prior):
        return False
    pivot = reciprocal(pivot)
    if number is double:
        if whole:
            for j in range(padded(rows) // WIDTH):
                (<vec*>gains)[j] = pivot * (<vec*>(Z + channel * ld))[j]
            for j in range(padded(rows) // WIDTH):
                for i in range(channel + 1, rows):
                    (<vec*>(Z + i * ld))[j] -= gains[i] * (<vec*>(Z + channel * ld))[j]
            return True
    for i in range(channel + 1, rows):
        Z[channel * ld + i] = Z[i * ld + channel]
        gains[i] = mul(pivot, Z[channel * ld + i])
        for j in range(channel + 1, i + 1 if n < 0 else rows):
            if j <= i:
                Z[i * ld + j] -= mul(gains[i], Z[channel * ld + j])
    return True


cdef inline void correct(
    Kalman* kf, int n, Chunk* c, int t, int signal, number* gains, column* x, column* next,
    number one, column unit,
) noexcept nogil:
    """e = residual − prediction, and x ← M x + k e."""
    cdef System* s = &kf.system
    cdef int i, j, e, ny = s.ny if n < 0 else 1, rows = s.rows if n < 0 else n + 1
    cdef Py_ssize_t at
    cdef column error
    cdef int waiting = kf.window.count if n < 0 else 0
    cdef bint dense = n < 0 and sizeof(column) == sizeof(double) and s.turned != NULL
    cdef vec left = ZERO, right = ZERO
    if dense:
        for j in range(s.r):
            left += value(x[j]) * (<vec*>s.turned)[2 * j]
            right += value(x[j]) * (<vec*>s.turned)[2 * j + 1]
        (<vec*>next)[0], (<vec*>next)[1] = left, right
    for i in range(0 if dense else rows):
        next[i] = row_times(s, n, i, x, 1, one, unit)
    for j in range(1 if c.sequential or ny == 1 else 0, 2):
        for i in range(ny):
            at = (<Py_ssize_t>t * ny + i) * c.stride
            if number is double:
                error = (<column*>(c.residual + at))[signal] - next[i]
            else:
                error = gather(c.residual + at, &kf.group, unit) - next[i]
            if j == 0 or c.sequential or ny == 1:
                if number is double:
                    (<column*>(c.e + at))[signal] = next[i] if c.predictions else error
                else:
                    scatter(c.e + at, &kf.group, error)
            if j and c.seen[t * ny + i]:
                for e in range(i + 1, rows):
                    next[e] += times(gains[i * s.ld + e], error)
                for e in range(waiting):
                    x[s.r + e] += times((<number*>kf.window.gains)[i * waiting + e], error)
    for i in range(rows - ny):
        x[i] = next[ny + i]
    for i in range(s.nx if waiting else 0):
        x[s.ends + i], x[s.r + oldest(s, i)] = x[s.r + oldest(s, i)], x[s.ends + i]


cdef inline int steps(Kalman* kf, int n, Chunk* c, number one, column unit) noexcept nogil:
    """Filter a chunk. Returns how many samples had a positive definite Λ."""
    cdef System* s = &kf.system
    cdef int t, i, j
    cdef int ny = s.ny if n < 0 else 1, r = s.r if n < 0 else n, rows = ny + r
    cdef int ld = s.ld if n < 0 else n + 1
    cdef bint complete, moving, whole = n < 0 and sizeof(number) == sizeof(double)
    cdef bint windowed = n < 0 and kf.window.count
    cdef number entry
    # With a fixed size, the state of the recursion stays in registers.
    cdef number small_P[SMALL * (SMALL + 1)]
    cdef number small_Z[(SMALL + 1) * (SMALL + 1)]
    cdef number small_W[SMALL]
    cdef number small_gains[SMALL + 1]
    cdef column small_next[SMALL + 1]
    cdef number* P = <number*>s.P if n < 0 else &small_P[0]
    cdef number* Z = P - ny * (ld + 1) if n < 0 else &small_Z[0]
    cdef number* gains = <number*>kf.gains if n < 0 else &small_gains[0]
    cdef number* prior = <number*>kf.prior
    for i in range(n + 1):
        gains[i] = (<number*>kf.gains)[i]
        for j in range(n if i < n else 0):
            P[i * ld + j] = (<number*>s.P)[i * s.ld + j]
    for t in range(c.count):
        complete = s.clock > s.settled
        for i in range(ny):
            complete &= c.seen[t * ny + i]
        vary(s, n >= 0, c.g + t * c.g_step, c.g_stride, &kf.group, one)
        if not complete:
            kf.calm, kf.steady_at = 0, -1
        kf.calm += 1
        if kf.steady_at < 0 or kf.calm < kf.steady_at:
            congruence(s, n, P, <number*>kf.W if n < 0 else &small_W[0], Z, one)
            if windowed:
                move_window(&kf.window, s, one)
            for i in range(ny):
                for j in range(i + 1):
                    prior[i * ny + j] = prior[j * ny + i] = Z[i * ld + j]
            for i in range(ny):
                if c.seen[t * ny + i]:
                    entry = prior[i * ny + i]
                    if not absorb(Z, n, rows, ld, i, value(entry), gains + i * ld, whole):
                        return t
                    if windowed:
                        absorb_window(&kf.window, s, i, Z[i * ld + i], gains + i * ld)
            if s.nx == 0 and kf.steady_at < 0:
                moving = not complete
                for i in range(ny, rows):
                    entry = Z[i * ld + i]
                    moving |= fabs(value(entry) - kf.diagonal[i]) > 1e-15 * (
                        value(entry) + value((<number*>s.Q)[i * (s.ld + 1)])
                    )
                    kf.diagonal[i] = value(entry)
                if not moving:  # the derivatives trail the values a little
                    kf.steady_at = kf.calm + kf.calm // 2 + r + 2
            for i in range(0 if whole else r):
                for j in range(i + 1 if n < 0 else n):
                    if j <= i:
                        P[i * ld + j] = P[j * ld + i] = Z[(ny + i) * ld + ny + j]
            if windowed:
                turn_window(&kf.window, s, Z)
        for i in range(ny):
            entry = prior[i * ny + i]
            if c.sequential and i:
                entry = Z[i * ld + i]  # the pivot
            scatter(c.var + (t * ny + i) * c.g_stride, &kf.group, entry)
        if c.blocks != NULL:
            for i in range(ny * ny):
                c.blocks[t * ny * ny + i] = value(prior[i])
        for i in range(1 if sizeof(number) == sizeof(column) else kf.signals):
            correct(
                kf, n, c, t, i, gains, <column*>kf.x + i * kf.states,
                <column*>kf.next if n < 0 else &small_next[0], one, unit,
            )
        if sizeof(number) == sizeof(double) and kf.ahead:
            look_ahead(kf, n, c.e + <Py_ssize_t>t * ny * c.stride, c.stride)
    for i in range(n + 1):
        (<number*>kf.gains)[i] = gains[i]
        for j in range(n if i < n else 0):
            (<number*>s.P)[i * s.ld + j] = P[i * ld + j]
    return c.count


cdef inline int sized_steps(Kalman* kf, Chunk* c, number one, column unit) noexcept nogil:
    cdef int r = kf.system.r, done
    cdef bint scalar = kf.system.ny == 1 and kf.system.nx <= 1
    if not scalar or r > SMALL or kf.window.count or (kf.passive and not kf.ahead):
        done = steps(kf, -1, c, one, unit)
    elif r == 0:
        done = steps(kf, 0, c, one, unit)
    elif r == 1:
        done = steps(kf, 1, c, one, unit)
    elif r == 2:
        done = steps(kf, 2, c, one, unit)
    elif r == 3:
        done = steps(kf, 3, c, one, unit)
    elif r == 4:
        done = steps(kf, 4, c, one, unit)
    else:
        done = steps(kf, 5, c, one, unit)
    flush(kf.x, kf.signals * kf.states * sizeof(column) // sizeof(double))
    if kf.system.nx == 0:
        flush(kf.system.Z, kf.system.rows * kf.system.ld * sizeof(number) // sizeof(double))
    return done


cdef int filter_chunk "lpem_filter_chunk"(Kalman* kf, Chunk* c) noexcept nogil:
    cdef double one = 1
    cdef vec unit = ONE
    if c.g_stride > 1:
        return sized_steps(kf, c, unit, unit)
    if c.stride > 1:
        return sized_steps(kf, c, one, unit)
    return sized_steps(kf, c, one, one)


cdef inline void move_passive(Kalman* kf, int n, int count) noexcept nogil:
    """Move the first `count` passive states on by one sample."""
    cdef System* s = &kf.system
    cdef Py_ssize_t i, e, j, width = kf.passive // WIDTH
    cdef vec* x = <vec*>kf.kept + s.ny * width
    cdef int rows = s.rows if n < 0 else n + 1
    cdef double one = 1
    cdef vec unit = ONE
    cdef vec small_next[SMALL + 1]
    cdef vec* next = <vec*>kf.next if n < 0 else &small_next[0]
    for j in range(padded(count) // WIDTH):
        for i in range(rows):
            next[i] = row_times(s, n, <int>i, x + j, width, one, unit)
        for i in range(rows):
            (<vec*>kf.kept)[i * width + j] = next[i]
    for i in range(s.rows if s.clock % 64 == 0 else 0):
        flush(kf.kept + i * kf.passive, count)
    for i in range(s.nx if n < 0 and kf.window.count else 0):
        e = (s.r + oldest(s, i)) * width
        for j in range(padded(count) // WIDTH):
            x[(s.ends + i) * width + j], x[e + j] = x[e + j], x[(s.ends + i) * width + j]


cdef inline double with_output(Kalman* kf, int state, int channel) noexcept nogil:
    """The covariance of a state with a channel of y that was not seen, for plain numbers."""
    cdef System* s = &kf.system
    if state < s.r:
        return s.Z[(s.ny + state) * s.ld + channel]
    return (<double*>(kf.window.cross + channel * kf.window.width))[state - s.r]


cdef inline void look_ahead(Kalman* kf, int n, double* out, int stride) noexcept nogil:
    """The oldest states of the ring predict this sample, and the filtered ones replace them."""
    cdef Py_ssize_t i, j, ny = kf.system.ny if n < 0 else 1, r = kf.states if n < 0 else n
    cdef const double* x
    move_passive(kf, n, kf.passive)
    cdef double* replaced = kf.kept + kf.slot * kf.columns
    for j in range(kf.columns):
        x = kf.x + j // WIDTH * r * WIDTH + j % WIDTH
        for i in range(ny):
            out[i * stride + j] = replaced[i * kf.passive + j]
        for i in range(r):
            replaced[(ny + i) * kf.passive + j] = x[i * min(stride, WIDTH)]
    kf.slot = 0 if kf.slot + 1 == kf.ahead else kf.slot + 1


cdef void take_state(
    Kalman* filters, int groups, int state, double* jet, int stride, bint duals
) noexcept nogil:
    """Add one filtered state to a `jet`, and count it from there."""
    cdef Kalman* kf = filters
    cdef int i, j
    cdef double* x
    for i in range(groups if duals else 0):
        scatter[vec](jet, &filters[i].group, (<vec*>filters[i].x)[state])
        (<vec*>filters[i].x)[state] = ZERO
    for j in range(0 if duals else stride):
        x = kf.x + (j // WIDTH * kf.states + state) * min(stride, WIDTH) + j % WIDTH
        for i in range(kf.ahead if j < kf.columns else 0):
            kf.kept[(kf.system.ny + state) * kf.passive + i * kf.columns + j] -= x[0]
        jet[j], x[0] = jet[j] + x[0], 0


cdef int make_kalman(Kalman* kf, Arena arena, int width, int stride) except -1:
    """Allocate for a built system, with `width` doubles in a number and signals `stride` long."""
    cdef System* s = &kf.system
    kf.signals = 1 if width > 1 or stride == 1 else stride // WIDTH
    make_window(&kf.window, s, arena, width)
    kf.states = s.r + kf.window.count
    kf.x, kf.next = arena.take(kf.states * max(width, stride)), arena.take(s.ld * WIDTH)
    kf.W, kf.diagonal = arena.take(s.ld * s.ld * max(width, 2)), arena.take(s.rows)
    kf.gains, kf.prior = arena.take(s.ny * s.ld * width), arena.take(s.ny * s.ny * width)
    kf.steady_at = -1
    return 0
