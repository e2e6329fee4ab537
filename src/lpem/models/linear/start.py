"""Start values for ARX, ARMAX, output-error and Box-Jenkins models, one output at a time.

A long ARX model gives the innovations, also under feedback and for an unstable plant, as long as
the predictor forgets within its lags. Where it does not, as under fast sampling, they come from an
output-error model and an autoregression of its errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lpem._core.linear.burg import autoregression, innovations
from lpem._core.linear.poles import decay_rate
from lpem.blocks.shift import Shifted
from lpem.blocks.tf import TF
from lpem.data.parts import ever_longer
from lpem.data.signals import Array, Data
from lpem.models.chain.start import approximation as approx
from lpem.models.chain.start.approximation import LAGS, Orders, Rational, Record
from lpem.models.chain.start.draft import Draft, is_crowded, with_given_values

if TYPE_CHECKING:
    from lpem.models.linear.model import LinearModel

L = TypeVar("L", bound="LinearModel")

_FORGOTTEN = 3.0  # time constants within which a transient has died out, as far as a start cares
_SEEN = 30.0  # time constants that a part of the data must last to stand for the whole
_SHOWN = 300.0  # noise variances that the plant must explain in it
_EXACT = 1e-9  # errors with this share of the power of y are the regression's own rounding


def start_values(model: L, data: Data, initial: str) -> L:
    """The model with a value for every parameter that has none, or an unstable one."""
    given = with_given_values(model)
    noise = model.structure.v[0]
    for H in noise.filters:
        if given.knows(H.num_terms) and decay_rate(*given.polynomials(H)[0]) <= 0:
            given.forget(H.num_terms)
        if given.knows(H.den_terms) and decay_rate(*given.polynomials(H)[1]) <= 0:
            given.forget(H.den_terms)
    if not np.count_nonzero(np.isnan(given.theta)):
        return given.model()
    for part, _ in ever_longer(
        data, initial, 256 * max(model.layout.sizes[3] // model.ny, 4) + 8 * model.layout.dead_time
    ):
        draft, u, y = Draft(given.model()), part.joined("u"), part.joined("y")
        rates = [_set_output(draft, i, u, y[:, i], part.lengths) for i in range(model.ny)]
        if min(rates) * max(part.lengths) > _SEEN:
            break
    return draft.model()


def _set_output(draft: Draft[Any], output: int, u: Array, y: Array, lengths: list[int]) -> float:
    """Set the parameters of one output. Returns the rate at which its slowest mode decays.

    That is 0 if the record shows too little of the plant to tell.
    """
    model = draft.template
    links, kind = model.structure, model.kind
    row = links.G2[output] if links.G2 else ()
    used = [j for j, G in enumerate(row) if G.terms != (0,)]
    filters, H = [row[j] for j in used], links.v[0].filters[output]
    counts, delays = [G.nb for G in filters], [G.delay for G in filters]
    record = Record.of(u[:, used], y, lengths, max(delays, default=0))
    if kind in ("arx", "armax") or not filters:
        fit, variance = _with_common_poles(record, Orders(counts, delays, H.na), H.nb)
        left = variance
        nums, dens, noise = fit.nums[:-1], [fit.den] * len(filters), (fit.nums[-1], fit.den)
    else:
        poles = [G.na for G in filters]
        fits, (_, errors, growth) = approx.separately(record, counts, delays, poles, kind == "bj")
        approx.refuse_unstable(growth, max(lengths))
        nums, dens = [fit.nums[0] for fit in fits], [fit.den for fit in fits]
        left = errors.dot(errors) / record.count
        fit, variance = _with_common_poles(
            record.between(record.signals[:0], errors), Orders([], [], H.na), H.nb
        )
        noise = fit.nums[-1], fit.den
    mean = float(y.sum()) / len(y)
    level = mean if mean == mean else float(np.nanmean(y)) if (y == y).any() else 0.0
    for j, G, num, den in zip(used, filters, nums, dens, strict=True):
        draft.set_filter(G, num, den)
        if not model.levels and den(1.0):
            level -= num(1.0) / den(1.0) * float(u[:, j].mean())
    draft.set(links.offset[output : output + 1], [level])
    plant_rate = min([decay_rate(*den) for den in dens], default=np.inf)
    power = float(record.signals[-1].dot(record.signals[-1])) / len(y)
    if variance > _EXACT * power or plant_rate <= 0:
        _set_noise(
            draft, output, H, *noise, variance, bool(filters) and kind in ("arx", "armax"), len(y)
        )
    return plant_rate if (power - left) * record.count > _SHOWN * left else 0.0


def _set_noise(
    draft: Draft[Any],
    output: int,
    H: TF,
    c: Shifted,
    d: Shifted,
    variance: float,
    tied: bool,
    samples: int,
) -> None:
    c = approx.stabilised(Shifted(c.coefficients / c.coefficients[0], c.centre), samples)
    draft.set_polynomial(H.num_terms, c, tied and is_crowded(H, c))
    if not tied:
        draft.set(H.den_terms, approx.stabilised(d, samples // 100 + 1).about(0.0)[1:])
    first = output * (output + 1) // 2
    draft.set(
        draft.template.structure.v[0].var_terms[first : first + output + 1],
        [0.0] * output + [variance],
    )


def _with_common_poles(record: Record, orders: Orders, count: int) -> tuple[Rational, float]:
    """A y = Σ Bᵢ uᵢ + C e and the variance of e. C, of `count` coefficients, comes last."""
    if count == 1:
        one = Shifted(np.ones(1), 0.0)
        unfiltered = record.spread_poles(orders, 1e3, 1e3)
        fit = record.regressed(orders, unfiltered)[1]
        errors = approx.response(fit.den, one, 0, record.signals[-1])
        for i, num in enumerate(fit.nums):
            errors -= approx.response(num, one, orders.delays[i], record.signals[i])
        errors = errors[
            record.without_first(
                max([orders.poles, *orders.counts]) + max(orders.delays, default=0)
            ).weights
            > 0
        ]
        return fit._replace(nums=[*fit.nums, one]), float(errors.var()) if len(errors) else 1.0
    lags = LAGS + 2 * max(orders.poles, count)
    whitener, e = record.long_arx(orders.delays, lags)
    both = Orders([*orders.counts, count], [*orders.delays, 0], orders.poles)

    def extended(e: Array) -> Record:
        """With e as one more input, nothing is left for noise to bias."""
        other = record.between(np.vstack([record.signals[:-1], e]), record.signals[-1])
        other.weights = record.weights * (e != 0)
        return other

    variance = float(e.dot(e)) / (int(np.count_nonzero(e)) or 1)
    fit = extended(e).regressed(both, record.spread_poles(both, 1e3, 1e3))[1]
    if approx.is_crowded(fit.den):  # the regression then weighs the fast errors far too much
        fit = extended(e).iterated(both, record.spread_poles(both, 1.0))[1]
    rate = min(
        abs(decay_rate(*fit.nums[-1])),
        np.inf if decay_rate(*fit.den) < 0 else 4 * decay_rate(*fit.den),
    )
    if rate * (len(whitener) - 1) > _FORGOTTEN or not orders.counts:
        return fit, variance
    plant, errors, _ = approx.output_error(record, orders)
    a, other = autoregression(record.settled(errors), LAGS)
    if other < variance:
        return extended(innovations(a, errors)).iterated(both, plant.den)[1], other
    return fit, variance
