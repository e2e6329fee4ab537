"""The orders of a chain's noises: raised, reduced, and those that stand in for a noise model."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import scipy  # its optimize loads on first use

from lpem._core.linear.burg import autoregression
from lpem.blocks.noise import Noise
from lpem.blocks.param import Param
from lpem.data.signals import Array
from lpem.errors import Infeasible
from lpem.models.chain.layout import Links
from lpem.models.chain.start.approximation import LAGS
from lpem.models.chain.start.draft import Draft

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

#: The highest orders (nc, nd) that "auto" tries. Each state of w multiplies the cost of Σ.
_HIGHEST = {"w": (0, 4), "v": (4, 6)}
_FREQUENCIES = 4096  # on which one colour is fitted to another


def with_silent_process_noise(draft: Draft[Any]) -> None:
    """Give w the values that it lacks: those of no noise at all."""
    for noise in draft.template.structure.w:
        silent = not np.any(draft.values(noise.var_terms))  # whose colour then says nothing
        draft.set(noise.var_terms, np.zeros(len(noise.var_terms)))
        for H in noise.filters:
            draft.forget([c for c in H.terms if silent and isinstance(c, Param) and c.automatic])
            draft.set(H.terms, np.eye(1, len(H.terms))[0])


def stationary_noise(chain: type[C], errors: Array) -> C | None:
    """Autoregressions of the errors; None for white errors of one output, which need no weight."""
    fits = [autoregression(e.copy(), LAGS) for e in errors.T]
    order = max(len(a) for a, _ in fits) - 1
    if (order == 0 and len(fits) == 1) or not min(variance for _, variance in fits) > 0:
        return None
    values = [[variance, *a[1:], *[0.0] * (order + 1 - len(a))] for a, variance in fits]
    return _autoregressive(chain, order, len(fits)).with_coordinates(np.ravel(values))


def richer_noises(model: C, any_colour: bool) -> Iterator[C]:
    """See `Model.richer_noises`."""
    for link in "wv":
        noises = getattr(model.structure, link)
        for i, noise in enumerate(noises):
            if noise.automatic or (any_colour and link == "w" and _is_simple(noise)):
                (nc, nd), highest = orders(noise), _HIGHEST[link]
                for more in [(nc, nd + 1)] * (nd < highest[1]) + [(nc + 1, nd)] * (nc < highest[0]):
                    changed = (*noises[:i], Noise.auto(*more), *noises[i + 1 :])
                    yield model.variant((link, i, more), **{link: changed})


def with_noise_of(model: C, asked: C) -> C:
    """See `Model.with_noise_of`."""
    pairs = list(zip(model.structure.w, asked.structure.w, strict=True))
    kept = tuple(own if given.automatic else given for own, given in pairs)
    if all(orders(own) == orders(one) for (own, _), one in zip(pairs, kept, strict=True)):
        return model
    other, draft = model.with_links(w=kept), Draft(model)
    result = Draft(other._copy(levels=model.levels, slow_states=model.slow_states))
    for (own, _), noise in zip(pairs, other.structure.w, strict=True):
        if orders(own) != orders(noise):
            result.forget(noise.terms)
            result.set(
                noise.terms, _nearest(draft.values(own.terms), orders(own)[0], *orders(noise))
            )
    return result.model()


def _nearest(values: Array, split: int, nc: int, nd: int) -> Array:
    """[var, C, D] of those orders: it predicts this noise best, and has the same variance.

    `values` is [var, C, D] too, with `split` zeros in C.
    """

    def response(c: Array, d: Array) -> Any:
        return np.fft.fft(np.append(1, c), _FREQUENCIES) / np.fft.fft(np.append(1, d), _FREQUENCIES)

    def errors(x: Array) -> Array:
        return np.asarray(wanted / response(x[:nc], x[nc:])).view(float)

    wanted, x = response(values[2 : 2 + split], values[2 + split :]), np.zeros(nc + nd)
    if len(x):
        x = scipy.optimize.least_squares(errors, x, method="lm", ftol=1e-14, xtol=1e-14).x
    size, own = np.abs(wanted), np.abs(response(x[:nc], x[nc:]))
    return np.array([values[0] * size.dot(size) / own.dot(own), 1.0, *x])


def with_noises(model: C, other: Chain) -> C:
    """With the orders and the values of w and v that `other` has."""
    w, v = other.structure.w, other.structure.v
    key = tuple(map(orders, w + v))
    if key != tuple(map(orders, model.structure.w + model.structure.v)):
        model = model.variant(key, w=w, v=v)
    draft, terms = Draft(model), [c for noise in w + v for c in noise.terms]
    own = model.parameters.used_by(terms) & (model.roles.process | model.roles.noise_only)
    draft.theta[own] = np.nan
    draft.set(terms, Draft(other).values(terms))
    return draft.model()


def scaled(model: C, factors: Array) -> C:
    """With the variance of each w times its factor."""
    draft = Draft(model)
    for noise, factor in zip(model.structure.w, factors.tolist(), strict=True):
        if not np.isfinite(values := factor * draft.values(noise.var_terms)).all():
            raise Infeasible("f is flat")
        draft.forget(noise.var_terms)
        draft.set(noise.var_terms, values)
    return draft.model()


def stationary_variances(model: Chain) -> Array:
    """That of each channel of w."""
    point = model.at(model.parameters.coordinates, "zero")
    return point.at.values[point.layout.variances + 1 :]


def orders(noise: Noise) -> tuple[int, int]:
    """(nc, nd) of its first channel."""
    return noise.layouts[0].nb - 1, noise.layouts[0].na


def _is_simple(noise: Noise) -> bool:
    """Whether it is what `Noise.free` gives, with too few poles to follow most spectra."""
    var, lead, *colour = noise.terms
    return (
        (noise.channels, noise.initial, lead, noise.layouts[0].delay) == (1, "stationary", 1, 0)
        and all(isinstance(c, Param) and c.automatic for c in (var, *colour))
        and noise.layouts[0].na < 3
    )


@lru_cache(maxsize=64)
def _autoregressive(chain: type[C], order: int, outputs: int) -> C:
    return chain(Links((), (), (), (), (), (Noise.free(nd=order),) * outputs, (0.0,) * outputs), {})
