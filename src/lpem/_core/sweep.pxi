# One pass over an experiment: residuals, through the Kalman filter if there is one, into sums or
# arrays. Only a chunk of any signal is held at a time.

cdef enum:
    OE_QPEM, OE_WQPEM, OL_QPEM, OL_WQPEM


class PivotError(Exception):
    """Λ is not positive definite at the sample `args[0]`."""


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
cdef class Sweep:
    """The errors of one experiment, or for `sums` of several. Each method uses the sweep up.

    The residual is y − μ of `flow`, or else the given `columns`. It is filtered under the Σ of
    `noise` = (flow, form, scales, warm-up, settled, hand-over), if that is given. Σ has derivatives
    only if the two flows are one.
    """

    cdef Arena arena
    cdef Flow flow, source
    cdef object form  # owns tables that the systems point to
    cdef object record
    cdef const double* y  # from the time `origin` up to `samples`
    cdef const double[:, :, ::1] columns
    cdef int ny, lanes, stride, active, chunk, band, groups, var_stride
    cdef Py_ssize_t origin, samples, clock, warm_up, phase
    cdef Py_ssize_t settling, hand_over  # the time that the gains need, and when they have had it
    cdef double work, done
    cdef Kalman* filters
    cdef Filter inverse  # 1/H, which takes over from the Kalman filter of a linear model
    cdef const double* steady_var
    cdef double* residual
    cdef char* seen
    cdef Chunk c
    # The finished chunk: `count` samples from `time`.
    cdef Py_ssize_t time
    cdef int count, var_step
    cdef double* e
    cdef double* var
    cdef char* observed

    def __init__(self, Flow flow, const double[:, :, ::1] columns, const double[:, ::1] y, noise):
        cdef int i, row, order
        cdef Kalman* kf
        cdef double one = 1
        cdef Py_ssize_t settled
        self.arena, self.flow, self.columns, self.record = Arena(), flow, columns, y
        self.y, self.samples, self.ny = &y[0, 0], y.shape[0], y.shape[1]
        self.lanes = columns.shape[2] - 1 if flow is None else flow.lanes
        self.stride = self.active = jet_stride(self.lanes)
        self.settling = -1
        if noise is not None:
            self.source, self.form, scales, self.warm_up, settled, self.settling = noise
        self.chunk = (self.source if flow is None else flow).chunk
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
            if self.settling >= 0:
                row, order, _ = layout.v
                self.steady_var = self.source.jets + (row + 2 * order + 2) * self.var_stride
                self.invert(self.source.jets + row * self.var_stride, order)
        self.residual = self.arena.take((self.chunk + self.band) * self.ny * self.stride)
        self.seen = <char*>self.arena.take((self.chunk + self.band) * self.ny // 8 + 1)
        self.c.residual, self.c.seen = self.residual, self.seen
        self.plan_hand_over()

    cdef void plan_hand_over(self) noexcept nogil:
        cdef Py_ssize_t i
        self.hand_over = self.settling
        for i in range(self.samples - 1 if self.settling >= 0 else -1, -1, -1):
            if self.y[i] != self.y[i]:  # the gains settle anew after the last gap
                self.hand_over = -1 if 2 * i > self.samples else self.settling + i + 1
                break

    cdef int invert(self, const double* shaping, int order) except -1:
        cdef int i, s = self.stride
        cdef double* jets = self.arena.take((2 * order + 2) * s)
        for i in range(2 * order + 2):
            memcpy(jets + i * s, shaping + i * self.var_stride, self.var_stride * sizeof(double))
        return make_filter(
            &self.inverse, self.arena, jets + (order + 1) * s, jets, order, s, self.chunk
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
                    raise PivotError(self.clock - self.band + done)
            interruptible(&self.done, self.work * count / self.groups)
        return 0

    cdef inline Py_ssize_t g_step(self) noexcept nogil:
        return self.source.nx * self.source.columns * self.source.stride

    cdef int lead_in(self) except -1 nogil:
        """Bring the flows, and the noise in G2, up to the start of a periodic record."""
        cdef int count
        if self.source is not None and self.source.periodic:
            self.source.run_to(-self.warm_up)
            while self.source.clock < 0:
                count = <int>min(self.chunk, -self.source.clock)
                self.source.advance(count)
                self.absorb(count, self.source.g, self.g_step())
            self.warm_up = 0
        if self.flow is not None:
            self.flow.run_to(0)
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
        if self.flow is not None:
            mu = self.flow.mu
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
        if self.flow is not None:
            self.flow.advance(count)
        if self.source is not None and self.source is not self.flow and self.filters.system.nx:
            self.source.advance(count)
        while self.warm_up:  # an unknown start: the noise in G2 is stationary at the first sample
            skip = <int>min(self.chunk, self.warm_up)
            self.absorb(skip, self.source.g, 0)
            self.warm_up -= skip
        self.subtract(count)
        self.e, self.var, self.var_step = self.residual, self.c.var, self.var_stride
        if self.source is not None:
            self.e = self.c.e
            if self.hand_over >= 0:
                run_filter(&self.inverse, self.active, self.residual, s, self.e, s, count, False)
            if self.hand_over >= 0 and self.clock >= self.hand_over:
                self.var, self.var_step = <double*>self.steady_var, 0
                if not self.var[0] > 0:
                    with gil:
                        raise PivotError(self.clock)
            else:
                self.absorb(count, self.source.g, self.g_step())
        skip = <int>min(count, max(0, self.band - self.clock))
        self.time, self.count = self.clock + skip - self.band, count - skip
        self.e += skip * self.ny * s
        self.var += skip * self.ny * self.var_step
        self.observed = self.seen + skip * self.ny
        self.clock += count
        return 1

    cdef void forget_start(self, const double* gram) noexcept nogil:
        """Stop carrying the start state's lanes once they no longer reach the errors."""
        cdef int i, j, own = self.flow.own_lanes, s = self.stride
        cdef int groups = min(self.groups, max(1, (own + WIDTH - 2) // (WIDTH - 1)))
        if self.count * self.ny < 64 or (self.active == padded(1 + own) and groups == self.groups):
            return
        for i in range(self.count * self.ny - 64, self.count * self.ny):
            if not self.observed[i]:
                continue
            for j in range(1 + own, 1 + self.lanes):
                if self.e[i * s + j] * self.e[i * s + j] > 1e-26 * gram[j * (s + 1)]:
                    return
        self.active = self.flow.active = padded(1 + own)
        self.groups = groups

    def sums(
        self, int criterion, Py_ssize_t block, Py_ssize_t memory, experiments,
        const double[:, ::1] starts, const double[:, ::1] noise_starts, since,
    ):
        """[r J]ᵀ[r J] of each experiment with its value in the corner, and the scores or None.

        The experiments take the place of the flows' own. A score sums `block` samples, counted
        from `since` samples before each one. A start state may be forgotten from `memory` on.
        """
        cdef Py_ssize_t i, count = len(experiments), s = self.stride, blocks = 0
        cdef Py_ssize_t warm_up = self.warm_up
        cdef int groups = self.groups
        cdef bint apart = self.source is not None and self.source is not self.flow
        cdef Arena arena = Arena()
        cdef Record* records = take_records(arena, experiments)
        cdef Record* one
        for i in range(count if block else 0):
            one = records + i
            one.first_block, one.phase = blocks, 0 if since is None else since[i] % block
            blocks += (one.phase + one.samples + block - 1) // block
        cdef double* scores = arena.take(blocks * padded(s))
        cdef double* gram = arena.take(2 * s * s)
        result = np.empty((count, 1 + self.lanes, 1 + self.lanes))
        cdef double[:, :, ::1] out = result
        cdef Rewind flow = Rewind(self.flow, starts, count)
        cdef Rewind source = Rewind(self.source, noise_starts, count) if apart else None
        cdef char* saved = snapshot(self.arena, arena) if count > 1 else NULL
        with nogil:
            for i in range(count):
                one = records + i
                if i:
                    self.arena.mirror(saved, True)
                    self.clock, self.warm_up, self.active, self.groups = 0, warm_up, s, groups
                    memset(gram, 0, 2 * s * s * sizeof(double))
                flow.to(records, i)
                if apart:
                    source.to(records, i)
                self.y, self.samples, self.phase = one.y, one.samples, one.phase
                self.plan_hand_over()
                self.add_up(criterion, block, memory, gram, scores + one.first_block * s)
                unpad(gram, 1 + self.lanes, s, self.lanes, &out[i, 0, 0])
        return result, export(scores, blocks, padded(s), self.lanes)[:, 1:] if block else None

    cdef int add_up(
        self, int criterion, Py_ssize_t block, Py_ssize_t memory, double* gram, double* scores
    ) except -1 nogil:
        cdef int s = self.stride, i, j, entries, rows
        cdef double* extra = gram + s * s  # of the rows that come from log λ
        cdef double logs = 0, running = 1, lam, scale = 1, square, total
        cdef double* jet
        cdef double* second = self.c.var
        self.c.sequential = criterion != OL_QPEM
        while self.advance(self.chunk):
            entries = self.count * self.ny
            rows, total = 0, 0
            for i in range(entries if criterion != OE_QPEM else 0):
                jet = self.e + i * s
                if not self.observed[i]:
                    memset(jet, 0, s * sizeof(double))
                    if criterion == OL_WQPEM:
                        memset(self.var + i * s, 0, s * sizeof(double))
                    continue
                if criterion == OL_QPEM:
                    continue
                if self.var_step or i == 0:
                    lam = self.var[i * self.var_step]
                    scale = 1 / sqrt(lam)
                square = jet[0] * scale
                square *= square
                scale_jet(jet, jet, scale, self.active)
                if criterion == OE_WQPEM:
                    continue
                if self.var_step == 0 and not block:
                    total += 1 - square
                    continue
                running *= lam
                if not 1e-100 < running < 1e100:
                    logs, running = logs + log(running), 1
                second = self.var if self.var_step else self.c.var
                scale_jet(
                    second + i * s, self.var + i * self.var_step, scale * scale * M_SQRT1_2,
                    self.active,
                )
                second[i * s], rows = (1 - square) * M_SQRT1_2, entries
            if criterion == OL_WQPEM and self.var_step == 0 and not block:
                # With λ constant, the chunk's rows for log λ merge into one.
                second, rows, logs = self.c.var, 1, logs + entries * log(lam)
                scale_jet(second, self.var, sqrt(0.5 * entries) / lam, self.active)
                second[0] = total / sqrt(2.0 * entries)
            add_gram(self.e, entries, s, self.active, gram)
            add_gram(second, rows, s, self.active, extra)
            if block and s > 1:
                self.add_scores(self.e, entries, block, scores)
                self.add_scores(second, rows, block, scores)
            if self.lanes > self.flow.own_lanes and self.time >= memory:
                self.forget_start(gram)
        total = gram[0] + logs + log(running)
        for i in range(1 + self.lanes):
            for j in range(i, 1 + self.lanes):
                gram[j * s + i] = gram[i * s + j] = gram[i * s + j] + extra[i * s + j]
        gram[0] = total
        return 0

    cdef void add_scores(
        self, const double* rows, int count, Py_ssize_t block, double* scores
    ) noexcept nogil:
        cdef int i, j
        cdef Py_ssize_t time = self.time + self.phase, left = (block - time % block) * self.ny
        cdef vec* score = <vec*>(scores + time // block * self.stride)
        for i in range(count):
            if left == 0:
                score, left = score + self.stride // WIDTH, block * self.ny
            for j in range(self.active // WIDTH):
                score[j] += rows[i * self.stride] * (<vec*>(rows + i * self.stride))[j]
            left -= 1

    def errors(self, bint sequential, bint blocks=False, int ahead=0):
        """The jets of e and of λ, or with `blocks` the blocks of Λ in place of λ.

        Where y is missing, the residual counts as zero. With `ahead`, e gives way to the
        prediction from the entries that are at least that old: of y, if there is a flow.
        """
        cdef int i, ny = self.ny, var_lanes = self.source.lanes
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
        cdef bint of_y = ahead and self.flow is not None
        if of_y and self.lanes:
            raise ValueError("a prediction of y has no lanes")
        with nogil:
            while self.advance(self.chunk):
                begun = self.clock - self.c.count
                if of_y and begun < self.samples:  # μ runs `band` samples ahead of the filter
                    i = <int>min(self.c.count, self.samples - begun) * ny
                    memcpy(&e_out[begun, 0, 0], self.flow.mu, i * sizeof(double))
                if self.count == 0:
                    continue
                out = &e_out[self.time, 0, 0]
                if of_y:
                    for i in range(self.count * ny):
                        out[i] += self.e[i]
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
