"""A model's outputs set against measured ones."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lpem import plotting
from lpem.estimators.criterion.objective import Objective
from lpem.estimators.curve import Curve, shaped
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.point import Criterion
from lpem.signals import Array, Data, Experiment, as_data, as_signal, check_count


@dataclass(frozen=True, eq=False)
class Comparison:
    """Measured outputs `y` and a model's `y_hat`, shaped like the data that were given.

    `rmse` and `fit_percent` = 100 (1 − ‖y − ŷ‖/‖y − ȳ‖) pool all experiments, and leave out
    missing samples and the first `skip` of each. With several outputs they have one entry each.
    """

    rmse: Any
    fit_percent: Any
    #: What ŷ is, in words.
    kind: str
    skip: int
    y: Any = field(repr=False)
    y_hat: Any = field(repr=False)

    def plot(self, ax: Any = None) -> Any:
        """A Matplotlib figure of y, ŷ and their difference; with `ax`, of the first record."""
        return plotting.comparison(self, ax)


def compare(
    model: Model,
    u: Any,
    y: Any,
    *,
    steps: int | None = None,
    process_noise: bool = True,
    estimate_on: int | None = None,
    skip: int = 0,
    initial: str | None = None,
) -> Comparison:
    """See `Result.compare`."""
    if y is None:
        raise ValueError("y is None, but a comparison needs the measured outputs")
    data = as_data(u, y)
    model, initial = model.adapted(data), model.check_initial(initial)
    skip = max(check_count(skip, "skip"), model.dead_time(initial))
    if estimate_on is not None:
        estimate_on = check_count(estimate_on, "estimate_on")
    model = model if process_noise else _quiet(model)
    if steps is not None:
        kind, predicted = f"{steps}-step predictor", model.predict(u, y, steps, initial=initial)
        outputs = [one.reshape(len(one), -1) for one in (predicted if data.listed else [predicted])]
    else:
        kind = "mean" if process_noise else "noise-free simulation"
        outputs = _means(model, data, initial, estimate_on)
    return scored(data, outputs, kind, skip)


def compare_curve(curve: Curve, x: Any, y: Any, skip: int) -> Comparison:
    """`Result.compare` for a fit by `nls`."""
    data = as_data(None, as_signal(y, "y", missing=True))
    fitted = shaped(curve(x), np.shape(y), "fn").reshape(-1, data.ny)
    return scored(data, [fitted], "fn", check_count(skip, "skip"))


def scored(data: Data, outputs: list[Array], kind: str, skip: int) -> Comparison:
    """The outputs of `data` set against `outputs`, which has one (N, ny) for each experiment."""
    measured = np.concatenate([e.y[skip:] for e in data])
    errors = np.concatenate([one[skip:] for one in outputs], dtype=float)
    errors -= measured
    rmse, spread = np.empty((2, data.ny))
    for i, (y, error) in enumerate(zip(measured.T, errors.T, strict=True)):
        if (missing := np.isnan(y)).any():
            y, error = y[~missing], error[~missing]
        if not len(y):
            raise ValueError(f"y has no sample left to compare after skip={skip}")
        y -= y.mean()
        rmse[i], spread[i] = np.sqrt(np.array([error @ error, y @ y]) / len(y))
    with np.errstate(divide="ignore", invalid="ignore"):  # a constant y has no fit in percent
        percent = 100 * (1 - rmse / spread)
    scores: tuple[Any, Any] = (rmse.item(), percent.item()) if data.ny == 1 else (rmse, percent)
    return Comparison(*scores, kind, skip, data.unpack([e.y for e in data]), data.unpack(outputs))


def _quiet(model: Model) -> Model:
    if isinstance(model, Chain):
        return model.with_links(w=()) if model.links.w else model
    return getattr(model, "without_process_noise", lambda: model)()


def _means(model: Model, data: Data, initial: str, estimate_on: int | None) -> list[Array]:
    """μ of each experiment, from the start state that fits its first `estimate_on` outputs."""
    point = model.point(data, initial)
    if not point.states:
        return point.means(data.experiments)
    means = []
    for experiment in data:
        y, start = experiment.y, None
        if estimate_on is not None:
            y = np.where(np.arange(len(y))[:, None] < estimate_on, y, np.nan)
        if not np.isnan(y[point.dead_time :]).all():
            known = Data((Experiment(experiment.u, y),))
            objective = Objective(model, known, Criterion.OE_QPEM, initial)
            start = objective.best_starts(model.theta())[0]
        means.append(point.mean(experiment, start).value)
    return means
