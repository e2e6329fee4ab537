"""The sandwich covariance H⁻¹ Q H⁻¹ of an estimate, through all of its stages, in O(N)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators import auto, jackknife, roles
from lpem.estimators.estimate import Estimate, Stage
from lpem.estimators.influence import Gauge, Influence, Scores, column_scale
from lpem.estimators.longrun import BLOCKS, block_length, degrees_of_freedom, long_run
from lpem.inference.uncertainty import Uncertainty
from lpem.models.gauge import null_directions
from lpem.models.point import Criterion
from lpem.signals import Array


def sandwich(estimate: Estimate, blocks: int = BLOCKS) -> Uncertainty:
    """The uncertainty of an estimate by the four linear estimators, or by "auto".

    It takes one pass over the data for each criterion involved, all at the final θ. A parameter at
    a bound is treated as free, which errs on the side of wide intervals for the others.
    """
    data, theta, parameters = estimate.data, estimate.theta, estimate.model.parameters
    samples = sum(map(len, data))
    block = block_length(samples, blocks)

    @cache
    def scores(criterion: Criterion, weight: Any, zeroed: tuple[int, ...] = ()) -> Scores:
        at = theta.copy()
        at[list(zeroed)] = 0.0
        found = Scores.of(estimate.objective(criterion, weight), at, block)
        found.R[:, list(zeroed)] = 0.0  # the stage did not feel their errors
        return found

    if estimate.stages and estimate.stages[0].partial:
        terms, blind = _after_a_part(estimate, scores, block)
    else:
        terms, blind = _influence(estimate, scores, sum(-(-len(e) // block) for e in data))
    factor = long_run(terms, samples)
    # Fitting takes one degree of freedom from the residuals for each parameter and start state.
    spent = len(theta) - len(blind)
    if not jackknife.applies(estimate.model, data, estimate.initial):
        spent += sum(map(len, estimate.starts or ()))
    spare = max(data.observed - spent, 1)
    dof = np.minimum(degrees_of_freedom(terms, len(factor)), spare)
    # The few blocks that carry a variance also pull the fit their way, which hides part of it.
    leverage = 2 / np.median(dof) if len(dof) else 0.0
    finite = factor.T @ factor * ((data.observed - 1) / spare * (1 + leverage))
    return Uncertainty(parameters.names, finite, blind, dof)


def _influence(estimate: Estimate, scores: Callable[..., Scores], blocks: int) -> Influence:
    theta, parameters = estimate.theta, estimate.model.parameters
    gauge = Gauge(*null_directions(estimate.model, estimate.data, estimate.initial))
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
                basis, steps, share = auto.split(estimate, both, found, len(stage.share))
                share = stage.share if (stage.share == 1).all() else share
                influence = influence._replace(terms=influence.terms + steps * share @ basis.T)
        except Infeasible:  # as Σ is for data without noise; what the stage fitted stays unknown
            continue
    # No stage searches a noise that the data turned out not to have; only its variance is known.
    idle = ~searched & (theta > parameters.lower) & (theta < parameters.upper)
    return influence._replace(blind=np.vstack([influence.blind, np.eye(len(theta))[idle]]))


def _after_a_part(
    estimate: Estimate, scores: Callable[[Criterion, Any], Scores], block: int
) -> Influence:
    """For "auto" with its first stage on a part of the data.

    The stages count as independent: they share few samples, and the second replaces the first
    in every direction that both tell.
    """
    part, theta, second = auto.on_part(estimate), estimate.theta, estimate.stages[-1]
    both = Scores.of(part.objective(Criterion.OL_WQPEM), theta, block)
    first = _influence(
        replace(estimate, stages=estimate.stages[:1]), lambda *_: both, len(both.terms)
    )
    R, terms = scores(second.criterion, second.weight)
    basis = auto.split(part, both, Scores(R, both.terms), second.basis.shape[1]).basis
    padded = first._replace(terms=np.vstack([first.terms, np.zeros_like(terms)]))
    return padded.after(R, np.vstack([np.zeros_like(both.terms), terms]), basis)


def _rescaled(stage: Stage, estimate: Estimate) -> Array:
    """The stage's basis in today's units: pinning the gains has since scaled the variances."""
    then = stage.solution.theta
    changed = roles.variances(estimate.model) & (then != 0) & (estimate.theta != 0)
    ratio = np.divide(estimate.theta, then, out=np.ones(len(then)), where=changed & (then == then))
    return stage.basis * ratio[:, None]
