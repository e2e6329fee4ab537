"""The normalised innovations of a fit, with what the residual tests compare them to."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lpem.data.signals import Array, Experiment
from lpem.errors import Infeasible
from lpem.estimators.estimate import Estimate
from lpem.models.point import Criterion, Point

#: Tests and plots use no more samples than this: enough for any test, and bounded in memory.
MAX_SAMPLES = 2**17
#: Errors below this share of the output are rounding, about which statistics say nothing.
EXACT = 1e-9
_GLANCE = 4096  # samples in which most predictors forget their start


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
    #: How much of the start's effect on the first experiment's errors is left late in it.
    persistence: float
    #: Whether the fit is exact to rounding.
    exact: bool
    #: (ny, nu): the samples that each input takes to reach each output, where the model says.
    delays: Array | None = None

    def delay(self, output: int, source: int) -> int:
        """An entry of `delays`, or else 0."""
        return 0 if self.delays is None else int(self.delays[output, source])


def normalised(estimate: Estimate) -> Residuals:
    """The residuals of a fitted model on the first `MAX_SAMPLES` samples of its data.

    A model without a usable Σ gives its output errors over their standard deviation.
    """
    model, data, initial = estimate.model, estimate.records.data, estimate.records.initial
    found = estimate.records.starts
    starts = np.empty((len(data), 0)) if found is None else found[: len(data)]
    records, left = [], MAX_SAMPLES
    for experiment, start in zip(data, starts, strict=True):
        if left > 0:
            # A periodic record cannot be cut before it is filtered.
            whole = experiment if initial == "periodic" else experiment.head(left)
            known = start if len(start) else None
            records.append((whole, known, min(len(experiment), left)))
        left -= len(experiment)
    theta, ny = model.parameters.coordinates, data.ny
    with suppress(Infeasible):  # Σ as fine as the fit had it
        model = model.frozen(data, initial, model.has_covariance)
    point = model.at(theta, initial, np.eye(len(theta)))
    plain = model.at(theta, initial)
    with np.errstate(all="ignore"):
        means = [plain.mean(e, start).value[:n] for e, start, n in records]
    if not np.abs(np.vstack(means)).max() <= 1e3 * data.size:  # an unstable plant has no useful μ
        means = [plain.outputs(e, start, 1)[0][:n] for e, start, n in records]
    outputs = [e.y[:n] for e, _, n in records]
    seen = [1.0 - np.isnan(y) for y in outputs]
    count = np.maximum(np.vstack(seen).sum(axis=0), 1)
    spread = np.sqrt(np.nansum((np.vstack(outputs) - np.vstack(means)) ** 2, axis=0) / count)
    exact = bool((spread <= EXACT * np.nanmax(np.abs(np.vstack(outputs)))).all())
    try:
        if exact or not model.has_covariance:
            raise Infeasible
        rows = [point.rows(e, Criterion.OL_WQPEM, start) for e, start, _ in records]
        first, state, _ = records[0]
        persistence, scale = _forgetting(plain, first, state), np.ones(ny)
        predicted = first.y - plain.rows(first, Criterion.OL_QPEM, state).r
    except Infeasible:
        predicted = means[0]
        rows = [point.rows(e, Criterion.OE_QPEM, start) for e, start, _ in records]
        persistence = _persistence(plain.mean(*records[0][:2], by_state=True).lanes[:, 0] ** 2)
        scale = np.where(spread > 0, spread, 1.0)
    r = [part.r[: len(s)] for part, s in zip(rows, seen, strict=True)]
    J = [part.J[: len(s)] for part, s in zip(rows, seen, strict=True)]
    inputs = [e.u[:n] for e, _, n in records]
    drivers = []
    for (experiment, _, n), mean, u in zip(records, means, inputs, strict=True):
        known = model.variance_drivers(experiment, initial)
        drivers.append(np.hstack([mean, u]) if known is None else known[:n])
    delays = model.delays()
    inputs, varies = _standardised(inputs)
    return Residuals(
        [part[:, :ny] / scale for part in r],
        outputs,
        means,
        [predicted[: len(means[0])]],
        seen,
        [part[:, :ny] for part in J],
        [part[:, ny:] if part.shape[1] > ny else part[..., :0] for part in J],
        inputs,
        _standardised(drivers)[0],
        persistence,
        exact,
        None if delays is None else delays[:, varies],
    )


def _forgetting(point: Point, experiment: Experiment, start: Array | None) -> float:
    """The persistence of changes to the start and to the first output, in the innovations."""
    first = int(np.argmax(~np.isnan(experiment.y)))
    for samples in min(2 * first + _GLANCE, len(experiment)), len(experiment):
        part = experiment.head(samples)
        impulse = np.zeros_like(part.y)
        impulse.flat[first] = 1.0
        changes = point.whiten(part, impulse[..., None], start)
        if point.states:
            state = point.equilibrium(part) if start is None else start
            effects = point.start_effects(part, state, point.state_spread(part), 1)[1]
            changes = np.dstack([effects[..., 1:], changes])
        persistence = _persistence((changes**2).sum(axis=1))
        if not persistence or samples == len(experiment):
            break
    return persistence


def _persistence(energy: Array) -> float:
    """The largest ratio, among the audible columns, of the second half to the second quarter."""
    n = len(energy)
    early, late = energy[n // 4 : n // 2].sum(axis=0), energy[n // 2 :].sum(axis=0)
    audible = (late > 1e-12 * energy.sum(axis=0)) & (early > 0)
    return float((late[audible] / early[audible]).max(initial=0.0))


def _standardised(signals: list[Array]) -> tuple[list[Array], NDArray[np.intp]]:
    """The channels that vary, and which those are."""
    joined = np.vstack(signals)
    centre, spread = joined.mean(axis=0), joined.std(axis=0)
    varies = np.flatnonzero(spread > 1e-12 * np.abs(centre))
    return [(signal - centre)[:, varies] / spread[varies] for signal in signals], varies
