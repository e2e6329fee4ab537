"""Guesses at a chain's filters, from linear algebra alone, ranked by a cheap score.

For a Gaussian input the best linear approximation is proportional to G1 G2 (Bussgang), which
gives poles and zeros. What it leaves unexplained tells which of them precede the nonlinearity.
An even nonlinearity has no linear part, and G1 then comes from the second-order kernel.
"""

from __future__ import annotations

from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lpem._core.filtering import filtered
from lpem.estimators.starts import splits
from lpem.estimators.starts.approximation import (
    arma,
    hankel_denominators,
    impulse_response,
    iterated_denominator,
    lagged,
    numerators,
    solve_normal,
)
from lpem.estimators.starts.shapes import Filter, Shape, fitted_row, through
from lpem.signals import Array, Experiment

#: Sketches that go on to be refined.
FIELD = 12
MAX_SCREENED = 300
_SCORED = 6000  # samples
_MAX_TAPS = 120
_MAX_UNKNOWNS = 400  # in one FIR fit
_KERNEL_TAPS = 24
#: Low-pass, high-pass and resonant guesses, for when the kernel misleads.
_SIMPLE_DENOMINATORS = (
    *([1.0, -pole] for pole in (0.0, 0.6, -0.6, 0.9)),
    *([1.0, -2 * real, 0.64] for real in (0.7, 0.0, -0.5)),
)


class Sketch(NamedTuple):
    """The front of a chain, and the poles of its back. Least squares gives the rest."""

    #: The outputs of f0 on the record, or its inputs if there is no f0 to find.
    z: Array
    G1: list[list[Filter]]
    dens2: list[list[Array]]


def features(x: Array) -> Array:
    """(N, 3): x and a quadratic and a cubic bend in it, nearly orthonormal and of zero mean."""
    x = x - x.mean()
    x /= np.sqrt(x @ x / len(x)) or 1.0
    clipped = np.clip(x, -2.5, 2.5)  # so that no single peak decides
    rows = np.empty((3, len(x)))
    rows[0], rows[1] = x, clipped * clipped
    rows[2] = rows[1] * clipped
    rows[1:] -= rows[1:].mean(axis=1, keepdims=True)
    gram = rows @ rows.T / len(x) + 1e-9 * np.eye(3)
    return (np.linalg.inv(np.linalg.cholesky(gram)) @ rows).T


def strongest_mix(parts: Array) -> Array:
    """The weights c such that the columns of `parts` are closest to c_k times one signal."""
    mix = np.linalg.eigh(parts.T @ parts)[1][:, -1]
    return np.asarray(mix if mix[0] >= 0 else -mix)


class Sketcher:
    """Makes sketches on one joined `record`, for filters of the shapes `G1` and `G2`."""

    def __init__(
        self, record: Experiment, G1: list[list[Shape]], G2: list[list[Shape]], bent_input: bool
    ) -> None:
        self.u, self.y, self.G1, self.G2, self.bent_input = record.u, record.y, G1, G2, bent_input
        self.samples = int((~np.isnan(self.y)).sum(axis=0).min())
        self.single_path = len(G1) == len(G2) == self.u.shape[1] == 1
        self.rng = np.random.default_rng(0)

    def sketches(self) -> list[Sketch]:
        """The guesses, most promising first."""
        if self.G1 and self.G2:
            return self._two_filters()
        if self.G2:
            z = self._bent()
            rows = [self._rows(row, z, y) for row, y in zip(self.G2, self.y.T, strict=True)]
            return [Sketch(z, [], [[G.den for G in row] for row in G2]) for G2 in _abreast(rows)]
        inputs = [self.u]
        if self.bent_input:
            inputs = [self._bent(), self.u]
            if self.linear_share < 0.5:
                inputs += [self._bent(np.array([0.8, sign * 0.6, 0])) for sign in (1, -1)]
        ranked = [[Sketch(z, G1, []) for G1 in self._wiener(z)] for z in inputs]
        return [sketch for group in zip(*ranked, strict=False) for sketch in group]

    def resplit(self, G1: Filter, G2: Filter) -> list[Sketch]:
        """The other ways to share the poles and zeros of two single filters, best first."""
        num, den = np.convolve(G1.num, G2.num), np.convolve(G1.den, G2.den)
        options = self._split(num, den, self.G1[0][0], self.G2[0][0])
        return self._ranked(self._single(options), [G1(self.u[:_SCORED])])

    # The linear approximation

    def _fir(self, inputs: Array, y: Array, delays: list[int], reach: int = 0) -> Array:
        """Impulse responses (taps, inputs), each from its delay on."""
        nu = inputs.shape[1]
        taps = min(max(_MAX_TAPS, reach), max(_MAX_UNKNOWNS // nu, 12), self.samples // (3 * nu))
        return impulse_response(_delayed(inputs, delays), y, max(taps, 2))

    def _residual(self, inputs: Array, y: Array, delays: list[int]) -> Array:
        h = self._fir(inputs, y, delays)
        row = [Filter(one, np.ones(1), delay) for one, delay in zip(h.T, delays, strict=True)]
        residual = y - through(row, inputs)
        return residual - np.nanmean(residual)

    @cached_property
    def _linear_residuals(self) -> list[Array]:
        return [self._residual(self.u, y, self._delays) for y in self.y.T]

    @cached_property
    def linear_share(self) -> float:
        """The least share of an output's variance that is linear in the input."""
        pairs = zip(self._linear_residuals, self.y.T, strict=True)
        return min(float(1 - np.nanvar(left) / (np.nanvar(y) or 1.0)) for left, y in pairs)

    @cached_property
    def _delays(self) -> list[int]:
        """The least delay from each input to an output."""
        least = [
            [min((row[j].delay for row in rows if row[j].used), default=0) for j in range(width)]
            for rows in (self.G1, self.G2)
            if rows and (width := len(rows[0]))
        ]
        return [delay + (min(least[1]) if len(least) > 1 else 0) for delay in least[0]]

    def _bent(self, mix: Array | None = None) -> Array:
        """Each input through the bend, `mix` or the one that best explains y by linear filters."""
        bends = [features(u) for u in self.u.T]
        if mix is not None:
            return np.column_stack([bend @ mix for bend in bends])
        delays = np.repeat(self._delays, 3).tolist()
        responses = [self._fir(np.hstack(bends), y / (np.nanstd(y) or 1), delays) for y in self.y.T]
        z = []
        for j, bend in enumerate(bends):
            own = [h[:, 3 * j + k] for k in range(3) for h in responses]
            parts = np.reshape([filtered(h, [1.0], bend[:, 0]) for h in own], (3, -1))
            z.append(bend @ strongest_mix(parts.T))
        return np.column_stack(z)

    def _rows(self, shapes: list[Shape], inputs: Array, y: Array) -> list[list[Filter]]:
        """A few sets of filters of these shapes whose sum approximates y."""
        delays = [shape.delay for shape in shapes]
        h = self._fir(inputs, y, delays, 2 * max(shape.nb for shape in shapes))
        options = []
        for j, shape in enumerate(shapes):
            tail = h[max(shape.nb - shape.na, 0) :, j]
            exact, richer = hankel_denominators(tail, [shape.na, shape.na + 2])
            others = [Filter(h[:, k] * (k != j), np.ones(1), d) for k, d in enumerate(delays)]
            own = y - through(others, inputs) if len(shapes) > 1 else y
            iterated = iterated_denominator(inputs[:, j], own, exact, shape.nb, shape.delay)
            cut = splits.of_order(splits.factors(richer), shape.na)
            options.append([shape.denominator(den) for den in (iterated, exact, cut)])
        return [fitted_row(shapes, list(dens), inputs, y) for dens in zip(*options, strict=True)]

    # The second-order kernel

    def _kernel_signals(self, inputs: Array, residual: Array, delays: list[int]) -> list[Array]:
        """Filtered inputs whose squares best explain `residual`: principal Hessian directions."""
        nu, seen = inputs.shape[1], ~np.isnan(residual)
        taps = max(min(_KERNEL_TAPS, self.samples // (25 * nu)), 3)
        inputs = _delayed(inputs, delays)
        slow = [filtered([1 - pole], [1, -pole], inputs) for pole in (0.8, 0.93, 0.98, 0.997)]
        basis = np.hstack([lagged(inputs, taps).reshape(len(inputs), -1), *slow])
        rows = basis[seen] - basis[seen].mean(axis=0)
        gram = rows.T @ rows
        weight = np.clip(residual[seen], *np.quantile(residual[seen], [0.01, 0.99]))
        kernel = rows.T @ (rows * (weight - weight.mean())[:, None])
        values, vectors = linalg.eigh(kernel, gram + np.diag(1e-3 * np.diag(gram) + 1e-300))
        return [np.where(seen, basis @ vectors[:, k], np.nan) for k in np.argsort(-abs(values))[:2]]

    def _kernel_rows(
        self, shapes: list[Shape], inputs: Array, y: Array, delays: list[int]
    ) -> list[list[Filter]]:
        """Guesses for a row of G1 that need no linear part in y."""
        signals = self._kernel_signals(inputs, self._residual(inputs, y, delays), delays)
        ahead = min(delays) - min(shape.delay for shape in shapes)
        rows = [r for x in signals for r in self._rows(shapes, inputs, np.roll(x, -ahead))]
        for den in _SIMPLE_DENOMINATORS:
            parts = [np.array(den)]
            rows.append(
                [shape.filter(np.ones(1), splits.of_order(parts, shape.na)) for shape in shapes]
            )
        return rows

    # One filter, before the nonlinearity

    def _wiener(self, z: Array) -> list[list[list[Filter]]]:
        """Values of G1, best first. Each output ranks the guesses for its own row."""
        ranked = []
        for shapes, y in zip(self.G1, self.y.T, strict=True):
            rows = self._rows(shapes, z, y)
            fits = [_static_fit(through(row, z), y) for row in rows]
            if max(linear for linear, _ in fits) < 0.5:
                rows += self._kernel_rows(shapes, z, y, [shape.delay for shape in shapes])
                fits += [_static_fit(through(row, z), y) for row in rows[len(fits) :]]
            ranked.append([rows[k] for k in np.argsort([-total for _, total in fits])])
        return _abreast(ranked)

    # Two filters

    def _two_filters(self) -> list[Sketch]:
        if self.single_path:
            found = self._ranked(self._single(self._path_splits(0, 0, 0)), [])
        else:
            found = self._ranked(self._drawn(), [])
        if self.linear_share > 0.5:
            return found
        even = self._ranked(self._even(), [])
        return [sketch for pair in zip(even, found * len(even), strict=False) for sketch in pair]

    def _path_splits(self, output: int, inner: int, source: int) -> list[tuple[Filter, Array]]:
        """G1 and the denominator of G2 on one path, from several linear approximations."""
        first, second = self.G1[inner][source], self.G2[output][inner]
        u, y = self.u[:, source], self.y[:, output]
        delay, order = first.delay + second.delay, first.na + second.na
        count = first.nb + second.nb - 1
        delays = [delay if j == source else d for j, d in enumerate(self._delays)]
        h = self._fir(self.u, y, delays, 2 * count)[max(count - order, 0) :, source]
        dens = hankel_denominators(h, [order, max(order - 1, 0), order + 1])
        dens.append(iterated_denominator(u, y, dens[0], count, delay))
        found = []
        for den in dens:
            length = max(count + len(den) - 1 - order, 1)
            (num,) = numerators(u[:, None], y, [den], [length], [delay])
            found += self._split(num, den, first, second)
        return found

    @staticmethod
    def _split(num: Array, den: Array, first: Shape, second: Shape) -> list[tuple[Filter, Array]]:
        zeros = splits.zero_choices(num, first.nb - 1 if first.span.shape[1] > 1 else 0)
        found = {}
        for before, after in splits.pole_splits(den, first.na, second.na):
            before, after = first.denominator(before), second.denominator(after)
            for choice in zeros:
                G1 = Filter(first.numerator(choice), before, first.delay)
                found[G1.num.tobytes(), before.tobytes(), after.tobytes()] = G1, after
        return list(found.values())

    def _single(self, options: list[tuple[Filter, Array]]) -> list[Sketch]:
        kept = self.rng.permutation(len(options))[:MAX_SCREENED]
        return [Sketch(self.u, [[options[k][0]]], [[options[k][1]]]) for k in kept]

    def _drawn(self) -> list[Sketch]:
        """Several channels have too many splits to list, so draw one for each path."""
        nx, nu, ny = len(self.G1), len(self.G1[0]), len(self.G2)
        outputs = [
            next((o for o in np.roll(range(ny), -i) if self.G2[o][i].used), 0) for i in range(nx)
        ]
        paths = {
            (i, j): self._path_splits(outputs[i], i, j) for i, j in product(range(nx), range(nu))
        }
        sizes = self.u.std(axis=0) + 1e-300
        sketches = []
        for _ in range(MAX_SCREENED // (nx * ny)):
            picks = {path: one[self.rng.integers(len(one))] for path, one in paths.items()}
            gains = self.rng.standard_normal((nx, nu)) / sizes
            G1 = [[picks[i, j][0].times(gains[i, j]) for j in range(nu)] for i in range(nx)]
            dens2 = [
                [
                    shape.denominator(splits.of_order(splits.factors(picks[i, 0][1]), shape.na))
                    for i, shape in enumerate(row)
                ]
                for row in self.G2
            ]
            sketches.append(Sketch(self.u, G1, dens2))
        return sketches

    def _even(self) -> list[Sketch]:
        rows = [
            self._kernel_rows(shapes, self.u, self.y[:, i % len(self.G2)], self._delays)
            for i, shapes in enumerate(self.G1)
        ]
        sketches = []
        for G1 in _abreast(rows):
            squares = np.column_stack([features(through(row, self.u))[:, 1] for row in G1])
            G2 = [self._rows(row, squares, y)[0] for row, y in zip(self.G2, self.y.T, strict=True)]
            sketches.append(Sketch(self.u, G1, [[G.den for G in row] for row in G2]))
        return sketches

    @cached_property
    def whitened_residuals(self) -> list[tuple[Array, Array]]:
        """For each output, a whitener and what the linear part leaves after it; 0 in gaps."""
        found = []
        for y, residual in zip(self.y.T, self._linear_residuals, strict=True):
            # A floor under the spectrum keeps bands without signal from gaining weight.
            floor = 0.02 * np.nanstd(residual) * self.rng.standard_normal(len(y))
            whitener = arma(residual + floor, 0, min(4, self.samples // 50))[1]
            white = filtered(whitener, [1.0], np.nan_to_num(residual))
            found.append((whitener, np.where(np.isnan(y), 0.0, white / (white.std() or 1))))
        return found

    def _ranked(self, sketches: list[Sketch], known: list[Array]) -> list[Sketch]:
        """The best by their score, without those whose G1 gives a `known` or a better one's x."""
        u = self.u[:_SCORED]
        chosen: list[Sketch] = []
        signals = [np.column_stack([through(row, u) for row in one.G1]) for one in sketches]
        scores = [self._score(x, one.dens2) for x, one in zip(signals, sketches, strict=True)]
        for k in np.argsort(scores)[::-1][: 10 * FIELD]:
            if len(chosen) < FIELD and not any(alike(signals[k], x) for x in known):
                chosen.append(sketches[k])
                known = [*known, signals[k]]
        return chosen

    def _score(self, x: Array, dens2: list[list[Array]]) -> float:
        """How much of what the linear part leaves is explained by bends in x."""
        bends = [features(one)[:, 1:] for one in x.T]
        score = 0.0
        for shapes, dens, (whitener, target) in zip(
            self.G2, dens2, self.whitened_residuals, strict=True
        ):
            rows = np.vstack(
                [
                    lagged(filtered(whitener, den, one), shape.nb + 1, shape.delay).T
                    for shape, den, bend in zip(shapes, dens, bends, strict=True)
                    for one in bend.T
                ]
            )
            rows *= target[: len(x)] != 0
            moment = rows @ target[: len(x)]
            score += float(moment @ solve_normal(rows @ rows.T, moment))
        return float(np.nan_to_num(score))


def alike(x: Array, other: Array) -> bool:
    """Whether each column of x is nearly a multiple of the other's, plus a constant."""
    for a, b in zip(x.T, other.T, strict=True):
        product, first, second = (p @ q - p.sum() * q.mean() for p, q in ((a, b), (a, a), (b, b)))
        if product**2 < 0.98 * first * second:
            return False
    return True


def _delayed(inputs: Array, delays: list[int]) -> Array:
    return np.hstack([lagged(x, 1, delay) for x, delay in zip(inputs.T, delays, strict=True)])


def _abreast(options: list[list[list[Filter]]]) -> list[list[list[Filter]]]:
    """Matrices of filters: the first option of every row, then the second, and so on."""
    return [[rows[k % len(rows)] for rows in options] for k in range(max(map(len, options)))]


def _static_fit(x: Array, y: Array) -> tuple[float, float]:
    """The share of y's variance that a line in x explains, and that a cubic does."""
    seen = ~np.isnan(y)
    shares = (features(x[seen]).T @ y[seen] / (seen.sum() * (y[seen].std() or 1))) ** 2
    return float(shares[0]), float(shares.sum())
