"""A model as JSON values, and back.

Each block or model is an object with its public "type" and its constructor's arguments. Building
one goes through that constructor, so a file meets the same checks and limits as a user's code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lpem.blocks.block import Code
from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import DeadZone, Function, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.param import Param
from lpem.blocks.tf import TF
from lpem.data.signals import check_choice
from lpem.io.functions import name_of
from lpem.models.chain.structures import Hammerstein, HammersteinWiener, Wiener, WienerHammerstein
from lpem.models.curve.model import Curve
from lpem.models.general.moments import Moments
from lpem.models.general.simulator import Simulator
from lpem.models.general.state_space import StateSpace
from lpem.models.linear.model import LinearModel

Arguments = dict[str, Any]


#: All that can be saved. Each gives `arguments_to_save`, which its `from_saved` takes.
_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(TF, Noise, Polynomial, Sigmoid, Saturation, DeadZone, Spline, Function),
        *(Wiener, WienerHammerstein, Hammerstein, HammersteinWiener, LinearModel),
        *(Moments, StateSpace, Simulator, Curve),
    )
}


def describe(model: Any) -> Arguments:
    """The structure of `model`. Its parameters appear by name, without their values."""
    roles: dict[int, str] = {}

    def described(thing: Any, role: str) -> Any:
        if isinstance(thing, Code):
            first = roles.setdefault(id(thing.function), role)
            return {"type": "function", "role": first, "name": name_of(thing.function)}
        if isinstance(thing, Param):
            return _param(thing)
        if isinstance(thing, np.ndarray | np.generic):
            return described(thing.tolist(), role)
        if isinstance(thing, list | tuple):
            return [described(item, f"{role}[{i}]") for i, item in enumerate(thing)]
        if thing is None or isinstance(thing, str | int | float):
            return thing
        if type(thing) not in _TYPES.values():
            raise TypeError(
                f"a {type(thing).__name__} cannot be saved, as it is not one of lpem's own blocks "
                "or models; pickle the result instead"
            )
        arguments = thing.arguments_to_save().items()
        return {"type": type(thing).__name__} | {k: described(v, role or k) for k, v in arguments}

    return described(model, "")


def functions_in(description: Any) -> Iterator[tuple[str, str]]:
    """The role and name of each user's function."""
    if isinstance(description, dict) and description.get("type") == "function":
        yield str(description["role"]), str(description["name"])
    elif isinstance(description, dict | list):
        for item in description.values() if isinstance(description, dict) else description:
            yield from functions_in(item)


def build(description: Any, values: Mapping[str, float], functions: Mapping[str, Any]) -> Any:
    """The inverse of `describe`, with these `values` and with `functions` by role."""
    if isinstance(description, list):
        return [build(item, values, functions) for item in description]
    if not isinstance(description, dict):
        return description
    if "param" in description:
        options = dict(description)
        name = options.pop("param")
        for key in {"gain", "shift"} & set(options):
            options[key] = float(options[key])
        return Param(name, values[name], automatic=not options.pop("named", False), **options)
    if description["type"] == "function":
        return functions[description["role"]]
    builder = _TYPES[check_choice(description["type"], "type", _TYPES)].from_saved
    arguments = {k: build(v, values, functions) for k, v in description.items() if k != "type"}
    return builder(**arguments)


def _param(p: Param) -> Arguments:
    bounds = p.bounds and [bound if math.isfinite(bound) else None for bound in p.bounds]
    options = {"named": not p.automatic, "bounds": bounds, "gain": p.gain, "shift": p.shift}
    defaults = {"named": False, "bounds": None, "gain": 1, "shift": 0}
    return {"param": p.name} | {k: v for k, v in options.items() if v != defaults[k]}
