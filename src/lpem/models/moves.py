"""Changes of a chain's coefficients that leave the distribution of y as it is.

Call the inner signals z = f0(u), x = G1 z + w and s = f(x). A `Move` rescales or shifts some
signals, and the neighbouring blocks undo that. A model allows the move if its parameters can
take the new coefficients, with the fixed and the tied ones respected.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from lpem._core.poles import settling_time
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Nonlinearity, Spline
from lpem.blocks.param import Coefficient, Param, has_param
from lpem.blocks.tf import TF
from lpem.models.chain import Chain
from lpem.signals import Array

#: Some coefficients, each with the value it should take.
Wanted: TypeAlias = list[tuple[Coefficient, float]]
BySignal: TypeAlias = Mapping[int, float]


@dataclass(frozen=True)
class Move:
    """What happens to each signal, by channel. Channels left out stay as they are."""

    #: Factors. Those of "w" and "v" go into the noise's numerator, and out of its variance.
    scale: Mapping[str, BySignal] = field(default_factory=dict)
    #: Constants added to "u", "z", "s" and "y".
    shift: Mapping[str, BySignal] = field(default_factory=dict)
    #: Of "z" and "s", those whose block keeps a constant that it would otherwise pass on.
    keep: tuple[str, ...] = ()


class _Impossible(Exception):
    """No block of this kind makes the move."""


def moved(model: Chain, move: Move, initial: str) -> Chain | None:
    """`model` after `move`, or None if its parameters cannot follow within their bounds."""
    outcome = _outcome(model, move, initial)
    if outcome is None:
        return None
    wanted, curves = outcome
    result = with_wanted(model, wanted)
    if result is None:
        return None
    changes = {
        link: tuple(
            new.with_terms(old.terms)
            for new, old in zip(blocks, getattr(result.links, link), strict=True)
        )
        for link, blocks in curves.items()
        if any(new is not old for new, old in zip(blocks, getattr(model.links, link), strict=True))
    }
    return result.with_links(**changes) if changes else result


def moved_values(model: Chain, move: Move, initial: str) -> dict[str, float] | None:
    """The values that `move` gives, whatever the bounds, or None if the model does not allow it.

    A move takes a spline's knots along. Here they stay, and the values sample the moved curve.
    """
    outcome = _outcome(model, move, initial, resample=True)
    return None if outcome is None else _solve(outcome[0])


def with_wanted(model: Chain, wanted: Wanted) -> Chain | None:
    """`model` with the `wanted` coefficients, or None if its parameters cannot take them."""
    values = _solve(wanted)
    if values is None:
        return None
    parameters, changes = model.parameters, {}
    for name, value in values.items():
        i = parameters.index[name]
        if value < parameters.lower[i] or value > parameters.upper[i]:
            return None
        if value != parameters.values[i]:
            changes[name] = None if math.isnan(value) else value
    return model.valued(changes) if changes else model


def reflected(model: Chain) -> Chain:
    """With the zeros of free noise filters inside the unit circle, and the same spectra."""
    for noise in (*model.links.w, *model.links.v):
        if noise.channels > 1 or noise.initial == "zero" or len(noise.terms) < 3:
            continue
        H = noise.filters[0]
        num = H.values[: H.nb]
        if not has_param(H.num_terms) or np.isnan(num).any() or not num[0]:
            continue
        if settling_time(num) >= 0:
            continue
        zeros = np.roots(num)
        outside = np.abs(zeros) > 1
        if outside.any():
            gain = float(np.abs(zeros[outside]).prod())
            zeros[outside] = 1 / zeros[outside].conj()
            num = num[0] * np.poly(zeros).real
            own = noise.terms[: 1 + H.nb]
            others = list(model.terms)
            for c in own:
                others.remove(c)
            for values in ([noise.var * gain**2, *num], [noise.var, *(gain * num)]):
                wanted = [*zip(own, values, strict=True), *((c, float(c)) for c in others)]
                if result := with_wanted(model, wanted):
                    model = result
                    break
    return model


def static_gain(G: TF) -> float:
    """G(1), which is infinite for an integrator."""
    values = G.values
    den = 1 + float(values[G.nb :].sum())
    return float(values[: G.nb].sum()) / den if den else math.inf


def _solve(wanted: Wanted) -> dict[str, float] | None:
    """Name → value. NaN stands for a value that is not known yet, and contradicts nothing."""
    values: dict[str, float] = {}
    for term, value in wanted:
        if isinstance(term, Param) and term.gain:
            value = (value - term.shift) / term.gain
            have = values.setdefault(term.name, value)
        else:
            have = float(term)
        if abs(value - have) > 1e-10 * abs(have) or math.isinf(value):
            return None
    return values


def _outcome(
    model: Chain, move: Move, initial: str, resample: bool = False
) -> tuple[Wanted, dict[str, Sequence[Nonlinearity]]] | None:
    """Walk down the chain, carrying the factor and the constant by which each signal differs."""
    links = model.links
    wanted: Wanted = []
    curves: dict[str, Sequence[Nonlinearity]] = {}
    scale: BySignal = {}
    shift = move.shift.get("u", {})
    try:
        for link, signal in (("f0", "z"), ("G1", "x"), ("f", "s"), ("G2", "y")):
            blocks, after = getattr(links, link), move.scale.get(signal, {})
            if not blocks:
                continue
            if link.startswith("G"):
                shift = _through_filters(blocks, scale, shift, after, initial, wanted)
            else:
                curves[link], passed = [], {}
                for i, f in enumerate(blocks):
                    change = scale.get(i, 1.0), shift.get(i, 0.0), after.get(i, 1.0)
                    lift = move.shift.get(signal, {}).get(i, 0.0)
                    g, values, passed[i] = _through_curve(f, change, lift, signal in move.keep)
                    if resample and isinstance(f, Spline) and g is not f:
                        values = g.evaluate(np.asarray(f.knots), values)
                    curves[link] = [*curves[link], g]
                    wanted += zip(f.terms, values.tolist(), strict=True)
                shift = passed
            scale = after
    except _Impossible:
        return None
    if any(factor != 1 for factor in scale.values()):
        return None
    _through_noises(links.w, move.scale.get("x", {}), move.scale.get("w", {}), wanted)
    _through_noises(links.v, {}, move.scale.get("v", {}), wanted)
    for i, term in enumerate(links.offset):
        change_y = move.shift.get("y", {}).get(i, 0.0) - shift.get(i, 0.0)
        wanted.append((term, float(term) + change_y))
    return wanted, curves


def _through_curve(
    f: Nonlinearity, change: tuple[float, float, float], lift: float, keep: bool
) -> tuple[Nonlinearity, Array, float]:
    """The new block, its values, and the constant that it adds to its output."""
    scale, shift, gain = change
    values, constant = f.values, 0.0
    if isinstance(f, Spline) and f.knots is None:
        scale, shift = 1.0, 0.0  # its knots will be placed wherever its input lies
    if isinstance(f, Spline) and (scale, shift) != (1, 0) and (not f.movable or math.isnan(shift)):
        raise _Impossible
    if (scale, shift, gain) != (1, 0, 1):
        result = f.transformed(values, scale, shift, gain)
        if result is None:
            raise _Impossible
        f, values, constant = result
    if keep:
        lift, constant = lift + constant, constant
    if lift:
        lifted = f.lifted(values, lift)
        if lifted is None:
            raise _Impossible
        values = lifted
    return f, values, lift - constant


def _through_filters(
    rows: Sequence[Sequence[TF]],
    before: BySignal,
    shift: BySignal,
    after: BySignal,
    initial: str,
    wanted: Wanted,
) -> BySignal:
    """Rescale the numerators; return the constants that reach the outputs."""
    passed = dict.fromkeys(range(len(rows)), 0.0)
    for i, row in enumerate(rows):
        for j, G in enumerate(row):
            factor = after.get(i, 1.0) / before.get(j, 1.0)
            wanted += _scaled(G, factor)
            if shift.get(j, 0.0) and any(term != 0 for term in G.num_terms):
                gain = static_gain(G)
                # From rest a constant is a step, and a filter with memory shows it.
                if math.isinf(gain) or (initial == "zero" and len(G.terms) + G.delay > 1):
                    raise _Impossible
                passed[i] += factor * gain * shift[j]
    return passed


def _through_noises(
    noises: Iterable[Noise], scale: BySignal, gain: BySignal, wanted: Wanted
) -> None:
    first = 0
    for noise in noises:
        channels = range(first, first + noise.channels)
        first += noise.channels
        factors = [scale.get(i, 1.0) / gain.get(i, 1.0) for i in channels]
        products = (a * b for i, a in enumerate(factors) for b in factors[: i + 1])
        wanted += ((c, float(c) * k) for c, k in zip(noise.var_terms, products, strict=True))
        for i, H in zip(channels, noise.filters, strict=True):
            wanted += _scaled(H, gain.get(i, 1.0))


def _scaled(G: TF, factor: float) -> Wanted:
    return [(c, float(c) * (factor if k < G.nb else 1)) for k, c in enumerate(G.terms)]
