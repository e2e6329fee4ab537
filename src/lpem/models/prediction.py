"""The optimal linear predictor of any model, with an unknown start state inferred causally."""

from __future__ import annotations

import numpy as np

from lpem.models.point import Point
from lpem.signals import Array, Experiment


def predict(point: Point, experiment: Experiment, steps: int = 1) -> tuple[Array, Array]:
    """ŷ (N, ny) from outputs at least `steps` old, and the one-step variance (N, ny, ny)."""
    mean = point.mean(experiment).value
    predicted, var = point.predict(experiment, (experiment.y - mean)[..., None], steps=steps)
    return mean + predicted[..., 0], var


def forecast(point: Point, experiment: Experiment, u_future: Array) -> tuple[Array, Array]:
    """The mean and variance of the outputs for `u_future`, given the record."""
    unseen = np.full((len(u_future), experiment.y.shape[1]), np.nan)
    longer = Experiment(np.vstack([experiment.u, u_future]), np.vstack([experiment.y, unseen]))
    mean, var = predict(point, longer)
    return mean[len(experiment) :], var[len(experiment) :]
