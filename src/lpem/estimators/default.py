"""The default estimator: the mean first, and from the covariance only what the mean cannot tell.

1. The mean is fitted under stationary errors, which needs no noise model.
2. With the filters held, OL-WQPEM fits the noises and what can stand in for them.
3. OE-WQPEM, weighted by that Σ, fits all that the mean tells well.

The filters thus come from the mean alone, and a wrong noise model costs them only accuracy.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
from scipy import special

from lpem.data.signals import Array, Mask
from lpem.errors import NotPositiveDefinite
from lpem.estimators import pem
from lpem.estimators.beginning import mid_run_if_likelier
from lpem.estimators.dither import Dither, dithered, for_flat_curve, for_stop_band
from lpem.estimators.estimate import Estimate
from lpem.estimators.pem import OE, OE_WEIGHTED, OL_WEIGHTED
from lpem.models.base import Model
from lpem.models.loss import Loss, ModelWeight
from lpem.models.records import Records
from lpem.models.search import Stage, bind
from lpem.solve.rank import column_scale

TWO_STAGES = "ol-wqpem+oe-wqpem"
#: The mean tells a parameter well if it leaves at most this many times the variance that Σ does.
WEAK = 10.0
#: A weight is of no use if it leaves this many times the squared error that the mean can reach,
#: and an F-test at this level says that overfitting does not explain that.
_SPOILT, _LEVEL = 2.0, 0.05
_NOTHING = np.empty(0, dtype=np.intp)


def default(estimate: Estimate) -> None:
    """The three stages; or OL-WQPEM alone, where Σ says nothing of the parameters of μ."""
    if not estimate.model.roles.process_noise:
        estimate.method = OL_WEIGHTED.method
        pem.output_by_output(estimate)
        return
    estimate.model = estimate.model.economical()
    errors = pem.fit_mean(estimate, pem.candidates(estimate))
    if pem.finished_without_noise(estimate, errors):
        return
    first, estimate.method = estimate.model, TWO_STAGES
    closest = estimate.unweighted or (first, errors)
    if _without_spoiling_weight(estimate, errors, *closest):
        return
    dither = _size_noises(estimate, errors)
    covariance = estimate.stages[-1][1]
    _fit_weighted_mean(estimate, first, dither)
    if estimate.method == TWO_STAGES and _without_spoiling_weight(
        estimate, estimate.errors(), *closest
    ):
        return
    if dither is not None:
        estimate.notes.append("y was dithered while w was sized")
        pem.fit_noise(estimate, attrgetter("noise_only"))
    if (reduced := estimate.model.with_noise_of(first)) is not estimate.model:
        estimate.richer, estimate.model = copy.copy(estimate), reduced
        estimate.notes.append("w was sized with a colour of higher order")
    if estimate.richer or estimate.method == TWO_STAGES:
        records = estimate.records
        _set_cost(estimate, records.held() if estimate.is_part(covariance) else records)


def _size_noises(estimate: Estimate, errors: Array) -> Dither | None:
    """Stage 2. Returns the dither that it needed, after which v has still to be fitted."""
    before = estimate.model, estimate.stages[:], estimate.notes[:]
    if (dither := for_stop_band(estimate, errors)) is None:
        pem.fit_noise(estimate, attrgetter("with_noise"), "main", errors, stand_in=True)
        if (dither := for_flat_curve(estimate, errors)) is None:
            return None
        estimate.model, estimate.stages, estimate.notes = before
    with dithered(estimate, dither):
        pem.fit_noise(estimate, attrgetter("with_noise"), "main", estimate.errors(), stand_in=True)
    return dither


def _fit_weighted_mean(estimate: Estimate, first: Model, dither: Dither | None) -> None:
    """Stage 3, unless stage 2 has fitted everything and the mean has nothing to add."""
    covariance, loss = estimate.stages[-1][1], estimate.loss(OE_WEIGHTED, estimate.weight())
    part, complete = estimate.is_part(covariance), covariance.mask.all() and not covariance.planes
    if not complete:
        estimate.records = mid_run_if_likelier(
            estimate.model, estimate.records, estimate.data, loss
        )
    own, planes = estimate.model.with_curves_of(first, estimate.records)
    if stood_in := own is not estimate.model:
        estimate.model, weak, adds = own, own.roles.process, True
        estimate.notes.append("a stiffer curve stood in for f while w was sized")
    else:
        weak, adds = _weak(estimate, covariance, loss)
    told = estimate.model.roles.mean & ~weak
    if complete and not ((adds or part) and told.any()):
        estimate.method = OL_WEIGHTED.method
        return
    estimate.refine(loss, told, planes=planes)
    if complete and _is_unlikelier(estimate.main, covariance):
        estimate.method, estimate.stages[-1:] = OL_WEIGHTED.method, []
        estimate.model, estimate.records = covariance.model, covariance.records
        estimate.cost = covariance.cost
    elif not (complete or stood_in) and (
        estimate.main.is_beyond_chance if dither is None else not dither.band
    ):
        # The filters that stage 2 held were off, as where f cannot make up for a missing w.
        estimate.stages[-1] = "first", estimate.main
        with dithered(estimate, dither):
            estimate.search(covariance.loss._replace(limits=None), covariance.mask, thrifty=True)
        estimate.refine(estimate.loss(OE_WEIGHTED, estimate.weight()), told)


def _set_cost(estimate: Estimate, records: Records) -> None:
    """To the criterion of OL-WQPEM at the estimate."""
    model = estimate.model
    if not model.covariance_cost():  # or else it is frozen as stage 2 left it
        model = model.frozen(records.data, estimate.initial, True)
    for one in model, model.coarse(records.data, estimate.initial):
        with suppress(NotPositiveDefinite):
            at = bind(one, records, Loss(OL_WEIGHTED), _NOTHING, estimate.settings)(np.empty(0))
            estimate.cost = at.criterion / records.data.observed
            return


def _is_unlikelier(stage: Stage, before: Stage) -> bool:
    """Whether its gain needs finely tuned start states, as an unstable mode does to stay small."""
    tuned = stage.solution.at.occam - before.solution.at.occam
    return stage.records.data is before.records.data and tuned > stage.gained + 10


def _without_spoiling_weight(estimate: Estimate, errors: Array, model: Model, least: Array) -> bool:
    """Finish by OE-QPEM from `model`, if the `errors` are far larger than its own, the `least`.

    The noise model then only covers up an error in the model of the mean.
    """
    squares, steps = np.vdot(least, least), np.diff(least, axis=0)
    if not estimate.settings.max_iter or np.vdot(errors, errors) <= _SPOILT * squares:
        return False
    independent = least.size * min(np.vdot(steps, steps) / (4 * squares), 1.0)
    count = np.count_nonzero(model.roles.mean & ~model.roles.process)
    ratio = (np.vdot(errors, errors) / squares - 1) * independent / max(count, 1)
    if not special.fdtrc(count, independent, ratio) < _LEVEL:
        return False
    estimate.method, estimate.model, estimate.stages = OE.method, model, []
    estimate.notes = ["a weight would have spoilt the simulation, so there is none"]
    pem.oe_qpem(estimate, [model])
    return True


def _weak(estimate: Estimate, covariance: Stage, loss: Loss) -> tuple[Mask, bool]:
    """What the mean must leave to Σ, and whether Σ has a say in the mean's parameters at all.

    Parameters are held one by one, the process noise first, until the mean tells the others well.
    """
    roles, weak = estimate.model.roles, np.zeros(len(estimate.model.parameters), dtype=bool)
    inside = roles.mean[covariance.searched]
    if covariance.loss.criterion is not OL_WEIGHTED or not inside.any():
        return weak, covariance.loss.criterion is not OL_WEIGHTED
    order = covariance.searched[inside]
    information = _information(covariance.solution.at.R)
    scale = np.sqrt(information.diagonal())
    information /= scale * scale[:, None]
    both, process = np.linalg.inv(information).diagonal().copy(), roles.process[covariance.searched]
    # The mean feels the size of w, and Σ tells that far better than the variance of e in w = H e.
    kept = inside | ~process
    both[kept & process] = np.linalg.inv(information[kept][:, kept]).diagonal()[process[kept]]
    both = both[inside]
    share = covariance.records.data.observed / estimate.records.data.observed
    mean = share * _information(_mean_factor(estimate, loss, order))
    mean /= scale[inside] * scale[inside, None]
    free = np.ones(len(order), dtype=bool)
    while free.any():
        ratios = (
            np.linalg.inv(mean[free][:, free] + 1e-12 * np.eye(free.sum())).diagonal() / both[free]
        )
        process = roles.process[order[free]] & ~(ratios <= WEAK)
        if (ratios <= WEAK).all():
            break
        free[
            np.flatnonzero(free)[
                np.argmax(np.abs(ratios) * process if process.any() else np.abs(ratios))
            ]
        ] = False
    weak[order[~free]] = True
    curve = roles.with_noise & roles.mean & ~roles.process & ~roles.offsets
    if roles.masked.any() and (weak & curve).any():  # or the rest of it would ripple to make up
        weak |= curve
    return weak, bool((mean.diagonal() < 1 - 1e-3).any())


def _information(R: Array) -> Array:
    return R.T @ R + np.diag(1e-14 * column_scale(R) ** 2)


def _mean_factor(estimate: Estimate, loss: Loss, order: Any) -> Array:
    theta = estimate.model.parameters.coordinates
    try:
        return bind(estimate.model, estimate.records, loss, order, gains=())(theta[order]).R
    except NotPositiveDefinite:
        coarse = estimate.model.coarse(estimate.data, estimate.initial)
        loss = loss._replace(weight=ModelWeight(coarse, estimate.initial, estimate.records.starts))
        return bind(estimate.model, estimate.records, loss, order, gains=())(theta[order]).R
