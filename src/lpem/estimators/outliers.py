"""Gross outliers: a few samples that lie apart from all others, and that no model explains.

Heavy tails thin out gradually, so outliers are known by the gap below them and not by their size.
"""

from __future__ import annotations

import numpy as np
from scipy.ndimage import median_filter

from lpem.data.signals import Array, Data, Experiment, Mask, channel_name

_MOST = 0.1  # of the samples
_GAP = 3.0  # the least ratio of the smallest outlier to the largest of the others
_FAR = 7.0  # the least ratio of an outlier to the size that nine samples in ten stay within
_CODE = 20.0  # `_GAP` for an input
_SAMPLED = 256


def suspects(data: Data) -> Mask | None:
    """Outputs far outside the range of all others, which would wreck a first fit; None if none is.

    An input that is quiet but for a few samples can cause such outputs; then only a model tells.
    """
    y = data.joined("y")
    found = _apart(_from_the_middle(y), 0.0)
    if found is None or _apart(_from_the_middle(data.joined("u")), 0.0, 1.0) is not None:
        return None
    return found


def refuse_codes_in_the_input(data: Data) -> None:
    """Raise ValueError for inputs far beyond all others that y does not feel, as it would a pulse.

    Unlike an output, an input cannot be left out.
    """
    u = data.joined("u")
    sizes = _from_the_middle(u)
    if sizes is None or (found := _apart(sizes, 0.0, _CODE)) is None:
        return
    y = data.joined("y")[~found.any(axis=1)]
    ranges = [
        np.fmax.reduce(part) - np.fmin.reduce(part) for part in np.array_split(y, 8) if len(part)
    ]
    unfelt = np.fmax.reduce(y) - np.fmin.reduce(y) < _FAR / 2 * np.median(ranges, axis=0)
    if unfelt.all() and len(np.unique(u[found])) <= 2:
        index = next(i for i, own in enumerate(data.split(found)) if own.any())
        t, channel = np.argwhere(data.split(found)[index])[0]
        where = f"sample {t}" + f" of experiment {index}" * (len(data) > 1)
        raise ValueError(
            f"{channel_name('u', channel, data.nu)} is {data.experiments[index].u[t, channel]:g} "
            f"at {where}, far beyond its other values, and y shows no response "
            f"({np.count_nonzero(found)} such samples). If that is an overload code, put in the "
            "true input or split the record there"
        )


def outliers(data: Data, errors: Array) -> Mask | None:
    """(samples, ny) for the experiments end to end, given y − ŷ; None if there is none."""
    found = _apart(np.abs(errors), 1e-6 * data.size / max(data.observed, 1) ** 0.5)
    if found is None:
        return None
    # Where y only steps a sample before or after the model does, it is the model that errs.
    y = data.joined("y")
    usual = np.where(found | np.isnan(y), np.nan, y)
    outside = np.maximum(y - np.nanmax(usual, axis=0), np.nanmin(usual, axis=0) - y)
    spike = np.abs(y - median_filter(np.where(np.isnan(y), y - errors, y), (5, 1), mode="mirror"))
    found &= np.fmax(spike, outside) > np.abs(errors) / 2
    return found if found.any() else None


def is_free_of_them(errors: Array) -> bool:
    """Whether none of these errors lies apart from the others."""
    return _apart(np.abs(errors), 1e-300) is None


def without(data: Data, hidden: Mask | None) -> Data:
    """With those outputs missing."""
    if hidden is None:
        return data
    parts = zip(data, data.split(hidden), strict=True)
    return Data(
        tuple(Experiment(e.u, np.where(m, np.nan, e.y)) if m.any() else e for e, m in parts),
        data.listed,
    )


def _from_the_middle(x: Array) -> Array | None:
    """|x − its median|; None if it is plain without a pass that nothing lies apart."""
    sample = np.sort(x[:: len(x) // _SAMPLED | 1], axis=0)
    low, high = sample[[len(sample) // 20, -1 - len(sample) // 20]]
    ranges = [np.fmax.reduce(column) - np.fmin.reduce(column) for column in x.T]
    if not np.count_nonzero(~(ranges <= _FAR / 2 * (high - low))):
        return None
    return np.abs(x - np.ma.median(np.ma.masked_invalid(sample), axis=0).filled(0.0))


def _apart(sizes: Array | None, least: float, gap: float = _GAP) -> Mask | None:
    """The largest `sizes` of each column, down to the lowest wide gap. 0 and NaN do not count."""
    if sizes is None:
        return None
    found = None
    for column, x in enumerate(sizes.T):
        sample, top = np.sort(x[:: len(x) // _SAMPLED | 1]), np.fmax.reduce(x)
        if not top > least or top < _FAR * sample[int((1 - _MOST) * len(sample))] < np.inf:
            continue
        ordered = np.sort(x[x > 0] if least else x[x == x])
        tail = ordered[-1 - int(_MOST * len(ordered)) :]
        wide = (tail[1:] >= gap * tail[:-1]) & (tail[1:] > max(_FAR * tail[0], least))
        if wide.any() and (tail[0] > 0 or gap == 1):
            found = np.zeros(sizes.shape, dtype=bool) if found is None else found
            found[:, column] = x >= tail[1 + wide.argmax()]
    return found
