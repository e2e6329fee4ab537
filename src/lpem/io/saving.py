"""The file that holds a result: versioned JSON, with no data and no code."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np

from lpem.blocks.param import as_number
from lpem.data.signals import Array, as_vector, check_count
from lpem.inference.uncertainty import Uncertainty
from lpem.io import description, functions
from lpem.io.atomic import replacing
from lpem.models.base import Model

VERSION = 2
MAX_BYTES = 2**26
MAX_PARAMETERS = 2000
_FIT: dict[str, Any] = {
    "method": str,
    "converged": bool,
    "message": str,
    "iterations": int,
    "samples": int,
    "pinned": list,
    "afterwards": list,
}
# Text, or a list or object that holds none: each of the last two is put on one line.
_LEAF = re.compile(r'"(?:[^"\\]|\\.)*"|[\[{](?:"(?:[^"\\]|\\.)*"|[^"\[\]{}])*[\]}]')


class Savable(Protocol):
    """What is read from a result, beside the fields in `_FIT`."""

    model: Any
    params: dict[str, float]
    message: str
    cost: float
    initial_states: list[Array]
    outliers: list[Any]
    sample_time: float | None

    @property
    def uncertainty(self) -> Uncertainty | None: ...


def write_result(result: Savable, path: str | PathLike[str]) -> None:
    """See `Result.save`."""
    model, uncertainty = result.model, result.uncertainty
    if model is None:
        raise ValueError(f"this result has no model to save: {result.message}")
    check_count(len(result.params), "the number of parameters to save", 0, MAX_PARAMETERS)
    fit = {name: kind(getattr(result, name)) for name, kind in _FIT.items()}
    fit["cost"] = result.cost if math.isfinite(result.cost) else None
    fit["initial_states"] = [np.asarray(state).tolist() for state in result.initial_states]
    fit["outliers"] = [np.asarray(samples).tolist() for samples in result.outliers]
    saved = {
        "format": "lpem",
        "version": VERSION,
        "model": description.describe(model),
        "params": result.params,
        "initial": getattr(model, "initial", None),
        "sample_time": result.sample_time,
        "fitted": model.fitted_state() if isinstance(model, Model) else None,
        "fit": fit,
        "uncertainty": None if uncertainty is None else uncertainty.to_dict(),
    }
    text = json.dumps(saved, indent=1, allow_nan=False)
    with replacing(path) as file:
        file.write(_LEAF.sub(lambda leaf: _joined(leaf[0]), text).encode() + b"\n")


def read_result(path: str | PathLike[str], given: Any) -> tuple[dict[str, Any], Uncertainty | None]:
    """The fields of a `Result`, and its uncertainty. See `load`."""
    saved = _document(Path(path).expanduser())
    with _damage(path):
        wanted = dict(description.functions_in(saved["model"]))
    found = functions.match(wanted, given)
    with _damage(path):
        params = {name: as_number(value, name) for name, value in saved["params"].items()}
        check_count(len(params), "the number of parameters", 0, MAX_PARAMETERS)
        model = description.build(saved["model"], params, found)
        if model.parameters.names != tuple(params):
            raise ValueError('"params" does not list the parameters of "model", in their order')
        if isinstance(model, Model):
            model = model.with_params(params).with_initial(saved["initial"])
        if saved["fitted"] is not None:
            model = model.with_fitted_state(saved["fitted"])
        fields = {"model": model, "params": params, **_read_fit(saved["fit"])}
        if saved["sample_time"] is not None:
            fields["sample_time"] = as_number(saved["sample_time"], "sample_time")
        uncertainty = _read_uncertainty(saved["uncertainty"], tuple(params))
        if uncertainty is not None and model.parameters.local.any():
            uncertainty = replace(uncertainty, to_plain=model.plain_values()[1])
        return fields, uncertainty


def _joined(leaf: str) -> str:
    # JSON escapes a line break within text, so every raw one is layout.
    return re.sub(r"\n *", "", re.sub(r",\n *", ", ", leaf))


def _document(path: Path) -> dict[str, Any]:
    """The file's JSON, if it is of a version that can be read."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is no lpem model file: those are limited to {MAX_BYTES} bytes")
    try:
        saved = json.loads(content, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or is no lpem model file: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != "lpem":
        raise ValueError(f'{path} is no lpem model file: it lacks "format": "lpem"')
    with _damage(path):
        version = check_count(saved["version"], "version", 1)
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this lpem reads ({VERSION}); "
            "upgrade lpem"
        )
    if version == 1:
        with _damage(path):
            saved["fitted"] = saved["simulation"]
            saved["fit"]["outliers"] = [[] for _ in saved["fit"]["initial_states"]]
    return saved


def _refuse_constant(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


@contextmanager
def _damage(path: Any) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except RecursionError:
        raise ValueError(f"{path} is damaged: it is nested too deeply") from None


def _read_fit(fit: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, kind in _FIT.items():
        value: Any = fit[name]
        if type(value) is not kind or (kind is list and not all(isinstance(v, str) for v in value)):
            raise TypeError(f"{name} is {value!r}")
        fields[name] = tuple(value) if kind is list else value
    fields["cost"] = math.nan if fit["cost"] is None else as_number(fit["cost"], "cost")
    fields["initial_states"] = [as_vector(x, "a start state") for x in fit["initial_states"]]
    fields["outliers"] = [
        np.array([check_count(t, "an outlier") for t in own], dtype=np.intp)
        for own in fit["outliers"]
    ]
    return fields


def _read_uncertainty(saved: Any, names: tuple[str, ...]) -> Uncertainty | None:
    if saved is None:
        return None
    if tuple(saved["names"]) != names:
        raise ValueError('the names in "uncertainty" are not those of "params"')
    uncertainty = Uncertainty.from_dict(saved)
    numbers = (uncertainty.finite, uncertainty.blind, uncertainty.dof)
    if not all(np.isfinite(a).all() for a in numbers) or (uncertainty.finite.diagonal() < 0).any():
        raise ValueError('"uncertainty" holds no covariance')
    return uncertainty
