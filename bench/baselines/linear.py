"""Linear models and spectra, by `lfilter`, MINPACK, LAPACK and the FFT."""

import numpy as np
from scipy import fft, stats
from scipy.optimize import least_squares
from scipy.signal import lfilter


def arx(u, y, na, nb):
    """(coefficients, residual covariance) with one sample of delay and an offset.

    The rows are those of −y, then u, lag by lag. The normal equations are the quickest way.
    """
    y, first = np.atleast_2d(y.T), max(na, nb)
    lagged = [-y[:, first - k : -k] for k in range(1, na + 1)]
    lagged += [np.atleast_2d(u.T)[:, first - k : -k] for k in range(1, nb + 1)]
    y = y[:, first:]
    rows = np.vstack([*lagged, np.ones(y.shape[1])])
    theta = np.linalg.solve(rows @ rows.T, rows @ y.T)
    e = y - theta.T @ rows
    return theta, e @ e.T / y.shape[1]


def best_arx(u, y, orders):
    """The order of least BIC."""
    return min(
        orders, key=lambda n: len(y) * np.log(arx(u, y, n, n)[1].item()) + 2 * n * np.log(len(y))
    )


def pem(kind, u, y, start, method="lm"):
    """θ = (B, F, C, D) of a second-order "oe", "armax" or "bj" model, at rest, with no offset."""

    def errors(theta):
        f = [1, *theta[2:4]]
        v = y - lfilter([0, *theta[:2]], f, u)
        if kind == "oe":
            return v
        return lfilter(f if kind == "armax" else [1, *theta[6:]], [1, *theta[4:6]], v)

    return least_squares(errors, start, method=method).x


def frequency_response(u, y, period):
    """(G, the error that noise causes in it) at every line but the first."""
    U, Y = (fft.rfft(signal.reshape(-1, period))[:, 1:] for signal in (u, y))
    mean = U.mean(axis=0)
    G = Y.mean(axis=0) / mean
    return G, np.std(Y - G * U, axis=0, ddof=1) / np.sqrt(len(U)) / np.abs(mean)


def correlations(e, x, lags=20):
    """Of e with x at lags 1, 2, ..."""
    e, x = e - e.mean(), x - x.mean()
    return np.array([e[k:] @ x[:-k] for k in range(1, lags + 1)]) / np.sqrt((e @ e) * (x @ x))


def portmanteau(e, x):
    """The p-value of Box and Pierce's test."""
    r = correlations(e, x)
    return stats.chi2.sf(len(e) * r @ r, len(r))
