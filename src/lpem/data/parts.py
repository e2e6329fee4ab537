"""A part of the data that can stand in for the whole while a start is sought."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from lpem.data.signals import Array, Data, Experiment

_GROWTH, _SAVING = 8, 3  # from one part to the next, and at least from the last to the whole
_SLACK = 1.25  # what is only this much too long is not cut
_DULL = 0.25  # of a channel's mean variance
_PROBES = np.linspace(0, 1, 128, endpoint=False)
_GOLDEN = (5**0.5 - 1) / 2


def ever_longer(data: Data, initial: str, samples: int) -> Iterator[tuple[Data, str]]:
    """The one schedule from coarse to fine: an `excerpt`, longer ones, and last the whole.

    A part in which an output varies much less than in the whole has missed something slow.
    """
    while _SAVING * samples < sum(data.lengths):
        part, mode = excerpt(data, samples, initial)
        some, whole = (_energy(one.experiments)[:, data.nu :].mean(axis=0) for one in (part, data))
        if (some >= _DULL * whole).all():
            yield part, mode
        samples *= _GROWTH
    yield data, initial


def excerpt(data: Data, samples: int, initial: str) -> tuple[Data, str]:
    """About `samples` samples of `data`, without a copy, and how their stretches start.

    They are the heads of four experiments or more, evenly chosen, or one whole period.
    Where heads hardly vary or are mostly missing, later stretches take their place.
    """
    if sum(map(len, data)) <= _SLACK * samples:
        return data, initial
    size = max(samples // min(1 if initial == "periodic" else 4, len(data)), 1)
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


def _dullness(stretches: Sequence[Experiment]) -> Array:
    """Zero where every channel is observed and varies about as much as it does elsewhere."""
    energy = _energy(stretches)
    shortfall = np.log(_DULL * energy.mean(axis=0)) - np.log(energy)
    return np.asarray(np.maximum(shortfall, 0).sum(axis=1))


def _energy(stretches: Sequence[Experiment]) -> Array:
    """(stretch, channel of u or y): the sum of squares about the mean, at evenly spread samples."""
    rows = [(_PROBES * len(e)).astype(int) for e in stretches]
    x = np.array([np.hstack([e.u[k], e.y[k]]) for e, k in zip(stretches, rows, strict=True)])
    seen = ~np.isnan(x)
    mean = x.sum(axis=1, where=seen, keepdims=True) / np.maximum(seen.sum(axis=1)[:, None], 1)
    return np.asarray(((x - mean) ** 2).sum(axis=1, where=seen) + 1e-300)
