"""The sandwich covariance H⁻¹ Q H⁻¹ of an estimate, through all of its stages, in O(N).

A stage that minimises a criterion with score s and Gauss-Newton matrix H = RᵀR over θ + B φ turns
the error δ that it starts from into δ − B (BᵀHB)⁻¹ Bᵀ(s + Hδ). So the last error is linear in the
scores of all the stages, whose joint covariance is Q.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lpem.data.signals import Array
from lpem.estimators.estimate import Estimate
from lpem.inference.scores import Series, positive_part, score_covariance
from lpem.models.base import Model
from lpem.models.evaluator import Scores
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import PLAIN, Settings, Stage, bind, evaluator
from lpem.solve.differences import jacobian
from lpem.solve.rank import column_scale, invert

_ROUNDING = 1e-5  # entries of a blind direction below this share of its largest are zero


class Sandwich(NamedTuple):
    """The covariance of all that the data can tell, the directions they cannot, and its dof."""

    finite: Array
    blind: Array
    dof: float


def covariance(estimate: Estimate) -> Sandwich:
    """That of an estimate's coordinates. A parameter at a bound counts as free."""
    p, data, prior = estimate.model.parameters, estimate.records.data, estimate.records.prior
    if estimate.richer is not None:
        finite, blind, dof = covariance(estimate.richer)
        T = _reduction(estimate.richer.model, estimate.model)
        return Sandwich(T @ finite @ T.T, blind @ T.T, dof)
    if (fit := estimate.regression) is not None:
        return sandwich(fit.scores, fit.products, len(p), fit.rows, fit.rows * data.ny)
    lasting, stages = _lasting(estimate), []
    names = dict.fromkeys(p.names + tuple(n for one in lasting for n in one.model.parameters.names))
    index, moved = {name: i for i, name in enumerate(names)}, np.zeros(len(names), dtype=bool)
    for stage in lasting:  # whose model may be a stand-in, with parameters of its own
        places = np.array([index[name] for name in stage.model.parameters.names], dtype=np.intp)
        part = sum(stage.records.data.lengths) * estimate.is_part(stage)
        stages.append(
            scores_of(stage, estimate.settings, moved[places], places)._replace(part=part)
        )
        moved[places[stage.mask]] = True
    products = [(output, output, i) for output, i in estimate.mean_squares.items()]
    moved[list(estimate.mean_squares.values())] = True
    absorbed = 0 if prior is None else min(len(data) * prior.spread.shape[1], data.observed // 2)
    finite, blind, dof = sandwich(
        stages, products, len(names), sum(data.lengths), data.observed, absorbed
    )
    # No stage searches a noise that the data turned out not to have.
    idle = ~moved[: len(p)] & (p.values > p.lower) & (p.values < p.upper)
    if np.count_nonzero(idle):
        idle &= ~estimate.model.redundant(estimate.initial, max(data.lengths))
    blind = np.concatenate([blind[:, : len(p)], np.eye(len(p))[idle]])
    return Sandwich(finite[: len(p), : len(p)], blind[blind.any(axis=1)], dof)


def _reduction(richer: Model, model: Model) -> Array:
    """The derivative of `with_noise_of`, which changes only the parameters of the process noise."""
    q, own = richer.parameters, richer.roles.process

    def reduced(x: Array) -> Array:
        theta = q.coordinates.copy()
        theta[own] = x
        return richer.with_coordinates(theta).with_noise_of(model).parameters.coordinates

    T = 1.0 * (np.array(model.parameters.names)[:, None] == np.array(q.names))
    T[:, own] = jacobian(reduced, q.coordinates[own], q.lower[own], q.upper[own])
    return T


def scores_of(stage: Stage, settings: Settings, earlier: Any, places: Any) -> Scores:
    """Over the parameters that it searched and the `earlier` ones. `places` numbers all of them."""
    model, records, loss, searched = stage.model, stage.records, stage.loss, stage.searched
    earlier = earlier | stage.mask
    earlier[searched] = False
    order, theta, at = (
        np.concatenate([searched, earlier.nonzero()[0]]),
        model.parameters.coordinates,
        stage.solution.at,
    )
    basis, followers = np.eye(len(theta))[:, order], None
    if stage.basis is not None:
        basis[:, : len(searched)] = stage.basis
        others = np.setdiff1d(stage.mask.nonzero()[0], searched)
        followers = places[others], stage.basis[others]
    if len(order) > len(searched) or at.blurred or np.count_nonzero(at.x != theta[searched]):
        gains = model.free_gains(records, stage.mask)
        at = bind(model, records, loss, order, settings, basis, gains).sharp(theta[order])
    R, count, starts = at.R, len(records.data), records.starts
    if (
        starts is not None
        and loss.criterion is not Criterion.OL_WQPEM
        and settings.penalty is None
        and at.criterion
    ):
        R = R * (at.criterion / at.value) ** 0.5  # the prior's factor on a sum of squares

    def rows(lanes: Array) -> Iterator[Array]:
        directions, jets = basis @ lanes, None
        if records.prior is not None and at.slopes is not None and starts is not None:
            following = records.prior.spread @ (at.slopes[:count, :, 1:] @ lanes)
            jets = np.concatenate([starts[:count, :, None], following], axis=2)
        whole = Records.known(records.data, records.initial)
        return evaluator(model, whole, loss.of(range(count)), PLAIN.workers).rows(
            theta, directions, jets
        )

    lacking = 0.0 if starts is None else 3.0 if records.spans else 1.0
    return Scores(
        R, places[order], np.arange(len(searched)), rows, len(order), lacking, 0, followers
    )


def sandwich(
    stages: Sequence[Scores],
    products: Sequence[tuple[int, int, int]],
    size: int,
    samples: int,
    observed: int,
    absorbed: int = 0,
) -> Sandwich:
    """The covariance of `size` parameters, which these stages have searched in turn.

    Each of the `products` (i, j, k) says that θ[k] is the mean product of the errors i and j. Start
    states have `absorbed` that many of the `observed` values.
    """
    influence = np.zeros((size, sum([len(stage.searched) for stage in stages]) + len(products)))
    blind, lanes, firsts = np.zeros((0, size)), [], [0]
    for R, columns, searched, *_, followers in stages:
        if followers is not None:  # their columns of R measure the distance from the planes
            influence[followers[0]] -= followers[1] @ influence[columns[searched]]
        root, lost = invert(R[:, searched])
        step = np.zeros((len(columns), root.shape[1]))
        step[searched] = root
        pull = (R @ step).T @ R
        if firsts[-1] and influence[columns].any():
            influence[columns] -= step @ (pull @ influence[columns])
        influence[columns, firsts[-1] : firsts[-1] + root.shape[1]] = -step
        if followers is not None:
            influence[followers[0]] += followers[1] @ influence[columns[searched]]
        if len(blind) or len(lost):
            blind = _still_blind(blind, lost, columns, searched, step @ pull, column_scale(R))
        lanes.append(step)
        firsts.append(firsts[-1] + root.shape[1])
    count = firsts[-1] + len(products)
    influence[[k for *_, k in products], np.arange(firsts[-1], count)] = 1.0
    if not count:
        return Sandwich(np.zeros((size, size)), blind, np.inf)
    (Q, gram), dof = np.zeros((2, count, count)), np.inf
    for part in {0, *(stage.part for stage in stages)}:  # which is taken to be independent
        group = [i for i, stage in enumerate(stages) if stage.part == part]
        own = [k for i in group for k in range(firsts[i], firsts[i + 1])]
        own += [] if part else range(firsts[-1], count)
        starts = list(accumulate([lanes[i].shape[1] for i in group], initial=0))
        chunks = zip(*[stages[i].rows(lanes[i]) for i in group], strict=True)
        series = map(partial(_series, starts, () if part else products, samples), chunks)
        found, block = (
            score_covariance(series, len(own), part or samples, intervals=True),
            np.ix_(own, own),
        )
        Q[block], gram[block], dof = found.Q, found.gram, min(dof, found.dof)
    for stage, step, first in zip(stages, lanes, firsts, strict=False):
        mine = (slice(first, first + step.shape[1]),) * 2
        if stage.lacking and (seen := gram[mine].trace()) > 0:
            told = stage.R[: stage.informative] @ step
            lacking = positive_part(told.T @ told - gram[mine])
            Q[mine] += stage.lacking * Q[mine].trace() / seen * lacking
    spare = max(
        observed - absorbed - firsts[-1] // max(len(stages) if samples == observed else 1, 1), 1
    )
    influence = influence[:, :count]
    return Sandwich(influence @ Q @ influence.T * (observed / spare), blind, min(dof, spare))


def _lasting(estimate: Estimate) -> list[Stage]:
    """The stages whose errors reach the end: those after the last that searched all there was."""
    stages: list[Stage] = []
    for _, stage in estimate.stages:
        names = stage.model.parameters.names
        later = {names[i] for i in stage.searched}
        if all(one.model.parameters.names[i] in later for one in stages for i in one.searched):
            stages = []
        stages.append(stage)
    return stages


def _series(
    firsts: Sequence[int],
    products: Sequence[tuple[int, int, int]],
    samples: int,
    chunk: Sequence[Array],
) -> list[Series]:
    series = [(first, rows) for first, stage in zip(firsts, chunk, strict=False) for rows in stage]
    errors = [rows[0] for _, rows in series]
    for k, (i, j, _) in enumerate(products):
        rows = np.empty((2, len(errors[i])))
        np.multiply(errors[i], errors[j], out=rows[0])
        rows[1] = rows[0] != 0
        share = max(float(rows[1].sum()), 1.0)
        rows[0] -= rows[1] * (rows[0].sum() / share)
        rows[1] *= len(rows[1]) / (share * max(samples, len(rows[1])))
        series.append((firsts[-1] + k, rows))
    return series


def _still_blind(
    blind: Array, lost: Array, columns: Any, searched: Any, undone: Array, scale: Array
) -> Array:
    """What is left of the earlier blind directions after a stage, and those that it has `lost`."""
    units, fresh = np.ones(blind.shape[1]), np.zeros((len(lost), blind.shape[1]))
    units[columns], fresh[:, columns[searched]] = scale, lost
    rows = np.vstack([blind, fresh])
    sizes = np.abs(rows * units).max(axis=1, keepdims=True, initial=1e-300)
    rows[: len(blind), columns] -= blind[:, columns] @ undone.T
    return independent(rows * units / sizes) / units


def independent(rows: Array) -> Array:
    """Independent rows with the same span, and exact zeros where only rounding was left."""
    _, values, axes = np.linalg.svd(rows * (np.abs(rows) > _ROUNDING), full_matrices=False)
    axes = axes[values > 100 * _ROUNDING]
    return axes * (np.abs(axes) > _ROUNDING)
