"""The best point of a search so far, the one test of convergence, and what MINPACK is shown.

SciPy's own tests depend on units and also pass at the edge of an infeasible region, so they are
switched off. `Search` sees every evaluation and ends the run by raising `Stop`.
"""

from lpem.errors import Infeasible

include "factor.pxi"
include "secant.pxi"
include "walls.pxi"

cdef enum:
    WINDOW = 10    # iterations over which progress is measured
    SECANTS = 8    # past steps whose curvature counts
    REFUSALS = 40  # trials in a row that gain nothing, after which no step will

cdef double RIDGE = 1e-10  # with unit columns, a singular value below this is a null direction
cdef double EPSILON = 2e-15, RUNAWAY = 1e11
#: In noise variances: a gain that moves no estimate by more than a fifth of its standard error.
cdef double SLIGHT = 0.04
#: A gain beyond the edge of stability counts if it is beyond chance, and this share of all.
cdef double CROSSING = 20, CROSSING_SHARE = 0.02


cdef class Linearisation:
    """A criterion near x: criterion(x + δ) ≈ value − ‖z‖² + ‖z + R δ‖². R may have any shape.

    `criterion` is `value` without penalty or prior. If start states were eliminated, `states` has
    them, `slopes` their pending step and then their derivatives by x, and `occam` the
    −2 log probability that they had to lie so near those values. If R is `blurred`, it has lost
    digits that the next evaluation will keep.
    """

    def __init__(self, double value, z, R):
        self.value = self.criterion = value
        self.z, self.R = np.ascontiguousarray(z), np.ascontiguousarray(R)

    def __reduce__(self):
        state = self.criterion, self.occam, self.blurred, self.x, self.states, self.slopes
        return Linearisation, (self.value, self.z, self.R), state

    def __setstate__(self, state):
        self.criterion, self.occam, self.blurred, self.x, self.states, self.slopes = state


class Stop(Exception):
    """Ends a search from within SciPy. Its arguments are `converged` and the message."""


class Restart(Exception):
    """SciPy's picture of the problem is out of date."""


cdef class Search:
    """The search of `linearise(x, near, slack)` from `start`; see `Objective.__call__`.

    Parameters
    ----------
    linear : int
        The first entries of x, in which the residuals are linear. They are solved for at each
        point, and MINPACK sees only the others.
    samples : int
        The number of residuals. The noise variance, the unit of `tolerance`, is value / samples.
    likelihood : bool
        The value is −2 log likelihood instead of a sum of squares, and the unit is 1.
    precision, signal : float
        The relative error of the residuals' computation, and the norm of what they are the
        differences of. Once a step fails, a decrease that this error hides counts as none.
    rough : bool
        The value is an average over realisations, each of which may have kinks.
    spent : int
        Iterations of earlier runs, which count towards `max_iter`.
    edges : callable, optional
        Gives (normals, distances, count) at x: the way to each edge of stability. The first
        `count` are those that the data should not ask to cross.
    wary : bool
        Heed the edges from the start, and not only once a step has been refused.
    plain : bool
        Do without the curvature of past steps, and let steps shrink for as long as they are
        infeasible. That takes longer, but from afar it keeps to the start's valley.
    report : callable, optional
        Called with the value after each iteration.
    """

    cdef readonly object linearise, lower, upper
    cdef readonly Linearisation at
    cdef readonly int max_iter, iterations
    cdef readonly Py_ssize_t samples
    cdef readonly bint likelihood, wary
    cdef readonly double unit, first_value
    #: Set by a method that is slow in any narrow valley, so that slowness proves nothing.
    cdef public bint crawls
    cdef object report, edges, origin, last, bounded, limits
    cdef double[::1] stiffened  # the most that walls have lengthened each column for MINPACK
    cdef list values, secants
    cdef object shown  # the factor of the outer entries that MINPACK steps on from `at`
    cdef Linearisation base  # where MINPACK stands, at its own coordinates `origin`
    cdef int linear, spent, refused, walled
    cdef bint rough, plain, outdated
    cdef bint stability  # whether the edge is that of stability, where an estimate may well lie
    cdef double pull  # what the edges of stability keep a step from gaining
    cdef double tolerance, precision, signal, rounding, reach, shift

    def __init__(
        self, linearise, start, lower, upper, *, int max_iter, double tolerance, int linear=0,
        Py_ssize_t samples=1, bint likelihood=False, double precision=1e-9, double signal=0,
        bint rough=False, int spent=0, edges=None, bint wary=False, bint plain=False,
        report=None,
    ):
        self.linearise, self.lower, self.upper, self.report = linearise, lower, upper, report
        self.max_iter, self.tolerance, self.linear, self.spent = max_iter, tolerance, linear, spent
        self.samples, self.likelihood, self.rough = samples, likelihood, rough
        self.precision, self.signal, self.values, self.walled = precision, signal, [], -WINDOW
        self.secants, self.edges, self.wary, self.plain = [], edges, wary, plain
        limits = np.concatenate([lower[linear:], upper[linear:]])
        self.bounded = np.isfinite(limits).nonzero()[0]
        self.limits = limits[self.bounded]
        x = np.minimum(np.maximum(start, lower), upper)
        cdef Linearisation at = linearise(x, None, 0.0)
        at.x, self.first_value = x, at.value
        if not self.survey(at):
            raise Infeasible("the criterion or its derivatives are not finite at the start values")
        self.move(self.with_linear_solved(at) if max_iter > spent else at)

    @property
    def theta(self):
        return self.at.x

    @property
    def outer(self):
        """How many entries are not linear."""
        return len(self.lower) - self.linear

    @property
    def scale(self):
        """The length of each column of R."""
        return self.at.scale

    @property
    def expected(self):
        """The decrease that a Gauss-Newton step within the bounds promises."""
        return self.at.gain

    @property
    def held(self):
        """The entries that a bound holds."""
        return np.flatnonzero(self.at.held).tolist()

    @property
    def at_edge(self):
        """Whether a short step has lately left the region where the criterion is defined."""
        return self.iterations - self.walled < WINDOW

    cpdef Linearisation visit(self, x):
        """Evaluate a trial within the bounds; None if it is infeasible. May raise `Stop`."""
        cdef Linearisation best = self.at, at = self.evaluate(x, best)
        if at is not None:
            at = self.with_linear_solved(at)
            if at.value < best.value:
                self.iterations += 1
                self.move(at)
                if self.report is not None:
                    self.report(at.value)
                self.judge()
                return at
        change = best.R.dot(x - best.x)
        cdef double length = change.dot(change)
        self.refused += 1
        if self.edges is not None and not self.wary:
            shown, self.wary = self.shown, True
            self.keep_inside(best)
            if self.shown is not shown:
                self.judge()
                self.outdated, self.refused = True, 0
                return at
        # A wild step along a flat direction says nothing about an edge close by.
        if at is None and length < 100 * self.unit:
            self.walled = self.iterations
            promise = fabs(2 * best.z.dot(change) + length)
            if not self.plain and promise < SLIGHT * self.unit < 0.1 * best.gain:
                raise self.stalled()
        self.accept_below(self.resolution())
        if self.rough and length < SLIGHT * self.unit:
            # What the slope of one realisation at a kink promises, no step collects.
            self.accept_below(len(x) * self.unit)
        return at

    cpdef judge(self):
        """Raise `Stop` if the search is over."""
        self.accept_below(max(self.tolerance * self.unit, self.rounding * self.rounding))
        cdef double slow = max(
            min(1e5 * self.tolerance, SLIGHT), min(400 * self.tolerance, 1), 10 * self.tolerance
        )
        if self.iterations >= WINDOW and not self.crawls and (
            self.values[self.iterations - WINDOW] - self.at.value <= slow * self.unit
        ):
            self.accept_flat()
            if self.at_edge:
                raise self.stalled()
        if self.spent + self.iterations >= self.max_iter:
            raise self.failure(f"stopped at the limit of max_iter={self.max_iter} iterations")

    def stalled(self):
        """The verdict when no step lowers the value any more."""
        try:
            self.accept_below(max(self.resolution(), 1e-3 * self.unit))
            self.accept_flat()
        except Stop as stop:
            return stop
        if self.at_edge:
            return self.failure(
                "stopped at the edge of the region where the model is defined (stable filters, "
                "a positive covariance, finite values)"
            )
        return self.failure("no step lowers the criterion")

    cpdef double resolution(self):
        """The smallest decrease that the computed value shows."""
        cdef double error = self.rounding + self.precision * self.signal
        return self.precision * self.samples * self.unit + error * (error + sqrt(self.unit))

    def first_radius(self):
        """MINPACK's first trust radius, which makes this point its origin."""
        self.base, self.stiffened, self.outdated = self.at, np.zeros(self.outer), False
        self.refused = 0
        self.watch_columns()
        self.origin = np.zeros(self.outer + 1)
        self.shift = self.samples + 4 * self.at.gain - self.at.value if self.likelihood else 0.0
        return 100 * sqrt(self.at.gain) + self.reach

    def residuals(self, const double[::1] point):
        """r compressed to the columns of J: z, then the length of the rest of r.

        A likelihood gets a constant, which makes it a positive sum of squares. `point` has one
        entry more than is searched; see `jacobian`.
        """
        cdef Py_ssize_t j, first = self.linear, q = first + point.shape[0] - 1
        cdef const double[::1] origin = self.origin, x = self.base.x
        cdef const double[::1] lower = self.lower, upper = self.upper
        trial = self.base.x.copy()
        cdef double[::1] target = trial, step = np.zeros(q)
        cdef double moved = 0
        cdef const double[::1] scale = self.base.scale
        cdef Linearisation at = self.base
        for j in range(first, q):
            step[j] = point[j - first] - origin[j - first]
            moved = max(moved, fabs(step[j]) * scale[j])
            target[j] = min(max(x[j] + step[j], lower[j]), upper[j])
            step[j] = target[j] - x[j]
        if moved:
            if self.refused > REFUSALS or moved < self.rounding / 8:
                raise Restart
            back_substitute(self.base.factor, step, first)
            for j in range(first):
                target[j] += step[j]
            # MINPACK repeats a refused step until its radius has shrunk below it.
            if self.refused and trial.tobytes() == self.last[0]:
                at, self.refused = self.last[1], self.refused + 1
            else:
                at = self.visit(trial)
            self.last = trial.tobytes(), at
            self.watch_columns()
            if self.outdated:
                raise Restart
        result = np.zeros(q - first + 1)
        cdef double[::1] out = result
        cdef double here = self.height(self.base)
        if moved and at is not self.at:
            # A refused trial needs only its norm. One 100 times larger shrinks the radius tenfold.
            out[0] = sqrt(1e4 * here if at is None else min(max(self.height(at), here), 1e4 * here))
            out[0] *= 1 + EPSILON
            return result
        cdef const double[:, :] T = self.shown
        cdef double damping = self.damping(), rest = self.height(at)
        for j in range(q - first):
            out[j] = T[j, q - first] / damping
            rest -= out[j] * out[j]
        out[q - first] = sqrt(max(rest, 0))
        return result

    def jacobian(self, point):
        """That of `residuals` at the point which it saw last.

        The last column is zero, and pivoting leaves it last. SciPy 1.17's `qrfac` reads one entry
        past the columns that it works on, and stray memory there would change the last digits.
        """
        self.base, self.origin = self.at, point.copy()
        cdef Py_ssize_t n = len(point) - 1
        J = np.zeros((n + 1, n + 1))
        J[:n, :n] = self.shown[:, :n] * self.damping()
        return J

    def step_linear(self):
        """The whole search, where all of x is linear."""
        cdef Linearisation before = None
        while self.at is not before:
            before = self.at
            self.visit(self.linear_step(before))

    cdef int watch_columns(self) except -1:
        """MINPACK scales each entry by the longest column that it has seen, so it must begin
        afresh once a wall has let go."""
        cdef const double[:, ::1] shown = self.shown, plain = self.at.plain
        cdef Py_ssize_t j
        cdef double longer
        for j in range(len(shown)):
            longer = squared(shown[:, j]) / squared(plain[:, j])
            self.stiffened[j] = max(self.stiffened[j], longer)
            self.outdated |= self.stiffened[j] > 1e4 * longer
        return 0

    cdef double height(self, Linearisation at):
        return max(at.value - at.linear_gain + self.shift, 1e-300)

    cdef double damping(self):
        """Keeps a step from promising more than the whole value, as that of a likelihood can."""
        cdef const double[:, :] T = self.shown
        cdef Py_ssize_t j
        cdef double gain = 0
        for j in range(T.shape[0]):
            gain += T[j, T.shape[0]] * T[j, T.shape[0]]
        return sqrt(max(gain / self.height(self.at), 1))

    cdef Linearisation evaluate(self, x, Linearisation near):
        cdef Linearisation at
        try:
            at = self.linearise(x, near, 0.02 * near.gain)
        except Infeasible:
            return None
        at.x = x
        return at if self.survey(at) else None

    cdef object linear_step(self, Linearisation at):
        step = np.zeros(len(at.x))
        back_substitute(at.factor, step, self.linear)
        return at.x + step

    cdef Linearisation with_linear_solved(self, Linearisation at):
        """`at`, after the linear entries' own step if that counts beside the others' gain."""
        cdef Linearisation solved
        cdef double unit = 1.0 if self.likelihood else at.value / self.samples
        if at.linear_gain <= 0.1 * at.gain + self.tolerance * unit or (
            self.at is not None and at.value - at.linear_gain >= self.at.value
        ):
            return at
        solved = self.evaluate(self.linear_step(at), at)
        return at if solved is None or solved.value >= at.value else solved

    cdef bint survey(self, Linearisation at) except -1:
        """Factor `at`, and find what a step promises. False if it is not finite.

        A bound holds an entry if the gradient would take it across.
        """
        cdef const double[::1] x = at.x, z = at.z, lower = self.lower, upper = self.upper
        cdef const double[:, ::1] R = at.R
        cdef Py_ssize_t i, j, q = x.shape[0]
        cdef double slope, trifle = 1e-4 * (1.0 if self.likelihood else at.value / self.samples)
        at.scale, at.held = np.empty(q), np.zeros(q, np.uint8)
        cdef unsigned char[::1] held = at.held
        cdef double[::1] scale = at.scale
        column_norms(R, scale)
        for j in range(q):
            if x[j] <= lower[j] or x[j] >= upper[j]:
                slope = 0
                for i in range(z.shape[0]):
                    slope += z[i] * R[i, j]
                held[j] = slope > 0 if x[j] <= lower[j] else slope < 0
        at.factor = ridged_factor(z, R, scale, RIDGE, held)
        cdef double[:, ::1] T = at.factor
        for j in range(q):  # along a null direction, rounding over the ridge is a long step
            if fabs(T[j, j]) < 100 * RIDGE * scale[j] and T[j, q] * T[j, q] < trifle:
                T[j, q] = 0
        at.gain = at.linear_gain = slope = 0
        for j in range(q):
            at.gain, slope = at.gain + T[j, q] * T[j, q], slope + T[j, j]
            if j < self.linear:
                at.linear_gain = at.gain
        return fabs(at.value + at.gain + slope) < INFINITY

    cdef int choose_factor(self, Linearisation before, Linearisation at) except -1:
        """Gauss-Newton's, unless the last step would have gone better with past curvature."""
        cdef double gained, error
        self.shown = at.plain = np.ascontiguousarray(at.factor[self.linear :, self.linear :])
        if self.plain or not len(at.plain):
            return 0
        if before is None or before.held.tobytes() != at.held.tobytes():
            self.secants.clear()
            return 0
        step = (at.x - before.x)[self.linear :]
        gained = (before.value - before.linear_gain) - (at.value - at.linear_gain)
        error = fabs(promised(before.plain, step) - gained)
        del self.secants[: max(len(self.secants) + 1 - SECANTS, 0)]
        self.secants.append(unexplained_change(before.plain, at.plain, step))
        if error > 0.1 * gained:
            at.corrected = with_curvature(at.plain, self.secants)
            if before.corrected is not None and (
                fabs(promised(before.corrected, step) - gained) < error
            ):
                self.shown = at.corrected
        return 0

    cdef int keep_inside(self, Linearisation at) except -1:
        """Limit the next step, and what it promises, by the bounds and the edges."""
        cdef Py_ssize_t j, k, n = self.outer, hard = 0
        cdef const Py_ssize_t[::1] bounded = self.bounded
        cdef const double[::1] x = at.x, limits = self.limits
        normals, room = np.zeros((len(bounded), n)), np.empty(len(bounded))
        cdef double[:, ::1] normal = normals
        cdef double[::1] distance = room
        for k in range(len(bounded)):  # a little beyond, so that the step is cut to the bound
            j = bounded[k] % n
            normal[k, j] = (1 if bounded[k] >= n else -1) * (not at.held[self.linear + j])
            distance[k] = 1.002 * fabs(limits[k] - x[self.linear + j])
        if self.edges is not None and self.wary and n:
            towards, distances, hard = self.edges(at.x)
            towards = towards[:, self.linear :] * (1 - at.held[self.linear :])
            normals = np.ascontiguousarray(np.concatenate([towards, normals]))
            room, self.stability = np.concatenate([0.9 * distances, room]), len(distances)
        self.pull = 0
        if not len(room):
            return 0
        kept = within_walls(at.plain, normals, room)
        self.shown = kept if self.shown is at.plain else within_walls(self.shown, normals, room)
        if kept is not at.plain:
            at.gain = at.linear_gain + squared(kept[:, n])
            if hard:
                freer = within_walls(at.plain, normals[hard:], room[hard:])
                self.pull = squared(freer[:, n]) - squared(kept[:, n])
        return 0

    cdef int move(self, Linearisation at) except -1:
        self.choose_factor(self.at, at)
        self.keep_inside(at)
        self.at, self.refused = at, 0
        self.values.append(at.value)
        self.outdated |= self.likelihood and 2 * self.height(at) < self.samples
        self.unit = 1.0 if self.likelihood else max(at.value / self.samples, 1e-300)
        # `reach` is how far the residuals move if x is doubled, and `rounding` if it is rounded.
        moved = at.x * at.scale
        self.reach = sqrt(moved.dot(moved))
        # A parameter that has run off, as the slope of a step does, must not excuse everything.
        self.reach = min(self.reach, RUNAWAY * (self.signal + sqrt(self.samples * self.unit)))
        self.rounding = EPSILON * (self.reach + self.signal)
        return 0

    cdef int accept_below(self, double threshold) except -1:
        if self.at.gain <= threshold:
            raise self.success("converged", threshold)
        return 0

    cdef int accept_flat(self) except -1:
        # Where J loses rank at the minimum or has a kink, Gauss-Newton keeps promising about one
        # noise variance for each such direction. That is within chance, and no step collects it.
        cdef double chance = (10 + len(self.at.x)) * self.unit + self.resolution()
        if not self.crawls and (self.stability or not self.at_edge) and self.at.gain <= chance:
            raise self.success("converged in a flat valley or at a kink", chance)
        return 0

    cdef object success(self, str how, double threshold):
        """The edge of stability is a minimum, as a bound is, unless the data ask to cross it."""
        if self.pull > (CROSSING + len(self.at.x) + CROSSING_SHARE * self.samples) * self.unit:
            return Stop(False, (
                "stopped at the edge of stability: an unstable filter would gain "
                f"{self.pull / self.unit:.2g} noise variances"
            ))
        edge = ", with an integrator or undamped mode" if self.pull > threshold else ""
        return Stop(True, f"{how}: {self.measure(threshold)}{edge}")

    cdef object failure(self, str reason):
        return Stop(False, f"{reason}: {self.measure(self.tolerance * self.unit)}")

    cdef str measure(self, double threshold):
        return (
            f"the expected remaining decrease is {self.at.gain / self.unit:.2g} noise variances "
            f"(threshold {threshold / self.unit:.2g})"
        )
