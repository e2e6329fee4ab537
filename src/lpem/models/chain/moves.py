"""Changes of a chain's coefficients that leave the distribution of y as it is.

Call the inner signals z = f0(u), x = G1 z + w and s = f(x). A `Move` rescales or shifts some
signals, and the neighbouring blocks undo that. A model allows the move if its parameters can
take the new coefficients, with the fixed and the tied ones respected.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from lpem.blocks.nonlinear import Nonlinearity, Polynomial, Spline
from lpem.data.signals import Array
from lpem.models.chain.centres import group_of
from lpem.models.chain.stability import Terms

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

#: (signal, channel) → a number. Channels that are left out stay as they are.
BySignal: TypeAlias = Mapping[tuple[str, int], float]


class Move(NamedTuple):
    """Factors on signals, and constants added to "u", "z" and "s".

    The factors of "w" and "v" go into the noise's numerator, and out of its variance.
    """

    scale: BySignal = MappingProxyType({})
    shift: BySignal = MappingProxyType({})

    def then(self, other: Move) -> Move:
        """Both moves, where `other` scales only signals that this one has not shifted."""
        scale = {key: self.scale.get(key, 1.0) * x for key, x in other.scale.items()}
        shift = {key: self.shift.get(key, 0.0) + x for key, x in other.shift.items()}
        return Move({**self.scale, **scale}, {**self.shift, **shift})


class Moved(NamedTuple):
    """A chain after a move."""

    theta: Array
    #: Every coefficient, and the blocks of f0 and f with their new knots and centres.
    terms: Array
    curves: list[Nonlinearity]
    #: For each filter: the factor on its output, and the constant added to its input.
    filters: list[tuple[float, float]]
    #: For each of `curves`: the factor on its input, and the constant added to it.
    inputs: list[tuple[float, float]]


def all_terms(model: Chain) -> Terms:
    """Every coefficient, in the order of the signal."""
    return model.shared("terms", lambda: Terms.of(model.structure.terms(), model.parameters))


def moved(
    model: Chain,
    move: Move,
    initial: str,
    theta: Array | None = None,
    like: Sequence[Nonlinearity] | None = None,
) -> Moved | None:
    """`model`, at θ if that is given, after `move`; None if its parameters cannot follow.

    Bounds are not looked at. With `like`, the curves keep to those knots and centres.
    """
    links, where, local = model.structure, all_terms(model), model.parameters.local
    theta = model.parameters.coordinates if theta is None else theta
    c, at = where.values(theta), 0
    found = Moved(theta, c, [], [], [])
    # Down the chain go the factor and the constant by which each channel of the signal differs.
    change = [(1.0, move.shift.get(("u", j), 0.0)) for j in range(model.nu or 0)]
    for link, signal in (("f0", "z"), ("G1", "x"), ("w", "w"), ("f", "s"), ("G2", "y"), ("v", "v")):
        blocks = getattr(links, link)
        if link in "wv":
            first = 0
            for noise in blocks:
                channels, first = range(first, first + noise.channels), first + noise.channels
                gains = [move.scale.get((link, i), 1.0) for i in channels]
                outer = [move.scale.get(("x", i), 1.0) if link == "w" else 1.0 for i in channels]
                sizes = [x / gain for x, gain in zip(outer, gains, strict=True)]
                factors = [a * b for i, a in enumerate(sizes) for b in sizes[: i + 1]]
                for gain, H in zip(gains, noise.layouts, strict=True):
                    factors += [gain] * H.nb + [1.0] * H.na
                c[at : at + len(factors)] *= factors
                at += len(factors)
        elif link.startswith("G") and blocks:
            before, change = change, []
            for i, row in enumerate(blocks):
                after, passed = move.scale.get((signal, i), 1.0), 0.0
                for G, (scale, shift) in zip(row, before, strict=True):
                    middle, end = at + G.nb, at + len(G.terms)
                    c[at:middle] *= after / scale
                    found.filters.append((after, shift))
                    if shift and G.num_terms != (0,):
                        num, den = c[at:middle].tolist(), [1.0, *c[middle:end].tolist()]
                        top = num[-1] if G.nb > 1 and _is_local(where, local, middle) else sum(num)
                        bottom = den[-1] if G.na and _is_local(where, local, end) else sum(den)
                        # From rest a constant is a step, and a filter with memory shows it.
                        if not bottom or (initial == "zero" and len(G.terms) + G.delay > 1):
                            return None
                        passed += top / bottom * shift
                    at = end
                change.append((after, passed))
        elif blocks:
            for i, f in enumerate(blocks):
                gain, lift = move.scale.get((signal, i), 1.0), move.shift.get((signal, i), 0.0)
                own, target = slice(at, at + len(f.terms)), like and like[len(found.curves)]
                if isinstance(f, Polynomial) and not group_of(model, f.terms):
                    target = f
                outcome = _through_curve(f, c[own], (*change[i], gain), lift, target or None)
                if outcome is None:
                    return None
                found.curves.append(outcome[0])
                found.inputs.append(change[i])
                c[own], change[i], at = outcome[1], (gain, outcome[2]), own.stop
    if links.G1 or links.G2:
        if any(scale != 1 for scale, _ in change):
            return None
        c[at:] -= [shift for _, shift in change]
    solved = where.solved(c, theta)
    return None if solved is None else found._replace(theta=solved)


def _is_local(where: Terms, local: Array, end: int) -> bool:
    return where.indices[end - 1] >= 0 and bool(local[where.indices[end - 1]])


def _through_curve(
    f: Nonlinearity,
    values: Array,
    change: tuple[float, float, float],
    lift: float,
    like: Nonlinearity | None,
) -> tuple[Nonlinearity, Array, float] | None:
    """The new block, its values, and the constant that it adds to its output."""
    scale, shift, gain = change
    constant = 0.0
    if isinstance(f, Spline):
        if f.knots is None:
            scale, shift = 1.0, 0.0  # its knots will be placed wherever its input lies
        elif (scale, shift) != (1, 0) and not f.movable:
            return None
    if math.isnan(shift) and (f.centre or isinstance(f, Polynomial | Spline)):
        return f, np.full_like(values, np.nan), shift
    if (scale, shift, gain) != (1, 0, 1):
        if like is None:
            result = f.transformed(values, scale, shift, gain)
        else:
            result = f.transformed_onto(like, values, scale, shift, gain)
        if result is None:
            return None
        f, values, constant = result
    lifted = f.lifted(values, lift) if lift else values
    return None if lifted is None else (f, lifted, lift - constant)
