# One pass over an experiment: residuals, through the Kalman filter if there is one, into sums or
# arrays. Only a chunk of any signal is held at a time.

from lpem.errors import NotPositiveDefinite

cdef enum:
    OE_QPEM, OE_WQPEM, OL_QPEM, OL_WQPEM
    ROWS = 16384  # samples that `rows` gives at a time

cdef double WITHIN_LIMIT = 0.8214  # as in models/point.py


cdef void add_gram(
    const double* rows, int count, int stride, int active, double* gram
) noexcept nogil:
    """gram += rowsᵀ rows, in the blocks on and above the diagonal."""
    cdef int a, b, t, i
    cdef vec total[WIDTH]
    cdef vec right
    cdef const double* row
    cdef double square = 0
    if stride == 1:
        for t in range(count):
            square += rows[t] * rows[t]
        gram[0] += square
    for a in range(active // WIDTH):
        for b in range(a, active // WIDTH):
            for i in range(WIDTH):
                total[i] = ZERO
            for t in range(count):
                row = rows + <Py_ssize_t>t * stride
                right = (<vec*>row)[b]
                for i in range(WIDTH):
                    total[i] += row[a * WIDTH + i] * right
            for i in range(WIDTH):
                (<vec*>(gram + (a * WIDTH + i) * stride))[b] += total[i]


cdef inline void scale_jet(
    double* out, const double* jet, double factor, int active
) noexcept nogil:
    cdef int i
    if active == 1:
        out[0] = factor * jet[0]
    for i in range(active // WIDTH):
        (<vec*>out)[i] = factor * (<vec*>jet)[i]


@cython.final
cdef class Errors:
    """The errors of one experiment, or for `sums` of several. Each method uses the object up.

    The residual is y − μ of `signals`, or else the given `columns`. It is filtered under the Σ of
    `noise` = (signals, form, scales, warm-up, settled, hand-over), if given. Σ has derivatives
    only if the two signals are one.
    """

    cdef Arena arena
    cdef Signals signals, source
    cdef object form  # owns tables that the systems point to
    cdef object record
    cdef const double* y  # from the time `origin` up to `samples`
    cdef const double[:, :, ::1] columns
    cdef int ny, lanes, stride, active, chunk, band, groups, var_stride
    cdef Py_ssize_t origin, samples, clock, warm_up
    cdef Py_ssize_t settling, hand_over  # the time that the gains need, and when they have had it
    cdef double work, done
    cdef Kalman* filters
    cdef Filter inverse  # 1/H, which takes over from the Kalman filter of a linear model
    cdef bint predictor  # whether v shares the states of G; see `hand_state_to_mean`
    cdef const double* steady_var
    cdef const double* limits  # Huber's, for each channel; or NULL
    # What the criterion has beyond the squares of `e`, with a product of λ that waits for its log.
    cdef double rest, product
    cdef double* second  # the rows that come from log λ
    cdef double* residual
    cdef char* seen
    cdef Chunk c
    # The finished chunk: `count` samples from `time`.
    cdef Py_ssize_t time
    cdef int count, var_step
    cdef double* e
    cdef double* var
    cdef char* observed

    def __init__(
        self, Signals signals, const double[:, :, ::1] columns, const double[:, ::1] y, noise
    ):
        cdef int i, row, order
        cdef Kalman* kf
        cdef double one = 1
        cdef Py_ssize_t settled
        cdef const double* shaping
        self.arena, self.signals, self.columns, self.record = Arena(), signals, columns, y
        self.y, self.samples, self.ny = &y[0, 0], y.shape[0], y.shape[1]
        self.lanes = columns.shape[2] - 1 if signals is None else signals.lanes
        self.stride = self.active = jet_stride(self.lanes)
        self.settling = -1
        if noise is not None:
            self.source, self.form, scales, self.warm_up, settled, self.settling = noise
        self.chunk = (self.source if signals is None else signals).chunk
        if noise is not None:
            self.chunk = min(self.chunk, self.source.chunk)
            layout, self.var_stride = self.source.layout, self.source.stride
            self.groups = max(1, (self.source.lanes + WIDTH - 2) // (WIDTH - 1))
            self.filters = <Kalman*>self.arena.take(self.groups * sizeof(Kalman) // 8 + 1)
            for i in range(self.groups):
                kf = self.filters + i
                select_group(&kf.group, i, self.source.lanes)
                if self.var_stride > 1:
                    make_system[vec](
                        &kf.system, self.arena, layout, self.form, scales, self.source.jets,
                        self.var_stride, &kf.group, -self.warm_up, ONE,
                    )
                else:
                    make_system[double](
                        &kf.system, self.arena, layout, self.form, scales, self.source.jets,
                        1, &kf.group, -self.warm_up, one,
                    )
                kf.system.settled = -self.warm_up if settled < 0 else settled + kf.system.band
                make_kalman(kf, self.arena, min(self.var_stride, WIDTH), self.stride)
            self.band = kf.system.band
            self.work = self.groups * 8.0 * (self.ny + kf.states) * (
                kf.states + kf.system.starts[kf.system.rows] + self.stride
            ) + 8.0 * self.groups * self.band * kf.system.columns
            self.c.e = self.arena.take(self.chunk * self.ny * self.stride)
            self.c.var = self.arena.take(self.chunk * self.ny * self.var_stride)
            self.c.g_stride, self.c.stride = self.var_stride, self.stride
            self.predictor = signals is not None and signals.layout is layout and layout.predictor
            if self.settling >= 0:
                row, order, _, centres = layout.v
                self.steady_var = self.source.jets + (row + 2 * order + 2) * self.var_stride
                shaping = self.source.jets + row * self.var_stride
                self.invert(shaping, order, centres[0] if centres else 0)
        self.residual = self.arena.take((self.chunk + self.band) * self.ny * self.stride)
        self.seen = <char*>self.arena.take((self.chunk + self.band) * self.ny // 8 + 1)
        self.c.residual, self.c.seen = self.residual, self.seen
        self.plan_hand_over()

    cdef void plan_hand_over(self) noexcept nogil:
        cdef Py_ssize_t i
        self.hand_over = min(self.settling, 0) if self.predictor else self.settling
        for i in range(self.samples - 1 if self.settling >= 0 else -1, -1, -1):
            if self.y[i] != self.y[i]:  # the gains settle anew after the last gap
                self.hand_over = -1 if 2 * i > self.samples else self.settling + i + 1
                break

    cdef int invert(self, const double* shaping, int order, double centre) except -1:
        cdef int i, s = self.stride
        cdef double* jets = self.arena.take((2 * order + 2) * s)
        for i in range(2 * order + 2):
            memcpy(jets + i * s, shaping + i * self.var_stride, self.var_stride * sizeof(double))
        return make_filter(
            &self.inverse, self.arena, jets + (order + 1) * s, jets, order, centre, s, self.chunk
        )

    cdef int absorb(self, int count, const double* g, Py_ssize_t g_step) except -1 nogil:
        """Run the Kalman filters over the residuals that have come out of the window."""
        cdef int i, done
        self.c.count, self.c.g, self.c.g_step = count, g, g_step
        if self.var_stride > 1:
            memset(self.c.e, 0, count * self.ny * self.stride * sizeof(double))
            memset(self.c.var, 0, count * self.ny * self.stride * sizeof(double))
        for i in range(self.groups):
            done = filter_chunk(self.filters + i, &self.c)
            if done < count:
                with gil:
                    raise NotPositiveDefinite(self.clock - self.band + done)
            interruptible(&self.done, self.work * count / self.groups)
        return 0

    cdef inline Py_ssize_t g_step(self) noexcept nogil:
        return self.source.nx * self.source.columns * self.source.stride

    cdef int lead_in(self) except -1 nogil:
        """Bring the signals, and the noise in G2, up to the start of a periodic record."""
        cdef int count
        if self.source is not None and self.source.periodic:
            self.source.run_to(-self.warm_up)
            while self.source.clock < 0:
                count = <int>min(self.chunk, -self.source.clock)
                self.source.advance(count)
                self.absorb(count, self.source.g, self.g_step())
            self.warm_up = 0
        if self.signals is not None:
            self.signals.run_to(0)
        return 0

    cdef void subtract(self, int count) noexcept nogil:
        """Put the next residuals behind the `band` that still wait."""
        cdef Py_ssize_t s = self.stride, waiting = self.band * self.ny
        cdef int i, j, entries = <int>max(0, min(count, self.samples - self.clock)) * self.ny
        cdef double* out = self.residual + waiting * s
        cdef char* seen = self.seen + waiting
        cdef const double* y = self.y + (self.clock - self.origin) * self.ny
        cdef const double* mu
        cdef const double* given
        if self.signals is not None:
            mu = self.signals.mu
            if s == 1:
                for i in range(entries):
                    out[i] = y[i] - mu[i] if y[i] == y[i] else 0.0
            else:
                for i in range(entries):
                    (<vec*>(out + i * s))[0] = y[i] * ONE - (<vec*>(mu + i * s))[0]
                    for j in range(1, self.active // WIDTH):
                        (<vec*>(out + i * s))[j] = -(<vec*>(mu + i * s))[j]
        elif entries:
            given = &self.columns[self.clock, 0, 0]
            for j in range(1 + self.lanes):
                for i in range(entries):
                    out[i * s + j] = given[i * (1 + self.lanes) + j]
        j = 0
        for i in range(entries):
            seen[i] = y[i] == y[i]
            j += y[i] != y[i]
        for i in range(entries if j else 0):
            if not seen[i]:
                memset(out + i * s, 0, s * sizeof(double))
        memset(seen + entries, 0, count * self.ny - entries)

    cdef int advance(self, int most) except -1 nogil:
        """Finish up to `most` more samples, possibly none. Returns 0 after the last."""
        cdef Py_ssize_t s = self.stride, waiting = self.band * self.ny
        cdef int count, skip
        if self.clock == 0:
            self.lead_in()
        elif waiting:
            memmove(self.residual, self.residual + self.c.count * self.ny * s, waiting * s * 8)
            memmove(self.seen, self.seen + self.c.count * self.ny, waiting)
        count = <int>min(most, self.chunk, self.samples + self.band - self.clock)
        if self.clock < self.hand_over:
            count = <int>min(count, self.hand_over - self.clock)
        if count == 0:
            return 0
        if self.signals is not None:
            self.signals.advance(count)
        if self.source is not None and self.source is not self.signals and self.filters.system.nx:
            self.source.advance(count)
        while self.warm_up:  # an unknown start: the noise in G2 is stationary at the first sample
            skip = <int>min(self.chunk, self.warm_up)
            self.absorb(skip, self.source.g, 0)
            self.warm_up -= skip
        self.subtract(count)
        self.e, self.var, self.var_step = self.residual, self.c.var, self.var_stride
        if self.source is not None:
            self.e = self.c.e
            if 0 <= self.hand_over and (self.hand_over <= self.clock or not self.predictor):
                run_filter(&self.inverse, self.active, self.residual, s, self.e, s, count, False)
            if self.hand_over >= 0 and self.clock >= self.hand_over:
                self.var, self.var_step = <double*>self.steady_var, 0
                if not self.var[0] > 0:
                    with gil:
                        raise NotPositiveDefinite(self.clock)
            else:
                self.absorb(count, self.source.g, self.g_step())
            if self.predictor:
                self.hand_state_to_mean()
        skip = <int>min(count, max(0, self.band - self.clock))
        self.time, self.count = self.clock + skip - self.band, count - skip
        self.e += skip * self.ny * s
        self.var += skip * self.ny * self.var_step
        self.observed = self.seen + skip * self.ny
        self.clock += count
        return 1

    cdef void hand_state_to_mean(self) noexcept nogil:
        """Move the state that the errors have shown into the first filter of each output.

        G and H share their poles and states, so the errors stay as they are. But μ now follows y,
        where that of an unstable plant would grow without bound.
        """
        cdef int i, j, k, s = self.stride, n = self.filters.system.v.order
        cdef Filter* bank = self.signals.bank
        cdef Filter* first = bank
        cdef double* z
        for i in range(self.signals.filters):
            if i and bank[i].target == first.target:
                for j in range(n * s):
                    first.z[j], bank[i].z[j] = first.z[j] + bank[i].z[j], 0
                continue
            first = bank + i
            for j in range(n):
                z, k = first.z + j * s, first.target * n + j
                if 0 <= self.hand_over <= self.clock:
                    for k in range(s):
                        z[k], self.inverse.z[j * s + k] = z[k] - self.inverse.z[j * s + k], 0
                else:
                    take_state(self.filters, self.groups, k, z, s, self.var_stride > 1)

    cdef void forget_start(self, const double* gram) noexcept nogil:
        """Stop carrying the start state's lanes once they no longer reach the errors."""
        cdef int i, j, own = self.signals.own_lanes, s = self.stride
        cdef int groups = min(self.groups, max(1, (own + WIDTH - 2) // (WIDTH - 1)))
        if self.count * self.ny < 64 or (self.active == padded(1 + own) and groups == self.groups):
            return
        for i in range(self.count * self.ny - 64, self.count * self.ny):
            if not self.observed[i]:
                continue
            for j in range(1 + own, 1 + self.lanes):
                if self.e[i * s + j] * self.e[i * s + j] > 1e-26 * gram[j * (s + 1)]:
                    return
        self.active = self.signals.active = padded(1 + own)
        self.groups = groups

    def sums(
        self, int criterion, experiments, const double[:, :, ::1] starts,
        const double[:, :, ::1] noise_starts, const double[::1] limits, Py_ssize_t memory,
    ):
        """[r J]ᵀ[r J] of each experiment, with the value of the criterion in the corner.

        The experiments take the place of the signals' own. The lanes that only a start state has
        may be dropped from the sample `memory` on.
        """
        cdef Py_ssize_t i, s = self.stride
        cdef Records records = Records(self, experiments, starts, noise_starts)
        cdef double* gram = records.arena.take(2 * s * s)
        result = np.empty((records.count, 1 + self.lanes, 1 + self.lanes))
        cdef double[:, :, ::1] out = result
        self.limits = NULL if limits is None else &limits[0]
        with nogil:
            for i in range(records.count):
                records.begin(i)
                self.add_up(criterion, memory, gram)
                unpad(gram, 1 + self.lanes, s, self.lanes, &out[i, 0, 0])
        return result

    def rows(
        self, int criterion, experiments, const double[:, :, ::1] starts,
        const double[:, :, ::1] noise_starts, const double[::1] limits,
    ):
        """The [r J] behind `sums`, as arrays (series, 1 + lanes, samples) that follow each other.

        The series are the channels, and for OL-WQPEM then their rows from log λ.
        """
        cdef Records records = Records(self, experiments, starts, noise_starts)
        cdef Py_ssize_t i, k, j, t, filled = 0, ny = self.ny, s = self.stride, left = 0
        cdef const double* jets
        cdef double[:, :, ::1] out = None
        self.limits = NULL if limits is None else &limits[0]
        self.c.sequential = criterion != OL_QPEM
        for i in range(records.count):
            left += records.records[i].samples
        for i in range(records.count):
            records.begin(i)
            while True:
                if out is None and left:
                    t = min(left, ROWS)
                    result = np.empty((ny * (1 + (criterion == OL_WQPEM)), 1 + self.lanes, t))
                    out, filled = result, 0
                with nogil:
                    if not self.advance(<int>min(ROWS - filled, ROWS) if left else self.chunk):
                        break
                    self.weigh(criterion, False)
                    for k in range(out.shape[0] if self.count else 0):
                        jets = (self.e if k < ny else self.second) + k % ny * s
                        for j in range(1 + self.lanes):
                            for t in range(self.count):
                                out[k, j, filled + t] = jets[t * ny * s + j]
                filled, left = filled + self.count, left - self.count
                if out is not None and filled == out.shape[2]:
                    out = None
                    yield result

    cdef int weigh(self, int criterion, bint merge) noexcept nogil:
        """Turn the finished chunk into the rows of `Rows`. Returns how many are in `second`.

        Those for a constant λ may `merge` into one.
        """
        cdef int s = self.stride, i, entries = self.count * self.ny
        cdef double lam = 1, scale = 1, square, clipped, total = 0, rest = 0, product = self.product
        cdef double* jet
        merge &= self.var_step == 0
        self.second = self.var if self.var_step else self.c.var
        for i in range(entries if criterion != OE_QPEM or self.limits != NULL else 0):
            jet = self.e + i * s
            if not self.observed[i]:
                memset(jet, 0, s * sizeof(double))
                if criterion == OL_WQPEM:
                    memset(self.second + i * s, 0, s * sizeof(double))
                continue
            if criterion == OE_WQPEM or criterion == OL_WQPEM:
                if self.var_step or i == 0:
                    lam = self.var[i * self.var_step]
                    scale = 1 / sqrt(lam)
                scale_jet(jet, jet, scale, self.active)
            square = jet[0] * jet[0]
            if self.limits != NULL:  # the gradient of Huber's loss, with its mean curvature
                clipped = min(max(jet[0], -self.limits[i % self.ny]), self.limits[i % self.ny])
                square = clipped * jet[0] / WITHIN_LIMIT
                jet[0] = clipped / WITHIN_LIMIT
                rest += 2 * square - (clipped + jet[0]) * jet[0]
            if criterion != OL_WQPEM:
                continue
            if merge:
                total += 1 - square
                continue
            product *= lam
            if not 1e-100 < product < 1e100:
                rest, product = rest + log(product), 1
            scale_jet(
                self.second + i * s, self.var + i * self.var_step, scale * scale * M_SQRT1_2,
                self.active,
            )
            self.second[i * s] = (1 - square) * M_SQRT1_2
        self.rest, self.product = self.rest + rest, product
        if criterion == OL_WQPEM and merge:
            self.rest += entries * log(lam)
            scale_jet(self.second, self.var, sqrt(0.5 * entries) / lam, self.active)
            self.second[0] = total / sqrt(2.0 * entries)
            return 1
        return entries if criterion == OL_WQPEM else 0

    cdef int add_up(self, int criterion, Py_ssize_t memory, double* gram) except -1 nogil:
        cdef int s = self.stride, i, j, rows
        cdef double* extra = gram + s * s  # of the rows that come from log λ
        cdef double value
        memset(gram, 0, 2 * s * s * sizeof(double))
        self.c.sequential, self.rest, self.product = criterion != OL_QPEM, 0, 1
        while self.advance(self.chunk):
            rows = self.weigh(criterion, True)
            add_gram(self.e, self.count * self.ny, s, self.active, gram)
            add_gram(self.second, rows, s, self.active, extra)
            if self.lanes > self.signals.own_lanes and self.time >= memory:
                self.forget_start(gram)
        value = gram[0] + self.rest + log(self.product)
        for i in range(1 + self.lanes):
            for j in range(i, 1 + self.lanes):
                gram[j * s + i] = gram[i * s + j] = gram[i * s + j] + extra[i * s + j]
        gram[0] = value
        return 0

    def errors(self, bint sequential, bint blocks=False, int ahead=0):
        """The jets of e and of λ, or with `blocks` the blocks of Λ in place of λ.

        Where y is missing, the residual counts as zero. With `ahead`, e gives way to the
        prediction from the entries that are at least that old: of y, if there is a signals.
        """
        cdef int i, j, ny = self.ny, var_lanes = self.source.lanes
        cdef Py_ssize_t begun
        cdef double* out
        e = np.empty((self.samples, ny, 1 + self.lanes))
        var = np.empty((self.samples, ny, ny if blocks else 1 + var_lanes))
        cdef double[:, :, ::1] e_out = e, var_out = var
        blocks = blocks and ny > 1
        if blocks:
            self.c.blocks = self.arena.take(self.chunk * ny * ny)
        self.c.sequential, self.c.predictions = sequential, ahead > 0
        if ahead > 1:
            self.with_passive(ahead * (1 + self.lanes))
            self.filters.ahead, self.filters.columns = ahead, 1 + self.lanes
        if ahead:  # as a difference, a prediction would carry the rounding of the present
            self.hand_over = -1
        cdef bint of_y = ahead and self.signals is not None
        with nogil:
            while self.advance(self.chunk):
                begun = self.clock - self.c.count
                if of_y and begun < self.samples:  # μ runs `band` samples ahead of the filter
                    i = <int>min(self.c.count, self.samples - begun) * ny
                    unpad(self.signals.mu, i, self.stride, self.lanes, &e_out[begun, 0, 0])
                if self.count == 0:
                    continue
                out = &e_out[self.time, 0, 0]
                if of_y:
                    for i in range(self.count * ny):
                        for j in range(1 + self.lanes):
                            out[i * (1 + self.lanes) + j] += self.e[i * self.stride + j]
                else:
                    unpad(self.e, self.count * ny, self.stride, self.lanes, out)
                if blocks:
                    i = (self.c.count - self.count) * ny * ny
                    unpad(self.c.blocks + i, self.count * ny * ny, 1, 0, &var_out[self.time, 0, 0])
                else:
                    i = self.count * ny
                    unpad(self.var, i, self.var_step, var_lanes, &var_out[self.time, 0, 0])
        return e, var

    cdef Kalman* with_passive(self, int count) except NULL:
        cdef Kalman* kf = self.filters
        kf.passive, self.hand_over = padded(count), -1
        kf.kept = self.arena.take(<size_t>(self.ny + kf.states) * kf.passive)
        self.work += 2.0 * count * kf.system.starts[kf.system.rows]
        return kf

    def covariance(self):
        """Dense Σ. Every y must be missing, so that Z is the plain covariance of [y; x']."""
        cdef int i, j, at, ny = self.ny
        cdef Kalman* kf = self.with_passive(self.samples * ny)
        result = np.empty((self.samples * ny, self.samples * ny))
        cdef double[:, ::1] out = result
        with nogil:
            while self.advance(1):
                if self.count == 0:
                    continue
                at = self.time * ny
                move_passive(kf, -1, at)  # passive state j is cov(x, yⱼ)
                for i in range(ny):
                    for j in range(at):
                        out[at + i, j] = out[j, at + i] = kf.kept[<Py_ssize_t>i * kf.passive + j]
                    for j in range(ny):
                        out[at + i, at + j] = kf.prior[i * ny + j]
                    for j in range(kf.states):
                        kf.kept[<Py_ssize_t>(ny + j) * kf.passive + at + i] = with_output(kf, j, i)
        return result


@cython.final
cdef class Records:
    """Takes fresh `Errors` to the start of each experiment in turn."""

    cdef Arena arena
    cdef Errors errors
    cdef Record* records
    cdef Rewind signals, source
    cdef char* saved
    cdef Py_ssize_t count, warm_up
    cdef int groups

    def __init__(self, Errors errors, experiments, starts, noise_starts):
        self.arena, self.errors, self.count = Arena(), errors, len(experiments)
        self.warm_up, self.groups = errors.warm_up, errors.groups
        self.records = take_records(self.arena, experiments)
        self.signals = Rewind(errors.signals, starts, self.count)
        if errors.source is not None and errors.source is not errors.signals:
            self.source = Rewind(errors.source, noise_starts, self.count)
        self.saved = snapshot(errors.arena, self.arena) if self.count > 1 else NULL

    cdef void begin(self, Py_ssize_t i) noexcept nogil:
        if i:
            self.errors.arena.mirror(self.saved, True)
            self.errors.clock, self.errors.warm_up = 0, self.warm_up
            self.errors.active, self.errors.groups = self.errors.stride, self.groups
        self.signals.to(self.records, i)
        if self.source is not None:
            self.source.to(self.records, i)
        self.errors.y, self.errors.samples = self.records[i].y, self.records[i].samples
        self.errors.plan_hand_over()
