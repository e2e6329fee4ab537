"""A model as JSON values, and back.

Each block or model is an object with its public "type" and its constructor's arguments. Building
one goes through that constructor, so a file meets the same checks and limits as a user's code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import DeadZone, Function, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.param import Param
from lpem.blocks.tf import MAX_DELAY, TF
from lpem.estimators.curve import Curve
from lpem.io.functions import name_of
from lpem.models.chain import Chain
from lpem.models.linear import LinearModel
from lpem.models.moments import Moments
from lpem.models.simulator import Simulator
from lpem.models.state_space import StateSpace
from lpem.models.structures import Hammerstein, HammersteinWiener, Wiener, WienerHammerstein
from lpem.signals import MAX_CHANNELS, check_choice, check_count

Arguments = dict[str, Any]


class _Type(NamedTuple):
    """`build(**arguments(thing))` equals `thing`."""

    arguments: Callable[[Any], Arguments]
    build: Callable[..., Any]


class _Code(NamedTuple):
    """Marks a user's function, since blocks are callable too."""

    function: Any


def describe(model: Any) -> Arguments:
    """The structure of `model`. Its parameters appear by name, without their values."""
    roles: dict[int, str] = {}

    def described(thing: Any, role: str) -> Any:
        if isinstance(thing, _Code):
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
        if type(thing) not in _TYPES:
            raise TypeError(
                f"a {type(thing).__name__} cannot be saved, as it is not one of lpem's own blocks "
                "or models; pickle the result instead"
            )
        arguments = _TYPES[type(thing)].arguments(thing).items()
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
    builder = _BUILDERS[check_choice(description["type"], "type", _BUILDERS)]
    arguments = {k: build(v, values, functions) for k, v in description.items() if k != "type"}
    return builder(**arguments)


def _param(p: Param) -> Arguments:
    bounds = p.bounds and [bound if math.isfinite(bound) else None for bound in p.bounds]
    options = {"named": not p.automatic, "bounds": bounds, "gain": p.gain, "shift": p.shift}
    defaults = {"named": False, "bounds": None, "gain": 1, "shift": 0}
    return {"param": p.name} | {k: v for k, v in options.items() if v != defaults[k]}


def _tf(tf: TF) -> Arguments:
    timed = {} if tf.dt is None else {"dt": tf.dt}
    return {"delay": tf.delay, "num": tf.num_terms, "den": (1, *tf.den_terms), **timed}


def _build_tf(delay: int, num: list[Any], den: list[Any], dt: float | None = None) -> TF:
    return TF([0] * check_count(delay, "delay", 0, MAX_DELAY) + num, den, dt=dt)


def _noise(noise: Noise) -> Arguments:
    var = np.empty((noise.channels, noise.channels), dtype=object)
    for i, j, term in zip(*np.tril_indices(noise.channels), noise.var_terms, strict=True):
        var[i, j] = var[j, i] = term
    plain = noise.white and all(h.terms == (1,) for h in noise.filters)
    H = None if plain else noise.H
    return {"var": var[0, 0] if noise.channels == 1 else var, "H": H, "initial": noise.initial}


def _terms(block: Any) -> Arguments:
    return dict(zip(block.labels, block.terms, strict=True))


def _build_spline(knots: Any, values: Any, movable: bool) -> Spline:
    return Spline(None, values).placed(knots) if movable else Spline(knots, values)


def _function(block: Function) -> Arguments:
    return {"fn": _Code(block.fn), "params": list(_terms(block).items())}


def _chain(*fields: str) -> Callable[[Chain], Arguments]:
    def arguments(model: Chain) -> Arguments:
        return {model.roles[field]: model.link(field) for field in (*fields, "v", "offset")}

    return arguments


def _linear(model: LinearModel) -> Arguments:
    channels = (model.nu, model.ny)
    return {
        "kind": model.kind,
        **model.orders,
        "offset": model.link("offset"),
        "channels": channels,
    }


def _build_linear(kind: str, offset: Any, channels: list[int], **orders: Any) -> LinearModel:
    nu, ny = (check_count(count, "channels", 0, MAX_CHANNELS) for count in channels)
    return LinearModel(kind, orders, offset, (nu, ny))


def _moments(model: Moments) -> Arguments:
    return {role: _Code(fn) for role, fn in model.functions.items()} | {"params": model.terms}


def _simulator(model: Simulator) -> Arguments:
    sizes = {"realisations": model.realisations, "band": model.band}
    return {"fn": _Code(model.fn), "params": model.terms, **sizes}


def _state_space(model: StateSpace) -> Arguments:
    terms = np.array(model.terms, dtype=object)
    tables = {k: None if rows is None else terms[rows] for k, rows in sorted(model.layout.items())}
    params = terms[: len(terms) - sum(np.size(t) for t in tables.values() if t is not None)]
    # A model without process noise sets these two itself.
    sizes = {"realisations": model.realisations, "band": model.band}
    given = {} if model.realisations == 1 else sizes
    return {"f": _Code(model.f), "g": _Code(model.g), **tables, "params": params, **given}


def _curve(curve: Curve) -> Arguments:
    p = curve.parameters
    rows = zip(p.names, zip(p.lower, p.upper, strict=True), strict=True)
    params = [Param(name, None, ends if np.isfinite(ends).any() else None) for name, ends in rows]
    return {"fn": _Code(curve.fn), "params": params}


def _build_curve(fn: Any, params: list[Param]) -> Curve:
    return Curve(fn, {p.name: p.value for p in params}, {p.name: p.bounds for p in params})


_TYPES: dict[type, _Type] = {
    TF: _Type(_tf, _build_tf),
    Noise: _Type(_noise, Noise),
    Polynomial: _Type(lambda f: {"coefficients": f.terms}, Polynomial),
    Sigmoid: _Type(_terms, Sigmoid),
    Saturation: _Type(_terms, Saturation),
    DeadZone: _Type(_terms, DeadZone),
    Spline: _Type(
        lambda f: {"knots": f.knots, "values": f.terms, "movable": f.movable}, _build_spline
    ),
    Function: _Type(_function, lambda fn, params: Function(fn, **dict(params))),
    Wiener: _Type(_chain("G1", "f", "w"), Wiener),
    WienerHammerstein: _Type(_chain("G1", "f", "G2", "w"), WienerHammerstein),
    Hammerstein: _Type(_chain("f0", "G2"), Hammerstein),
    HammersteinWiener: _Type(_chain("f0", "G1", "f", "w"), HammersteinWiener),
    LinearModel: _Type(_linear, _build_linear),
    Moments: _Type(_moments, Moments),
    StateSpace: _Type(_state_space, StateSpace),
    Simulator: _Type(_simulator, Simulator),
    Curve: _Type(_curve, _build_curve),
}
_BUILDERS = {kind.__name__: entry.build for kind, entry in _TYPES.items()}
