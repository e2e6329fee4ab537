"""The methods of `fit` by name, and the run of one of them without the outliers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from lpem.data.signals import Data, Mask
from lpem.estimators import default, one_step, outliers, pem, saem
from lpem.estimators.estimate import Estimate, Options
from lpem.models.base import Model
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.search import TYPICAL, Stage, residuals, typical_residuals
from lpem.solve.solver import MAX_ITER, Linearisation, Solution

#: The methods that use the likelihood, with their defaults for `max_iter`.
LIKELIHOOD = {"one-step-ml": one_step.MAX_STEPS, "cpf-saem": saem.ITERATIONS}
#: Parameters that do not enter linearly. With more, one iteration takes minutes.
MAX_SEARCHED = 250
_REFITS = 3


def _after_the_default(finish: Callable[[Estimate], None], estimate: Estimate) -> None:
    """A likelihood method, from the default's estimate. Data without noise need no more."""
    method, options, max_iter = estimate.method, estimate.options, estimate.settings.max_iter
    estimate.options = replace(options, tolerance=None)
    estimate.settings = replace(estimate.settings, max_iter=MAX_ITER)
    METHODS[resolved("auto", estimate.model, options)](estimate)
    if not estimate.exact:
        estimate.method, estimate.options, estimate.richer = method, options, None
        estimate.settings = replace(estimate.settings, max_iter=max_iter)
        finish(estimate)


#: Each takes an `Estimate` that holds the user's model and no stage yet, and finishes it.
METHODS: dict[str, Callable[[Estimate], None]] = {
    "auto": default.default,
    "oe-qpem": pem.oe_qpem,
    "oe-wqpem": pem.oe_wqpem,
    "ol-qpem": pem.ol_qpem,
    "ol-wqpem": pem.ol_wqpem,
    "one-step-ml": partial(_after_the_default, one_step.one_step_ml),
    "cpf-saem": partial(_after_the_default, saem.cpf_saem),
}


def resolved(method: str, model: Model, options: Options) -> str:
    """`method`, with "auto" resolved where the model or the options leave no choice."""
    if options.weight is not None:
        if method not in ("auto", "oe-wqpem"):
            raise ValueError(f'weight belongs to method="oe-wqpem", not to {method!r}')
        return "oe-wqpem"
    filtered = options.prefilter is not None
    if method != "auto":
        if filtered and method not in ("oe-qpem", "oe-wqpem", "ol-qpem"):
            raise ValueError(
                f"prefilter cannot go with method={method!r}, whose noise model would undo it; "
                'use "oe-qpem", "oe-wqpem" or "ol-qpem"'
            )
        return method
    if model.roles.white or not model.has_covariance:
        return "oe-qpem"
    if not (len(model.parameters) or filtered):
        return "ol-wqpem"
    if not model.roles.process_noise and (filtered or options.settings.penalty is not None):
        return "ol-qpem"
    return "oe-qpem" if filtered else method


def estimated(model: Model, data: Data, initial: str, method: str, options: Options) -> Estimate:
    """Run the method, and again while the samples that it must set aside are others."""
    outliers.refuse_codes_in_the_input(data)
    hidden = outliers.suspects(data)
    for _ in range(_REFITS):
        estimate = Estimate(model, outliers.without(data, hidden), initial, method, options)
        if not _by_regression(estimate):
            _check_size(model)
            METHODS[method](estimate)
        if count := _spike(estimate):
            estimate = Estimate(model, estimate.data.without_first(count), initial, method, options)
            METHODS[method](estimate)
            estimate.notes.append(
                f"the first {count} outputs, which only v disturbs, were left out"
            )
        if hidden is not None:
            estimate.outliers = [np.flatnonzero(m.any(axis=1)) for m in data.split(hidden)]
        found = _outliers(estimate, data, hidden) if options.settings.max_iter else hidden
        if found is hidden or np.array_equal(found, hidden):  # type: ignore[arg-type]
            break
        hidden = found
    return estimate


def _check_size(model: Model) -> None:
    if (count := np.count_nonzero(~model.roles.linear)) > MAX_SEARCHED:
        raise ValueError(
            f"the model has {count} parameters that need a search, and the limit is "
            f"{MAX_SEARCHED}; lower the orders, fit fewer outputs at a time, or use arx"
        )


def _spike(estimate: Estimate) -> int:
    """How many first outputs hold the variance of v at its floor by themselves.

    Before a w that starts at rest reaches y, an offset can fit y exactly. The likelihood then has
    a spike at a variance of zero, which says nothing of the noise.
    """
    model, floors = estimate.model, estimate.settings.lower
    if not floors or (i := model.roles.measurement[0]) < 0 or model.resumed() is model:
        return 0
    if (v := model.parameters.values[i]) > floors[model.parameters.names[i]]:
        return 0
    point, head = (
        model.at(model.parameters.coordinates, "zero"),
        estimate.data.experiments[0].head(64),
    )
    alone = point.one_step(head)[1][:, 0, 0] < 2 * v
    return int(alone.argmin()) * (not alone[alone.argmin() :].any())


def _by_regression(estimate: Estimate) -> bool:
    """Finish without a search, if the model is a regression and no option asks for more."""
    options, settings = estimate.options, estimate.settings
    white = estimate.method == "oe-qpem" and estimate.model.roles.white
    if not (
        (estimate.method in ("auto", "ol-qpem") or white)
        and (settings.solver, settings.max_iter) == ("auto", MAX_ITER)
        and settings.penalty is options.prefilter is None
        and not options.huber
        and (fit := estimate.model.regression(estimate.data, estimate.initial))
    ):
        return False
    estimate.model, estimate.records, estimate.regression = fit.model, fit.records, fit
    loss, squares = (
        Loss(Criterion.OE_QPEM if white else Criterion.OL_QPEM),
        float(np.vdot(fit.errors, fit.errors)),
    )
    solution = Solution(
        Linearisation(squares, np.zeros(0), np.zeros((0, 0))),
        True,
        "solved by linear least squares",
        0,
    )
    estimate.stages.append(("main", Stage(fit.model, fit.records, loss, [], solution)))
    estimate.method, estimate.cost = loss.criterion.method, estimate.main.cost
    estimate.mean_squares = {k: k for *_, k in fit.products}
    return True


def _outliers(estimate: Estimate, data: Data, hidden: Mask | None) -> Mask | None:
    """By y − ŷ, also where y was `hidden`. A linear model predicts one step ahead."""
    model, records = estimate.model, estimate.records
    ahead = model.roles.exact and estimate.main.loss.criterion >= Criterion.OL_QPEM
    loss = Loss(Criterion.OL_QPEM if ahead else Criterion.OE_QPEM)
    if estimate.regression is not None:
        errors = estimate.regression.errors
    elif (
        hidden is None
        and sum(data.lengths) > TYPICAL
        and outliers.is_free_of_them(typical_residuals(model, records, loss, peaks=True))
    ):
        return None
    else:
        errors = residuals(model, records, loss)
    if hidden is None:
        return outliers.outliers(data, errors)
    point, starts, errors = (
        model.at(model.parameters.coordinates, records.initial),
        records.starts,
        errors.copy(),
    )
    parts = zip(data, records.data, data.split(errors), data.split(hidden), strict=True)
    for i, (measured, used, own, mask) in enumerate(parts):
        if mask.any():
            start = None if starts is None else starts[i]
            predicted = point.outputs(used, start, 1)[0] if ahead else point.mean(used, start).value
            own[mask] = (measured.y - predicted)[mask]
    return outliers.outliers(data, errors)
