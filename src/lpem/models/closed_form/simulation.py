"""Draws one realisation of a chain."""

from __future__ import annotations

import numpy as np

from lpem._core.poles import settling_time
from lpem.blocks.noise import Noise
from lpem.models.closed_form.layout import Links
from lpem.models.closed_form.point import NEVER, ChainPoint
from lpem.models.point import Infeasible
from lpem.signals import Array, Experiment

_MAX_LEAD = 2**23  # samples before the record in which a filter reaches its steady state


def realise(
    links: Links, quiet: ChainPoint, experiment: Experiment, rng: np.random.Generator | None
) -> Array:
    """y (N, ny), without noise if `rng` is None. `quiet` is the chain without w and v."""
    samples = len(experiment)
    if links.f and ((rng is not None and links.w) or quiet.initial == "zero"):
        y = _through_f(links, quiet, experiment, rng)
    else:
        y = quiet.mean(experiment).value
    if rng is not None and links.v:
        y += _draw(links.v, samples, 0, rng)
    return y


def _through_f(
    links: Links, quiet: ChainPoint, experiment: Experiment, rng: np.random.Generator | None
) -> Array:
    samples, settling = len(experiment), quiet.settling[1]
    lead = 0 if quiet.initial == "zero" or settling == NEVER else min(settling, _MAX_LEAD)
    x = quiet.flow(experiment).signals(True)[..., 0]
    if lead:
        x = np.pad(x, ((lead, 0), (0, 0)), "wrap" if quiet.initial == "periodic" else "edge")
    late = quiet.layout.postponed  # x has that part of G2's delay already
    if rng is not None and links.w:
        x += _draw(links.w, max(samples - late, 1), lead + late, rng)[: len(x)]
    z = [f(x[:, i]) for i, f in enumerate(links.f)]
    for f, values in zip(links.f, z, strict=True):
        if np.isnan(values).any():
            sample = max(int(np.argmax(np.isnan(values))) - lead, 0)
            raise Infeasible(f"the function in {f!r} is not finite at sample {sample}")
    if links.G2:
        if late and quiet.initial == "zero":
            z = [np.where(np.arange(samples) < late, 0.0, one) for one in z]
        z = [
            sum(_filter(g.num[min(late, g.delay) :], g.den, z[i]) for i, g in enumerate(row))
            for row in links.G2
        ]
    return np.column_stack(z)[lead:] + np.nan_to_num([float(c) for c in links.offset])


def _draw(noises: tuple[Noise, ...], samples: int, lead: int, rng: np.random.Generator) -> Array:
    """The noises over the record and the `lead` samples before it."""
    columns = []
    for noise in noises:
        early = 0
        if noise.initial == "stationary":
            times = [settling_time(h.den) for h in noise.filters]
            if min(times) < 0:
                raise Infeasible(f"{noise!r} is unstable, so it cannot be stationary")
            early = lead + min(max(times), _MAX_LEAD) + max(len(h.num) - 1 for h in noise.filters)
        variances, vectors = np.linalg.eigh(noise.covariance)
        root = vectors * np.sqrt(np.maximum(variances, 0))
        e = rng.standard_normal((early + samples, noise.channels))
        e = e * root[0, 0] if noise.channels == 1 else e @ root.T
        for i, h in enumerate(noise.filters):
            column = _filter(h.num, h.den, e[:, i])[-(lead + samples) :]
            columns.append(np.concatenate([np.zeros(lead + samples - len(column)), column]))
    return np.column_stack(columns)


def _filter(b: Array, a: Array, x: Array) -> Array:
    if len(b) == len(a) == 1:
        return b[0] * x
    from scipy.signal import lfilter

    return lfilter(b, a, x)
