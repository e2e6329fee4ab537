"""Where the poles and zeros of a chain lie: how slow it is, its edges, and its canonical form."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from lpem._core.linear.poles import decay_rate
from lpem.blocks.nonlinear import Sigmoid
from lpem.blocks.param import Coefficient, Parameters, has_param
from lpem.blocks.shift import Shifted
from lpem.data.signals import Array, Mask

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

#: A filter is slow if its records last fewer of its time constants than this.
SLOW = 2.0
#: Nepers by which a mode must grow over a record for its plant to count as unstable.
UNSTABLE = 20.0
_NEAR = 0.1  # to the unit circle: the roots that one step might take across it
#: By which a search stays inside it. About an input other than zero, the offset of a slower plant
#: would be too large to round well, so there the margin is also this share of 1 / samples.
_MARGIN, _CENTRED_MARGIN = 1e-9, 3e-4
_SETTLING = 6.0  # time constants after which a start state no longer misleads


class Terms(NamedTuple):
    """Some coefficients as a function of the coordinates: constant + gains · θ[indices]."""

    constant: Array
    gains: Array
    indices: Any

    @classmethod
    def of(cls, terms: Sequence[Coefficient], parameters: Parameters) -> Terms:
        """A number has the gain 0 and the index −1."""
        rows = [
            (c, 0.0, -1)
            if isinstance(c, int | float)
            else (c.shift, c.gain, parameters.index[c.name])
            for c in terms
        ]
        constant, gains, indices = np.array(rows, dtype=float).reshape(-1, 3).T
        return cls(constant, gains, indices.astype(np.intp))

    def values(self, theta: Array) -> Array:
        """The coefficients at θ."""
        return self.constant + self.gains * np.append(theta, 0.0)[self.indices]

    def polynomial(self, parameters: Parameters, theta: Array | None = None) -> Shifted:
        """As that of a filter, at θ or at the current values."""
        last = self.indices[-1]
        values = self.values(parameters.coordinates if theta is None else theta)
        return Shifted(values, float(last >= 0 and parameters.local[last]))

    def solved(self, values: Array, theta: Array) -> Array | None:
        """θ changed so that the coefficients have these values; None if no θ gives them.

        NaN stands for a value that is not known yet, and contradicts nothing.
        """
        free, theta = self.gains != 0, theta.copy()
        theta[self.indices[free]] = (values[free] - self.constant[free]) / self.gains[free]
        missed = np.abs(self.values(theta) - values) > 1e-10 * np.abs(values)
        return None if np.count_nonzero(missed | np.isinf(values)) else theta


def denominators(model: Chain) -> list[Terms]:
    """Those of the filters of G1 and G2."""
    return model.shared("denominators", lambda: [
        Terms.of((1.0, *G.den_terms), model.parameters) for G in model.structure.filters()
    ])  # fmt: skip


def rates(model: Chain, theta: Array | None = None) -> list[float]:
    """The `decay_rate` of each filter of G1 and G2."""
    return [decay_rate(*den.polynomial(model.parameters, theta)) for den in denominators(model)]


def is_slow(model: Chain, samples: float) -> bool:
    """Whether some filter outlasts a record of this length."""
    return min(rates(model), default=np.inf) * samples < SLOW


def memory(model: Chain, decays: Sequence[float]) -> float:
    """See `Model.memory`, for filters with these rates."""
    taps = sum(one.order for one in model.layout.G1[:1] + model.layout.G2[:1])
    return model.layout.dead_time + taps + _SETTLING / max(min(decays, default=np.inf), 1e-12)


def needs_predictor(model: Chain, theta: Array | None, samples: float) -> bool:
    """Whether the noise that shares the poles of G has no steady state within reach.

    Its lattice takes plain coefficients, which may be unstable where the exact ones are not.
    """
    values = model.parameters.values
    return any(
        not rate > SLOW / samples or decay_rate(den.values(values)) <= 0
        for rate, den in zip(rates(model, theta), denominators(model), strict=True)
    )


def edges(model: Chain, theta: Array, samples: int) -> tuple[Array, Array, int]:
    """See `Model.edges`. A root reaches the unit circle at z where its polynomial vanishes there.

    The zeros of a noise have such edges too. Beyond them lies only the mirror image of the
    criterion, and on them the Jacobian loses its rank.
    """
    poles, zeros = model.shared("edges", lambda: _confined(model))
    normals, distances, count = [], [], 0
    margin = max(_MARGIN, _CENTRED_MARGIN / samples * any(model.levels))
    for k, where in enumerate(poles + zeros):
        c, centre = where.polynomial(model.parameters, theta)
        if np.isnan(c.sum()):  # a noise that has no values yet
            continue
        points = [1.0, -1.0]
        if len(c) > 2 and -np.inf < decay_rate(c, centre) < _NEAR and c[0]:
            roots = (np.roots(c) + centre).tolist()
            points += [z / abs(z) for z in roots if z.imag > 0 and abs(abs(z) - 1) < _NEAR]
        powers = np.vander(np.subtract(points, centre), len(c))
        values, slopes = powers @ c, powers[:, 1:] @ (c[:-1] * np.arange(len(c) - 1, 0, -1))
        by_term = -(np.exp(-1j * np.angle(values))[:, None] * powers).real
        normals.append((by_term * where.gains) @ (where.indices[:, None] == np.arange(len(theta))))
        distances.append(np.abs(values) - (margin if k < len(poles) else _MARGIN) * np.abs(slopes))
        count += len(points) * (k < len(poles))
    if not normals:
        return np.empty((0, len(theta))), np.empty(0), 0
    return np.concatenate(normals), np.fmax(np.concatenate(distances), 0.0), count


def _confined(model: Chain) -> tuple[list[Terms], list[Terms]]:
    """The estimated denominators that must be stable, and the noises' estimated numerators."""
    links = model.structure
    noises = [H for noise in links.w + links.v for H in noise.filters]
    poles = [(1.0, *G.den_terms) for G in ([] if model.layout.common else links.filters() + noises)]
    zeros = [H.num_terms for H in noises if H.nb > 1]
    first, second = (
        [Terms.of(terms, model.parameters) for terms in side if has_param(terms)]
        for side in (poles, zeros)
    )
    return first, second


def canonical(model: C, searched: Mask) -> C:
    """With rising sigmoids, and the zeros of free noise filters inside the unit circle."""
    theta, p = model.parameters.coordinates, model.parameters
    for where, is_noise in model.shared("mirrors", lambda: list(_mirrors(model))):
        values = where.values(theta)
        if not is_noise:
            options = [-values] if values[1] < 0 else []
        else:
            options = [] if p.local[where.indices[-1]] else _reflections(values)
        for option in options:
            other = where.solved(option, theta)
            if other is None or ((other < p.lower) | (other > p.upper)).any():
                continue
            if (searched | (other == theta) | np.isnan(theta)).all():
                theta = other
                break
    return model if theta is p.coordinates else model.with_coordinates(theta)


def _mirrors(model: Chain) -> Iterator[tuple[Terms, bool]]:
    """L and k of each sigmoid, and each noise's variance and numerator, unless they are shared."""
    links, p = model.structure, model.parameters
    own = [(f.terms[:2], False) for f in links.f0 + links.f if isinstance(f, Sigmoid)]
    for noise in links.w + links.v:
        if noise.channels == 1 and noise.initial != "zero" and noise.filters[0].nb > 1:
            own.append((noise.terms[: 1 + noise.filters[0].nb], True))
    uses = Terms.of(links.terms(), p).indices
    for terms, is_noise in own:
        where = Terms.of(terms, p)
        mine = where.indices[where.indices >= 0]
        if len(mine) and np.count_nonzero(np.isin(uses, mine)) == len(mine):
            yield where, is_noise


def _reflections(values: Array) -> list[Array]:
    """Values of [variance, numerator] with the same spectrum, if some zeros lie outside."""
    var, num = values[0], values[1:]
    if not num[0] or np.isnan(values).any() or decay_rate(num) >= 0:
        return []
    zeros = np.roots(num)
    outside = np.abs(zeros) > 1
    gain = float(np.abs(zeros[outside]).prod())
    zeros[outside] = 1 / zeros[outside].conj()
    num = num[0] * np.poly(zeros).real
    return [np.append(var * gain**2, num), np.append(var, gain * num)]
