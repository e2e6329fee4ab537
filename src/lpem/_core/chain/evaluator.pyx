"""A chain bound to its experiments: from θ to the sums of a criterion in one compiled call."""

from libc.math cimport fabs

import numpy as np

from lpem._core.chain.dispatch import kernels
from lpem._core.chain.smoothing import Smoothed
from lpem._core.linear.poles cimport decay_rate, settling_time
from lpem.errors import Infeasible, unstable

cdef enum:
    CHUNK = 256            # a few signals of this length stay in the first-level cache
    CALLBACK_CHUNK = 4096  # amortises a call into Python
    OL_QPEM = 2

NEVER = 2**60


cdef class ChainAt:
    """A chain's coefficients at θ, with derivatives along `directions`, as the kernels take them.

    `form` is that of Σ. In the methods, `samples` is the length of the longest record to come.
    """

    cdef readonly object model, layout, jets, values
    cdef readonly str initial
    #: Samples in which G1, G2 and w forget their state.
    cdef readonly long long first, second, w_settling
    cdef public object form
    cdef list tables
    cdef double growth  # of the fastest unstable mode, in nepers a sample

    def __init__(self, model, layout, const double[::1] theta, str initial, directions, form):
        cdef Py_ssize_t i, j, k, lanes = 0 if directions is None else directions.shape[1]
        cdef const double[:, :] along = directions
        cdef const Py_ssize_t[::1] rows = layout.rows, columns = layout.columns
        cdef const double[::1] gains = layout.gains, constant = layout.constant
        cdef long long time
        self.model, self.layout, self.initial, self.form = model, layout, initial, form
        self.tables = [None, None]
        self.jets = np.zeros((constant.shape[0], 1 + lanes))
        cdef double[:, ::1] jets = self.jets
        for i in range(constant.shape[0]):
            jets[i, 0] = constant[i]
        for k in range(rows.shape[0]):
            jets[rows[k], 0] += gains[k] * theta[columns[k]]
            for j in range(lanes):
                jets[rows[k], 1 + j] += gains[k] * along[columns[k], j]
        self.values = self.jets[:, 0]
        cdef const double[:] values = self.values, a
        for i, (row, order, _, _, centre) in enumerate(layout.G1 + layout.G2):
            a = values[<Py_ssize_t>(row + order + 1) : <Py_ssize_t>(row + 2 * order + 2)]
            time = settling_time(a, centre)
            if time < 0 and layout.guarded[i]:
                raise unstable(model.labels["G1" if i < len(layout.G1) else "G2"])
            if time < 0:
                time, self.growth = NEVER, max(self.growth, -decay_rate(a, centre))
            if i < len(layout.G1):
                self.first = max(self.first, time)
            else:
                self.second = max(self.second, time)
        links = model.structure
        for f, row in zip(links.f0 + links.f, layout.f0 + layout.f):
            if not f.polynomial and not f.admits(self.values[row : row + len(f.terms)]):
                raise Infeasible(f"the limits of {type(f).__name__} have crossed")
        if links.w and self.known(layout.w.row, layout.v.row):
            self.w_settling = self.noise_settling("w", layout.w)
            self.jets[layout.variances + 1 :] = kernels.noise_variances(layout.w, self.jets)

    cdef bint known(self, Py_ssize_t first, Py_ssize_t last):
        cdef const double[:] values = self.values
        for first in range(first, last):
            if values[first] != values[first]:
                return False
        return True

    cpdef long long noise_settling(self, str name, rows) except -1:
        """Refuse a noise that has no covariance; return its settling time."""
        cdef const double[:] values = self.values
        cdef Py_ssize_t i, row = rows.row, n = rows.order + 1, channels = len(rows.onsets)
        cdef long long time, longest = 0
        for i in range(0 if rows.centres else channels):
            time = settling_time(values[row + (2 * i + 1) * n : row + (2 * i + 2) * n])
            if time < 0:
                raise unstable(f"the filter of {name}")
            longest = max(longest, time)
        row += 2 * channels * n
        least = values[row]
        if channels > 1:
            cov = self.values[row : row + channels * channels].reshape(channels, channels)
            least = np.linalg.eigvalsh(cov)[0]
        if least < -1e-12 * fabs(values[row]):
            raise Infeasible(f"the variance of {name} is negative")
        return NEVER if rows.centres else longest

    cdef long long zeros_settling(self) except -1:
        """Samples in which 1/H of v forgets; NEVER if it does not."""
        cdef const double[:] values = self.values
        rows = self.layout.v
        cdef Py_ssize_t i, first, last, n = rows.order + 1
        cdef long long time, longest = 0
        for i in range(len(rows.onsets)):
            first = rows.row + 2 * i * n
            last = first + n
            while first < last and values[first] == 0:
                first += 1
            if last - first > 1 and self.known(first, last):
                time = settling_time(values[first:last], rows.centres[i] if rows.centres else 0)
                longest = max(longest, NEVER if time < 0 else time)
        return longest

    @property
    def memory(self):
        """Samples after which the start state has no effect on the errors."""
        time = self.zeros_settling() + self.layout.dead_time + self.w_settling + 1
        return min(time if self.layout.predictor else time + self.first + self.second, NEVER)

    cdef tuple curve(self, f, Py_ssize_t row, channel, form):
        """One nonlinearity as `kernels.Signals` takes it. `channel` is that of its noise."""
        variance, rise, w = self.layout.variances, None, self.layout.w
        if channel is not None:
            variance += 1 + channel
            onset = w.onsets[channel]
            if onset >= 0:
                first, n = w.row + channel * 2 * (w.order + 1), len(w.onsets)
                var = w.row + n * 2 * (w.order + 1) + channel * (n + 1)
                rise = first, w.order, var, onset, onset + self.rise_time()
        if f.polynomial:
            return row, f.degree, f.centre, variance, None, None, rise
        c = self.jets[row : row + len(f.terms)]
        smoothed = Smoothed(f, c, self.jets[variance], None if form is None else form.degree)
        return row, -1, 0.0, variance, smoothed.table(), smoothed, rise

    cdef long long rise_time(self):
        return self.w_settling // 2 + self.layout.w.order + 2  # a variance settles twice as fast

    cdef tuple curves(self, bint covariance):
        """f0, f and the columns of f's table, which has those for Σ if `covariance`."""
        links, layout = self.model.structure, self.layout
        covariance = covariance and bool(links.w)
        if self.tables[covariance] is None:
            form = self.form if covariance else None
            f0 = [self.curve(f, layout.f0[i], None, None) for i, f in enumerate(links.f0)]
            self.tables[covariance] = (
                [f0[tap.channel] for tap in layout.taps] if layout.bent else [],
                [
                    self.curve(f, layout.f[i], i if links.w else None, form)
                    for i, f in enumerate(links.f)
                ],
                1 if form is None else form.columns,
            )
        return self.tables[covariance]

    cpdef signals(self, u, start, Py_ssize_t samples, bint covariance=False, lead_in=0):
        """The kernel that computes the signals for this input, from the jets of a `start`."""
        f0, f, _ = curves = self.curves(covariance)
        cdef int chunk = CHUNK
        for curve in f0 + f:
            if curve[5] is not None and curve[4] is None:
                chunk = CALLBACK_CHUNK
        chunk = min(chunk, max(samples, lead_in, 16))
        if self.layout.predictor and self.growth * chunk > 7:  # μ may grow a thousandfold
            chunk = max(<int>(7 / self.growth), 1)
        return kernels.Signals(
            self.layout, self.jets, curves, u, self.initial, start, lead_in, chunk,
            self.model.levels, self.model.slow_states,
        )

    cdef Py_ssize_t warm_up(self, Py_ssize_t samples) except -1:
        """Samples before the record in which the noise in G2 reaches its steady state."""
        if self.initial == "zero" or not (self.model.structure.w and self.layout.G2):
            return 0
        if self.second == NEVER:
            raise unstable(f"{self.model.labels['G2']}, whose noise must have a steady state,")
        # A search may try a pole that is far too slow for the record, and must not wait for it.
        limit = 2**18 if self.model.form is None else 256 + 2 * samples
        return min(self.second // 2 + 8, limit) + self.form.band

    cpdef tuple begun(self, experiments, starts, Py_ssize_t samples, bint covariance):
        """`signals` for the first experiment, and the jets that each experiment starts from."""
        cdef long long lead_in = 0, warm_up
        if self.initial == "periodic":
            warm_up = self.warm_up(samples) if covariance else 0
            starts, lead_in = None, self.first + self.second + warm_up
            if lead_in > 3 * samples + 2000:
                starts = np.array([self.periodic(e.u, warm_up) for e in experiments])
                lead_in = warm_up
        start = None if starts is None else starts[0]
        return self.signals(experiments[0].u, start, samples, covariance, lead_in), starts

    cdef periodic(self, u, Py_ssize_t before):
        """Jets of the steady state, that many samples `before` the record."""
        # A filter with a periodic drive repeats from z + (I − Aᴺ)⁻¹(z after a period − z). Three
        # rounds carry that from G1's value to its lanes and G2's value, and then to G2's lanes.
        states, at = self.layout.sizes[3], 0
        correction, state = np.zeros((states, states)), np.zeros((states, self.jets.shape[1]))
        for row, order, _, _, centre in self.layout.G1 + self.layout.G2:
            A = np.eye(order, k=1) + centre * np.eye(order)
            A[:, :1] -= self.values[row + order + 2 : row + 2 * order + 2, None]
            try:
                inverse = np.linalg.inv(np.eye(order) - np.linalg.matrix_power(A, len(u)))
            except np.linalg.LinAlgError:
                raise Infeasible(
                    "a pole on the unit circle leaves no periodic steady state"
                ) from None
            correction[at : at + order, at : at + order] = inverse
            at += order
        for _ in range(3):
            after = self.signals(u, state, len(u), False, before + len(u)).state(-before)
            state = state + correction @ (after - state)
        return state

    cpdef tuple noise(self, signals, Py_ssize_t samples):
        """Σ as `kernels.Errors` takes it, for `signals` that have the columns for it."""
        layout, v = self.layout, self.layout.v
        self.noise_settling("v", v)
        scales = [1.0 if curve[5] is None else curve[5].scale for curve in self.curves(True)[1]]
        settled = max(v.onsets)
        for onset in layout.w.onsets:
            settled = max(settled, onset + self.rise_time() if onset >= 0 else -1)
        # With one output and no w, the gains converge to those of 1/H, and a filter takes over.
        cdef long long hand_over = -1, time = self.zeros_settling()
        cdef const double[:, ::1] jets = self.jets
        cdef Py_ssize_t j, row = v.row
        if layout.predictor and time == NEVER:
            raise unstable("the predictor, whose poles are the zeros of H,")
        if not layout.w.onsets and len(v.onsets) == 1 and jets[row, 0] == 1 and time < NEVER:
            hand_over = time + v.order + max(v.onsets[0], 0)
            for j in range(1, jets.shape[1]):
                hand_over = -1 if jets[row, j] else hand_over
        return signals, self.form, scales, self.warm_up(samples), settled, hand_over


cdef class ChainEvaluator:
    """The `Evaluator` of a chain. `weight` is None, or (`ChainAt`, its start states' jets)."""

    cdef object model, layout, experiments, weight, limits
    cdef str initial
    cdef int criterion
    cdef Py_ssize_t samples

    def __init__(self, model, layout, experiments, initial, samples, criterion, weight, limits):
        self.model, self.layout, self.experiments = model, layout, experiments
        self.initial, self.samples, self.criterion = initial, samples, criterion
        self.weight, self.limits = weight, limits

    cdef tuple prepared(self, theta, directions, starts, which):
        cdef ChainAt fixed, at = ChainAt(
            self.model, self.layout, theta, self.initial, directions, self.model.form
        )
        experiments, noise, held = self.experiments, None, None
        if which is not None:
            experiments = [experiments[i] for i in which]
        signals, starts = at.begun(experiments, starts, self.samples, self.criterion >= OL_QPEM)
        if self.criterion >= OL_QPEM:
            noise = at.noise(signals, self.samples)
        elif self.weight is not None:
            fixed, held = self.weight
            held = held if held is None or which is None else held[which]
            source, held = fixed.begun(experiments, held, self.samples, True)
            noise = fixed.noise(source, self.samples)
        errors = kernels.Errors(signals, None, experiments[0].y, noise)
        return at, errors, (self.criterion, experiments, starts, held, self.limits)

    def sums(self, theta, directions, starts, which):
        at, errors, arguments = self.prepared(theta, directions, starts, which)
        return errors.sums(*arguments, 0 if starts is None else at.memory)

    def rows(self, theta, directions, starts):
        _, errors, arguments = self.prepared(theta, directions, starts, None)
        return errors.rows(*arguments)
