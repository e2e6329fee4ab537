"""Records like those that engineers bring, made without lpem."""

import numpy as np
from scipy.signal import lfilter


def noise(size, samples, seed=0):
    return size * np.random.default_rng([seed, 1]).standard_normal(samples)


def binary(count, hold, seed=0):
    """A signal of ±1 that may switch every `hold` samples."""
    return np.repeat(np.random.default_rng([seed, 2]).choice([-1.0, 1.0], count), hold)


def lag(u, tau, gain=1.0, delay=1):
    """A first-order plant that starts at rest at u[0], as a deviation from its level there."""
    pole = np.exp(-1 / tau)
    return lfilter([0] * delay + [gain * (1 - pole)], [1, -pole], u - u[0])


def modal(poles, u):
    """A sum of modes of unit static gain, which is exact at any sampling rate."""
    return sum(lfilter([0, 1 - p], [1, -p], u) for p in poles).real


def closed_loop(pole, c=0.0, samples=2000, seed=0):
    """(u, y, e) of (1 − pole q⁻¹) y = 0.2 q⁻¹ u + (1 + c q⁻¹) e, with u = r − 3 y."""
    r, e, loop = binary(samples // 25, 25, seed), noise(0.03, samples, seed), [1, 0.6 - pole]
    y = lfilter([0, 0.2], loop, r) + lfilter([1, c], loop, e)
    return r - 3 * y, y, e


def static_gain(result):
    return result.model.G.num.sum() / result.model.G.den.sum()
