# The likelihood of x = m + (first bank), r = (second bank, driven by f(x)).
#
# x is confined to the nodes of a quadrature rule. Each step weighs every pair of a particle and a
# node that can explain the observation, which is the fully adapted proposal. The pairs are then
# either merged by node, which is exact if the node is the whole state, or resampled.
#
# A particle is a row [means of the first bank, means of the second, α], each with its lanes.
# α is the log density of the particle's path in that lane, less that in lane 0, so by Fisher's
# identity its mean is the change in the log-likelihood. When looking ahead, the part of α from
# before the last multiple of LAG samples is kept apart, just before it in the row.

cdef enum:
    BOX = 32               # nodes that share a bounding box
    MAX_MERGED = 1024      # nodes kept by one merge
    LAG = 16               # samples in which the weights put right what a look ahead got wrong
    MAX_PAIRS = 16_000_000


cdef struct Span:
    double low, high


cdef inline double gap(Span span, double low, double high) noexcept nogil:
    """The squared distance between two intervals."""
    cdef double distance = max(span.low - high, low - span.high, 0.0)
    return distance * distance


cdef class MarginalFilter:
    """The filter for `m` and `r` (N, L) on nodes `x` with `log_weights`, where f is `f` (G, L).

    Nodes before `coarse` serve observed samples, and those from it on, if any, missing ones. The
    last node, with f = 0, stands for no x at all. Pairs `cut` below the best are dropped.
    With `ahead`, its measurement of f(x) weighs the pairs in place of r[t].
    """

    cdef Bank hidden, output
    cdef Lookahead ahead
    cdef const double[:, ::1] m, r, f, precision
    cdef const double[::1] x, log_weights
    cdef double[::1] level     # what is measured of f in lane 0
    cdef double[:, ::1] boxes  # the ranges of x and of level
    cdef index coarse, lanes, older, width, count, chosen
    cdef double cut
    cdef double[:, ::1] rows, children, scratch, near
    cdef double[::1] weights, child_weights, sums, pairs
    cdef index[::1] nodes
    cdef uint64_t seed
    #: Of the last run: the samples up to its last resampling, and whether its weight reached an
    #: end of the nodes.
    cdef readonly index sampled
    cdef readonly bint clipped

    def __init__(self, Bank hidden, Bank output, m, r, x, log_weights, f, index coarse, double cut,
                 Lookahead ahead):
        self.hidden, self.output, self.m, self.r = hidden, output, m, r
        self.x, self.log_weights, self.f, self.coarse, self.cut = x, log_weights, f, coarse, cut
        self.lanes = hidden.lanes
        self.older = 0 if ahead is None else self.lanes
        self.width = (hidden.n + output.n + 1) * self.lanes + self.older
        self.ahead, self.precision = ahead, (output if ahead is None else ahead).precision
        self.level = level = (output.direct[0] if ahead is None else 1.0) * f[:, 0]
        edges = np.arange(0, len(x), BOX)
        self.boxes = np.column_stack(
            [end.reduceat(v, edges) for v in (x, level) for end in (np.minimum, np.maximum)]
        )
        self.nodes = np.empty(len(x), np.intp)
        self.near = np.empty((3, len(x)))
        self.scratch = np.zeros((4, self.width))
        self.pairs = np.empty(4096)

    def run(self, index samples, index particles, index merge_from, double discount,
            uint64_t seed):
        """Terms (samples, L): log p(r[t] | past) in lane 0, and its change in each other lane.

        The Gaussians' normalising constants are left out. Pairs are merged from sample
        `merge_from` on. Resampling multiplies α by `discount`, which bounds its variance.
        When looking ahead that would bias the terms, so α is dropped once it is old instead.
        Returns None if a step has too many pairs.
        """
        cdef index t, room = max(particles, <index>MAX_MERGED)
        cdef bint merge
        result = np.zeros((samples, self.lanes))
        totals = np.empty(samples)
        cdef double[:, ::1] terms = result
        cdef double[::1] total = totals
        self.rows, self.children = np.zeros((2, room, self.width))
        self.weights, self.child_weights, self.sums = np.ones((3, room))
        self.count, self.seed, self.sampled, self.clipped = 1, seed, 0, False
        with nogil:
            for t in range(terms.shape[0]):
                interruptible(t, 16)
                self.choose(t)
                if not 0 < self.count * self.chosen <= MAX_PAIRS:
                    with gil:
                        return None
                if self.count * self.chosen > self.pairs.shape[0]:
                    with gil:
                        self.pairs = np.empty(2 * self.count * self.chosen)
                terms[t, 0] = self.weigh(t, &total[t])
                merge = self.chosen <= MAX_MERGED and (
                    t >= merge_from or self.count == self.chosen == 1
                )
                if merge:
                    self.merge(t, total[t])
                else:
                    self.resample(t, total[t], particles, &terms[t, 0])
                self.centre(&terms[t, 0], 1 if merge or self.older else discount)
                if self.older and t % LAG == LAG - 1:
                    self.age()
        result[:, 0] += np.log(totals)
        return result

    cdef void choose(self, index t) noexcept nogil:
        """List the nodes that, for any particle, come within `cut` of the heaviest one's best."""
        cdef double px = self.hidden.weight[t, 0] / 2, py = self.precision[t, 0] / 2
        cdef index first = 0, last = self.coarse
        cdef index i, j, box, best = 0
        cdef double cost, bound = INFINITY
        cdef Span mean = Span(INFINITY, -INFINITY), rest = mean, one_mean, one_rest
        if px == 0:
            self.nodes[0], self.chosen = self.x.shape[0] - 1, 1
            return
        if py == 0 and self.coarse < self.x.shape[0] - 1:
            first, last = self.coarse, self.x.shape[0] - 1
        for i in range(self.count):
            cost = self.m[t, 0] + self.rows[i, 0]
            mean = Span(min(mean.low, cost), max(mean.high, cost))
            cost = self.measured(t, i)
            rest = Span(min(rest.low, cost), max(rest.high, cost))
            if self.weights[i] > self.weights[best]:
                best = i
        one_mean.low = one_mean.high = self.m[t, 0] + self.rows[best, 0]
        one_rest.low = one_rest.high = self.measured(t, best)
        # The nearest box first, so that few others need opening.
        best = first // BOX
        for box in range(first // BOX, (last - 1) // BOX + 1):
            cost = self.box_cost(box, px, one_mean, py, one_rest)
            if cost < bound:
                bound, best = cost, box
        bound = INFINITY
        for i in range(first // BOX - 1, (last - 1) // BOX + 1):
            box = best if i < first // BOX else i
            if self.box_cost(box, px, one_mean, py, one_rest) < bound - 1:
                for j in range(max(box * BOX, first), min(box * BOX + BOX, last)):
                    bound = min(bound, self.node_cost(j, px, one_mean, py, one_rest))
        bound += self.cut
        self.chosen = 0
        for box in range(first // BOX, (last - 1) // BOX + 1):
            if self.box_cost(box, px, mean, py, rest) <= bound:
                for j in range(max(box * BOX, first), min(box * BOX + BOX, last)):
                    self.nodes[self.chosen] = j
                    self.chosen += self.node_cost(j, px, mean, py, rest) <= bound
        if self.chosen:
            for i in range(2):
                j = last - 1 if i else first
                self.clipped |= self.node_cost(j, px, one_mean, py, one_rest) < bound - self.cut / 2

    cdef inline double measured(self, index t, index particle) noexcept nogil:
        """The measurement of `level`, given a particle's past."""
        cdef const double* state = &self.rows[particle, self.hidden.n * self.lanes]
        if self.ahead is None:
            return self.r[t, 0] - state[0]
        return self.ahead.measured(t, state, 0)

    cdef inline double box_cost(self, index box, double px, Span mean, double py,
                                Span rest) noexcept nogil:
        cdef double* ends = &self.boxes[box, 0]
        return px * gap(mean, ends[0], ends[1]) + py * gap(rest, ends[2], ends[3])

    cdef inline double node_cost(self, index j, double px, Span mean, double py,
                                 Span rest) noexcept nogil:
        return px * gap(mean, self.x[j], self.x[j]) + py * gap(rest, self.level[j], self.level[j])

    cdef double weigh(self, index t, double* total) noexcept nogil:
        """Fill `pairs` (count, chosen) and its row sums, all over exp of the value returned."""
        cdef double px = self.hidden.weight[t, 0] / 2, py = self.precision[t, 0] / 2
        cdef index J = self.chosen, i, j
        cdef double* x = &self.near[0, 0]
        cdef double* level = &self.near[1, 0]
        cdef double* rule = &self.near[2, 0]
        cdef double* row
        cdef double mean, rest, prior, row_sum, top = -INFINITY
        for j in range(J):
            i = self.nodes[j]
            x[j], level[j], rule[j] = self.x[i], self.level[i], self.log_weights[i]
        for i in range(self.count):
            row = &self.pairs[i * J]
            mean = self.m[t, 0] + self.rows[i, 0]
            rest, prior = self.measured(t, i), log(self.weights[i])
            if self.ahead is not None:
                prior += self.ahead.surprise(t, rest, 0)
            for j in range(J):
                row[j] = (prior + rule[j] - px * (x[j] - mean) * (x[j] - mean)
                          - py * (rest - level[j]) * (rest - level[j]))
            for j in range(J):
                if row[j] > top:
                    top = row[j]
        total[0] = 0
        for i in range(self.count):
            row, row_sum = &self.pairs[i * J], 0
            for j in range(J):
                row[j] = max(row[j] - top, -700.0)
            for j in range(J):
                row[j] = fast_exp(row[j])
            for j in range(J):
                row_sum += row[j]
            self.sums[i] = row_sum
            total[0] += row_sum
        return top

    cdef void descend(self, index t, const double* parent, index node, index child,
                      double weight) noexcept nogil:
        """Absorb x = `node` and r[t] into a copy of `parent`."""
        cdef index lanes = self.lanes, y = self.hidden.n * lanes, alpha = self.width - lanes, lane
        cdef double* row = &self.children[child, 0]
        cdef double* ex = &self.scratch[0, 0]
        cdef double* ey = &self.scratch[1, 0]
        cdef const double* px = &self.hidden.weight[t, 0]
        cdef const double* py = &self.precision[t, 0]
        cdef const double* m = &self.m[t, 0]
        cdef double x = self.x[node], z
        for lane in range(lanes):
            ey[lane] = x - m[lane]
        self.hidden.advance(t, parent, row, &self.scratch[3, 0], ey, ex)
        self.output.advance(t, parent + y, row + y, &self.f[node, 0], &self.r[t, 0], ey)
        for lane in range(-self.older, lanes):
            row[alpha + lane] = parent[alpha + lane]
        if self.ahead is not None:
            for lane in range(lanes):
                z = self.ahead.measured(t, parent + y, lane)
                ey[lane] = z - self.f[node, lane]
                row[alpha + lane] += self.ahead.surprise(t, z, lane)
        for lane in range(lanes):
            row[alpha + lane] -= (
                px[lane] * ex[lane] * ex[lane] + py[lane] * ey[lane] * ey[lane]
            ) / 2
        self.child_weights[child] = weight

    cdef void merge(self, index t, double total) noexcept nogil:
        # A child is linear in its parent but for the square in α, so average the parents with
        # that square taken out of α, and put the square of the average back.
        cdef index J = self.chosen, width = self.width, alpha = width - self.lanes
        cdef index i, j, k, kept = 0
        cdef double* mean = &self.scratch[2, 0]
        cdef const double* px = &self.hidden.weight[t, 0]
        cdef double* row
        cdef double weight, pair, least = exp(-self.cut)
        for i in range(self.count):
            row = &self.rows[i, 0]
            for k in range(self.lanes):
                row[alpha + k] -= px[k] * row[k] * row[k] / 2
        for j in range(J):
            memset(mean, 0, width * sizeof(double))
            weight = 0
            for i in range(self.count):
                pair = self.pairs[i * J + j]
                if pair > least:
                    weight += pair
                    row = &self.rows[i, 0]
                    for k in range(width):
                        mean[k] += pair * row[k]
            if weight > 0:
                for k in range(width):
                    mean[k] /= weight
                for k in range(self.lanes):
                    mean[alpha + k] += px[k] * mean[k] * mean[k] / 2
                self.descend(t, mean, self.nodes[j], kept, weight / total)
                kept += 1
        self.count = kept

    cdef void resample(self, index t, double total, index particles,
                       double* terms) noexcept nogil:
        # Systematic over the parents, then within each. Equal children are kept once. What the
        # rounding of the offspring does to the mean of α is known, so `terms` makes up for it.
        cdef index J = self.chosen, i, j, k, kept = 0, drawn = 0, offspring, placed, copies
        cdef double reach = uniform(&self.seed), within, scale, luck, own
        cdef double* level = &self.near[1, 0]
        cdef double* row
        cdef double* state
        self.sampled = t + 1
        for i in range(self.count):
            reach += self.sums[i] * (particles / total)
            offspring = min(<index>reach, particles) - drawn
            row = &self.rows[i, self.width - self.lanes]
            scale = self.sums[i] / total - <double>offspring / particles
            for k in range(1, self.lanes):
                terms[k] += scale * (row[k] + (row[k - self.older] if self.older else 0))
            if offspring <= 0:
                continue
            drawn += offspring
            row, scale = &self.pairs[i * J], offspring / self.sums[i]
            within, placed, luck = uniform(&self.seed), 0, 0
            for j in range(J):
                within += row[j] * scale
                copies = min(<index>within, offspring) - placed
                if copies > 0:
                    self.descend(t, &self.rows[i, 0], self.nodes[j], kept,
                                 <double>copies / particles)
                    kept += 1
                    placed += copies
                    luck += copies * level[j]
                    if placed == offspring:
                        break
            if self.ahead is not None and self.lanes > 1:
                # So is the part of α that is linear in the draw of f, and grows as v shrinks.
                for j in range(J):
                    luck -= scale * row[j] * level[j]
                luck *= self.precision[t, 0] / particles
                state = &self.rows[i, self.hidden.n * self.lanes]
                own = self.ahead.measured(t, state, 0)
                for k in range(1, self.lanes):
                    terms[k] -= luck * (self.ahead.measured(t, state, k) - own)
        self.count = kept

    cdef void centre(self, double* terms, double discount) noexcept nogil:
        """Make the children the particles, and move the mean of α on to `terms`."""
        cdef index lanes = self.lanes, alpha = self.width - lanes, i, k
        cdef double* row
        memcpy(&self.rows[0, 0], &self.children[0, 0], self.count * self.width * sizeof(double))
        memcpy(&self.weights[0], &self.child_weights[0], self.count * sizeof(double))
        cdef double* mean = &self.scratch[2, self.older]
        memset(mean - self.older, 0, (self.older + lanes) * sizeof(double))
        for i in range(self.count):
            row = &self.rows[i, alpha]
            for k in range(1, lanes):
                row[k] -= row[0]
            row[0] = 0
            for k in range(-self.older, lanes):
                mean[k] += self.weights[i] * row[k]
        for i in range(self.count):
            row = &self.rows[i, alpha]
            for k in range(-self.older, lanes):
                row[k] = discount * (row[k] - mean[k])
        for k in range(1, lanes):
            terms[k] += mean[k] + (mean[k - lanes] if self.older else 0)
        if not (self.hidden.memory or self.output.memory):
            # Nothing is carried to the next sample, so one particle stands for all.
            memset(&self.rows[0, 0], 0, self.width * sizeof(double))
            self.count, self.weights[0] = 1, 1

    cdef void age(self) noexcept nogil:
        cdef index i
        cdef double* alpha
        for i in range(self.count):
            alpha = &self.rows[i, self.width - self.lanes]
            memcpy(alpha - self.lanes, alpha, self.lanes * sizeof(double))
            memset(alpha, 0, self.lanes * sizeof(double))
