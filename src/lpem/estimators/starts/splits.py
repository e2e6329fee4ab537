"""Ways to share the poles and zeros of one linear system between two filters."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from lpem.signals import Array

_MAX_FACTORS = 10  # so there are at most 1024 subsets
_RADIUS, _ANGLES = 0.85, np.pi * np.arange(1, 6) / 6  # resonances whose bands meet
_NEUTRAL = 0.25  # a pole that fills a gap: mild, yet not cancelled by a zero at the origin


def factors(polynomial: Array) -> list[Array]:
    """Real factors of degree 1 and 2, those with roots nearest the unit circle first."""
    roots = np.roots(polynomial) if polynomial.any() else np.zeros(0)
    roots = roots[roots.imag >= 0]
    roots = roots[np.argsort(np.abs(np.log(np.abs(roots) + 1e-300)))]
    found = [np.array([1, -2 * r.real, abs(r) ** 2] if r.imag else [1, -r.real]) for r in roots]
    return found + [np.array([0.0, 1.0])] * int(np.argmax(polynomial != 0))


def product(parts: list[Array]) -> Array:
    """The polynomial with these factors."""
    result = np.ones(1)
    for part in parts:
        result = np.convolve(result, part)
    return result


def of_order(parts: list[Array], order: int) -> Array:
    """A denominator of exactly `order` from the leading `parts`, cut short or filled up."""
    den = np.ones(1)
    for part in parts:
        room = order + 1 - len(den)
        if room:  # where only one pole of a pair fits, its real part stands in
            den = np.convolve(den, part if len(part) - 1 <= room else [1, part[1] / 2])
    while len(den) <= order:
        den = np.convolve(den, [1, -_NEUTRAL / (order + 1 - len(den))])
    return den


def pole_splits(den: Array, first: int, second: int) -> list[tuple[Array, Array]]:
    """Pairs of denominators of these orders, made from the poles of `den`.

    A side may get one pole too many or too few, since estimated poles seldom pair up as the true
    ones do.
    """
    spare = len(den) - 1 - first - second
    low, high = first - 1 + min(spare, 0), first + 1 + max(spare - 1, 0)
    return [
        (of_order(chosen, first), of_order(rest, second))
        for chosen, rest in _subsets(factors(den), low, high)
    ]


def zero_choices(num: Array, most: int) -> list[Array]:
    """Numerators of unit norm made from up to `most` of the zeros of `num`."""
    parts: list[Array] = []
    for part in factors(num):  # a pair near the real axis may well be two real zeros
        close = len(part) == 3 and part[1] ** 2 > 3.6 * part[2]
        parts += [np.array([1, part[1] / 2])] * 2 if close else [part]
    choices = [product(chosen) for chosen, _ in _subsets(parts, 0, most)]
    return [choice / np.linalg.norm(choice) for choice in choices]


def with_a_pair_moved(den: Array) -> list[list[Array]]:
    """For each of a few resonances, the denominators that have it in place of two of the poles."""
    order = len(den) - 3
    kept = [product(chosen) for chosen, _ in _subsets(factors(den), order, order)]
    pairs = [[1, -2 * _RADIUS * np.cos(angle), _RADIUS**2] for angle in _ANGLES]
    return (
        [[np.convolve(one, pair) for one in kept] for pair in pairs] if kept and order >= 0 else []
    )


def without_cancelled(num: Array, den: Array) -> tuple[Array, Array] | None:
    """The filter with neutral poles in place of slow ones that a zero cancels; None if none is."""
    zeros, poles = factors(num), []
    for pole in factors(den):
        near = [len(z) == len(pole) and np.abs(z - pole).max() < 0.02 for z in zeros]
        if any(near) and abs(pole[-1]) > 0.96:
            del zeros[near.index(True)]
        else:
            poles.append(pole)
    lost = len(den) - len(product(poles))
    if not lost:
        return None
    filler = of_order([], lost)
    return product([*zeros, filler]), product([*poles, filler])


def _subsets(parts: list[Array], low: int, high: int) -> Iterator[tuple[list[Array], list[Array]]]:
    """Each choice of factors with a degree from `low` to `high`, and the factors left over."""
    indices = range(min(len(parts), _MAX_FACTORS))
    for count in range(min(high, len(indices)) + 1):
        for chosen in combinations(indices, count):
            if min(low, len(indices)) <= sum(len(parts[k]) - 1 for k in chosen) <= high:
                yield (
                    [parts[k] for k in chosen],
                    [p for k, p in enumerate(parts) if k not in chosen],
                )
