"""The textbook searches besides Levenberg-Marquardt.

Each only proposes points to `Search.visit`, so all share one test for convergence. SciPy takes the
steps, except for damped Gauss-Newton and steepest descent, which it does not have.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import scipy  # its optimize loads on first use
from numpy.typing import NDArray

from lpem._core.solve.search import Linearisation, Restart, Search
from lpem.data.signals import Array
from lpem.errors import Infeasible
from lpem.solve.differences import jacobian

Indices: TypeAlias = NDArray[np.intp]

_HALVINGS = 60
_UNLIMITED = 10**9


def gauss_newton(search: Search) -> None:
    """Solve the linearised least-squares problem, and halve the step until it gains."""

    def step() -> Array:
        free, delta = _free(search), np.zeros(len(search.theta))
        scale = search.scale[free]
        delta[free] = np.linalg.lstsq(search.at.R[:, free] / scale, -search.at.z, 1e-10)[0] / scale
        return delta

    _descend(search, step)


def steepest_descent(search: Search) -> None:
    """Follow the gradient, in units that give the Jacobian unit columns, to the model's minimum."""

    def step() -> Array:
        gradient = search.at.z @ search.at.R
        down = -gradient / search.scale**2
        blocked = np.where(down < 0, search.theta <= search.lower, search.theta >= search.upper)
        down[blocked] = 0
        return down * -(gradient @ down) / np.sum((search.at.R @ down) ** 2)

    search.crawls = True
    _descend(search, step)


def trust_region(search: Search) -> None:
    """SciPy's trust-region reflective method."""

    def run(view: _View) -> None:
        # The last residual makes up the rest of the value, as it does for MINPACK.
        rows = len(search.at.z)
        shift = search.samples + 4 * view.unit - search.at.value if search.likelihood else 0.0

        def residuals(x: Array) -> Array:
            at = view.at(x)
            if at is None or len(at.z) != rows:
                return np.full(rows + 1, np.inf)
            rest = max(at.value + shift - float(at.z @ at.z), 0.0)
            return np.append(at.z, math.sqrt(rest)) / math.sqrt(view.unit)

        def slopes(x: Array) -> Array:
            R = (view.at(x) or search.at).R * view.size / math.sqrt(view.unit)
            return np.vstack([R, np.zeros(len(x))])

        if np.isfinite(residuals(view.zero)).all():
            scipy.optimize.least_squares(
                residuals, view.zero, slopes, view.bounds, "trf", x_scale="jac",
                ftol=None, xtol=1e-15, gtol=None, max_nfev=100 * search.max_iter,
            )  # fmt: skip

    _repeat(search, run, lambda: np.arange(len(search.theta)))


def quasi_newton(search: Search) -> None:
    """SciPy's L-BFGS-B, with enough memory to act as BFGS."""

    def run(view: _View) -> None:
        options = {"maxcor": 20 + len(view.zero), "ftol": 0, "gtol": 0, "maxls": _HALVINGS}
        options |= {"maxiter": _UNLIMITED, "maxfun": _UNLIMITED}
        scipy.optimize.minimize(
            view.value, view.zero, jac=view.gradient, bounds=view.bounds, method="L-BFGS-B",
            options=options,
        )  # fmt: skip

    search.crawls = True
    _repeat(search, run, lambda: np.arange(len(search.theta)))


def newton(search: Search) -> None:
    """Newton-Raphson in SciPy's exact trust region, with the Hessian from gradient differences."""

    def gradient(theta: Array) -> Array:
        try:
            at = search.linearise(theta, search.at, 0.0)
        except Infeasible:
            return np.full(len(theta), np.nan)
        return 2 * at.z @ at.R

    def run(view: _View) -> None:
        held = search.held

        def hessian(x: Array) -> Array:
            at = view.at(x)
            if at is not search.at:  # SciPy asks at trials too, but refuses this one
                return np.eye(len(x))
            if search.held != held or view.clipped:
                raise Restart
            H = jacobian(gradient, search.theta, search.lower, search.upper, value=2 * at.z @ at.R)
            H = (H + H.T) / 2 if np.isfinite(H).all() else 2 * at.R.T @ at.R
            H = H[np.ix_(view.free, view.free)] * np.outer(view.size, view.size) / view.unit
            return H + 1e-14 * np.eye(len(x))

        options = {"gtol": 1e-12, "eta": 0, "max_trust_radius": 1e100, "maxiter": _UNLIMITED}
        scipy.optimize.minimize(
            view.value, view.zero, jac=view.gradient, hess=hessian, method="trust-exact",
            options=options,
        )  # fmt: skip

    _repeat(search, run, lambda: _free(search))


class _View:
    """The criterion round the best point, in units where a Gauss-Newton step gains about 1."""

    def __init__(self, search: Search, free: Indices) -> None:
        self.search, self.free, self.origin, self.base = search, free, search.theta, search.at.value
        self.unit = search.expected
        self.size = math.sqrt(self.unit) / search.scale[free]
        self.zero = np.zeros(len(free))
        limits = (search.lower, search.upper)
        self.bounds = scipy.optimize.Bounds(
            *((limit - self.origin)[free] / self.size for limit in limits)
        )
        self.key, self.clipped, self.refused = self.zero.tobytes(), False, 0
        self.last: Linearisation | None = search.at

    def at(self, x: Array) -> Linearisation | None:
        if x.tobytes() != self.key:
            search, theta = self.search, self.origin.copy()
            theta[self.free] += self.size * x
            # An interior method only approaches a bound, which holds a parameter once it is met.
            near = 1e-9 * math.sqrt(search.unit) / search.scale
            inside = np.where(theta < search.lower + near, search.lower, theta)
            inside = np.where(theta > search.upper - near, search.upper, inside)
            self.key, self.clipped = x.tobytes(), bool((inside != theta).any())
            self.last = search.visit(inside) if np.isfinite(inside).all() else None
            self.refused = 0 if self.last is search.at else self.refused + 1
            if self.refused > _HALVINGS:
                raise Restart
        return self.last

    def value(self, x: Array) -> float:
        # A line search interpolates, so a huge value would shrink its step to nothing.
        at = self.at(x)
        return 10.0 if at is None else min((at.value - self.base) / self.unit, 10.0)

    def gradient(self, x: Array) -> Array:
        at = self.at(x)
        if at is None or self.value(x) >= 10:
            return self.zero
        return 2 * (at.z @ at.R)[self.free] * self.size / self.unit


def _repeat(search: Search, run: Callable[[_View], None], free: Callable[[], Indices]) -> None:
    """Start SciPy afresh, in new units, for as long as that gains."""
    done = -1
    while search.iterations > done:
        done = search.iterations
        with suppress(Restart):
            run(_View(search, free()))


def _descend(search: Search, step: Callable[[], Array]) -> None:
    while True:
        origin, delta = search.theta, step()
        for halving in range(_HALVINGS if np.isfinite(delta).all() else 0):
            trial = np.clip(origin + delta * 0.5**halving, search.lower, search.upper)
            if search.visit(trial) is search.at:
                break
        else:
            return


def _free(search: Search) -> Indices:
    return np.delete(np.arange(len(search.theta)), search.held)
