# Piecewise polynomials with jets for coefficients: how the kernels see a nonlinearity.
#
# The columns are functions of the mean m of f's input: g₀ = E f(m + w), then Mehler's
# coefficients g_k = scaleᵏ f̄⁽ᵏ⁾(m) / √k!, and last the variance that those leave out.

cdef enum:
    BATCH = 128


@cython.final
cdef class Table:
    """Interpolates `samples[point, column, part]`, which has as many points in each cell as powers.

    `to_powers` takes a cell's points to powers of (m − centre) / half width, and part j adds
    `parts[j]` to a jet. The first and last cell reach to infinity, and may be `straight`.
    """

    cdef Arena arena
    cdef int cells, columns, degree, stride, bins
    cdef bint finite
    cdef double low, bins_per_unit
    cdef double* tops     # upper edge of each cell
    cdef double* centres
    cdef double* rates    # 1 / half width
    cdef double* jets     # [cell][column][vector of the jet][power]
    cdef double* values   # [cell][power][column]: the coefficients without their lanes
    cdef double* slopes   # the same, times the power
    cdef double* work
    cdef int* guide       # the first cell that meets each of `bins` equal intervals

    def __init__(
        self, const double[::1] edges, const double[:, :, :] samples,
        const double[:, ::1] to_powers, const double[:, ::1] parts, bint straight,
    ):
        cdef int i, k, cell = 0, n = to_powers.shape[0], cells = edges.shape[0] - 1
        cdef Py_ssize_t at
        if not (
            cells > 0 and samples.shape[0] == cells * n and to_powers.shape[1] == n > 0
            and samples.shape[2] >= parts.shape[0]
        ):
            raise ValueError("the edges, samples and parts of a table do not fit together")
        self.allocate(cells, samples.shape[1], n - 1, parts.shape[1] - 1)
        cdef const double* padded_parts = self.arena.take_jets(parts, self.stride)
        for i in range(self.cells):
            self.centres[i] = 0.5 * (edges[i] + edges[i + 1])
            self.rates[i] = 2 / (edges[i + 1] - edges[i])
            if i < self.cells - 1:
                self.tops[i] = edges[i + 1]
            for k in range(self.columns):
                self.interpolate(i, k, samples, to_powers, padded_parts, parts.shape[0])
        if straight:
            self.straighten(0)
            self.straighten(cells - 1)
        self.finite = True
        for at in range(<Py_ssize_t>cells * self.columns * n * self.stride):
            self.finite &= fabs(self.jets[at]) < INFINITY
        self.low, self.bins_per_unit = edges[0], self.bins / (edges[self.cells] - edges[0])
        for i in range(self.bins):
            while self.tops[cell] < self.low + (i - 1e-6) / self.bins_per_unit:
                cell += 1
            self.guide[i] = cell

    cdef void interpolate(
        self, int cell, int column, const double[:, :, :] samples,
        const double[:, ::1] to_powers, const double* parts, int count,
    ) noexcept nogil:
        cdef int i, j, d, n = self.degree + 1
        cdef Py_ssize_t row = (<Py_ssize_t>cell * self.columns + column) * n
        cdef vec* jets = <vec*>(self.jets + row * self.stride)
        cdef double c
        for j in range(count):
            for d in range(n):
                c = 0
                for i in range(n):
                    c += to_powers[d, i] * samples[cell * n + i, column, j]
                for i in range(self.stride // WIDTH):
                    jets[i * n + d] += c * (<const vec*>(parts + j * self.stride))[i]
        for d in range(n):
            self.put_value(cell, column, d, first(jets[d]))

    cdef void straighten(self, int cell) noexcept nogil:
        """Make an outer cell straight, or flat: rounding must not grow along it."""
        cdef int i, k, d, lane, n = self.degree + 1
        cdef Py_ssize_t row
        cdef double largest
        cdef double* jet
        for k in range(self.columns):
            row = (<Py_ssize_t>cell * self.columns + k) * n
            for lane in range(self.stride):
                largest, i = 0, lane // WIDTH * WIDTH * n + lane % WIDTH
                for d in range(self.cells):
                    jet = self.jets + (<Py_ssize_t>d * self.columns + k) * n * self.stride
                    largest = max(largest, fabs(jet[i]))
                jet = self.jets + row * self.stride + i
                for d in range(1, n):
                    if d > 1 or fabs(jet[WIDTH]) <= 1e-12 * largest:
                        jet[d * WIDTH] = 0
                    if lane == 0:
                        self.put_value(cell, k, d, jet[d * WIDTH])

    cdef int allocate(self, int cells, int columns, int degree, int lanes) except -1:
        cdef size_t rows = <size_t>cells * columns * (degree + 1)
        self.cells, self.columns, self.degree = cells, columns, degree
        self.stride, self.bins = padded(1 + lanes), 16 * cells
        self.arena = Arena()
        self.tops, self.centres = self.arena.take(cells), self.arena.take(cells)
        self.rates, self.guide = self.arena.take(cells), self.arena.take_ints(self.bins)
        self.jets, self.values = self.arena.take(rows * self.stride), self.arena.take(rows)
        self.slopes, self.work = self.arena.take(rows), self.arena.take(rows // cells * self.stride)
        self.tops[cells - 1], self.rates[0] = INFINITY, 1
        return 0

    cdef inline void put_value(self, int cell, int column, int power, double c) noexcept nogil:
        cdef Py_ssize_t at = (<Py_ssize_t>cell * (self.degree + 1) + power) * self.columns + column
        self.values[at], self.slopes[at] = c, power * c

    cdef inline void put(self, int column, int power, const double* jet, int size) noexcept nogil:
        """Set a coefficient of the first cell."""
        cdef int i, n = self.degree + 1
        cdef double* start = self.jets + column * n * self.stride + power * WIDTH
        self.put_value(0, column, power, jet[0])
        for i in range(size):
            start[i // WIDTH * WIDTH * n + i % WIDTH] = jet[i]

    cdef void expand(self, const double* c, const double* s, int stride) noexcept nogil:
        """Become the one cell of the polynomial with coefficients c, under the variance s."""
        cdef int i, j, k, lane, n = self.degree + 1, width = self.stride
        cdef double factor
        cdef double* g = self.work
        memset(g, 0, self.columns * n * width * sizeof(double))
        # f̄ = Σᵢ (s/2)ⁱ f⁽²ⁱ⁾ / i!, by Horner's rule in s d²/dm²
        for i in range(self.degree // 2 + 1, 0, -1):
            for j in range(n):
                memcpy(g + j * width, c + j * stride, stride * sizeof(double))
                if j + 2 < n:
                    factor = (j + 1) * (j + 2) / (2.0 * i)
                    add_product(g + j * width, factor, s, g + (j + 2) * width, stride)
        for k in range(1, min(self.columns, n)):
            for j in range(n - k):
                factor = (j + 1) / sqrt(k)
                for lane in range(stride):
                    g[(k * n + j) * width + lane] = factor * g[((k - 1) * n + j + 1) * width + lane]
        for i in range(self.columns * n):
            self.put(i // n, i % n, g + i * width, stride)

    cdef void apply(
        self, int stride, int active, const double* m, Py_ssize_t m_step,
        double* out, Py_ssize_t out_step, int count,
    ) noexcept nogil:
        """Evaluate every column at `count` jets m."""
        cdef int size
        while count > 0:
            size = min(count, BATCH)
            if self.degree == 7:
                look_up(self, 7, stride, active, m, m_step, out, out_step, size)
            elif self.degree == 3:
                look_up(self, 3, stride, active, m, m_step, out, out_step, size)
            elif self.degree == 2:
                look_up(self, 2, stride, active, m, m_step, out, out_step, size)
            else:
                look_up(self, self.degree, stride, active, m, m_step, out, out_step, size)
            m, out, count = m + size * m_step, out + size * out_step, count - size

    def __call__(self, const double[:, ::1] m):
        """The columns at the jets m, shape (len(m), columns, 1 + lanes)."""
        cdef int count = m.shape[0], lanes = m.shape[1] - 1, stride = jet_stride(lanes)
        cdef Arena arena = Arena()
        cdef double* out = arena.take(count * self.columns * stride)
        cdef double* jets = arena.take_jets(m, stride)
        self.apply(stride, stride, jets, stride, out, self.columns * stride, count)
        return export(out, count * self.columns, stride, lanes).reshape(count, self.columns, -1)


cdef inline void horner(
    const double* c, Py_ssize_t columns, int degree, const Py_ssize_t* starts, const double* x,
    double* out, int count,
) noexcept nogil:
    """A vector of columns at each x, from the coefficients [power][column] at each of `starts`."""
    cdef Py_ssize_t t, d
    cdef double total
    cdef vec totals
    if degree < 0:
        memset(out, 0, count * sizeof(vec))
    elif columns == 1:
        for t in range(count):
            total = c[starts[t] + degree]
            for d in range(degree - 1, -1, -1):
                total = total * x[t] + c[starts[t] + d]
            out[t * WIDTH] = total
    else:
        for t in range(count):
            totals = (<const vec*>(c + starts[t] + degree * columns))[0]
            for d in range(degree - 1, -1, -1):
                totals = totals * x[t] + (<const vec*>(c + starts[t] + d * columns))[0]
            (<vec*>out)[t] = totals


cdef inline void look_up(
    Table table, int degree, int stride, int active, const double* m, Py_ssize_t m_step,
    double* out, Py_ssize_t out_step, int count,
) noexcept nogil:
    # Short loops, one for each link of the chain cell → slope → jet, let samples overlap.
    cdef Py_ssize_t t, k, d, group, cell = 0, width = table.stride, row = degree + 1
    cdef Py_ssize_t columns = table.columns, rows = columns * row
    cdef double x, position, last = table.bins - 1
    cdef vec jet, keep
    cdef const double* c
    cdef const double* tops = table.tops
    cdef Py_ssize_t starts[BATCH]
    cdef double places[BATCH]
    cdef double rates[BATCH]
    cdef double slopes[BATCH]
    cdef double found[BATCH * WIDTH]
    for t in range(count):
        x = m[t * m_step]
        if table.cells > 1:
            position = (x - table.low) * table.bins_per_unit
            position = position if position > 0 else 0.0
            cell = table.guide[<int>(position if position < last else last)]
            cell += x > tops[cell]
            while x > tops[cell]:
                cell += 1
        starts[t], rates[t] = cell * rows, table.rates[cell]
        places[t] = (x - table.centres[cell]) * rates[t]
    for k in range(columns):
        if k % WIDTH == 0:  # the values of a vector of columns, or else their slopes
            if stride == 1:
                horner(table.values + k, columns, degree, starts, places, found, count)
            else:
                c = table.slopes + k + columns
                horner(c, columns, degree - 1, starts, places, found, count)
        if stride == 1:
            for t in range(count):
                out[t * out_step + k] = found[t * WIDTH + k % WIDTH]
            continue
        for t in range(count):
            slopes[t] = found[t * WIDTH + k % WIDTH] * rates[t]
        for group in range(active // WIDTH):
            keep = (1.0 - ZERO) if group else (1.0 - ONE)
            for t in range(count):
                jet = ZERO
                if group * WIDTH < width:
                    c = table.jets + ((starts[t] + k * row) * width + group * WIDTH * row)
                    jet = (<vec*>c)[degree]
                    for d in range(degree - 1, -1, -1):
                        jet = places[t] * jet + (<vec*>c)[d]
                (<vec*>(out + t * out_step + k * stride))[group] = (
                    jet + slopes[t] * keep * (<vec*>(m + t * m_step))[group]
                )
