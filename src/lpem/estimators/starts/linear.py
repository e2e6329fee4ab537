"""Start values for ARX, ARMAX, output-error and Box-Jenkins models, one output at a time.

A low-order fit that agrees with the long ARX model to within its noise lies in the best valley,
and is the start. Failing that, several proposals are refined on the data and the best is kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lpem._core.poles import settling_time
from lpem.blocks.param import Param
from lpem.errors import Infeasible
from lpem.estimators.criterion.objective import Objective
from lpem.estimators.excerpts import excerpt
from lpem.estimators.starts import approximation as approx
from lpem.estimators.starts.reduction import LongArx, Reduced, arx_equations
from lpem.models.gauge import normalise
from lpem.models.linear import LinearModel, OutputOrders
from lpem.models.point import Criterion
from lpem.signals import Array, Data, Experiment, generator

_GLANCE = 8192  # samples that place a model of order 1 or 2 in its valley
_TRIAL = 30_000  # samples on which proposals are compared
_NOISE_RADIUS = 0.99
_ONE = np.ones(1)


class _Guess(NamedTuple):
    """One output: y = Σ b[i]/f[i] u_i + c/d e, with var(e) = `var`. `b` leaves out the delay."""

    b: list[Array]
    f: list[Array]
    c: Array
    d: Array
    var: float


def candidates(model: LinearModel, data: Data, initial: str) -> list[LinearModel]:
    """The model with a start for every parameter that has no value, or an unstable one."""
    unknown = {name for name, value in model.params.items() if value is None}
    if not unknown and _is_stable(model):
        return [model]
    parameters = model.parameters
    values = dict.fromkeys(parameters.names, 0.0)  # the covariances between outputs stay zero
    for output in range(data.ny):
        one = _only(data, output)
        named = zip(model.output_terms(output), _start(model, output, one, initial), strict=True)
        values |= {p.name: v for p, v in named if isinstance(p, Param)}
    for p in model.links.offset:
        if isinstance(p, Param) and p.name in values:
            i = parameters.index[p.name]
            offset = (values[p.name] - p.shift) / p.gain
            values[p.name] = float(min(max(offset, parameters.lower[i]), parameters.upper[i]))
    kept = model.valued({name: values[name] for name in unknown})
    return [kept if len(unknown) == len(values) or _is_stable(kept) else model.valued(values)]


def _is_stable(model: LinearModel) -> bool:
    """Whether G, H and 1/H are. A search cannot pair a zero of H outside with one inside."""
    polynomials = [G.den for row in model.links.G2 for G in row]
    polynomials += [side for H in model.links.v[0].filters for side in (H.num, H.den)]
    return all(settling_time(polynomial) >= 0 for polynomial in polynomials)


def _start(model: LinearModel, output: int, data: Data, initial: str) -> list[float]:
    """Values in the order of `output_terms`."""
    orders = model.output_orders(output)
    record = _Record(data, orders, _GLANCE if orders.poles <= 2 else None)
    # A joint search of several outputs is dear, so each is brought to its own minimum first.
    alone = model.ny == 1
    if model.kind == "arx" or not orders.poles:
        start = record.values(record.regression())
        return start if alone else _best_refined(model, output, [start], data, initial)
    long = record.long_arx()
    proposals, misfit = record.reductions(long, model.kind)
    freedom = long.taps * (data.nu + (model.kind != "oe"))
    agrees = misfit < freedom + 4 * math.sqrt(2 * freedom) + 2e-3 * long.count
    if not agrees or len(proposals) > 1 or record.gaps:
        proposals += record.alternatives(long, model.kind, proposals[0], initial)
    elif alone:
        return record.values(proposals[0])
    starts = [record.values(guess) for guess in proposals]
    return _best_refined(model, output, starts, record.data, initial)


def _best_refined(
    model: LinearModel, output: int, starts: list[list[float]], data: Data, initial: str
) -> list[float]:
    model = model.for_output(output)
    if initial != "periodic":
        data, initial = excerpt(data, _TRIAL, initial)
    criterion = Criterion.OE_QPEM if model.kind == "oe" else Criterion.OL_WQPEM
    terms, parameters = model.output_terms(0), model.parameters
    lowest, best = math.inf, starts[0]
    for start in starts:
        named = {p.name: v for p, v in zip(terms, start, strict=True) if isinstance(p, Param)}
        theta = np.array([named[name] for name in parameters.names])
        try:
            objective = Objective(model, data, criterion, initial)
            found = objective.minimise(theta, max_iter=40, tolerance=1e-2)
        except Infeasible:
            continue
        if found.at.value < lowest:
            invertible, _ = normalise(model.valued(parameters.mapping(found.theta)), data, initial)
            lowest, best = found.at.value, [float(term) for term in invertible.output_terms(0)]
    return best


class _Record:
    """One output's experiments end to end, with the delays applied and the gaps bridged."""

    def __init__(self, data: Data, orders: OutputOrders, samples: int | None) -> None:
        self.data, self.orders = data, orders
        part = data if samples is None else excerpt(data, samples, "estimate", 1)[0]
        self.lengths = [len(experiment) for experiment in part]
        self.measured = np.concatenate([experiment.y[:, 0] for experiment in part])
        u = np.concatenate([experiment.u for experiment in part])
        self.u = np.empty(u.shape, order="F")
        for delayed, x, nk in zip(self.u.T, u.T, orders.nk, strict=True):
            delayed[:nk], delayed[nk:] = x[0], x[: max(len(x) - nk, 0)]
        self.observed = ~np.isnan(self.measured)
        #: Whether outputs are missing later than the delay, before which no regression looks.
        self.gaps = not all(
            self.observed[end - length + max(orders.nk, default=0) : end].all()
            for length, end in zip(self.lengths, accumulate(self.lengths), strict=True)
        )
        self.y = self._bridged(self.measured)
        self.u_mean, self.y_mean = self.u.sum(axis=0) / len(u), float(self.y.sum()) / len(u)

    def values(self, guess: _Guess) -> list[float]:
        """G's terms input by input, then C, D, the variance and the offset."""
        values, offset = [], self.y_mean
        for b, f, mean in zip(guess.b, guess.f, self.u_mean.tolist(), strict=True):
            if len(b):
                num, den = b.tolist(), f.tolist()
                values += num + den[1:]
                offset -= mean * sum(num) / sum(den)
        return [*values, *guess.c[1:].tolist(), *guess.d[1:].tolist(), guess.var, offset]

    def rows(self, lags: int) -> Any:
        """Where y is observed and `lags` samples of the past are in the same experiment."""
        seen, first = self.observed.copy(), 0
        for length in self.lengths:
            seen[first : first + min(lags + max(self.orders.nk, default=0), length // 2)] = False
            first += length
        return seen if seen.any() else self.observed

    def regression(self) -> _Guess:
        """The least-squares ARX model."""
        na, nbs = self.orders.nd, self.orders.nb
        taps = max(na, *nbs, 1)
        seen = self.rows(taps)
        gram, moment, total = arx_equations(self.u, self.y, seen, taps)
        used = np.flatnonzero(np.arange(taps) < np.array([na, *nbs])[:, None])
        theta = approx.solve_normal(gram[used][:, used], moment[used])
        var = max(total - float(theta @ moment[used]), 1e-10 * total, 1e-300) / int(seen.sum())
        a = _monic(-theta[:na])
        # Under feedback an unstable plant gives bounded data, which no stable model explains.
        free = np.concatenate([_ONE, -theta[:na]])
        if na and settling_time(free) < 0 and seen.sum() > 20 * len(used):
            inverse = np.linalg.pinv(gram[used][:, used], hermitian=True)[:na, :na]
            pole = max(np.roots(free), key=abs)
            slope = pole ** np.arange(na - 1, -1, -1) / np.polyval(np.polyder(free), pole)
            error = math.sqrt(var * abs(slope @ inverse @ slope.conj()))
            if self.orders.nc == 0 and abs(pole) > 1.01 + 8 * error:
                raise ValueError(
                    f"the data call for an unstable plant, with a pole of size {abs(pole):.3g}, "
                    "but lpem's models are stable. Check the delay and the orders; if the plant "
                    "is unstable, fit the closed loop from its reference instead"
                )
        return _Guess(_split(theta[na:], nbs), [a] * len(nbs), _ONE, a, var)

    def long_arx(self, residual: Array | None = None) -> LongArx:
        """Of y, or an autoregression of `residual`."""
        u, y = (self.u, self.y) if residual is None else (self.u[:, :0], residual)
        room = min(len(y) // (6 * (1 + u.shape[1])), max(self.lengths) // 3)
        taps = max(min(24 + 4 * self.orders.poles, room), self.orders.poles, *self.orders.nb, 2)
        return LongArx(u, y, self.rows(taps), taps)

    def reductions(self, long: LongArx, kind: str) -> tuple[list[_Guess], float]:
        """The distinct low-order fits to the long model, best first, and the best one's misfit."""
        orders = self.orders
        if kind == "armax":
            fits = long.armax(orders.nd, list(orders.nb), _spread(orders.nc))
            guesses = []
            for theta in _distinct(fits):
                c, a, *b = _split(theta, (orders.nc, orders.nd, *orders.nb))
                a = _monic(a)
                guesses.append(_Guess(b, [a] * len(b), _monic(c, _NOISE_RADIUS), a, long.variance))
            return guesses, fits.misfit[0]
        noises, misfit = [(_ONE, _ONE)], 0.0
        if kind == "bj":
            noises, misfit = self._noises(long)
        choices = []
        for i, (nb, nf) in enumerate(zip(orders.nb, orders.nf, strict=True)):
            fits = long.transfer(i, nb, _spread(nf)) if nb else Reduced(np.empty((1, 0)), 0 * _ONE)
            choices.append(_distinct(fits))
            misfit += fits.misfit[0]
        guesses = []
        for k in range(max([len(noises), *map(len, choices)])):
            thetas = [choice[k % len(choice)] for choice in choices]
            guesses.append(self._transfers(thetas, *noises[k % len(noises)], long.variance))
        return guesses, misfit

    def alternatives(self, long: LongArx, kind: str, first: _Guess, initial: str) -> list[_Guess]:
        """Proposals for what the long model gets wrong: gaps, slow poles, or too low an order."""
        orders, guesses = self.orders, [first]
        if any(orders.nb):
            if kind == "oe":  # its criterion does not weigh errors by the noise's spectrum
                pairs = enumerate(zip(orders.nb, orders.nf, strict=True))
                thetas = [
                    long.transfer(i, nb, _spread(nf), whitened=False).theta[0] if nb else _ONE[:0]
                    for i, (nb, nf) in pairs
                ]
                guesses.append(self._transfers(thetas, _ONE, _ONE, first.var))
            guesses += [self._with_poles(first, f) for f in self._fir_poles(kind, initial)]
        if kind == "oe":
            return guesses[1:]
        return [self._with_own_noise(guess, kind) for guess in guesses]

    def _fir_poles(self, kind: str, initial: str) -> Iterator[list[Array]]:
        """Denominators from an FIR fit, which needs no bridging of gaps, and then iterated."""
        orders, nu = self.orders, len(self.u_mean)
        y = np.where(self.rows(10), self.measured, np.nan)
        taps = max(min(120, 400 // nu, len(y) // (4 * nu)), 2)
        h = approx.impulse_response(self.u, y, taps)
        if kind == "armax":
            dens = approx.hankel_denominators(h * self.u.std(axis=0), [orders.nd]) * nu
        else:
            dens = [approx.hankel_denominators(h[:, i], [n])[0] for i, n in enumerate(orders.nf)]
        yield dens
        if nu == 1:
            centred = self.u[:, 0] - self.u_mean[0], y - self.y_mean
            yield [approx.iterated_denominator(*centred, dens[0], orders.nb[0], 0)]

    def _transfers(self, thetas: list[Array], c: Array, d: Array, var: float) -> _Guess:
        pairs = list(zip(thetas, self.orders.nf, strict=True))
        dens = [_monic(theta[:nf]) for theta, nf in pairs]
        guess = _Guess([theta[nf:] for theta, nf in pairs], dens, c, d, var)
        kept = all((f[1:] == theta[:nf]).all() for f, (theta, nf) in zip(dens, pairs, strict=True))
        return guess if kept else self._with_poles(guess, dens)

    def _with_poles(self, guess: _Guess, dens: list[Array]) -> _Guess:
        """With these denominators, and the numerators that best fit the whitened data."""
        u, y = (
            approx.filtered(guess.d, guess.c, x)
            for x in (self.u - self.u_mean, self.y - self.y_mean)
        )
        counts = [max(nb, 1) for nb in self.orders.nb]
        nums = approx.numerators(
            u, np.where(self.rows(10), y, np.nan), dens, counts, [0] * len(dens)
        )
        return guess._replace(b=[b[:n] for b, n in zip(nums, self.orders.nb, strict=True)], f=dens)

    def _with_own_noise(self, guess: _Guess, kind: str) -> _Guess:
        """With the noise model of y − G u. The long model's also holds G's slow poles."""
        residual = self.measured - self.y_mean
        for b, f, x in zip(guess.b, guess.f, (self.u - self.u_mean).T, strict=True):
            if len(b):
                residual -= approx.filtered(b, f, x)
        if kind == "bj" and not self.gaps:
            long = self.long_arx(self._bridged(residual))
            (c, d), *_ = self._noises(long)[0]
            return guess._replace(c=c, d=d, var=long.variance)
        residual -= np.nanmean(residual)
        if kind == "bj" or not any(self.orders.nb):
            c, d, var = approx.arma(residual, self.orders.nc, self.orders.nd)
            return guess._replace(c=c, d=d, var=max(var, 1e-300))
        a = guess.f[0]
        c, _, var = approx.arma(
            approx.filtered(a, _ONE, self._bridged(residual)), self.orders.nc, 0
        )
        return guess._replace(c=c, d=a, var=max(var, 1e-300))

    def _noises(self, long: LongArx) -> tuple[list[tuple[Array, Array]], float]:
        nc = self.orders.nc
        fits = long.armax(self.orders.nd, [], _spread(nc))
        pairs = [(_monic(t[:nc], _NOISE_RADIUS), _monic(t[nc:])) for t in _distinct(fits)]
        return pairs, fits.misfit[0]

    def _bridged(self, y: Array) -> Array:
        if self.observed.all():
            return y
        time = np.arange(len(y))
        return np.interp(time, time[self.observed], y[self.observed])


def _only(data: Data, output: int) -> Data:
    if data.ny == 1:
        return data
    return Data(tuple(Experiment(e.u, np.ascontiguousarray(e.y[:, [output]])) for e in data))


def _distinct(fits: Reduced) -> list[Array]:
    """The best fit, and up to two others that lie in other valleys and are nearly as good."""
    thetas, misfit = [fits.theta[0]], fits.misfit.tolist()
    for theta, cost, before in zip(fits.theta[1:], misfit[1:], misfit, strict=False):
        near = before + 0.3 < cost < 1.2 * misfit[0] + 5 and len(thetas) < 3
        if near and min(np.abs(theta - other)[: fits.poles].max() for other in thetas) > 0.05:
            thetas.append(theta)
    return thetas


@lru_cache(maxsize=32)
def _spread(order: int) -> Array:
    """Denominators to start from, without the leading 1: none, and poles all over the disc."""
    draws = generator(order, "linear starts")
    starts: list[Any] = [np.zeros(order)]
    for _ in range(0 if not order else 3 if order <= 2 else 15 if order <= 20 else 1):
        radius = draws.uniform(0.6, 0.95, (order + 1) // 2)
        upper = radius[order % 2 :] * np.exp(1j * np.pi * draws.random(order // 2) ** 1.5)
        real = radius[: order % 2] * draws.choice([-1, 1])
        starts.append(np.poly([*upper, *upper.conj(), *real]).real[1:])
    return np.array(starts)


def _monic(tail: Array, radius: float = 0.9995) -> Array:
    return approx.stabilised(np.concatenate([_ONE, tail]), radius)


def _split(values: Array, counts: tuple[int, ...]) -> list[Array]:
    parts, first = [], 0
    for count in counts:
        parts.append(values[first : first + count])
        first += count
    return parts
