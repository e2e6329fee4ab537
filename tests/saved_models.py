"""One model of each kind, with the functions and the record that go with it."""

from functools import cache

import numpy as np
from scipy.signal import lfilter

import lpem
from lpem import TF, Noise, Param


def softplus(x, a):
    return np.logaddexp(0, a * x)


def gain_mean(u, p):
    return p["gain"] * u


def gain_cov(u, p):
    return p["var"] * (1 + u**2)


def step(x, u, p):
    return p["a"] * x + u


def sensor(x, u, p):
    return np.tanh(x)


def fading(u, p, rng, size):
    return p["gain"] * u * rng.exponential(size=(size, len(u))) + rng.normal(size=(size, len(u)))


def decay(x, p):
    return p["a"] * np.exp(-x / p["tau"])


FUNCTIONS = {f.__name__: f for f in (softplus, gain_mean, gain_cov, step, sensor, fading, decay)}


def models():
    """Name → a model whose parameters all have values."""
    pole = Param("pole", 0.6, bounds=(0, None))
    G, tied = TF([0, Param("b", 1.0)], [1, -pole]), TF([1 - pole], [1, -pole])
    v, w = Noise(Param("r", 0.01)), Noise(Param("q", 0.2), TF([1], [1, -0.5]), initial="zero")
    spline = lpem.Spline([-2, 0, 1, 3], [Param("c", -1.0), 0, 1, 1.5])
    sigmoid, zone = lpem.Sigmoid(2, Param("k", 1.5), 0), lpem.DeadZone(-0.3, Param("high", 0.4))
    cross = Param("r01", 0.01)
    both = Noise([[Param("r0", 0.02), cross], [cross, Param("r1", 0.03)]])
    line = lpem.Polynomial([0, 1])
    first, several = {"G.b1": 1.0, "G.a1": -0.5, "v.var": 0.1}, lpem.arx([1, 1], [[1, 0], [2, 1]])
    return {
        "wiener": lpem.Wiener(G, lpem.Polynomial([0, 1, Param("c2", 0.3)]), w=w, v=v, offset=0),
        "wiener-hammerstein": lpem.WienerHammerstein(G, sigmoid, tied, w=w, v=v, offset=0.5),
        "hammerstein": lpem.Hammerstein(spline, G, v=v).with_params(offset=1.0),
        "hammerstein-wiener": lpem.HammersteinWiener(
            zone, G, lpem.Saturation(-2, 1.5), w=None, v=v, offset=0
        ),
        "function": lpem.Wiener(G, lpem.Function(softplus, a=2), w=None, v=v, offset=0),
        "channels": lpem.Wiener(
            [[G, tied], [TF([0]), G]], [sigmoid, line], w=None, v=both, offset=0
        ),
        "arx": lpem.arx(1, 1).with_params(first),
        "armax": lpem.armax(1, 1, 1).with_params(first | {"v.c1": 0.4}),
        "oe": lpem.oe(1, 1, offset=0).with_params(first),
        "bj": lpem.bj(1, 1, 1, 1).with_params(first | {"v.c1": 0.4, "v.d1": -0.7}),
        "arx-channels": several.with_params(
            {name: 0.5 if name.endswith(("[0][0]", "[1][1]")) else 0.2 for name in several.params}
        ),
        "time-series": lpem.arx(1, 0).with_params({"G.a1": -0.5, "v.var": 0.1}),
        "moments": lpem.Moments(gain_mean, gain_cov, [Param("gain", 2.0), Param("var", 0.1)]),
        "state-space": lpem.StateSpace(
            step, sensor, 0.1, Param("r", 0.01), params=[Param("a", 0.5)], realisations=100, band=2
        ),
        "simulator": lpem.Simulator(fading, [Param("gain", 2.0)], realisations=128, band=1),
    }


def kinds():
    return [*models(), "placed-spline", "nls"]


#: What only version 2 holds: exact values about a centre, a slow filter's state, and outliers.
NEWER_KINDS = ["fast-sampling", "far-polynomial", "integrator", "outliers"]


def input_for(model, samples):
    """A fixed input that needs no random numbers; None for a time series."""
    nu = getattr(model, "nu", None)
    t = np.arange(samples)[:, None] + 1000 * np.arange(1 if nu is None else nu)
    return None if nu == 0 else (np.sin(0.37 * t) + np.sin(0.011 * t**2)).squeeze()


@cache
def fitted(kind):
    """A fit of that kind of model to its own simulation."""
    if kind == "nls":
        y = [4.0, 2.1, 0.9, 0.5]
        return lpem.nls(decay, np.arange(4), y, {"a": 1, "tau": 1}, bounds={"tau": (0, None)})
    if kind in NEWER_KINDS:
        return _newer(kind)
    truth = model = models()["hammerstein" if kind == "placed-spline" else kind]
    if kind == "placed-spline":
        model = lpem.Hammerstein(lpem.Spline.free(4), TF.free(1, 1, 1))
    u = input_for(truth, 300)
    return lpem.fit(model, u, truth.simulate(300 if u is None else u, rng=0))


def _newer(kind):
    u, e = np.random.default_rng(0).normal(size=(2, 4000))
    if kind == "fast-sampling":
        x = lfilter([0, 1e-4], np.poly([0.998 + 0.01j, 0.998 - 0.01j]), u)
        return lpem.fit(lpem.oe(2, 2), u, x + 1e-3 * e)
    if kind == "far-polynomial":
        model = lpem.Hammerstein(lpem.Polynomial.free(3), TF.free(1, 1))
        return lpem.fit(model, 30 + u, lfilter([1], [1, -0.5], u + 0.2 * u**3) + 0.1 * e)
    if kind == "integrator":
        return lpem.fit(lpem.oe(1, 1), u, 40 + lfilter([0, 0.1], [1, -1], u) + 0.1 * e)
    return lpem.fit(lpem.arx(1, 1), u, np.where(np.arange(4000) == 9, -9999, np.roll(u, 1) + e))
