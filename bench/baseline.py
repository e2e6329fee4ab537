"""OE-QPEM for a Wiener-Hammerstein model, as a careful user would write it in NumPy and SciPy.

The model is y = G2 f(G1 u + w) + v with f(x) = L/2 tanh(k x / 2), on periodic records of one
length. Gain can move between the blocks, so L and k stay at their start values.
θ = (b1, a1, σ, b2, a2), where σ is the standard deviation of w.
"""

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.optimize import least_squares
from scipy.signal import lfilter

NODES, WEIGHTS = hermegauss(16)
WEIGHTS /= WEIGHTS.sum()
#: Samples from the end of each record that run first, to reach the steady state.
WARM_UP = 512


class Baseline:
    """The criterion on `us` and `ys`, for the orders and start values of an lpem `model`."""

    def __init__(self, model, us, ys):
        u, self.y = np.array(us), np.array(ys)
        self.u = np.concatenate([u[:, -WARM_UP:], u], axis=1)
        self.L, self.k = model.f.L, model.f.k
        G1, G2 = model.G1, model.G2
        parts = [G1.num, G1.den[1:], [np.sqrt(model.w.var)], G2.num, G2.den[1:]]
        self.start = np.concatenate(parts)
        self.cuts = np.cumsum([len(part) for part in parts[:-1]])
        self.theta = None

    def fit(self):
        """SciPy's result."""
        return least_squares(self.residuals, self.start, self.jacobian, method="lm", x_scale="jac")

    def residuals(self, theta):
        self._run(theta)
        return (self.mean[:, WARM_UP:] - self.y).ravel()

    def jacobian(self, theta):
        self._run(theta)
        b1, a1, _, b2, a2 = self._split(theta)
        slopes = self.L * self.k / 4 * (1 - self.tanh**2)
        slope = slopes @ WEIGHTS
        # Derivatives by filter coefficients are delayed copies of two signals for each filter.
        first = [
            *_delayed(lfilter([1], a1, self.u), range(len(b1))),
            *_delayed(lfilter([-1], a1, self.x), range(1, len(a1))),
        ]
        columns = [
            *(lfilter(b2, a2, slope * column) for column in first),
            lfilter(b2, a2, slopes @ (WEIGHTS * NODES)),
            *_delayed(lfilter([1], a2, self.smoothed), range(len(b2))),
            *_delayed(lfilter([-1], a2, self.mean), range(1, len(a2))),
        ]
        return np.array([column[:, WARM_UP:] for column in columns]).reshape(len(theta), -1).T

    def _split(self, theta):
        b1, a1, sigma, b2, a2 = np.split(theta, self.cuts)
        return b1, np.r_[1, a1], sigma, b2, np.r_[1, a2]

    def _run(self, theta):
        """The signals at θ, which the residuals and the Jacobian share."""
        if np.array_equal(theta, self.theta):
            return
        b1, a1, sigma, b2, a2 = self._split(theta)
        self.theta, self.x = theta.copy(), lfilter(b1, a1, self.u)
        self.tanh = np.tanh((self.k / 2 * self.x)[..., None] + self.k / 2 * sigma * NODES)
        self.smoothed = self.tanh @ (self.L / 2 * WEIGHTS)
        self.mean = lfilter(b2, a2, self.smoothed)


def _delayed(signal, lags):
    # What wraps round falls in the warm-up.
    return (np.roll(signal, lag, axis=1) for lag in lags)
