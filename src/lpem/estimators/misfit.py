"""A test for a process noise that only covers up the errors of the user's equations.

No physical model is exact. With a precise sensor, a one-step criterion can then buy a little
accuracy with a large process noise and parameters that simulate badly. The record gives that away:
a noise so large would leave more error than a fit of the mean alone does.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators import pem
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.estimate import Estimate
from lpem.models.general import GeneralModel
from lpem.models.point import Criterion
from lpem.signals import Array, generator

_DRAWS = 64
#: For a level of 1 %. A false alarm costs only accuracy, since OE-QPEM is consistent too.
_DEVIATIONS = 2.33
#: The share of ‖y − μ‖² that a fit of the mean must remove for the difference to matter.
_MATERIAL = 0.5


def unless_misfit(begun: Estimate, fitted: Estimate) -> Estimate:
    """`fitted`, or OE-QPEM from `begun` if its error is less than `fitted`'s noise would allow."""
    model = fitted.model
    if not isinstance(model, GeneralModel) or fitted.method == "oe-qpem" or model.noise_only.all():
        return fitted
    with suppress(Infeasible):
        basis = selection(~model.noise_only)
        value, gain = _one_step(replace(fitted, model=model.sketch()), basis)
        if gain > _MATERIAL * value:
            plain = pem.oe_qpem(replace(begun, method="oe-qpem"))
            left = np.log(_left_by_noise(fitted, basis))
            limit = min(np.exp(left.mean() - _DEVIATIONS * left.std()), _MATERIAL * value)
            if plain.solution.converged and plain.cost * plain.data.observed < limit:
                return plain
    return fitted


def _one_step(fitted: Estimate, basis: Array) -> tuple[float, float]:
    """‖y − μ‖², and what a linear step would take off it."""
    point = fitted.model.at(fitted.theta, fitted.initial, basis)
    pairs = zip_longest(fitted.data, fitted.starts or ())
    each = [point.sums(e, Criterion.OE_QPEM, start)[:3] for e, start in pairs]
    value, gradient, gram = (np.sum(column, axis=0) for column in zip(*each, strict=True))
    scale = np.sqrt(gram.diagonal()) + np.finfo(float).tiny
    step = np.linalg.lstsq(gram / scale / scale[:, None], gradient / scale, rcond=1e-12)[0]
    return float(value), float(step @ (gradient / scale))


def _left_by_noise(fitted: Estimate, basis: Array) -> Array:
    """The least ‖y − μ‖² on each of some records that `fitted` simulates, by one linear step."""
    model, initial, rng = fitted.model, fitted.initial, generator(0, "misfit")
    point, parts = model.at(fitted.theta, initial, basis), []
    for experiment in fitted.data:
        seen, (mean, lanes) = ~np.isnan(experiment.y), point.mean(experiment, None, True)
        noises = np.dstack([model.realise(experiment, initial, rng) - mean for _ in range(_DRAWS)])
        shared, own = np.split(lanes[seen], [basis.shape[1]], axis=1)
        parts.append(_residuals(own, np.hstack([noises[seen], shared])))
    noises, shared = np.split(np.vstack(parts), [_DRAWS], axis=1)
    return np.sum(_residuals(shared, noises) ** 2, axis=0) + np.finfo(float).tiny


def _residuals(regressors: Array, columns: Array) -> Array:
    axes = np.linalg.qr(regressors)[0]
    return columns - axes @ (axes.T @ columns)
