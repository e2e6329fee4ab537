# The linear time-varying system that has the covariance of y − μ.
#
#     [y; x'] = M(t) x + noise(t),   cov(noise) = Q(t)
#
# By Mehler's formula, cov(zᵢ, zⱼ) = Σₖ gₖ(i) gₖ(j) ρᵢⱼᵏ for z = f(m + w). The terms k ≤ `exact`
# come from lifted states, the Wick powers of w's state. The others die out sooner, and are kept
# over `band` lags by a window that holds the last values of z. The window delays y by `band` steps.
#
# States, in order: lifted, the window's ends, G2's, v's. An end is read as the oldest z of its
# channel and written as the newest; window.pxi holds the values between.

cdef struct Term:
    # target[position] gets weights[term] · inputs[source]
    int position, source
    int other  # in M, the position in the transpose; in Q, that of the sum which the term joins


cdef struct System:
    int ny, nx, r, rows, ld  # rows = ny + r; every matrix has the leading dimension ld
    int exact, band, degree, columns
    int pitch                 # numbers in a row of `history` and `rho`: whole vectors
    int decoupled             # how many of the first states follow only their own past
    int ends, head            # the first of the window's ends, and where its ring has turned to
    Py_ssize_t clock, settled
    Arma w, v
    Powers powers
    double* M
    double* turned  # Mᵀ, kept only where a row of plain numbers is two vectors; else NULL
    int* starts    # the nonzero columns of row i are used[starts[i]:starts[i + 1]]
    int* used
    double* Q
    double* fixed  # Q without the terms of the band; it lies right behind Q
    double* Z      # the covariance of [y; x'] ...
    double* P      # ... whose last block is that of the state
    # Entries of M that follow g(t), and entries of Q that follow the covariances within the band.
    int varying, banded
    Term* m_terms
    Term* q_terms
    double* m_weights
    double* q_weights
    double* history   # [band + 1][nx][k]: g, in a ring; zero outside the band's terms
    int newest
    double* lagged    # [lag][channel][state]: cov(state now, w `lag` samples ago)
    double* rho       # [channel now][channel then][lag][k]: ρᵏ
    double* entries   # [channel now][channel then][lag]
    double* lifted
    double* scratch


cdef inline int leading(int rows, number one) noexcept nogil:
    """The leading dimension: four duals at a time, or two vectors of plain numbers."""
    return 2 * padded((rows + 1) // 2) if number is double else (rows + 3) // 4 * 4


cdef void place_lifted(System* s, double* Pi, double sign, double* out, number one) noexcept nogil:
    """Add sign · cov of the lifted states, for a state covariance Π, to the matrix `out`."""
    cdef int a, b, k, i, j, n = s.w.order, count = s.powers.count
    cdef number* lifted = <number*>s.lifted
    cdef number* block
    for a in range(s.nx):
        for b in range(s.nx):
            if a != b and not s.w.correlated:
                continue
            lift(&s.powers, n, <number*>Pi + (a * s.w.size + b) * n, s.w.size, lifted, one)
            block = <number*>out + a * (count - 1) * s.ld + b * (count - 1)
            for k in range(1, s.exact + 1):
                for i in range(s.powers.begins[k], s.powers.begins[k + 1]):
                    for j in range(s.powers.begins[k], s.powers.begins[k + 1]):
                        block[(i - 1) * s.ld + j - 1] += (
                            sign * s.powers.share[j] * lifted[i * count + j]
                        )


cdef void correlate(System* s, number one) noexcept nogil:
    """Move the covariances of w within the band on by one sample."""
    cdef int lag, a, b, i, j, k, n = s.w.order, size = s.w.size, nx = s.nx
    cdef number total, power
    cdef number* now = <number*>s.w.now
    cdef number* lagged
    for lag in range(s.band, -1, -1):
        for b in range(nx):
            lagged = <number*>s.lagged + (lag * nx + b) * size
            for i in range(size):
                total = 0.0 * one
                if lag:
                    for j in range(i // n * n, i // n * n + n):
                        total += mul((<number*>s.w.A)[i * size + j], lagged[j - nx * size])
                else:
                    for j in range(b * n, b * n + n):
                        total += mul((<number*>s.w.Pi)[i * size + j], now[j])
                lagged[i] = total
            for a in range(nx):
                total, power = 0.0 * one, one
                for i in range(a * n, a * n + n):
                    total += mul(now[i], lagged[i])
                for k in range(1, s.degree + 1):
                    power = mul(power, total)
                    if fabs(value(power)) < 1e-100 and k > 1:
                        power = 0.0 * one
                    (<number*>s.rho)[((a * nx + b) * (s.band + 1) + lag) * s.pitch + k] = power


cdef void refresh(System* s, number one) noexcept nogil:
    """Set Q for this step. Once every noise has settled, it need not be called again."""
    cdef int i, j, a, b, n = s.v.order, first_v = s.rows - s.v.size
    cdef number* Q = <number*>s.fixed
    cdef number left, right
    memset(Q, 0, s.rows * s.ld * sizeof(number))
    if s.banded:
        correlate(s, one)
    if s.nx:
        propagate(&s.w, s.clock + 1, <number*>s.w.Pi)
        place_lifted(s, s.w.Pi, 1, <double*>(Q + s.ny * s.ld + s.ny), one)
        place_lifted(s, s.w.carried, -1, <double*>(Q + s.ny * s.ld + s.ny), one)
    for i in range(s.v.channels + s.v.size):
        a = i if i < s.ny else (i - s.ny) // n
        left = (<number*>s.v.direct)[i] if i < s.ny else (<number*>s.v.B)[i - s.ny]
        if not runs(&s.v, a, s.clock - s.band):
            continue
        for j in range(s.v.channels + s.v.size):
            b = j if j < s.ny else (j - s.ny) // n
            right = (<number*>s.v.direct)[j] if j < s.ny else (<number*>s.v.B)[j - s.ny]
            Q[
                (i if i < s.ny else first_v + i - s.ny) * s.ld
                + (j if j < s.ny else first_v + j - s.ny)
            ] = mul(mul(left, right), (<number*>s.v.cov)[a * s.ny + b])
    memcpy(s.Q, Q, s.rows * s.ld * sizeof(number))


cdef inline void vary(
    System* s, bint small, const double* g, int stride, Group* group, number one
) noexcept nogil:
    """Set M and Q for the sample whose columns are the jets g. A `small` system has one w."""
    cdef int i
    cdef number entry
    if s.clock <= s.settled:
        refresh(s, one)
    for i in range(s.varying):
        entry = gather(g + s.m_terms[i].source * stride, group, one)
        entry = (<number*>s.M)[s.m_terms[i].position] = mul((<number*>s.m_weights)[i], entry)
        if not small and s.turned != NULL:
            s.turned[s.m_terms[i].other] = value(entry)
    if s.banded:
        vary_band(s, 1 if small else s.nx, g, stride, group, one)
    s.clock += 1


cdef inline void vary_band(
    System* s, int nx, const double* g, int stride, Group* group, number one
) noexcept nogil:
    cdef int i, a, b, lag, k, slot, columns = s.columns, pitch = s.pitch
    cdef number total
    cdef vec terms
    cdef number* now
    cdef number* then
    cdef number* rho
    cdef number* Q = <number*>s.Q
    cdef number* entries = <number*>s.entries
    s.newest = 0 if s.newest == s.band else s.newest + 1
    s.head = s.head + 1 if s.head + 2 < s.band else 0
    for a in range(nx):
        now = <number*>s.history + (s.newest * nx + a) * pitch
        for k in range(s.exact + 1, s.degree + 1):
            now[k] = gather(g + (a * columns + k) * stride, group, one)
    for a in range(nx):
        now = <number*>s.history + (s.newest * nx + a) * pitch
        for b in range(nx):
            if a != b and not s.w.correlated:
                continue
            slot, i = s.newest, (a * nx + b) * (s.band + 1)
            for lag in range(s.band + 1):
                then = <number*>s.history + (slot * nx + b) * pitch
                rho = <number*>s.rho + (i + lag) * pitch
                total, terms = 0.0 * one, ZERO
                if number is double:
                    for k in range(pitch // WIDTH):
                        terms += (<vec*>rho)[k] * (<vec*>now)[k] * (<vec*>then)[k]
                    total = added(terms)
                else:  # the product rule counts the value three times
                    for k in range(s.exact + 1, s.degree + 1):
                        total += first(rho[k]) * (first(now[k]) * then[k] + first(then[k]) * now[k])
                        terms += (first(now[k]) * first(then[k])) * rho[k]
                    total += terms - 2 * first(terms) * ONE
                entries[i + lag] = total
                slot = slot - 1 if slot else s.band
            if a == b and columns > s.degree + 1 and runs(&s.w, a, s.clock):
                entries[i] += gather(g + (a * columns + s.degree + 1) * stride, group, one)
    for i in range(s.banded):
        total = mul((<number*>s.q_weights)[i], entries[s.q_terms[i].source])
        Q[s.q_terms[i].position] = Q[s.q_terms[i].other] + total


cdef int make_system(
    System* s, Arena arena, layout, form, scales, const double* jets, int stride, Group* group,
    Py_ssize_t clock, number one,
) except -1:
    """Build the system at its first step, `clock`."""
    cdef int i, j, a, width = sizeof(number) // sizeof(double), filtered = 0
    s.ny, s.nx = layout.sizes[2], len(layout.w[2])
    s.exact, s.band, s.degree, s.columns = form[:4]
    s.clock = clock
    make_arma(&s.w, arena, layout.w, jets, stride, group, one)
    make_arma(&s.v, arena, layout.v, jets, stride, group, one)
    cdef const int[::1] table = form.monomials
    cdef const double[::1] share = form.shares
    s.powers.degree, s.powers.count, s.powers.share = s.exact, share.shape[0], &share[0]
    s.powers.begins = &table[0]
    s.powers.parent = s.powers.begins + s.exact + 2
    s.powers.factor = s.powers.parent + s.powers.count
    s.powers.raised = s.powers.factor + s.powers.count
    if s.nx:
        for link in layout.G2:
            filtered += link[1]
    s.r = s.nx * (s.powers.count - 1 + (s.band > 0)) + filtered + s.v.size
    s.ends = s.nx * (s.powers.count - 1)
    s.rows = s.ny + s.r
    s.ld = leading(s.rows, one)
    s.decoupled = s.ends if s.w.order == 1 else 0
    s.M, s.Z = arena.take(s.rows * s.ld * width), arena.take((s.ld + 1) * s.ld * width)
    s.P = s.Z + s.ny * (s.ld + 1) * width
    s.Q = arena.take((s.ld + s.rows) * s.ld * width)
    s.fixed = s.Q + s.ld * s.ld * width
    s.lifted = arena.take(s.powers.count * s.powers.count * width)

    # v = before·x + direct·e
    cdef number* M = <number*>s.M
    cdef int first_v = s.r - s.v.size
    for i in range(s.v.size):
        M[i // s.v.order * s.ld + first_v + i] = (<number*>s.v.before)[i]
        for j in range(s.v.size):
            M[(s.ny + first_v + i) * s.ld + first_v + j] = (<number*>s.v.A)[i * s.v.size + j]
            (<number*>s.P)[(first_v + i) * s.ld + first_v + j] = (<number*>s.v.Pi)[i * s.v.size + j]
    s.varying = s.banded = 0
    if s.nx:
        for i in range(s.w.size):
            (<number*>s.w.now)[i] = (<number*>s.w.now)[i] * (1.0 / <double>scales[i // s.w.order])
        connect(s, arena, layout, jets, stride, group, one)
        propagate(&s.w, clock, <number*>s.w.Pi)
        place_lifted(s, s.w.Pi, 1, s.P, one)
        if s.banded:
            for i in range(s.band):
                correlate(s, one)

    # Mark the varying entries, so that the search for nonzeros finds them.
    for i in range(s.varying):
        M[s.m_terms[i].position] = one
    if width == 1 and s.ld == 2 * WIDTH and s.rows > 5:
        s.turned = arena.take(s.ld * s.ld)
    s.starts, s.used = arena.take_ints(s.rows + 1), arena.take_ints(s.rows * s.r)
    a = 0
    for i in range(s.rows):
        for j in range(s.r):
            if nonzero(M + i * s.ld + j):
                if s.turned != NULL:
                    s.turned[j * s.ld + i] = value(M[i * s.ld + j])
                s.used[a] = j
                a += 1
        s.starts[i + 1] = a
    return 0


cdef int connect(
    System* s, Arena arena, layout, const double* jets, int stride, Group* group, number one
) except -1:
    """Wire w's lifted states to the window, the window to G2, and G2 to y."""
    cdef int width = sizeof(number) // sizeof(double), nx = s.nx, rows = s.rows, band = s.band
    cdef int count = s.powers.count, window = s.ends, state = window + nx * (band > 0)
    cdef int i, j, k, a, b, lag, row, order, target, load_terms, mirror
    cdef number* M = <number*>s.M
    cdef number* lifted = <number*>s.lifted
    cdef number lead, pole
    cdef double centre
    # loads[a][lag]: what z of channel a, `lag` steps old, adds to [y; x']; nothing while it waits
    cdef number* loads = <number*>arena.take(nx * (band + 1) * rows * width)
    cdef number* load
    cdef number* other
    for a in range(nx):
        if not layout.G2:
            loads[(a * (band + 1) + band) * rows + a] = one
        if band:
            loads[a * (band + 1) * rows + s.ny + window + a] = one
    for row, order, a, target, centre in layout.G2:
        load = loads + (a * (band + 1) + band) * rows
        lead = load[target] = gather(jets + row * stride, group, one)
        for i in range(order):
            pole = gather(jets + (row + order + 2 + i) * stride, group, one)
            load[s.ny + state + i] = gather(jets + (row + 1 + i) * stride, group, one)
            load[s.ny + state + i] -= mul(pole, lead)
            M[(s.ny + state + i) * s.ld + state] = -pole
            M[(s.ny + state + i - 1 if i else target) * s.ld + state + i] = one
            M[(s.ny + state + i) * s.ld + state + i] += centre * one
        state += order

    load_terms = 0  # a bound on the nonzeros in one load
    for a in range(nx):
        k = 0
        for i in range(rows):
            k += nonzero(loads + (a * (band + 1) + band) * rows + i)
        load_terms = max(load_terms, k, 1)
    s.m_terms = <Term*>arena.take_ints(3 * load_terms * window)
    s.m_weights = arena.take(load_terms * window * width)
    for a in range(nx):
        load = loads + a * (band + 1) * rows
        for i in range(rows if band else 0):
            M[i * s.ld + window + a] = load[band * rows + i]
        row = a * (count - 1) - 1
        other = <number*>s.w.A + a * s.w.order * (s.w.size + 1)
        lift(&s.powers, s.w.order, other, s.w.size, lifted, one)
        for i in range(1, count):
            for j in range(1, count):
                M[(s.ny + row + i) * s.ld + row + j] = lifted[i * count + j]
        # With w's output for every row, each row of a block holds the coefficients of wᵏ.
        lift(&s.powers, s.w.order, <number*>s.w.now + a * s.w.order, 0, lifted, one)
        for k in range(1, s.exact + 1):
            for j in range(s.powers.begins[k], s.powers.begins[k + 1]):
                for i in range(rows):
                    if nonzero(load + i) and nonzero(lifted + j * count + j):
                        s.m_terms[s.varying] = Term(
                            i * s.ld + row + j, a * s.columns + k, (row + j) * s.ld + i
                        )
                        (<number*>s.m_weights)[s.varying] = mul(load[i], lifted[j * count + j])
                        s.varying += 1
    if s.columns == s.exact + 1:
        return 0

    k = 2 * nx * nx * load_terms * load_terms
    s.q_terms, s.q_weights = <Term*>arena.take_ints(3 * k), arena.take(k * width)
    s.pitch = padded(s.degree + 1) if width == 1 else s.degree + 1
    s.history = arena.take((band + 1) * nx * s.pitch * width)
    s.lagged = arena.take((band + 1) * nx * s.w.size * width)
    s.rho = arena.take(nx * nx * (band + 1) * s.pitch * width)
    s.entries = arena.take(nx * nx * (band + 1) * width)
    cdef int* begun = arena.take_ints(rows * s.ld)
    for a in range(nx):
        load = loads + a * (band + 1) * rows
        for i in range(rows):
            for k in range(nx * (band + 1) if nonzero(load + i) else 0):
                b, lag, other = k // (band + 1), k % (band + 1), loads + k * rows
                for j in range(rows if a == b or s.w.correlated else 0):
                    # An older z has no entry of its own that gives the mirrored term.
                    for mirror in range((2 if lag else 1) if nonzero(other + j) else 0):
                        row = j * s.ld + i if mirror else i * s.ld + j
                        if width > 1 and row % s.ld > row // s.ld:
                            continue  # duals are kept in the lower triangle
                        target, begun[row] = row if begun[row] else row + s.ld * s.ld, True
                        s.q_terms[s.banded] = Term(row, a * nx * (band + 1) + k, target)
                        (<number*>s.q_weights)[s.banded] = mul(load[i], other[j])
                        s.banded += 1
    return 0
