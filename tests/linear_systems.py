"""Random stable linear systems, and records of them made with `lfilter`."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter


class Case(NamedTuple):
    """y = b/f u + c/d e, with b after one sample of delay."""

    u: np.ndarray
    y: np.ndarray
    b: np.ndarray
    f: np.ndarray
    c: np.ndarray
    d: np.ndarray

    def errors(self):
        return lfilter(self.d, self.c, self.y - lfilter(self.b, self.f, self.u))


def stable_polynomial(rng, order, low=0.3, high=0.97, widest=np.pi):
    pairs = rng.binomial(order // 2, 0.75)
    upper = rng.uniform(low, high, pairs) * np.exp(1j * rng.uniform(0, widest, pairs))
    real = rng.uniform(low, high, order - 2 * pairs)
    if widest == np.pi:
        real *= rng.choice([-1, 1], len(real))
    return np.atleast_1d(np.poly([*upper, *upper.conj(), *real]).real)


def random_case(kind, order, seed, samples=2000, noise=0.3, input_pole=0.0, **poles):
    rng = np.random.default_rng([order, seed])
    b, f = np.append(0, rng.standard_normal(order)), stable_polynomial(rng, order, **poles)
    c = np.ones(1) if kind in ("arx", "oe") else stable_polynomial(rng, order, 0.1, 0.9)
    d = {"oe": np.ones(1), "bj": stable_polynomial(rng, order)}.get(kind, f)
    u = lfilter([1], [1, -input_pole], rng.standard_normal(samples))
    x, v = lfilter(b, f, u), lfilter(c, d, rng.standard_normal(samples))
    return Case(u, x + noise * x.std() / v.std() * v, b, f, c, d)
