"""The covariance of a sum of dependent terms, from their slowest cosine components.

Linear innovations are uncorrelated but not independent, so scores are correlated in time. The
variance of their sum is their spectrum at frequency zero, which the lowest ν cosine components
estimate with ν degrees of freedom. The estimate is never indefinite, ignores the mean of the
terms, and leaks little power from other frequencies.
"""

from __future__ import annotations

import numpy as np
from scipy import fft, special

from lpem.estimators.influence import invert
from lpem.signals import Array

#: Samples are summed into about this many blocks first, so the cost does not grow with N.
BLOCKS = 4096
# Levels at which a slope in the spectrum narrows the band, and stops it from widening.
_NARROW, _WIDEN = 0.02, 0.1
_FEWEST = 8


def block_length(samples: int, blocks: int = BLOCKS) -> int:
    """The number of samples in a block, for records of this total length."""
    return -(-samples // blocks)


def long_run(terms: Array, samples: int) -> Array:
    """F (ν × k) such that FᵀF estimates the covariance of `terms.sum(axis=0)`.

    `terms` (blocks × k) are sums over consecutive runs of `samples` samples in all; independent
    experiments may follow each other. ν is as large as the spectrum is flat.
    """
    n = len(terms)
    if n < 2:
        return np.zeros((0, terms.shape[1]))
    components = fft.dct(terms, axis=0, norm="ortho")[1:]
    nu = _bandwidth(components, samples)
    return components[:nu] * np.sqrt(n / nu)


def hotelling(terms: Array, samples: int) -> tuple[float, int, float]:
    """(T², its degrees of freedom, p-value) for a zero mean of `terms`; NaN if they are too few."""
    factor = long_run(terms, samples)
    root = invert(factor)[0]
    nu, k = len(factor), root.shape[1]
    if not 0 < k < nu:
        return np.nan, 0, np.nan
    statistic = float(np.sum((terms.sum(axis=0) @ root) ** 2))
    return statistic, k, float(special.fdtrc(k, nu - k + 1, statistic * (nu - k + 1) / (nu * k)))


def degrees_of_freedom(terms: Array, nu: int) -> Array:
    """For each column, those of a χ² that is as uncertain as its long-run variance.

    A few large terms make a variance less certain than the ν components alone would.
    """
    peak = np.abs(terms).max(axis=0, initial=0.0)
    squares = (terms / np.where(peak > 0, peak, 1.0)) ** 2
    kurtosis = (squares**2).sum(axis=0) / np.maximum(squares.sum(axis=0), 1.0) ** 2
    return 2 / (2 / max(nu, 1) + np.maximum(kurtosis - 3 / len(terms), 0.0))


def _bandwidth(components: Array, samples: int) -> int:
    """Start from 0.4 N^(2/3) components, then halve or double while the next octave agrees."""
    n, k = components.shape
    fewest = min(max(_FEWEST, 2 * k), n)
    nu = max(min(round(0.4 * samples ** (2 / 3)), n // 4), fewest)
    rows = np.ascontiguousarray(components.T)  # NumPy is slow down the columns of a narrow array
    peak = np.abs(rows).max(axis=1)
    live = rows[peak > 0] / peak[peak > 0, None]
    if not live.size or n <= fewest:
        return n
    # Principal axes too: near-collinear columns hide the combinations that matter most.
    spread, axes = np.linalg.eigh(live @ live.T)
    power = np.vstack([live, axes[:, spread > 1e-13 * spread[-1]].T @ live])
    power = np.cumsum(np.square(power, out=power), axis=1, out=power).T

    def flat(high: int, level: float) -> bool:
        """Whether each lower band, by octaves, has the power of the rest up to `high`."""
        low = high >> np.arange(1, max(int(np.log2(high / _FEWEST)), 1) + 1)[:, None]
        share = power[low[:, 0] - 1] / (power[high - 1] + 1e-300)
        tail = special.betainc(low / 2, (high - low) / 2, share)
        return bool(2 * np.minimum(tail, 1 - tail).min() * tail.size > level)

    if not flat(min(2 * nu, n), _WIDEN):
        while nu // 2 >= fewest and not flat(nu, _NARROW):
            nu //= 2
        return nu
    while nu < n and flat(min(4 * nu, n), _WIDEN):
        nu = min(2 * nu, n)
    return nu
