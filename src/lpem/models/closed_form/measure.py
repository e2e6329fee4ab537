"""Measures a chain's noise, so that `form` can pick the form of Σ for it."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.polynomial import hermite_e

from lpem.blocks.nonlinear import Function, Polynomial
from lpem.models.closed_form import form
from lpem.models.closed_form.form import Channel, Form
from lpem.models.closed_form.layout import polynomials
from lpem.models.closed_form.smoothing import Smoothed
from lpem.signals import Array, Data

if TYPE_CHECKING:
    from lpem.models.closed_form.point import ChainPoint

_MAX_LAGS = 8192
_QUANTILES = np.linspace(0.01, 0.99, 25)
# Relative error in the spectrum, and the most multiplications a sample that it may cost.
_POLYNOMIAL = (1e-12, 1e6)
_PREDICTION = (1e-5, 1e5)
_SEARCH_BUDGET = 3e4


def form_for(point: ChainPoint, data: Data | None, search: bool = False) -> Form:
    """The form for predictions or, given the `data`, for a `search` near this point.

    In a search, an error of ε in the spectrum moves an estimate by about ε √(N/2) of its standard
    error at most, so the tolerance follows the number of samples.
    """
    links, layout = point.model.links, point.layout
    if not links.w:
        return form.make_form(0, 0, 0, 0, False)
    order = layout.w.order
    degrees = [len(f.terms) - 1 for f in links.f if isinstance(f, Polynomial)]
    rest, least = len(degrees) < len(links.f), max(degrees, default=0)
    correlated = any(noise.channels > 1 for noise in links.w)
    if all(noise.white for noise in links.w) and not (correlated and rest):
        return form.make_form(order, 0, 0, least, rest)
    if not rest and form.lifted_states(order, least) <= form.FEW_STATES:
        return form.make_form(order, least, 0, least, False)
    tolerance, budget = _PREDICTION if rest else _POLYNOMIAL
    if search and data is not None:
        tolerance, budget = min(0.3 / math.sqrt(data.observed), 5e-3), _SEARCH_BUDGET
    elif not any(isinstance(f, Function) for f in links.f):
        data = None  # the form, and with it a prediction, then does not depend on later inputs
    channels = [
        _measure(point, i, data, form.MAX_DEGREE if rest else least) for i in range(len(links.f))
    ]
    others = layout.sizes[2] * (1 + layout.v.order) + sum(f.order for f in layout.G2)
    scale = len(channels) ** 2
    exact, band, degree = form.choose(channels, order, others, tolerance, budget * scale, search)
    if search:  # or a filter that starts white would have no derivative, and stay white
        exact = max(exact, 1)
    if correlated:
        degree = max(degree, *(_degree_between_channels(c.energy, tolerance) for c in channels))
    return form.make_form(order, exact, band, max(degree, least, 1), rest)


def _degree_between_channels(energy: Array, tolerance: float) -> int:
    """The terms beyond it are left out of the covariance between channels, even at lag 0."""
    beyond = np.cumsum(energy[::-1])[::-1]
    return min(int(np.sum(beyond > tolerance * beyond[0])), len(energy) - 1)


def _measure(point: ChainPoint, channel: int, data: Data | None, degree: int) -> Channel:
    layout, values = point.layout, point.values
    lags = min(max(point.w_settling, 64), _MAX_LAGS)

    w, v = layout.w, layout.v
    onward = [one for one in layout.G2 if one.source == channel]
    filters = [(w.filter_row(channel), w.order)]
    filters += [(v.filter_row(i), v.order) for i in range(len(v.onsets))]
    filters += [(one.row, one.order) for one in onward]
    padded = np.zeros((len(filters), 2, 1 + max(order for _, order in filters)))
    for pair, (row, order) in zip(padded, filters, strict=True):
        pair[:, : order + 1] = polynomials(values, row, order)
    squares = np.abs(np.fft.rfft(padded, 2 * lags)) ** 2
    power = squares[:, 0] / np.maximum(squares[:, 1], 1e-100)
    correlation = np.fft.irfft(power[0])[:lags]
    floors = [values[v.variance_row(i)] * power[1 + i] for i in range(len(v.onsets))]
    gains = np.maximum(power[1 + len(floors) :], 1e-100)
    seen = [floors[one.target] / gain for one, gain in zip(onward, gains, strict=True)]
    floor = np.fmax(np.minimum.reduce(seen) if seen else floors[channel], 0.0)  # NaN: unknown
    energy = _energy(point, channel, data, degree)
    return Channel(energy, correlation / (correlation[0] or 1.0), floor)


def _energy(point: ChainPoint, channel: int, data: Data | None, degree: int) -> Array:
    """The mean square of each Hermite coefficient, over typical means of f's input."""
    f, row = point.model.links.f[channel], point.layout.f[channel]
    c = point.values[row : row + len(f.terms)].copy()
    sigma = math.sqrt(point.values[point.layout.variances + 1 + channel])
    if data is not None:
        heads = [experiment.head(8192 // min(len(data), 8)) for experiment in data.experiments[:8]]
        latent = [point.flow(head, lanes=False).signals(True)[:, channel, 0] for head in heads]
        ranked = np.sort(np.concatenate(latent))
        m = ranked[np.rint(_QUANTILES * (len(ranked) - 1)).astype(int)]
    elif isinstance(f, Polynomial | Function):
        m = sigma * np.linspace(-2, 2, 9)
    else:  # where f bends, which is the hardest place
        breaks = f.breaks(c, -1, 1)
        breaks = breaks[len(breaks) // 3 : -(len(breaks) // 3)] if f.smooth else breaks
        m = (breaks[:, None] + sigma * np.array([-1, 0, 1])).ravel()
    sigma = sigma or 1e-3 * float(np.ptp(m)) or 1.0  # so that a search can leave zero
    if isinstance(f, Polynomial):
        z, basis = _hermite_rule(len(c), degree)
        h = f.evaluate(m[:, None] + sigma * z, c) @ basis
        return np.append(np.einsum("ik,ik->k", h, h) / len(m), 0.0)
    columns = Smoothed(f, c[:, None], np.array([sigma**2]), degree).at(m)
    columns[:, :-1] **= 2
    return np.maximum(np.add.reduce(columns[:, 1:]) / len(m), 0.0)


@cache
def _hermite_rule(terms: int, degree: int) -> tuple[Array, Array]:
    """Nodes, and weights that give a polynomial's Hermite coefficients from 1 to `degree`."""
    z, weights = hermite_e.hermegauss(terms + degree)
    norms = np.sqrt([float(math.factorial(k)) for k in range(degree + 1)])
    return z, (hermite_e.hermevander(z, degree) * (weights / weights.sum())[:, None] / norms)[:, 1:]
