"""Information criteria, from the Gaussian likelihood of the linear innovations."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators.beginning import deviance, unexplained
from lpem.estimators.estimate import Estimate
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.search import evaluated


class InformationCriteria(NamedTuple):
    """Lower is better, among fits to the same data. `deviance` is −2 log likelihood."""

    deviance: float
    #: The parameters, less the gains and constants that were pinned.
    unknowns: int
    aic: float
    aicc: float
    bic: float


def information_criteria(estimate: Estimate, pins: int) -> InformationCriteria:
    """For a nonlinear model with process noise this is a quasi-likelihood: Σ is right, not p(y).

    Unknown start states are integrated out.
    """
    model, data, n = estimate.model, estimate.data, estimate.data.observed
    k, constant = len(model.parameters) - pins, n * math.log(2 * math.pi)
    if (fit := estimate.regression) is not None:
        each = np.linalg.slogdet(fit.errors.T @ fit.errors / fit.rows)[1] / data.ny
        lacking = (n - fit.rows * data.ny) * max(unexplained(data) - each, 0.0)
        return from_deviance(n * (1 + each) + lacking + constant, k, n)
    stage = estimate.main
    plain = stage.loss[1:] == (None, None, None) and estimate.settings.penalty is None
    likelihood = stage.loss.criterion is Criterion.OL_WQPEM and stage is estimate.stages[-1][1]
    if not (plain and (likelihood or estimate.mean_squares)):
        try:
            if not model.has_covariance:
                raise Infeasible
            stage = evaluated(model, estimate.records, Loss(Criterion.OL_WQPEM))
        except Infeasible:  # white errors of one variance, which is one more unknown
            stage = evaluated(model, estimate.records, Loss(Criterion.OE_QPEM))
            k += not model.roles.noise_only.any()
    if stage.records.spans:  # the jackknife has paid for the states, whatever their prior
        constant -= stage.solution.at.occam
    return from_deviance(deviance(stage, data) + constant, k, n)


def from_deviance(deviance: float, k: int, n: int) -> InformationCriteria:
    """The criteria for `k` unknowns and `n` observed values."""
    aic, small = deviance + 2 * k, 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else math.inf
    return InformationCriteria(deviance, k, aic, aic + small, deviance + k * math.log(n))
