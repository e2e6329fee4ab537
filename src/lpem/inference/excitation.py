"""What an input of a few sines cannot tell, although a fitted start transient seems to.

Such an input shows a plant at its own frequencies alone. The parameters that this leaves free then
shape a transient which fits some noise, and so look well determined.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lpem._core.linear.burg import autoregression
from lpem._core.linear.filtering import add_filtered
from lpem.data.signals import Array, Data, Experiment
from lpem.errors import Infeasible
from lpem.estimators.estimate import Estimate
from lpem.models.records import Records
from lpem.models.search import bind
from lpem.solve.rank import invert

_LAGS, _ROWS = 24, 256  # of the recursion that a sum of sines obeys, and of its regression
_EXACT = 1e-7  # a singular value that is rounding, or the last digit of a file, beside the largest
_PREDICTABLE = 0.01  # the most of its power that Burg's quick fit leaves of such an input
_PAST = (5, 2**20)  # the length of the past: in memories of the model, and at most in samples


def unexcited(estimate: Estimate) -> Array:
    """Rows: changes of θ that the steady state hides, if the records show no more than that."""
    stage, nothing = estimate.main, np.empty((0, len(estimate.model.parameters)))
    records, model = stage.records, stage.model
    if records.starts is None or not records.data.nu or estimate.richer is not None:
        return nothing
    extended = []
    for experiment in records.data:
        if (past := _with_past(experiment, model.memory)) is None:
            return nothing
        extended.append(past)
    steady = Records.known(Data(tuple(extended)), "estimate")
    with suppress(Infeasible):
        loss, count = stage.loss.without_starts("estimate"), records.data.observed
        objective = bind(model, steady, loss, stage.searched, estimate.settings, stage.basis)
        at = objective.sharp(model.parameters.coordinates[stage.searched])
        transient = at.criterion - at.z.dot(at.z) - stage.cost * count
        by_chance = 2 * records.starts.size * math.log(count) * stage.unit
        if transient < by_chance:
            basis = np.eye(nothing.shape[1])[:, stage.searched]
            return invert(at.R)[1] @ (basis if stage.basis is None else stage.basis).T
    return nothing


def _with_past(experiment: Experiment, memory: Callable[[], float]) -> Experiment | None:
    """Preceded by the past of its input, with no outputs; None unless that is a sum of sines."""
    recursions = [a for a in map(_recursion, experiment.u.T) if a is not None]
    if len(recursions) < experiment.u.shape[1]:
        return None
    samples = int(min(_PAST[0] * memory(), _PAST[1]))
    past = np.zeros((experiment.u.shape[1], samples + _LAGS))
    for a, x, out in zip(recursions, experiment.u.T, past, strict=True):
        push = np.zeros(len(out))
        push[:_LAGS] = np.convolve(a, x[_LAGS - 1 :: -1])[:_LAGS]
        add_filtered(a[:1], a, push, out)
    missing = np.full((samples, experiment.y.shape[1]), np.nan)
    return Experiment(
        np.vstack([past[:, : _LAGS - 1 : -1].T, experiment.u]), np.vstack([missing, experiment.y])
    )


def _recursion(x: Array) -> Array | None:
    """A with A x = 0 backwards in time, if x is a constant and fewer than `_LAGS` / 2 sines."""
    if len(x) < 4 * _LAGS or not np.count_nonzero(x[1:_LAGS] - x[0]):
        return None
    head = x[:_ROWS] - x[:_ROWS].sum() / len(x[:_ROWS])
    if autoregression(head, _LAGS)[1] * len(head) > _PREDICTABLE * head.dot(head):
        return None
    rows = sliding_window_view(x, _LAGS + 1)[:: len(x) // _ROWS | 1]
    a, _, rank, _ = np.linalg.lstsq(rows[:, 1:], -rows[:, 0], rcond=_EXACT)
    a = np.append(1.0, a)
    exact = np.abs(np.correlate(x, a)).max() <= 100 * _EXACT * np.abs(x).max()
    return np.asarray(a, float) if rank < _LAGS and exact else None
