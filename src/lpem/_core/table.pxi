# Piecewise polynomials with jets for coefficients: how the kernels see a nonlinearity.
#
# The columns are functions of the mean m of f's input: g₀ = E f(m + w), then Mehler's
# coefficients g_k = scaleᵏ f̄⁽ᵏ⁾(m) / √k!, and last the variance that those leave out.

cdef class Table:
    """`coefficients[cell, column, power]` are jets, in powers of (m − centre) / half width.

    The first and last cell reach to infinity.
    """

    cdef Arena arena
    cdef int cells, columns, degree, stride, bins
    cdef double low, bins_per_unit
    cdef double* tops     # upper edge of each cell
    cdef double* centres
    cdef double* rates    # 1 / half width
    cdef double* jets
    cdef double* values   # the same coefficients without their lanes
    cdef int* guide       # the first cell that meets each of `bins` equal intervals

    def __init__(self, const double[::1] edges, const double[:, :, :, ::1] coefficients):
        cdef int i, k, d, row, cell = 0
        self.allocate(
            coefficients.shape[0], coefficients.shape[1], coefficients.shape[2] - 1,
            coefficients.shape[3] - 1,
        )
        for i in range(self.cells):
            self.centres[i] = 0.5 * (edges[i] + edges[i + 1])
            self.rates[i] = 2 / (edges[i + 1] - edges[i])
            if i < self.cells - 1:
                self.tops[i] = edges[i + 1]
            for k in range(self.columns):
                for d in range(self.degree + 1):
                    row = (i * self.columns + k) * (self.degree + 1) + d
                    self.values[row] = coefficients[i, k, d, 0]
                    memcpy(
                        self.jets + row * self.stride, &coefficients[i, k, d, 0],
                        coefficients.shape[3] * sizeof(double),
                    )
        self.low, self.bins_per_unit = edges[0], self.bins / (edges[self.cells] - edges[0])
        for i in range(self.bins):
            while self.tops[cell] < self.low + (i - 1e-6) / self.bins_per_unit:
                cell += 1
            self.guide[i] = cell

    cdef int allocate(self, int cells, int columns, int degree, int lanes) except -1:
        cdef size_t rows = <size_t>cells * columns * (degree + 1)
        self.cells, self.columns, self.degree = cells, columns, degree
        self.stride, self.bins = padded(1 + lanes), 16 * cells
        self.arena = Arena()
        self.tops, self.centres = self.arena.take(cells), self.arena.take(cells)
        self.rates, self.guide = self.arena.take(cells), self.arena.take_ints(self.bins)
        self.jets, self.values = self.arena.take(rows * self.stride), self.arena.take(rows)
        self.tops[cells - 1], self.rates[0] = INFINITY, 1
        return 0

    cdef void expand(self, const double* c, const double* s, int stride) noexcept nogil:
        """Become the one cell of the polynomial with coefficients c, under the variance s."""
        cdef int i, j, k, lane, n = self.degree + 1, width = self.stride
        cdef double factor
        cdef double* g = self.jets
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
            self.values[i] = g[i * width]

    cdef void apply(
        self, int stride, int active, const double* m, Py_ssize_t m_step,
        double* out, Py_ssize_t out_step, int count,
    ) noexcept nogil:
        """Evaluate every column at `count` jets m."""
        if self.degree == 7:
            look_up(self, 7, stride, active, m, m_step, out, out_step, count)
        elif self.degree == 3:
            look_up(self, 3, stride, active, m, m_step, out, out_step, count)
        elif self.degree == 2:
            look_up(self, 2, stride, active, m, m_step, out, out_step, count)
        else:
            look_up(self, self.degree, stride, active, m, m_step, out, out_step, count)

    def __call__(self, const double[:, ::1] m):
        """The columns at the jets m, shape (len(m), columns, 1 + lanes)."""
        cdef int count = m.shape[0], lanes = m.shape[1] - 1, stride = jet_stride(lanes)
        cdef Arena arena = Arena()
        cdef double* out = arena.take(count * self.columns * stride)
        cdef double* jets = arena.take_jets(m, stride)
        self.apply(stride, stride, jets, stride, out, self.columns * stride, count)
        return export(out, count * self.columns, stride, lanes).reshape(count, self.columns, -1)


cdef inline void look_up(
    Table table, int degree, int stride, int active, const double* m, Py_ssize_t m_step,
    double* out, Py_ssize_t out_step, int count,
) noexcept nogil:
    cdef int t, k, d, group, lane, cell = 0
    cdef int columns = table.columns, width = table.stride, cells = table.cells
    cdef Py_ssize_t row
    cdef double x, position, total, slope, last = table.bins - 1
    cdef vec jet, moved
    cdef const double* c
    for t in range(count):
        x = m[t * m_step]
        if cells > 1:
            position = (x - table.low) * table.bins_per_unit
            position = position if position > 0 else 0.0
            cell = table.guide[<int>(position if position < last else last)]
            cell += x > table.tops[cell]
            while x > table.tops[cell]:
                cell += 1
        x = (x - table.centres[cell]) * table.rates[cell]
        for k in range(columns):
            row = (<Py_ssize_t>cell * columns + k) * (degree + 1)
            c = table.values + row
            total, slope = c[degree], 0.0
            if stride == 1:
                for d in range(degree - 1, -1, -1):
                    total = total * x + c[d]
                out[t * out_step + k] = total
                continue
            for d in range(degree - 1, -1, -1):
                slope = slope * x + total
                total = total * x + c[d]
            slope *= table.rates[cell]
            moved = lanes_of((<vec*>(m + t * m_step))[0])
            for group in range(active // WIDTH):
                lane = group * WIDTH
                if lane:
                    moved = (<vec*>(m + t * m_step + lane))[0]
                jet = ZERO
                if lane < width:
                    c = table.jets + row * width + lane
                    jet = (<vec*>(c + degree * width))[0]
                    for d in range(degree - 1, -1, -1):
                        jet = x * jet + (<vec*>(c + d * width))[0]
                (<vec*>(out + t * out_step + k * stride + lane))[0] = jet + slope * moved
