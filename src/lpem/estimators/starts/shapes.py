"""A filter's structure with its gain set free, and plain numbers that fit that structure."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lpem._core.filtering import filtered
from lpem.blocks.param import Coefficient, Param, Parameters
from lpem.blocks.tf import TF
from lpem.estimators.starts.approximation import lagged, regress
from lpem.signals import Array


class Filter(NamedTuple):
    """num/den in powers of q⁻¹, after `delay` samples."""

    num: Array
    den: Array
    delay: int = 0

    @classmethod
    def of(cls, G: TF) -> Filter:
        return cls(G.values[: G.nb], G.den, G.delay)

    def __call__(self, x: Array) -> Array:
        y = filtered(self.num, self.den, x)
        return lagged(y, 1, self.delay)[..., 0] if self.delay else y

    def times(self, factor: float) -> Filter:
        return Filter(factor * self.num, self.den, self.delay)


def is_unknown(term: Coefficient) -> bool:
    """Whether `term` is a parameter that has no value yet."""
    return isinstance(term, Param) and term.value is None


def is_stable(den: Array, margin: float = 0.0) -> bool:
    """Whether all roots lie inside the unit circle."""
    return bool(np.all(np.abs(np.roots(den)) < 1 - margin))


def nearest(terms: tuple[Coefficient, ...], wanted: Array) -> dict[str, float]:
    """Values, within bounds, for the unknown parameters that bring `terms` closest to `wanted`."""
    rows = [k for k, c in enumerate(terms) if is_unknown(c)]
    unknown = [terms[k] for k in rows]
    parameters = Parameters(unknown)
    constant, matrix = parameters.affine(unknown)
    # Each row has one entry, so the columns are orthogonal.
    theta = (wanted[rows] - constant) @ matrix / ((matrix * matrix).sum(axis=0) + 1e-300)
    return parameters.mapping(np.clip(theta, parameters.lower, parameters.upper))


class Shape:
    """What a search keeps of a user's filter: delay, orders, zero taps and all it says of poles.

    A numerator with nothing unknown keeps its proportions. Any other is free where it is not zero.
    """

    def __init__(self, G: TF) -> None:
        self.G, self.delay, self.nb, self.na = G, G.delay, G.nb, G.na
        num = G.values[: G.nb]
        #: The numerator is `span` @ (free coefficients), and the columns are orthonormal.
        self.span = np.eye(G.nb)[:, num != 0]
        if num.any() and not np.isnan(num).any():
            self.span = (num / np.linalg.norm(num))[:, None]
        self.used = bool(self.span.size)
        self._plain = len(Parameters(filter(_is_plain, G.den_terms))) == G.na

    @property
    def integrates(self) -> bool:
        """Whether the user has put a pole on the unit circle, or beyond it."""
        return not self._plain and not is_stable(self.denominator(np.eye(1, self.na + 1)[0]), 1e-9)

    def denominator(self, den: Array) -> Array:
        """The closest denominator to `den` that the user's filter allows, stable if possible."""
        if self._plain:
            return den
        for shrink in (1, 0.95, 0.8, 0.5, 0):
            wanted = den[1:] * shrink ** np.arange(1, len(den))
            allowed = self.G.valued(nearest(self.G.den_terms, wanted)).den
            if is_stable(allowed):
                break
        return allowed

    def numerator(self, num: Array) -> Array:
        """The closest numerator of this shape that is not zero; a short `num` is padded."""
        allowed = self.span @ (np.concatenate([num, np.zeros(self.nb)])[: self.nb] @ self.span)
        return allowed if allowed.any() else self.span.sum(axis=1)

    def filter(self, num: Array, den: Array) -> Filter:
        """The closest filter of this shape."""
        return Filter(self.numerator(num), self.denominator(den), self.delay)

    def columns(self, x: Array, den: Array) -> Array:
        """The response to `x` of each free numerator coefficient, along a new last axis."""
        return lagged(filtered([1.0], den, x), self.nb, self.delay) @ self.span

    def block(self, name: str, values: Filter) -> TF:
        """A TF at `values` with this shape's freedom; its parameters' names start with `name`."""
        num: list[Coefficient] = [0.0] * self.nb
        for k, (column, value) in enumerate(zip(self.span.T, values.num @ self.span, strict=True)):
            for tap in np.flatnonzero(column):
                num[tap] = Param(f"{name} b{k}", float(value), gain=float(column[tap]))
        found = nearest(self.G.den_terms, values.den[1:])
        den = [
            replace(c, name=f"{name} {c.name}", value=found[c.name], automatic=False)
            if isinstance(c, Param) and c.value is None
            else float(c)
            for c in self.G.den_terms
        ]
        return self.G.with_terms([*num, *den])


def _is_plain(term: Coefficient) -> bool:
    return isinstance(term, Param) and term.value is None and term.bounds is None


def fitted_row(shapes: list[Shape], dens: list[Array], inputs: Array, y: Array) -> list[Filter]:
    """Filters over `dens`, one for each column of `inputs`, whose sum is closest to `y`."""
    parts = [shape.columns(x, den) for shape, den, x in zip(shapes, dens, inputs.T, strict=True)]
    solution = regress(np.hstack([*parts, np.ones((len(y), 1))]), y)
    pieces = np.split(solution, np.cumsum([part.shape[1] for part in parts]))
    return [
        Filter(shape.span @ piece, den, shape.delay)
        for shape, den, piece in zip(shapes, dens, pieces, strict=False)
    ]


def through(row: list[Filter], inputs: Array) -> Array:
    """The sum of each filter's response to its column of `inputs`."""
    return sum((G(x) for G, x in zip(row[1:], inputs.T[1:], strict=True)), row[0](inputs[:, 0]))
