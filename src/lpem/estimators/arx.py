"""ARX models by plain least squares.

An unknown start state explains the first outputs exactly, and every later innovation is
A y − B u − a constant. So OL-QPEM is a linear regression, and needs no search.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from lpem._core.longarx import lagged_gram
from lpem._core.poles import settling_time
from lpem.blocks.param import Coefficient, Param
from lpem.estimators import roles
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.estimate import Estimate, Stage
from lpem.estimators.solving.solver import MAX_ITER, Linearisation, Solution
from lpem.models.linear import LinearModel
from lpem.models.point import Criterion
from lpem.signals import Array, Data

_NOVEL = 1e-9  # the least share of a regressor's power, or of y's, that the others must leave
_SLOWEST = 50  # records in which A must settle; nearer the unit circle, a search keeps it stable


def by_regression(estimate: Estimate) -> Estimate | None:
    """The finished estimate; None where it is no regression, or not a well-posed one."""
    model, data = estimate.model, estimate.data
    if not (isinstance(model, LinearModel) and model.kind == "arx" and _is_plain(estimate)):
        return None
    layout, nu, ny = model.layout, data.nu, data.ny
    orders = [model.output_orders(i) for i in range(ny)]
    filters = [layout.G2[i * nu : (i + 1) * nu] for i in range(ny)]
    order = max(one.order for one in layout.G2)
    if not 0 < order < min(map(len, data)) - layout.dead_time or not all(
        any(own.nb) and max(one.order for one in row) == order
        for own, row in zip(orders, filters, strict=True)
    ):
        return None
    signals, seen = _signals(model, data, order)
    count, lags = int(np.count_nonzero(seen)), order + 1
    levels = signals[:, order].copy()  # an operating point would cost digits
    signals -= levels[:, None]
    means: Array = np.empty(len(signals) * lags)
    gram = lagged_gram(signals, seen.view(np.uint8), lags, means)
    means += levels.repeat(lags)
    if not np.isfinite(gram.trace()):  # a gap
        return None

    # e of output i is weights[i] · (each signal at each lag) − constants[i].
    weights, constants = np.zeros((ny, len(gram))), np.zeros(ny)
    values: dict[str, float] = {}
    for i, (own, row) in enumerate(zip(orders, filters, strict=True)):
        used = [
            (ny + one.source) * lags + nk - layout.taps[one.source].lag + k
            for one, nb, nk in zip(row, own.nb, own.nk, strict=True)
            for k in range(nb)
        ]
        used += range(i * lags + own.nd, i * lags - 1, -1)  # y itself comes last
        equations, offset = gram[used][:, used], model.links.offset[i]
        if not isinstance(offset, Param):
            level = (means - offset * (np.arange(len(means)) < ny * lags))[used]
            equations += count * level[:, None] * level
        R, failed = dpotrf(equations)
        if failed or not (R.diagonal() ** 2 > _NOVEL * equations.diagonal()).all():
            return None
        weights[i, used] = [*-dtrtrs(R[:-1, :-1], R[:-1, -1])[0], 1.0]
        a = weights[i, i * lags : i * lags + own.nd + 1]
        if not 0 <= settling_time(a) <= _SLOWEST * count:
            return None
        if isinstance(offset, Param):
            constants[i] = weights[i] @ means
            values[offset.name] = float(constants[i] / a.sum())
        else:
            constants[i] = offset * a.sum()
        b = _names(c for G in model.links.G2[i] for c in G.num_terms)
        values.update(zip(b, (-weights[i, used[: len(b)]]).tolist(), strict=True))
        values.update(zip(_names(model.links.v[0].filters[i].terms), a[1:].tolist(), strict=True))
    left = weights @ means - constants
    cov = weights @ gram @ weights.T / count + left[:, None] * left
    if ny > 1 and not np.linalg.det(cov / np.sqrt(np.outer(*[cov.diagonal()] * 2))) > _NOVEL:
        return None
    lower = [value for i, line in enumerate(cov.tolist()) for value in line[: i + 1]]
    values.update(zip(_names(model.links.v[0].var_terms), lower, strict=True))
    return _finished(estimate, model.valued(values), weights, count * float(cov.trace()))


def _is_plain(estimate: Estimate) -> bool:
    """Whether no option, and no bound or tie on an offset, asks for more."""
    options, model = estimate.options, estimate.model
    assert isinstance(model, LinearModel)
    white = estimate.method == "oe-qpem" and roles.has_white_errors(model)
    return (
        (estimate.method in ("auto", "ol-qpem") or white)
        and estimate.initial == "estimate"
        and estimate.data.nu > 0
        and (options.solver, options.max_iter) == ("auto", MAX_ITER)
        and options.penalty is options.prefilter is None
        and all(not isinstance(c, Param) or c.automatic for c in model.links.offset)
    )


def _names(terms: Iterable[Coefficient]) -> list[str]:
    return [c.name for c in terms if isinstance(c, Param)]


def _signals(model: LinearModel, data: Data, order: int) -> tuple[Array, roles.Mask]:
    """Outputs and taps in rows, from the dead time on, and which samples have a whole past."""
    dead, taps, ny = model.layout.dead_time, model.layout.taps, data.ny
    samples = sum(map(len, data)) - dead * len(data)
    signals, seen, end = np.empty((ny + len(taps), samples)), np.ones(samples, dtype=bool), 0
    for experiment in data:
        first, end = end, end + len(experiment) - dead
        signals[:ny, first:end], seen[first : first + order] = experiment.y[dead:].T, False
        for row, (channel, lag) in enumerate(taps, ny):
            signals[row, first:end] = experiment.u[dead - lag : len(experiment) - lag, channel]
    return signals, seen


def _starts(model: LinearModel, data: Data, weights: Array) -> list[Array]:
    """States that explain the first outputs: what the errors would be there, from rest."""
    layout, ny, nu = model.layout, data.ny, data.nu
    order = max(one.order for one in layout.G2)
    heads = Data(tuple(e.head(layout.dead_time + order) for e in data))
    signals = _signals(model, heads, order)[0].reshape(-1, len(data), order)
    signals[:ny] -= np.array([float(c) for c in model.links.offset])[:, None, None]
    weights, errors = weights.reshape(ny, -1, order + 1), np.zeros((len(data), ny, order))
    for k in range(order):
        errors[..., k:] += weights[..., k] @ signals[..., : order - k].swapaxes(0, 1)
    states, sizes = np.zeros((len(data), layout.sizes[3])), [one.order for one in layout.G2]
    for i in range(ny):  # the filters of an output share A, so one can hold the state of all
        at = sum(sizes[: sizes.index(order, i * nu)])
        states[:, at : at + order] = errors[:, i]
    return list(states)


def _finished(estimate: Estimate, model: LinearModel, weights: Array, squares: float) -> Estimate:
    theta, noise = model.parameters.values, roles.variances(model)
    at = Linearisation(squares, np.zeros(0), np.zeros((0, len(theta))))
    solution = Solution(theta, at, True, "solved by linear least squares", 0)
    criterion = Criterion.OE_QPEM if estimate.method == "oe-qpem" else Criterion.OL_QPEM
    stages = (
        Stage(criterion, None, selection(~noise), solution),
        Stage(Criterion.OL_WQPEM, None, selection(noise), solution, "noise"),
    )
    starts, cost = _starts(model, estimate.data, weights), squares / estimate.data.observed
    return replace(
        estimate, model=model, method=criterion.method, stages=stages, starts=starts, cost=cost
    )
