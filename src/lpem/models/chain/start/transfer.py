"""From a fitted surrogate to the user's own blocks, down the chain.

Each nonlinearity is matched to the surrogate's curve, and the gain that it needs or leaves over
goes to whichever neighbour is free to take it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import scipy  # its optimize loads on first use

from lpem.blocks.nonlinear import Function, Nonlinearity, Polynomial, Spline
from lpem.blocks.shift import Shifted
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Data
from lpem.models.chain.centres import group_of
from lpem.models.chain.start.approximation import response
from lpem.models.chain.start.draft import Draft
from lpem.models.search import Stage
from lpem.solve.rank import solve_normal

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_POINTS = 48  # at which two curves are compared


class Match(NamedTuple):
    """target(x) ≈ gain · f(scale · x; values) + constant."""

    errors: Array
    values: Array
    scale: float
    gain: float
    constant: float

    @property
    def cost(self) -> float:
        return float(self.errors.dot(self.errors))


def transferred(given: Draft[C], fit: Stage, data: Data) -> C:
    """The user's model, with the values that it lacks taken from the `fit` of a surrogate."""
    draft, theirs, surrogate = given.copy(), Draft(fit.model), fit.model.structure
    model, records = draft.template, fit.records
    links, u = model.structure, records.data.joined("u")
    own = u - (model.levels or 0.0)
    # Each signal of the user's model is that of the surrogate over `gains`, plus `levels`.
    gains, levels = (
        np.ones(u.shape[1]),
        np.subtract(fit.model.levels or 0.0, model.levels or 0.0) + np.zeros(u.shape[1]),
    )
    rows = links.G1 or links.G2
    for G, their_G in zip(links.filters(), surrogate.filters(), strict=True):
        if np.any(model.parameters.used_by(G.den_terms) & model.parameters.used_by(G.num_terms)):
            draft.set(G.den_terms, theirs.polynomials(their_G)[1].about(0.0)[1:])  # and the gain
    for j, f in enumerate(surrogate.f0):
        target = f.evaluate(
            u[:, j] - (fit.model.levels[j] if fit.model.levels else 0.0), theirs.values(f.terms)
        )
        if isinstance(spline := links.f0[j], Spline):
            draft.curves[j] = _placed(
                spline, data.joined("u")[:, j] - (model.levels[j] if model.levels else 0.0)
            )
        match = set_curve(
            draft, j, own[:, j], target, False, all(_scales(draft, row[j]) for row in rows)
        )
        gains[j], levels[j] = match.gain, -match.constant / match.gain
    if links.f:
        starts = records.starts
        point = fit.model.at(fit.model.parameters.coordinates, records.initial)
        x = np.concatenate(
            [
                point.signals(e, None if starts is None else starts[i]).whole(True)[..., 0]
                for i, e in enumerate(records.data)
            ]
        )
        y, after, shifts = records.data.joined("y"), np.ones(len(links.f)), np.zeros(len(links.f))
        seen = ~np.isnan(y).all(axis=1)
        for i, (row, their_row) in enumerate(zip(links.G1, surrogate.G1, strict=True)):
            pairs = [theirs.polynomials(G) for G in their_row]
            free = all(_scales(draft, G) for G in row)
            scale = (
                1 / (x[seen, i].std() or 1.0) if free else _fixed_scale(draft, row, pairs, gains, u)
            )
            level = sum(
                num(1.0) / den(1.0) * gain * shift
                for (num, den), gain, shift in zip(pairs, gains, levels, strict=True)
                if den(1.0)
            )
            f, k = surrogate.f[i], len(links.f0) + i
            target = f.evaluate(x[:, i], theirs.values(f.terms)) if links.G2 else y[:, i]
            good = seen & ~np.isnan(target)
            own = scale * (x[good, i] + level)
            match = set_curve(
                draft,
                k,
                own,
                target[good],
                free,
                bool(links.G2) and all(_scales(draft, r[i]) for r in links.G2),
            )
            _set_filters(draft, row, pairs, gains * scale * match.scale)
            after[i], shifts[i] = match.gain, -match.constant / match.gain
        gains, levels = after, shifts
    offsets = theirs.values(surrogate.offset)
    for i, (row, their_row) in enumerate(zip(links.G2, surrogate.G2, strict=True)):
        pairs = [theirs.polynomials(G) for G in their_row]
        _set_filters(draft, row, pairs, gains)
        offsets[i] -= sum(
            num(1.0) / den(1.0) * gain * shift
            for (num, den), gain, shift in zip(pairs, gains, levels, strict=True)
            if den(1.0)
        )
    draft.set(links.offset, offsets if links.G2 else -gains * levels)
    return draft.model()


def _scales(draft: Draft[Any], G: TF) -> bool:
    """Whether a filter can take any gain."""
    return bool(np.all(np.isnan(values := draft.values(G.num_terms)) | (values == 0)))


def _fixed_scale(
    draft: Draft[Any],
    row: Sequence[TF],
    pairs: Sequence[tuple[Shifted, Shifted]],
    gains: Array,
    u: Array,
) -> float:
    """The factor on the surrogate's filters that suits the known numerator coefficients."""
    products = np.zeros(2)
    for G, (num, den), gain, x in zip(row, pairs, gains, u.T, strict=True):
        if draft.knows(
            G.num_terms
        ):  # by the outputs, since the coefficients may be nearly collinear
            mine = draft.polynomials(G)
            a, b = (
                response(*pair, 0, x - x.mean())
                for pair in ((mine[0], mine[1] if draft.knows(G.terms) else den), (num, den))
            )
        else:
            a, b = draft.values(G.num_terms), num.about(0.0)
            a, b = a[a == a], b[a == a]
        products += [a.dot(b) * gain, b.dot(b) * gain**2]
    return float(products[0] / products[1]) if products.all() else 1.0


def _set_filters(
    draft: Draft[Any], row: Sequence[TF], pairs: Sequence[tuple[Shifted, Shifted]], gains: Array
) -> None:
    for G, (num, den), gain in zip(row, pairs, gains.tolist(), strict=True):
        draft.set_filter(G, Shifted(gain * num.coefficients, num.centre), den)
        draft.keep_stable(G)


def set_curve(
    draft: Draft[Any], k: int, x: Array, target: Array, scales: bool, gains: bool
) -> Match:
    """Set curve k so that it follows `target` at x. Its input `scales`, and its output `gains`."""
    links = draft.template.structure
    cubic = k < len(links.f0) or bool(links.G2)  # or else the target is y itself
    f, order = draft.curves[k], np.argsort(x)
    if isinstance(f, Spline):
        f = draft.curves[k] = _placed(f, x)
    elif (
        isinstance(f, Polynomial)
        and group_of(draft.template, f.terms)
        and np.isnan(draft.values(f.terms)).all()
    ):
        f = draft.curves[k] = f.about(float(x.mean()) if abs(x.mean()) > x.std() else 0.0)
    edges = np.unique(
        np.linspace(0, len(x), max(_POINTS, 4 * len(f.terms)), endpoint=False).astype(int)
    )
    counts = np.diff(edges, append=len(x))
    x, target = (np.add.reduceat(signal[order], edges) / counts for signal in (x, target))
    given = draft.values(f.terms)
    free = np.isnan(given)
    absorbs = free.any() and _keeps(f, given, 2.0, 1.0)
    spread = float(target.std() / x.std()) or 1.0
    if not scales or absorbs or (free.any() and _keeps(f, given, 2.0, 2.0)):
        factors = [1.0]
    else:  # a rigid curve: x may be in any units, and so may y
        sizes = [
            1 / x.std(),
            spread,
            target.std() ** 0.5 / x.std(),
            target.std() ** (1 / 3) / x.std(),
        ]
        factors = [
            sign * size * k
            for size in sizes[: 1 if gains else 4]
            for k in (0.1, 0.3, 0.6, 1, 1.6, 3, 10)
            for sign in (1, -1)
        ]
    homogeneous = scales and not absorbs and len(factors) == 1
    # A cubic says nothing of a curve's finer shape, so only what cubics see of it is compared.
    seen = None
    if cubic and np.count_nonzero(free[f.linear]) < 3:
        basis = np.linalg.qr(np.vander((x - x.mean()) / (x.std() or 1.0), 4))[0]
        seen = basis @ basis.T
    match = partial(_matched, f, free, x, target, seen)
    trials = [
        (draft.allowed(f.terms, values), factor)
        for factor in factors
        for values in f.guesses(given, factor * x, target)
    ]
    if isinstance(f, Function) and free.any():  # whose guesses know nothing of its shape
        trials.sort(key=lambda trial: match(trial[0], trial[1], True).cost)
        trials = [
            (_polished(match, free, *one, gains or homogeneous), one[1]) for one in trials[:4]
        ]
        trials = [(draft.allowed(f.terms, values), factor) for values, factor in trials]
    matches = [match(*trial, gains or homogeneous) for trial in trials]
    best = min(matches, key=lambda match: match.cost)
    if not best.cost < np.inf:
        raise ValueError(
            f"no start values were found for {f!r}: it is never finite. Give its parameters values"
        )
    if homogeneous:  # gain · f(x) is f(gain · x) with other values
        _, values, constant = f.transformed(best.values, best.gain, 0.0, best.gain)  # type: ignore[misc]
        best = Match(best.errors, values, best.gain, 1.0, best.constant + constant)
    draft.set(f.terms, best.values)
    return best


def _keeps(f: Nonlinearity, given: Array, scale: float, gain: float) -> bool:
    """Whether the free values alone can take up these factors on the input and the output."""
    values = np.where(np.isnan(given), 0.3 + 0.2 * np.arange(len(given)), given)
    found = (
        f.transformed(values, scale, 0.0, gain) if not isinstance(f, Spline) or f.movable else None
    )
    return found is not None and bool(np.all(np.isnan(given) | (found[1] == values)))


def _matched(
    f: Nonlinearity,
    free: Any,
    x: Array,
    target: Array,
    seen: Array | None,
    values: Array,
    scale: float,
    gains: bool,
) -> Match:
    """With the free linear values, a constant and if it `gains` a factor, by least squares."""
    x, linear, values = scale * x, np.zeros(len(values), dtype=bool), values.copy()
    linear[f.linear] = free[f.linear]
    values[linear] = 0.0
    fixed = f.evaluate(x, values)
    gains = gains and bool(np.ptp(fixed) > 0)
    columns = np.vstack(
        [
            np.ones(len(x)),
            *[fixed] * gains,
            *(f.gradient(x, values)[linear] if linear.any() else ()),
        ]
    )
    if not np.isfinite(columns.sum() + fixed.sum()):
        return Match(np.full(len(x), np.inf), values, scale, 1.0, 0.0)
    wanted = target if gains else target - fixed
    if seen is not None:
        columns, wanted = columns @ seen, wanted @ seen
    found = solve_normal(columns @ columns.T, columns @ wanted)
    errors, gain = wanted - found @ columns, float(found[1] or 1.0) if gains else 1.0
    values[linear] = found[1 + gains :] / gain
    return Match(errors, values, scale, gain, float(found[0]))


def _polished(
    match: Callable[..., Match], free: Any, values: Array, scale: float, gains: bool
) -> Array:
    """`values`, after a short search of the `free` ones for the best `match`."""

    def scaled(factors: Array) -> Array:
        other = values.copy()
        other[free] *= factors
        return other

    def errors(factors: Array) -> Array:
        return np.nan_to_num(match(scaled(factors), scale, gains).errors, posinf=1e100)

    count = np.count_nonzero(free)
    if len(errors(np.ones(count))) < count:
        return values
    return scaled(scipy.optimize.leastsq(errors, np.ones(count), maxfev=100, full_output=True)[0])


def _placed(f: Spline, x: Array) -> Spline:
    """With knots that span x, halfway between equal steps and equal shares of the data."""
    if f.knots is not None:
        return f
    shares = np.linspace(0, 1, len(f.terms))
    return f.placed((np.quantile(x, shares) + x.min() + (np.ptp(x) or 1.0) * shares) / 2)
