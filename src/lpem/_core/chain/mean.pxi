# The mean of one experiment, a chunk at a time: μ = G2 f̄(G1 f0(u), s) + offset, on jets.
#
# Signals are stored [time][channel][jet], and f's output [time][channel][column][jet].

from cpython.exc cimport PyErr_CheckSignals

cdef enum:
    WORK_PER_CHECK = 100000000  # operations between two looks for Ctrl-C


cdef inline int interruptible(double* done, double work) except -1 nogil:
    done[0] += work
    if done[0] > WORK_PER_CHECK:
        done[0] = 0
        with gil:
            PyErr_CheckSignals()
    return 0


@cython.final
cdef class Static:
    """One nonlinearity within a run, with the variance of the noise that enters it."""

    cdef Static following
    cdef Table table, transient  # for the stationary variance, and for each one on the way there
    cdef object callback
    cdef double* polynomial
    cdef int stride, lanes, columns
    # A noise that starts at rest has the variance s = var·Σh², h being H's impulse response.
    cdef bint rising
    cdef Py_ssize_t onset, settled
    cdef Filter shaping
    cdef double* var
    cdef double* total
    cdef double* impulse
    cdef double* variances

    cdef int apply(
        self, Py_ssize_t clock, int active, const double* m, Py_ssize_t m_step,
        double* out, Py_ssize_t out_step, int count,
    ) except -1 nogil:
        cdef int t, early = 0, s = self.stride
        if self.rising and clock < self.settled:
            early = <int>min(count, self.settled - clock)
            self.rise(clock, early)
            if self.polynomial == NULL:
                self.call(m, m_step, self.variances, out, out_step, early)
            else:
                for t in range(early):
                    self.transient.expand(self.polynomial, self.variances + t * s, s)
                    self.transient.apply(s, active, m + t * m_step, 0, out + t * out_step, 0, 1)
            m, out, count = m + early * m_step, out + early * out_step, count - early
        if count and self.table is None:
            self.look_up(active, m, m_step, out, out_step, count)
        elif count:
            self.table.apply(s, active, m, m_step, out, out_step, count)
        return 0

    cdef void rise(self, Py_ssize_t clock, int count) noexcept nogil:
        cdef int t, s = self.stride
        for t in range(count):
            self.impulse[t * s] = clock + t == self.onset
        run_filter(&self.shaping, s, self.impulse, s, self.variances, s, count, False)
        for t in range(count):
            add_product(self.total, 1, self.variances + t * s, self.variances + t * s, s)
            memset(self.variances + t * s, 0, s * sizeof(double))
            add_product(self.variances + t * s, 1, self.var, self.total, s)

    cdef int look_up(
        self, int active, const double* m, Py_ssize_t m_step,
        double* out, Py_ssize_t out_step, int count,
    ) except -1 with gil:
        """A user's f, from a table of the range of m if that serves."""
        cdef Table table = self.callback.table_for(export(m, count, m_step, 0))
        if table is None or not table.finite:
            return self.call(m, m_step, NULL, out, out_step, count)
        with nogil:
            table.apply(self.stride, active, m, m_step, out, out_step, count)
        return 0

    cdef int call(
        self, const double* m, Py_ssize_t m_step, const double* variances,
        double* out, Py_ssize_t out_step, int count,
    ) except -1 with gil:
        cdef int t, k, s = self.stride
        cdef const double[:, :, ::1] result = self.callback(
            export(m, count, m_step, self.lanes),
            None if variances == NULL else export(variances, count, s, self.lanes),
        )
        for t in range(count):
            for k in range(self.columns):
                memcpy(out + t * out_step + k * s, &result[t, k, 0], (1 + self.lanes) * 8)
        return 0


@cython.final
cdef class Signals:
    """The signals of a chain for the input u. `ChainAt.signals` has the arguments."""

    cdef Arena arena
    cdef object layout
    cdef object record
    cdef const double* u  # `samples` rows, from the time `origin`
    cdef double* past     # the `dead_time` rows before those, or NULL if they equal the first
    cdef double* level    # what is subtracted from each channel of u
    cdef int* settles     # for each filter, whether it has an equilibrium to start from
    cdef int* lags        # [tap][channel of u, lag]
    cdef int taps, postponed, dead_time
    cdef int begin        # the time at which the filters have the start state
    cdef readonly int lanes
    cdef int stride, active, own_lanes, chunk, columns
    cdef int nu, nx, ny, first_filters, filters, states
    cdef Py_ssize_t clock, origin, samples
    cdef bint periodic, at_rest, resting
    cdef double work, done
    cdef Static f0, f
    cdef Filter* bank
    cdef double* jets
    cdef double* offset
    cdef double* raw
    cdef double* shaped
    cdef double* m
    cdef double* g
    cdef double* mu
    cdef double* scratch

    def __init__(
        self, layout, const double[:, ::1] jets, curves, const double[:, ::1] u, str initial,
        const double[:, ::1] start, Py_ssize_t lead_in, int chunk, levels, dict slow_states,
    ):
        cdef int i, j, row, order, s, state = 0
        self.arena, self.layout, self.record, self.samples = Arena(), layout, u, u.shape[0]
        self.u = &u[0, 0] if u.shape[1] else NULL
        self.nu, self.nx, self.ny, self.states = layout.sizes
        self.own_lanes = jets.shape[1] - 1
        self.lanes = max(self.own_lanes, 0 if start is None else start.shape[1] - 1)
        s = self.stride = self.active = jet_stride(self.lanes)
        self.periodic, self.at_rest = initial == "periodic", initial == "zero"
        self.resting = initial == "estimate" and start is None
        self.clock = -lead_in
        self.taps, self.postponed = len(layout.taps), layout.postponed
        self.lags, self.dead_time = self.arena.take_ints(2 * self.taps), layout.dead_time
        for i, (channel, lag) in enumerate(layout.taps):
            self.lags[2 * i], self.lags[2 * i + 1] = channel, lag
        if initial == "estimate" and start is not None:
            self.begin = self.dead_time
        self.level, self.chunk = self.arena.take(self.nu), chunk
        for i, value in enumerate(levels):
            self.level[i] = value
        f0, f, self.columns = curves
        self.jets = self.arena.take_jets(jets, s)
        self.offset = self.jets + <int>layout.offset * s
        self.first_filters = len(layout.G1)
        self.filters = self.first_filters + len(layout.G2)
        self.bank = <Filter*>self.arena.take(self.filters * sizeof(Filter) // 8 + 1)
        self.settles = self.arena.take_ints(self.filters)
        for i, (row, order, source, target, centre) in enumerate(layout.G1 + layout.G2):
            self.make(self.bank + i, row, order, centre)
            self.bank[i].source, self.bank[i].target = source, target
            self.settles[i] = i not in slow_states
            for j, value in enumerate(slow_states.get(i, ()) if self.resting else ()):
                self.bank[i].z[j * s] = value
            if start is not None and order:
                self.bank[i].z = self.arena.take_jets(start[state : state + order], s)
            state += order
        self.f0, self.f = self.stages(f0, 1), self.stages(f, self.columns)
        self.raw = self.shaped = self.signal(self.taps)
        if self.f0 is not None:
            self.shaped = self.signal(self.taps)
        self.m = self.signal(self.nx) if self.first_filters else self.shaped
        self.g = self.signal(self.nx * self.columns) if self.f is not None else self.m
        self.mu, self.scratch = self.signal(self.ny), self.arena.take(s)
        self.work = s * (20.0 + 4 * self.states + 8 * self.nx * self.columns + s)

    cdef double* signal(self, int channels) except NULL:
        return self.arena.take(<size_t>self.chunk * channels * self.stride)

    cdef int make(self, Filter* f, int row, int order, double centre) except -1:
        cdef double* b = self.jets + row * self.stride
        return make_filter(
            f, self.arena, b, b + (order + 1) * self.stride, order, centre, self.stride, self.chunk
        )

    cdef Static stages(self, curves, int columns):
        cdef Static stage = None, following
        cdef int s = self.stride
        for curve in reversed(curves):
            following, stage = stage, Static()
            stage.following, stage.columns = following, columns
            stage.stride, stage.lanes = s, self.lanes
            row, degree, centre, variance, stage.table, stage.callback, rise = curve
            if degree >= 0:
                stage.polynomial = self.jets + <int>row * s
                stage.table, stage.transient = Table.__new__(Table), Table.__new__(Table)
                stage.table.allocate(1, columns, degree, self.lanes)
                stage.table.centres[0] = centre
                stage.table.expand(stage.polynomial, self.jets + <int>variance * s, s)
            if rise is not None:
                row, order, var, stage.onset, stage.settled = rise
                stage.rising, stage.var = True, self.jets + <int>var * s
                self.make(&stage.shaping, row, order, 0)
                stage.total = self.arena.take(s)
                stage.impulse, stage.variances = self.signal(1), self.signal(1)
                if degree >= 0:
                    stage.transient.allocate(1, columns, degree, self.lanes)
                    stage.transient.centres[0] = centre
        return stage

    cdef inline int before(self, Py_ssize_t time, int count) noexcept nogil:
        """How many of the next `count` samples come before `time`."""
        return <int>max(0, min(count, time - self.clock))

    cdef void read(self, int tap, int count) noexcept nogil:
        """Fetch the next `count` inputs of a tap. After the record, u repeats."""
        cdef Py_ssize_t nu = self.nu, step = self.taps * self.stride
        cdef Py_ssize_t at = self.clock - self.origin - self.lags[2 * tap + 1]
        cdef int i, run, t = 0 if self.periodic else <int>max(0, min(count, -at))
        cdef const double* u = self.u + self.lags[2 * tap]
        cdef double* out = self.raw + tap * self.stride
        cdef double level = self.level[self.lags[2 * tap]]
        for i in range(t):
            out[i * step] = -level + (u[0] if self.past == NULL else self.past[
                (self.dead_time + at + i) * nu + self.lags[2 * tap]
            ])
        at = (at + t) % self.samples
        at += self.samples if at < 0 else 0
        while t < count:
            run = <int>min(count - t, self.samples - at)
            for i in range(run):
                out[(t + i) * step] = u[(at + i) * nu] - level
            t, at = t + run, 0

    cdef int advance(self, int count) except -1 nogil:
        """Compute the next `count` samples."""
        cdef Py_ssize_t s = self.stride
        cdef int t, i, j, taps = self.taps, ny = self.ny
        cdef int columns = 1 if self.f is None else self.columns
        for i in range(taps):
            self.read(i, count)
        if self.f0 is not None:
            through(self.f0, self, self.raw, self.shaped, taps, count)
        for i in range(taps if self.at_rest else 0):
            for t in range(self.before(self.lags[2 * i + 1], count)):
                memset(self.shaped + (t * taps + i) * s, 0, s * sizeof(double))
        self.mix(0, self.first_filters, self.shaped, taps, 1, self.m, self.nx, count)
        if self.f is not None:
            through(self.f, self, self.m, self.g, self.nx, count)
            if self.at_rest:
                memset(self.g, 0, self.before(self.postponed, count) * self.nx * columns * s * 8)
        cdef const double* base = self.g
        if self.filters > self.first_filters:
            i = self.nx if self.first_filters else taps
            self.mix(self.first_filters, self.filters, base, i, columns, self.mu, ny, count)
            base, columns = self.mu, 1
        elif self.nx == 0:
            base, columns = self.scratch, 0  # a time series: zeros
        for i in range(ny):
            if s == 1:
                for t in range(count):
                    self.mu[t * ny + i] = base[(t * ny + i) * columns] + self.offset[i]
            for j in range(self.active // WIDTH):
                for t in range(count):
                    (<vec*>(self.mu + (t * ny + i) * s))[j] = (
                        (<vec*>(base + (t * ny + i) * columns * s))[j]
                        + (<vec*>(self.offset + i * s))[j]
                    )
        self.clock += count
        self.resting = False
        return interruptible(&self.done, self.work * count)

    cdef void mix(
        self, int begin, int end, const double* x, int inputs, int columns,
        double* y, int outputs, int count,
    ) noexcept nogil:
        """Run the filters of one linear block, which are listed output by output."""
        cdef Py_ssize_t s = self.stride
        cdef double* out
        cdef int i, k, t, idle = self.before(self.begin, count) if self.begin else 0
        cdef bint add
        cdef Filter* f
        for i in range(begin, end):
            f = self.bank + i
            if self.resting and self.settles[i]:
                equilibrate(f, x + f.source * columns * s, self.scratch)
            add = i > begin and f.target == self.bank[i - 1].target
            for t in range(idle):  # the start state waits for `begin`, and holds its output
                out = y + (t * outputs + f.target) * s
                if not add:
                    memset(out, 0, s * sizeof(double))
                add_product(out, 1, f.b, x + (t * inputs + f.source) * columns * s, s)
                for k in range(s if f.order else 0):
                    out[k] += f.z[k]
            run_filter(
                f, self.active, x + (idle * inputs + f.source) * columns * s,
                inputs * columns * s, y + (idle * outputs + f.target) * s, outputs * s,
                count - idle, add,
            )

    cdef int run_to(self, Py_ssize_t end) except -1 nogil:
        while self.clock < end:
            self.advance(<int>min(self.chunk, end - self.clock))
        return 0

    def state(self, Py_ssize_t time):
        """The filters' states at `time`, as jets."""
        cdef double* kept = self.arena.take(self.states * self.stride)
        cdef int i, row = 0
        with nogil:
            self.run_to(time)
        for i in range(self.filters):
            memcpy(kept + row * self.stride, self.bank[i].z, self.bank[i].order * self.stride * 8)
            row += self.bank[i].order
        return export(kept, self.states, self.stride, self.lanes)

    def whole(self, bint latent=False):
        """μ, or with `latent` the input of f, as jets (N, channels, 1 + lanes)."""
        cdef int channels = self.nx if latent else self.ny
        result = np.empty((self.samples, channels, 1 + self.lanes))
        cdef double[:, :, ::1] out = result
        if channels:
            with nogil:
                self.write(self.m if latent else self.mu, channels, &out[0, 0, 0])
        return result

    cdef int write(self, const double* signal, int channels, double* out) except -1 nogil:
        """Run through the record, and copy one of the signals out."""
        cdef int count
        self.run_to(0)
        while self.clock < self.samples:
            count = <int>min(self.chunk, self.samples - self.clock)
            self.advance(count)
            unpad(signal, count * channels, self.stride, self.lanes, out)
            out += count * channels * (1 + self.lanes)
        return 0


cdef int through(
    Static stage, Signals signals, const double* x, double* y, int channels, int count
) except -1 nogil:
    """Pass each channel of x through its stage."""
    cdef Py_ssize_t s = signals.stride, width = stage.columns * s
    stage.apply(signals.clock, signals.active, x, channels * s, y, channels * width, count)
    if stage.following is not None:
        through(stage.following, signals, x + s, y + width, channels, count)
    return 0
