"""Whether a model can be fitted to these data with these options; if not, why."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lpem.blocks.param import as_number
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Data, as_data, as_real, channel_name
from lpem.models.base import Model
from lpem.models.loss import MatrixWeight, ModelWeight, square_root


def refuse_unknown(options: Mapping[str, Any], function: Callable[..., Any]) -> None:
    """Raise TypeError for a name that is not an option of `function`, and list those that are."""
    if not options:
        return
    parameters = inspect.signature(function).parameters.values()
    known = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise TypeError(f"unknown option {name!r}; choose from {', '.join(known)}")


_LARGEST = 1e40


def check_model(model: Any) -> Model:
    """Return `model` if it is one."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a model such as Wiener(...) or arx(...), not a {type(model).__name__}"
        )
    return model


def problem(model: Any, u: Any, y: Any, initial: str | None) -> tuple[Model, Data, str]:
    """The model for these data, the data and their start; an error if nothing can be estimated."""
    check_model(model)
    if y is None:
        raise ValueError("y is None, but a fit needs the measured outputs")
    data = as_data(u, y)
    model = model.adapted(data)
    if initial is None:
        initial = "estimate" if "estimate" in model.initial_modes else "zero"
    initial = model.check_initial(initial)
    model.check_data(data, initial)
    _check_informative(model, data.without_first(model.dead_time(initial)))
    return model, data, initial


def _check_informative(model: Model, data: Data) -> None:
    count, observed = len(model.parameters), data.observed
    if not observed:
        raise ValueError("y has no observed sample: every value is NaN")
    if count > observed:
        raise ValueError(f"the model has {count} parameters but y has only {observed} samples")
    for channel in range(data.ny):
        if not data.varies("y", channel):
            raise ValueError(
                f"{channel_name('y', channel, data.ny)} is constant or missing throughout, "
                "so there is nothing to fit; is the sensor stuck or saturated?"
            )
    for name in "uy":
        signal = getattr(data.experiments[0], name)
        for size in np.fmax.reduce(np.abs(signal[:: len(signal) // 32 | 1])).tolist():
            tiny = 0 < size < 1 / _LARGEST and np.nanmax(np.abs(signal)) < 1 / _LARGEST
            if tiny or size > _LARGEST:
                raise ValueError(
                    f"{name} has values of size {size:.2g}, whose powers leave the range of a "
                    f"float; change its unit so that they lie between {1 / _LARGEST} and {_LARGEST}"
                )


def as_weight(weight: Any, data: Data, initial: str) -> ModelWeight | MatrixWeight | None:
    """OE-WQPEM's W from a model or a matrix."""
    if weight is None:
        return None
    if not isinstance(weight, Model):
        return MatrixWeight(weight, data)
    weight = weight.adapted(data)
    try:
        weight.theta()
    except ValueError as error:
        raise ValueError(f"weight is a model with {error}") from None
    return ModelWeight(weight, initial if initial in weight.initial_modes else "zero")


def as_penalty(regularization: Any, model: Any) -> Array | None:
    """A such that ‖A θ‖² is the penalty."""
    if regularization is None:
        return None
    parameters = model.parameters
    if isinstance(regularization, Mapping):
        parameters.check_names(regularization)
        matrix = np.diag([
            as_number(regularization.get(name, 0), f"regularization of {name!r}")
            for name in parameters.names
        ])  # fmt: skip
    else:
        matrix = as_real(regularization, "regularization")
    if matrix.ndim == 0:
        matrix = np.diag(np.where(model.roles.variances | model.roles.offsets, 0.0, matrix))
    if matrix.shape != (len(parameters),) * 2:
        raise ValueError(
            f"regularization has shape {matrix.shape}; give a number, a mapping from names to "
            f"numbers, or a {len(parameters)} × {len(parameters)} matrix"
        )
    root = square_root(matrix, "regularization")
    return root if root.any() else None


def as_prefilter(prefilter: Any) -> TF | None:
    """A fixed, stable filter, from a `TF` or a pair (num, den)."""
    if prefilter is None:
        return None
    if not isinstance(prefilter, TF):
        if not isinstance(prefilter, tuple | list) or len(prefilter) != 2:
            raise TypeError(f"prefilter must be a TF or a pair (num, den), not {prefilter!r}")
        if np.ndim(prefilter[0]) == np.ndim(prefilter[1]) == 0:
            raise TypeError("prefilter is two numbers; write TF(num) or ([...], [...])")
        prefilter = TF(*prefilter)
    if np.isnan(prefilter.values).any() or not prefilter.num.any():
        raise ValueError("prefilter must have known coefficients and a numerator that is not zero")
    if (radius := np.abs(prefilter.poles).max(initial=0.0)) >= 1:
        raise ValueError(f"prefilter has a pole of radius {radius:.4g}; it must be stable")
    return prefilter
