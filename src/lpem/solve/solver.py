"""Bounded minimisation of a criterion in compressed form: SciPy steps, and `Search` judges."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy  # its optimize loads on first use

from lpem._core.solve.search import Linearisation, Restart, Search, Stop
from lpem.data.signals import Array, check_choice
from lpem.solve import methods

__all__ = ["MAX_ITER", "SOLVERS", "TOLERANCE", "Linearisation", "Solution", "solve"]

MAX_ITER = 500
#: The decrease left at convergence, in noise variances: θ is then within 0.001 standard errors.
TOLERANCE = 1e-6


def levenberg_marquardt(search: Search) -> None:
    """MINPACK, begun afresh from the best point for as long as that leads on."""
    if search.outer == 0:
        search.step_linear()
        return
    before = None
    while before != (before := (search.iterations, search.wary)):
        with suppress(Restart):
            scipy.optimize.leastsq(
                search.residuals, np.zeros(search.outer + 1), Dfun=search.jacobian, ftol=1e-15,
                xtol=1e-15, maxfev=10**9, factor=search.first_radius(), full_output=True,
            )  # fmt: skip


#: Each takes steps through `Search.visit` until that raises, and returns if it is stuck.
SOLVERS: dict[str, Callable[[Search], None]] = {
    "auto": levenberg_marquardt,
    "lm": levenberg_marquardt,
    "trust-region": methods.trust_region,
    "gauss-newton": methods.gauss_newton,
    "newton": methods.newton,
    "quasi-newton": methods.quasi_newton,
    "steepest-descent": methods.steepest_descent,
}


class Solution(NamedTuple):
    """The best point seen, and how the search ended."""

    at: Linearisation
    converged: bool
    message: str
    iterations: int
    #: What one more Gauss-Newton step promises, in noise variances.
    expected: float = 0.0
    #: How far it lowered the value, in noise variances.
    gained: float = 0.0


def solve(
    linearise: Callable[[Array, Linearisation | None, float], Linearisation],
    start: Array,
    lower: Array,
    upper: Array,
    *,
    solver: str = "auto",
    max_iter: int = MAX_ITER,
    tolerance: float = TOLERANCE,
    linear: int = 0,
    **options: Any,
) -> Solution:
    """Minimise from `start` within the bounds. The arguments are those of `Search`.

    `linearise` may raise `Infeasible`, which shortens the step; at `start` it is passed on.
    """
    method = SOLVERS[check_choice(solver, "solver", SOLVERS)]
    linear *= method is levenberg_marquardt  # the others search every entry themselves
    with np.errstate(all="ignore"):  # a wild trial may overflow, and is then refused
        search = Search(
            linearise, start, lower, upper,
            max_iter=max_iter, tolerance=tolerance, linear=linear, plain=solver == "lm", **options,
        )  # fmt: skip
        try:
            search.judge()
            method(search)
            raise search.stalled()
        except Stop as stop:
            converged, message = stop.args
    expected, gained = search.expected, search.first_value - search.at.value
    return Solution(
        search.at,
        converged,
        message,
        search.iterations,
        expected / search.unit,
        gained / search.unit,
    )
