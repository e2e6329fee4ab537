"""Numerical derivatives whose steps are found from the function, not from the size of x.

A step in proportion to x fails for a coefficient near zero, whose effect drowns in rounding, and
for a location far from the origin, where it jumps over the feature. So each step is judged by the
three values it yields, and changed until rounding and truncation are both small.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lpem.signals import Array

_EPS = float(np.finfo(float).eps)
_FIRST_STEP = _EPS ** (1 / 3)
_GOOD_ENOUGH = 2e-9
_TRIES = 8


class _Difference(NamedTuple):
    slope: Array
    step: float
    #: The estimated relative error of `slope`, and the factor on `step` that should lower it.
    error: float
    factor: float


def jacobian(
    fn: Callable[[Array], Array],
    x: Array,
    lower: Array | None = None,
    upper: Array | None = None,
    *,
    value: Array | None = None,
    steps: Array | None = None,
) -> Array:
    """∂fn/∂x to about nine digits, with shape `fn(x).shape + x.shape`.

    It usually takes two calls of `fn` for each entry of x. `fn` is never called outside the bounds,
    and returns NaN where it is not defined; the difference is then one-sided. A column is NaN if
    neither side is defined.

    Parameters
    ----------
    value : array, optional
        `fn(x)`, if it is known.
    steps : array, optional
        The steps to try first, zero for the default. It is overwritten with those that were used,
        which saves the search in a later call at a nearby x.

    Examples
    --------
    >>> t = np.array([1e6, 2e6])
    >>> jacobian(lambda x: 1 + x[0] * t, np.array([1e-30])).round(1)
    array([[1000000.],
           [2000000.]])
    """
    value = np.array(fn(x) if value is None else value, dtype=float)
    columns = np.empty((len(x), *value.shape))
    for i, centre in enumerate(x.tolist()):

        def along(entry: float, i: int = i) -> Array:
            moved = x.copy()
            moved[i] = entry
            return fn(moved)

        low = -math.inf if lower is None else lower[i]
        high = math.inf if upper is None else upper[i]
        step = (0.0 if steps is None else steps[i]) or _FIRST_STEP * (abs(centre) or 1.0)
        with np.errstate(all="ignore"):
            best = _search(along, centre, value, float(step), low, high)
        columns[i] = best.slope
        if steps is not None:
            steps[i] = best.step if best.error < 1 else 0.0
    return np.moveaxis(columns, 0, -1)


def _search(
    fn: Callable[[float], Array], x: float, value: Array, step: float, low: float, high: float
) -> _Difference:
    best = last = _difference(fn, x, value, step, low, high)
    factor, turned = best.factor, False
    for _ in range(_TRIES):
        if best.error < _GOOD_ENOUGH or 0.3 < factor < 3:
            break
        before, last = last, _difference(fn, x, value, last.step * factor, low, high)
        if last.step == before.step:
            break
        if last.error < best.error:
            best, factor = last, 30.0 if turned else last.factor
        elif best.error >= 1:
            # No step has worked yet: go on, more finely once the range has been crossed.
            crossed = (last.factor < 1) != (factor < 1)
            factor = factor**-0.5 if crossed else last.factor
        elif factor < 1:
            # What looked like curvature was noise in fn, which a longer step averages out.
            last, factor, turned = best, 30.0, True
        elif factor > 30:
            last, factor = best, math.sqrt(factor)
        else:
            break
    return best


def _difference(
    fn: Callable[[float], Array], x: float, value: Array, step: float, low: float, high: float
) -> _Difference:
    """The slope at x of the parabola through x and two neighbours."""
    step = min(max(step, 4 * _EPS * abs(x), 1e-300), (high - low) / 4)
    rises: dict[int, Array] = {}

    def defined(k: int) -> bool:
        if k not in rises:
            rises[k] = fn(x + k * step) - value if low <= x + k * step <= high else np.array(np.nan)
        return bool(np.isfinite(rises[k]).all())

    pair = next((ks for ks in ((1, -1), (1, 2), (-1, -2)) if all(map(defined, ks))), None)
    if pair is None:
        return _Difference(np.full(value.shape, np.nan), step, math.inf, 1e-3)
    a, b = ((x + k * step) - x for k in pair)  # the offsets that floating point really took
    first, second = rises[pair[0]] / a, rises[pair[1]] / b
    bend = (first - second) * (a / (a - b))
    slope = first - bend
    size, curved = _largest(slope), _largest(bend)
    if size == 0:
        # Either the step jumped over everything, or it was too short to change anything.
        longest = 1e-2 * max(abs(x), 1.0) if x else 1e12
        factor = 1e-3 if curved else max(1.0, min(longest / step, max(1e4, _FIRST_STEP / step)))
        return _Difference(slope, step, math.inf, factor)
    rounding = _EPS * (_largest(value) / size / step + 1)
    if rounding > 1e-3:  # then the curvature is rounding too
        return _Difference(slope, step, rounding, 1e4)
    if curved > 0.3 * size:  # far from a parabola, so the error is unknown
        return _Difference(slope, step, 1.0, 1e-3)
    truncation = (curved / size) ** 2
    factor = (rounding / (2 * truncation + 1e-300)) ** (1 / 3)
    return _Difference(slope, step, rounding + truncation, min(factor, 1e4))


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0.0))
