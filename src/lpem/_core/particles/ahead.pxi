cdef class Lookahead:
    """What the measurements `r` (N, L) from sample t on say of a bank's input z[t].

    Later inputs are taken to be independent Gaussians of this `mean` and `var` (N,). Given the
    bank's predicted state s, it is then as if z[t] were measured to be centre[t] − loading[t]·s,
    with the precision weight[t].
    """

    cdef index n, lanes
    cdef const double[::1] mean, var
    cdef double[:, ::1] centre, weight
    cdef double[:, :, ::1] loading

    def __init__(self, Bank bank, const double[:, ::1] r, mean, var):
        cdef index n = bank.n, lane
        self.n, self.lanes, self.mean, self.var = n, bank.lanes, mean, var
        self.centre, self.weight = np.zeros((2, r.shape[0], self.lanes))
        self.loading = np.zeros((r.shape[0], n, self.lanes))
        for lane in range(self.lanes):
            self.sweep(bank, r, lane, np.zeros((n, n)), np.zeros((6, n)))

    @property
    def precision(self):
        """weight (N, L)."""
        return np.asarray(self.weight)

    cdef void sweep(self, Bank bank, const double[:, ::1] r, index lane, double[:, ::1] M,
                    double[:, ::1] work) noexcept:
        # Later samples give the state s′ = F s + d z + gain r the log density η·s′ − s′ᵀM s′/2,
        # where F is a shift with the first column `column`. With r[t] that is a quadratic in s and
        # z, whose terms in z are κ z − z c·s − P z²/2. Integrating z out gives η and M for s.
        cdef index n = self.n, t, i, j
        cdef double* eta = &work[0, 0]
        cdef double* column = &work[1, 0]
        cdef double* d = &work[2, 0]
        cdef double* Md = &work[3, 0]
        cdef double* Mcolumn = &work[4, 0]
        cdef double* c = &work[5, 0]
        cdef double b = bank.direct[lane], p, y, P, kappa, first, corner, share, z
        for t in range(r.shape[0] - 1, -1, -1):
            p, y = bank.weight[t, lane], r[t, lane]
            for i in range(n):
                column[i] = -bank.a[i, lane] - bank.gain[t, i, lane]
                d[i] = bank.drive[i, lane] - bank.gain[t, i, lane] * b
            P, kappa, c[0], first, corner = p * b * b, p * b * y, p * b, p * y, p
            for i in range(n):
                Md[i] = Mcolumn[i] = 0
                for j in range(n):
                    eta[i] -= M[i, j] * bank.gain[t, j, lane] * y
                    Md[i] += M[i, j] * d[j]
                    Mcolumn[i] += M[i, j] * column[j]
                P += d[i] * Md[i]
                kappa += d[i] * eta[i]
                c[0] += column[i] * Md[i]
                first += column[i] * eta[i]
                corner += column[i] * Mcolumn[i]
            for i in range(n - 1, 0, -1):
                c[i], eta[i] = Md[i - 1], eta[i - 1]
                for j in range(n - 1, 0, -1):
                    M[i, j] = M[i - 1, j - 1]
            for i in range(1, n):
                M[i, 0] = M[0, i] = Mcolumn[i - 1]
            eta[0], M[0, 0] = first, corner
            if P > 1e-200:
                self.weight[t, lane], self.centre[t, lane] = P, kappa / P
                for i in range(n):
                    self.loading[t, i, lane] = c[i] / P
            share = self.var[t] / (1 + P * self.var[t])
            z = self.mean[t] + share * (kappa - P * self.mean[t])
            for i in range(n):
                eta[i] -= c[i] * z
                for j in range(n):
                    M[i, j] -= share * (c[i] * c[j])

    cdef inline double measured(self, index t, const double* state, index lane) noexcept nogil:
        cdef double z = self.centre[t, lane]
        cdef index k
        for k in range(self.n):
            z -= self.loading[t, k, lane] * state[k * self.lanes + lane]
        return z

    cdef inline double surprise(self, index t, double z, index lane) noexcept nogil:
        """Minus the log density of that measurement under the Gaussian, without its constant."""
        cdef double P = self.weight[t, lane]
        return (z - self.mean[t]) * (z - self.mean[t]) * P / (1 + P * self.var[t]) / 2
