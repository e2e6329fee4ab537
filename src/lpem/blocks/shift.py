"""Polynomials about a centre other than zero.

The powers of x are nearly collinear where x stays far from 0, and so are the powers of q where
fast sampling crowds the poles round 1. Coefficients about a nearby centre keep the digits that the
plain ones lose. A fit leaves them on its parameters as `Param.local`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lpem.blocks.param import Coefficient, Param
from lpem.data.signals import Array

#: Powers of q − 1 lose up to 3ⁿ roundings on a fast pole, so only low orders use them.
MAX_ORDER = 16


class Shifted(NamedTuple):
    """A polynomial in descending powers of z − `centre`."""

    coefficients: Array
    centre: float

    @classmethod
    def of(cls, terms: Sequence[Coefficient]) -> Shifted:
        """The polynomial of a filter with these terms, at their current values."""
        local = is_local(terms)
        return cls(coordinates(terms, local), float(local))

    def __call__(self, z: Any) -> Any:
        total = self.coefficients[0] + 0 * z
        for c in self.coefficients[1:].tolist():
            total = total * (z - self.centre) + c
        return total

    def roots(self) -> Any:
        """The zeros in z."""
        return np.roots(self.coefficients) + self.centre

    def about(self, centre: float) -> Array:
        """The coefficients about another centre."""
        if centre == self.centre:
            return self.coefficients
        return filter_shift(len(self.coefficients), centre - self.centre) @ self.coefficients


def is_local(terms: Sequence[Coefficient]) -> bool:
    """Whether a polynomial has coefficients about a centre. Its first term may be a number."""
    return len(terms) > 1 and all(isinstance(c, Param) and c.local is not None for c in terms[1:])


def coordinates(terms: Sequence[Coefficient], local: bool) -> Array:
    """The values of `terms`: their `local` ones, or else the plain ones."""
    if not local:
        return np.array([float(c) for c in terms])
    return np.array([getattr(c, "local", c) for c in terms], dtype=float)


def taylor_shift(length: int, by: float) -> Array:
    """The matrix that takes the ascending coefficients of p(x) to those of p(x + `by`)."""
    return np.array([
        [math.comb(j, i) * by ** (j - i) if j >= i else 0.0 for j in range(length)]
        for i in range(length)
    ])  # fmt: skip


@cache
def filter_shift(length: int, by: float) -> Array:
    """`taylor_shift` for descending coefficients."""
    return np.ascontiguousarray(taylor_shift(length, by)[::-1, ::-1])


@cache
def padded(length: int, centre: float, new_length: int, new_centre: float) -> Array:
    """The matrix that appends zeros to a filter's polynomial in q⁻¹, and changes its centre.

    Its entries are whole numbers, so coefficients that are parameters pass it without rounding.
    """
    plain = np.vstack([filter_shift(length, -centre), np.zeros((new_length - length, length))])
    return filter_shift(new_length, new_centre) @ plain
