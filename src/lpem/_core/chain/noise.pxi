# Gaussian ARMA noise in state-space form, and the powers of its state that Mehler's formula needs.
#
# The states are those of the normalised lattice: orthonormal, with a transition of norm at most 1.
# Powers of a companion form would raise its condition number to the same power.

cdef struct Arma:
    # x ← A x + B e and cov(e) = `cov`, each of `channels` having `order` states of its own.
    int channels, order, size
    bint correlated
    double* A        # size × size
    double* B
    double* now      # the output from the new state, if the numerator is shorter than the order
    double* before   # the output from the old state ...
    double* direct   # ... and from e
    double* cov
    double* Pi       # the covariance of x
    double* carried  # A Π Aᵀ
    double* work
    int* onset       # the sample at which each channel starts from rest; negative if stationary


cdef struct Powers:
    # The monomials of a state by degree, with the constant first.
    int degree, count
    const int* begins   # degree + 2 offsets
    const int* parent   # the monomial is parent · x[factor]
    const int* factor
    const int* raised   # [monomial, i]: the monomial times x[i]
    const double* share  # α! / k!


cdef void lattice(Arma* s, int channel, number* c, number* a, number one) noexcept nogil:
    """Realise c(q)/a(q), overwriting both. a is monic and stable."""
    cdef int m, i, n = s.order, at = channel * n
    cdef number k, gamma, inverse, low, high, spread = one, zero = 0.0 * one
    # The forward error of order m, as a row over (x, e); each section rotates it with a state.
    cdef number* forward = <number*>s.work
    cdef number* backward = forward + n + 1
    for i in range(n + 1):
        forward[i] = one if i == n else zero
    for m in range(n, -1, -1):
        for i in range(m):
            c[i] = c[i] - mul(c[m], a[m - i])
        c[m] = mul(c[m], spread)
        memcpy(backward, forward, (n + 1) * sizeof(number))
        if m:
            k = a[m]
            gamma, inverse = root(one - mul(k, k)), reciprocal(one - mul(k, k))
            for i in range(1, m // 2 + 1):
                low, high = a[i], a[m - i]
                a[i], a[m - i] = mul(inverse, low - mul(k, high)), mul(inverse, high - mul(k, low))
            spread = mul(spread, reciprocal(gamma))
            for i in range(n + 1):
                backward[i], forward[i] = mul(k, forward[i]), mul(gamma, forward[i])
            backward[m - 1] += gamma
            forward[m - 1] -= k
        for i in range(n):
            (<number*>s.before)[at + i] += mul(c[m], backward[i])
        (<number*>s.direct)[channel] += mul(c[m], backward[n])
        if m < n:
            memcpy(<number*>s.A + (at + m) * s.size + at, backward, n * sizeof(number))
            (<number*>s.B)[at + m], (<number*>s.now)[at + m] = backward[n], c[m]


cdef void companion(
    Arma* s, int channel, number* c, number* a, double centre, number one
) noexcept nogil:
    """Realise c/a with the states of a `Filter`. a need not be stable."""
    cdef int i, at = channel * s.order
    cdef number* A = <number*>s.A + at * (s.size + 1)
    (<number*>s.direct)[channel] = c[0]
    for i in range(s.order):
        (<number*>s.B)[at + i], A[i * s.size] = c[i + 1] - mul(a[i + 1], c[0]), -a[i + 1]
        A[i * (s.size + 1)] += centre * one
        if i:
            A[(i - 1) * s.size + i] = one
        else:
            (<number*>s.before)[at] = one


cdef void multiply(number* a, number* b, bint turned, number* out, int n) noexcept nogil:
    """out = a b, or a bᵀ if `turned`."""
    cdef int i, j, k
    memset(out, 0, n * n * sizeof(number))
    for i in range(n):
        for k in range(n):
            if nonzero(a + i * n + k):
                for j in range(n):
                    out[i * n + j] += mul(a[i * n + k], b[j * n + k if turned else k * n + j])


cdef void drive(Arma* s, Py_ssize_t clock, number* Pi) noexcept nogil:
    """Add B cov Bᵀ for the channels that run at `clock`."""
    cdef int i, j, n = s.order
    cdef number* B = <number*>s.B
    for i in range(s.size):
        if runs(s, i // n, clock):
            for j in range(s.size):
                Pi[i * s.size + j] += mul(
                    mul(B[i], B[j]), (<number*>s.cov)[i // n * s.channels + j // n]
                )


cdef inline bint runs(Arma* s, int channel, Py_ssize_t clock) noexcept nogil:
    return s.onset[channel] < 0 or clock >= s.onset[channel]


cdef void propagate(Arma* s, Py_ssize_t clock, number* Pi) noexcept nogil:
    """Move Π on to `clock`."""
    multiply(<number*>s.A, Pi, False, <number*>s.work, s.size)
    multiply(<number*>s.work, <number*>s.A, True, <number*>s.carried, s.size)
    memcpy(Pi, s.carried, s.size * s.size * sizeof(number))
    drive(s, clock, Pi)


cdef int make_arma(
    Arma* s, Arena arena, description, const double* jets, int stride, Group* group, number one
) except -1:
    """Realise the noise that `description` locates in `jets`, with Π as it is before sample 0."""
    cdef int i, j, row, n, channels, size, w = sizeof(number) // sizeof(double)
    row, n, onsets, centres = description
    channels = len(onsets)
    size = channels * n
    s.channels, s.order, s.size, s.correlated = channels, n, size, False
    s.A, s.Pi = arena.take(size * size * w), arena.take(size * size * w)
    s.carried, s.work = arena.take(size * size * w), arena.take((size * size + 2 * n + 2) * w)
    s.B, s.now, s.before = arena.take(size * w), arena.take(size * w), arena.take(size * w)
    s.direct, s.cov = arena.take(channels * w), arena.take(channels * channels * w)
    s.onset = arena.take_ints(channels)
    cdef number* c = <number*>arena.take((2 * n + 2) * w)
    cdef number* cov = <number*>s.cov
    cdef number* Pi = <number*>s.Pi
    for i in range(channels):
        s.onset[i] = onsets[i]
        for j in range(2 * n + 2):
            c[j] = gather(jets + (row + i * (2 * n + 2) + j) * stride, group, one)
        if centres:
            companion(s, i, c, c + n + 1, <double>centres[i], one)
        else:
            lattice(s, i, c, c + n + 1, one)
    row += channels * (2 * n + 2)
    for i in range(channels * channels):
        cov[i] = gather(jets + (row + i) * stride, group, one)
        s.correlated |= i % (channels + 1) != 0 and nonzero(cov + i)
    if centres or not s.correlated:
        for i in range(size):
            if s.onset[i // n] < 0:
                Pi[i * (size + 1)] = cov[i // n * (channels + 1)]
        return 0
    # Π = Σₜ Aᵗ B cov Bᵀ Aᵗᵀ, doubling the number of terms each time
    cdef number* power = <number*>arena.take(size * size * w)
    cdef double largest = 1
    memcpy(power, s.A, size * size * sizeof(number))
    drive(s, -1, Pi)
    while largest > 1e-12:
        multiply(power, Pi, False, <number*>s.work, size)
        multiply(<number*>s.work, power, True, <number*>s.carried, size)
        multiply(power, power, False, <number*>s.work, size)
        largest = 0
        for i in range(size * size):
            Pi[i] += (<number*>s.carried)[i]
            power[i] = (<number*>s.work)[i]
            largest = max(largest, fabs(value(power[i])))
    return 0


cdef void lift(Powers* p, int n, number* a, int step, number* out, number one) noexcept nogil:
    """The symmetric Kronecker powers of the n × n matrix a, as diagonal blocks of `out`.

    Row α holds the coefficients of ∏ᵢ (aᵢ·x)^αᵢ, where aᵢ starts at a + i·step.
    """
    cdef int k, row, column, i
    cdef number term
    out[0] = one
    for k in range(1, p.degree + 1):
        for row in range(p.begins[k], p.begins[k + 1]):
            for column in range(p.begins[k], p.begins[k + 1]):
                out[row * p.count + column] = 0.0 * one
            for column in range(p.begins[k - 1], p.begins[k]):
                term = out[p.parent[row] * p.count + column]
                for i in range(n):
                    out[row * p.count + p.raised[column * n + i]] += mul(
                        term, a[p.factor[row] * step + i]
                    )


def noise_variances(description, const double[:, ::1] jets):
    """The stationary variance of each channel of a noise, as jets."""
    cdef Arena arena = Arena()
    cdef int lanes = jets.shape[1] - 1, stride = padded(1 + lanes), index, channel, i
    cdef double* rows = arena.take_jets(jets, stride)
    cdef double* out = arena.take(len(description[2]) * stride)
    cdef Arma s
    cdef Group group
    cdef vec total
    for index in range(max(1, (lanes + WIDTH - 2) // (WIDTH - 1))):
        select_group(&group, index, lanes)
        make_arma[vec](&s, arena, description, rows, stride, &group, ONE)
        for channel in range(s.channels):
            total = mul[vec]((<vec*>s.direct)[channel], (<vec*>s.direct)[channel])
            for i in range(channel * s.order, (channel + 1) * s.order):
                total += mul[vec]((<vec*>s.before)[i], (<vec*>s.before)[i])
            total = mul[vec](total, (<vec*>s.cov)[channel * (s.channels + 1)])
            scatter[vec](out + channel * stride, &group, total)
    return export(out, s.channels, stride, lanes)
