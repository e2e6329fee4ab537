"""`nls`: least squares for any function, with the solver and the result of `fit`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from lpem import checks
from lpem.blocks.param import as_number
from lpem.data.signals import check_choice, check_count
from lpem.errors import Infeasible
from lpem.models.curve.model import Curve, Regression, UserFunction, check_jacobian
from lpem.models.curve.saddles import solve_to_minimum
from lpem.regression import inference
from lpem.report.result import ConvergenceWarning, Result
from lpem.solve.solver import Solution


def nls(
    fn: UserFunction,
    x: Any,
    y: Any,
    start: Mapping[str, float],
    *,
    jac: UserFunction | None = None,
    solver: str = "auto",
    weights: Any = None,
    bounds: Mapping[str, Any] | None = None,
    regularization: Any = None,
    prefilter: Any = None,
    covariance: str = "textbook",
    max_iter: int = 2000,
    tolerance: float = 1e-14,
    **unknown: Any,
) -> Result:
    """Minimise Σ (y − fn(x, p))² over p.

    Parameters
    ----------
    fn : callable
        `fn(x, p)` returns an array shaped like `y`; `p` maps names to values.
    x : anything
        Numbers reach `fn` as a float64 array, and anything else as it is.
    y : array
        (N,) or (N, outputs). NaN is a missing sample.
    start : mapping
        The names of the parameters, with their start values.
    jac : callable, optional
        `jac(x, p)` returns ∂fn/∂p as (N, parameters), or as a mapping from names to columns.
    solver : str
        "lm" for Levenberg-Marquardt, "trust-region", "gauss-newton", "newton", "quasi-newton" or
        "steepest-descent". "auto" is "lm", and then "trust-region" if that gets stuck.
    weights : array, optional
        The factor on each squared error, 1/variance up to a constant; or a matrix W for rᵀ W r.
    bounds : mapping, optional
        Name → (low, high), either of which may be None.
    regularization : float, mapping or matrix, optional
        Adds pᵀ R p to the criterion.
    prefilter : TF or (num, den), optional
        Filters the errors before they are weighted and squared.
    covariance : {"textbook", "sandwich", "hac"}
        σ²(ΨᵀΨ)⁻¹ with σ² = RSS/(N − p), for independent errors of one variance; the sandwich,
        for unequal variances; or the long-run sandwich, for errors correlated in time too.
    max_iter : int
        Reaching it gives a `ConvergenceWarning` and the best point.
    tolerance : float
        The expected remaining decrease at which the search ends, in noise variances.

    Examples
    --------
    >>> def decay(x, p):
    ...     return p["a"] * np.exp(-x / p["tau"])
    >>> result = nls(decay, [0, 1, 2, 3], [4.0, 2.1, 0.9, 0.5], {"a": 1, "tau": 1})
    >>> round(result.params["tau"], 2), round(result.stderr["tau"], 2)
    (1.43, 0.07)
    """
    checks.refuse_unknown(unknown, nls)
    check_choice(covariance, "covariance", inference.COVARIANCES)
    if not as_number(tolerance, "tolerance") > 0:
        raise ValueError(f"tolerance is {tolerance}; it must be positive")
    curve = Curve(fn, start, bounds)
    penalty, prefilter = checks.as_penalty(regularization, curve), checks.as_prefilter(prefilter)
    problem, p = Regression(curve, x, y, jac, weights, penalty, prefilter), curve.parameters
    visible = max(tolerance, 1e-16 * problem.samples)  # a sum of squares shows no less

    def search(solver: str) -> Solution:
        return solve_to_minimum(
            problem.linearised, problem.value, p.values, p.lower, p.upper, solver=solver,
            max_iter=check_count(max_iter, "max_iter"), tolerance=visible,
            samples=problem.samples, signal=problem.signal, precision=1e-15,
        )  # fmt: skip

    with np.errstate(all="ignore"):
        try:
            # A user's start may be far off, where plain steps are the safer ones.
            found = search("lm" if solver == "auto" else solver)
            if solver == "auto" and not found.converged and found.iterations < max_iter:
                other = search("trust-region")
                found = other if other.at.value <= found.at.value else found
        except Infeasible:
            what = "fn has no finite derivatives" if jac is None else "jac is not finite"
            raise ValueError(f"{what} at the start values") from None
        rows, fitted = problem.finish(found.at.x)
    params = p.mapping(found.at.x)
    cost = float(rows[:, -1] @ rows[:, -1]) / problem.samples
    result = Result(
        curve.with_params(params), params, "nls", found.converged, found.message,
        found.iterations, cost, problem.samples,
    )  # fmt: skip
    result.residuals = (problem.y.ravel() - fitted).reshape(problem.shape)
    result.uncertainty = inference.uncertainty(problem, rows, found.at.R, covariance)
    result.normalised = inference.normalised(problem, rows, fitted)
    result.information_criteria = inference.information_criteria(problem, cost)
    if not found.converged:
        check = jac is None or check_jacobian(fn, jac, x, params, bounds=bounds, tolerance=1e-3)
        cause = "" if check else f". {check}"
        warnings.warn(f"nls did not converge: {found.message}{cause}", ConvergenceWarning, 2)
    return result
