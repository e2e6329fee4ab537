"""The freedom that a chain's parameters have beyond what y can show, and the pins that remove it.

Gain can move between neighbouring blocks, a constant between a nonlinearity and the offset, and
a noise's size between its variance and its filter. `lpem.models.moves` makes those changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Polynomial, Sigmoid
from lpem.blocks.param import Coefficient, Param, has_param
from lpem.blocks.tf import TF
from lpem.errors import Infeasible
from lpem.models.base import Model
from lpem.models.centring import levels
from lpem.models.chain import Chain
from lpem.models.moves import Move, moved, moved_values, reflected, static_gain, with_wanted
from lpem.signals import Array, Data, Experiment

M = TypeVar("M", bound=Model)

_OMEGA = np.linspace(0, np.pi, 513)


class _Freedom(NamedTuple):
    """A family of moves. `move(t)` adds t to `excess(model)`, which the pin makes zero."""

    pin: str
    move: Callable[[float], Move]
    excess: Callable[[Chain], float]
    #: The coefficients that `excess` reads.
    terms: Sequence[Coefficient]
    #: A t that is small beside the move's curvature, and large beside rounding.
    step: float = 1e-6
    #: For a model, a cheaper stand-in for `excess` that has the same value and gradient there.
    near: Callable[[Chain], Callable[[Chain], float]] | None = None


def normalise(model: M, data: Data, initial: str) -> tuple[M, list[str]]:
    """The equivalent model that meets every pin, and those pins in words.

    A pin that would take a parameter out of its bounds is left out. Signs are settled too: the
    filters next to a nonlinearity have positive gain where the nonlinearity can make up for it.
    """
    if not isinstance(model, Chain):
        return model, []
    chain: Chain = reflected(model)
    for moves, is_negative in _signs(chain, data):
        if is_negative(chain):
            chain = next(filter(None, (moved(chain, move, initial) for move in moves)), chain)
    for f in (*chain.links.f0, *chain.links.f):
        if isinstance(f, Sigmoid) and f.k < 0:
            flipped = dict(zip(f.terms[:2], (-f.L, -f.k), strict=True))
            wanted = [(c, float(c)) for c in chain.terms if c not in flipped]
            chain = with_wanted(chain, [*wanted, *flipped.items()]) or chain
    pinned = []
    for freedom in _freedoms(chain, data, initial):
        excess = freedom.excess(chain)
        if math.isfinite(excess) and (result := moved(chain, freedom.move(-excess), initial)):
            chain = result
            pinned.append(freedom.pin)
    return chain, pinned  # type: ignore[return-value]


def null_directions(model: Model, data: Data, initial: str) -> tuple[Array, Array]:
    """N (p × k), the directions in θ that y cannot show, and C (k × p), their pins' gradients."""
    directions, gradients = [], []
    if isinstance(model, Chain):
        for freedom in _freedoms(model, data, initial):
            direction = _direction(model, freedom, initial)
            if direction.any() and np.isfinite(gradient := _gradient(model, freedom)).all():
                directions.append(direction)
                gradients.append(gradient)
    shape = len(directions), len(model.parameters)
    return np.reshape(directions, shape).T, np.reshape(gradients, shape)


def free_directions(model: Chain, data: Data, initial: str) -> Array:
    """N of `null_directions` alone, which takes no pass over the data."""
    directions = [_direction(model, one, initial) for one in _freedoms(model, data, initial)]
    return np.reshape(directions, (len(directions), len(model.parameters))).T


def sections(model: Chain, null: Array, gram: Array) -> Array:
    """For each column of `null`, the normal of a plane in θ on which a search keeps its bearings.

    On it the first block that the move changes keeps the size of its effect on y, as `gram`
    measures that. A plane that keeps the size of its coefficients would not do: those that y barely
    sees can turn far, and the gain must then grow without bound to stay on the plane.
    """
    owner = np.full(len(null), len(model.terms))
    for k, block in reversed(list(enumerate(model.links.blocks()))):
        owner[[model.parameters.index[c.name] for c in block.terms if isinstance(c, Param)]] = k
    normals = []
    for direction in null.T:
        own = (direction != 0) & (owner == owner[direction != 0].min())
        normals.append(own * (gram @ (own * direction)))
    return np.array(normals)


def inner_signal(
    model: Chain, experiments: Iterable[Experiment], initial: str, starts: Iterable[Array] = ()
) -> Array:
    """G1 f0(u) of all `experiments`, end to end, from the model's `starts` if they are known.

    If not, the equilibrium for u[0] can lie far from where a slow filter works. The periodic state
    cannot.
    """
    known = [start for start in starts if len(start)]
    fixed = [G for row in model.links.G1 for G in row if G.na and not has_param(G.den_terms)]
    if initial == "estimate" and not known and all(np.abs(G.poles).max() < 1 - 1e-9 for G in fixed):
        initial = "periodic"
    front = model.front()
    point = front.at(front.theta(), initial)
    pairs = zip_longest(experiments, (start[: point.states] for start in known))
    parts = [point.mean(*pair).value for pair in pairs]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def carried(
    starts: Sequence[Array], old: tuple[Chain, Data], new: tuple[Chain, Data]
) -> list[Array]:
    """The start states with which a moved chain gives the outputs that the `old` one did.

    A state's distance from an equilibrium scales as its filter's output does.
    """
    (x, before), (z, after) = (_bearings(*side) for side in (old, new))
    factors = (x * z).sum(axis=0) / np.maximum((x * x).sum(axis=0), 1e-300)
    layout, scale = new[0].layout, np.ones(after.shape[1])
    inner = [factors[target] for _, order, _, target in layout.G1 for _ in range(order)]
    if new[0].links.f:
        scale[: len(inner)] = inner
    return list(after + scale * (np.array(starts) - before))


def _bearings(model: Chain, data: Data) -> tuple[Array, Array]:
    """How f's input answers a change of u, and the equilibria for the mean inputs."""
    means = [Experiment(e.u.mean(axis=0, keepdims=True), e.y[:1]) for e in data]
    equilibria = model.at(np.nan_to_num(model.parameters.values), "estimate").equilibria(means)
    u = max(data, key=len).u
    u = u[:: len(u) // 256 + 1]
    if not model.links.f:
        return u, equilibria
    u = np.tile(u, (1 + model.layout.dead_time // len(u), 1))
    probes = [Experiment(one, u[:, :0]) for one in (u, u[::-1].copy())]
    return np.subtract(*np.split(inner_signal(model, probes, "zero"), 2)), equilibria


def _freedoms(model: Chain, data: Data, initial: str) -> Iterator[_Freedom]:
    """The freedoms of `model`, ordered so that pinning one leaves the earlier pins met."""
    for options in _possible_freedoms(model, data, initial):
        allowed = (one for one in options if moved_values(model, one.move(0.37), initial))
        if freedom := next(allowed, None):
            yield freedom


def _possible_freedoms(model: Chain, data: Data, initial: str) -> Iterator[list[_Freedom]]:
    """For each pin that is worth a test, the ways in which it might be reached."""
    links = model.links
    if links.f:
        for i, row in enumerate(links.G1):
            if _has_gain(row) or (len(links.f0) == 1 and has_param(links.f0[0].terms)):
                pin = f"the input of {_name(model, 'f', i)} has unit standard deviation"
                excess = partial(_log_spread, data, initial, i)
                terms = [c for block in (*links.f0, *row) for c in block.terms]
                ways = _input_scalings(model, i)
                yield [_Freedom(pin, partial(_scaling, way), excess, terms) for way in ways]
    for signal, link, j, column in _columns(model):
        if _has_gain(column):
            pin = f"{_name(model, link, j)} has unit peak gain"
            terms = [c for G in column for c in G.terms]
            move = partial(_scaling, {signal: {j: -1}})
            yield [
                _Freedom(
                    pin, move, partial(_log_peak, link, j), terms, near=partial(_near_peak, link, j)
                )
            ]
    for link, signal in (("f0", "z"), ("f", "s")):
        for i, f in enumerate(getattr(links, link)):
            if isinstance(f.terms[0] if f.terms else 0, Param):
                at = _anchor(model, link, i, data)
                pin = f"{_name(model, link, i)} is zero at {at:.4g}"
                excess, step = partial(_at, link, i, at), 1e-6
                if link == "f" or not links.f:  # the constant reaches the offset linearly
                    step = max(abs(float(c)) for c in (1, *f.terms, *links.offset))
                yield [
                    _Freedom(pin, partial(_lift, signal, i, keep), excess, f.terms, step)
                    for keep in ([(), ("s",)] if signal == "z" else [()])
                ]
    for link in ("w", "v"):
        for i, H in enumerate(_filters(getattr(links, link))):
            if isinstance(H.terms[0], Param):
                pin = f"the filter of {_name(model, link, i)} has a leading coefficient of size 1"
                move = partial(_scaling, {link: {i: 1}})
                yield [_Freedom(pin, move, partial(_log_lead, link, i), H.terms[:1])]


def _input_scalings(model: Chain, i: int) -> list[dict[str, dict[int, int]]]:
    """The powers of a factor on x[i] that other signals might need: f(k x) = kⁿ f(x), say."""
    f = model.links.f[i]
    powers = [0, 1]
    if isinstance(f, Polynomial):
        powers += [n for n, c in enumerate(f.terms) if n > 1 and not isinstance(c, Param) and c]
    sources: list[dict[str, dict[int, int]]] = [{}, {"z": {0: 1}}] if model.links.f0 else [{}]
    noises: list[dict[str, dict[int, int]]] = [{}, {"w": {i: 1}}] if model.links.w else [{}]
    return [
        {"x": {i: 1}, "s": {i: power}, **source, **noise}
        for source in sources
        for noise in noises
        for power in powers
    ]


def _scaling(powers: dict[str, dict[int, int]], t: float, sign: int = 1) -> Move:
    factor = sign * math.exp(t)
    return Move({s: {i: factor**n for i, n in by.items()} for s, by in powers.items()})


def _lift(signal: str, i: int, keep: tuple[str, ...], t: float) -> Move:
    return Move({}, {signal: {i: t}}, keep)


def _signs(model: Chain, data: Data) -> Iterator[tuple[list[Move], Callable[[Chain], bool]]]:
    """The ways to flip a signal, and the test for whether to."""
    columns = [one for one in _columns(model) if _has_gain(one[3])]
    for signal, link, j, _ in columns:
        if link == "G1":
            yield [_scaling({signal: {j: 1}}, 0, -1)], partial(_falls, data, j)
    for i, row in enumerate(model.links.G1 if model.links.f else ()):
        if _has_gain(row):
            ways = [way for way in _input_scalings(model, i) if "z" not in way]
            yield [_scaling(way, 0, -1) for way in ways], partial(_is_negative, "G1", i, None)
    for signal, link, j, _ in columns:
        if link == "G2":
            yield [_scaling({signal: {j: 1}}, 0, -1)], partial(_is_negative, "G2", None, j)


def _columns(model: Chain) -> Iterator[tuple[str, str, int, list[TF]]]:
    """Each output of a nonlinearity that enters filters: signal, link, channel and the filters."""
    links = model.links
    pairs = [("z", "G1" if links.G1 else "G2", links.f0), ("s", "G2", links.f)]
    for signal, link, curves in pairs:
        if rows := getattr(links, link):
            for j in range(len(curves)):
                yield signal, link, j, [row[j] for row in rows]


def _has_gain(filters: Sequence[TF]) -> bool:
    terms = [c for G in filters for c in G.num_terms]
    return has_param(terms) and all(isinstance(c, Param) or c == 0 for c in terms)


def _name(model: Chain, link: str, i: int) -> str:
    name, blocks = model.roles.get(link, link), getattr(model.links, link)
    if link.startswith("G"):
        return name if len(blocks[0]) == 1 else f"column {i} of {name}"
    return name if len(blocks) == 1 else f"{name}[{i}]"


def _filters(noises: Sequence[Noise]) -> list[TF]:
    return [H for noise in noises for H in noise.filters]


def _anchor(model: Chain, link: str, i: int, data: Data) -> float:
    """Where a nonlinearity is made zero: at 0, unless that lies far from the data."""
    f = getattr(model.links, link)[i]
    if (knots := getattr(f, "knots", None)) is not None:
        return 0.0 if knots[0] <= 0 <= knots[-1] else float(knots[len(knots) // 2])
    if link == "f0" and model.links.f:  # f0(0) = 0 could put x far from where f is expanded
        level = levels([e.u for e in data])[i]
        return float(level) if all((e.u[:, i] * level > 0).all() for e in data) else 0.0
    return 0.0


def _log(size: float) -> float:
    return math.log(size) if size > 0 else math.nan


def _log_spread(data: Data, initial: str, i: int, model: Chain) -> float:
    x = inner_signal(model, data, initial)[:, i]
    x -= x.mean()  # in place, since the record may fill much of the memory
    return _log(math.sqrt(x @ x / len(x)))


def _log_peak(link: str, j: int, model: Chain) -> float:
    return _near_peak(link, j, model)(model)


def _near_peak(link: str, j: int, model: Chain) -> Callable[[Chain], float]:
    """To first order, a peak's height changes as the gain at its frequency does."""
    return partial(_log_gain, link, j, _peak([row[j] for row in getattr(model.links, link)]))


def _log_gain(link: str, j: int, omega: Array, model: Chain) -> float:
    return _log(float(_power([row[j] for row in getattr(model.links, link)], omega)[0])) / 2


def _at(link: str, i: int, x: float, model: Chain) -> float:
    return float(getattr(model.links, link)[i](np.array([x]))[0])


def _log_lead(link: str, i: int, model: Chain) -> float:
    return _log(abs(float(_filters(getattr(model.links, link))[i].terms[0])))


def _power(filters: Sequence[TF], omega: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(sum(np.abs(G.frequency_response(omega)) ** 2 for G in filters))


def _peak(filters: Sequence[TF]) -> Array:
    """The ω at which their power is largest: on a grid with the poles' angles, then zoomed in."""
    omega = np.unique(np.concatenate([_OMEGA, *(np.abs(np.angle(G.poles)) for G in filters)]))
    for _ in range(4):
        best = int(np.argmax(_power(filters, omega)))
        peak = omega[best : best + 1]
        omega = np.linspace(omega[max(best - 1, 0)], omega[min(best + 1, len(omega) - 1)], 65)
    return peak


def _falls(data: Data, j: int, model: Chain) -> bool:
    low, high = model.links.f0[j](np.quantile(max(data, key=len).u[:, j], [0.1, 0.9]))
    return bool(high < low)


def _is_negative(link: str, row: int | None, column: int | None, model: Chain) -> bool:
    """Whether the first filter in use has a negative static gain or, lacking one, numerator."""
    rows = getattr(model.links, link)
    for G in [one[column] for one in rows] if row is None else rows[row]:
        num = G.values[: G.nb]
        if num.any():
            slight = abs(num.sum()) < 0.05 * np.abs(num).sum()
            return bool((num[np.argmax(np.abs(num))] if slight else static_gain(G)) < 0)
    return False


def _direction(model: Chain, freedom: _Freedom, initial: str) -> Array:
    step = freedom.step
    ahead, behind = (moved_values(model, freedom.move(t), initial) or {} for t in (step, -step))
    change = [ahead.get(name, 0) - behind.get(name, 0) for name in model.parameters.names]
    return np.nan_to_num(change) / (2 * step)


def _gradient(model: Chain, freedom: _Freedom) -> Array:
    """Differences of the pin: forward, or backward at a bound or at the edge of stability."""
    p, excess = model.parameters, freedom.near(model) if freedom.near else freedom.excess
    gradient, here = np.zeros(len(p)), excess(model)
    for name in {c.name for c in freedom.terms if isinstance(c, Param)}:
        i = p.index[name]
        value, step = float(p.values[i]), 2e-8 * (abs(float(p.values[i])) or 1)
        for x in (value + step, value - step):
            if p.lower[i] <= x <= p.upper[i]:
                with suppress(Infeasible):
                    gradient[i] = (excess(model.valued({name: x})) - here) / (x - value)
                    break
    return gradient
