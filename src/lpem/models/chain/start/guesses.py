"""Guesses for the filters of a chain, from linear approximations.

For a Gaussian input, the best linear approximation is G1 G2 times a constant. So with two filters
each way to share out its poles and zeros is a guess. An even nonlinearity has no linear part, and
shows G1 in the leading direction of the quadratic part of y.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lpem._core.linear.poles import decay_rate
from lpem.blocks.shift import Shifted
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Data
from lpem.models.chain.start import approximation as approx
from lpem.models.chain.start.approximation import Record, from_roots, shifted_roots, splits
from lpem.models.chain.start.draft import Draft

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

#: A filter as its numerator and denominator.
Pair = tuple[Shifted, Shifted]

_MOST = 200  # ways to share out poles and zeros that are scored
_FAINT = 0.5  # the share of y's power below which its linear part is no safe guide
_TAPS = 24  # lags of the quadratic part


class Guesses:
    """Those for the surrogate `blank`, whose filters are the user's where `given` has them."""

    def __init__(self, blank: Chain, given: Draft[Any], data: Data) -> None:
        self.blank, self.links, self.lengths = blank, blank.structure, data.lengths
        self.u, self.y = data.joined("u") - (blank.levels or 0.0), data.joined("y")
        self.known = Draft(blank)
        #: The errors of the linear approximation, and the rates at which its filters decay.
        self.errors, self.rates = np.zeros(self.y.shape), [np.inf]
        #: How many of the `first` guesses need no score to take part.
        self.certain = 0
        self._linear_share = 0.0

    def first(self) -> list[Chain]:
        """The guesses that the data give."""
        middle = self.u.mean(axis=0)
        line = np.array([[0.0, 1.0, 0.0, 0.0]] * len(middle))
        certain, others = self._from(self.u, line, True)
        if self._linear_share < _FAINT:
            if self.links.f0:
                square = np.column_stack([middle**2, -2 * middle, 1 + 0 * middle, 0 * middle])
                certain += [
                    one
                    for side in self._from((self.u - middle) ** 2, square, False)
                    for one in side[:2]
                ]
            if self.links.f:
                certain += self._even(line)
        self.certain = len(certain)
        return certain + others

    def resplit(self, model: Chain) -> list[Chain]:
        """Other ways to share out the poles and zeros of a fitted surrogate with one path."""
        draft, filters = Draft(model), self.links.filters()
        if not (len(filters) == 2 and self.links.G1 and self.links.G2) or any(
            self.known.knows(G.terms) for G in filters
        ):
            return []
        (b1, a1), (b2, a2) = (draft.polynomials(G) for G in filters)
        poles, zeros = shifted_roots(a1) + shifted_roots(a2), shifted_roots(b1) + shifted_roots(b2)
        gain = b1.coefficients[0] * b2.coefficients[0] * draft.values(self.links.f[0].terms)[1]
        return self._shared_out(gain, zeros, poles)[1:]

    def _from(self, z: Array, curves: Array, linear: bool) -> tuple[list[Chain], list[Chain]]:
        """Guesses with the signals z = f0(u), which have those coefficients: certain, and other."""
        links = self.links
        if (
            links.G1
            and links.G2
            and all(self.known.knows(G.terms) for row in links.G1 for G in row)
        ):
            return [
                self._completed(
                    curves, z, [[self.known.polynomials(G) for G in row] for row in links.G1]
                )
            ], []
        paths = []
        for output, row in enumerate(
            links.G2
            if not links.G1
            else links.G1
            if not links.G2
            else [links.G1[0]] * len(links.G2)
        ):
            later = links.G2[output][0] if links.G1 and links.G2 else TF([1])
            shapes = [(G.nb + later.nb - 1, G.delay + later.delay, G.na + later.na) for G in row]
            paths.append(
                self._approximated(z, self.y[:, output], shapes, output if linear else None)
            )
        if not (links.G1 and links.G2):
            return [self._built(curves, z, paths)], []
        if len(links.filters()) == 2:
            num, den = paths[0][0]
            return [], self._shared_out(num.coefficients[0], shifted_roots(num), shifted_roots(den))
        rng, models = np.random.default_rng(0), []
        for _ in range(16):  # with several paths there are too many ways, so some are drawn
            G1 = [
                [self._drawn(G, paths[rng.integers(len(paths))][j], rng) for j, G in enumerate(row)]
                for row in links.G1
            ]
            models.append(self._completed(curves, z, G1))
        return [], models

    def _approximated(
        self, z: Array, y: Array, shapes: Sequence[tuple[int, int, int]], output: int | None = None
    ) -> list[Pair]:
        """A filter from each column of z to y. With `output`, it is that one's linear model."""
        counts, delays, poles = zip(*shapes, strict=True)
        record = Record.of(z, y, self.lengths, max(delays))
        fits, (_, errors, growth) = approx.separately(record, counts, delays, poles)
        if output is not None:
            approx.refuse_unstable(growth, max(self.lengths))
            self.errors[:, output] = record.settled(errors)
            explained = 1 - errors.dot(errors) / max(
                record.signals[-1].dot(record.signals[-1] * record.weights), 1e-300
            )
            self._linear_share = min(explained, self._linear_share if output else 1.0)
        self.rates += [decay_rate(*fit.den) for fit in fits]
        return [(fit.nums[0], fit.den) for fit in fits]

    def _shared_out(self, gain: float, zeros: list[complex], poles: list[complex]) -> list[Chain]:
        """With each share of the poles and zeros in G1, and with no zeros at all there."""
        first, second = self.links.filters()
        zeros = zeros + [1e6] * (first.nb + second.nb - 2 - len(zeros))
        dens = [(from_roots(a), from_roots(b)) for a, b in islice(splits(poles, first.na), 40)]
        nums = [
            (from_roots(a), from_roots(b))
            for a, b in islice(splits(zeros, first.nb - 1), max(_MOST // len(dens) - 1, 1))
        ]
        if first.nb > 1:
            nearest = sorted(nums, key=lambda pair: abs(pair[1](1.0)))[0][1]
            nums.append((approx.at_origin(first.nb - 1), nearest))
        crowded = abs(from_roots(poles)(1.0)) < 1e-6 * abs(from_roots(poles)(-1.0))
        models, blank = [], Draft(self.blank)
        for (a1, a2), (b1, b2) in product(dens, nums):
            draft = blank.copy()
            for G, num, den in (
                (first, b1, a1),
                (second, Shifted(gain * b2.coefficients, b2.centre), a2),
            ):
                draft.set_filter(G, num, den, crowded)
            draft.set(self.links.f[0].terms, [0.0, 1.0, 0.0, 0.0])
            draft.set(self.links.offset, self._offsets)
            models.append(draft.model())
        return models

    def _drawn(self, G: TF, path: Pair, rng: np.random.Generator) -> Pair:
        sides = []
        for polynomial, count in zip(path, (G.nb - 1, G.na), strict=True):
            roots = (shifted_roots(polynomial) + [-1.0] * count)[
                : max(len(polynomial.coefficients) - 1, count)
            ]
            ways = list(islice(splits(roots, count), 40))
            sides.append(from_roots(ways[rng.integers(len(ways))][0]))
        return sides[0], sides[1]

    def _even(self, curves: Array) -> Iterator[Chain]:
        """With a G1 that follows a leading eigenvector of Σ y(t) φ(t) φ(t)ᵀ, for past inputs φ."""
        z, G1 = self.u - self.u.mean(axis=0), self.links.G1
        taps = max(
            min(_TAPS + max(G.delay for row in G1 for G in row) % 9, len(z) // (20 * z.shape[1])), 2
        )
        lag = self.blank.layout.dead_time
        past = sliding_window_view(
            np.vstack([np.zeros((taps - 1 + lag, z.shape[1])), z]), taps, axis=0
        )[: len(z)].reshape(len(z), -1)
        gram = past.T @ past
        whitener = np.linalg.inv(
            np.linalg.cholesky(gram + 1e-3 * np.diag(gram.diagonal()) + 1e-300 * np.eye(len(gram)))
        )
        past, axes = past @ whitener.T, []
        for errors in self.errors.T:
            values, vectors = np.linalg.eigh(past.T @ (past * errors[:, None]))
            axes.append(vectors[:, np.argsort(-np.abs(values))])
        for rank in range(min(2 if self.links.G2 else 1, past.shape[1])):
            rows = []
            for i, row in enumerate(G1):
                x = past @ axes[i % len(axes)][:, min(rank + i // len(axes), past.shape[1] - 1)]
                shapes = [(G.nb, G.delay + self.blank.layout.postponed, G.na) for G in row]
                rows.append(self._approximated(z, x, shapes))
            yield (
                self._completed(curves, self.u, rows, 2)
                if self.links.G2
                else self._built(curves, self.u, rows, 2)
            )

    def _completed(self, curves: Array, z: Array, G1: list[list[Pair]], power: int = 1) -> Chain:
        """With that G1, a power of x for f, and the G2 that then fits best."""
        x = np.column_stack([
            sum(approx.response(*pairs[j], G.delay, z[:, j]) for j, G in enumerate(row))
            for pairs, row in zip(G1, self.links.G1, strict=True)
        ])  # fmt: skip
        G2 = [
            self._approximated(x**power, y, [(G.nb, G.delay, G.na) for G in row])
            for row, y in zip(self.links.G2, self.y.T, strict=True)
        ]
        return self._built(curves, z, G1 + G2, power)

    def _built(self, curves: Array, z: Array, rows: list[list[Pair]], power: int = 1) -> Chain:
        draft = Draft(self.blank)
        for G, pair in zip(
            self.links.filters(), (pair for row in rows for pair in row), strict=True
        ):
            draft.set_filter(G, *pair)
        for f, values, level in zip(self.links.f0, curves, z.mean(axis=0).tolist(), strict=False):
            draft.set(f.terms, values - np.eye(4)[0] * level * bool(self.blank.levels))
        for f in self.links.f:
            draft.set(f.terms, np.eye(4)[power])
        draft.set(self.links.offset, self._offsets)
        return draft.model()

    @property
    def _offsets(self) -> Array:
        seen = self.y == self.y
        return np.add.reduce(self.y, where=seen, initial=0.0) / np.maximum(np.add.reduce(seen), 1)
