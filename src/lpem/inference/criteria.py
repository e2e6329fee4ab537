"""Information criteria, from the Gaussian likelihood of the linear innovations."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators import roles
from lpem.estimators.criterion import jackknife
from lpem.estimators.estimate import Estimate
from lpem.models.chain import Chain
from lpem.models.gauge import free_directions
from lpem.models.point import Criterion


class InformationCriteria(NamedTuple):
    """Lower is better, among fits to the same data. `deviance` is −2 log likelihood."""

    deviance: float
    #: Parameters and start states, less the gains and constants that were pinned.
    unknowns: int
    aic: float
    aicc: float
    bic: float


def information_criteria(estimate: Estimate) -> InformationCriteria:
    """For a nonlinear model with process noise this is a quasi-likelihood: Σ is right, not p(y)."""
    model, data, k = estimate.model, estimate.data, len(estimate.theta)
    n = data.observed
    if jackknife.applies(model, data, estimate.initial):
        n = estimate.objective(Criterion.OE_QPEM).comparable().samples
        # Start states then gain nothing on average, but by chance some √(experiments) each.
        k += max(map(len, estimate.starts or ()), default=0) * math.ceil(math.sqrt(len(data)) / 3)
    else:
        k += sum(map(len, estimate.starts or ()))
    if isinstance(model, Chain):
        k -= free_directions(model, estimate.data, estimate.initial).shape[1]
    value = _innovations_value(estimate)
    if value is None:  # white errors of one variance, which is one more unknown
        objective = estimate.objective(Criterion.OE_QPEM).comparable()
        squares = objective.value(estimate.theta) - objective.extras(estimate.theta)
        value = n * (1 + math.log(max(squares / n, np.finfo(float).tiny)))
        k += not isinstance(model, Chain)
    # Outputs within a dead time count as average ones, so that models of any delay compare.
    measured = data.observed + data.withheld
    return from_deviance(measured * (value / n + math.log(2 * math.pi)), k, measured)


def from_deviance(deviance: float, k: int, n: int) -> InformationCriteria:
    """The criteria for `k` unknowns and `n` observed values."""
    aic, small = deviance + 2 * k, 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else math.inf
    return InformationCriteria(deviance, k, aic, aic + small, deviance + k * math.log(n))


def _innovations_value(estimate: Estimate) -> float | None:
    """eᵀΛ⁻¹e + log det Λ, at its minimum if a stage found that; None without a Σ."""
    if not getattr(estimate.model, "has_covariance", True):
        return None
    short = jackknife.applies(estimate.model, estimate.data, estimate.initial)
    for stage in estimate.stages if estimate.options.penalty is None and not short else ():
        if stage.criterion is Criterion.OL_WQPEM and stage.role == "main" and not stage.zeroed:
            whole = estimate.refined(stage.criterion).main if stage.partial else stage
            return whole.solution.at.value
    model, data, initial = estimate.model, estimate.data, estimate.initial
    try:
        if _has_best_starts(estimate) and not jackknife.applies(model, data, initial):
            point, pairs = model.point(data, initial), zip(data, estimate.starts or (), strict=True)
            return sum(point.sums(e, Criterion.OL_WQPEM, start).value for e, start in pairs)
        objective = estimate.objective(Criterion.OL_WQPEM).comparable()
        return objective.value(estimate.theta) - objective.extras(estimate.theta)
    except Infeasible:
        return None


def _has_best_starts(estimate: Estimate) -> bool:
    """Whether the fit's start states suit the likelihood too, as with errors of one variance."""
    white, model = estimate.main.criterion is Criterion.OL_QPEM, estimate.model
    return (
        estimate.starts is not None
        and estimate.main.weight is estimate.options.prefilter is None
        and (roles.has_white_errors(model) or (white and not roles.has_process_noise(model)))
    )
