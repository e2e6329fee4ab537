"""A criterion over many experiments as a function of the parameters that a search moves.

An evaluator gives [r J]ᵀ[r J] of each experiment, with lanes for the parameters and for that
experiment's start state. Here each state goes to its most probable value and is eliminated by a
Schur complement, and the sum is factored into (z, R) with RᵀR = JᵀJ and Rᵀz = Jᵀr.
"""

from scipy.linalg.cython_blas cimport dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dtrtri

from lpem._core.solve.search cimport Linearisation
from lpem.errors import Infeasible

include "factor.pxi"

cdef enum:
    ROUNDS = 8  # passes in which the states of one evaluation may settle

cdef double ROUNDING = 1e-14  # of a Gram matrix's diagonal
cdef double BLURRED = 1e-4    # a pivot, as a share of its lane, that leaves too few digits


cdef class Objective:
    """The criterion of `evaluator` over the entries `searched` of θ.

    `prior` is (centres, spread, signs, states), or None if the start states are known. Experiment
    e starts from centres[e] + spread @ states[e] and counts signs[e] times. `penalty` is (A, b),
    which adds ‖Aθ + b‖². A step keeps each of the `gains`, pairs (powers, block), as it is: the
    block's effect on y does not grow along powers × θ. `basis` is the derivative of θ by the
    searched entries, if others follow them. The states' prior has `tail` degrees of freedom: with
    few, a state may be of any size, at a price.
    """

    cdef readonly object evaluator, theta, searched
    cdef object prior, penalty, gains, basis, directions, conditioner, jets
    cdef Py_ssize_t samples
    cdef bint likelihood, followed
    cdef double tail

    def __init__(
        self, evaluator, theta, searched, Py_ssize_t samples, bint likelihood,
        prior=None, penalty=None, gains=(), basis=None, double tail=2,
    ):
        self.evaluator, self.theta, self.searched = evaluator, theta, searched
        self.samples, self.likelihood, self.followed = samples, likelihood, basis is not None
        self.prior, self.penalty, self.gains, self.tail = prior, penalty, gains, tail
        if basis is None:
            basis = np.zeros((len(theta), len(searched)))
            basis[searched] = np.eye(len(searched))
        self.basis = self.directions = basis
        if prior is not None:
            centres, spread = prior[:2]
            self.jets = np.zeros((*centres.shape, 1 + len(searched) + spread.shape[1]))
            self.jets[:, :, 1 + len(searched) :] = spread

    cpdef coordinates(self, x):
        """All of θ, where the searched entries are x."""
        theta = self.theta.copy()
        if self.followed:
            theta += self.basis.dot(x - theta[self.searched])
        theta[self.searched] = x
        return theta

    def __call__(self, x, Linearisation near=None, double slack=0):
        """The criterion near x. The states follow from those of `near`, if it is given.

        They are searched until they promise less than `slack`.
        """
        cdef Linearisation at = Linearisation.__new__(Linearisation)
        theta, at.x = self.coordinates(x), x
        if self.prior is None:
            total = np.add.reduce(self.evaluator.sums(theta, self.directions, None, None))
            at.value = at.criterion = total[0, 0]
            self.factor(at, total, total.diagonal().copy())
        else:
            at.states = self.prior[3]
            if near is not None:
                at.states = near.states + near.slopes.dot(np.append(1.0, x - near.x))
            self.eliminate(at, theta, slack)
        if self.penalty is not None or self.gains:
            self.add_rows(at, theta)
        return at

    def sharp(self, x):
        """The criterion near x, with all the digits that tell a null direction of R."""
        at = self(x)
        return self(x, at) if at.blurred else at

    cdef int eliminate(self, Linearisation at, theta, double slack) except -1:
        centres, spread, signs, _ = self.prior
        cdef const double[::1] sign = signs
        cdef Py_ssize_t e, i, j, count = len(signs), k = spread.shape[1], q = len(self.searched)
        cdef Py_ssize_t n = k + 1 + q
        states, trials = at.states.copy(), at.states.copy()
        self.jets[:, :, 0] = centres + states.dot(spread.T)
        all_sums = self.evaluator.sums(theta, self.directions, self.jets, None)
        reduced = np.empty((count, n, n))
        cdef double[:, :, ::1] sums = all_sums, work = reduced
        cdef double[:, ::1] z = states, trial = trials
        cdef const double[:, :, ::1] fresh
        cdef double[::1] gain = np.empty(count), length = np.ones(count)
        cdef double unit = 0, value, whole, price, enough
        for attempt in range(ROUNDS + 1):
            value = whole = 0
            for e in range(count):
                value += sign[e] * sums[e, 0, 0]
                whole += (sign[e] > 0) * sums[e, 0, 0]
            if not fabs(value) < INFINITY:
                raise Infeasible("the model's output is not finite")
            unit = 1.0 if self.likelihood else max(value, whole / 4, 1e-280) / self.samples
            enough, unsettled = max(slack / count, 0.01 * unit), []
            for e in range(count):
                gain[e] = complement(sums[e], z[e], unit, self.tail, work[e])
                if gain[e] > enough and length[e] > min(0.02, 1e3 * enough / gain[e]):
                    unsettled.append(e)
                    for i in range(k):
                        trial[e, i] = z[e, i] - length[e] * work[e, i, k]
            if not unsettled or attempt == ROUNDS:
                break
            self.jets[:, :, 0] = centres + trials.dot(spread.T)
            try:
                fresh = self.evaluator.sums(theta, self.directions, self.jets[unsettled], unsettled)
            except Infeasible:
                fresh = np.full((len(unsettled), 1, 1), np.inf)
            for i, e in enumerate(unsettled):
                price = surprise(trial[e], self.tail) - surprise(z[e], self.tail)
                if fresh[i, 0, 0] + unit * price < sums[e, 0, 0]:
                    sums[e], z[e], length[e] = fresh[i], trial[e], min(2 * length[e], 1)
                else:
                    length[e] /= 3 if length[e] > 0.1 else 10
        summed, sizes = np.zeros((1 + q, 1 + q)), np.zeros(1 + q)
        cdef double[:, ::1] total = summed
        cdef double[::1] size = sizes
        at.states, price = states, 0
        for e in range(count):
            price += sign[e] * surprise(z[e], self.tail)
            at.occam += (sign[e] > 0) * surprise(z[e], self.tail)
            if gain[e] > enough:  # a step that fails, as at a kink, promises nothing
                work[e, :k, k] = 0
            else:
                value -= sign[e] * gain[e]
            for i in range(k):
                at.occam += (sign[e] > 0) * log(work[e, i, i] * work[e, i, i] / unit)
            for i in range(1 + q):
                size[i] += sums[e, i, i]
                for j in range(i, 1 + q):
                    total[i, j] += sign[e] * work[e, k + i, k + j]
        at.criterion = value if self.likelihood else fabs(value)
        if self.likelihood:
            at.value = value + price
        else:  # N log(sum of squares) + price, so that the prior yields to data without noise
            at.value = at.criterion * exp(price / self.samples)
            summed *= exp(price / self.samples)
        at.slopes = -reduced[:, :k, k:]
        if self.conditioner is not None:
            at.slopes[:, :, 1:] = at.slopes[:, :, 1:] @ self.conditioner
        return self.factor(at, summed, sizes)

    cdef int factor(self, Linearisation at, const double[:, ::1] total, sizes) except -1:
        """Set z and R from the upper triangle of a Gram matrix whose diagonal had these `sizes`.

        Where that loses digits, later lanes are laid along the columns of R⁻¹. Their Gram matrix
        is nearly the identity: this is Cholesky-QR2, with its first pass from the last evaluation.
        """
        cdef int i, j, info, q = total.shape[0] - 1
        cdef const double[::1] size = sizes
        cdef double ridge = ROUNDING
        at.z, at.R = np.empty(q), np.zeros((q, q))
        cdef double[:, ::1] R = at.R
        cdef double[::1] z = at.z, norms
        while q:
            for i in range(q):
                for j in range(i, q):
                    R[i, j] = total[1 + i, 1 + j]
                R[i, i] += ridge * size[1 + i] + (size[1 + i] == 0)
            if cholesky(&R[0, 0], q, q):
                break
            ridge *= 100
            if ridge > 10:
                raise Infeasible("the derivatives of the model's output are not finite")
        at.blurred = False
        for i in range(q):
            z[i] = total[0, 1 + i]
            for j in range(i):
                z[i] -= R[j, i] * z[j]
            z[i] /= R[i, i]
            at.blurred |= R[i, i] * R[i, i] < BLURRED * BLURRED * total[1 + i, 1 + i]
            R[i, i] *= size[1 + i] != 0
        if self.conditioner is not None:
            at.R = at.R.dot(self.conditioner)
        if at.blurred or self.conditioner is not None:
            norms = np.empty(q)
            column_norms(at.R, norms)
            self.conditioner = ridged_factor(z, at.R, norms, sqrt(ROUNDING), None)[:, :q].copy()
            lanes = self.conditioner.copy()
            R = lanes
            dtrtri("L", "N", &q, &R[0, 0], &q, &info)
            self.directions = self.basis.dot(lanes)
        return 0

    cdef int add_rows(self, Linearisation at, theta) except -1:
        R, rows, residuals = at.R, [], np.zeros(len(self.gains))
        for powers, block in self.gains:
            direction = powers * at.x
            effect = R.dot(block * direction)
            size = sqrt(effect.dot(effect)) or 1.0
            rows.append([block * effect.dot(R) / size])
            if self.prior is not None:  # whose fixed width would otherwise pull at the gain
                R = R - np.outer(R.dot(direction) / size, rows[len(rows) - 1])
        rows.insert(0, R)
        if self.penalty is not None:
            matrix, constant = self.penalty
            penalised = matrix.dot(np.nan_to_num(theta)) + constant
            at.value += penalised.dot(penalised)
            rows.append(matrix.dot(self.basis))
            residuals = np.concatenate([residuals, penalised])
        at.z, at.R = np.concatenate([at.z, residuals]), np.ascontiguousarray(np.concatenate(rows))
        return 0


cdef double surprise(const double[::1] z, double tail) noexcept:
    """−2 log of Student's density, which is ‖z‖² for an ordinary state."""
    return (z.shape[0] + tail) * log(1 + squared(z) / (z.shape[0] + tail))


cdef double complement(
    const double[:, ::1] sums, const double[::1] z, double unit, double tail, double[:, ::1] out
) except -1:
    """Eliminate one experiment's state z, and return what a step of z alone would gain.

    `sums` is in the order (r, θ, z) and `out` in the order (z, r, θ). `out` receives the factor U
    of the state's information, beside it U⁻¹U⁻ᵀ [gradient, cross terms], and below the rest.
    """
    cdef int i, j, k = z.shape[0], n = sums.shape[0], m = n - k
    cdef double gain = 0, one = 1, minus = -1
    cdef double stiffness = unit * (k + tail) / (k + tail + squared(z))
    for i in range(n):
        for j in range(i, n):
            out[i, j] = sums[i + m if i < k else i - k, j + m if j < k else j - k]
    for i in range(k):
        out[i, i] += stiffness + 10 * ROUNDING * out[i, i]
        out[i, k] += stiffness * z[i]
    if not cholesky(&out[0, 0], k, n):
        raise Infeasible("the effect of the start state is not finite")
    dtrsm("R", "L", "T", "N", &m, &k, &one, &out[0, 0], &n, &out[0, k], &n)
    dsyrk("L", "N", &m, &k, &minus, &out[0, k], &n, &one, &out[k, k], &n)
    for i in range(k):
        gain += out[i, k] * out[i, k]
    dtrsm("R", "L", "N", "N", &m, &k, &one, &out[0, 0], &n, &out[0, k], &n)
    return gain
