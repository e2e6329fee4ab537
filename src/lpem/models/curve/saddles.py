"""A search that does not stop at a saddle or on a plateau.

Gauss-Newton sees a minimum wherever the gradient vanishes. With a user's function and start that
may be a point of symmetry, or a region where an exponential has died out. So the end point is
probed along every direction in which the linearisation proves nothing.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lpem.data.signals import Array, generator
from lpem.solve.rank import column_scale, invert
from lpem.solve.solver import Linearisation, Solution, solve

_ESCAPES = 10
_MAX_CURVED = 60  # parameters; the Hessian takes p²/2 values
_SHARES = (1e-3, 1e-2, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99, 0.999, 1 - 1e-5, 1 - 1e-8, 3.0)


def solve_to_minimum(
    evaluate: Callable[..., Linearisation],
    value: Callable[[Array], float],
    start: Array,
    lower: Array,
    upper: Array,
    *,
    max_iter: int,
    samples: int,
    signal: float,
    **options: Any,
) -> Solution:
    """`solve` for a sum of squares, resumed from any lower point that the probes find.

    `value` is the criterion alone, and inf where it is not defined.
    """
    theta, used = start, 0
    for _ in range(_ESCAPES):
        found = solve(
            evaluate, theta, lower, upper,
            max_iter=max_iter - used, samples=samples, signal=signal, **options,
        )  # fmt: skip
        used += found.iterations
        found = found._replace(iterations=used)
        if used >= max_iter and not found.converged:
            limit = re.sub(r"max_iter=\d+", f"max_iter={max_iter}", found.message)
            return found._replace(message=limit)
        if found.at.value <= (1e-12 * signal) ** 2:  # nothing is below zero
            return found
        probes = [np.clip(t, lower, upper) for t in _probes(found, value, start, lower, upper)]
        values = [value(probe) for probe in probes]
        margin = 1e-9 * found.at.value + 1e-13 * signal * np.sqrt(found.at.value)
        if min(values, default=np.inf) >= found.at.value - margin:
            return _checked_for_plateau(found, evaluate, start, lower, upper)
        theta = probes[int(np.argmin(values))]
    return found._replace(converged=False, message="stopped at a saddle point or on a plateau")


def _probes(
    found: Solution, value: Callable[[Array], float], start: Array, lower: Array, upper: Array
) -> Iterator[Array]:
    theta, R = found.at.x, found.at.R
    free = (lower < theta) & (theta < upper)
    if 0 < np.count_nonzero(free) <= _MAX_CURVED:
        axes = np.eye(len(theta))[:, free] @ invert(R[:, free])[0] * np.sqrt(found.at.value)
        for down in _downward(value, theta, found.at.value, 1e-4 * axes):
            yield from (theta + sign * down * 10.0**k for sign in (1, -1) for k in range(5))
    size = np.where(theta == 0, 1.0, np.abs(theta))
    _, singular, axes = np.linalg.svd(R / column_scale(R))
    weak = axes[np.count_nonzero(singular > 1e-6) :] / column_scale(R)
    idle = np.eye(len(theta))[_idle(found, size)]
    flat = np.vstack([weak, idle])
    if not len(flat):
        return
    flat /= np.abs(flat / size).max(axis=1, keepdims=True)
    mixed = generator(0, "probes").uniform(-1, 1, (4, len(flat))) @ flat
    back = (start - theta) * idle.any(axis=0)
    for direction in (*flat[:_MAX_CURVED], *mixed, back, start - theta):
        yield from (theta + sign * share * direction for sign in (1, -1) for share in _SHARES)


def _downward(
    value: Callable[[Array], float], theta: Array, centre: float, axes: Array
) -> Iterator[Array]:
    """The direction of most negative curvature within the span of `axes`, if there is one."""
    rises = [value(theta + axis) - centre for axis in axes.T]
    hessian = np.zeros((len(rises), len(rises)))
    for i, j in zip(*np.tril_indices(len(rises)), strict=True):
        hessian[i, j] = value(theta + axes[:, i] + axes[:, j]) - centre - rises[i] - rises[j]
    if len(rises):
        curvatures, vectors = np.linalg.eigh(np.nan_to_num(hessian, posinf=0, neginf=0))
        if curvatures[0] < 0:
            yield axes @ vectors[:, 0]


def _idle(found: Solution, size: Array) -> Any:
    """The parameters that could be doubled with no visible effect."""
    return np.linalg.norm(found.at.R, axis=0) * size <= 1e-7 * np.sqrt(found.at.value)


def _checked_for_plateau(
    found: Solution,
    evaluate: Callable[..., Linearisation],
    start: Array,
    lower: Array,
    upper: Array,
) -> Solution:
    """If a direction mattered at the start and no longer does, the search has run off."""
    theta, R = found.at.x, found.at.R
    idle, blind = _idle(found, np.where(theta == 0, 1.0, np.abs(theta))), len(invert(R)[1])
    # A bound may rightly switch a term off, and with it that term's other parameters.
    held = ((theta <= lower) | (theta >= upper)).any()
    if held or not found.converged or not (idle.any() or blind):
        return found
    before = evaluate(start).R
    faded = np.linalg.norm(R, axis=0) < 1e-7 * np.linalg.norm(before, axis=0)
    lost = idle & faded & (np.abs(theta) > 1e-3 * np.abs(start))
    if lost.any() or blind > len(invert(before)[1]) or not R.any():
        message = (
            "stopped on a plateau, where a parameter has no effect or only repeats another's; "
            "try other start values"
        )
        return found._replace(converged=False, message=message)
    return found
