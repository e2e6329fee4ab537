"""The normalised innovations of a fit, with what the residual tests compare them to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators.estimate import Estimate
from lpem.models.chain import Chain
from lpem.models.point import Criterion, Point
from lpem.signals import Array, Experiment

#: Tests and plots use no more samples than this: enough for any test, and bounded in memory.
MAX_SAMPLES = 2**17
#: Errors below this share of the output are rounding, about which statistics say nothing.
EXACT = 1e-9


class Residuals(NamedTuple):
    """Each list has one entry for each experiment, zero where the output is missing."""

    errors: list[Array]  # (N, ny): e / √λ
    outputs: list[Array]  # (N, ny): y, with its NaNs
    means: list[Array]  # (N, ny): μ
    predictions: list[Array]  # (N, ny): ŷ, one step ahead, of the first experiment alone
    seen: list[Array]  # (N, ny): 1, or 0 where y is missing
    gradients: list[Array]  # (N, ny, p): ∂e / √λ
    variance_gradients: list[Array]  # (N, ny, p): ∂log λ
    inputs: list[Array]  # (N, nu), standardised
    #: (N, C), standardised: what enters the nonlinearity if that is known, else u and μ.
    drivers: list[Array]
    #: (N, C): how changes of the start and of the first output move the first experiment's errors.
    echo: Array
    #: Whether the fit is exact to rounding.
    exact: bool


def normalised(estimate: Estimate) -> Residuals:
    """The residuals of a fitted model on the first `MAX_SAMPLES` samples of its data.

    A model without a usable Σ gives its output errors over their standard deviation.
    """
    model, data, initial = estimate.model, estimate.data, estimate.initial
    starts = estimate.starts or [np.empty(0)] * len(data)
    records, left = [], MAX_SAMPLES
    for experiment, start in zip(data, starts, strict=True):
        if left > 0:
            # A periodic record cannot be cut before it is filtered.
            whole = experiment if initial == "periodic" else experiment.head(left)
            known = start if len(start) else None
            records.append((whole, known, min(len(experiment), left)))
        left -= len(experiment)
    theta, ny = model.theta(), data.ny
    point = model.at(theta, initial, np.eye(len(theta)))
    plain = model.at(theta, initial)
    means = [plain.mean(e, start).value[:n] for e, start, n in records]
    outputs = [e.y[:n] for e, _, n in records]
    seen = [1.0 - np.isnan(y) for y in outputs]
    count = np.maximum(np.vstack(seen).sum(axis=0), 1)
    spread = np.sqrt(np.nansum((np.vstack(outputs) - np.vstack(means)) ** 2, axis=0) / count)
    exact = bool((spread <= EXACT * np.nanmax(np.abs(np.vstack(outputs)))).all())
    try:
        if exact or not getattr(model, "has_covariance", True):
            raise Infeasible
        rows = [point.rows(e, Criterion.OL_WQPEM, start) for e, start, _ in records]
        echo, scale = _echo(plain, *records[0][:2]), np.ones(ny)
        first, state, _ = records[0]
        predicted = first.y - plain.rows(first, Criterion.OL_QPEM, state).r
    except Infeasible:
        predicted = means[0]
        rows = [point.rows(e, Criterion.OE_QPEM, start) for e, start, _ in records]
        echo = plain.mean(*records[0][:2], by_state=True).lanes[:, 0]
        scale = np.where(spread > 0, spread, 1.0)
    r = [part.r[: len(s)] for part, s in zip(rows, seen, strict=True)]
    J = [part.J[: len(s)] for part, s in zip(rows, seen, strict=True)]
    inputs = [e.u[:n] for e, _, n in records]
    if isinstance(model, Chain) and model.links.f and data.nu:
        drivers = [model.latent(e, initial)[:n] for e, _, n in records]
    else:
        drivers = [np.hstack(pair) for pair in zip(means, inputs, strict=True)]
    return Residuals(
        [part[:, :ny] / scale for part in r],
        outputs,
        means,
        [predicted[: len(means[0])]],
        seen,
        [part[:, :ny] for part in J],
        [part[:, ny:] if part.shape[1] > ny else part[..., :0] for part in J],
        _standardised(inputs),
        _standardised(drivers),
        echo,
        exact,
    )


def _echo(point: Point, experiment: Experiment, start: Array | None) -> Array:
    by_state = point.mean(experiment, start, by_state=True).lanes
    first = np.zeros_like(experiment.y)
    first.flat[np.argmax(~np.isnan(experiment.y))] = 1.0
    return np.linalg.norm(point.whiten(experiment, np.dstack([by_state, first]), start), axis=1)


def _standardised(signals: list[Array]) -> list[Array]:
    joined = np.vstack(signals)
    centre, spread = joined.mean(axis=0), joined.std(axis=0)
    varies = spread > 1e-12 * np.abs(centre)
    return [(signal - centre)[:, varies] / spread[varies] for signal in signals]
