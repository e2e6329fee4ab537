"""The model of the paper's §8.1, y = x² + v with x[t+1] = θ x[t] + u[t] + w[t], in every form."""

import numpy as np
from scipy.signal import lfilter

import lpem
from lpem import Param

THETA = Param("theta", 0.5, bounds=(0, 0.99))


def mean(u, p):
    theta = p["theta"]
    return lfilter([0, 1], [1, -theta], u) ** 2 + lfilter([0, 1], [1, -(theta**2)], np.ones(len(u)))


def cov(u, p):
    theta, t = p["theta"], np.arange(len(u))
    m, var = lfilter([0, 1], [1, -theta], u), (1 - theta ** (2 * t)) / (1 - theta**2)
    r = (theta**t)[abs(t[:, None] - t)] * np.minimum.outer(var, var)
    return 4 * np.outer(m, m) * r + 2 * r**2 + 0.1 * np.eye(len(u))


def f(x, u, p):
    return p["theta"] * x + u


def g(x, u, p):
    return x**2


def fn(u, p, rng, size):
    w, v = rng.standard_normal((2, size, len(u)))
    return lfilter([0, 1], [1, -p["theta"]], u + w) ** 2 + np.sqrt(0.1) * v


def blocks():
    G = lpem.TF([0, 1], [1, -THETA])
    w, v = lpem.Noise(1.0, G, initial="zero"), lpem.Noise(0.1)
    return lpem.Wiener(G, lpem.Polynomial([0, 0, 1]), w=w, v=v, offset=0)


def moments():
    return lpem.Moments(mean, cov, params=[THETA])


def state_space(**options):
    return lpem.StateSpace(f, g, 1.0, 0.1, params=[THETA], **options)


def simulator(**options):
    return lpem.Simulator(fn, params=[THETA], **options)


def record(samples, seed=0):
    rng = np.random.default_rng(seed)
    u = rng.standard_normal(samples)
    return u, fn(u, {"theta": 0.7}, rng, 1)[0]
