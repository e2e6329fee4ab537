"""Levenberg-Marquardt: MINPACK's steps, with bounds and with corrections in curved valleys."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy  # its optimize loads on first use

from lpem._core.search import margin
from lpem.estimators.solving import methods
from lpem.estimators.solving.convergence import RIDGE, Linearisation, Restart, Search
from lpem.signals import Array

_GOOD = 0.3  # a step that gains this share of its promise needs no correction


def levenberg_marquardt(search: Search, corrected: bool = False) -> None:
    """MINPACK on the parameters that no bound holds, restarted when that set changes.

    `corrected` steps follow a curved valley much faster, but from afar they may leap into another.
    """
    radius = 100 * math.sqrt(search.expected) + search.reach
    while True:
        run = _Run(search, corrected)
        try:
            # The origin is the start, so `factor` is the first trust radius.
            scipy.optimize.leastsq(
                run.residuals, np.zeros(len(run.x) + 1), Dfun=run.jacobian, full_output=True,
                ftol=1e-15, xtol=1e-12, maxfev=10**9, factor=radius,
            )  # fmt: skip
            return
        except Restart:
            if corrected and search.creeps():
                methods.secant_finish(search)
                search.learned = search.iterations
            radius = 10 * math.hypot(*(run.step * search.scale[run.free]).tolist())
            radius = max(radius, math.sqrt(search.expected))


class _Run:
    """The problem as MINPACK sees it, in x = θ − origin.

    The residuals [z, √(value + shift − ‖z‖²), 0] have the criterion as their sum of squares, up to
    `shift`. The Jacobian [R; 0; ridge] ends in rows that keep steps out of null directions.

    MINPACK gets one more variable, with a column of zeros that pivoting leaves last. SciPy 1.17's
    `qrfac` reads one entry past the last column that it works on, and stray memory there would
    change the order of the pivots, and so the last digits, from run to run.
    """

    def __init__(self, search: Search, corrected: bool) -> None:
        self.corrected = corrected
        self.search, self.origin, self.held = search, search.theta, search.held
        p = len(self.origin)
        self.free: Any = np.delete(np.arange(p), self.held) if self.held else slice(None)
        self.shift = 0.0
        if search.likelihood:
            self.shift = 4 * float(search.at.z @ search.at.z) + search.samples - search.at.value
        self.rows = len(search.at.z)
        self.step = np.zeros(p - len(self.held))
        self._keep(self.step)

    def residuals(self, x: Array) -> Array:
        x = x[:-1]
        if x.tobytes() == self.key:
            self.repeats += 1
            if self.repeats > 20:  # the step has underflowed, and MINPACK would never notice
                raise self.search.stalled()
            return self.f.copy()
        search = self.search
        theta = self.origin.copy()
        theta[self.free] += x
        self.step = x - self.x
        crosses = margin(theta, search.lower, search.upper) < 0
        if crosses:
            theta = self._shortened(theta)
        base, before, most = search.theta, search.at, search.expected
        at = search.visit(theta)
        poor = at is not None and before.value - at.value <= _GOOD * most
        if self.corrected and at is not None and poor and not crosses and len(x) > 1:
            self._correct(base, before, theta, at)
        if search.at is not before:
            if crosses or search.held != self.held or (self.corrected and search.creeps()):
                raise Restart
            if search.theta is not theta:  # a correction moved it
                self.origin = self.origin + (search.theta - theta)
            self._keep(x)
            return self.f.copy()
        if not np.count_nonzero(np.abs(self.step) * search.scale[self.free] > search.rounding / 8):
            raise search.stalled()
        # A refused trial needs only its norm. One 100 times larger shrinks the radius tenfold.
        ceiling = 1e4 * (search.at.value + self.shift)
        f = np.zeros(len(self.f))
        square = ceiling if at is None else min(at.value + self.shift, ceiling)
        # It must not look like a gain, even where rounding has left ‖z‖² above the value.
        f[0] = math.sqrt(max(square, float(self.f @ self.f))) * (1 + 1e-15)
        return f

    def jacobian(self, x: Array) -> Array:
        x = x[:-1]
        if x.tobytes() != self.key:
            raise Restart
        n = len(x)
        J = np.zeros((len(self.f), n + 1))
        J[: self.rows, :n] = self.search.at.R[:, self.free]
        J[-n:].reshape(-1)[:: n + 2] = RIDGE * self.search.scale[self.free]
        return J

    def _correct(self, base: Array, before: Linearisation, theta: Array, at: Linearisation) -> None:
        """Bring a trial that left a curved valley back down to its floor.

        A heavily damped step from the trial moves across the valley but hardly along it. MINPACK
        sees the pair as one good step, and so keeps its steps long.
        """
        search, step = self.search, theta - base
        change = before.R @ step
        promised = -float(change @ (2 * before.z + change))
        if before.value - at.value > _GOOD * promised or not promised > 0:
            return
        scale = search.scale[self.free]
        if not (length := float(np.sum((step[self.free] * scale) ** 2))):
            return
        damping = 20 * promised / length
        for _ in range(2):
            U, s, V = np.linalg.svd(at.R[:, self.free] / scale, full_matrices=False)
            z, share = at.z @ U, s * s / (s * s + damping)
            gain = float((z * z) @ (share * (2 - share)))
            if gain < promised / 4 or at.value - gain > before.value:
                break
            theta = theta.copy()
            theta[self.free] -= (z * s / (s * s + damping)) @ V / scale
            theta = theta.clip(search.lower, search.upper)
            trial = search.visit(theta)
            if trial is None or trial.value >= at.value:
                break
            at = trial
            if before.value - at.value > _GOOD * promised:
                break

    def _keep(self, x: Array) -> None:
        value, z, _ = self.search.at
        self.repeats = 0
        rest = value + self.shift - float(z.dot(z))
        if len(z) != self.rows or (rest < 0 and self.search.likelihood):
            raise Restart
        self.x, self.key = x.copy(), x.tobytes()
        self.f = np.zeros(self.rows + 1 + len(x))
        self.f[: self.rows], self.f[self.rows] = z, math.sqrt(max(rest, 0.0))

    def _shortened(self, theta: Array) -> Array:
        """The step cut at the first bound, which keeps its direction; a bound at hand clips."""
        best, lower, upper = self.search.theta, self.search.lower, self.search.upper
        clipped = np.clip(theta, lower, upper)
        shares = np.where(clipped == theta, 1.0, (clipped - best) / (theta - best))
        share = shares[shares > 1e-3].min(initial=1.0)
        return np.where(shares <= share, clipped, best + share * (theta - best)).clip(lower, upper)
