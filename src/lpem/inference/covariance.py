"""The sandwich covariance H⁻¹ Q H⁻¹ of an estimate, through all of its stages, in O(N)."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators import auto, roles
from lpem.estimators.criterion import jackknife
from lpem.estimators.criterion.pieces import originals
from lpem.estimators.estimate import Estimate, Stage
from lpem.estimators.influence import Gauge, Influence, Scores, column_scale, invert
from lpem.estimators.longrun import BLOCKS, block_length, degrees_of_freedom, long_run
from lpem.inference.uncertainty import Uncertainty
from lpem.models.chain import Chain
from lpem.models.gauge import null_directions
from lpem.models.point import Criterion
from lpem.signals import Array, Data

_STEP = 0.01  # in standard errors


def sandwich(estimate: Estimate, blocks: int = BLOCKS) -> Uncertainty:
    """The uncertainty of an estimate by the four linear estimators, or by "auto".

    It takes one pass over the data for each criterion involved, all at the final θ. A parameter at
    a bound is treated as free, which errs on the side of wide intervals for the others.
    """
    data, theta, parameters = estimate.data, estimate.theta, estimate.model.parameters
    samples = sum(map(len, data))
    block, gauge = block_length(samples, blocks), gauge_of(estimate)

    @cache
    def scores(criterion: Criterion, weight: Any, zeroed: tuple[int, ...] = ()) -> Scores:
        at = theta.copy()
        at[list(zeroed)] = 0.0
        found = Scores.of(estimate.objective(criterion, weight), at, block)
        found.R[:, list(zeroed)] = 0.0  # the stage did not feel their errors
        return found

    terms, blind = _influence(estimate, gauge, scores, sum(-(-len(e) // block) for e in data))
    root = long_run(terms, samples)
    if (bent := _unweighted_stage(estimate)) is not None:
        with suppress(Infeasible, np.linalg.LinAlgError), np.errstate(all="ignore"):
            root = _flattened(estimate, gauge, bent, scores(bent.criterion, None, ()), root)
    # Fitting takes one degree of freedom from the residuals for each parameter and start state.
    spent = len(theta) - len(blind)
    if not jackknife.pays(estimate.model, data, estimate.initial):
        spent += sum(map(len, estimate.starts or ()))
    spare = max(data.observed - spent, 1)
    dof = np.minimum(degrees_of_freedom(terms, len(root)), spare)
    # The few blocks that carry a variance also pull the fit their way, which hides part of it.
    leverage = 2 / np.median(dof) if len(dof) else 0.0
    finite = root.T @ root * ((data.observed - 1) / spare * (1 + leverage))
    return Uncertainty(parameters.names, finite, blind, dof)


def gauge_of(estimate: Estimate) -> Gauge:
    """The pins depend on the inputs alone, which replicas only repeat."""
    inputs = Data(estimate.data.experiments[: originals(estimate.data)])
    return Gauge(*null_directions(estimate.model, inputs, estimate.initial))


def _unweighted_stage(estimate: Estimate) -> Stage | None:
    """The main stage, if it is OE-QPEM through a nonlinearity: that errs far along bent valleys."""
    model, stages = estimate.model, [s for s in estimate.stages if s.role == "main"]
    if not isinstance(model, Chain) or not (model.links.f or model.links.f0):
        return None
    if jackknife.pays(model, estimate.data, estimate.initial):
        return None  # its slopes are too rough for a difference
    return stages[-1] if stages and stages[-1].criterion is Criterion.OE_QPEM else None


def _flattened(estimate: Estimate, gauge: Gauge, stage: Stage, at: Scores, root: Array) -> Array:
    """The `root` of the covariance, widened where the criterion is flatter than Gauss-Newton says.

    Gauss-Newton leaves out the residuals' share of the curvature. In a bent valley that share
    counts, so it is measured along the two longest axes of the error.
    """
    theta, R, penalty = estimate.theta, at.R, estimate.options.penalty
    basis = gauge.project(stage.basis, column_scale(R))
    basis = basis @ invert(R @ basis, column_scale(basis * column_scale(R)[:, None]))[0]
    if basis.shape[1] < 2:
        return root
    coordinates = (R @ basis).T @ R  # in which Gauss-Newton's curvature is the identity
    errors = root @ coordinates.T
    moves = errors @ basis.T
    longest = np.linalg.svd(moves / column_scale(moves), full_matrices=False)[0][:, :2]
    axes = np.linalg.qr(errors.T @ longest)[0]
    here = at.terms.sum(axis=0) + (0 if penalty is None else penalty @ theta @ penalty)
    objective, excess = estimate.objective(Criterion.OE_QPEM, basis=basis), -axes
    # An axis has no sign of its own, and on one side a bound may be in the way.
    bounds = estimate.model.parameters
    inward = 1 / (theta - bounds.lower + 1e-200) - 1 / (bounds.upper - theta + 1e-200)
    for j, axis in enumerate(axes.T):
        step = np.copysign(_STEP * np.linalg.norm(errors @ axis), inward @ basis @ axis)
        _, z, there = objective(theta + step * basis @ axis)
        excess[:, j] += (z @ there - here @ basis) / step
    one_sided = (excess - axes @ (axes.T @ excess) / 2) @ axes.T
    values, vectors = np.linalg.eigh(one_sided + one_sided.T)
    wider = 1 / np.clip(1 + values, 0.5, 1.0) - 1
    return root + errors @ vectors * wider @ (basis @ vectors).T


def _influence(
    estimate: Estimate, gauge: Gauge, scores: Callable[..., Scores], blocks: int
) -> Influence:
    theta, parameters = estimate.theta, estimate.model.parameters
    searched = np.zeros(len(theta), dtype=bool)
    for stage in estimate.stages:
        searched |= stage.basis.any(axis=1)
    influence = Influence(np.zeros((blocks, len(theta))), gauge.pin(np.eye(len(theta))[searched]))
    for stage in estimate.stages if searched.any() else ():
        try:
            R, terms = found = scores(stage.criterion, stage.weight, stage.zeroed)
            if stage.share is None:
                basis = gauge.project(_rescaled(stage, estimate), column_scale(R))
                influence = influence.after(R, terms, basis)
            else:
                both = scores(Criterion.OL_WQPEM, None, ())
                size = len(stage.share) or None  # a design leaves the number of directions open
                basis, steps, share = auto.split(estimate, both, found, size, gauge=gauge)
                share = np.ones_like(share) if size and (stage.share == 1).all() else share
                influence = influence._replace(terms=influence.terms + steps * share @ basis.T)
        except Infeasible:  # as Σ is for data without noise; what the stage fitted stays unknown
            continue
    # No stage searches a noise that the data turned out not to have; only its variance is known.
    idle = ~searched & (theta > parameters.lower) & (theta < parameters.upper)
    return influence._replace(blind=np.vstack([influence.blind, np.eye(len(theta))[idle]]))


def _rescaled(stage: Stage, estimate: Estimate) -> Array:
    """The stage's basis in today's units: pinning the gains has since scaled the variances."""
    then = stage.solution.theta
    changed = roles.variances(estimate.model) & (then != 0) & (estimate.theta != 0)
    ratio = np.divide(estimate.theta, then, out=np.ones(len(then)), where=changed & (then == then))
    return stage.basis * ratio[:, None]
