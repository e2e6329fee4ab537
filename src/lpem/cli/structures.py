"""From the options of `lpem fit` to the model that they describe."""

from __future__ import annotations

import re
from argparse import Namespace
from typing import Any

import lpem
from lpem import TF, DeadZone, Noise, Polynomial, Saturation, Sigmoid, Spline
from lpem.blocks.tf import MAX_POLES
from lpem.cli.arguments import DEFAULT_NONLINEARITY, ORDERS
from lpem.data.signals import check_count
from lpem.models.base import Model

_LINEAR = ("arx", "armax", "oe", "bj")


def build(options: Namespace) -> Model:
    """The model, with every coefficient to be estimated."""
    name, orders = options.model, options.order
    wanted = ORDERS[name].split()
    if len(orders) not in (len(wanted), len(wanted) - (name in _LINEAR)):
        raise ValueError(f"--model {name} takes --order {ORDERS[name]}, not {len(orders)} numbers")
    unused = ["nonlinearity", "process_noise", "measurement_noise"] if name in _LINEAR else []
    for option in ["process_noise"] if name == "hammerstein" else unused:
        if getattr(options, option) not in (None, "none"):
            raise ValueError(f"--{option.replace('_', '-')} does not apply to --model {name}")
    extras: dict[str, Any] = {"offset": 0} if options.no_offset else {}
    if name not in _LINEAR:
        return _chain(options, extras)
    if options.delay is not None:
        if len(orders) == len(wanted):
            raise ValueError("the delay is given twice, by --delay and as the last of --order")
        extras["nk"] = options.delay
    return getattr(lpem, name)(*orders, **extras)


def _chain(options: Namespace, extras: dict[str, Any]) -> Model:
    """Each output has a nonlinearity and noises of its own; in f_in, each input has."""
    name, nu, ny = options.model, len(options.u or ()), len(options.y)
    if not nu:
        raise ValueError(f"--model {name} needs an input; name its column with --u")
    orders = [check_count(n, "--order", 0, MAX_POLES) for n in options.order]
    kinds = (options.nonlinearity or DEFAULT_NONLINEARITY).split(",")
    if len(kinds) > 1 + (name == "hw"):
        raise ValueError(f"--nonlinearity names {len(kinds)} kinds, too many for --model {name}")
    f_in, f = [_nonlinearity(kinds[0])] * nu, [_nonlinearity(kinds[-1])] * ny
    G = [[TF.free(orders[0] + 1, orders[0], options.delay or 0)] * nu] * ny
    extras["v"] = _noises(options.measurement_noise, "--measurement-noise", ny)
    if name == "hammerstein":
        return lpem.Hammerstein(f_in, G, **extras)
    extras["w"] = _noises(options.process_noise, "--process-noise", ny)
    if name == "wiener":
        return lpem.Wiener(G, f, **extras)
    if name == "hw":
        return lpem.HammersteinWiener(f_in, G, f, **extras)
    G2 = TF.free(orders[1] + 1, orders[1])
    diagonal = [[G2 if i == j else TF([0]) for j in range(ny)] for i in range(ny)]
    return lpem.WienerHammerstein(G, f, diagonal, **extras)


def _nonlinearity(text: str) -> Any:
    plain = {"sigmoid": Sigmoid, "saturation": Saturation, "deadzone": DeadZone}
    if text in plain:
        return plain[text]()
    if sized := re.fullmatch(r"(spline|poly(?:nomial)?)(?::([0-9]+))?", text):
        if sized[1] == "spline":
            return Spline.free(int(sized[2] or 10))
        return Polynomial.free(int(sized[2] or 3))
    raise ValueError(
        f"unknown --nonlinearity {text!r}; choose from spline[:KNOTS], polynomial[:DEGREE], "
        + ", ".join(plain)
    )


def _noises(text: str | None, option: str, channels: int) -> list[Noise] | None:
    if text is None or text == "auto":
        return [Noise.auto()] * channels
    if text == "none":
        return None
    orders = re.fullmatch(r"white|(?:([0-9]+),)?([0-9]+)", text)
    if not orders:
        raise ValueError(f"{option} is {text!r}; give auto, none, white, an AR order, or NC,ND")
    return [Noise.free(int(orders[1] or 0), int(orders[2] or 0))] * channels
