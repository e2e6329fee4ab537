"""Draws realisations of a chain."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lpem._core.filtering import add_filtered
from lpem._core.poles import settling_time
from lpem.blocks.noise import Noise
from lpem.blocks.tf import TF
from lpem.models.closed_form.point import NEVER
from lpem.models.point import Infeasible
from lpem.signals import Array, Experiment

if TYPE_CHECKING:
    from lpem.models.chain import Chain

_MAX_LEAD = 2**23  # samples before the record in which a filter reaches its steady state


class Simulation:
    """A chain at its current values, with all that does not depend on the input or the draws."""

    def __init__(self, model: Chain, initial: str, noise: bool) -> None:
        links, quiet = model.links, model.quiet()
        if noise:
            model.theta()
        self._point = quiet.at(quiet.theta(), initial)
        self._w, self._v = (_sources(link if noise else ()) for link in (links.w, links.v))
        self._curves = []
        if links.f and (self._w or initial == "zero"):  # else the quiet chain's mean is all
            self._curves = [(f, f.values) for f in links.f]
            settling = self._point.settling[1]
            lead = quiet.layout.postponed + (0 if settling == NEVER else min(settling, _MAX_LEAD))
            self._lead = 0 if initial == "zero" else lead
            self._G2 = [[_Filter.of(G) for G in row] for row in links.G2]
            self._offset = self._point.values[quiet.layout.offset :][: len(links.offset)]
            front = model.front()
            self._point = front.at(front.theta(), initial)

    def __call__(self, experiment: Experiment, rng: np.random.Generator | None) -> Array:
        """y (N, ny). Only a simulation without noise can do without `rng`."""
        y = self._point.flow(experiment).signals()[..., 0]
        if self._curves:
            y = self._through_f(y, rng)
        if rng is not None:
            for source in self._v:
                source.add_to(y, len(y), rng)
        return y

    def _through_f(self, x: Array, rng: np.random.Generator | None) -> Array:
        samples = len(x)
        if self._lead:
            before = np.arange(-self._lead, 0)
            mode = "wrap" if self._point.initial == "periodic" else "clip"
            x = np.concatenate([x.take(before, axis=0, mode=mode), x])  # type: ignore[call-overload]
        if rng is not None:
            for source in self._w:
                source.add_to(x, samples, rng)
        z = [f.evaluate(x[:, i], values) for i, (f, values) in enumerate(self._curves)]
        for (f, _), values in zip(self._curves, z, strict=True):
            if np.isnan(values).any():
                sample = max(int(np.isnan(values).argmax()) - self._lead, 0)
                raise Infeasible(f"the function in {f!r} is not finite at sample {sample}")
        y = np.empty((samples, len(self._offset)))
        for i, offset in enumerate(self._offset):
            if self._G2:
                y[:, i] = offset
                for G, values in zip(self._G2[i], z, strict=True):
                    add_filtered(G.b, G.a, values, y[:, i], G.delay)
            else:
                np.add(z[i], offset, out=y[:, i])
        return y


class _Filter(NamedTuple):
    b: Array
    a: Array
    delay: int

    @classmethod
    def of(cls, G: TF, gain: float = 1.0) -> _Filter:
        return cls(gain * G.values[: G.nb], G.den, G.delay)


class _Source:
    """One noise block, which acts on the channels from `first`."""

    def __init__(self, noise: Noise, first: int) -> None:
        self._first, gain = first, 1.0
        if noise.channels == 1:
            gain = math.sqrt(noise.var)
        else:
            variances, vectors = np.linalg.eigh(noise.covariance)
            self._root = vectors * np.sqrt(np.maximum(variances, 0))
        self._filters = [_Filter.of(H, gain) for H in noise.filters]
        #: Draws that bring the filters to their steady state; None if they start at rest.
        self._early: int | None = None
        if noise.initial == "stationary":
            times = [settling_time(H.a) for H in self._filters]
            if min(times) < 0:
                raise Infeasible(f"{noise!r} is unstable, so it cannot be stationary")
            taps = max(H.delay + len(H.b) - 1 for H in self._filters)
            self._early = min(max(times), _MAX_LEAD) + taps

    def add_to(self, signal: Array, samples: int, rng: np.random.Generator) -> None:
        """The last `samples` rows of `signal` are the record."""
        count = samples if self._early is None else self._early + len(signal)
        e = rng.standard_normal((count, len(self._filters)))
        if len(self._filters) > 1:
            e = e @ self._root.T
        for i, H in enumerate(self._filters):
            add_filtered(H.b, H.a, e[:, i], signal[:, self._first + i], H.delay)


def _sources(noises: tuple[Noise, ...]) -> list[_Source]:
    return [_Source(one, sum(n.channels for n in noises[:i])) for i, one in enumerate(noises)]
