"""A model's outputs set against measured ones."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lpem.data.signals import Array, Data, Experiment, as_data, as_signal, check_count
from lpem.errors import Infeasible
from lpem.estimators.beginning import likeliest_beginning
from lpem.models.base import Model
from lpem.models.curve.model import Curve, shaped
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import PLAIN, evaluated
from lpem.report import plotting

_SCALE = 1000  # outputs beyond a start state's reach that tell how large the errors are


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
    model = model if process_noise else model.without_process_noise()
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


def _means(model: Model, data: Data, initial: str, estimate_on: int | None) -> list[Array]:
    """μ of each experiment, from the start that its first `estimate_on` outputs make likeliest."""
    point = model.point(data, initial)
    if not point.states:
        return point.means(data.experiments)
    model, means = model.with_coordinates(point.theta), []
    for experiment in data:
        head, start = (
            experiment.head(
                min(
                    2 * point.memory + _SCALE,
                    len(experiment) if estimate_on is None else estimate_on,
                )
            ),
            None,
        )
        if not np.isnan(head.y[point.dead_time :]).all():
            start = _start(model, experiment, head, estimate_on is not None)
        means.append(point.mean(experiment, start).value)
    return means


def _start(model: Model, experiment: Experiment, head: Experiment, few: bool) -> Array | None:
    """None for a plant at rest. A `few` outputs do not show how large the noise is, so Σ tells."""
    y = np.vstack([head.y, np.full((len(experiment) - len(head), head.y.shape[1]), np.nan)])
    records, data = (
        Records.of(model, Data((Experiment(experiment.u, y),)), "estimate"),
        Data((head,)),
    )
    known = data.without_first(model.dead_time("estimate"))
    records, nothing = (
        records._replace(data=known, pieces=known.experiments),
        np.zeros(len(model.parameters), dtype=bool),
    )
    losses = [Loss(Criterion.OL_WQPEM)] * (few and model.has_covariance) + [Loss(Criterion.OE_QPEM)]
    for loss in losses:
        try:
            stage = evaluated(model, records, loss)
        except Infeasible as error:
            if loss is losses[-1]:
                raise ValueError(
                    f"{error}, so its simulation diverges; compare with steps=1"
                ) from None
        else:
            break
    starts = likeliest_beginning(stage, data, nothing, 1.0, PLAIN).records.starts
    return None if starts is None else starts[0]
