"""The optimal linear predictor of any model, with an unknown start state inferred causally.

The start state is equilibrium + S z with z standard normal, and enters the innovations as
e(z) ≈ e + E (z − z₀). Recursive least squares on z is then the Kalman filter of a model that has z
among its states. Where the start passes through a nonlinearity, z₀ is renewed from the outputs so
far each time their number doubles.
"""

from __future__ import annotations

import numpy as np

from lpem._core.linear.recursive import add_effects
from lpem._core.solve.objective import Objective
from lpem.data.signals import Array, Experiment
from lpem.models.evaluator import PointEvaluator, settled_states
from lpem.models.loss import Loss
from lpem.models.point import Criterion, Point

_VAGUE = 1e12  # widens the variance of outputs that unknown inputs reach
_FOREVER = 2**20  # a memory, in samples, that is too long to wait for


def innovations(point: Point, experiment: Experiment) -> tuple[Array, Array]:
    """e (N, ny), NaN where y is missing, and the blocks of Λ (N, ny, ny)."""
    if point.states or point.dead_time:
        predicted, var = predict(point, experiment)
        return experiment.y - predicted, var
    e, var = point.one_step(experiment)
    if np.isnan(experiment.y.sum()):
        e[np.isnan(experiment.y)] = np.nan
    return e, var


def predict(
    point: Point, experiment: Experiment, steps: int = 1, first: int = 0
) -> tuple[Array, Array]:
    """ŷ (N, ny) from outputs at least `steps` old, and the one-step variance (N, ny, ny).

    Both begin at the sample `first`.
    """
    return predict_with_start(point, experiment, steps, first)[:2]


def predict_with_start(
    point: Point, experiment: Experiment, steps: int = 1, first: int = 0
) -> tuple[Array, Array, Array | None]:
    """`predict`, and the start state that was inferred last."""
    dead = point.dead_time
    experiment = experiment.without_first(dead)
    if point.states:
        predicted, var, start = _inferring_the_start(point, experiment, steps, first)
    else:
        (predicted, var), start = point.outputs(experiment, None, steps), None
    if dead > first:
        predicted[:dead] = point.mean(experiment.head(dead)).value
        var[:dead] *= _VAGUE
    return predicted[first:], var[first:], start


def _inferring_the_start(
    point: Point, experiment: Experiment, steps: int, first: int
) -> tuple[Array, Array, Array]:
    """Whole arrays, of which the samples before `first` may be left as zeros."""
    spread, centre = point.state_spread(experiment), point.equilibrium(experiment)
    reach, ny = min(len(experiment), 2 * point.memory + steps), experiment.y.shape[1]
    predicted, var = np.zeros((reach, ny)), np.zeros((reach, ny, ny))
    z, start, done = np.zeros(spread.shape[1]), centre, 0
    while True:
        end = reach if point.linear_in_state else min(_renewal(point, done, steps), reach)
        if (begin := max(done, first)) < end:
            predicted[begin:end], var[begin:end] = _with_start_unknown(
                point, experiment.head(end), begin, steps, start, spread, z
            )
        if (done := end) == len(experiment):
            return predicted, var, start
        z = _refined(point, experiment.head(max(done - steps + 1, 0)), centre, spread, z)
        start = centre + spread @ z
        if done == reach:  # the start is known as well as it will ever be
            rest = point.outputs(experiment, start, steps)
            rest[0][:done], rest[1][:done] = predicted, var
            return *rest, start


def likeliest_start(point: Point, experiment: Experiment, guess: Array) -> Array:
    """The most probable start state given every output, searched from a `guess`."""
    spread, centre = point.state_spread(experiment), point.equilibrium(experiment)
    z = np.linalg.lstsq(spread, guess - centre, rcond=None)[0].astype(float)
    return centre + spread @ _refined(point, experiment, centre, spread, z)


def forecast(
    point: Point, experiment: Experiment, u_future: Array, periodic: bool
) -> tuple[Array, Array]:
    """The mean and variance of the outputs for `u_future`, given the record."""
    parts, samples = [experiment.u, u_future], len(experiment)
    if periodic:  # the steady state is taken from the end of the input, which must be the record's
        lead = 2 * point.memory if point.memory < _FOREVER else max(samples, 4096)
        parts.append(np.tile(experiment.u, (-(-lead // samples), 1))[-lead:])
    u = np.vstack(parts)
    unseen = np.full((len(u) - samples, experiment.y.shape[1]), np.nan)
    mean, var = predict(point, Experiment(u, np.vstack([experiment.y, unseen])), first=samples)
    return mean[: len(u_future)].copy(), var[: len(u_future)].copy()  # not views of the whole


def _renewal(point: Point, done: int, steps: int) -> int:
    return point.dead_time + max(2 * (done - point.dead_time), steps + 1)


def _with_start_unknown(
    point: Point,
    experiment: Experiment,
    first: int,
    steps: int,
    start: Array,
    spread: Array,
    z0: Array,
) -> tuple[Array, Array]:
    """`predict` from the sample `first` on, linearised at `start`, where z is `z0`."""
    predicted, errors, var = point.start_effects(experiment, start, spread, steps)
    effects, var = predicted[first:, :, 1:].copy(), var[first:]
    result = predicted[first:, :, 0] - effects.dot(z0)
    errors[..., 1:] *= -1
    errors[..., 0] += errors[..., 1:].dot(z0)
    add_effects(errors, steps, effects, result, var)
    return result, var


def _refined(point: Point, past: Experiment, centre: Array, spread: Array, z: Array) -> Array:
    """The most probable z given the `past`."""
    if len(past) <= point.dead_time:
        return z
    plain = PointEvaluator(lambda *_: point, [past], Loss(Criterion.OL_WQPEM))
    prior = centre[None], spread, np.ones(1), z[None]
    objective = Objective(point.evaluator(past) or plain, point.theta, [], 1, True, prior, tail=1e6)
    with np.errstate(all="ignore"):
        at, before = objective(np.empty(0)), np.inf
        while at.value < before - 1:  # each evaluation takes only a few steps
            at, before = objective(np.empty(0), at), at.value
        return settled_states(at)[0]
