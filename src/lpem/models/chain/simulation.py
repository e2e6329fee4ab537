"""Draws realisations of a chain."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lpem._core.chain.evaluator import NEVER
from lpem._core.linear.filtering import add_filtered
from lpem._core.linear.poles import settling_time
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Function, Nonlinearity
from lpem.blocks.param import has_param
from lpem.blocks.shift import padded
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Experiment
from lpem.errors import Infeasible, unstable
from lpem.models.chain.layout import Matrix

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

_MAX_LEAD = 2**23  # samples before the record in which a filter reaches its steady state


class Simulation:
    """A chain at its current values, with all that does not depend on the input or the draws.

    From rest, each block runs in turn. Any other start needs a point, which gives the input of f
    if noise joins it there, and else the whole output but v.
    """

    def __init__(self, model: Chain, initial: str, noise: bool) -> None:
        links = model.links
        if None in model.params.values():  # without noise, that of w and v needs no values
            (model if noise else model.quiet()).theta()
        tied = bool(model.layout.common)  # then the plant may be unstable, and its noise with it
        self._w, self._v = (_sources(link if noise else (), tied) for link in (links.w, links.v))
        self._point, self._lead, self._whole = None, 0, initial != "zero" and not self._w
        if initial != "zero":
            quiet = model if model.layout.common else model.quiet()
            self._point = quiet.at(quiet.coordinates(quiet.roles.noise_only), initial)
            if self._whole:
                return
            settling, front = self._point.at.second, model.front()
            self._lead = quiet.layout.postponed + (settling != NEVER) * min(settling, _MAX_LEAD)
            self._point = front.at(front.coordinates(), initial)
        self._f0, self._f = ([(f, f.coordinates) for f in link] for link in (links.f0, links.f))
        self._G1, self._G2 = (_bank(getattr(links, G), model.labels[G], tied) for G in ("G1", "G2"))
        self._offsets = [0.0 if math.isnan(c) else c for c in map(float, links.offset)]

    def __call__(self, experiment: Experiment, rng: np.random.Generator | None) -> Array:
        """y (N, ny). Only a simulation without noise can do without `rng`."""
        samples = len(experiment)
        if self._point is not None:
            y = self._point.mean(experiment).value
            if not self._whole:
                y = self._from_f(self._with_lead(y, self._point.initial), samples, rng)
        elif self._G1:
            x = _mixed(self._G1, self._static(self._f0, experiment.u), samples, [0] * len(self._G1))
            y = self._from_f(x, samples, rng)
        else:
            y = _mixed(self._G2, self._static(self._f0, experiment.u), samples, self._offsets)
        for source in self._v:
            source.add_to(y, samples, rng)
        return y

    def _with_lead(self, x: Array, initial: str) -> Array:
        before = np.arange(-self._lead, 0)
        return np.concatenate([x[before % len(x) if initial == "periodic" else 0 * before], x])

    def _from_f(self, x: Array, samples: int, rng: np.random.Generator | None) -> Array:
        for source in self._w:
            source.add_to(x, samples, rng)
        z = self._static(self._f, x)
        if self._G2:
            return _mixed(self._G2, z, samples, self._offsets)
        for values, offset, column in zip(z, self._offsets, x.T, strict=True):
            np.add(values, offset, out=column)
        return x

    def _static(self, curves: list[tuple[Nonlinearity, Array]], x: Array) -> list[Array]:
        """The channels of x, through the curves if there are any."""
        channels = [x[:, i] for i in range(x.shape[1])]
        for i, (f, values) in enumerate(curves):
            channels[i] = f.evaluate(channels[i], values)
            if isinstance(f, Function) and not (finite := np.isfinite(channels[i])).all():
                sample = max(int(finite.argmin()) - self._lead, 0)
                raise Infeasible(f"the function in {f!r} is not finite at sample {sample}")
        return channels


class _Filter(NamedTuple):
    b: Array
    a: Array
    delay: int
    centre: float

    @classmethod
    def of(cls, G: TF, gain: float = 1.0) -> _Filter:
        num, den = G.polynomials
        length = max(G.nb, G.na + 1)
        b, a = (
            padded(len(c), own, length, den.centre) @ c if own or den.centre else c
            for c, own in (num, den)
        )
        return cls(gain * b, a, G.delay, den.centre)


def _bank(matrix: Matrix, name: str, tied: bool) -> list[list[_Filter]]:
    for G in (G for row in matrix for G in row):
        if has_param(G.den_terms) and not tied and settling_time(*G.polynomials[1]) < 0:
            raise unstable(name)
    return [[_Filter.of(G) for G in row] for row in matrix]


def _mixed(bank: list[list[_Filter]], z: list[Array], samples: int, levels: list[Any]) -> Array:
    """The last `samples` outputs of a linear block, each about its level."""
    y = np.empty((samples, len(levels)))
    for i, level in enumerate(levels):
        column = y[:, i]
        column.fill(level)
        for G, values in zip(bank[i] if bank else (), z, strict=True):
            add_filtered(G.b, G.a, values, column, G.delay, G.centre)
    return y


class _Source:
    """One noise block, which acts on the channels from `first`."""

    def __init__(self, noise: Noise, first: int, tied: bool) -> None:
        self._first, gain = first, 1.0
        if noise.channels == 1:
            gain = math.sqrt(noise.var)
        else:
            variances, vectors = np.linalg.eigh(noise.covariance)
            self._root = vectors * np.sqrt(np.maximum(variances, 0))
        self._filters = [_Filter.of(H, gain) for H in noise.filters]
        #: Draws that bring the filters to their steady state; None if they start at rest.
        self._early: int | None = None
        times = [settling_time(H.a, H.centre) for H in self._filters]
        if noise.initial == "stationary" and not (tied and min(times) < 0):
            if min(times) < 0:
                raise Infeasible(f"{noise!r} is unstable, so it cannot be stationary")
            taps = max(H.delay + len(H.b) - 1 for H in self._filters)
            self._early = min(max(times), _MAX_LEAD) + taps

    def add_to(self, signal: Array, samples: int, rng: Any) -> None:
        """The last `samples` rows of `signal` are the record."""
        count = samples if self._early is None else self._early + len(signal)
        e = rng.standard_normal((count, len(self._filters)))
        if len(self._filters) > 1:
            e = e @ self._root.T
        for i, H in enumerate(self._filters):
            add_filtered(H.b, H.a, e[:, i], signal[:, self._first + i], H.delay, H.centre)


def _sources(noises: tuple[Noise, ...], tied: bool) -> list[_Source]:
    return [_Source(one, sum(n.channels for n in noises[:i]), tied) for i, one in enumerate(noises)]
