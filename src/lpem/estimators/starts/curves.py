"""The values of a user's nonlinearity that reproduce a curve found from the data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lpem.blocks.nonlinear import DeadZone, Nonlinearity, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.param import Parameters
from lpem.estimators.solving.solver import Linearisation, solve
from lpem.estimators.starts.approximation import solve_normal
from lpem.models.point import Infeasible
from lpem.signals import Array

_DRAWS = 400
_REFINED = 4
_SCALE, _SHIFT, _GAIN, _CONSTANT = range(4)


class Curve(NamedTuple):
    """Wanted: y ≈ gain · f(scale · x + shift) + constant, at ascending x. None is free."""

    x: Array
    y: Array
    scale: float | None
    shift: float | None
    gain: float | None
    #: The constant should be near this, with `firmness` from almost 0 (if it costs nothing) to 1.
    constant: float = 0.0
    firmness: float = 1e-3
    #: The standard deviation to give f's input, where the scale makes no difference to the match.
    spread: float = 1.0


class Match(NamedTuple):
    """The values of f's unknown parameters, and the four numbers of `Curve`."""

    values: dict[str, float]
    scale: float
    shift: float
    gain: float
    constant: float


def spread_knots(x: Array, count: int, tail: float = 0.0) -> Array:
    """Knots over the range of x, halfway between equal steps and equal shares of the data."""
    shares = np.quantile(x, np.linspace(tail, 1 - tail, count))
    low, high = shares[0], shares[-1]
    if not high - low > 1e-9 * abs(high):
        low, high = low - (abs(low) or 1.0), high + (abs(high) or 1.0)
    return (shares + np.linspace(low, high, count)) / 2


def matched(f: Nonlinearity, curve: Curve) -> Match:
    """The best match of `f` to `curve`. Parameters that have a value keep it."""
    problem = _Problem(f, curve)
    with np.errstate(all="ignore"):
        starts = [problem.completed(start) for start in problem.starts()]
        costs = np.array([problem.cost(start) for start in starts])
        # Ties go to the earlier start, which has the plainer scale and sign.
        order = np.argsort(costs * (1 + 1e-6 * np.arange(len(costs))), kind="stable")
        found = []
        for k in order[:_REFINED]:
            with suppress(Infeasible):
                found.append(problem.refined(starts[k]))
            if len(found) == 2 and abs(problem.cost(found[0]) / problem.cost(found[1]) - 1) < 0.01:
                break
        if not found:
            raise ValueError(
                f"found no start values at which {f!r} is finite on the data; "
                "give its parameters values, as in Param(name, value)"
            )
        best = min(enumerate(found), key=lambda one: problem.cost(one[1]) * (1 + 1e-3 * one[0]))[1]
    return Match(problem.parameters.mapping(problem.inside(best)), *best[:4].tolist())


class _Problem:
    """Least squares in the vector [scale, shift, gain, constant, f's parameters]."""

    def __init__(self, f: Nonlinearity, curve: Curve) -> None:
        self.f, self.curve, self.parameters = f, curve, Parameters(f.terms)
        self.fixed, self.matrix = self.parameters.affine(f.terms)
        self.given = np.array(
            [curve.scale, curve.shift, curve.gain, None, *self.parameters.values], dtype=float
        )
        self.free = np.isnan(self.given)
        self.lower = np.append(np.full(4, -np.inf), self.parameters.lower)
        self.upper = np.append(np.full(4, np.inf), self.parameters.upper)
        self.weight = curve.firmness * np.sqrt(len(curve.x))
        self.height = float(np.ptp(curve.y)) or 1.0

    def starts(self) -> Iterator[Array]:
        """Vectors whose gain and constant are still to be found, if they are free."""
        scales = list(self._scales())
        for scale in scales:
            if self.curve.shift is None:
                middle, width = self.curve.x.mean(), self.curve.x.std()
                shifts = [-scale * (middle + k * width) for k in (0, 1, -1)]
            else:
                shifts = [self.curve.shift]
            for shift in shifts:
                x = scale * self.curve.x + shift
                for c in self._guesses(x, _DRAWS // (len(scales) * len(shifts)) + 8):
                    theta = (c - self.fixed) @ self.matrix / ((self.matrix**2).sum(axis=0) + 1e-300)
                    start = np.where(self.free, [scale, shift, 1.0, 0.0, *theta], self.given)
                    yield np.clip(start, self.lower, self.upper)

    def completed(self, start: Array) -> Array:
        s, y = self._output(start), self.curve.y
        if self.free[_GAIN]:
            centred = s - s.mean()
            start[_GAIN] = centred @ y / (centred @ centred + 1e-300) or 1.0
        level = (y - start[_GAIN] * s).mean()
        start[_CONSTANT] = level + (self.curve.constant - level) / (1 + self.curve.firmness**-2)
        return start

    def cost(self, vector: Array) -> float:
        r = self._residuals(vector)
        return float(r @ r) + 1e-9 * self.height**2 if np.isfinite(r).all() else np.inf

    def refined(self, start: Array) -> Array:
        def evaluate(part: Array) -> Linearisation:
            vector = start.copy()
            vector[self.free] = part
            r = self._residuals(vector)
            return Linearisation(float(r @ r), r, self._jacobian(vector)[:, self.free])

        bounds = self.lower[self.free], self.upper[self.free]
        part = solve(evaluate, start[self.free], *bounds, max_iter=12, tolerance=1e-2).theta
        vector = start.copy()
        vector[self.free] = part
        return vector

    def inside(self, vector: Array) -> Array:
        """f's parameters, with limits drawn back to where the data can move them."""
        theta = vector[4:]
        if isinstance(self.f, Saturation | DeadZone):
            x = vector[_SCALE] * self.curve.x + vector[_SHIFT]
            limits = np.clip(self.fixed + self.matrix @ theta, x.min(), x.max())
            drawn = (limits - self.fixed) @ self.matrix / ((self.matrix**2).sum(axis=0) + 1e-300)
            drawn = np.clip(np.where(self.free[4:], drawn, theta), self.lower[4:], self.upper[4:])
            if self.f.admits(self.fixed + self.matrix @ drawn):
                return np.asarray(drawn)
        return theta

    def _output(self, vector: Array, step: float = 0.0) -> Array:
        c = self.fixed + self.matrix @ vector[4:]
        if not self.f.admits(c):
            return np.full(len(self.curve.x), np.nan)
        return self.f.evaluate(vector[_SCALE] * self.curve.x + vector[_SHIFT] + step, c)

    def _residuals(self, vector: Array) -> Array:
        errors = vector[_GAIN] * self._output(vector) + vector[_CONSTANT] - self.curve.y
        return np.append(errors, self.weight * (vector[_CONSTANT] - self.curve.constant))

    def _jacobian(self, vector: Array) -> Array:
        x, gain = self.curve.x, vector[_GAIN]
        step = 1e-5 * abs(vector[_SCALE]) * np.ptp(x) or 1e-5
        slope = gain * (self._output(vector, step) - self._output(vector, -step)) / (2 * step)
        by_terms = self.f.gradient(
            vector[_SCALE] * x + vector[_SHIFT], self.fixed + self.matrix @ vector[4:]
        )
        J = np.zeros((len(x) + 1, len(vector)))
        J[:-1] = np.column_stack(
            [
                slope * x,
                slope,
                self._output(vector),
                np.ones(len(x)),
                gain * by_terms.T @ self.matrix,
            ]
        )
        J[-1, _CONSTANT] = self.weight
        return J

    def _scales(self) -> Iterator[float]:
        """Scales worth a try. The first gives the wanted spread, and suits any flexible f."""
        f, curve = self.f, self.curve
        if curve.scale is not None:
            yield curve.scale
            return
        unit, known = 1 / (curve.x.std() or 1.0), np.abs(f.values[~np.isnan(f.values)])
        sizes = [curve.spread]
        if isinstance(f, Spline):
            if not f.movable:
                sizes = [float(np.ptp(np.asarray(f.knots))) / 6]
        elif known.any() or not isinstance(f, Polynomial | Sigmoid):
            height = self.height / abs(curve.gain or self.height)
            hints = np.log10([curve.spread, height, *known[known > 0], *(1 / known[known > 0])])
            if isinstance(f, Polynomial):
                hints = np.append(hints, np.log10(height / known[known > 0])[:, None] / [1, 2, 3])
            powers = np.unique(np.round(2 * hints)[:, None] + np.arange(-3, 3))
            order = np.argsort(np.abs(powers - 2 * hints[0]), kind="stable")
            sizes = (10 ** (powers[order] / 2)).tolist()
        for size in sizes:
            yield from (unit * size, -unit * size)

    def _guesses(self, x: Array, draws: int) -> Iterator[Array]:
        """Values of f's terms that suit an input `x`."""
        f, middle, width = self.f, float(np.median(x)), float(x.std()) or 1.0
        height = self.height / abs(self.curve.gain or self.height)
        if not self.free[4:].any():
            yield f.values
        elif isinstance(f, Polynomial | Spline):
            yield self._linear_fit(x)
        elif isinstance(f, Sigmoid):
            for sign in (1, -1):
                for steepness, offset in ((1, 0), (4, 0), (3, 1), (3, -1)):
                    yield np.array(
                        [
                            sign * height * (1 + 1 / steepness**2),
                            steepness / width,
                            middle + offset * width,
                        ]
                    )
        elif isinstance(f, Saturation | DeadZone):
            for limits in ((-1, 1), (-0.3, 0.3), (-1.5, 0), (0, 1.5)):
                yield middle + width * np.array(limits)
        else:
            rng, count = np.random.default_rng(0), len(f.terms)
            sizes = [1.0, width, 1 / width, height, height / width, middle, height / width**2]
            yield np.ones(count)
            for _ in range(draws):
                factors = rng.choice([1, 1, -1], count) * np.exp(0.7 * rng.standard_normal(count))
                c = rng.choice(sizes, count) * factors
                bounded = np.isfinite(self.upper - self.lower)[4:]
                inside = rng.uniform(self.lower[4:][bounded], self.upper[4:][bounded])
                drawn = self.fixed + self.matrix[:, bounded] @ inside
                yield np.where(self.matrix[:, bounded].any(axis=1), drawn, c)

    def _linear_fit(self, x: Array) -> Array:
        """The terms of a curve that is linear in them, by least squares."""
        unknown, y = self.free[4:], self.curve.y - self.curve.constant
        known = self.fixed + self.matrix[:, ~unknown] @ self.given[4:][~unknown]
        basis = self.f.gradient(x, known).T
        columns = np.column_stack([basis @ self.matrix[:, unknown], basis @ known, np.ones(len(x))])
        if self.curve.gain is not None:
            y, columns[:, -2] = y / self.curve.gain - columns[:, -2], 0.0
        gram = columns.T @ columns
        gram[-1, -1] += self.weight**2
        *theta, gain, _ = solve_normal(gram, columns.T @ y)
        return np.asarray(known + self.matrix[:, unknown] @ theta / (gain or 1.0))
