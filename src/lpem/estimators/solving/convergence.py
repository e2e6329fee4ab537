"""The best point of a search so far, and the verdict on it.

SciPy's own tests depend on units and also pass at the edge of an infeasible region, so they are
switched off. `Search` sees every evaluation and ends the run by raising `Stop`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # its optimize loads on first use
from scipy.linalg.lapack import dgeqrf

from lpem._core.search import margin, survey
from lpem.errors import Infeasible
from lpem.signals import Array

MAX_ITER = 500
#: The decrease left at convergence, in noise variances: θ is then within 0.001 standard errors.
TOLERANCE = 1e-6

RIDGE = 1e-10  # with unit columns, a singular value below this is a null direction
_FLAT = 1e-3  # and one below this may belong to a valley that Gauss-Newton misjudges
_KINK = 0.02  # the squared length, in standard errors, of a step that only a kink makes fail
_WINDOW = 10  # iterations over which progress is measured
_LONG = 80_000
_ROUNDING = 8 * float(np.finfo(float).eps)


class Linearisation(NamedTuple):
    """A criterion near θ: criterion(θ + δ) ≈ value − ‖z‖² + ‖z + R δ‖². R may have any shape."""

    value: float
    z: Array
    R: Array


class Stop(Exception):
    """Ends a search from within SciPy. Its arguments are `converged` and the message."""


class Restart(Exception):
    """SciPy's picture of the problem is out of date."""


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
    rough : bool
        The value is an average over realisations, each of which may have kinks.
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
        rough: bool = False,
        report: Callable[[float], None] | None = None,
    ) -> None:
        self.evaluate, self.lower, self.upper, self.report = evaluate, lower, upper, report
        self.max_iter, self.spent, self.rough = max_iter, spent, rough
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
        if self.rough and np.sum((self.at.R @ (theta - self.theta)) ** 2) < _KINK * self.unit:
            # What the slope of one realisation at a kink promises, no step collects.
            self._accept_below(len(theta) * self.unit)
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
            if self.iterations - self.walled >= _WINDOW and not self.crawls and self.samples >= 100:
                # At a kink, as of a dead zone, Gauss-Newton promises a gain that no step collects.
                enough = max(enough, self.unit)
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
        factor, self.scale, gain, pivot, self.reach = survey(at.z, at.R, theta, RIDGE)
        self.rounding = _ROUNDING * (self.reach + self.signal)
        if pivot < 1e3 * RIDGE:
            # What z has along a null direction is an accident of rounding.
            U, s, _ = np.linalg.svd(at.R / self.scale, full_matrices=False)
            U = U[:, s > RIDGE]
            self.at = Linearisation(at.value, U @ (at.z @ U), at.R)
            factor, _, gain, _, _ = survey(self.at.z, at.R, theta, RIDGE)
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
        step = scipy.optimize.nnls(corner, -z[inside:] / size, maxiter=30 * p)[0]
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


def _finite(at: Linearisation) -> bool:
    return math.isfinite(at.value + float(np.vdot(at.R, at.R)) + float(at.z.dot(at.z)))
