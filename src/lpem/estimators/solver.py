"""Bounded minimisation of a criterion in compressed form: SciPy steps, and we judge.

SciPy's own tests depend on units and also pass at the edge of an infeasible region, so they are
switched off. `Search` sees every evaluation and ends the run by raising `Stop`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dgeqrf
from scipy.optimize import leastsq, nnls

from lpem._core.search import margin, survey
from lpem.estimators import methods
from lpem.models.point import Infeasible
from lpem.signals import Array, check_choice

MAX_ITER = 500
#: The decrease left at convergence, in noise variances: θ is then within 0.001 standard errors.
TOLERANCE = 1e-6

_RIDGE = 1e-10  # with unit columns, a singular value below this is a null direction
_FLAT = 1e-3  # and one below this may belong to a valley that Gauss-Newton misjudges
_GOOD = 0.3  # a step that gains this share of its promise needs no correction
_WINDOW = 10  # iterations over which progress is measured
_LONG = 80_000
_ROUNDING = 8 * float(np.finfo(float).eps)


class Linearisation(NamedTuple):
    """A criterion near θ: criterion(θ + δ) ≈ value − ‖z‖² + ‖z + R δ‖². R may have any shape."""

    value: float
    z: Array
    R: Array


class Solution(NamedTuple):
    """The best point seen, and how the search ended."""

    theta: Array
    at: Linearisation
    converged: bool
    message: str
    iterations: int


class Stop(Exception):
    """Ends a search from within SciPy. Its arguments are `converged` and the message."""


class _Restart(Exception):
    """MINPACK's picture of the problem is out of date."""


class Search:
    """The best point so far, and the test for convergence.

    Parameters
    ----------
    spent : int
        Iterations of earlier runs, which count towards `max_iter`.
    samples : int
        The number of residuals. The noise variance, the unit of `tolerance`, is value / samples.
    likelihood : bool
        The value is −2 log likelihood instead of a sum of squares, and the unit is 1.
    precision, signal : float
        The relative error of the residuals' computation, and the norm of what they are the
        differences of. Once a step fails, a decrease that this error hides counts as none.
    report : callable, optional
        Called with the value after each iteration.
    """

    def __init__(
        self,
        evaluate: Callable[[Array], Linearisation],
        start: Array,
        lower: Array,
        upper: Array,
        *,
        max_iter: int = MAX_ITER,
        spent: int = 0,
        tolerance: float = TOLERANCE,
        samples: int = 1,
        likelihood: bool = False,
        precision: float = 1e-9,
        signal: float = 0.0,
        report: Callable[[float], None] | None = None,
    ) -> None:
        self.evaluate, self.lower, self.upper, self.report = evaluate, lower, upper, report
        self.max_iter, self.spent = max_iter, spent
        self.tolerance, self.samples = tolerance, samples
        self.likelihood, self.precision, self.signal = likelihood, precision, signal
        #: The gain over a window of iterations, in noise variances, that is no progress.
        #: A valley deepens with the length of the record, so from `_LONG` samples this does too.
        floor = 0.05 * min(max(samples / _LONG, 1), 10)
        self.slight = min(1e4 * tolerance, max(10 * tolerance, floor))
        self.values: list[float] = []
        self.walled = -_WINDOW  # the last iteration with an infeasible trial nearby
        #: Set by a method that is slow in any narrow valley, so that slowness proves nothing.
        self.crawls = False
        self.learned = 0  # the last iteration of a secant method
        theta = np.minimum(np.maximum(start, lower), upper)
        at = evaluate(theta)
        if not _finite(at):
            raise Infeasible("the criterion or its derivatives are not finite at the start values")
        self._move(theta, at)

    @property
    def iterations(self) -> int:
        """Steps that lowered the value."""
        return len(self.values) - 1

    def visit(self, theta: Array) -> Linearisation | None:
        """Evaluate a trial within the bounds; None if it is infeasible. May raise `Stop`."""
        try:
            at = self.evaluate(theta)
        except Infeasible:
            at = None
        if at is None or not _finite(at):
            # A wild step along a flat direction says nothing about an edge close by.
            if not np.sum(((theta - self.theta) * self.scale) ** 2) > 1e2 * self.unit:
                self.walled = self.iterations
            return None
        if at.value < self.at.value:
            self._move(theta, at)
            if self.report is not None:
                self.report(at.value)
            self.judge()
            return self.at
        self._accept_below(self.resolution())
        return at

    def judge(self) -> None:
        """Raise `Stop` if the search is over."""
        self._accept_below(max(self.tolerance * self.unit, self.rounding**2))
        if self.iterations >= _WINDOW:
            gained = self.values[-1 - _WINDOW] - self.at.value
            if gained <= self.slight * self.unit:
                self._accept_flat()
        if self.spent + self.iterations >= self.max_iter:
            raise self._failure(f"stopped at the limit of max_iter={self.max_iter} iterations")

    def creeps(self) -> bool:
        """Whether, close to a likelihood's maximum, ten steps gained less than one promises."""
        return (
            self.likelihood
            and self.iterations >= self.learned + _WINDOW
            and self.values[-1 - _WINDOW] - self.at.value < self.expected < 10 + len(self.theta)
        )

    def stalled(self) -> Stop:
        """The verdict when no step lowers the value any more."""
        try:
            # A function computed in single precision hides more than `precision` admits.
            enough = max(self.slight / 10, 1e3 * TOLERANCE) * self.unit
            self._accept_below(max(self.resolution(), enough))
            self._accept_flat()
        except Stop as stop:
            return stop
        if self.iterations - self.walled < _WINDOW:
            return self._failure(
                "stopped at the edge of the region where the model is defined (stable filters, "
                "a positive covariance, finite values)"
            )
        return self._failure("no step lowers the criterion")

    def resolution(self) -> float:
        """The smallest decrease that the computed value shows."""
        error = self.rounding + self.precision * self.signal
        return self.precision * self.samples * self.unit + error * (error + math.sqrt(self.unit))

    def _move(self, theta: Array, at: Linearisation) -> None:
        self.theta, self.at = theta, at
        self.values.append(at.value)
        self.unit = 1.0 if self.likelihood else max(at.value / self.samples, 1e-300)
        # `reach` is how far the residuals move if θ is doubled, and `rounding` if it is rounded.
        factor, self.scale, gain, pivot, self.reach = survey(at.z, at.R, theta, _RIDGE)
        self.rounding = _ROUNDING * (self.reach + self.signal)
        if pivot < 1e3 * _RIDGE:
            # What z has along a null direction is an accident of rounding.
            U, s, _ = np.linalg.svd(at.R / self.scale, full_matrices=False)
            U = U[:, s > _RIDGE]
            self.at = Linearisation(at.value, U @ (at.z @ U), at.R)
            factor, _, gain, _, _ = survey(self.at.z, at.R, theta, _RIDGE)
        self.expected, self.held = self._bounded(factor, gain)

    def _bounded(self, factor: Array, gain: float) -> tuple[float, list[int]]:
        """A Gauss-Newton step's `gain` once the bounds count, and the parameters they hold."""
        if margin(self.theta, self.lower, self.upper) > 0:
            return gain, []
        # With the others eliminated, steps off the bounds solve a non-negative least squares.
        high = self.theta >= self.upper
        bound = high | (self.theta <= self.lower)
        p, order = len(bound), np.argsort(bound, kind="stable")
        inside = p - np.count_nonzero(bound)
        factor[:, :p] = (factor[:, :p] * np.where(high, -1, 1))[:, order]
        factor = np.triu(dgeqrf(factor)[0])
        z, corner = factor[:, p], factor[inside:, inside:p]
        size = math.sqrt(gain) or 1.0
        step = nnls(corner, -z[inside:] / size, maxiter=30 * p)[0]
        gains = np.concatenate([z[:inside], size * corner @ step])
        return float(gains @ gains), order[inside:][step == 0].tolist()

    def _accept_below(self, threshold: float) -> None:
        if self.expected <= threshold:
            raise Stop(True, f"converged: {self._measure(self.expected, threshold)}")

    def _accept_flat(self) -> None:
        # Where J loses rank at the minimum, Gauss-Newton keeps promising about one noise variance
        # for each lost direction, and no step collects it.
        threshold = max(self.slight * self.unit, self.resolution())
        if (
            not self.crawls
            and self.iterations - self.walled >= _WINDOW
            and self.expected <= (10 + len(self.theta)) * self.unit + threshold
        ):
            factor, _, gain, _, _ = survey(self.at.z, self.at.R, self.theta, _FLAT)
            if (firm := self._bounded(factor, gain)[0]) <= threshold:
                across = self._measure(firm, threshold)
                raise Stop(True, f"converged in a flat valley: across it, {across}")

    def _failure(self, reason: str) -> Stop:
        return Stop(False, f"{reason}: {self._measure(self.expected, self.tolerance * self.unit)}")

    def _measure(self, decrease: float, threshold: float) -> str:
        return (
            f"the expected remaining decrease is {decrease / self.unit:.2g} noise variances "
            f"(threshold {threshold / self.unit:.2g})"
        )


def solve(
    evaluate: Callable[[Array], Linearisation],
    start: Array,
    lower: Array,
    upper: Array,
    *,
    solver: str = "auto",
    **options: Any,
) -> Solution:
    """Minimise from `start` within the bounds. The `options` are those of `Search`.

    `evaluate` may raise `Infeasible`, which shortens the step; at `start` it is passed on.
    """
    method = SOLVERS[check_choice(solver, "solver", SOLVERS)]
    with np.errstate(all="ignore"):  # a wild trial may overflow, and is then refused
        search = Search(evaluate, start, lower, upper, **options)
        try:
            search.judge()
            method(search)
            raise search.stalled()
        except Stop as stop:
            converged, message = stop.args
    return Solution(search.theta, search.at, converged, message, search.iterations)


def levenberg_marquardt(search: Search, corrected: bool = False) -> None:
    """MINPACK on the parameters that no bound holds, restarted when that set changes.

    `corrected` steps follow a curved valley much faster, but from afar they may leap into another.
    """
    radius = 100 * math.sqrt(search.expected) + search.reach
    while True:
        run = _Run(search, corrected)
        try:
            # The origin is the start, so `factor` is the first trust radius.
            leastsq(
                run.residuals, np.zeros(len(run.x) + 1), Dfun=run.jacobian, full_output=True,
                ftol=1e-15, xtol=1e-12, maxfev=10**9, factor=radius,
            )  # fmt: skip
            return
        except _Restart:
            if corrected and search.creeps():
                methods.secant_finish(search)
                search.learned = search.iterations
            radius = 10 * math.hypot(*(run.step * search.scale[run.free]).tolist())
            radius = max(radius, math.sqrt(search.expected))


#: Each takes steps through `Search.visit` until that raises, and returns if it is stuck.
SOLVERS: dict[str, Callable[[Search], None]] = {
    "auto": partial(levenberg_marquardt, corrected=True),
    "lm": levenberg_marquardt,
    "trust-region": methods.trust_region,
    "gauss-newton": methods.gauss_newton,
    "newton": methods.newton,
    "quasi-newton": methods.quasi_newton,
    "steepest-descent": methods.steepest_descent,
}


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
                raise _Restart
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
        f[0] = math.sqrt(square) * (1 + 1e-15)
        return f

    def jacobian(self, x: Array) -> Array:
        x = x[:-1]
        if x.tobytes() != self.key:
            raise _Restart
        n = len(x)
        J = np.zeros((len(self.f), n + 1))
        J[: self.rows, :n] = self.search.at.R[:, self.free]
        J[-n:].reshape(-1)[:: n + 2] = _RIDGE * self.search.scale[self.free]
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
            raise _Restart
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


def _finite(at: Linearisation) -> bool:
    return math.isfinite(at.value + float(np.vdot(at.R, at.R)) + float(at.z.dot(at.z)))
