"""How a record of a chain starts: at rest, or mid-run in a state that a similar past has left."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from scipy.linalg.lapack import dpotrf

from lpem._core.chain.evaluator import ChainAt
from lpem._core.linear.filtering import held_state, state_covariance
from lpem._core.linear.poles import decay_rate
from lpem.blocks.nonlinear import DeadZone, Sigmoid
from lpem.blocks.param import Param, as_number
from lpem.blocks.shift import filter_shift
from lpem.data.signals import Array, Data, Experiment, check_count
from lpem.errors import Infeasible
from lpem.models.base import Reported
from lpem.models.chain import gauge
from lpem.models.chain.layout import FilterRows, own_order, polynomials
from lpem.models.chain.moves import moved
from lpem.models.chain.stability import SLOW, is_slow, rates
from lpem.models.records import Records

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_TYPICAL = 2048  # samples from which the size of a signal is judged, unless a filter is slower
_SAMPLED = 16384  # samples on which the slope of a pin is measured
#: How much wider a predictor's prior is than the typical state, in G1 and in G2. That of G2 enters
#: linearly, where a vague prior does one record no harm.
_VAGUE = (2.0, 1e3)
#: Records that a time constant must last for a plant at rest to have no equilibrium worth the name.
_INTEGRATING = 10.0
_STEEPEST = 1e3  # a sigmoid's k times the standard deviation of its input


def input_levels(data: Data) -> list[float]:
    """The mean of each input."""
    sums = np.add.reduce([np.einsum("ti->i", e.u) for e in data.experiments])
    return (sums / sum(data.lengths)).tolist()


def equilibria(model: Chain, at: ChainAt, u: Array, slow_states: Mapping[int, Array]) -> Array:
    """(E, states): the state that each row of `u` holds, but for the filters in `slow_states`."""
    return _equilibria(model, at, u, slow_states)[0]


def start_prior(model: Chain, data: Data) -> tuple[Array, Array] | None:
    """See `Model.start_prior`. The past is taken to have been like the record.

    The centre is the equilibrium for the mean input, which a slow filter has not reached: it starts
    about zero, or where it did in the fit. The spread is that of the states which the record's own
    input drives, and as much wider as y is livelier than that input explains.
    """
    at, longest = _at(model), max(data.lengths)
    layout = at.layout
    if not layout.sizes[3]:
        return None
    slow = {}
    if at.first + at.second > longest:
        for i, (one, rate) in enumerate(zip(layout.G1 + layout.G2, rates(model), strict=True)):
            if rate * longest < SLOW:
                slow[i] = model.slow_states.get(i, np.zeros(one.order))
    means = np.array([np.einsum("ti->i", e.u) / len(e.u) for e in data.experiments])
    centres, inputs = _equilibria(model, at, means, slow)
    record = _joined(data, max(_TYPICAL, min(at.first + at.second, longest) // 4))
    levels = [0.0 if i in slow else x for i, x in enumerate(inputs)]
    covariances = _covariances(model, at, record, centres[0], levels)
    for output, y in enumerate(record.y.T if layout.G2 else ()):
        own = [
            covariances[i]
            for i, one in enumerate(layout.G2, len(layout.G1))
            if one.target == output and i in covariances
        ]
        y = y[y == y] if math.isnan(y.sum()) else y
        if own and len(y) > 1:
            swing, explained = y - y.sum() / len(y), sum([float(cov[0, 0]) for cov in own])
            for cov in own:
                cov *= max(swing.dot(swing) / len(y) / explained, 1.0)
    return centres, _root(layout, covariances)


def vague_spread(model: Chain, at: ChainAt, experiment: Experiment) -> Array:
    """See `Point.state_spread`. It covers white and constant inputs of the record's size."""
    head = experiment.head(_TYPICAL)
    start, levels = _equilibria(model, at, head.u[:1], model.slow_states)
    covariances = _covariances(model, at, head, start[0], levels, True)
    for i, cov in covariances.items():
        cov *= _VAGUE[i >= len(at.layout.G1)] ** 2
    return _root(at.layout, covariances)


def other_starts(model: C, records: Records, data: Data) -> Iterator[tuple[C, Records]]:
    """At rest at the first input; and for a slow plant, near its level for u = 0.

    A slow plant is then centred on the input at which it rests. There it is regular as its pole
    goes to 1, where about any other level the offset and the state would grow and cancel.
    """
    if records.prior is None and records.data is data:
        return
    slow = any(model.levels) and is_slow(model, max(data.lengths))
    first = data.experiments[0].u[0].tolist()
    yield (
        gauge.centred(model, first, "estimate") if slow else model,
        Records.known(data, "estimate"),
    )
    if records.prior is not None and any(isinstance(f, DeadZone) for f in model.structure.f):
        for sign in 1, -1:  # a search cannot leave the flat part, where it begins
            yield (
                model,
                records.at(
                    0 * records.prior.states + sign * np.eye(1, records.prior.states.shape[1])
                ),
            )
    if slow:
        other = gauge.centred(model, [0.0] * len(first), "estimate")
        yield other, Records.of(other, data, "estimate")


def reported(model: Chain, records: Records, rescale: bool) -> Reported:
    """See `Model.reported`."""
    data, initial, starts = records.data, records.initial, records.starts
    links, longest, count = model.structure, max(data.lengths), len(data)
    inputs = _inputs(model, records) if gauge.freedoms(model, initial) else None
    move, found, pins, jacobian = gauge.pinned(model, initial, longest, inputs, rescale)  # type: ignore[arg-type]
    final = model.with_coordinates(found.theta, None, found.curves, levels=(), form=None)
    vars(final).pop("rough", None)

    def convert(theta: Array) -> Array:
        other = moved(model, move, initial, theta, found.curves) or found
        return final.with_coordinates(other.theta).parameters.values

    states = np.empty((count, 0))
    if initial == "estimate" and model.layout.sizes[3]:
        at = _at(final)
        if starts is None:
            states = equilibria(final, at, np.array([e.u[0] for e in data.experiments]), {})
        else:
            states = _carried(at, starts[:count], found.filters)
        slow, parts, end = {}, [], 0
        limit = (SLOW if starts is not None else 1 / _INTEGRATING) / longest
        decays = rates(final) if at.first + at.second > longest else None
        for i, (one, G) in enumerate(
            zip(at.layout.G1 + at.layout.G2, links.filters(), strict=True)
        ):
            own, end = states[:, end : end + one.order], end + one.order
            if decays and decays[i] < limit:
                slow[i] = own[0].copy()
            own = own @ filter_shift(one.order, -1.0).T if one.centre else own
            parts.append(own[:, : own_order(G)] if at.layout.common else own)
        vars(final)["slow_states"], states = slow, np.concatenate(parts, axis=1)
    return Reported(
        final, pins, list(states), jacobian if model.levels or move.scale or pins else None, convert
    )


def with_slow_states(model: C, saved: Any) -> C:
    """`model` with the pairs (filter, state) that a file holds."""
    filters, slow = model.layout.G1 + model.layout.G2, {}
    for number, state in saved:
        i = check_count(number, "the number of a slow filter", 0, len(filters) - 1)
        slow[i] = np.array([as_number(x, "a start state") for x in state]).reshape(filters[i].order)
    return model._copy(slow_states=slow)


def _at(model: Chain) -> ChainAt:
    """Without lanes, and as a predictor where that allows an unstable plant."""
    layout = model.layout
    layout = model.layout_as(True) if layout.common else layout
    return ChainAt(model, layout, model.parameters.coordinates, "estimate", None, None)


def _through(model: Chain, at: ChainAt, link: str, x: Array) -> Array:
    """The columns of x through the curves of `link`, if there are any."""
    pairs = zip(getattr(model.structure, link), getattr(at.layout, link), strict=True)
    columns = [
        f.evaluate(x[:, i], at.values[row : row + len(f.terms)]) for i, (f, row) in enumerate(pairs)
    ]
    return np.nan_to_num(np.column_stack(columns)) if columns else x


def _tapped(model: Chain, at: ChainAt, u: Array) -> Array:
    u = u - model.levels if model.levels else u
    u = _through(model, at, "f0", u) if at.layout.bent else u
    return u[:, [tap.channel for tap in at.layout.taps]]


def _equilibria(
    model: Chain, at: ChainAt, u: Array, slow_states: Mapping[int, Array]
) -> tuple[Array, list[float]]:
    """`equilibria`, and the input of each filter in the first of them."""
    layout, x, inputs = at.layout, _tapped(model, at, u), []
    parts: list[Array] = []
    for filters in layout.G1, layout.G2:
        outputs = np.zeros((len(u), layout.sizes[1]))
        for row, order, source, target, centre in filters:
            b, a = polynomials(at.values, row, order)
            state = slow_states.get(len(parts))
            parts.append(
                x[:, source, None] * held_state(b, a, centre)
                if state is None
                else np.tile(state, (len(u), 1))
            )
            inputs.append(float(x[0, source]))
            if filters is layout.G1:
                outputs[:, target] += b[0] * x[:, source] + (parts[-1][:, 0] if order else 0)
        if filters is layout.G1 and layout.G1 and layout.G2:
            x = _through(model, at, "f", outputs)
    return np.concatenate(parts, axis=1), inputs


def _carried(at: ChainAt, states: Array, changes: list[tuple[float, float]]) -> Array:
    """`states` after a move, which has scaled each filter's output and shifted its input."""
    states, end = states.copy(), 0
    for (row, order, _, _, centre), (scale, shift) in zip(
        at.layout.G1 + at.layout.G2, changes, strict=True
    ):
        own, end = states[:, end : end + order], end + order
        own *= scale
        if shift:
            own += shift * held_state(*polynomials(at.values, row, order), centre)
    return states


def _joined(data: Data, samples: int) -> Experiment:
    """The first `samples` of the experiments end to end."""
    if len(data) == 1:
        return data.experiments[0].head(samples)
    each = max(samples // len(data), min(samples, max(data.lengths)) // 4, 1)
    heads = [
        e.head(each) for e in data.experiments[: max(samples // min(each, data.lengths[0]), 1)]
    ]
    return Experiment(np.concatenate([e.u for e in heads]), np.concatenate([e.y for e in heads]))


@cache
def _white() -> Array:
    return np.random.default_rng(0).standard_normal(256)


def _covariances(
    model: Chain,
    at: ChainAt,
    record: Experiment,
    start: Array,
    levels: list[float],
    vague: bool = False,
) -> dict[int, Array]:
    """By filter, that of the state about the equilibrium for its level.

    Filters that share their poles have one state between them, which the noise drives too.
    """
    layout, first = at.layout, len(at.layout.G1)
    before = after = _tapped(model, at, record.u)
    if layout.G1 and layout.G2:
        inner = at.signals(record.u, start[:, None].copy(), len(record)).whole(True)[..., 0]
        after = _through(model, at, "f", inner)
    found: dict[int, Array] = {}
    holders: dict[int, int] = {}
    for i, one in enumerate(layout.G1 + layout.G2):
        if not one.order:
            continue
        x, (b, a) = (
            (before if i < first else after)[:, one.source],
            polynomials(at.values, one.row, one.order),
        )
        driven = partial(_driven, a, one)
        cov = driven(b, x, levels[i])
        if vague or not cov[0, 0] > 0:
            size = float(x.std()) or abs(levels[i]) or 1.0
            b = b if b.any() else np.eye(len(b))[-1]
            held = size * held_state(b, a, one.centre) * (i not in model.slow_states and vague)
            cov += size**2 * driven(b, _white(), 0.0) + held[:, None] * held + 1e-200
        if layout.common:
            if one.target in holders:
                found[holders[one.target]] += cov
                continue
            v, holders[one.target] = _at(model) if not layout.predictor else at, i
            c = polynomials(v.values, v.layout.v.filter_row(one.target), one.order)[0]
            if (var := v.values[v.layout.v.variance_row(one.target)] + 0 * c.sum()) > 0:
                cov += var * driven(c, _white(), 0.0)
        found[i] = cov
    return found


def _driven(a: Array, rows: FilterRows, b: Array, x: Array, level: float) -> Array:
    """An unstable filter runs only until it has grown tenfold."""
    growth = -decay_rate(a, rows.centre) if not rows.centre or a[-1] <= 0 or len(a) > 2 else 0
    span = len(x) if growth * len(x) < 2 else max(int(2 / growth), len(a))
    return state_covariance(b, a, rows.centre, x, level, span)


def _root(layout: Any, covariances: dict[int, Array]) -> Array:
    """(states, some): the lower Cholesky factors, each in the rows of its filter."""
    root, row, column = np.zeros((layout.sizes[3], sum(map(len, covariances.values())))), 0, 0
    for i, one in enumerate(layout.G1 + layout.G2):
        if (cov := covariances.get(i)) is not None:
            diagonal = cov.reshape(-1)[:: len(cov) + 1]
            # A state that the input does not reach, as where a zero hides a pole, may be there.
            diagonal += 1e-4 * diagonal + (diagonal == 0) * 1e-8 * diagonal[0]
            root[row : row + len(cov), column : column + len(cov)] = dpotrf(cov, lower=1)[0]
            column += len(cov)
        row += one.order
    return root


def latent(
    model: Chain, records: Records, directions: Array | None = None, samples: float = math.inf
) -> Array:
    """Jets (N, nx, 1 + lanes) of what enters f, for about that many `samples` of the records.

    Each begins with its first output that is not missing.
    """
    data, starts, parts = records.data, records.starts, []
    point = model.at(model.parameters.coordinates, records.initial, directions)
    for i, e in enumerate(
        data.experiments[: math.ceil(min(samples / min(data.lengths), len(data)))]
    ):
        e = e if len(e) <= samples or records.initial == "periodic" else e.head(int(samples))
        parts.append(point.signals(e, None if starts is None else starts[i]).whole(True))
        parts[-1] = (
            parts[-1][np.isnan(e.y).all(axis=1).argmin() :] if np.isnan(e.y[0, 0]) else parts[-1]
        )
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def spread_gradients(model: Chain, records: Records) -> Array:
    """The gradient by θ of the log standard deviation of what enters each f."""
    jets = latent(model, records, np.eye(len(model.parameters)), _SAMPLED)
    jets -= jets.sum(axis=0) / len(jets)
    products = np.einsum("ti,til->il", jets[..., 0], jets)
    return products[:, 1:] / np.maximum(products[:, :1], 1e-300)


def search_bounds(model: Chain, records: Records) -> tuple[Array, Array]:
    """See `Model.search_bounds`. A sigmoid that is a step for its input gets no steeper."""
    p, spreads = model.parameters, None
    lower, upper = p.lower.copy(), p.upper.copy()
    for channel, f in enumerate(model.structure.f):
        if isinstance(f, Sigmoid) and isinstance(k := f.terms[1], Param) and k.automatic:
            with suppress(Infeasible):
                spreads = (
                    latent(model, records, None, 512).std(axis=0) if spreads is None else spreads
                )
                i = p.index[k.name]
                most = max(_STEEPEST / (spreads[channel, 0] or 1e-300), abs(p.coordinates[i]))
                lower[i], upper[i] = -most, most
    return lower, upper


def powers_beside(model: Chain, other: Chain, records: Records) -> Array:
    """The variance of what enters each f, over that in the `other` model."""
    own, theirs = (
        latent(one, records, None, _SAMPLED)[..., 0].var(axis=0) for one in (model, other)
    )
    return np.asarray((own + 1e-300) / (theirs + 1e-300))


def _inputs(model: Chain, records: Records) -> gauge.Inputs:
    """What enters each nonlinearity on the fitted records."""
    data = records.data
    spread, low, high = [], [], []
    if model.structure.f0:
        low = (np.min([e.u.min(axis=0) for e in data], axis=0) - (model.levels or 0.0)).tolist()
        high = (np.max([e.u.max(axis=0) for e in data], axis=0) - (model.levels or 0.0)).tolist()
        spread = [1.0] * len(low)

    if model.structure.f:
        x = latent(model, records)[..., 0]
        low, high = low + x.min(axis=0).tolist(), high + x.max(axis=0).tolist()
        x -= x.sum(axis=0) / len(x)  # in place, since the record may fill much of the memory
        spread += np.sqrt(np.einsum("ti,ti->i", x, x) / len(x)).tolist()
    return gauge.Inputs(spread, low, high, partial(spread_gradients, model, records))
