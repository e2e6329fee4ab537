"""Bounded minimisation of a criterion in compressed form: SciPy steps, and `Search` judges."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lpem.estimators.solving import methods
from lpem.estimators.solving.convergence import MAX_ITER, TOLERANCE, Linearisation, Search, Stop
from lpem.estimators.solving.marquardt import levenberg_marquardt
from lpem.signals import Array, check_choice

__all__ = ["MAX_ITER", "SOLVERS", "TOLERANCE", "Linearisation", "Solution", "Stop", "solve"]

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


class Solution(NamedTuple):
    """The best point seen, and how the search ended."""

    theta: Array
    at: Linearisation
    converged: bool
    message: str
    iterations: int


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
