"""A part of the data that can stand in for the whole while a start is sought."""

from __future__ import annotations

import numpy as np

from lpem.signals import Array, Data, Experiment

_SLACK = 1.25  # what is only this much too long is not cut
_DULL = 0.25  # of a channel's mean variance
_PROBES = np.linspace(0, 1, 128, endpoint=False)
_GOLDEN = (5**0.5 - 1) / 2


def excerpt(data: Data, samples: int, initial: str, varied: int | None = None) -> tuple[Data, str]:
    """About `samples` samples of `data`, without a copy, and how their stretches start.

    They are the heads of `varied` experiments or more, evenly chosen: by default of four, or one
    whole period. Where heads hardly vary or are mostly missing, later stretches take their place.
    """
    if sum(map(len, data)) <= _SLACK * samples:
        return data, initial
    size = max(samples // min(varied or (1 if initial == "periodic" else 4), len(data)), 1)
    firsts, stretches = [], []
    for e in data:
        step = size if len(e) > _SLACK * size else len(e)
        for first in range(0, len(e), step):
            firsts.append(first)
            stretches.append(Experiment(e.u[first : first + step], e.y[first : first + step]))
    spread = (np.arange(len(stretches)) * _GOLDEN + 0.5) % 1
    chosen, observed = [], 0.0
    for k in np.lexsort((spread, np.array(firsts), _dullness(stretches))).tolist():
        chosen.append(k)
        observed += np.count_nonzero(stretches[k].y == stretches[k].y) / data.ny
        if observed >= 0.75 * samples:
            break
    cut = any(firsts if initial == "periodic" else (firsts[k] for k in chosen))
    part = Data(tuple(stretches[k] for k in sorted(chosen)), data.listed)
    return part, "estimate" if cut else initial


def _dullness(stretches: list[Experiment]) -> Array:
    """Zero where every channel is observed and varies about as much as it does elsewhere."""
    rows = [(_PROBES * len(e)).astype(int) for e in stretches]
    x = np.array([np.hstack([e.u[k], e.y[k]]) for e, k in zip(stretches, rows, strict=True)])
    seen = ~np.isnan(x)
    mean = x.sum(axis=1, where=seen, keepdims=True) / np.maximum(seen.sum(axis=1)[:, None], 1)
    energy = ((x - mean) ** 2).sum(axis=1, where=seen) + 1e-300
    shortfall = np.log(_DULL * energy.mean(axis=0)) - np.log(energy)
    return np.asarray(np.maximum(shortfall, 0).sum(axis=1))
