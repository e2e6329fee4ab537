"""ARX models by plain least squares.

An unknown start state explains the first outputs exactly, and every later innovation is
A y − B u − a constant. So OL-QPEM is a linear regression, and needs no search.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from lpem._core.linear.filtering import add_filtered
from lpem._core.linear.lagged import lagged_gram
from lpem._core.linear.poles import decay_rate
from lpem.blocks.param import Param
from lpem.data.signals import Array, Data, Mask
from lpem.models.chain.stability import SLOW
from lpem.models.evaluator import ROWS, Scores
from lpem.models.records import Prior, Records

if TYPE_CHECKING:
    from lpem.models.linear.model import LinearModel

_NOVEL = 1e-9  # the least share of a regressor's power, or of y's, that the others must leave
_LOST = (
    0.1  # the share of the rows that gaps may take; with more, a Kalman filter is worth its cost
)
_ONE = np.ones(1)


class _Equation(NamedTuple):
    """One output: its parameters, and the row and lag of the signal that each multiplies in e."""

    indices: Any
    columns: Any  # row × lags + lag, which ends with y itself
    signs: Array
    offset: int | None


class Regression(NamedTuple):
    """The fitted model, and what its uncertainty takes."""

    model: Any
    records: Records
    #: (samples, ny): zero where a sample's past is not all there.
    errors: Array
    rows: int
    scores: list[Scores]
    #: (output, output, parameter): the covariances of the errors.
    products: list[tuple[int, int, int]]


def regression(model: LinearModel, data: Data) -> Regression | None:
    """None where it is no regression, or one that loses digits or outlasts its record."""
    layout, ny, order = (
        model.layout,
        data.ny,
        model.layout.common or max((G.order for G in model.layout.G2), default=0),
    )
    equations = model.shared("equations", lambda: _equations(model, order + 1))
    if equations is None or not 0 < order < min(data.lengths) - layout.dead_time:
        return None
    signals, seen = _signals(model, data, order)
    count, lags, full = int(np.count_nonzero(seen)), order + 1, len(seen) - order * len(data)
    if count < (1 - _LOST) * full or not count:
        return None
    levels = signals[:, seen.argmax()].copy()  # an operating point would cost digits
    signals -= levels[:, None]
    if count < full or data.observed < len(seen) * ny:
        np.nan_to_num(signals, copy=False)
    means: Array = np.empty(len(signals) * lags)
    gram, levels = lagged_gram(signals, seen.view(np.uint8), lags, means), levels.repeat(lags)

    theta, weights = np.empty(len(model.parameters)), np.zeros((ny, len(gram)))
    errors, scores = np.zeros((ny, len(seen))), []
    for i, (indices, columns, signs, offset) in enumerate(equations):
        own, fixed = (
            columns // lags == i,
            float(model.structure.offset[i]) if offset is None else 0.0,
        )
        normal, centres = gram[columns][:, columns], (means + levels)[columns] - fixed * own
        if offset is None:
            normal += count * centres[:, None] * centres
        R, failed = dpotrf(normal)
        if failed or np.count_nonzero(R.diagonal() ** 2 <= _NOVEL * normal.diagonal()):
            return None
        w = weights[i, columns] = np.append(-dtrtrs(R[:-1, :-1], R[:-1, -1])[0], 1.0)
        a = weights[i, i * lags : (i + 1) * lags]
        if not abs(decay_rate(a)) * max(data.lengths) > SLOW:
            return None
        theta[indices], R, gain = w[:-1] * signs, R[:-1, :-1] * signs, float(a.sum())
        if offset is not None:
            fixed = theta[offset] = float(w.dot(centres)) / gain
            last = np.append((centres - fixed * own)[:-1] * signs, -gain) * count**0.5
            indices, R = (
                np.append(indices, offset),
                np.vstack([np.column_stack([R, 0 * signs]), last]),
            )
        shifts = levels[columns] - fixed * own
        errors[i] = w.dot(shifts)
        for x, b in zip(signals, weights[i].reshape(-1, lags), strict=True):
            add_filtered(b, _ONE, x, errors[i])
        errors[i] *= seen
        series = _Series(
            signals,
            seen,
            errors[i],
            columns[:-1],
            lags,
            shifts[:-1],
            signs,
            None if offset is None else -gain,
        )
        scores.append(Scores(R, indices, np.arange(len(indices)), series.rows))
    cov = errors @ errors.T / count
    if (
        ny > 1
        and not np.linalg.eigvalsh(cov / np.sqrt(np.outer(*[cov.diagonal()] * 2)))[0] > _NOVEL
    ):
        return None
    index, terms = model.parameters.index, iter(model.structure.v[0].var_terms)
    products = [(i, j, index[next(terms).name]) for i in range(ny) for j in range(i + 1)]  # type: ignore[union-attr]
    for i, j, k in products:
        theta[k] = cov[i, j]
    fitted = model.with_coordinates(theta, np.zeros(len(theta), dtype=bool), slow_states={})
    records = Records.known(data.without_first(layout.dead_time), "estimate")
    if layout.dead_time:
        errors = np.insert(
            errors,
            np.repeat(
                np.cumsum([0, *data.lengths[:-1]]) - layout.dead_time * np.arange(len(data)),
                layout.dead_time,
            ),
            0,
            axis=1,
        )
    starts = _starts(fitted, data, weights, order)
    prior = Prior(starts, starts[:0].T, np.ones(len(data)), starts[:, :0])
    return Regression(fitted, records._replace(prior=prior), errors.T, count, scores, products)


class _Series(NamedTuple):
    """`Scores.rows` of one output."""

    signals: Array
    seen: Mask
    errors: Array
    columns: Any
    lags: int
    shifts: Array
    signs: Array
    by_offset: float | None

    def rows(self, lanes: Array) -> Iterator[Array]:
        samples, count = len(self.seen), len(self.columns)
        for first in range(0, samples, ROWS):
            end = min(first + ROWS, samples)
            J = np.zeros((len(lanes), end - first))
            for out, column in zip(J, self.columns.tolist(), strict=False):
                row, lag = divmod(column, self.lags)
                out[max(lag - first, 0) :] = self.signals[row, max(first - lag, 0) : end - lag]
            J[:count] += self.shifts[:, None]
            J[:count] *= self.signs[:, None]
            J[count:] = self.by_offset or 0.0
            rows = np.empty((1, 1 + lanes.shape[1], end - first))
            rows[0, 0] = self.errors[first:end]
            np.multiply(lanes.T @ J, self.seen[first:end], out=rows[0, 1:])
            yield rows


def _equations(model: LinearModel, lags: int) -> list[_Equation] | None:
    links, layout, index, found = model.structure, model.layout, model.parameters.index, []
    nu, ny = model.nu or 0, model.ny
    for i, (row, offset) in enumerate(zip(links.G2, links.offset, strict=False)):
        terms: list[Any] = []
        columns: list[int] = []
        for G, rows in zip(row, layout.G2[i * nu :], strict=False):
            if G.terms != (0,):
                first = (ny + rows.source) * lags + G.delay - layout.taps[rows.source].lag
                terms, columns = (
                    terms + list(G.num_terms),
                    columns + list(range(first, first + G.nb)),
                )
        den = links.v[0].filters[i].den_terms
        if not terms or (isinstance(offset, Param) and not offset.automatic):
            return None
        signs = np.array([-1.0] * len(terms) + [1.0] * len(den))
        columns += [*range(i * lags + 1, i * lags + len(den) + 1), i * lags]
        own = index[offset.name] if isinstance(offset, Param) else None
        terms += den
        indices = np.array([index[c.name] for c in terms])
        found.append(_Equation(indices, np.array(columns), signs, own))
    return found or None


def _signals(model: LinearModel, data: Data, order: int) -> tuple[Array, Mask]:
    """Outputs and taps in rows, from the dead time on, and which samples have a whole past."""
    dead, taps, ny = model.layout.dead_time, model.layout.taps, data.ny
    samples = sum(data.lengths) - dead * len(data)
    signals, seen, end = np.empty((ny + len(taps), samples)), np.ones(samples, dtype=bool), 0
    for experiment in data.experiments:
        first, end = end, end + len(experiment) - dead
        signals[:ny, first:end], seen[first : first + order] = experiment.y[dead:].T, False
        for row, (channel, lag) in enumerate(taps, ny):
            signals[row, first:end] = experiment.u[dead - lag : len(experiment) - lag, channel]
    if data.observed < sum(data.lengths) * ny:
        seen &= np.convolve(np.isnan(signals[:ny]).any(axis=0), np.ones(order + 1))[:samples] == 0
    return signals, seen


def _starts(model: LinearModel, data: Data, weights: Array, order: int) -> Array:
    """States that explain the first outputs: what the errors would be there, from rest."""
    layout, ny, nu = model.layout, data.ny, data.nu
    heads = Data(tuple([e.head(layout.dead_time + order) for e in data.experiments]))
    signals = _signals(model, heads, order)[0].reshape(-1, len(data), order)
    theta, index = model.parameters.values, model.parameters.index
    offsets = [theta[index[c.name]] if isinstance(c, Param) else c for c in model.structure.offset]
    signals[:ny] -= np.array(offsets)[:, None, None]
    if heads.observed < sum(heads.lengths) * ny:
        signals = np.where(
            np.isnan(signals),
            np.ma.masked_invalid(signals).mean(axis=2, keepdims=True).filled(0.0),
            signals,
        )
    weights, errors = weights.reshape(ny, -1, order + 1), np.zeros((len(data), ny, order))
    for k in range(order):
        errors[..., k:] += weights[..., k] @ signals[..., : order - k].swapaxes(0, 1)
    states, sizes = np.zeros((len(data), layout.sizes[3])), [one.order for one in layout.G2]
    for i in range(
        ny
    ):  # the filters of an output share A, so the longest can hold the state of all
        k = max(range(i * nu, (i + 1) * nu), key=sizes.__getitem__)
        states[:, sum(sizes[:k]) : sum(sizes[: k + 1])] = errors[:, i, : sizes[k]]
    return states
