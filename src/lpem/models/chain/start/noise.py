"""Start values for the noises of a chain whose mean has been fitted.

The mean fixes only f̄, which is f blurred by w. So the colour and the size of w are first read from
the errors as if f were straight, and f is then sharpened to match. A search of Σ from further off
tends to turn f straight, rough or steep, and to stay there.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lpem._core.linear.burg import autoregression
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Polynomial
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Data, Experiment
from lpem.errors import Infeasible
from lpem.models.chain.noises import scaled, stationary_variances, with_noises
from lpem.models.chain.start.approximation import LAGS
from lpem.models.chain.start.draft import Draft
from lpem.models.chain.start.stand_in import sharpened, with_curves_of
from lpem.models.chain.states import latent
from lpem.models.loss import Loss
from lpem.models.orders import with_noise_orders
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Settings, minimise, part_for_noise, residuals

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_PART, _ITERATIONS = 2048, 30
#: A w up to this share of the variance of the signal that it joins hardly blurs f.
_SLIGHT = 0.04
_SOME = 0.2  # of the lowest point of the errors' spectrum
_MEAN, _BOTH = Loss(Criterion.OE_QPEM), Loss(Criterion.OL_WQPEM)


def noise_start(model: C, records: Records, errors: Array, settings: Settings, stand_in: bool) -> C:
    """See `Model.noise_start`."""
    links, draft = model.structure, Draft(model)
    _set_measurement_noise(draft, errors)
    silent = model.roles.process & model.roles.variances
    if not silent.any() or draft.theta[silent].any():
        return draft.model()
    records = part_for_noise(model, records, _PART)
    part, x = records.data, latent(model, records)[..., 0]
    power = np.vdot(errors, errors) / (np.count_nonzero(errors) or 1) * part.ny
    share = min(power / np.nansum(np.nanvar(max(part, key=len).y, axis=0)), _SLIGHT)
    draft.theta[silent] = np.nan
    _set_variances(draft, links.w, share * x.var(axis=0))
    start = draft.model()
    shaped = links.G2 or len(autoregression(errors[:, 0].copy(), 2)[0]) > 1
    if shaped and settings.max_iter and all(noise.channels == 1 for noise in links.w):
        brief = Settings(max_iter=_ITERATIONS, lower=settings.lower)
        with suppress(Infeasible):
            left = residuals(model, records, _MEAN)
            sized = _sized(start, records.data, left, x, brief, stand_in)
            sized = _with_some_measurement_noise(sized, errors)
            if (stationary_variances(sized) > _SLIGHT * x.var(axis=0)).any():
                stiff = sharpened(sized, records, x, float(np.vdot(left, left)), brief)
                return stiff if stand_in else with_curves_of(stiff, sized, records)[0]
            return sized
    return start


def _set_measurement_noise(draft: Draft[Any], errors: Array) -> None:
    """Beside a process noise, v is what is left at the frequencies where the errors are least."""
    links, variances = draft.template.structure, []
    for H, e in zip((H for noise in links.v for H in noise.filters), errors.T, strict=False):
        a, variance = autoregression(e.copy(), LAGS if links.w else H.na)
        draft.set(H.den_terms, np.append(a[1:] * (not links.w), np.zeros(H.na))[: H.na])
        draft.set(H.num_terms, np.eye(1, H.nb)[0])
        draft.keep_stable(H)
        variances.append(variance / (2 if links.w else 1))
    _set_variances(draft, links.v, variances)


def _with_some_measurement_noise(model: C, errors: Array) -> C:
    """Behind a straight f, w can stand in for v; where the real f is flat, it cannot."""
    theta = model.parameters.coordinates.copy()
    for i, e in zip(model.roles.measurement, errors.T, strict=False):
        if i >= 0:
            a, variance = autoregression(e.copy(), LAGS)
            least = min(_SOME * variance / np.abs(a).sum() ** 2, model.parameters.upper[i])
            theta[i] = max(theta[i], least)
    return model.with_coordinates(theta)


def _set_variances(draft: Draft[Any], noises: tuple[Noise, ...], variances: Any) -> None:
    for noise in noises:
        own, variances = variances[: noise.channels], variances[noise.channels :]
        draft.set(noise.var_terms, np.diag(own)[np.tril_indices(noise.channels)])


def _sized(
    model: C, data: Data, errors: Array, x: Array, settings: Settings, any_colour: bool
) -> C:
    """With the noises that explain the `errors` if each f has its mean slope on x throughout."""
    links, draft = model.structure, Draft(model)
    slopes = []
    for f, own in zip(links.f, x.T, strict=True):
        step, c = 0.1 * own.std(), draft.values(f.terms)
        rises = f.evaluate(own + step, c) - f.evaluate(own - step, c)
        slopes.append(np.sqrt(np.mean(rises**2)) / (2 * step))
    if not all(slope**2 > 0 for slope in slopes):
        raise Infeasible("f is flat")
    straight = model.variant(
        "straight", f0=(), G1=((TF([0]),) * data.nu,) * len(slopes),
        f=(Polynomial([0, 1]),) * len(slopes), offset=(0.0,) * data.ny,
    )  # fmt: skip
    straight = scaled(straight, np.square(slopes))
    parts = zip(data, data.split(errors), strict=True)
    left = Data(tuple(Experiment(e.u, own + 0 * e.y) for e, own in parts))
    records, searched = Records.known(left, "estimate"), straight.roles.noise_only
    stage = minimise(straight, records, _BOTH, searched, 1.0, settings)
    found = with_noise_orders(stage, 1.0, settings, any_colour and any(model.roles.masked)).model
    return scaled(with_noises(model, found), 1 / np.square(slopes))
