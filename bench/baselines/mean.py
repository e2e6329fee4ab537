"""The mean of y = G2 f(G1 f_in(u) + w) + offset, and OE-QPEM by MINPACK with its exact Jacobian.

A chain is a dict with b1, a1 (without its leading 1) and any of c_in, c, sigma, b2, a2 and offset.
c_in and c are the coefficients of f_in(u, *c_in) and f(x, *c), and sigma is w's standard deviation.
z1 and z2, if present, are the start states of the filters in one experiment, as `lfilter` has them.
Time is the last axis, so experiments of one length run together.
"""

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.optimize import least_squares
from scipy.signal import lfilter

NODES, WEIGHTS = hermegauss(16)
WEIGHTS /= WEIGHTS.sum()
#: Samples from the end of a periodic record that run first, to reach the steady state.
WARM_UP = 512


def sigmoid(x, L, k, x0):
    return L / 2 * np.tanh(k / 2 * (x - x0))


class Grid:
    """Linear interpolation in tables of 512 points, which is far quicker than `np.interp`."""

    def __init__(self, reach):
        self.points, self.step = np.linspace(-reach, reach, 512, retstep=True)

    def locate(self, x):
        # fmin and fmax also catch the NaN of an unstable trial filter.
        low, high = self.points[[0, -2]]
        place = (np.fmax(np.fmin(x, high + 0.999 * self.step), low) - low) / self.step
        self.index = place.astype(np.intp)
        self.fraction = place - self.index

    def __call__(self, table):
        return table[self.index] + self.fraction * np.diff(table)[self.index]

    def smoothed(self, table, sigma):
        """E table(x + w)."""
        width = np.clip(abs(sigma) / self.step, 1e-3, 128)
        return gaussian_filter1d(table, width, mode="nearest", truncate=5)


class Tabulated:
    """E f(x + w) and its derivatives, from a table of f convolved with the density of w."""

    def __init__(self, f):
        self.f, self.grid = f, None

    def __call__(self, x, c, sigma):
        self.grid = grid = self.grid or Grid(1.3 * np.abs(x).max() + 5 * sigma)
        self.c, self.sigma = c, sigma
        self.table = grid.smoothed(self.f(grid.points, *c), sigma)
        grid.locate(x)
        return grid(self.table)

    def by_x(self):
        return (np.diff(self.table) / self.grid.step)[self.grid.index]

    def by_sigma(self):
        step = self.grid.step
        return self.grid(self.sigma * np.gradient(np.gradient(self.table, step), step))

    def by_c(self, i):
        slope = _difference(self.f, self.grid.points, self.c, i)
        return self.grid(self.grid.smoothed(slope, self.sigma))


class SigmoidAtNodes:
    """The same by Gauss-Hermite quadrature at every sample, for a sigmoid with L and k held."""

    def __call__(self, x, c, sigma):
        self.L, self.k, x0 = c
        self.tanh = np.tanh((self.k / 2 * (x - x0))[..., None] + self.k / 2 * sigma * NODES)
        return self.tanh @ (self.L / 2 * WEIGHTS)

    def by_x(self):
        self.slopes = self.L * self.k / 4 * (1 - self.tanh**2)
        self.slope = self.slopes @ WEIGHTS
        return self.slope

    def by_c(self, _):
        return -self.slope

    def by_sigma(self):
        return self.slopes @ (WEIGHTS * NODES)


class MeanFit:
    """‖y − μ‖² from the chain `start`, with NaN in y for a gap.

    `held` lists the (name, index) pairs that stay at their start, since the mean cannot tell them.
    `curve` is one of the classes above, or None if G1 ends the chain.
    """

    def __init__(self, start, u, y, curve=None, f_in=None, held=(), periodic=False):
        self.chain = {name: np.array(value, float, ndmin=1) for name, value in start.items()}
        entries = [(name, i) for name, value in self.chain.items() for i in range(len(value))]
        self.free = [entry for entry in entries if entry not in held]
        self.start = np.array([self.chain[name][i] for name, i in self.free])
        u, y = np.asarray(u), np.ravel(y)
        self.skip = min(WARM_UP, u.shape[-1]) if periodic else 0
        self.u = np.concatenate([u[..., -self.skip :], u], axis=-1) if periodic else u
        self.seen = np.flatnonzero(~np.isnan(y)) if np.isnan(y).any() else slice(None)
        self.y, self.curve, self.f_in, self.theta = y[self.seen], curve, f_in, None

    def fit(self):
        """SciPy's result. It stops within a hundredth of a noise variance of the minimum."""
        options = {"method": "lm", "x_scale": "jac", "ftol": 0.01 / len(self.y)}
        return least_squares(self.residuals, self.start, self.jacobian, **options)

    def mean(self, theta):
        self._run(theta)
        return self.output[..., self.skip :] + self.chain.get("offset", 0)

    def residuals(self, theta):
        return self.mean(theta).ravel()[self.seen] - self.y

    def jacobian(self, theta):
        self._run(theta)
        chain, columns = self.chain, np.empty((len(theta), len(self.y)))
        slope = self.curve.by_x() if self.curve else 1.0
        # Derivatives by filter coefficients are delayed copies of two signals for each filter.
        a1 = np.r_[1, chain["a1"]]
        sources = {"b1": lfilter([1], a1, self.input), "a1": lfilter([0, -1], a1, self.x)}
        if "b2" in chain:
            a2 = np.r_[1, chain["a2"]]
            sources |= {"b2": lfilter([1], a2, self.z), "a2": lfilter([0, -1], a2, self.output)}
        for key in "12":
            if "z" + key in chain:
                # Cut short, since the tail would be denormal numbers, which are slow.
                head = lfilter([1], np.r_[1, chain["a" + key]], np.arange(WARM_UP) == 0)
                sources["z" + key] = np.r_[head, np.zeros(len(self.u))][: len(self.u)]
        for row, (name, i) in zip(columns, self.free, strict=True):
            if name == "offset":
                row[:] = 1
                continue
            if name in ("b2", "a2", "z2"):
                column = _delayed(sources[name], i)
            elif name in sources:
                column = self._second(slope * _delayed(sources[name], i))
            elif name == "c_in":
                change = _difference(self.f_in, self.u, chain[name], i)
                column = self._second(slope * lfilter(chain["b1"], a1, change))
            else:
                column = self._second(self.curve.by_c(i) if name == "c" else self.curve.by_sigma())
            row[:] = column[..., self.skip :].ravel()[self.seen]
        return columns.T

    def stderr(self, theta, lags=20):
        """By name and index, from the sandwich with Bartlett's window."""
        J = self.jacobian(theta).T
        sums = uniform_filter1d(J * self.residuals(theta), lags, mode="constant")
        bread = np.linalg.inv(J @ J.T)
        variances = np.diag(bread @ (lags * sums @ sums.T) @ bread)
        return dict(zip(self.free, np.sqrt(variances), strict=True))

    def _second(self, z):
        chain = self.chain
        return lfilter(chain["b2"], np.r_[1, chain["a2"]], z) if "b2" in chain else z

    def _run(self, theta):
        """The signals at θ, which the residuals and the Jacobian share."""
        if np.array_equal(theta, self.theta):
            return
        self.theta, chain = theta.copy(), self.chain
        for (name, i), value in zip(self.free, theta, strict=True):
            chain[name][i] = value
        self.input = self.f_in(self.u, *chain["c_in"]) if self.f_in else self.u
        self.x = self._filtered("1", self.input)
        self.z = self.curve(self.x, chain["c"], chain["sigma"][0]) if self.curve else self.x
        self.output = self._filtered("2", self.z) if "b2" in chain else self.z

    def _filtered(self, key, signal):
        G, state = (
            (self.chain["b" + key], np.r_[1, self.chain["a" + key]]),
            self.chain.get("z" + key),
        )
        return lfilter(*G, signal) if state is None else lfilter(*G, signal, zi=state)[0]


def _delayed(signal, lag):
    delayed = np.roll(signal, lag, axis=-1)
    delayed[..., :lag] = 0
    return delayed


def _difference(f, x, c, i):
    return (f(x, *(c + 1e-7 * np.eye(len(c))[i])) - f(x, *c)) / 1e-7
