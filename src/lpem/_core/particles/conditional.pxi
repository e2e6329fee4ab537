# Conditional particle filters with ancestor sampling. The last particle follows the reference
# path, and draws its ancestor by how well each past fits the reference's future. Weights are
# logarithms until the moment of a draw.

cdef inline void cumulate(const double* log_weights, double* sums, index count) noexcept nogil:
    cdef double top = -INFINITY, total = 0
    cdef index i
    for i in range(count):
        top = log_weights[i] if log_weights[i] > top else top
    for i in range(count):
        sums[i] = log_weights[i] - top if log_weights[i] - top > -700 else -700  # NaN too
    for i in range(count):
        sums[i] = fast_exp(sums[i])
    for i in range(count):
        total += sums[i]
        sums[i] = total


cdef inline void draw_many(const double* sums, index count, uint64_t* seed, int* drawn,
                           index draws, double* targets) noexcept nogil:
    """Indices in proportion to the weights whose running sums these are."""
    # The bisections advance in step, so that none waits for its own last comparison.
    cdef index i, half
    cdef double total = sums[count - 1]
    for i in range(draws):
        targets[i], drawn[i] = uniform(seed) * total, 0
    while count > 1:
        half = count >> 1
        for i in range(draws):
            drawn[i] += half & -<int>(sums[drawn[i] + half - 1] <= targets[i])
        count -= half


cdef inline int draw(const double* sums, index count, uint64_t* seed) noexcept nogil:
    cdef int drawn
    cdef double target
    draw_many(sums, count, seed, &drawn, 1, &target)
    return drawn


cdef class Swarm:
    """The particles' means of one bank, in lane 0, and what the reference's future says of them.

    Given x and z from sample t on, a mean that is δ from the reference's has the log density
    slope[t]·δ − δᵀ curvature[t] δ/2, up to a constant.
    """

    cdef Bank bank
    cdef index n, count
    cdef double[:, :, ::1] means  # two generations of (n + 1, count); the last row stays 0
    cdef double[:, ::1] path, slope
    cdef double[:, :, ::1] curvature
    cdef double[:, ::1] delta

    def __init__(self, Bank bank, index count, const double[::1] measured, const double[::1] z):
        cdef index n = bank.n, N = measured.shape[0] * bank.memory
        self.bank, self.n, self.count = bank, n, count
        self.means = np.zeros((2, n + 1, count))
        self.delta = np.empty((n + 1, count))
        self.path, self.slope = np.zeros((2, N + 1, n + 1))
        self.curvature = np.zeros((N + 1, n, n))
        cdef double[::1] e = np.empty(N + 1), column = np.empty(2 * n)
        with nogil:
            self.look_ahead(N, &measured[0], &z[0], &e[0], &column[0], &column[n])

    cdef void look_ahead(self, index N, const double* measured, const double* z, double* e,
                         double* column, double* product) noexcept nogil:
        # δ moves by F = A − A K cᵀ, a shift with the first column `column`, and takes δ[0] from e:
        # slope ← e c/λ + Fᵀ slope,  curvature ← c cᵀ/λ + Fᵀ curvature F.
        cdef index n = self.n, t, i, j
        cdef double first, corner
        for t in range(N):
            e[t] = measured[t] - self.path[t, 0] - self.bank.direct[0] * z[t]
            for i in range(n):
                self.path[t + 1, i] = (
                    self.path[t, i + 1] - self.bank.a[i, 0] * self.path[t, 0]
                    + self.bank.drive[i, 0] * z[t] + self.bank.gain[t, i, 0] * e[t]
                )
        for t in range(N - 1, -1, -1):
            corner = self.bank.weight[t, 0]
            first = corner * e[t]
            for i in range(n):
                column[i] = -self.bank.a[i, 0] - self.bank.gain[t, i, 0]
            for i in range(n):
                product[i] = 0
                for j in range(n):
                    product[i] += self.curvature[t + 1, i, j] * column[j]
                first += column[i] * self.slope[t + 1, i]
                corner += column[i] * product[i]
            self.slope[t, 0], self.curvature[t, 0, 0] = first, corner
            for i in range(1, n):
                self.slope[t, i] = self.slope[t + 1, i - 1]
                self.curvature[t, i, 0] = self.curvature[t, 0, i] = product[i - 1]
                for j in range(1, n):
                    self.curvature[t, i, j] = self.curvature[t + 1, i - 1, j - 1]

    cdef inline void add_future(self, index t, double* log_weights) noexcept nogil:
        cdef index count = self.count, i, j, k
        cdef double* means
        cdef double* delta
        cdef double* other
        cdef double centre, slope, curvature
        for j in range(self.n * self.bank.memory):
            means, delta = &self.means[t & 1, j, 0], &self.delta[j, 0]
            centre, slope = self.path[t, j], self.slope[t, j]
            curvature = self.curvature[t, j, j] / 2
            for i in range(count):
                delta[i] = means[i] - centre
                log_weights[i] += delta[i] * (slope - curvature * delta[i])
            for k in range(j):
                other, curvature = &self.delta[k, 0], self.curvature[t, j, k]
                for i in range(count):
                    log_weights[i] -= curvature * delta[i] * other[i]

    cdef inline void advance(self, index t, const int* ancestors, const double* z,
                             const double* e) noexcept nogil:
        cdef index i, k
        cdef double* first = &self.means[t & 1, 0, 0]
        cdef double* above
        cdef double* new
        cdef double a, drive, gain
        for k in range(self.n * self.bank.memory):
            above, new = &self.means[t & 1, k + 1, 0], &self.means[1 - (t & 1), k, 0]
            a, drive, gain = self.bank.a[k, 0], self.bank.drive[k, 0], self.bank.gain[t, k, 0]
            for i in range(self.count):
                new[i] = above[ancestors[i]] - a * first[ancestors[i]] + drive * z[i] + gain * e[i]


cdef struct Table:
    const double* values
    double low, density, last


cdef inline double look_up(const Table* table, double x) noexcept nogil:
    """f(x) by linear interpolation, and straight beyond the table."""
    cdef double position = (x - table.low) * table.density
    cdef int cell = <int>(min(position, table.last) if position > 0 else 0.0)
    return table.values[cell] + (position - cell) * (table.values[cell + 1] - table.values[cell])


def conditional_chain(Bank hidden, Bank output, const double[::1] m, const double[::1] r,
                      const double[::1] f, double low, double high, const double[::1] reference,
                      index count, uint64_t seed):
    """Draw x (N,) given r and the last draw, `reference`, for the model of `MarginalFilter`.

    `f` holds equally spaced values from `low` to `high`. There are `count` particles.
    With no reference, the pass is an ordinary particle filter.
    """
    cdef index N = m.shape[0], t, i
    cdef bint conditional = reference is not None
    cdef index free = count - conditional
    cdef Table table = Table(&f[0], low, (f.shape[0] - 1) / (high - low), f.shape[0] - 2)
    cdef double[:, ::1] given = np.zeros((2, N)), x = np.empty((N, count))
    cdef double[:, ::1] work = np.zeros((6, count))
    cdef int[:, ::1] ancestors = np.empty((N, count), np.intc)
    result = np.empty(N)
    cdef double[::1] path = result
    for t in range(N * conditional):
        given[0, t] = reference[t] - m[t]
        given[1, t] = look_up(&table, reference[t]) if hidden.weight[t, 0] else 0
    cdef Swarm xs = Swarm(hidden, count, given[0], given[1]), ys = Swarm(output, count, r, given[1])
    cdef double* log_weights = &work[0, 0]
    cdef double* sums = &work[1, 0]
    cdef double* ex = &work[2, 0]
    cdef double* ey = &work[3, 0]
    cdef double* z = &work[4, 0]
    cdef double* mean
    cdef double* row
    cdef int* parents
    cdef int chosen
    cdef double level, deviation, present, half_precision, direct = output.direct[0]
    with nogil:
        for t in range(N):
            interruptible(t, 4096)
            parents, row = &ancestors[t, 0], &x[t, 0]
            cumulate(log_weights, sums, count)
            draw_many(sums, count, &seed, parents, free, ey)
            if conditional:
                xs.add_future(t, log_weights)
                ys.add_future(t, log_weights)
                cumulate(log_weights, sums, count)
                parents[free] = draw(sums, count, &seed)
            present = hidden.weight[t, 0] > 0
            deviation = 1 / sqrt(hidden.weight[t, 0]) if present else 0
            mean, level = &xs.means[t & 1, 0, 0], m[t]
            for i in range(free):
                ex[i] = deviation * normal(&seed)
                row[i] = level + mean[parents[i]] + ex[i]
            if conditional:
                row[free] = reference[t]
                ex[free] = given[0, t] - mean[parents[free]]
            mean, half_precision = &ys.means[t & 1, 0, 0], output.weight[t, 0] / 2
            level = r[t]
            for i in range(count):
                z[i] = present * look_up(&table, row[i])
                ey[i] = level - mean[parents[i]] - direct * z[i]
                log_weights[i] = -half_precision * ey[i] * ey[i]
            xs.advance(t, parents, z, ex)
            ys.advance(t, parents, z, ey)
        cumulate(log_weights, sums, count)
        chosen = draw(sums, count, &seed)
        for t in range(N - 1, -1, -1):
            path[t] = x[t, chosen]
            chosen = ancestors[t, chosen]
    return result


cdef inline void penalise(const double* whiten, index size, const double* target,
                          const double* means, index count, double* log_weights) noexcept nogil:
    # log_weights −= ‖whiten (target − mean)‖²/2 for each column of `means` (size, count)
    cdef index i, j, k
    cdef double e
    for i in range(count):
        for j in range(size):
            e = 0
            for k in range(j + 1):
                e += whiten[j * size + k] * (target[k] - means[k * count + i])
            log_weights[i] -= e * e / 2


def conditional_states(Callback f, Callback g, const double[:, :, ::1] noise,
                       const double[:, ::1] y, const double[:, :, ::1] whiten_y,
                       const double[:, ::1] whiten_w, const double[:, ::1] reference,
                       uint64_t seed):
    """Draw x (N, nx) given y, for x[t + 1] = f(x[t]) + w and y[t] = g(x[t]) + v.

    `noise` (N, nx, particles) holds draws of x[0], then of w. The lower triangles `whiten_w` and
    `whiten_y[t]` whiten w and v. A particle at which f or g is NaN gets no weight.
    """
    cdef index N = noise.shape[0], nx = noise.shape[1], count = noise.shape[2], ny = y.shape[1]
    cdef bint conditional = reference is not None
    cdef index free = count - conditional, t, i, k
    result = np.empty((N, nx))
    cdef double[:, :, ::1] x = np.empty((N, nx, count))
    cdef double[:, ::1] path = result, moved = np.zeros((nx, count)), seen = np.empty((ny, count))
    cdef int[:, ::1] ancestors = np.zeros((N, count), np.intc)
    cdef double[:, ::1] work = np.zeros((2, count))
    cdef double* log_weights = &work[0, 0]
    cdef double* sums = &work[1, 0]
    with nogil:
        for t in range(N):
            interruptible(t, 1024)
            if t:
                f.call(&moved[0, 0], &x[t - 1, 0, 0], t - 1)
                cumulate(log_weights, sums, count)
                for i in range(free):
                    ancestors[t, i] = draw(sums, count, &seed)
            if t and conditional:
                penalise(&whiten_w[0, 0], nx, &reference[t, 0], &moved[0, 0], count, log_weights)
                cumulate(log_weights, sums, count)
                ancestors[t, free] = draw(sums, count, &seed)
            for k in range(nx):
                for i in range(free):
                    x[t, k, i] = moved[k, ancestors[t, i]] + noise[t, k, i]
                if conditional:
                    x[t, k, free] = reference[t, k]
            g.call(&seen[0, 0], &x[t, 0, 0], t)
            memset(log_weights, 0, count * sizeof(double))
            penalise(&whiten_y[t, 0, 0], ny, &y[t, 0], &seen[0, 0], count, log_weights)
        cumulate(log_weights, sums, count)
        i = draw(sums, count, &seed)
        for t in range(N - 1, -1, -1):
            for k in range(nx):
                path[t, k] = x[t, k, i]
            i = ancestors[t, i]
    return result


def along(Callback fn, const double[:, ::1] path):
    """`fn`, made for one trajectory, at each sample of `path`."""
    cdef index t
    result = np.empty((path.shape[0], fn.rows))
    cdef double[:, ::1] values = result
    with nogil:
        for t in range(path.shape[0]):
            interruptible(t, 1024)
            fn.call(&values[t, 0], &path[t, 0], t)
    return result
