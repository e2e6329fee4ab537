"""Simulated moments and likelihood filters, vectorised over realisations, particles or nodes."""

import numpy as np
from scipy.signal import lfilter

from baselines.covariance import search


def state_space_mean(f, g, u, p, size):
    """Of a scalar state with unit noise, from rest. The draws are the same at every p."""
    rng, x, mean = np.random.default_rng(0), np.zeros(size), np.empty(len(u))
    for begin in range(0, len(u), 512):
        states = rng.standard_normal((len(u[begin : begin + 512]), size))
        for t, w in enumerate(states):
            after = f(x, u[begin + t], p) + w
            states[t], x = x, after
        mean[begin : begin + 512] = g(states, None, p).mean(axis=1)
    return mean


def simulator_mean(fn, u, p, size):
    rng = np.random.default_rng(0)
    return sum(fn(u, p, rng, 16).sum(axis=0) for _ in range(size // 16)) / size


def mean_fit(mean, y):
    """θ by OE-QPEM."""
    return search(lambda theta: np.sum((y - mean({"theta": theta})) ** 2))


def square_law_likelihood(u, y, theta):
    """log p(y | u) by a point-mass filter on x, whose nodes resolve the narrowest peak."""
    reach = np.sqrt(y.max() + 2)
    x, step = np.linspace(-reach, reach, int(9 * reach**2), retstep=True)
    squares, var = x**2, 1 / (1 - theta**2)
    prior, total = np.exp(-squares / (2 * var)) / np.sqrt(var), 0.0
    for push, seen in zip(u, y, strict=True):
        weights = prior * np.exp(-5 * (seen - squares) ** 2)
        mass = weights.sum()
        near = weights > 1e-8 * mass
        prior = weights[near] / mass @ np.exp(-0.5 * (x - (theta * x[near, None] + push)) ** 2)
        total += np.log(mass)
    return total + len(y) * np.log(step / (2 * np.pi * np.sqrt(0.1)))


def bootstrap_likelihood(u, y, G1, f, G2, pole, q, r, particles=1024):
    """log p(y | u) of a Wiener-Hammerstein model with AR(1) w and a second-order G2."""
    rng, (b, a), total = np.random.default_rng(0), G2, 0.0
    w = rng.normal(0, np.sqrt(q / (1 - pole**2)), particles)
    first, second, comb = np.zeros(particles), np.zeros(particles), np.arange(particles)
    for x, seen in zip(lfilter(*G1, u), y, strict=True):
        z = f(x + w)
        out = b[0] * z + first
        sums = np.cumsum(np.exp((seen - out) ** 2 / (-2 * r)))
        kept = np.searchsorted(sums, (comb + rng.random()) * (sums[-1] / particles))
        first, second = (b[1] * z - a[1] * out + second)[kept], (b[2] * z - a[2] * out)[kept]
        w = pole * w[kept] + rng.normal(0, np.sqrt(q), particles)
        total += np.log(sums[-1])
    return total - len(y) * np.log(particles * np.sqrt(2 * np.pi * r))
