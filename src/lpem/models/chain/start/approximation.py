"""Linear approximations that need no start values, by the iteration of Steiglitz and McBride.

Each step filters the signals by the last denominator and regresses, which moves the poles. Up to
order 8 it works in powers of δ = q − 1, so that no sampling rate is too fast for it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, combinations
from typing import Any, NamedTuple

import numpy as np

from lpem._core.linear.burg import autoregression
from lpem._core.linear.filtering import add_filtered
from lpem._core.linear.lagged import lagged_gram
from lpem._core.linear.poles import decay_rate
from lpem._core.linear.relocation import filtered_regression
from lpem.blocks.shift import Shifted, padded
from lpem.data.signals import Array
from lpem.models.chain.stability import UNSTABLE
from lpem.solve.rank import solve_normal

_SHIFTED = 10  # the highest order that is fitted in powers of δ
_STEPS, _SETTLED = 20, 1e-3  # of the iteration: the most, and the change of cost that ends it
#: Noise variances that two more poles and zeros may gain by chance.
_CHANCE = 25.0
#: The poles crowd at q = 1 if their polynomial is this much smaller there than at q = −1.
_CROWDED = 1e-3
_BRISK = 0.1  # the decay in a sample above which no pole counts as slow
LAGS = 12  # of the autoregressions that stand in for a noise model


class Orders(NamedTuple):
    """y = Σ Bᵢ/A uᵢ, where Bᵢ has counts[i] coefficients after delays[i] samples."""

    counts: Sequence[int]
    delays: Sequence[int]
    poles: int

    def raised(self, more: int) -> Orders:
        """With that many more poles and zeros."""
        return Orders([n + more for n in self.counts], self.delays, self.poles + more)


class Rational(NamedTuple):
    """Numerators and their common denominator, with the mean square of the errors."""

    cost: float
    nums: list[Shifted]
    den: Shifted


class OutputError(NamedTuple):
    """A fit with its errors, not whitened."""

    fit: Rational
    errors: Array
    #: Where a long ARX model predicts clearly better: how fast its fastest mode grows.
    growth: float = 0.0


class Record:
    """Some inputs and one output as rows, about their means, with the experiments end to end."""

    def __init__(self, signals: Array, weights: Array, edges: Sequence[int]) -> None:
        self.signals, self.weights, self.edges = signals, weights, edges
        self.count = max(int(np.count_nonzero(weights)), 1)
        #: The variance of a noise that has been taken out of y, and that counts in every cost.
        self.removed = 0.0

    @classmethod
    def of(cls, inputs: Array, y: Array, lengths: Sequence[int], skipped: int = 0) -> Record:
        """From (N, nu) and (N,). Gaps in y are bridged, and their rows do not count."""
        signals, weights = np.empty((inputs.shape[1] + 1, len(y))), np.ones(len(y))
        signals[:-1], signals[-1] = inputs.T, y
        if math.isnan(y.sum()):
            seen, time = ~np.isnan(y), np.arange(len(y))
            signals[-1], weights = (
                np.interp(time, time[seen], y[seen]) if seen.any() else 0,
                1.0 * seen,
            )
        signals -= np.add.reduce(signals, axis=1, keepdims=True) / len(y)
        return cls(signals, weights, [0, *accumulate(lengths)]).without_first(skipped)

    def without_first(self, samples: int) -> Record:
        """The first rows of each experiment do not count, but never more than half of them."""
        weights = self.weights.copy()
        for first, end in zip(self.edges, self.edges[1:] if samples else (), strict=False):
            weights[first : first + min(samples, (end - first) // 2)] = 0
        return Record(self.signals, weights, self.edges)

    def between(self, inputs: Any, y: Array) -> Record:
        """Other signals on the same rows."""
        return Record(np.vstack([inputs, y]), self.weights, self.edges)

    def whitened(self, a: Array) -> Record:
        """Every signal through the polynomial a."""
        signals = np.zeros_like(self.signals)
        for x, out in zip(self.signals, signals, strict=True):
            add_filtered(a, a[:1], x, out)
        return Record(signals, self.weights, self.edges).without_first(len(a) - 1)

    def regressed(
        self, orders: Orders, den: Shifted, errors: Array | None = None
    ) -> tuple[Rational, Rational]:
        """One step from `den`: the best numerators for it, and those with the next denominator."""
        counts, centre = [*orders.counts, orders.poles + 1], den.centre
        a = padded(counts[-1], centre, max(counts), centre).dot(den.coefficients)
        cost, own, both = filtered_regression(
            self.signals, self.weights, self.edges, counts, [*orders.delays, 0], a, centre, errors
        )
        ends = list(accumulate(counts, initial=0))
        sides = [
            [Shifted(c[ends[i] : ends[i + 1]], centre) for i in range(len(counts))]
            for c in (own, both)
        ]
        cost = max(cost, 0.0) / self.count + self.removed
        return Rational(cost, sides[0][:-1], den), Rational(cost, sides[1][:-1], sides[1][-1])

    def iterated(self, orders: Orders, den: Shifted | None = None) -> tuple[Rational, Rational]:
        """The best stable model on the way from `den`, and the last one, which may be unstable."""
        den = self.spread_poles(orders) if den is None else _about(den, orders)
        best, last = self.regressed(orders, den)
        cost = best.cost
        for _ in range(_STEPS if orders.poles else 0):
            here, last = self.regressed(orders, stabilised(last.den, len(self.weights)))
            best = here if here.cost < best.cost else best
            if abs(here.cost - cost) <= _SETTLED * cost:
                break
            cost = here.cost
        return best, last

    def spread_poles(self, orders: Orders, low: float | None = None, high: float = 1.0) -> Shifted:
        """Real poles whose rates rise evenly on a logarithmic scale."""
        if orders.poles > _SHIFTED or max(orders.counts, default=0) > _SHIFTED + 1:
            return at_origin(orders.poles)
        low = min(10 / len(self.weights), high) if low is None else low
        shares = [(k + 0.5) / orders.poles for k in range(orders.poles)]
        return from_roots([math.expm1(-low * (high / low) ** share) for share in shares])

    def errors(self, orders: Orders, fit: Rational) -> Array:
        """y less the model's output; zero in the rows that do not count."""
        errors = np.empty(len(self.weights))
        self.regressed(orders, fit.den, errors)
        return errors

    def settled(self, errors: Array) -> Array:
        """Without the first of each experiment, whose fast transients a whitener would magnify."""
        return errors * self.without_first(min(2 * LAGS, self.count // 8)).weights

    def output(self, orders: Orders, fit: Rational, i: int) -> Array:
        """What input i adds to y, from rest."""
        return response(fit.nums[i], fit.den, orders.delays[i], self.signals[i])

    def best(self, orders: Orders, first: Rational) -> Rational:
        """`first`, which came from slow poles, unless poles at 0 or two more poles lead further."""
        if not orders.poles:
            return first
        other = self.iterated(orders, at_origin(orders.poles))[0]
        if orders.poles <= 2 and abs(other.cost - first.cost) < first.cost / self.count:
            return first
        # Slow poles that zeros all but cancel always gain a little, and a search never leaves them.
        chance = _CHANCE if decay_rate(*other.den) > _BRISK else 0.0
        fast = other.cost < first.cost * (1 + chance / self.count)
        first = other if fast else first
        richer = self.iterated(orders.raised(2), at_origin(orders.poles + 2) if fast else None)[0]
        if richer.cost > first.cost * (1 - _CHANCE / self.count):
            return first
        subsets = [from_roots(kept) for kept, _ in splits(shifted_roots(richer.den), orders.poles)]
        fits = [self.regressed(orders, _about(den, orders))[0] for den in subsets[:32]]
        starts = [fit.den for fit in sorted(fits, key=_cost)[:2]]
        rates = 10.0 ** -np.arange(0.3, math.log10(len(self.weights)) - 0.5)
        starts += [self.spread_poles(orders, rate / 2, rate) for rate in rates.tolist()]
        return min([first] + [self.iterated(orders, den)[0] for den in starts], key=_cost)

    def long_arx(self, delays: Sequence[int], lags: int) -> tuple[Array, Array]:
        """A and the errors e of A y = Σ Bᵢ uᵢ + e, with as many `lags` as the record allows."""
        count, samples = len(self.signals), len(self.weights)
        lags = max(min(lags, self.count // (4 * count), samples // (4 * len(self.edges) - 4)), 1)
        signals = self.signals.copy()
        for x, delay in zip(signals, delays, strict=False):
            x[delay:] = x[: samples - delay].copy()
        seen = self.without_first(lags).weights > 0
        gram, y = lagged_gram(signals, seen.view(np.uint8), lags + 1), (count - 1) * (lags + 1)
        others = np.arange(len(gram)) != y
        weights = np.ones(len(gram))
        weights[others] = -solve_normal(gram[others][:, others], gram[others, y])
        errors = np.zeros(samples)
        for x, b in zip(signals, weights.reshape(count, -1), strict=True):
            add_filtered(b, weights[y : y + 1], x, errors)
        return weights[y:], (errors - errors.dot(seen) / max(seen.sum(), 1)) * seen


def output_error(record: Record, orders: Orders, whitened: bool = True) -> OutputError:
    """The model whose errors are least, once they are `whitened` or else as they are.

    Coloured noise biases the iteration, so the signals are first whitened: by an autoregression of
    the errors, or by a long ARX model, whose prediction then stands for y and is free of noise.
    The first suits fast sampling, and the second much noise and feedback.
    """
    fit = record.iterated(orders)[0]
    errors = record.errors(orders, fit)
    whitener = autoregression(record.settled(errors), LAGS)[0]
    if len(whitener) == 1:  # as they also are where the fit misses an all-pass part
        better = record.best(orders, fit)
        return OutputError(better, errors if better is fit else record.errors(orders, better))
    long, e = record.long_arx(orders.delays, LAGS + 2 * orders.poles)
    white, predicted = record.whitened(whitener), record.whitened(long)
    predicted.signals[-1] -= e
    predicted.removed = e.dot(e) / max(np.count_nonzero(e), 1) * (1 + 2 * len(long) / record.count)
    pairs = [
        (white.iterated(orders, fit.den)[0], white),
        (predicted.iterated(orders)[0], predicted),
    ]
    least = min(one.cost for one, _ in pairs)
    if not whitened:
        pairs = [(fit, record)] + [
            (record.regressed(orders, one.den)[0], record) for one, _ in pairs
        ]
    fit, winner = min(pairs, key=lambda pair: pair[0].cost)
    fit = winner.best(orders, fit)
    better = predicted.removed * (1 + _CHANCE / record.count) < min(least, fit.cost)
    return OutputError(fit, record.errors(orders, fit), -decay_rate(long) if better else 0.0)


def refuse_unstable(growth: float, samples: int) -> None:
    """Raise ValueError if the `growth` of an `OutputError` is that of an unstable plant."""
    if growth * samples > UNSTABLE:
        raise ValueError(
            f"the data call for an unstable plant, with a pole of size {np.exp(growth):.3g}. This "
            "model's predictor is stable only if the plant is; use arx or armax"
        )


def separately(
    record: Record,
    counts: Sequence[int],
    delays: Sequence[int],
    poles: Sequence[int],
    whitened: bool = True,
) -> tuple[list[Rational], OutputError]:
    """A filter of its own for each input, from an `output_error` fit with one denominator."""
    common = max(min(sum(poles), _SHIFTED - 2), *poles)
    joint = Orders([n + common - own for n, own in zip(counts, poles, strict=True)], delays, common)
    found, fits = output_error(record, joint, whitened), []
    if len(counts) == 1:
        return [found.fit], found
    for i, (count, order) in enumerate(zip(counts, poles, strict=True)):
        one = record.between(record.signals[i], record.output(joint, found.fit, i))
        orders = Orders([count], [delays[i]], order)
        fits.append(one.best(orders, one.iterated(orders)[0]))
    return fits, found


def response(num: Shifted, den: Shifted, delay: int, x: Array) -> Array:
    """A filter's output from rest."""
    length, out = max(len(num.coefficients), len(den.coefficients)), np.zeros(len(x))
    b, a = (padded(len(c), centre, length, den.centre).dot(c) for c, centre in (num, den))
    add_filtered(b, a, x, out, delay, den.centre)
    return out


def at_origin(count: int) -> Shifted:
    """The monic polynomial with that many zeros at 0."""
    return Shifted(np.eye(1, count + 1)[0], 0.0)


def from_roots(roots: Any) -> Shifted:
    """The monic polynomial whose zeros are 1 + `roots`."""
    coefficients = [1.0] + [0.0] * len(roots)
    for count, root in enumerate(roots, 1):
        for k in range(count, 0, -1):
            coefficients[k] -= root * coefficients[k - 1]
    return Shifted(np.array(coefficients).real.copy(), 1.0)


def shifted_roots(polynomial: Shifted) -> list[complex]:
    """Its zeros less 1."""
    return (np.roots(polynomial.coefficients) + (polynomial.centre - 1)).tolist()


def is_crowded(den: Shifted) -> bool:
    """Whether the poles crowd at q = 1, as they do under fast sampling."""
    return abs(den(1.0)) < _CROWDED * abs(den(-1.0))


def stabilised(den: Shifted, samples: int) -> Shifted:
    """With unstable poles mirrored, and none that takes much over a hundred records to decay."""
    slowest = 0.01 / samples
    if decay_rate(*den) > slowest:
        return den
    if not np.isfinite(den.coefficients).all():
        return Shifted(at_origin(len(den.coefficients) - 1).about(den.centre), den.centre)
    roots = np.roots(den.coefficients) + den.centre
    rates = -np.log(np.abs(roots) + 1e-300)
    roots = roots * np.exp(rates - np.maximum(np.abs(rates), 2 * slowest))
    return Shifted(from_roots((roots - den.centre).tolist()).coefficients, den.centre)


def splits(roots: Sequence[complex], count: int) -> Iterator[tuple[list[complex], list[complex]]]:
    """Each way to take `count` of the roots of a real polynomial, with the others.

    Estimated roots seldom pair up as the true ones do, so a pair may give each side its real part.
    """
    factors = [[z, z.conjugate()] if z.imag else [z] for z in roots if z.imag >= 0]
    for chosen, broken in _choices(tuple(map(len, factors)), count):
        sides: tuple[list[complex], list[complex]] = [], []
        for k, factor in enumerate(factors):
            if k == broken:
                sides[0].append(factor[0].real)
                sides[1].append(factor[0].real)
            else:
                sides[k not in chosen].extend(factor)
        yield sides


@cache
def _choices(degrees: tuple[int, ...], count: int) -> list[tuple[tuple[int, ...], int]]:
    """The factors to take whole, and the pair to break or −1; the whole choices first."""
    found, indices = [], range(len(degrees))
    for size in range(min(count, len(degrees)), count // 2 - 1, -1) if count else (0,):
        for chosen, _ in zip(combinations(indices, max(size, 0)), range(256), strict=False):
            missing = count - sum(degrees[k] for k in chosen)
            found += [(chosen, -1)] * (missing == 0)
            found += [
                (chosen, k) for k in indices if missing == 1 and degrees[k] == 2 and k not in chosen
            ]
    return sorted(set(found), key=lambda choice: (choice[1] >= 0, choice))


def _about(den: Shifted, orders: Orders) -> Shifted:
    centre = float(orders.poles <= _SHIFTED and max(orders.counts, default=0) <= _SHIFTED + 1)
    return Shifted(den.about(centre), centre)


def _cost(fit: Rational) -> float:
    return fit.cost
