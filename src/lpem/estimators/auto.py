"""The default estimator: from the mean what the mean tells well, and the rest from Σ.

OL-WQPEM identifies all that two moments can, but leans on the noise model. OE-WQPEM needs only μ
to be right, but can be blind, as to how steep f is behind a noise. So OL-WQPEM runs first, and
OE-WQPEM then searches the directions in which the mean is informative. If the two agree, each
direction gets the mixture of least variance. If not, the noise model is wrong and the mean decides.

Where a pass of OL-WQPEM is dear, it first runs on a part of the data. If that part already shows
the noise model to be wrong, OL-WQPEM on all the data searches only what the mean will not replace.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lpem.blocks.nonlinear import Polynomial
from lpem.errors import Infeasible
from lpem.estimators import misfit, pem, roles
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.criterion.weights import ModelWeight
from lpem.estimators.estimate import ROUGH, Estimate
from lpem.estimators.influence import Gauge, Scores, column_scale, invert
from lpem.estimators.longrun import block_length, hotelling, long_run
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.closed_form.form import FEW_STATES, lifted_states
from lpem.models.gauge import null_directions
from lpem.models.linear import LinearModel
from lpem.models.point import Criterion
from lpem.signals import Array

TWO_STAGES = "ol-wqpem+oe-wqpem"
#: The mean is informative where OL-WQPEM's variance is at least this share of the mean's own.
INFORMATIVE = 0.1
#: The level at which a difference between the two estimates blames the noise model.
LEVEL = 1e-3
#: Where the mean has this share of the information, Σ has nothing to add or to spoil.
_ALL = 1 - 1e-6
_DOUBT = 1.5  # standard errors by which a share leans to the mean
_BENT = 4.0  # times the rise in OL-WQPEM's criterion that a step of that length explains
_SAMPLES_PER_PARAMETER = 10
_PART = 8000  # the fewest samples in a part
_LONG = 24_000  # samples from which the second stage is as rough as the first


class Split(NamedTuple):
    """The directions in which the mean is informative, each one standard error of OL-WQPEM long."""

    basis: Array  # (p, k)
    #: (blocks, k): what each block of samples adds to the step from OL-WQPEM to OE-WQPEM.
    steps: Array
    #: (k,): the share of that step which leaves the least variance.
    share: Array


def auto(estimate: Estimate) -> Estimate:
    """OL-WQPEM, then OE-WQPEM where that is a gain."""
    if isinstance(estimate.model, LinearModel) and estimate.model.ny > 1:
        return _output_by_output(estimate, estimate.model)
    return misfit.unless_misfit(estimate, _in_stages(estimate))


def _on_part(estimate: Estimate) -> Estimate:
    """The estimate with only that part of its data on which a dear first stage runs."""
    return estimate.part(max(sum(map(len, estimate.data)) // 8, _PART))


def has_two_stages(estimate: Estimate) -> bool:
    """False where Σ is known not to depend on the parameters of the mean."""
    model = estimate.model
    return roles.has_process_noise(model) and not roles.noise_only(model).all()


def split(
    estimate: Estimate,
    both: Scores,
    mean: Scores,
    size: int | None = None,
    least: float = 1.0,
    gauge: Gauge | None = None,
) -> Split:
    """Compare the scores of OL-WQPEM (`both`) and OE-WQPEM.

    `size` fixes the number of directions, and `least` scales what counts as informative.
    """
    basis, values, first = _directions(estimate, both, mean, gauge)
    if size is None:
        shares = np.linalg.svd(mean.R @ basis @ invert(both.R @ basis)[0], compute_uv=False) ** 2
        mixed = ((shares <= _ALL) & (shares >= 1 - _ALL)).any()
        size = int(np.sum(values**2 > least * INFORMATIVE)) if mixed else 0
    basis, first, samples = basis[:, :size], first[:, :size], sum(map(len, estimate.data))
    steps = -mean.terms @ basis / values[:size] ** 2 - first
    a, d = np.hsplit(long_run(np.hstack([first, steps]), samples), 2)
    share = -(a * d).sum(axis=0) / np.maximum((d * d).sum(axis=0), 1e-300)
    # The scores of Σ have heavy tails, so most records flatter OL-WQPEM: the mean gets the doubt.
    power = np.maximum((steps * steps).sum(axis=0), 1e-300)
    doubt = np.linalg.norm(steps * (first + share * steps), axis=0) / power
    return Split(basis, steps, np.clip(share + _DOUBT * doubt, 0.0, 1.0))


def compared(estimate: Estimate, weight: ModelWeight) -> Split:
    """`split` at the estimate's values, from one pass for each of the two criteria."""
    return split(estimate, *_scores(estimate, weight))


def _directions(
    estimate: Estimate, both: Scores, mean: Scores, gauge: Gauge | None = None
) -> tuple[Array, Array, Array]:
    """All directions, each one standard error of OL-WQPEM long, from the one the mean tells best.

    With them come the root of the mean's information along each, and OL-WQPEM's error by block.
    """
    parameters, theta = estimate.model.parameters, estimate.theta
    inside = selection((theta > parameters.lower) & (theta < parameters.upper))
    gauge = gauge or Gauge(*null_directions(estimate.model, estimate.data, estimate.initial))
    free = gauge.project(inside, column_scale(both.R))
    free = free @ invert(both.R @ free)[0]  # of unit information
    errors = -both.terms @ free
    # The generalised eigenproblem between the mean's information and the sandwich covariance.
    root = invert(errors)[0]
    unit = free @ (errors.T @ errors @ root)
    _, values, axes = np.linalg.svd(mean.R @ unit, full_matrices=False)
    return unit @ axes.T, values, errors @ root @ axes.T


def _scores(estimate: Estimate, weight: ModelWeight) -> tuple[Scores, Scores]:
    """Those of OL-WQPEM and of OE-WQPEM at the estimate's values."""
    theta, block = estimate.theta, block_length(sum(map(len, estimate.data)))
    both = Scores.of(estimate.objective(Criterion.OL_WQPEM), theta, block)
    return both, Scores.of(estimate.objective(Criterion.OE_WQPEM, weight), theta, block)


def _in_stages(estimate: Estimate) -> Estimate:
    data = estimate.data
    first = pem.fit_innovations(replace(estimate, method=Criterion.OL_WQPEM.method), _first_stage)
    if first.main.criterion is not Criterion.OL_WQPEM:  # the data are free of noise
        return replace(first, method=first.main.criterion.method)
    if first.data is not data:
        whole = replace(first, data=data, initial=estimate.initial, starts=None, stages=())
        with suppress(Infeasible):
            if second := _shortcut(first, whole):
                return second
        first = whole.refined(Criterion.OL_WQPEM, rough_start=False)
    if has_two_stages(first) and data.observed >= _SAMPLES_PER_PARAMETER * len(first.theta):
        with suppress(Infeasible):  # the first estimate may lie at the edge of what is feasible
            return _second_stage(first)
    return first


def _output_by_output(estimate: Estimate, model: LinearModel) -> Estimate:
    """OL-WQPEM as if the outputs' noises were uncorrelated, and then their covariance.

    No output is predicted from another's past, so on most plants the model is not exact. A joint
    criterion would then spoil each output's own prediction to make the errors more alike.
    """
    apart = pem.ol_wqpem(replace(estimate, model=model.uncorrelated(), method="ol-wqpem"))
    names, values = model.parameters.names, apart.model.params
    theta = np.array([values.get(name, 0.0) for name in names])
    kept = np.array([name in values for name in names])
    within = np.array([[own == name for own in values] for name in names], dtype=float)
    zeroed = tuple(np.flatnonzero(~kept).tolist())
    stages = tuple(
        stage._replace(
            basis=within @ stage.basis, solution=stage.solution._replace(theta=theta), zeroed=zeroed
        )
        for stage in apart.stages
    )
    joint = replace(apart, model=roles.with_theta(model, theta), stages=stages)
    if apart.main.criterion is not Criterion.OL_WQPEM:  # the data are free of noise
        return replace(joint, method=apart.main.criterion.method)
    return joint.refined(Criterion.OL_WQPEM, selection(roles.variances(model)), role="noise")


def _first_stage(start: Estimate) -> Estimate:
    samples = start.data.observed
    if samples >= 4 * _PART and start.options.tolerance is None and _is_dear(start.model):
        part = _on_part(start)
        if 2 * part.data.observed < samples:
            return part.refined(Criterion.OL_WQPEM, tolerance=pem.START)
    return start.refined(Criterion.OL_WQPEM)


def _is_dear(model: Model) -> bool:
    """Whether Σ takes many states. The structure decides, as a start may have w still white."""
    if not isinstance(model, Chain) or all(noise.white for noise in model.links.w):
        return False
    return any(
        not isinstance(f, Polynomial) or lifted_states(model.layout.w.order, f.degree) > FEW_STATES
        for f in model.links.f
    )


def _shortcut(part: Estimate, whole: Estimate) -> Estimate | None:
    """The finished estimate, if OL-WQPEM on a part leaves no doubt that Σ is wrong."""
    if not part.main.solution.converged:
        return None
    scores = _scores(part, _weight(part))
    basis, steps, share = split(part, *scores, least=part.data.observed / whole.data.observed)
    if not (basis.size and hotelling(steps, sum(map(len, part.data)))[2] < LEVEL**2):
        return None
    # What μ does not contain is searched along its own axes, which keeps its bounds simple.
    rest, outside = _directions(part, *scores)[0][:, len(share) :], roles.noise_only(part.model)
    scale = column_scale(rest.T)[:, None]
    axes, sizes, _ = np.linalg.svd(rest * ~outside[:, None] / scale, full_matrices=False)
    mixed = axes[:, sizes > 1e-3] * scale * (rest.any(axis=1) & ~outside)[:, None]
    rest = np.hstack([selection(outside), mixed])
    first = whole.refined(Criterion.OL_WQPEM, rest, tolerance=pem.START, rough_start=False)
    if not first.main.solution.converged:
        return None
    # `rest` is orthogonal to `basis`, so along it the estimate errs as a search of all θ would.
    stage = first.main._replace(basis=part.main.basis, partial=True)
    first = replace(first, stages=(stage,))
    return _combined(first, _weight(first), basis, np.ones_like(share))


def _second_stage(first: Estimate) -> Estimate:
    weight = _weight(first)
    basis, steps, share = compared(first, weight)
    if not basis.size:
        return first
    if hotelling(steps, sum(map(len, first.data)))[2] < LEVEL:
        share = np.ones_like(share)
    return _combined(first, weight, basis, share) or first


def _weight(estimate: Estimate) -> ModelWeight:
    """Σ⁻¹ no finer than a search needs it: an error in a weight biases nothing."""
    model = estimate.model.frozen(estimate.theta, estimate.data, estimate.initial)
    return ModelWeight(model, estimate.initial, estimate.starts)


def _combined(first: Estimate, weight: ModelWeight, basis: Array, share: Array) -> Estimate | None:
    """Go that `share` of the way to OE-WQPEM along each column; None if it has no minimum."""
    tolerance = first.options.tolerance or (ROUGH if first.data.observed > _LONG else ROUGH**2)
    # What μ does not contain follows afterwards, or its bounds would stop the search.
    searched = basis * ~roles.noise_only(first.model)[:, None]
    second = first.refined(Criterion.OE_WQPEM, searched, weight, tolerance=tolerance)
    if not second.main.solution.converged:
        return None
    # A pinned parameter's row of the basis is rounding, and must not be blown up to count.
    scale = column_scale(basis.T) + 1e-8 * np.abs(first.theta)
    step = np.linalg.lstsq(searched / scale[:, None], (second.theta - first.theta) / scale, None)[0]
    parameters, judge = first.model.parameters, first.objective(Criterion.OL_WQPEM)
    # Stop short of a bound: a variance of zero may leave Σ singular.
    room = 0.9 * (parameters.lower - first.theta), 0.9 * (parameters.upper - first.theta)
    change = basis @ (share * step)
    change = np.where(searched.any(axis=1), change, np.clip(change, *room))
    theta = np.clip(first.theta + change, parameters.lower, parameters.upper)
    value = judge.value(theta)
    # A mixture lies on a straight line. Where the valley bends, that is off its floor.
    if (share < 1).any() and value - first.main.solution.at.value > _BENT * (5 + step @ step):
        return None
    cost = (value - judge.extras(theta)) / judge.samples
    return replace(
        second,
        model=roles.with_theta(second.model, theta),
        method=TWO_STAGES,
        starts=judge.starts,
        stages=(*first.stages, second.main._replace(share=share)),
        cost=cost,
    )
