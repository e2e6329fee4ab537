"""Which values of a user's function take up a change of its input's or its output's scale.

If gain · f(x; c) = f(scale · x; c′) with c′ = c · gainᵖ · scale^q, then differentiating gives
log(gain) f − log(scale) x f′ = Σ log(c′/c) c ∂f/∂c, which is linear in the unknown logarithms.
The answer counts only if the finite identity then holds over fourteen decades of x.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations

import numpy as np

from lpem.data.signals import Array

_HALF = np.logspace(-7, 7, 421)
_PROBES = np.concatenate([-_HALF, _HALF])
_STEP = 1e-5
_POWERS = np.array([(p, q) for p in (0, 1, -1) for q in (0, 1, -1, 2, -2, 3, -3)])


def rescaled(
    f: Callable[[Array, Array], Array], c: Array, free: list[int], scale: float, gain: float
) -> Array | None:
    """c′, which differs from `c` only at the indices `free`, or None if there is none."""
    try:
        with np.errstate(all="ignore"):
            wanted, sized = gain * f(_PROBES, c), c.copy()
            sized[free] *= np.exp(_logarithms(f, c, free, np.log(np.abs([gain, scale]))))
            flips = min(len(free), 3) if min(scale, gain) < 0 else 0
            for flipped in (k for n in range(flips + 1) for k in combinations(free[:8], n)):
                trial = sized.copy()
                trial[list(flipped)] *= -1
                if _equal(f(scale * _PROBES, trial), wanted):
                    return trial
    except (ArithmeticError, LookupError, ValueError):  # the probes lie outside f's domain
        pass
    return None


def _logarithms(
    f: Callable[[Array, Array], Array], c: Array, free: list[int], logs: Array
) -> Array:
    x = _PROBES[::6]
    changes = [f(x * (1 + _STEP), c) - f(x * (1 - _STEP), c)]
    changes += [f(x, c + h) - f(x, c - h) for h in _STEP * np.diag(c)[free]]
    rows = np.column_stack([f(x, c), np.transpose(changes) / (2 * _STEP)])
    rows /= np.abs(rows).max(axis=1, keepdims=True)
    rows = rows[np.isfinite(rows).all(axis=1)]
    found = np.linalg.lstsq(rows[:, 2:], rows[:, :2] @ (logs * [1, -1]), rcond=1e-8)[0]
    # Whole powers are the rule, and taking them exactly removes the differences' error.
    whole = _POWERS @ logs
    nearest = whole[np.abs(found[:, None] - whole).argmin(axis=1)]
    return np.where(np.abs(found - nearest) <= 1e-4 * np.abs(logs).max(), nearest, found)


def _equal(found: Array, wanted: Array) -> bool:
    finite = np.isfinite(wanted)
    if not finite.any() or np.isnan(found[np.isnan(wanted)]).sum() < np.isnan(wanted).sum():
        return False
    # Cancellation inside f leaves an error that follows its typical size, not its value.
    floor = 1e-13 * np.median(np.abs(wanted[finite]))
    return bool(np.allclose(found[finite], wanted[finite], rtol=1e-8, atol=floor))
