"""The file that holds a result: versioned JSON, with no data and no code."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np

from lpem.blocks.param import as_number
from lpem.inference.uncertainty import Uncertainty
from lpem.io import description, functions
from lpem.io.atomic import replacing
from lpem.models.base import Model
from lpem.models.ensemble.grid import Grid
from lpem.models.ensemble.simulated import MAX_BAND, Plan, SimulatedModel
from lpem.models.simulator import MAX_REALISATIONS
from lpem.signals import Array, as_real, check_count

VERSION = 1
MAX_BYTES = 2**26
MAX_PARAMETERS = 2000
_MAX_WARM_UP = 2**20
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
    saved = {
        "format": "lpem",
        "version": VERSION,
        "model": description.describe(model),
        "params": result.params,
        "initial": getattr(model, "initial", None),
        "sample_time": result.sample_time,
        "simulation": _plan(getattr(model, "plan", None)),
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
        if isinstance(model, SimulatedModel) and saved["simulation"] is not None:
            model = model._copy(plan=_read_plan(saved["simulation"], len(params)))
        fields = {"model": model, "params": params, **_read_fit(saved["fit"])}
        if saved["sample_time"] is not None:
            fields["sample_time"] = as_number(saved["sample_time"], "sample_time")
        return fields, _read_uncertainty(saved["uncertainty"], tuple(params))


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
    fields["initial_states"] = [_vector(x, "a start state") for x in fit["initial_states"]]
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


def _vector(values: Any, name: str, size: int | None = None) -> Array:
    vector = as_real(values, name)
    if vector.ndim != 1 or not np.isfinite(vector).all() or size not in (None, len(vector)):
        raise ValueError(f"{name} is not a list of {size or 'finite'} numbers")
    return vector


def _plan(plan: Plan | None) -> dict[str, Any] | None:
    """The choices of a simulated model's fit, without which its moments would differ slightly."""
    if plan is None:
        return None
    return {
        "mean_realisations": int(plan.mean_size),
        "realisations": int(plan.size),
        "band": None if plan.lags is None else int(plan.lags),
        "warm_up": None if plan.warm_up is None else int(plan.warm_up),
        "memory": int(plan.memory) if plan.memory < Plan.memory else None,
        "seed": plan.seed,
        "streams": list(plan.streams.items()),
        "grid": None
        if plan.grid is None
        else [plan.grid.centre.tolist(), plan.grid.cells.tolist()],
        "at": None if plan.theta is None else plan.theta.tolist(),
    }


def _read_plan(saved: Mapping[str, Any], parameters: int) -> Plan:
    def count(name: str, low: int, high: int | None, optional: bool = False) -> Any:
        absent = optional and saved[name] is None
        return None if absent else check_count(saved[name], name, low, high)

    memory = count("memory", 0, Plan.memory, optional=True)
    grid, theta = saved["grid"], saved["at"]
    return Plan(
        mean_size=count("mean_realisations", 1, MAX_REALISATIONS),
        size=count("realisations", 1, MAX_REALISATIONS),
        lags=count("band", 0, MAX_BAND, optional=True),
        warm_up=count("warm_up", 0, _MAX_WARM_UP, optional=True),
        memory=Plan.memory if memory is None else memory,
        seed=count("seed", 0, 2**62),
        streams={int(key): check_count(n, "a stream", 0, 2**31) for key, n in saved["streams"]},
        grid=None if grid is None else Grid(*(_vector(v, "grid", parameters) for v in grid)),
        theta=None if theta is None else _vector(theta, "at", parameters),
    )
