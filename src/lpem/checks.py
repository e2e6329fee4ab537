"""Whether a model can be fitted to these data with these options; if not, why."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lpem.blocks.nonlinear import Spline
from lpem.blocks.param import as_number, has_param
from lpem.blocks.tf import TF
from lpem.estimators import roles
from lpem.estimators.criterion.weights import MatrixWeight, ModelWeight, square_root
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.signals import Array, Data, as_real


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


def check_informative(model: Model, data: Data, initial: str) -> None:
    """Refuse data from which `model` cannot be estimated."""
    count, observed = len(model.parameters), data.observed
    if isinstance(model, Chain):
        _check_delay(model, max(map(len, data)), initial)
    if not observed:
        raise ValueError("y has no observed sample: every value is NaN")
    if count > observed:
        raise ValueError(f"the model has {count} parameters but y has only {observed} samples")
    for channel in range(data.ny):
        if not _varies(data, "y", channel):
            raise ValueError(
                f"{_channel('y', channel, data.ny)} is constant or missing throughout, so there is "
                "nothing to fit; is the sensor stuck or saturated?"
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
    if not isinstance(model, Chain) or not data.nu:
        return
    links = model.links
    dynamics = any(has_param(G.terms) for row in links.G1 + links.G2 for G in row)
    for channel in range(data.nu if dynamics else 0):
        # From rest, a constant input is a step; and w can excite a filter in its place.
        if not _varies(data, "u", channel):
            step = initial == "zero" and data.experiments[0].u[0, channel] != 0
            shared = links.w and not np.isnan(model.parameters.values).any()
            if not (step or shared):
                raise ValueError(
                    f"{_channel('u', channel, data.nu)} is constant, so it excites no dynamics; "
                    'for a step from rest pass initial="zero", and for a time series u=None'
                )
    for channel, f in enumerate(links.f0):
        if isinstance(f, Spline):
            unknown = int(roles.used_by(model, f.terms).sum())
            levels = _levels(data, channel, unknown)
            if levels < unknown:
                raise ValueError(
                    f"{_channel('u', channel, data.nu)} takes only {levels} different values, "
                    f"which cannot tell the {unknown} of a Spline; use at most {levels} knots"
                )


def _check_delay(model: Chain, longest: int, initial: str) -> None:
    before, delays = 0, [model.dead_time(initial)]
    for filters in filter(None, (model.links.G1, model.links.G2)):
        delays += [before + G.delay for row in filters for G in row if has_param(G.terms)]
        before += min((G.delay for row in filters for G in row), default=0)
    if max(delays) >= longest:
        raise ValueError(
            f"the model has a delay of {max(delays)} samples but the longest record has only "
            f"{longest}, so u never reaches y"
        )


def _levels(data: Data, channel: int, enough: int) -> int:
    """How many different values an input takes, if that is fewer than `enough`."""
    if len(np.unique(data.experiments[0].u[:4096, channel])) >= enough:
        return enough
    return len(np.unique(np.concatenate([np.unique(one.u[:, channel]) for one in data])))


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
        offsets = roles.used_by(model, model.links.offset if isinstance(model, Chain) else ())
        matrix = np.diag(np.where(roles.variances(model) | offsets, 0.0, matrix))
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


def _varies(data: Data, name: str, channel: int) -> bool:
    columns = [getattr(experiment, name)[:, channel] for experiment in data]
    if len(columns[0]) > 2 and abs(columns[0][-1] - columns[0][-2]) > 0:
        return True
    low, high = (ufunc.reduce([ufunc.reduce(x) for x in columns]) for ufunc in (np.fmin, np.fmax))
    return bool(low < high)


def _channel(name: str, channel: int, channels: int) -> str:
    return name if channels == 1 else f"{name}[:, {channel}]"
