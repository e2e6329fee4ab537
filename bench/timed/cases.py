"""The systems that are timed, each as lpem takes it and as the baselines do, with their records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import paper_model as paper
from baselines.mean import MeanFit, Tabulated, sigmoid
from numpy.polynomial.polynomial import polyval
from scipy import LowLevelCallable, signal
from scipy.interpolate import CubicSpline

import lpem
from lpem import TF, Noise

G1, G2 = ([0.3, 0.2, 0.1], [1, -1.1, 0.5]), ([0.5, -0.2, 0.1], [1, -0.6, 0.2])
#: w is AR(1) with this pole and innovation variance; v is white.
POLE, Q, R = 0.6, 0.05, 0.002
SIGMA = np.sqrt(Q / (1 - POLE**2))
KNOTS = np.linspace(-4, 4, 8)


class Curve(NamedTuple):
    """A block with no values, the same as `f(x, *c)`, and the true c."""

    block: Any
    f: Callable
    c: Any

    def __call__(self, x):
        return self.f(x, *self.c)


def arctan(x, a):
    return np.arctan(a * x)


def spline(x, *c):
    curve, inside = CubicSpline(KNOTS, c, bc_type="natural"), np.clip(x, KNOTS[0], KNOTS[-1])
    return curve(inside) + curve(inside, 1) * (x - inside)


SIGMOID = Curve(lpem.Sigmoid(), sigmoid, [2, 2, 0.1])
SATURATION = Curve(lpem.Saturation(), np.clip, [-0.6, 0.8])
DEAD_ZONE = Curve(lpem.DeadZone(), lambda x, *ends: x - np.clip(x, *ends), [-0.3, 0.4])
CUBIC = Curve(lpem.Polynomial.free(3), lambda x, *c: polyval(x, c), [0, 1, 0.3, -0.1])
SPLINE = Curve(lpem.Spline.free(KNOTS), spline, np.tanh(KNOTS))
OWN = Curve(lpem.Function(arctan, a=lpem.Param("f.a", 1.8)), arctan, [2])


def white(shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape)


@dataclass(eq=False)
class Case:
    """y = G2 f(G1 f_in(u) + w) + v. `held` is what the baseline must hold to have one minimum."""

    f: Curve | None = SIGMOID
    held: tuple = (("c", 1),)
    G1: tuple = G1
    G2: tuple | None = None
    f_in: Curve | None = None
    delay: int = 0
    gaps: float = 0.0
    #: About how many samples each experiment has, if there are several.
    piece: int | None = None
    periodic: bool = False

    @cached_property
    def model(self):
        """With no values."""
        G, w = TF.free(len(self.G1[0]), len(self.G1[1]) - 1, self.delay), Noise.free(nd=1)
        if self.G2:
            return lpem.WienerHammerstein(G, self.f.block, TF.free(3, 2), w=w)
        if not self.f_in:
            return lpem.Wiener(G, self.f.block, w=w)
        if self.f:
            return lpem.HammersteinWiener(self.f_in.block, G, self.f.block, w=w)
        return lpem.Hammerstein(self.f_in.block, G)

    def chain(self, error=0.0):
        """The baselines' values, with gains, curves, noise and decay rates `error` off."""
        chain, scale = {}, 1 - error
        if self.f_in:
            chain["c_in"] = scale * np.array(self.f_in.c)
        for key, G in (("1", self.G1), ("2", self.G2)):
            if G:
                poles = np.roots(G[1])
                chain["b" + key] = scale * np.array(G[0])
                chain["a" + key] = np.poly(poles * np.abs(poles) ** error).real[1:]
        if self.f:
            chain |= {"c": scale * np.array(self.f.c), "sigma": scale * SIGMA}
        return chain | {"offset": 0.0}

    def values(self, error=0.0):
        """The same by lpem's names."""
        chain, both = self.chain(error), self.f and self.f_in
        blocks = {
            "G1" if self.G2 else "G": [*chain["b1"], *chain["a1"]],
            "G2": [*chain.get("b2", ()), *chain.get("a2", ())],
            "f_in" if both else "f": chain.get("c_in", ()),
            "w": [Q * (1 - error) ** 2, -POLE] if self.f else (),
        }
        if self.f:
            blocks["f_out" if both else "f"] = chain["c"]
        values = {"v.var": R, "offset": 0.0}
        for block, numbers in blocks.items():
            names = [name for name in self.model.params if name.startswith(block + ".")]
            values |= zip(names, numbers, strict=True)
        return values

    @cached_property
    def truth(self):
        return self.model.with_params(self.values())

    @cached_property
    def start(self):
        return self.model.with_params(self.values(0.1))

    @cached_property
    def mean_start(self):
        """`start` with only what the mean contains left to fit, as the baselines have it."""
        w = (Noise(lpem.Param("w.var", (0.9 * SIGMA) ** 2)),) if self.f else ()
        return self.start.with_links(w=w, v=(Noise(R),))

    @property
    def initial(self):
        return "periodic" if self.periodic else "zero"

    def record(self, n):
        return _record(self, n)

    def problem(self, u, y, chain, curve=None):
        """The baseline's criterion."""
        if self.delay:
            u = np.r_[np.zeros(self.delay), u[: -self.delay]]
        curve = curve or (self.f and Tabulated(self.f.f))
        return MeanFit(chain, u, y, curve, self.f_in and self.f_in.f, self.held, self.periodic)


@lru_cache(12)
def _record(case, n):
    count = round(n / case.piece) if case.piece else 0
    u = list(white((count, n // count))) if count else white(n)
    y = case.truth.simulate(u, rng=1, initial=case.initial)
    if case.gaps:
        y[np.random.default_rng(2).random(n) < case.gaps] = np.nan
    return u, y


_GAINS, _SIGMA = (("c", 0), ("c", 1)), ("sigma", 0)
WIENER, WH = Case(), Case(G2=G2, held=_GAINS)
PERIODIC = Case(G2=G2, held=_GAINS, periodic=True)
CHAINS = {
    "Wiener-Hammerstein": WH,
    "Hammerstein": Case(None, (("c_in", 0),), f_in=SIGMOID),
    "Hammerstein-Wiener": Case(f_in=SATURATION._replace(c=[-1, 1.2])),
    "Wiener, sigmoid": WIENER,
    "Wiener, cubic": Case(CUBIC, (*_GAINS, _SIGMA)),
    "Wiener, saturation": Case(SATURATION, ()),
    "Wiener, dead zone": Case(DEAD_ZONE, ()),
    "Wiener, spline": Case(SPLINE, (("b1", 0), ("offset", 0), _SIGMA)),
    "Wiener, own function": Case(OWN, (("c", 0),)),
}
HARD = {
    "steep sigmoid": Case(SIGMOID._replace(c=[2, 30, 0]), (("c", 1), _SIGMA)),
    "pole at 0.999": Case(G1=([0.03], [1, -0.999])),
    "order 6": Case(G1=signal.cheby1(6, 1, 0.4)),
    "delay of 200": Case(delay=200),
    "30 % gaps": Case(G2=G2, held=_GAINS, gaps=0.3),
    "experiments of 256": Case(G2=G2, held=_GAINS, piece=256),
}

#: Two Wiener systems on one input, whose process noises are correlated.
OUTPUTS = WIENER, Case(G1=G2)
TWO_OUTPUTS = lpem.Wiener(
    [[TF.free(3, 2)], [TF.free(3, 2)]], [lpem.Sigmoid()] * 2, w=Noise.free(correlated=True)
)


@lru_cache(3)
def two_outputs(n):
    w = Noise(SIGMA**2 * np.array([[1, 0.4], [0.4, 1]]))
    truth = lpem.Wiener([[TF(*G1)], [TF(*G2)]], lpem.Sigmoid(*SIGMOID.c), w=w, v=Noise(R))
    return white(n), truth.simulate(white(n), rng=1)


# Linear systems: y = B/F u + H e.
B, F, C, D = [0, 1, 0.5], [1, -1.5, 0.7], [1, 0.4, 0.2], [1, -0.9, 0.3]
NOISES = {"arx": ([1], F), "oe": ([1], [1]), "armax": (C, F), "bj": (C, D)}
ORDERS = {"arx": (2, 2), "oe": (2, 2), "armax": (2, 2, 2), "bj": (2, 2, 2, 2)}
BOX_JENKINS = lpem.Hammerstein(lpem.Polynomial([0, 1]), TF(B, F), v=Noise(0.25, TF(C, D)), offset=0)


@lru_cache(6)
def linear_record(kind, n):
    u, e = white((2, n), 0)
    return u, signal.lfilter(B, F, u) + 0.5 * signal.lfilter(*NOISES[kind], e)


def linear_start(kind):
    """(B, F, C, D), 5 % off."""
    return 0.95 * np.array([*B[1:], *F[1:], *C[1:], *D[1:]])[: sum(ORDERS[kind])]


def two_by_two(n):
    u, e = white((2, n, 2))
    return u, signal.lfilter([1], F, signal.lfilter(B, [1], u, 0) @ [[1, 0.5], [-0.3, 1]] + e, 0)


# The paper's first example: y = x² + v with x[t+1] = θ x[t] + u[t] + w[t].
_G = TF([0, 1], [1, -paper.THETA])
SQUARE_LAW = lpem.Wiener(_G, lpem.Polynomial([0, 0, 1]), w=Noise(1.0, _G), v=Noise(0.1), offset=0)
square_record = lru_cache(6)(paper.record)


def variance(u, p):
    """The diagonal of its Σ in the steady state."""
    m, var = signal.lfilter([0, 1], [1, -p["theta"]], u), 1 / (1 - p["theta"] ** 2)
    return 4 * m**2 * var + 2 * var**2 + 0.1


def band(u, p):
    """A tridiagonal Σ with that diagonal."""
    var = variance(u, p)
    return np.array([var, 0.45 * p["theta"] * np.sqrt(var * np.roll(var, -1))])


@lru_cache(1)
def compiled():
    """As a `StateSpace` whose f and g are compiled by Numba."""
    import numba

    signature = "void(" + "CPointer(float64), " * 4 + "intc, voidptr)"

    @numba.cfunc(signature)
    def f(out, x, u, p, size, user_data):
        theta, push = p[0], u[0]
        for m in range(size):
            out[m] = theta * x[m] + push

    @numba.cfunc(signature)
    def g(out, x, u, p, size, user_data):
        for m in range(size):
            out[m] = x[m] ** 2

    f, g = LowLevelCallable(f.ctypes), LowLevelCallable(g.ctypes)
    return lpem.StateSpace(f, g, 1.0, 0.1, params=[paper.THETA])
