"""The freedom that a chain's parameters have beyond what y can show, and the pins that remove it.

Gain can move between neighbouring blocks, a constant between a nonlinearity and the offset, and
a noise's size between its variance and its filter. A search keeps off those directions, and the
result meets a pin for each. `moves` makes the changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from scipy.linalg.lapack import dtrtrs

from lpem.blocks.nonlinear import Function, Polynomial, Spline
from lpem.blocks.param import Param, has_param
from lpem.blocks.shift import Shifted
from lpem.data.signals import Array, Mask
from lpem.models.chain.moves import BySignal, Move, Moved, all_terms, moved
from lpem.models.chain.stability import is_slow

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_OMEGA = np.linspace(0, np.pi, 129)
_ZOOM = np.linspace(0, 1, 33)
_STEP = 1e-7


class Freedom(NamedTuple):
    """A family of moves: of a signal's `scale`, or of the constant in it."""

    signal: str
    channel: int
    #: The power of the factor that each signal takes; empty for a constant.
    scale: BySignal
    #: The power of the factor in each parameter, or for a constant whether the parameter moves.
    powers: Array

    def move(self, t: float, sign: int = 1) -> Move:
        """The move by the factor ±exp(t), or by the constant t."""
        if not self.scale:
            return Move({}, {(self.signal, self.channel): t})
        return Move({key: (sign * math.exp(t)) ** n for key, n in self.scale.items()})


class Inputs(NamedTuple):
    """The signal that enters each of f0 and f on the estimation data."""

    spread: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]
    #: Gives the gradient of the logarithm of each spread by the coordinates.
    gradients: Callable[[], Array]


class Pinned(NamedTuple):
    """The equivalent model that meets every pin."""

    move: Move
    moved: Moved
    pins: tuple[str, ...]
    jacobian: Callable[[], Array]


def centred(model: C, levels: Sequence[float], initial: str) -> C:
    """The same model in terms of u − `levels`, if it allows that; else as it is."""
    if not model.shared(("shifts", initial), lambda: _allows_levels(model, initial)):
        return model
    old = model.levels or (0.0,) * len(levels)
    move = Move({}, {("u", j): a - b for j, (a, b) in enumerate(zip(old, levels, strict=True))})
    if np.isnan(model.parameters.coordinates).all():
        return model._copy(levels=tuple(levels))
    found = moved(model, move, initial)
    if found is None:
        return model
    return model.with_coordinates(found.theta, None, found.curves, levels=tuple(levels))


def freedoms(model: Chain, initial: str) -> list[Freedom]:
    """Those of `model`, ordered so that pinning one leaves the earlier pins met."""
    return model.shared(("freedoms", initial), lambda: list(_freedoms(model, initial)))


def free_gains(model: Chain, initial: str, samples: int, searched: Any) -> list[tuple[Array, Mask]]:
    """For each gain that a search of these entries could move, the first block that it changes.

    A bound may be in the way of the gain at which the search begins, and leaves it free.
    """
    if not (found := freedoms(model, initial)):
        return []
    roles, p, gains = model.roles, model.parameters, []
    free = roles.process & (not np.count_nonzero(p.coordinates[roles.process & roles.variances]))
    free[searched] = True
    free |= redundant(model, initial, samples)  # which others make up for
    free &= roles.variances | p.unbounded
    blocks = model.shared("blocks", lambda: [p.used_by(b.terms) for b in model.structure.blocks()])
    for freedom in found:
        changed = freedom.powers != 0
        if freedom.scale and free[changed].all():
            block = next(block for block in blocks if (block & changed).any())
            gains.append((freedom.powers, block))
    return gains


def beside_held_noise(model: Chain, initial: str, searched: Mask) -> list[int]:
    """The inputs of f whose gain a search could move as if it moved a w that it holds."""
    p = model.parameters
    held = model.roles.process & ~searched
    if not np.count_nonzero(p.coordinates[held & model.roles.variances]):
        return []
    free = searched & p.unbounded
    return [
        one.channel
        for one in freedoms(model, initial)
        if one.signal == "x"
        and held[one.powers != 0].any()
        and (free | held)[one.powers != 0].all()
    ]


def redundant(model: Chain, initial: str, samples: int) -> Mask:
    """One coefficient of each curve whose constant another block can take up."""
    held, p = np.zeros(len(model.parameters), dtype=bool), model.parameters
    for freedom in freedoms(model, initial):
        changed = freedom.powers != 0
        if not (freedom.scale or _drifts(model, freedom, samples)) and p.unbounded[changed].all():
            f = _curve(model, freedom)[1]
            held[p.index[f.terms[len(f.terms) // 2 if isinstance(f, Spline) else 0].name]] = True
    return held


def pinned(model: Chain, initial: str, samples: int, inputs: Inputs, rescale: bool) -> Pinned:
    """`model` for the inputs as they were measured, under every pin that keeps to the bounds.

    Signs are settled too: the filters next to a nonlinearity have positive gain where the
    nonlinearity can make up for it.
    """
    p, links = model.parameters, model.structure
    move = Move({}, {("u", j): level for j, level in enumerate(model.levels)})
    here = moved(model, move, initial)
    assert here is not None
    met: list[tuple[Freedom, Callable[[Moved], float]]] = []
    pins = []

    def tried(step: Move) -> bool:
        nonlocal move, here
        after = moved(model, move.then(step), initial)
        if after is None or np.count_nonzero((after.theta < p.lower) | (after.theta > p.upper)):
            return False
        move, here = move.then(step), after
        return True

    found = freedoms(model, initial)
    for freedom in sorted(found, key=lambda one: (one.signal != "z") + (one.signal == "s")):
        if (
            rescale
            and freedom.scale
            and freedom.signal in "zxs"
            and _is_negative(model, here, freedom, inputs)
        ):
            tried(freedom.move(0, -1))
    for freedom in found:
        excess: Callable[[Moved], float]
        if freedom.signal == "x":
            name = _name(model, "f", freedom.channel)
            pin = f"the input of {name} has unit standard deviation"
            excess = partial(_log_spread, len(links.f0) + freedom.channel, inputs)
        elif freedom.signal in "wv":
            name = _name(model, freedom.signal, freedom.channel)
            pin = f"the filter of {name} has a leading coefficient of size 1"
            powers = np.append(freedom.powers, 0)[all_terms(model).indices]
            excess = partial(_log_term, np.flatnonzero(powers == 1)[0])
        elif freedom.scale:
            link = "G1" if freedom.signal == "z" and links.G1 else "G2"
            pin = f"{_name(model, link, freedom.channel)} has unit peak gain"
            column = _column(model, link, freedom.channel)
            excess = partial(_log_gain, column, _peak(column, here))
        elif not _drifts(model, freedom, samples):
            k, f = _curve(model, freedom)
            anchor = _anchor(model, k, here, inputs)
            name = _name(model, "f0" if freedom.signal == "z" else "f", freedom.channel)
            pin = f"{name} is zero at {anchor:.4g}"
            excess = partial(_at, k, _spans(model)[id(f)], anchor)
        else:
            continue
        if math.isfinite(amount := excess(here)) and tried(freedom.move(-amount * rescale)):
            met.append((freedom, excess))
            pins.append(pin)

    def jacobian() -> Array:
        """By differences in the coordinates and in the amount of each move, which the pins set."""
        base, theta, count = here, p.coordinates, len(p)

        def outcome(at: Array, step: Move) -> Array:
            after = moved(model, move.then(step), initial, at, base.curves) or base
            return np.append(after.theta, [excess(after) for _, excess in met])

        centre, slopes = outcome(theta, Move()), np.eye(count + len(met))
        touched = np.any([one.powers for one in found], axis=0) | ~model.roles.noise_only
        for i in touched.nonzero()[0].tolist():
            ahead, x = theta.copy(), theta.item(i)
            ahead[i] += _STEP * (abs(x) or 1.0)
            slopes[:, i] = (outcome(ahead, Move()) - centre) / (ahead[i] - x)
        for k, (freedom, _) in enumerate(met):
            step = (
                _STEP
                if freedom.scale
                else _STEP * np.abs(base.theta[freedom.powers != 0]).max() or _STEP
            )
            slopes[:, count + k] = (outcome(theta, freedom.move(step)) - centre) / step
        if spreads := [(k, one.channel) for k, (one, _) in enumerate(met) if one.signal == "x"]:
            gradients = inputs.gradients()
            for k, channel in spreads:
                slopes[count + k, :count] += gradients[channel]
        fixed = slopes[:count, :count]
        if not met:
            return fixed
        amounts = dtrtrs(slopes[count:, count:], slopes[count:, :count], lower=1)[0]
        pull = slopes[:count, count:] @ amounts
        # What a pin holds has no error at all.
        return np.where(np.abs(fixed - pull) < 10 * _STEP * np.abs(fixed), 0.0, fixed - pull)

    return Pinned(move, here, tuple(pins), jacobian)


def _generic(model: Chain) -> Array:
    """Values at which no coefficient vanishes by accident."""
    theta, curves = model.parameters.coordinates, model.structure.f0 + model.structure.f
    own = model.parameters.used_by(c for f in curves if isinstance(f, Function) for c in f.terms)
    return np.where(
        own & np.isfinite(theta) & (theta != 0), theta, 0.1 + 0.01 * np.arange(len(theta))
    )


def _allows_levels(model: Chain, initial: str) -> bool:
    """Whether a constant in any input can be undone, and with no bound in the way."""
    p, theta = model.parameters, _generic(model)
    found = moved(
        model, Move({}, {("u", j): 0.37 + j for j in range(model.nu or 0)}), initial, theta
    )
    if found is None or not model.nu:
        return False
    return bool(p.unbounded[found.theta != theta].all())


def _freedoms(model: Chain, initial: str) -> Iterator[Freedom]:
    theta = _generic(model)
    for signal, channel, ways in _possible_freedoms(model):
        for scale in ways:
            trial = Freedom(signal, channel, scale, theta)
            if found := moved(model, trial.move(math.log(2)), initial, theta):
                powers = (
                    np.log2(np.abs(found.theta / theta)).round(6) if scale else found.theta != theta
                )
                if powers.any():
                    yield trial._replace(powers=powers.astype(float))
                    break


def _possible_freedoms(model: Chain) -> Iterator[tuple[str, int, Sequence[BySignal]]]:
    """For each pin that is worth a test, the ways in which it might be reached."""
    links = model.structure
    for i, (row, f) in enumerate(zip(links.G1, links.f, strict=False)):
        if any(has_param(G.num_terms) for G in row) or (
            len(links.f0) == 1 and has_param(links.f0[0].terms)
        ):
            # The powers of a factor on x that other signals might need: f(k x) = kⁿ f(x), say.
            fixed = [n for n, c in enumerate(f.terms) if n > 1 and not isinstance(c, Param) and c]
            yield "x", i, [
                {("x", i): 1, ("s", i): power, **source, **noise}
                for source in ([{}, {("z", 0): 1}] if links.f0 else [{}])
                for noise in ([{}, {("w", i): 1}] if links.w else [{}])
                for power in [0, 1, *(fixed if isinstance(f, Polynomial) else ())]
            ]  # fmt: skip
    for signal, curves, rows in ("z", links.f0, links.G1 or links.G2), ("s", links.f, links.G2):
        for j in range(len(curves) if rows else 0):
            if any(has_param(row[j].num_terms) for row in rows):
                yield signal, j, [{(signal, j): -1}]
    for signal, curves in ("z", links.f0), ("s", links.f):
        for i, f in enumerate(curves):
            if f.terms and isinstance(f.terms[0], Param):
                yield signal, i, [{}]
    for link in "wv":
        for i, H in enumerate(H for noise in getattr(links, link) for H in noise.filters):
            if isinstance(H.terms[0], Param):
                yield link, i, [{(link, i): 1}]


def _drifts(model: Chain, freedom: Freedom, samples: int) -> bool:
    """Whether the constant goes into a slow filter, which makes it a ramp that y shows."""
    return (freedom.signal == "z" or bool(model.structure.G2)) and is_slow(model, samples)


def _curve(model: Chain, freedom: Freedom) -> tuple[int, Any]:
    """The place among f0 and f of the curve that gives the freedom's signal, and that curve."""
    links = model.structure
    k = freedom.channel + len(links.f0) * (freedom.signal == "s")
    return k, (links.f0 + links.f)[k]


def _spans(model: Chain) -> dict[int, slice]:
    """Where the terms of each block of the structure lie among all."""
    blocks = list(model.structure.blocks())
    ends = accumulate(len(block.terms) for block in blocks)
    return {id(b): slice(end - len(b.terms), end) for b, end in zip(blocks, ends, strict=True)}


def _name(model: Chain, link: str, i: int) -> str:
    name, blocks = model.labels[link], getattr(model.structure, link)
    if link.startswith("G"):
        return name if len(blocks[0]) == 1 else f"column {i} of {name}"
    return name if len(blocks) == 1 else f"{name}[{i}]"


def _column(
    model: Chain, link: str, j: int, row: int | None = None
) -> list[Callable[[Moved], tuple[Shifted, Shifted]]]:
    """For each filter of a column, or else of a `row`, what gives its numerator and denominator."""
    rows, spans = getattr(model.structure, link), _spans(model)
    indices, local = all_terms(model).indices, np.append(model.parameters.local, False)

    def sides(G: Any, span: slice, at: Moved) -> tuple[Shifted, Shifted]:
        c, centres = at.terms[span], local[indices[span]]
        num = Shifted(c[: G.nb], float(centres[G.nb - 1]))
        return num, Shifted(np.append(1.0, c[G.nb :]), float(G.na and centres[-1]))

    return [
        partial(sides, G, spans[id(G)])
        for G in ([one[j] for one in rows] if row is None else rows[row])
    ]


def _power(column: Sequence[Callable[..., Any]], omega: Any, at: Moved) -> Any:
    z = np.exp(1j * omega)
    return sum(
        abs(num(z)) ** 2 / (abs(den(z)) ** 2 + 1e-300) for num, den in (G(at) for G in column)
    )


def _peak(column: Sequence[Callable[..., Any]], at: Moved) -> float:
    """The ω at which the power is largest: on a grid with the poles' angles, then zoomed in."""
    angles = [
        np.abs(np.angle(den.roots())) for _, den in (G(at) for G in column) if len(den[0]) > 2
    ]
    omega = np.sort(np.concatenate([_OMEGA, *angles]))
    for _ in range(5):
        best = int(np.argmax(_power(column, omega, at)))
        peak, low = float(omega[best]), omega[max(best - 2, 0)]
        if peak == 0:
            break
        omega = np.sort(np.append(low + (omega[min(best + 2, len(omega) - 1)] - low) * _ZOOM, peak))
    return peak


def _log(size: float) -> float:
    return math.log(size) if size > 0 else math.nan


def _log_gain(column: Sequence[Callable[..., Any]], omega: float, at: Moved) -> float:
    """To first order, a peak's height changes as the gain at its frequency does."""
    return _log(float(_power(column, omega, at))) / 2


def _log_spread(k: int, inputs: Inputs, at: Moved) -> float:
    return _log(abs(at.inputs[k][0]) * inputs.spread[k])


def _log_term(index: int, at: Moved) -> float:
    return _log(abs(at.terms[index]))


def _at(k: int, span: slice, x: float, at: Moved) -> float:
    return float(at.curves[k].evaluate(np.array([x]), at.terms[span])[0])


def _range(k: int, at: Moved, inputs: Inputs) -> list[float]:
    scale, shift = at.inputs[k]
    return sorted(scale * x + shift for x in (inputs.low[k], inputs.high[k]))


def _anchor(model: Chain, k: int, at: Moved, inputs: Inputs) -> float:
    """Where a nonlinearity is made zero: at 0, unless that lies far from the data."""
    (low, high), f = _range(k, at, inputs), at.curves[k]
    if isinstance(f, Spline):
        knots = np.asarray(f.knots)
        return 0.0 if knots[0] <= 0 <= knots[-1] else float(knots[len(knots) // 2])
    # Before another curve, f0(0) = 0 could put x far from where that one is known.
    reach = 0 if k < len(model.structure.f0) and model.structure.f else 2 * (high - low)
    return 0.0 if low - reach <= 0 <= high + reach else f.centre or (low + high) / 2


def _is_negative(model: Chain, at: Moved, freedom: Freedom, inputs: Inputs) -> bool:
    """Whether f0 falls before another curve; else, the static gain of the first filter in use."""
    links, j = model.structure, freedom.channel
    if freedom.signal == "z" and links.G1:
        span = _spans(model)[id(links.f0[j])]
        low, high = at.curves[j].evaluate(np.array(_range(j, at, inputs)), at.terms[span])
        return bool(high < low)
    for G in _column(model, "G1", 0, j) if freedom.signal == "x" else _column(model, "G2", j):
        num, den = G(at)
        if num.coefficients.any():
            plain = num.about(0.0)
            slight = not num.centre and abs(plain.sum()) < 0.05 * np.abs(plain).sum()
            return bool((plain[np.argmax(np.abs(plain))] if slight else num(1.0) * den(1.0)) < 0)
    return False
