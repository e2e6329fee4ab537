"""The optimal linear predictor of any model, with an unknown start state inferred causally.

The start state is equilibrium + S z with z standard normal, and enters the innovations as
e(z) ≈ e + E (z − z₀). Recursive least squares on z is then the Kalman filter of a model that has z
among its states. Where the start passes through a nonlinearity, z₀ is renewed from the outputs so
far each time their number doubles.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem.errors import Infeasible
from lpem.models.point import Criterion, Point
from lpem.signals import Array, Experiment

_VAGUE = 1e12  # widens the variance of outputs that unknown inputs reach
_RUN = 2**20  # entries of the running information matrices that are held at once


def innovations(point: Point, experiment: Experiment) -> tuple[Array, Array]:
    """e (N, ny), NaN where y is missing, and the blocks of Λ (N, ny, ny)."""
    if point.states or point.dead_time:
        predicted, var = predict(point, experiment)
        return experiment.y - predicted, var
    e, var = point.one_step(experiment)
    if np.isnan(experiment.y.sum()):
        e[np.isnan(experiment.y)] = np.nan
    return e, var


def predict(point: Point, experiment: Experiment, steps: int = 1) -> tuple[Array, Array]:
    """ŷ (N, ny) from outputs at least `steps` old, and the one-step variance (N, ny, ny)."""
    return predict_with_start(point, experiment, steps)[:2]


def predict_with_start(
    point: Point, experiment: Experiment, steps: int = 1
) -> tuple[Array, Array, Array | None]:
    """`predict`, and the start state that was inferred last."""
    dead = point.dead_time
    experiment = experiment.without_first(dead)
    if point.states:
        predicted, var, start = _inferring_the_start(point, experiment, steps)
    else:
        (predicted, var), start = _from_start(point, experiment, steps, None), None
    if dead:
        predicted[:dead] = point.mean(experiment.head(dead)).value
        var[:dead] *= _VAGUE
    return predicted, var, start


def _inferring_the_start(
    point: Point, experiment: Experiment, steps: int
) -> tuple[Array, Array, Array]:
    spread, centre = point.state_spread(experiment), point.equilibrium(experiment)
    reach = min(len(experiment), 2 * point.memory + steps)
    predicted = np.empty(experiment.y.shape)
    var = np.empty(predicted.shape + predicted.shape[1:])
    z, done = np.zeros(spread.shape[1]), 0
    while done < len(experiment):
        z = _refined(point, experiment.head(max(done - steps + 1, 0)), centre, spread, z)
        start = centre + spread @ z
        if done == reach:  # the start is known as well as it will ever be
            rest = _from_start(point, experiment, steps, start)
            predicted[done:], var[done:] = rest[0][done:], rest[1][done:]
            break
        end = reach if point.linear_in_state else min(_renewal(point, done, steps), reach)
        part = _with_start_unknown(point, experiment.head(end), steps, start, spread, z)
        predicted[done:end], var[done:end] = part[0][done:], part[1][done:]
        done = end
    return predicted, var, start


def forecast(
    point: Point, experiment: Experiment, u_future: Array, periodic: bool
) -> tuple[Array, Array]:
    """The mean and variance of the outputs for `u_future`, given the record."""
    parts, samples = [experiment.u, u_future], len(experiment)
    if periodic:  # the steady state is taken from the end of the input, which must be the record's
        lead = 2 * point.memory if point.memory < _RUN else max(samples, 4096)
        parts.append(np.tile(experiment.u, (-(-lead // samples), 1))[-lead:])
    u = np.vstack(parts)
    unseen = np.full((len(u) - samples, experiment.y.shape[1]), np.nan)
    mean, var = predict(point, Experiment(u, np.vstack([experiment.y, unseen])))
    future = slice(samples, samples + len(u_future))
    return mean[future], var[future]


def _renewal(point: Point, done: int, steps: int) -> int:
    return point.dead_time + max(2 * (done - point.dead_time), steps + 1)


def _from_start(
    point: Point, experiment: Experiment, steps: int, start: Array | None
) -> tuple[Array, Array]:
    mean = point.mean(experiment, start).value
    predicted, var = point.predict(experiment, (experiment.y - mean)[..., None], start, steps)
    return mean + predicted[..., 0], var


def _with_start_unknown(
    point: Point, experiment: Experiment, steps: int, start: Array, spread: Array, z0: Array
) -> tuple[Array, Array]:
    mean = point.mean(experiment, start, by_state=True)
    by_z = mean.lanes @ spread
    # Column 0 is the residual at z = 0, by the linearisation.
    at_centre = mean.value - by_z @ z0
    columns = np.dstack([experiment.y - at_centre, by_z])
    predicted, var = point.predict(experiment, columns, start, steps)
    white = point.whiten(experiment, columns, start)
    white = np.concatenate([np.zeros((min(steps, len(white)), *white.shape[1:])), white[:-steps]])
    unpredicted = by_z - predicted[..., 1:]
    result = at_centre + predicted[..., 0]
    n = len(z0)
    total, run = np.eye(n + 1), max(_RUN // (n + 1) ** 2, 1)
    for first in range(0, len(white), run):
        rows = slice(first, first + run)
        sums = total + np.cumsum(white[rows].transpose(0, 2, 1) @ white[rows], axis=0)
        total = sums[-1]
        information = sums[:, 1:, 1:] * (1 + 1e-14 * np.eye(n))  # definite despite rounding
        gains = np.linalg.solve(information, unpredicted[rows].transpose(0, 2, 1))
        result[rows] += (sums[:, :1, 1:] @ gains)[:, 0]
        var[rows] += unpredicted[rows] @ gains
    return result, var


def _refined(point: Point, past: Experiment, centre: Array, spread: Array, z: Array) -> Array:
    """The most probable z given the `past`, by Gauss-Newton steps that are halved as needed."""
    if len(past) <= point.dead_time:
        return z
    best: Any = np.inf
    step: Any = np.zeros_like(z)
    for _ in range(20):
        trial = z + step
        try:
            sums = point.sums(past, Criterion.OL_WQPEM, centre + spread @ trial, by_state=True)
        except Infeasible:
            if best == np.inf:
                raise
            sums = None
        if sums is None or not sums.value + trial @ trial < best:
            step /= 2
            continue
        z, best, gradient = trial, sums.value + trial @ trial, sums.gradient @ spread + trial
        information = spread.T @ sums.gram @ spread + np.eye(len(z))
        step = -np.linalg.solve(information * (1 + 1e-14 * np.eye(len(z))), gradient)
        if -gradient @ step < 1e-2:
            return z + step
    return z
