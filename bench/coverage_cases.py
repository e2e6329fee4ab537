"""Simulated systems with known parameters, for measuring coverage, accuracy and test levels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import lpem
from lpem import TF, Noise, Param, Polynomial, Sigmoid, Wiener, WienerHammerstein


class Case(NamedTuple):
    """`model` holds the true values, which also start each fit."""

    model: object
    #: (rng, u) → y, if the data do not come from `model` itself.
    source: Callable | None = None
    #: The estimators to compare; "auto" is last.
    methods: tuple[str, ...] = ("oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem", "auto")

    def record(self, seed, samples=2000):
        rng = np.random.default_rng(seed)
        u = rng.standard_normal(samples)
        return u, self.source(rng, u) if self.source else self.model.simulate(u, rng=rng)

    def fit(self, u, y, method="auto"):
        return lpem.fit(self.model, u, y, method=method, initial="zero")


def square_law():
    """The paper's first example."""
    G = TF([0, 1], [1, -Param("theta", 0.7, bounds=(0, 1))])
    w = Noise(1.0, G, initial="zero")
    return Wiener(G, Polynomial([0, 0, 1]), w=w, v=Noise(0.1), offset=0)


def wiener_hammerstein(w, v):
    """The fixed coefficients leave no gain free, so every estimate has a true value to meet."""
    G1 = TF([0.5, Param("G1.b1", 0.3)], [1, Param("G1.a1", -0.6)])
    G2 = TF([0.4, Param("G2.b1", 0.1)], [1, Param("G2.a1", -0.5)])
    f = Sigmoid(Param("f.L", 2.0), Param("f.k", 3.0), Param("f.x0", 0.2))
    return WienerHammerstein(G1, f, G2, w=w, v=v, offset=Param("offset", 0.3))


KNOWN_W = Noise(0.1, TF([1], [1, -0.5]))
FREE_W = Noise(Param("w.var", 0.1), TF([1], [1, Param("w.d1", -0.5)]))
WHITE_V = Noise(Param("v.var", 0.01))
COLOURED_V = Noise(Param("v.var", 0.01), TF([1], [1, Param("v.d1", -0.7)]))


def _laplace(rng, u):
    quiet = wiener_hammerstein(KNOWN_W, None).simulate(u, rng=rng)
    return quiet + rng.laplace(scale=np.sqrt(0.01 / 2), size=len(u))


def _resonant(rng, u):
    """Process noise with a resonance that the first-order model cannot follow."""
    w = Noise(0.02, TF([1], [1, -1.5, 0.8]))
    return wiener_hammerstein(w, Noise(0.01)).simulate(u, rng=rng)


CASES = {
    "square law": Case(square_law()),
    "WH, coloured v": Case(wiener_hammerstein(KNOWN_W, COLOURED_V)),
    "WH, Laplace v": Case(wiener_hammerstein(KNOWN_W, WHITE_V), _laplace),
    # The mean can hardly tell the slope of f from the variance of w, so the OE methods sit out.
    "WH, w unknown": Case(wiener_hammerstein(FREE_W, WHITE_V), None, ("ol-wqpem", "auto")),
    "WH, w wrong": Case(wiener_hammerstein(FREE_W, WHITE_V), _resonant, ("ol-wqpem", "auto")),
}


def _second_order(rng, u):
    """G1 has two more zeros than the model's."""
    echoed = np.convolve(u, [1, 0, 0.3])[: len(u)]
    return wiener_hammerstein(KNOWN_W, WHITE_V).simulate(echoed, rng=rng)


WRONG_MODELS = {
    "order too low": Case(wiener_hammerstein(KNOWN_W, WHITE_V), _second_order),
    "w ignored": Case(wiener_hammerstein(None, COLOURED_V), _laplace),
}
