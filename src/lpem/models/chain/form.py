"""Which O(N) form of Σ a chain uses: the cheapest one that is accurate enough.

Mehler's formula gives cov(f(xᵢ), f(xⱼ)) = Σₖ gₖ(i) gₖ(j) ρᵢⱼᵏ. Terms up to `exact` are carried by
lifted states, exact at every lag. Terms up to `degree` are kept for `band` lags. The rest of the
variance is added as white noise. An error in Σ is judged against the lowest point of the spectrum,
since that is what the innovations feel.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpem.data.signals import Array

MAX_DEGREE = 48
#: Lifting a polynomial whole is taken without further thought up to this many states.
FEW_STATES = 9
_MAX_STATES = 400
#: What it costs to keep any value waiting, in multiplications: without derivatives, and with them.
_WINDOW = (500, 100)


class Form(NamedTuple):
    exact: int
    band: int
    degree: int
    #: Columns of f's table: the mean, `degree` terms and, unless f is a polynomial, the rest.
    columns: int
    monomials: NDArray[np.intc]
    shares: Array


class Channel(NamedTuple):
    """What the choice needs to know of one noisy signal."""

    #: The mean square of each Hermite coefficient from the first on, then the remaining variance.
    energy: Array
    #: w's autocorrelation at lags 0, 1, ... until it has died out.
    correlation: Array
    #: v's spectrum as seen before G2, at the frequencies of `rfft(·, 2 len(correlation))`.
    floor: Array


@cache
def make_form(order: int, exact: int, band: int, degree: int, rest: bool) -> Form:
    """The form, with the tables of the monomials in `order` states up to the degree `exact`."""
    by_degree = [list(combinations_with_replacement(range(order), k)) for k in range(exact + 1)]
    monomials = [m for group in by_degree for m in group]
    index = {m: i for i, m in enumerate(monomials)}
    table = [
        *np.cumsum([0, *map(len, by_degree)]),
        *(index[m[:-1]] for m in monomials),
        *(m[-1] if m else 0 for m in monomials),
        *(index.get(tuple(sorted((*m, i))), 0) for m in monomials for i in range(order)),
    ]
    shares = [
        math.prod(map(math.factorial, Counter(m).values())) / math.factorial(len(m))
        for m in monomials
    ]
    columns = degree + 1 + rest
    return Form(exact, band, degree, columns, np.array(table, np.intc), np.array(shares))


def covers(held: Form, needed: Form) -> bool:
    """Whether `held` is about as accurate as `needed`; the choice has that much to spare."""
    reach = (held.exact + 1) * (held.band + 1) if held.exact < held.degree else np.inf
    wanted = (needed.exact + 1) * (needed.band + 1) if needed.exact < needed.degree else np.inf
    enough = reach >= 0.8 * wanted or held.exact >= needed.degree
    return enough and held.degree >= 0.75 * needed.degree


def lifted_states(order: int, exact: int) -> int:
    return math.comb(order + exact, exact) - 1


def cost(order: int, channels: int, others: int, exact: int, band: int, degree: int) -> float:
    """Multiplications in one step, with `others` rows for the outputs, G2 and v."""
    moving = channels * (lifted_states(order, exact) + (band > 0)) + others
    waiting = channels * max(band - 1, 0)
    if moving + waiting > _MAX_STATES:
        return math.inf
    blocks = sum(math.comb(order + k - 1, k) ** 2 for k in range(1, exact + 1))
    nonzeros = channels * (blocks + lifted_states(order, exact) + 3 * (band > 0)) + 3 * others
    entries = channels * (band + 1) * (degree - exact)
    products = (1.5 * moving + waiting) * (nonzeros + moving) + waiting**2 / 2
    return products + 3 * entries + 8 * channels * degree


def choose(
    channels: Sequence[Channel],
    order: int,
    others: int,
    tolerance: float,
    budget: float,
    lanes: bool,
) -> tuple[int, int, int]:
    """(exact, band, degree) for a relative error of `tolerance` in the spectrum.

    The tolerance is relaxed until the `cost` is within the `budget`. `lanes` says whether the form
    will run with derivatives.
    """
    tails = [_errors(channel) for channel in channels]
    while True:
        bands = np.maximum.reduce([np.add.reduce(tail > tolerance, 1) for tail in tails]).tolist()
        degree = min(sum(map(bool, bands)), len(bands) - 1)
        options = []
        for exact in range(degree + 1):
            band = bands[exact] if exact < degree else 0
            price = cost(order, len(channels), others, exact, band, degree)
            options.append((price + _WINDOW[lanes] * (band > 1), exact, band))
        price, exact, band = min(options)
        if price <= budget or degree == 0:
            return exact, band, degree
        tolerance *= 2


def _errors(channel: Channel) -> Array:
    """At [K, b], the relative error without the terms beyond K at the lags beyond b."""
    energy, correlation, floor = channel
    terms = energy[:, None] * correlation[None].repeat(len(energy), 0).cumprod(0)
    beyond = terms[::-1].cumsum(0)[::-1]
    spectrum = 2 * np.fft.rfft(beyond[0], 2 * len(correlation)).real - beyond[0, 0]
    lowest = max((np.maximum(spectrum, 0) + floor).min(), 1e-12 * beyond[0, 0], 1e-300)
    return np.sqrt(2 * ((beyond[:, :0:-1] / lowest) ** 2).cumsum(1)[:, ::-1])
