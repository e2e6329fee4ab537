"""A problem about its operating point."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lpem.blocks.param import has_param
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.moves import Move, moved, moved_values
from lpem.signals import Array, Data, Experiment

_KEEPS = ((), ("s",), ("z",), ("z", "s"))


class Centred(NamedTuple):
    """A problem about its operating point. `restore` takes a model of it back."""

    model: Model
    data: Data
    restore: Callable[[Model], Model]


def centred(model: Model, data: Data, initial: str) -> Centred:
    """The same problem with the means of u and y taken out, as far as free parameters absorb them.

    A large mean of u ties every filter coefficient to the offset through the static gain, which
    bends the valley that a search must follow.
    """
    same = Centred(model, data, lambda fitted: fitted)
    if not isinstance(model, Chain) or not has_param(model.links.offset):
        return same
    u_mean = levels([e.u for e in data]) if initial != "zero" else np.zeros(data.nu)
    y_mean = levels([e.y for e in data])
    attempts = [(u_mean, keep) for keep in _KEEPS] if u_mean.any() else []
    attempts += [(0 * u_mean, ())] if y_mean.any() else []
    for level, keep in attempts:
        there, back = (
            Move({}, {"u": dict(enumerate(k * level)), "y": dict(enumerate(k * y_mean))}, keep)
            for k in (-1, 1)
        )
        if _holds_everywhere(model, there, initial) and (result := moved(model, there, initial)):
            lost = np.isnan(result.parameters.values) & ~np.isnan(model.parameters.values)
            if not lost.any():
                shifted = tuple(Experiment(e.u - level, e.y - y_mean) for e in data)
                return Centred(result, Data(shifted, data.listed), partial(_back, back, initial))
    return same


def _back(move: Move, initial: str, model: Model) -> Model:
    result = moved(model, move, initial) if isinstance(model, Chain) else None
    if result is None:
        raise ValueError("the fitted model integrates its input, so u has no operating point")
    return result


def levels(signals: list[Array]) -> Array:
    """The mean of each channel where it is large beside the spread, else zero."""
    thinned = np.concatenate([x[:: len(x) // 1024 | 1] for x in signals])
    # The usual case, and a cheap one: all of the sums are far too small.
    sums, squares = np.ones(len(thinned)).dot(thinned), np.einsum("ij,ij->j", thinned, thinned)
    if all((6 * sums * sums < len(thinned) * squares).tolist()):
        return np.zeros(len(sums))
    seen = ~np.isnan(thinned)
    count = np.maximum(seen.sum(axis=0), 1)
    mean = np.where(seen, thinned, 0.0).sum(axis=0) / count
    spread = (np.where(seen, thinned - mean, 0.0) ** 2).sum(axis=0) / count
    return np.where(4 * mean * mean > spread, mean, 0.0)


def _holds_everywhere(model: Chain, move: Move, initial: str) -> bool:
    """Whether `move` exists at a θ with nothing special about it, and moves no bounded value."""
    p = model.parameters
    theta = np.where(np.isnan(p.values), 0.01 * np.sqrt(np.arange(1, len(p) + 1)), p.values)
    theta = np.clip(np.where(theta == 0, 1e-3, theta), p.lower, p.upper)
    try:
        values = moved_values(model.valued(p.mapping(theta)), move, initial)
    except ValueError:  # the stand-in values contradict given ones
        return False
    bounded = np.flatnonzero(np.isfinite(p.lower) | np.isfinite(p.upper))
    return values is not None and all(values[p.names[i]] == theta[i] for i in bounded)
