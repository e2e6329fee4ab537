"""y = x² + v with x[t+1] = θ x[t] + u[t] + w[t], and the paper's dense procedure for it."""

import numpy as np
from scipy import linalg, optimize

import lpem


def square_law():
    G = lpem.TF([0, 1], [1, -lpem.Param("theta", 0.5, bounds=(0, 1))])
    w = lpem.Noise(1.0, G, initial="zero")
    return lpem.Wiener(G, lpem.Polynomial([0, 0, 1]), w=w, v=lpem.Noise(0.1), offset=0)


def _response(samples, theta):
    """F(θ), which maps inputs to states."""
    return linalg.toeplitz(np.append(0, theta ** np.arange(samples - 1)), np.zeros(samples))


def dense_mean(u, theta):
    return (_response(len(u), theta) @ u) ** 2 + _response(len(u), theta**2).sum(axis=1)


def dense_moments(u, theta):
    F = _response(len(u), theta)
    m, r = F @ u, F @ F.T
    return m**2 + np.diag(r), 4 * np.outer(m, m) * r + 2 * r**2 + 0.1 * np.eye(len(u))


def dense_errors(residual, cov):
    """e and λ."""
    root = np.linalg.cholesky(cov)
    return linalg.solve_triangular(root, residual, lower=True) * np.diag(root), np.diag(root) ** 2


def dense_fit(u, y, method):
    """θ and the criterion there."""
    root = None
    if method == "oe-wqpem":
        root = np.linalg.cholesky(dense_moments(u, dense_fit(u, y, "oe-qpem")[0])[1])

    def criterion(theta):
        if method.startswith("oe"):
            r = y - dense_mean(u, theta)
            r = r if root is None else linalg.solve_triangular(root, r, lower=True)
            return r @ r
        mean, cov = dense_moments(u, theta)
        e, var = dense_errors(y - mean, cov)
        return e @ e if method == "ol-qpem" else np.sum(e**2 / var + np.log(var))

    found = optimize.minimize_scalar(criterion, bounds=(0.2, 0.95), method="bounded")
    return found.x, found.fun
