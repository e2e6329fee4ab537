"""Innovations, predictors and estimators that need Σ, in O(N) by celerite2 or statsmodels.

For AR(1) noise w of pole ρ, Mehler's formula gives cov(f(x[t] + w[t]), f(x[s] + w[s])) as
Σₖ aₖ[t] aₖ[s] ρ^(k |t − s|), where aₖ is the k-th Hermite coefficient of f around x. That is a
semiseparable matrix, and also the covariance of a state-space model with one state for each k.
"""

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander
from scipy import linalg, special
from scipy.optimize import minimize_scalar
from scipy.signal import lfilter, tf2ss

from baselines.mean import Grid


def hermite(f, x, sigma, terms=4):
    """(μ, a) of f(x + w), with a column of a for each term."""
    nodes, weights = hermegauss(24)
    grid, norms = Grid(np.abs(x).max()), np.sqrt(special.factorial(np.arange(terms + 1)))
    basis = hermevander(nodes, terms) / norms * (weights / weights.sum())[:, None]
    grid.locate(x)
    mean, *a = map(grid, basis.T @ f(grid.points + sigma * nodes[:, None]))
    return mean, np.column_stack(a)


class Semiseparable:
    """Σ = L Λ Lᵀ of a Wiener model with white v of variance r."""

    def __init__(self, a, pole, r):
        from celerite2 import driver

        self.driver, self.a, self.poles = driver, a, pole ** np.arange(1, a.shape[1] + 1)
        self.axes = np.arange(float(len(a))), -np.log(self.poles)
        self.total = np.einsum("tk,tk->t", a, a) + r
        self.var, self.W = driver.factor(*self.axes, self.total, a, a, self.total.copy(), a.copy())

    def errors(self, residual):
        """e = L⁻¹ residual, for the first samples or all."""
        n, column, (t, c) = len(residual), residual[:, None], self.axes
        return self.driver.solve_lower(t[:n], c, self.a[:n], self.W[:n], column, column.copy())[
            :, 0
        ]

    def predicted(self, residual, steps):
        """The residual, from those at least `steps` old."""
        e, total = self.errors(residual), np.zeros(len(residual))
        for a, W, pole in zip(self.a.T, self.W.T, self.poles, strict=True):
            total[steps:] += a[steps:] * lfilter([pole**steps], [1, -pole], W * e)[:-steps]
        return total

    def forecast(self, residual, memory=100):
        """(mean, var) of the residuals that follow; L is negligible `memory` below its diagonal."""
        n, e = len(residual), self.errors(residual)
        past, ahead = np.arange(n - memory, n), np.arange(len(self.a) - n)
        left = self.a[n:] * self.poles ** ahead[:, None]
        L = left @ (self.W[past] * self.poles ** (n - past)[:, None]).T
        return L @ e[past], self.total[n:] - L**2 @ self.var[past]


def kalman_errors(residual, a, pole, r, G2):
    """e of a Wiener-Hammerstein model whose G2 = (num, den) starts at rest."""
    from statsmodels.tsa.statespace import kalman_filter

    (n, terms), (A, B, C, D) = a.shape, tf2ss(*G2)
    poles, size = pole ** np.arange(1, terms + 1), terms + len(A)
    transition = np.empty((size, size, n), order="F")
    transition[:] = linalg.block_diag(np.diag(poles), A)[..., None]
    transition[terms:, :terms] = B[..., None] * a.T
    kalman = kalman_filter.KalmanFilter(1, size, terms)
    kalman.bind(residual[:, None].copy())
    kalman["design"] = np.vstack([D * a.T, np.repeat(C.T, n, axis=1)])[None]
    kalman["transition"], kalman["selection"] = transition, np.eye(size, terms)
    kalman["state_cov"], kalman["obs_cov"] = np.diag(1 - poles**2), [[r]]
    kalman.initialize_known(np.zeros(size), np.diag(np.arange(size) < terms).astype(float))
    unkept = kalman_filter.MEMORY_CONSERVE & ~kalman_filter.MEMORY_NO_FORECAST
    return kalman.filter(conserve_memory=unkept).forecasts_error[0]


def search(criterion):
    """The one parameter of the square law, by Brent's method."""
    return minimize_scalar(criterion, bounds=(0.2, 0.95), options={"xatol": 1e-4}).x


def square_law_fit(u, y, method):
    """θ of y = x² + v with x[t+1] = θ x[t] + u[t] + w[t], whose noise is stationary."""

    def moments(theta):
        m, var = lfilter([0, 1], [1, -theta], u), 1 / (1 - theta**2)
        return y - m**2 - var, m, var

    def factored(theta):
        residual, m, var = moments(theta)
        a = np.column_stack([2 * np.sqrt(var) * m, np.full(len(m), np.sqrt(2) * var)])
        return residual, Semiseparable(a, theta, 0.1)

    weight = factored(square_law_fit(u, y, "oe-qpem"))[1] if method == "oe-wqpem" else None

    def criterion(theta):
        if method == "oe-qpem":
            residual = moments(theta)[0]
            return residual @ residual
        residual, sigma = (moments(theta)[0], weight) if weight else factored(theta)
        e = sigma.errors(residual)
        if method == "ol-qpem":
            return e @ e
        return e @ (e / sigma.var) + (0 if weight else np.log(sigma.var).sum())

    return search(criterion)


def banded_fit(mean, band, u, y):
    """θ by OL-WQPEM, for a Σ that `band` gives as its diagonal or in LAPACK's lower form."""

    def criterion(theta):
        p = {"theta": theta}
        residual, cov = y - mean(u, p), band(u, p)
        if cov.ndim == 1:
            return residual @ (residual / cov) + np.log(cov).sum()
        root = linalg.cholesky_banded(cov, lower=True, check_finite=False)
        e = linalg.lapack.dtbtrs(root, residual, uplo="L")[0]
        return e @ e + 2 * np.log(root[0]).sum()

    return search(criterion)


def stream(u, y, G, H, size):
    """The one-step predictions of y = G u + H e, from `size` samples at a time."""
    (b, f), (c, d) = G, H
    first, second, predicted = np.zeros(len(f) - 1), np.zeros(len(c) - 1), []
    for begin in range(0, len(u), size):
        x, first = lfilter(b, f, u[begin : begin + size], zi=first)
        e, second = lfilter(d, c, y[begin : begin + size] - x, zi=second)
        predicted.append(y[begin : begin + size] - e)
    return predicted
