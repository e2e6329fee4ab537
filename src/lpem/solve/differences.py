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
from scipy.linalg.blas import daxpy, dnrm2

from lpem.data.signals import Array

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
    out: Array | None = None,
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
    out : array, optional
        Contiguous room for the result, with one row for each entry of x.

    Examples
    --------
    >>> t = np.array([1e6, 2e6])
    >>> jacobian(lambda x: 1 + x[0] * t, np.array([1e-30])).round(1)
    array([[1000000.],
           [2000000.]])
    """
    value = np.array(fn(x) if value is None else value, dtype=float)
    columns = np.empty((len(x), value.size)) if out is None else out
    lows = [-math.inf] * len(x) if lower is None else lower.tolist()
    highs = [math.inf] * len(x) if upper is None else upper.tolist()
    with np.errstate(all="ignore"):
        point = _Point(fn, x, value.ravel(), lows, highs)
        for i, (centre, column) in enumerate(zip(x.tolist(), columns, strict=True)):
            step = (0.0 if steps is None else steps.item(i)) or _FIRST_STEP * (abs(centre) or 1.0)
            best = _search(point, i, step, column)
            if best.slope is not column:
                column[:] = best.slope
            if steps is not None:
                steps[i] = best.step if best.error < 1 else 0.0
    return columns.T.reshape(*value.shape, len(x))


class _Point:
    """fn around x. Long arrays are worked on in place, since fresh memory costs more than fn."""

    def __init__(
        self,
        fn: Callable[[Array], Array],
        x: Array,
        value: Array,
        lows: list[float],
        highs: list[float],
    ) -> None:
        self.fn, self.x, self.value, self.lows, self.highs = fn, x, value, lows, highs
        self.size, self.scratch = _length(value), np.empty(len(value))

    def difference(self, i: int, step: float, slope: Array) -> _Difference:
        """The `slope` along entry i of the parabola through x and two neighbours."""
        x, other = self.x.item(i), self.scratch
        step = min(max(step, 4 * _EPS * abs(x), 1e-300), (self.highs[i] - self.lows[i]) / 4)
        if a := self._rise(i, step, slope):
            b = self._rise(i, -step, other) or self._rise(i, 2 * step, other)
        else:
            b = (a := self._rise(i, -step, slope)) and self._rise(i, -2 * step, other)
        if not b or a == b:
            slope[:] = np.nan
            return _Difference(slope, step, math.inf, 1e-3)
        # With the secants s = rise / offset, the bend is (s_a − s_b) a / (a − b), and the slope
        # is s_a less the bend.
        share = b / (a - b) * (a / b) ** 2
        if len(slope):
            daxpy(slope, other, a=-b / a)
            daxpy(other, slope, a=share)
            slope /= a
        size, curved = _length(slope), _length(other) * abs(share / a)
        if size == 0:
            # Either the step jumped over everything, or it was too short to change anything.
            longest = 1e-2 * max(abs(x), 1.0) if x else 1e12
            factor = 1e-3 if curved else max(1.0, min(longest / step, max(1e4, _FIRST_STEP / step)))
            if factor < 3 and not curved and 100 * _EPS * self.size > step:
                factor = _FIRST_STEP * self.size / step  # a constant that fn's size would drown
            return _Difference(slope, step, math.inf, factor)
        rounding = _EPS * (self.size / size / step + 1)
        if rounding > 1e-3:  # then the curvature is rounding too
            return _Difference(slope, step, rounding, 1e4)
        if curved > 0.3 * size:  # far from a parabola, so the error is unknown
            return _Difference(slope, step, 1.0, 1e-3)
        truncation = (curved / size) ** 2
        factor = (rounding / (2 * truncation + 1e-300)) ** (1 / 3)
        return _Difference(slope, step, rounding + truncation, min(factor, 1e4))

    def _rise(self, i: int, offset: float, rise: Array) -> float:
        """Fill in the `rise` of fn. Returns the offset after rounding; 0 where fn is undefined."""
        moved, x = self.x.copy(), self.x.item(i)
        moved[i] = entry = x + offset
        if not self.lows[i] <= entry <= self.highs[i]:
            return 0.0
        np.subtract(self.fn(moved).ravel(), self.value, out=rise)
        return entry - x if math.isfinite(_length(rise)) else 0.0


def _search(point: _Point, i: int, step: float, room: Array) -> _Difference:
    best = last = point.difference(i, step, room)
    factor, turned = best.factor, False
    for _ in range(_TRIES):
        if best.error < _GOOD_ENOUGH or 0.3 < factor < 3:
            break
        before, last = last, point.difference(i, last.step * factor, np.empty_like(room))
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


def _length(values: Array) -> float:
    square = values.dot(values)
    return math.sqrt(square) if 1e-280 < square < 1e280 or not len(values) else dnrm2(values)
