"""Measures a chain's noise, so that `form` can pick the form of Σ for it."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.polynomial import hermite_e

from lpem._core.chain.smoothing import Smoothed
from lpem.blocks.nonlinear import Function, Polynomial
from lpem.blocks.shift import Shifted
from lpem.data.signals import Array, Data
from lpem.errors import Infeasible
from lpem.models.chain import form
from lpem.models.chain.form import Channel, Form
from lpem.models.chain.layout import Layout, polynomials

if TYPE_CHECKING:
    from lpem.models.chain.point import ChainPoint

_MAX_LAGS = 8192
_QUANTILES = np.linspace(0.01, 0.99, 25)


class Accuracy(NamedTuple):
    """A relative error in the spectrum, and the most multiplications a sample that it may cost."""

    tolerance: float
    budget: float
    #: Whether the form will run with derivatives.
    lanes: bool = False


_POLYNOMIAL = Accuracy(1e-12, 1e6)
_PREDICTION = Accuracy(1e-5, 1e5)
#: A form without a band, which no truncation makes indefinite; and the most its states may cost.
COARSE, _LIFTED = Accuracy(0.1, math.inf), 2000


def for_search(samples: int, rough: bool) -> Accuracy:
    """An error of ε in the spectrum moves an estimate by ε √(N/2) standard errors at most."""
    tolerance = min(0.3 / math.sqrt(samples), 5e-3)
    return Accuracy(tolerance, 3e3 if rough else 3e4, True)


def cost_of(chosen: Form, layout: Layout) -> float:
    """Multiplications for one sample of Σ in that form; 0 without a process noise."""
    channels = len(layout.w.onsets)
    return channels and form.cost(layout.w.order, channels, _others(layout), *chosen[:3])


def _others(layout: Layout) -> int:
    return layout.sizes[2] * (1 + layout.v.order) + sum(f.order for f in layout.G2)


def form_for(point: ChainPoint | None, data: Data | None, accuracy: Accuracy | None = None) -> Form:
    """The form for predictions, or one of that `accuracy` on `data` near this point."""
    if point is None or not point.model.structure.w:
        return form.make_form(0, 0, 0, 0, False)
    links, layout = point.model.structure, point.layout
    order = layout.w.order
    degrees = [len(f.terms) - 1 for f in links.f if isinstance(f, Polynomial)]
    rest, least = len(degrees) < len(links.f), max(degrees, default=0)
    correlated = any(noise.channels > 1 for noise in links.w)
    if all(noise.white for noise in links.w) and not (correlated and rest):
        return form.make_form(order, 0, 0, least, rest)
    if not rest and form.lifted_states(order, least) <= form.FEW_STATES:
        return form.make_form(order, least, 0, least, False)
    if accuracy is None and not any(isinstance(f, Function) for f in links.f):
        data = None  # the form, and with it a prediction, then does not depend on later inputs
    tolerance, budget, search = accuracy or (_PREDICTION if rest else _POLYNOMIAL)
    channels = [
        _measure(point, i, data, form.MAX_DEGREE if rest else least) for i in range(len(links.f))
    ]
    budget *= len(channels) ** 2
    exact, band, degree = form.choose(channels, order, _others(layout), tolerance, budget, search)
    if accuracy is COARSE:
        costs = (
            form.cost(order, len(channels), _others(layout), k, 0, k) for k in range(2, degree + 1)
        )
        exact = degree = min(
            degree, 1 + sum(cost <= _LIFTED * len(channels) ** 2 for cost in costs)
        )
        band = 0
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
    layout, values = point.layout, point.at.values
    lags = min(max(point.at.w_settling, 64), _MAX_LAGS)

    w, v = layout.w, layout.v
    onward = [one for one in layout.G2 if one.source == channel]
    filters = [(w.filter_row(channel), w.order, 0.0)]
    filters += [(v.filter_row(i), v.order, 0.0) for i in range(len(v.onsets))]
    filters += [(one.row, one.order, one.centre) for one in onward]
    padded = np.zeros((len(filters), 2, 1 + max(order for _, order, _ in filters)))
    for pair, (row, order, centre) in zip(padded, filters, strict=True):
        pair[:, : order + 1] = [
            Shifted(c, centre).about(0) for c in polynomials(values, row, order)
        ]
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
    f, row = point.model.structure.f[channel], point.layout.f[channel]
    c = point.at.values[row : row + len(f.terms)].copy()
    sigma = math.sqrt(point.at.values[point.layout.variances + 1 + channel])
    if data is not None:
        heads = [experiment.head(8192 // min(len(data), 8)) for experiment in data.experiments[:8]]
        latent = [point.plain.signals(head, None).whole(True)[:, channel, 0] for head in heads]
        ranked = np.sort(np.concatenate(latent))
        m = ranked[np.rint(_QUANTILES * (len(ranked) - 1)).astype(int)]
    elif isinstance(f, Polynomial | Function):
        m = f.centre + sigma * np.linspace(-2, 2, 9)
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
    if not np.abs(columns).max() < 1e100:
        raise Infeasible("f is too steep for its covariance to be computed")
    columns[:, :-1] **= 2
    return np.maximum(np.add.reduce(columns[:, 1:]) / len(m), 0.0)


@cache
def _hermite_rule(terms: int, degree: int) -> tuple[Array, Array]:
    """Nodes, and weights that give a polynomial's Hermite coefficients from 1 to `degree`."""
    z, weights = hermite_e.hermegauss(terms + degree)
    norms = np.sqrt([float(math.factorial(k)) for k in range(degree + 1)])
    return z, (hermite_e.hermevander(z, degree) * (weights / weights.sum())[:, None] / norms)[:, 1:]
