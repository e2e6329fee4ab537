# A bank is a linear Gaussian system in observer form whose first state is measured exactly:
#
#     ξ[t] = A ξ[t−1] + b z[t] + g ε[t],    (A ξ)[k] = ξ[k+1] − a[k] ξ[0].
#
# Its Kalman gains do not depend on the measurements, so all particles share them and each keeps
# only its predicted mean. The last axis of every array holds lanes: copies at neighbouring θ.

cdef class Bank:
    """The Kalman filter of a bank.

    `a`, `b` and `g` are (n, L). `start` (L, n, n) is the covariance of ξ at sample `first`; before
    it the bank is at rest. The first state is measured where `seen` (N,) is set. With `blur` (N,),
    z has independent errors of those variances.
    """

    cdef index n, lanes
    cdef bint memory
    cdef const double[:, ::1] a
    cdef const double[::1] direct  # b[0]
    cdef double[:, ::1] drive      # A b
    cdef double[:, :, ::1] gain    # A K
    cdef double[:, ::1] weight     # 1/λ, and 0 where nothing is measured

    def __init__(self, const double[:, ::1] a, const double[:, ::1] b, const double[:, ::1] g,
                 const double[:, :, ::1] start, const unsigned char[::1] seen, index first,
                 const double[::1] blur=None):
        cdef index n = a.shape[0], lanes = a.shape[1], k, lane
        cdef double[:, :, ::1] work = np.zeros((2, n + 1, n + 1))
        self.n, self.lanes, self.a, self.direct = n, lanes, a, b[0]
        self.drive = np.empty((n, lanes))
        self.gain = np.zeros((seen.shape[0], n, lanes))
        self.weight = np.zeros((seen.shape[0], lanes))
        self.memory = n > 1 or np.any(a)
        with nogil:
            for lane in range(lanes):
                for k in range(n):
                    self.drive[k, lane] = (
                        (b[k + 1, lane] if k + 1 < n else 0) - a[k, lane] * b[0, lane]
                    )
                    memcpy(&work[0, k, 0], &start[lane, k, 0], n * sizeof(double))
                self.riccati(lane, b, g, blur, seen, first, &work[0, 0, 0], &work[1, 0, 0])

    cdef void riccati(self, index lane, const double[:, ::1] b, const double[:, ::1] g,
                      const double[::1] blur, const unsigned char[::1] seen, index first,
                      double* P, double* AP) noexcept nogil:
        # P ← A P Aᵀ + g gᵀ − (A P c)(A P c)ᵀ/λ. A border of zeros stands for state n.
        cdef index n = self.n, w = n + 1, t, i, j
        cdef double p, new, change, size
        cdef bint settled = False
        for t in range(first, seen.shape[0]):
            if blur is not None:
                for i in range(n):
                    for j in range(n):
                        P[i * w + j] += blur[t] * b[i, lane] * b[j, lane]
            elif settled and seen[t] == seen[t - 1]:
                self.weight[t, lane] = self.weight[t - 1, lane]
                for i in range(n):
                    self.gain[t, i, lane] = self.gain[t - 1, i, lane]
                continue
            p = 1 / P[0] if seen[t] else 0
            self.weight[t, lane] = p
            for i in range(n):
                for j in range(n):
                    AP[i * w + j] = P[(i + 1) * w + j] - self.a[i, lane] * P[j]
                self.gain[t, i, lane] = AP[i * w] * p
            change = size = 0
            for i in range(n):
                for j in range(i + 1):
                    new = (AP[i * w + j + 1] - self.a[j, lane] * AP[i * w]
                           - AP[i * w] * AP[j * w] * p + g[i, lane] * g[j, lane])
                    change += fabs(new - P[i * w + j])
                    size += fabs(new)
                    P[i * w + j] = P[j * w + i] = new
            settled = change <= 1e-15 * size

    @property
    def precision(self):
        """1/λ (N, L) of each innovation, and 0 where nothing is measured."""
        return np.asarray(self.weight)

    cdef inline void advance(self, index t, const double* state, double* following,
                             const double* z, const double* measured, double* e) noexcept nogil:
        # e = measured − ξ[0] − b[0] z,  ξ ← A (ξ + b z + K e), in every lane
        cdef index lanes = self.lanes, k, lane
        cdef const double* a = &self.a[0, 0]
        cdef const double* direct = &self.direct[0]
        cdef const double* drive = &self.drive[0, 0]
        cdef const double* gain = &self.gain[t, 0, 0]
        for lane in range(lanes):
            e[lane] = measured[lane] - state[lane] - direct[lane] * z[lane]
        if not self.memory:
            memset(following, 0, lanes * sizeof(double))
            return
        for k in range(self.n):
            for lane in range(lanes):
                following[k * lanes + lane] = (
                    drive[k * lanes + lane] * z[lane] + gain[k * lanes + lane] * e[lane]
                    - a[k * lanes + lane] * state[lane]
                )
        for k in range((self.n - 1) * lanes):
            following[k] += state[k + lanes]

    def innovations(self, const double[:, ::1] measured, const double[:, ::1] z):
        """e (N, L) for the measurements and the input z, both (N, L)."""
        cdef index t
        cdef double[:, ::1] state = np.zeros((2, self.n * self.lanes))
        result = np.empty((measured.shape[0], self.lanes))
        cdef double[:, ::1] e = result
        with nogil:
            for t in range(measured.shape[0]):
                self.advance(t, &state[t & 1, 0], &state[1 - (t & 1), 0], &z[t, 0],
                             &measured[t, 0], &e[t, 0])
        return result
