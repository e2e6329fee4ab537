"""The four linear prediction-error estimators, each as a sequence of solver runs.

Each takes an `Estimate` that holds the user's model, which may lack values, and finishes it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.linalg import qr

from lpem.errors import Infeasible
from lpem.estimators import roles, starts
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.criterion.weights import MatrixWeight, ModelWeight
from lpem.estimators.estimate import ROUGH, Estimate, Stage
from lpem.estimators.solving.solver import Solution
from lpem.models.chain import Chain
from lpem.models.general import GeneralModel
from lpem.models.point import Criterion
from lpem.signals import Array

#: The tolerance, in noise variances, of a run whose end another search will leave well behind.
START = 1.0
_LAP = 32  # iterations
_QUIET = 0.02  # of the spread of y
_SPOILT = 50.0  # noise variances by which a fit of the mean has left its valley
_EXACT = 1e-8  # residuals below this share of the spread of y are rounding errors


def oe_qpem(estimate: Estimate) -> Estimate:
    """Minimise ‖y − μ‖², then fit the noise."""
    estimate = fit_mean(estimate)
    return _noise_free(estimate) or _fit_noise_after_mean(estimate)


def oe_wqpem(estimate: Estimate) -> Estimate:
    """Minimise (y − μ)ᵀ W (y − μ), with the user's W or with Σ⁻¹ at the OE-QPEM estimate."""
    weight = estimate.options.weight
    if weight is not None:
        estimate = _best(_candidates(estimate), _rough_mean)
        estimate = estimate.refined(Criterion.OE_WQPEM, _mean_basis(estimate), weight)
        return _fit_noise_after_mean(estimate)
    estimate = fit_mean(estimate, role="first", tolerance=ROUGH / 10)
    if exact := _noise_free(estimate):
        return exact
    estimate = fit_noise(estimate)
    return estimate.refined(Criterion.OE_WQPEM, _mean_basis(estimate), estimate.weight())


def ol_qpem(estimate: Estimate) -> Estimate:
    """Minimise ‖e‖², then fit the scale of Σ, on which e does not depend."""
    return fit_innovations(estimate, _ol_qpem)


def ol_wqpem(estimate: Estimate) -> Estimate:
    """Minimise eᵀ Λ⁻¹ e + log det Λ."""
    return fit_innovations(estimate, lambda start: start.refined(Criterion.OL_WQPEM))


def fit_mean(
    estimate: Estimate, role: str | None = "main", tolerance: float | None = None
) -> Estimate:
    """The best OE-QPEM fit from the candidate starts. Noise parameters may still lack values."""
    return _best(
        _candidates(estimate),
        lambda start: start.refined(
            Criterion.OE_QPEM, _mean_basis(start), role=role, tolerance=tolerance
        ),
    )


def _rough_mean(start: Estimate) -> Estimate:
    """OE-QPEM as far as it serves another search, whose minimum lies some noise variances away.

    It would follow a flat valley to its very end, so it holds w where f can stand in for that.
    """
    masked, basis = roles.masked_variances(start.model), _mean_basis(start)
    basis = basis[:, ~basis[masked].any(axis=0)]
    fitted = _in_laps(start, basis)
    if not (masked.any() and fitted.cost < (_QUIET * _spread(start)) ** 2):
        return fitted
    # Errors this small may all come from holding a w that the data do not have.
    parameters = fitted.model.parameters
    theta = np.clip(np.where(masked, 0.0, fitted.theta), parameters.lower, parameters.upper)
    with suppress(Infeasible):
        quiet = _in_laps(replace(fitted, model=roles.with_theta(fitted.model, theta)), basis)
        return quiet if _beats(quiet, fitted) else fitted
    return fitted


def _in_laps(start: Estimate, basis: Array) -> Estimate:
    """A rough OE-QPEM run that goes beyond one lap only while much is left to gain."""
    options = start.options
    lap = replace(start, options=replace(options, max_iter=min(options.max_iter, _LAP)))
    tolerance = START + start.objective(Criterion.OE_QPEM).lure
    for _ in range(max(options.max_iter // _LAP, 1)):
        lap = replace(lap, stages=()).refined(Criterion.OE_QPEM, basis, tolerance=tolerance)
        _, (value, z, _), _, _, iterations = lap.main.solution
        if iterations < _LAP or z @ z < 0.1 * value:
            break
    return replace(lap, stages=(), options=options)


def fit_noise(estimate: Estimate) -> Estimate:
    """Fit what the mean cannot tell by OL-WQPEM, with the rest held."""
    model = estimate.model
    outside, colours = roles.noise_only(model), roles.process_colours(model)
    if not (outside.any() or colours.any()):
        return estimate
    if white := _white_variance(estimate):
        return white
    if colours.any():  # the variance of e in w = H e must follow H
        outside = outside | colours | roles.process_variances(model)
    return _with_noise_start(estimate).refined(Criterion.OL_WQPEM, selection(outside), role="noise")


def start_of(
    estimate: Estimate, criterion: Criterion
) -> tuple[Estimate, Array, ModelWeight | MatrixWeight | None]:
    """The start values, the basis and the weight of a search on `criterion`."""
    weight = estimate.options.weight
    start = _candidates(estimate)[0]
    if criterion is Criterion.OE_WQPEM and weight is None:
        start = oe_qpem(start)
        weight = start.weight()
    if criterion <= Criterion.OE_WQPEM:
        return start, _mean_basis(start), weight
    if np.isnan(estimate.theta).any():
        start = _with_noise_start(_rough_mean(start), renew=True)
    held = scalings(start)[1] if criterion is Criterion.OL_QPEM else False
    return start, selection(~(np.zeros(len(start.theta), dtype=bool) | held)), None


def _candidates(estimate: Estimate) -> list[Estimate]:
    found = starts.candidates_with_states(estimate.model, estimate.data, estimate.initial)
    return [
        estimate
        if model is estimate.model
        else replace(estimate, model=model, starts=states or estimate.starts)
        for model, states in found
    ]


def _best(candidates: list[Estimate], finish: Callable[[Estimate], Estimate]) -> Estimate:
    """The lowest cost; among near ties, the earlier candidate."""
    if len(candidates) == 1:
        return finish(candidates[0])
    best: Estimate | None = None
    for index, candidate in enumerate(candidates):
        try:
            fitted = finish(candidate)
        except Infeasible:
            if best is None and index == len(candidates) - 1:
                raise
            continue
        if best is None or _beats(fitted, best):
            best = fitted
    assert best is not None
    return best


def _beats(one: Estimate, other: Estimate) -> bool:
    """Whether `one` is lower by more than a tie. A tie goes to `other`, unless only `one` ended."""
    likelihood = any(s.role == "main" and s.criterion is Criterion.OL_WQPEM for s in one.stages)
    tie = 0.1 * (1 if likelihood else other.cost) / one.data.observed
    ended = one.stages and one.stages[-1].solution.converged > other.stages[-1].solution.converged
    return one.cost < other.cost + (tie if ended else -tie)


def _mean_basis(estimate: Estimate) -> Array:
    return selection(~(roles.noise_only(estimate.model) | roles.process_colours(estimate.model)))


def _with_noise_start(estimate: Estimate, renew: bool = False) -> Estimate:
    model = starts.noise_start(
        estimate.model, estimate.data, estimate.initial, estimate.starts, renew=renew
    )
    return estimate if model is estimate.model else replace(estimate, model=model)


def _fit_noise_after_mean(mean: Estimate) -> Estimate:
    if not roles.process_colours(mean.model).any():
        return fit_noise(mean)
    main = mean.main
    with suppress(Infeasible):
        # The colour moves the variance of w, which the mean contains and has the last word on.
        both = fit_noise(mean)
        stages = tuple(s._replace(role="first") if s is main else s for s in both.stages)
        both = replace(both, stages=stages).refined(main.criterion, main.basis, main.weight)
        if (
            both.cost
            < mean.cost * (1 + _SPOILT / mean.data.observed) + (_EXACT * _spread(mean)) ** 2
        ):
            return _fit_measurement_noise(both)
    # Far along a flat valley, f is so contorted that no other w suits it.
    plain = _fit_measurement_noise(mean)
    *earlier, last = plain.stages
    failed = last.solution._replace(converged=False, message="no colour of w suited the mean")
    return replace(plain, stages=(*earlier, last._replace(solution=failed)))


def _fit_measurement_noise(estimate: Estimate) -> Estimate:
    outside = roles.noise_only(estimate.model)
    forgotten = np.where(outside, np.nan, estimate.theta)  # v's values suited another w
    estimate = _completed(replace(estimate, model=roles.with_theta(estimate.model, forgotten)))
    return estimate.refined(Criterion.OL_WQPEM, selection(outside), role="noise")


def _white_variance(estimate: Estimate) -> Estimate | None:
    """OL-WQPEM in closed form, where all it can fit is the variance of white errors."""
    model, outside = estimate.model, roles.noise_only(estimate.model)
    last = estimate.stages[-1]
    if not (
        isinstance(model, Chain)
        and roles.has_white_errors(model)
        and last.criterion is Criterion.OE_QPEM
        and estimate.options.prefilter is None
        and np.count_nonzero(outside) == 1
    ):
        return None
    var, gain = model.links.v[0].terms
    if (getattr(var, "gain", 0), getattr(var, "shift", 0), gain) != (1, 0, 1):
        return None
    return _set_variances(estimate, outside)


def _set_variances(estimate: Estimate, mask: roles.Mask) -> Estimate:
    """With the parameters in `mask` at the mean square of the residuals, and never quite zero."""
    parameters, last = estimate.model.parameters, estimate.stages[-1].solution
    var = estimate.cost or (np.finfo(float).eps * _spread(estimate)) ** 2
    if roles.has_process_noise(estimate.model):  # whose part of Σ is zero only to rounding
        var = max(var, (_EXACT / 100 * _spread(estimate)) ** 2)
    theta = np.where(
        mask, np.minimum(np.maximum(var, parameters.lower), parameters.upper), estimate.theta
    )
    solution = Solution(theta, last.at, True, "the variance is that of the residuals", 0)
    stage = Stage(Criterion.OL_WQPEM, None, selection(mask), solution, "noise")
    model = roles.with_theta(estimate.model, theta)
    return replace(estimate, model=model, stages=(*estimate.stages, stage))


def _spread(estimate: Estimate) -> float:
    """The least range of a channel of y, from a sample of it."""
    y = max(estimate.data, key=len).y
    y = y[:: len(y) // 256 | 1]
    return float(np.fmin.reduce(np.fmax.reduce(y) - np.fmin.reduce(y)))


def _noise_free(estimate: Estimate) -> Estimate | None:
    """The finished estimate if a mean fit left only rounding errors, which no weight improves."""
    limit = (_EXACT * _spread(estimate)) ** 2
    if not estimate.cost <= limit:
        return None
    model, process = estimate.model, roles.process_variances(estimate.model)
    held = roles.noise_only(model) | roles.process_colours(model)
    theta = np.where(np.isnan(estimate.theta), 0.0, estimate.theta)
    theta = np.clip(np.where(process, 0.0, theta), model.parameters.lower, model.parameters.upper)
    quiet = replace(estimate, model=roles.with_theta(model, theta), stages=())
    quiet = quiet.refined(Criterion.OE_QPEM, selection(~(held | process)))
    if not quiet.cost <= limit:  # the data are a mean, and w is part of it
        quiet = replace(estimate, stages=()).refined(Criterion.OE_QPEM, selection(~held))
        quiet = replace(quiet, model=roles.with_theta(model, np.nan_to_num(quiet.theta)))
    if isinstance(quiet.model, GeneralModel):  # a search would only chase the rounding errors
        return _with_noise_start(replace(quiet, model=quiet.model.with_guessed(model.params)))
    diagonal = model.parameters.lower >= 0
    return _set_variances(quiet, roles.variances(model) & ~process & diagonal)


def fit_innovations(estimate: Estimate, finish: Callable[[Estimate], Estimate]) -> Estimate:
    """`finish` from the start values if they include the noise, and else from a fit of the mean."""
    given = not np.isnan(estimate.theta).any()
    linear = isinstance(estimate.model, Chain) and not (
        estimate.model.links.f or estimate.model.links.f0
    )
    candidates, direct = _candidates(estimate), None
    if given or linear:  # a fit of the mean alone would spoil these starts, as under feedback
        try:
            direct = _best(candidates, lambda start: finish(_completed(start)))
        except Infeasible:
            pass
        else:
            least = direct.theta[roles.variances(direct.model)].max(initial=0.0) or np.inf
            if direct.solution.converged and least > (1e3 * _EXACT * _spread(estimate)) ** 2:
                return direct
    try:
        mean = _best(candidates, _rough_mean)
        if exact := _noise_free(mean):
            return exact
        other = finish(_with_noise_start(mean, renew=True))
    except Infeasible:
        if direct is None:
            raise
        return direct
    return other if direct is None or _beats(other, direct) else direct


def _completed(estimate: Estimate) -> Estimate:
    return _with_noise_start(estimate) if np.isnan(estimate.theta).any() else estimate


def _ol_qpem(estimate: Estimate, again: bool = True) -> Estimate:
    _, held = scalings(estimate)
    found = estimate.refined(Criterion.OL_QPEM, selection(~held))
    rays, idle = scalings(found)
    if idle.sum() > held.sum() or (idle.any() and not found.solution.converged):
        # A noise has vanished on the way, and e no longer depends on the size of the other.
        found = replace(found, stages=estimate.stages).refined(Criterion.OL_QPEM, selection(~idle))
        rays, idle = scalings(found)
    if not idle.any():
        return found
    scaled, process = (
        found.refined(Criterion.OL_WQPEM, rays, role="noise"),
        roles.process_variances(found.model),
    )
    if again and process.any():
        before, after = (x.objective(Criterion.OL_QPEM).value(x.theta) for x in (found, scaled))
        if after > before * (1 + 1 / found.data.observed):
            # v had grown until it drowned w, so at v's true size the same e needs w to vanish.
            quiet = roles.with_theta(found.model, np.where(process, 0.0, found.theta))
            found = replace(found, model=quiet, stages=estimate.stages)
            found = found.refined(Criterion.OL_QPEM, selection(~(idle | process)), role=None)
            return _ol_qpem(found.refined(Criterion.OL_WQPEM, rays, role=None), again=False)
    return scaled


def scalings(estimate: Estimate) -> tuple[Array, roles.Mask]:
    """The ways to scale noise parameters without changing e, and one parameter to hold for each."""
    theta, model = estimate.theta, estimate.model
    held = roles.variances(model) & roles.noise_only(model)
    if not roles.has_process_noise(model):  # then only the first few e know of v's covariance
        return selection(held), held
    held = roles.used_by(model, ())
    rays = (
        selection((roles.variances(model) | roles.noise_only(model)) & (theta != 0)).T * theta
    ).T
    if not rays.size:
        return rays, held
    value, _, R = estimate.objective(Criterion.OL_QPEM, basis=rays)(theta)
    _, sizes, axes = np.linalg.svd(R)
    null = axes[sizes <= 1e-6 * np.sqrt(value)]
    if len(null):
        order = qr(null, mode="r", pivoting=True)[1][: len(null)]
        null = np.linalg.solve(null[:, order], null).round(4)
        held = np.count_nonzero(rays[:, order], axis=1) > 0
    return rays @ null.T, held
