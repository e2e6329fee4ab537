# The likelihood of x = m + (first bank), r = (second bank, driven by f(x)).
#
# x is confined to the nodes of a quadrature rule. Each step weighs every pair of a particle and a
# node that can explain the observation, which is the fully adapted proposal. The pairs are then
# either merged by node, which is exact if the node is the whole state, or resampled.
#
# A particle is a row [means of the first bank, means of the second, α], each with its lanes.
# α is the log density of the particle's path in that lane, less that in lane 0, so by Fisher's
# identity its mean is the change in the log-likelihood.

cdef enum:
    BOX = 32               # nodes that share a bounding box
    MAX_MERGED = 1024      # nodes kept by one merge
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
    """

    cdef Bank hidden, output
    cdef const double[:, ::1] m, r, f
    cdef const double[::1] x, log_weights
    cdef double[::1] level     # b[0] f in lane 0
    cdef double[:, ::1] boxes  # the ranges of x and of level
    cdef index coarse, lanes, width, count, chosen
    cdef double cut
    cdef double[:, ::1] rows, children, scratch, near
    cdef double[::1] weights, child_weights, sums, pairs
    cdef index[::1] nodes
    cdef uint64_t seed
    #: Of the last run: the samples up to its last resampling, and whether its weight reached an
    #: end of the nodes.
    cdef readonly index sampled
    cdef readonly bint clipped

    def __init__(self, Bank hidden, Bank output, m, r, x, log_weights, f, index coarse, double cut):
        self.hidden, self.output, self.m, self.r = hidden, output, m, r
        self.x, self.log_weights, self.f, self.coarse, self.cut = x, log_weights, f, coarse, cut
        self.lanes = hidden.lanes
        self.width = (hidden.n + output.n + 1) * self.lanes
        self.level = level = output.direct[0] * f[:, 0]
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
        Returns None if a step has too many pairs.
        """
        cdef index t, room = max(particles, <index>MAX_MERGED)
        cdef bint merge
        result = np.empty((samples, self.lanes))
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
                    self.resample(t, total[t], particles)
                self.centre(&terms[t, 0], 1 if merge else discount)
        result[:, 0] += np.log(totals)
        return result

    cdef void choose(self, index t) noexcept nogil:
        """List the nodes that, for any particle, come within `cut` of the heaviest one's best."""
        cdef double px = self.hidden.weight[t, 0] / 2, py = self.output.weight[t, 0] / 2
        cdef index first = 0, last = self.coarse, y = self.hidden.n * self.lanes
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
            cost = self.r[t, 0] - self.rows[i, y]
            rest = Span(min(rest.low, cost), max(rest.high, cost))
            if self.weights[i] > self.weights[best]:
                best = i
        one_mean.low = one_mean.high = self.m[t, 0] + self.rows[best, 0]
        one_rest.low = one_rest.high = self.r[t, 0] - self.rows[best, y]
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

    cdef inline double box_cost(self, index box, double px, Span mean, double py,
                                Span rest) noexcept nogil:
        cdef double* ends = &self.boxes[box, 0]
        return px * gap(mean, ends[0], ends[1]) + py * gap(rest, ends[2], ends[3])

    cdef inline double node_cost(self, index j, double px, Span mean, double py,
                                 Span rest) noexcept nogil:
        return px * gap(mean, self.x[j], self.x[j]) + py * gap(rest, self.level[j], self.level[j])

    cdef double weigh(self, index t, double* total) noexcept nogil:
        """Fill `pairs` (count, chosen) and its row sums, all over exp of the value returned."""
        cdef double px = self.hidden.weight[t, 0] / 2, py = self.output.weight[t, 0] / 2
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
            rest = self.r[t, 0] - self.rows[i, self.hidden.n * self.lanes]
            prior = log(self.weights[i])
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
        cdef const double* py = &self.output.weight[t, 0]
        cdef const double* m = &self.m[t, 0]
        cdef double x = self.x[node]
        for lane in range(lanes):
            ey[lane] = x - m[lane]
        self.hidden.advance(t, parent, row, &self.scratch[3, 0], ey, ex)
        self.output.advance(t, parent + y, row + y, &self.f[node, 0], &self.r[t, 0], ey)
        for lane in range(lanes):
            row[alpha + lane] = parent[alpha + lane] - (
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

    cdef void resample(self, index t, double total, index particles) noexcept nogil:
        # Systematic over the parents, then within each. Equal children are kept once.
        cdef index J = self.chosen, i, j, kept = 0, drawn = 0, offspring, placed, copies
        cdef double reach = uniform(&self.seed), within, scale
        cdef double* row
        self.sampled = t + 1
        for i in range(self.count):
            reach += self.sums[i] * (particles / total)
            offspring = min(<index>reach, particles) - drawn
            if offspring <= 0:
                continue
            drawn += offspring
            row, scale = &self.pairs[i * J], offspring / self.sums[i]
            within, placed = uniform(&self.seed), 0
            for j in range(J):
                within += row[j] * scale
                copies = min(<index>within, offspring) - placed
                if copies > 0:
                    self.descend(t, &self.rows[i, 0], self.nodes[j], kept,
                                 <double>copies / particles)
                    kept += 1
                    placed += copies
                    if placed == offspring:
                        break
        self.count = kept

    cdef void centre(self, double* terms, double discount) noexcept nogil:
        """Make the children the particles, and move the mean of α into `terms`."""
        cdef index lanes = self.lanes, alpha = self.width - lanes, i, k
        cdef double* row
        memcpy(&self.rows[0, 0], &self.children[0, 0], self.count * self.width * sizeof(double))
        memcpy(&self.weights[0], &self.child_weights[0], self.count * sizeof(double))
        memset(terms + 1, 0, (lanes - 1) * sizeof(double))
        for i in range(self.count):
            row = &self.rows[i, alpha]
            for k in range(1, lanes):
                row[k] -= row[0]
                terms[k] += self.weights[i] * row[k]
            row[0] = 0
        for i in range(self.count):
            row = &self.rows[i, alpha]
            for k in range(1, lanes):
                row[k] = discount * (row[k] - terms[k])
        if not (self.hidden.memory or self.output.memory):
            # Nothing is carried to the next sample, so one particle stands for all.
            memset(&self.rows[0, 0], 0, self.width * sizeof(double))
            self.count, self.weights[0] = 1, 1
