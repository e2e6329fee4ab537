"""A stiff curve that stands in for f while a strong process noise is sized.

Σ is far more sensitive to a kink or a ripple of f than the mean is. Where the true curve has none,
they distort the size of w, and a search among them creeps. So w is sized with a smooth curve if one
fits. f then takes its fine shape from that curve, and the rest from the mean.
"""

from __future__ import annotations

from contextlib import suppress
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import scipy  # its optimize loads on first use
from scipy.linalg import eigh

from lpem.blocks.nonlinear import DeadZone, Nonlinearity, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.param import Param
from lpem.data.signals import Array
from lpem.errors import Infeasible
from lpem.models.chain.noises import scaled, stationary_variances, with_noises
from lpem.models.chain.start.draft import Draft
from lpem.models.chain.start.transfer import set_curve
from lpem.models.chain.states import latent
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Settings, Stage, evaluated, minimise

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_STIFF = (
    Sigmoid(*(Param(f"stiff.{name}") for name in ("L", "k", "x0"))),
    Polynomial([Param(f"stiff.c{k}") for k in range(4)]),
)
#: A straight f overrates w, and too large a w needs a step for f. So these shares of it are tried.
_SHARES = (0.15, 0.3, 0.6)
_BOTH = Loss(Criterion.OL_WQPEM)
_MISFIT = 0.01  # the share by which a stand-in may raise the errors of the mean
_BLURRED = 0.02  # a change of f is a ripple if less than this share of its power reaches f̄
_QUANTILES = np.linspace(0.005, 0.995, 100)
_TYPICAL = 2048  # samples that tell the range of x


def sharpened(model: C, records: Records, x: Array, squares: float, settings: Settings) -> C:
    """With f, or a stand-in, refitted to the mean under the present w.

    `x` is what enters f, and `squares` is the sum of squared errors of the mean so far.
    """

    def refitted(one: C) -> Stage:
        """Under this w or a smaller one, whichever then explains Σ best."""
        searched = one.roles.with_noise & one.roles.mean & ~one.roles.process

        def trial(share: float) -> tuple[float, Stage]:
            smaller = scaled(one, np.full(len(links.f), share))
            mean = minimise(smaller, records, Loss(Criterion.OE_QPEM), searched, 1.0, settings)
            return evaluated(mean.model, mean.records, _BOTH).cost, mean

        middle, larger = map(trial, _SHARES[1:])
        best = (
            larger if larger[0] <= middle[0] else min(middle, trial(_SHARES[0]), key=itemgetter(0))
        )
        return best[1]

    def with_covariance(one: C) -> Stage:
        return minimise(one, records, _BOTH, one.roles.with_noise, 1.0, settings)

    links = model.structure
    f = links.f[0]
    target = f.evaluate(x[:, 0], Draft(model).values(f.terms))
    limit = squares * (1 + _MISFIT + 3 * len(f.terms) / records.data.observed)
    for curve in _STIFF if _is_rough(model) else ():
        draft = Draft(model.variant(type(curve), f=(curve,)))
        draft.forget(curve.terms)
        set_curve(draft, len(links.f0), x[:, 0], target, False, False)
        if (stiff := refitted(draft.model())).solution.at.criterion > limit:
            continue
        if isinstance(f, Spline):
            return stiff.model
        best = with_covariance(stiff.model)
        with suppress(Infeasible):  # a kink may be real
            best = min(best, with_covariance(refitted(model).model), key=attrgetter("cost"))
        return best.model
    return model if isinstance(f, Spline) else refitted(model).model


def with_curves_of(model: C, asked: C, records: Records) -> tuple[C, list[Array]]:
    """See `Model.with_curves_of`."""
    if not asked.structure.f or type(model.structure.f[0]) is type(f := asked.structure.f[0]):
        return model, []
    draft, stiff, curve = Draft(with_noises(asked, model)), Draft(model), model.structure.f[0]
    x = np.quantile(latent(model, records, None, _TYPICAL), _QUANTILES)
    z = np.linspace(-5, 5, 201)
    weights = np.exp(-z * z / 2)
    noisy, weights = (
        np.add.outer(x, z * stationary_variances(model)[0] ** 0.5),
        weights / weights.sum(),
    )
    if isinstance(f, Spline):
        values = curve.evaluate(np.asarray(f.knots), stiff.values(curve.terms))
        ripples = _ripples(f.gradient(noisy.ravel(), values).reshape(-1, *noisy.shape), weights)
    else:
        target = curve.evaluate(noisy.ravel(), stiff.values(curve.terms))
        values = _limits(f, noisy.ravel(), target, np.tile(weights, len(x)))
        ripples = np.array([[-1.0, 1.0]])
    draft.forget(f.terms + asked.structure.offset)
    draft.set(f.terms, values)
    draft.set(asked.structure.offset, stiff.values(model.structure.offset))
    normals = np.zeros((len(ripples), len(draft.theta)))
    normals[:, [draft.parameters.index[c.name] for c in f.terms if isinstance(c, Param)]] = ripples
    return draft.model(), list(normals)


def _is_rough(model: Chain) -> bool:
    """Whether there is one f, wholly free: a spline, or a kinked one whose gain G2 can take."""
    links = model.structure
    gains = [c for row in links.G2 for G in row for c in G.num_terms]
    terms = [*links.f[0].terms, *(() if isinstance(links.f[0], Spline) else gains or [0.0])]
    return (
        len(links.f) == 1
        and isinstance(links.f[0], Spline | Saturation | DeadZone)
        and all(isinstance(c, Param) and c.automatic for c in terms)
    )


def _ripples(basis: Array, weights: Array) -> Array:
    """Normals that hold them, by the canonical correlations of f at x + w with f̄ at x."""
    sharp, blurred = np.einsum("ixz,jxz,z->ij", basis, basis, weights), basis @ weights
    shares, changes = eigh(blurred @ blurred.T, sharp + 1e-9 * np.eye(len(sharp)))
    return (sharp @ changes).T[shares < _BLURRED]


def _limits(f: Nonlinearity, x: Array, target: Array, weights: Array) -> Array:
    """Those with which f, times a gain and plus a constant, is nearest to `target`."""
    root = np.sqrt(weights)

    def errors(limits: Array) -> Array:
        columns = np.column_stack([root, root * f.evaluate(x, np.sort(limits))])
        return root * target - columns @ np.linalg.lstsq(columns, root * target, rcond=None)[0]

    middle = np.average(x, weights=weights)
    spread = np.average((x - middle) ** 2, weights=weights) ** 0.5
    start = middle + spread * np.array([-0.5, 0.5])
    return np.sort(scipy.optimize.least_squares(errors, start, x_scale=spread, gtol=None).x)
