"""The four linear prediction-error estimators, each as a sequence of searches.

Each takes an `Estimate` that holds the user's model, which may lack values, and finishes it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np
from scipy.linalg import null_space, qr

from lpem._core.linear.burg import autoregression
from lpem.data.signals import Array, Mask
from lpem.errors import Infeasible
from lpem.estimators.estimate import ROUGH, Estimate
from lpem.models.base import Model
from lpem.models.loss import Loss, ModelWeight
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.roles import Roles
from lpem.models.search import bind, minimise, typical_residuals

OE, OE_WEIGHTED, OL, OL_WEIGHTED = Criterion
_EXACT = 1e-8  # errors below this share of the spread of y are rounding
#: Beside a process noise, the floor of the variance of v is the smaller of these shares: of the
#: errors' variance, and of the lowest point of their spectrum. Less leaves Σ nearly singular.
_FLOOR = (1e-4, 0.1)


def oe_qpem(estimate: Estimate, starts: Sequence[Model] = ()) -> None:
    """Minimise ‖y − μ‖², then fit the noise."""
    estimate.begin(starts or candidates(estimate), estimate.loss(OE), attrgetter("told"))
    if not finished_without_noise(estimate):
        _fit_noise_after_mean(estimate)


def oe_wqpem(estimate: Estimate) -> None:
    """Minimise (y − μ)ᵀ W (y − μ), with the user's W or with Σ⁻¹ at the OE-QPEM estimate."""
    weight = estimate.options.weight
    estimate.begin(
        candidates(estimate),
        estimate.loss(OE),
        _unmasked if weight else attrgetter("told"),
        "first",
        ROUGH / 100,
    )
    if finished_without_noise(estimate):
        return
    if weight is None:
        fit_noise(estimate, _outside_mean)
    loss = estimate.loss(OE_WEIGHTED, weight or estimate.weight())
    estimate.refine(loss, estimate.model.roles.told)
    if weight is not None:
        _fit_noise_after_mean(estimate)


def ol_qpem(estimate: Estimate) -> None:
    """Minimise ‖e‖², then fit the scale of Σ, on which e does not depend."""
    if not _fit_innovations(
        estimate, OL, lambda roles: roles.variances & (not roles.process_noise)
    ):
        return
    roles, theta = estimate.model.roles, estimate.model.parameters.coordinates
    if not roles.process_noise:  # then only the first few e know of the variances
        fit_noise(estimate, attrgetter("variances"))
        return
    sizes = np.flatnonzero((roles.variances | roles.noise_only) & (theta != 0))
    at = bind(estimate.model, estimate.records, estimate.main.loss, sizes, gains=())(theta[sizes])
    _, values, axes = np.linalg.svd(at.R * theta[sizes])
    rays = axes[values <= 1e-5 * np.sqrt(at.criterion)]
    if len(rays):
        rays = np.linalg.solve(
            rays[:, qr(rays, mode="r", pivoting=True)[1][: len(rays)]], rays
        ).round(3)
        scaled, planes = (
            np.zeros(len(theta), dtype=bool),
            np.zeros((len(sizes) - len(rays), len(theta))),
        )
        scaled[sizes], planes[:, sizes] = rays.any(axis=0), null_space(rays).T / theta[sizes]
        estimate.refine(estimate.loss(OL_WEIGHTED), scaled, "noise", planes=list(planes))


def ol_wqpem(estimate: Estimate) -> None:
    """Minimise eᵀ Λ⁻¹ e + log det Λ."""
    _fit_innovations(estimate, OL_WEIGHTED, lambda roles: roles.between & False)


def output_by_output(estimate: Estimate) -> None:
    """OL-WQPEM as if the outputs' noises were uncorrelated, and then their covariance.

    No output is predicted from another's past, so on most plants the model is not exact. A joint
    criterion would then spoil each output's own prediction to make the errors more alike.
    """
    if (
        _fit_innovations(estimate, OL_WEIGHTED, attrgetter("between"))
        and estimate.model.roles.between.any()
    ):
        fit_noise(estimate, attrgetter("variances"))


def candidates(estimate: Estimate) -> Sequence[Model]:
    """Start values, about the inputs' means unless a penalty is on the parameters as they are."""
    model, data, initial = estimate.model, estimate.data, estimate.initial
    if estimate.settings.penalty is None:
        model = model.centred(data, initial)
    return model.start_values(data, initial)


def start_of(estimate: Estimate, criterion: Criterion) -> tuple[Model, Loss, Mask]:
    """For a search of `criterion` by other means: its start values, its loss, and what it tells."""
    starts, weight = candidates(estimate), estimate.options.weight
    estimate.model, estimate.records = starts[0], Records.known(estimate.data, estimate.initial)
    if criterion is OE_WEIGHTED and weight is None:
        oe_qpem(estimate, starts)
        weight = ModelWeight(estimate.weight().model, estimate.initial)
    elif criterion >= OL and np.isnan(starts[0].parameters.coordinates).any():
        with_noise_start(estimate, fit_mean(estimate, starts))
    model = estimate.model.reported(estimate.records, False).model
    roles = model.roles
    idle = roles.variances & (criterion is OL and not roles.process_noise)
    return (
        model,
        estimate.loss(criterion, weight),
        roles.mean if criterion <= OE_WEIGHTED else ~idle,
    )


def fit_mean(estimate: Estimate, starts: Sequence[Model]) -> Array:
    """The mean under stationary autoregressive errors, which needs no noise model. Returns y − μ.

    A process noise that the nonlinearity can stand in for is left out, as the mean cannot tell it.
    """
    if estimate.settings.max_iter and starts[0].roles.masked.any():
        starts = [
            one.with_coordinates(
                np.where(one.roles.masked, one.parameters.lower.clip(0), one.parameters.coordinates)
            )
            for one in starts
        ]
    data, initial, model = estimate.data, estimate.initial, starts[0]
    if model.roles.near_start:
        first = Records.of(model, data, initial, False)
        stage = minimise(model, first, Loss(OE), model.roles.offsets, 1.0, estimate.settings)
        errors = typical_residuals(stage.model, stage.records, Loss(OE))
        starts = [stage.model, *starts[1:]]
    else:
        estimate.begin(starts, Loss(OE), _unmasked, "first", ROUGH)
        errors = estimate.errors()
        estimate.unweighted = estimate.model, errors
    for attempt in range(3):
        loss, noise = Loss(OE), model.stationary_noise(errors)
        if noise is not None:
            loss = Loss(OE_WEIGHTED, ModelWeight(noise.frozen(data, initial, True), initial))
        elif estimate.stages:
            break
        estimate.stages.clear()
        if attempt:
            estimate.refine(loss, _unmasked(estimate.model.roles), "first", ROUGH)
        else:
            estimate.begin(starts, loss, _unmasked, "first", ROUGH)
        before, errors = errors, estimate.errors()
        if np.vdot(errors, errors) >= 0.5 * np.vdot(before, before):
            break  # or else the weight was that of a poor start
    return errors


def levels(errors: Array) -> tuple[Array, Array]:
    """For each output, the variance of its errors and a lower bound for their spectrum."""
    fits = [autoregression(e.copy(), 12) for e in errors.T]
    variances = np.einsum("ij,ij->j", errors, errors) / np.count_nonzero(errors, axis=0).clip(1)
    return variances, np.array([variance / np.abs(a).sum() ** 2 for a, variance in fits])


def _set_floors(estimate: Estimate, errors: Array) -> None:
    roles = estimate.model.roles
    if roles.process_noise and max(roles.measurement, default=-1) >= 0:
        variances, lowest = levels(errors)
        estimate.with_floors(np.minimum(_FLOOR[0] * variances, _FLOOR[1] * lowest))


def with_noise_start(estimate: Estimate, errors: Array, stand_in: bool = False) -> None:
    """Give the noise a floor, and the values that it lacks."""
    _set_floors(estimate, errors)
    estimate.model = estimate.model.noise_start(
        estimate.records, errors, estimate.settings, stand_in
    )


def _with_mean_kept(estimate: Estimate, errors: Array) -> None:
    """Give values to the parameters that μ is free of, and to no others."""
    theta, plain = estimate.model.parameters.coordinates, replace(estimate.settings, max_iter=0)
    _set_floors(estimate, errors)
    other = estimate.model.noise_start(estimate.records, errors, plain)
    kept = np.where(estimate.model.roles.noise_only, other.parameters.coordinates, theta)
    estimate.model = estimate.model.with_coordinates(kept)


def fit_noise(
    estimate: Estimate,
    select: Callable[[Roles], Mask],
    role: str = "noise",
    errors: Array | None = None,
    stand_in: bool = False,
) -> None:
    """Fit these parameters by OL-WQPEM, with the rest held."""
    roles = estimate.model.roles
    if not ((searched := select(roles)).any() and estimate.model.has_covariance):
        return
    last = estimate.stages[-1][1]
    plain = last.loss == (OE, None, None, None) or last.loss == (OL, None, None, None)
    if roles.white and plain and searched.nonzero()[0].tolist() == list(roles.measurement):
        _set_mean_squares(estimate, last.cost)
        return
    if last.loss.criterion <= OE_WEIGHTED:
        errors = estimate.errors() if errors is None else errors
        if searched[roles.process].all():
            with_noise_start(estimate, errors, stand_in)
        else:
            _with_mean_kept(estimate, errors)
    estimate.search(estimate.loss(OL_WEIGHTED), select(estimate.model.roles), role, thrifty=True)


def finished_without_noise(estimate: Estimate, errors: Array | None = None) -> bool:
    """Finish the estimate if a fit of the mean left only rounding, which no weight improves."""
    role, last = estimate.stages[-1]
    y = max(estimate.data, key=len).y
    y = y[:: len(y) // 256 | 1]
    spread = float(np.fmin.reduce(np.fmax.reduce(y) - np.fmin.reduce(y)))
    if (
        not (last.cost if errors is None else np.vdot(errors, errors) / errors.size)
        <= (_EXACT * spread) ** 2
    ):
        return False
    if role != "main":
        estimate.stages.pop()
        estimate.refine(estimate.loss(OE), _unmasked(estimate.model.roles))
    estimate.method, estimate.exact = OE.method, True
    roles = estimate.model.roles
    # A process noise's part of Σ is zero only to rounding.
    least = (spread * (_EXACT / 100 if roles.process_noise else np.finfo(float).eps)) ** 2
    _set_mean_squares(estimate, max(estimate.cost, least))
    if len(estimate.mean_squares) < np.count_nonzero(roles.noise_only):
        _with_mean_kept(estimate, np.zeros((1, estimate.data.ny)))
    return True


def _unmasked(roles: Roles) -> Mask:
    return roles.mean & ~roles.masked


def _outside_mean(roles: Roles) -> Mask:
    """What the mean cannot tell, and what must follow it, as the variance of e in w = H e does."""
    if roles.hidden.any():
        return roles.with_noise
    return ~roles.mean | (roles.process if (roles.process & ~roles.mean).any() else False)


def _set_mean_squares(estimate: Estimate, variance: float) -> None:
    """OL-WQPEM in closed form, where all that it can fit is the variance of white errors."""
    p, theta = estimate.model.parameters, estimate.model.parameters.coordinates.copy()
    for output, i in enumerate(estimate.model.roles.measurement):
        if i >= 0:
            theta[i], estimate.mean_squares[output] = min(max(variance, p.lower[i]), p.upper[i]), i
    estimate.model = estimate.model.with_coordinates(theta)


def _fit_noise_after_mean(estimate: Estimate) -> None:
    main, searched = estimate.main, _outside_mean(estimate.model.roles)
    again = (searched & estimate.model.roles.mean).any()
    fit_noise(estimate, _outside_mean)
    if again:  # the mean has the last word on the variance of w
        estimate.stages[:] = [
            ("first" if one is main else role, one) for role, one in estimate.stages
        ]
        estimate.refine(main.loss._replace(limits=None), estimate.model.roles.told)


def _fit_innovations(
    estimate: Estimate, criterion: Criterion, held: Callable[[Roles], Mask]
) -> bool:
    """Search all but the `held` parameters. False if the data are free of noise, and need no more.

    Where the start values include the noise, a fit of the mean alone could spoil them, as it does
    under feedback.
    """
    starts, loss = candidates(estimate), estimate.loss(criterion)
    roles, theta = starts[0].roles, starts[0].parameters.coordinates
    given = not np.count_nonzero(
        np.isnan(theta if roles.exact else estimate.model.parameters.values)
    )
    floorless = not roles.process_noise or max(roles.measurement, default=-1) < 0
    if given and (
        roles.exact or not estimate.settings.max_iter or (floorless and not roles.noise_only.any())
    ):
        try:
            estimate.begin(starts, loss, lambda roles: ~held(roles))
            return True
        except Infeasible:
            if not roles.exact:
                raise
    errors = fit_mean(estimate, starts)
    if finished_without_noise(estimate, errors):
        return False
    roles = estimate.model.roles
    if roles.process_noise and criterion is OL:  # e says little of the noises' sizes
        fit_noise(estimate, attrgetter("with_noise"), "first", errors)
    else:
        with_noise_start(estimate, errors)
    estimate.stages.clear()
    estimate.search(loss, ~held(estimate.model.roles))
    return True
