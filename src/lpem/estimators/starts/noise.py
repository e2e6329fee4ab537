"""Start values for a chain's noises."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest

import numpy as np

from lpem.blocks.block import Block
from lpem.blocks.nonlinear import Sigmoid
from lpem.blocks.param import Param
from lpem.estimators.criterion.objective import Objective
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.excerpts import excerpt
from lpem.estimators.roles import Mask, masked_variances, used_by, with_theta
from lpem.estimators.starts.approximation import stabilised
from lpem.estimators.starts.shapes import Filter, is_unknown
from lpem.estimators.starts.spectrum import Spectrum, noise_variances
from lpem.estimators.starts.transfer import assigned
from lpem.models.chain import Chain
from lpem.models.gauge import inner_signal
from lpem.models.point import Criterion, Infeasible
from lpem.signals import Array, Data

_SHARE = 0.05  # of the variance of G1 u, for process noise about which nothing is known
_SAMPLES = 2**15
_TRIAL_SAMPLES = 4096
_STEP = 1e3  # a sigmoid's slope times the noise's standard deviation, from which it is a step


def with_plain_process_noise(model: Chain, data: Data, initial: str) -> Chain:
    """With the unknown parts of w set so that it is white and modest beside the input."""
    if not any(is_unknown(c) for noise in model.links.w for c in noise.terms):
        return model
    spread = inner_signal(model, data.experiments[:4], initial).var(axis=0)
    return _sized(model, "w", _SHARE * np.where(spread > 0, spread, 1.0))


def chain_noise_start(
    model: Chain, data: Data, initial: str, starts: Sequence[Array] | None, renew: bool
) -> Chain:
    """With values for the noise parameters that have none, and with `renew` for those of w too."""
    model = _softened(model, initial) if renew else model
    links, p = model.links, model.parameters
    others = [*links.f0, *links.f, *(G for row in (*links.G1, *links.G2) for G in row)]
    of_w = _mask(model, links.w) & ~_mask(model, others) & renew
    if not np.isnan(p.values).any() and not of_w.any():
        return model
    count = 1 + int(np.searchsorted(np.cumsum([len(e) for e in data]), _SAMPLES))
    heads = [e if initial == "periodic" else e.head(2 * _SAMPLES) for e in data.experiments[:count]]
    point, known = model.at(p.values, initial), (starts or [])[:count]
    residuals = [e.y - point.mean(e, start).value for e, start in zip_longest(heads, known)]
    x = inner_signal(model, heads, initial, known) if links.w else None
    with np.errstate(all="ignore"):
        spectrum = Spectrum(model, np.vstack(residuals), x)
        if not of_w.any():
            return _filled(model, spectrum)
        part, mode = excerpt(data, _TRIAL_SAMPLES, initial)
        trial = partial(Objective, data=part, initial=mode, starts=starts if part is data else None)
        forgotten = model.valued(dict.fromkeys(np.compress(of_w, p.names).tolist()))
        renewed, masked = _filled(forgotten, spectrum), masked_variances(model) & of_w
        if masked.any():
            # w and f share the width of E f. If w took it all, f would be a step, with no slope.
            excess = np.nanmax([1.0, *(2 * noise_variances(renewed.links.w) / spectrum.widths)])
            theta = renewed.parameters.values / np.where(masked, excess, 1.0)
            return _made_up_for(with_theta(renewed, np.clip(theta, p.lower, p.upper)), trial)
        renewed = _made_up_for(renewed, trial)
        return min(_filled(model, spectrum), renewed, key=partial(_deviance, trial))


def _softened(model: Chain, initial: str) -> Chain:
    """Bring back a sigmoid that a fit of the mean has sharpened into a step, which has no slope.

    The mean only sees the width σ² + (1.7/k)², so the noise and f get half of it each.
    """
    links = model.links
    if len(links.f) != 1 or not links.w or not isinstance(f := links.f[0], Sigmoid):
        return model
    k, var = f.terms[1], links.w[0].terms[0]
    if not (isinstance(k, Param) and isinstance(var, Param) and k.automatic and var.automatic):
        return model
    point = model.at(model.parameters.values, initial)
    sigma = math.sqrt(point.values[point.layout.variances + 1])
    if not abs(f.k) * sigma > _STEP:
        return model
    return model.valued({k.name: math.copysign(2.4 / sigma, f.k), var.name: float(var) / 2})


def _filled(model: Chain, spectrum: Spectrum) -> Chain:
    """With the unknown noise parameters fitted to `spectrum`."""
    p, links = model.parameters, model.links
    free = np.isnan(p.values)
    if not free.any():
        return model
    w, v = spectrum.first_guess()
    guess = _sized(_sized(model, "w", w), "v", v if links.w else spectrum.variance)
    if not links.w and all(noise.white for noise in links.v):
        return guess
    fitted = guess.valued(p.mapping(spectrum.fitted(guess, free)))
    if all(noise.white for noise in (*links.w, *links.v)):
        return fitted
    # A spectrum cannot tell a root from its mirror image, which differs only in gain.
    for link in ("w", "v"):
        for noise, found in zip(getattr(links, link), getattr(fitted.links, link), strict=True):
            for H, G in zip(noise.filters, map(Filter.of, found.filters), strict=True):
                num = G.num[0] * stabilised(G.num / G.num[0], 0.99) if G.num[0] else G.num
                model = assigned(model, H.terms, np.append(num, stabilised(G.den, 0.995)[1:]))
    sizes = np.isnan(model.parameters.values)
    model = fitted.valued({name: x for name, x in model.params.items() if x is not None})
    return model.valued(p.mapping(spectrum.fitted(model, sizes)))


def _made_up_for(model: Chain, trial: Callable[..., Objective]) -> Chain:
    """With f and the offset refitted to the mean, which a new w has changed."""
    curves = _mask(model, model.links.f) | used_by(model, model.links.offset)
    if curves.any():
        with suppress(Infeasible):
            mean = trial(model, criterion=Criterion.OE_QPEM, basis=selection(curves))
            found = mean.minimise(model.parameters.values, max_iter=6, tolerance=1 + mean.lure)
            return with_theta(model, found.theta)
    return model


def _deviance(trial: Callable[..., Objective], model: Chain) -> float:
    try:
        return trial(model, criterion=Criterion.OL_WQPEM).value(model.theta())
    except Infeasible:
        return math.inf


def _mask(model: Chain, blocks: Iterable[Block]) -> Mask:
    return used_by(model, (c for block in blocks for c in block.terms))


def _sized(model: Chain, link: str, variances: Array) -> Chain:
    """With the unknown parts of these noises set so that they are white, of these variances."""
    first = 0
    for index, noise in enumerate(getattr(model.links, link)):
        wanted = variances[first : first + noise.channels].copy()
        first += noise.channels
        for k, H in enumerate(noise.filters):
            known = noise.covariance[k, k]
            lead = math.sqrt(wanted[k] / known) if known > 0 else 1.0
            model = assigned(model, H.terms, lead * np.eye(1, len(H.terms))[0])
            response = Filter.of(getattr(model.links, link)[index].filters[k])(np.eye(1, 512)[0])
            wanted[k] /= response @ response or 1.0
        model = assigned(model, noise.var_terms, np.diag(wanted)[np.tril_indices(noise.channels)])
    return model
