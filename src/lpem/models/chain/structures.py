"""The block structures that users write down. Each is the chain with some links absent."""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem.blocks.noise import Noise
from lpem.blocks.nonlinear import Nonlinearity
from lpem.blocks.param import Coefficient, as_coefficient
from lpem.blocks.tf import TF
from lpem.data.signals import MAX_CHANNELS
from lpem.models.chain.layout import Links, Matrix
from lpem.models.chain.model import Chain

_WHITE = Noise()


def _link(name: str) -> Any:
    return property(lambda self: self.link(name))


class Wiener(Chain):
    """y = f(G u + w) + v + offset.

    Parameters
    ----------
    G : TF, or a nested list `G[output][input]`
    f : a nonlinearity, or a list of one for each output of G
    w : Noise, a list of them, or None
        The process noise. It has no default, because ignoring it biases the estimate.
    v : Noise, a list of them, or None
        The measurement noise: white and of unknown variance if left out.
    offset : number, Param or list
        Estimated if left out, and 0 until then.

    Examples
    --------
    >>> from lpem import TF, Noise, Polynomial
    >>> model = Wiener(TF([1], [1, -0.5]), Polynomial([0, 0, 1]), w=Noise(1.0), v=None)
    >>> model.mean([2.0, 0.0, 0.0])
    array([5.  , 2.  , 1.25])
    """

    def __init__(self, G: Any, f: Any, *, w: Any, v: Any = _WHITE, offset: Any = None) -> None:
        labels = {"G1": "G"}
        super().__init__(link_up(labels, G1=G, f=f, w=w, v=v, offset=offset), labels)

    G, f, w = _link("G1"), _link("f"), _link("w")


class WienerHammerstein(Chain):
    """y = G2 f(G1 u + w) + v + offset. The arguments are as for `Wiener`.

    Examples
    --------
    >>> from lpem import TF, Noise, Sigmoid
    >>> model = WienerHammerstein(TF.free(1, 1), Sigmoid(x0=0), TF.free(1, 1), w=Noise())
    >>> list(model.params)
    ['G1.b0', 'G1.a1', 'w.var', 'f.L', 'f.k', 'G2.b0', 'G2.a1', 'v.var', 'offset']
    """

    def __init__(
        self, G1: Any, f: Any, G2: Any, *, w: Any, v: Any = _WHITE, offset: Any = None
    ) -> None:
        super().__init__(link_up({}, G1=G1, f=f, G2=G2, w=w, v=v, offset=offset), {})

    G1, f, G2, w = _link("G1"), _link("f"), _link("G2"), _link("w")


class Hammerstein(Chain):
    """y = G f(u) + v + offset. The arguments are as for `Wiener`.

    Examples
    --------
    >>> from lpem import TF, Saturation
    >>> Hammerstein(Saturation(-1, 1), TF([1], [1, -0.5])).mean([3.0, 0.0])
    array([1. , 0.5])
    """

    def __init__(self, f: Any, G: Any, *, v: Any = _WHITE, offset: Any = None) -> None:
        labels = {"f0": "f", "G2": "G"}
        super().__init__(link_up(labels, f0=f, G2=G, v=v, offset=offset), labels)

    f, G = _link("f0"), _link("G2")


class HammersteinWiener(Chain):
    """y = f_out(G f_in(u) + w) + v + offset. The arguments are as for `Wiener`.

    Examples
    --------
    >>> from lpem import TF, Polynomial, Saturation
    >>> model = HammersteinWiener(Saturation(-1, 1), TF([2]), Polynomial([0, 0, 1]), w=None)
    >>> model.mean([3.0, 0.5])
    array([4., 1.])
    """

    def __init__(
        self, f_in: Any, G: Any, f_out: Any, *, w: Any, v: Any = _WHITE, offset: Any = None
    ) -> None:
        labels = {"f0": "f_in", "G1": "G", "f": "f_out"}
        super().__init__(link_up(labels, f0=f_in, G1=G, f=f_out, w=w, v=v, offset=offset), labels)

    f_in, G, f_out, w = _link("f0"), _link("G1"), _link("f"), _link("w")


def link_up(labels: dict[str, str], **given: Any) -> Links:
    """Check the user's blocks, named by the fields of `Links`, against each other."""
    name = {field: labels.get(field, field) for field in Links._fields}
    G1, G2 = (_matrix(given[g], name[g]) if g in given else () for g in ("G1", "G2"))
    nu, ny = len((G1 or G2)[0]), len(G2 or G1)
    if G1 and G2 and len(G2[0]) != len(G1):
        raise ValueError(f"G1 has {len(G1)} outputs but G2 has {len(G2[0])} inputs")
    f0, f = (
        _entries(given[field], name[field], count) if field in given else ()
        for field, count in (("f0", nu), ("f", len(G1)))
    )
    w, v = as_noises(given.get("w"), "w", len(G1)), as_noises(given["v"], "v", ny)
    return Links(f0, G1, w, f, G2, v, as_offsets(given["offset"], ny))


def as_noises(given: Any, name: str, channels: int) -> tuple[Noise, ...]:
    """Noise blocks for `channels` signals. A lone single-channel block serves each of them."""
    if given is None:
        return ()
    given = [_auto(one) for one in given] if isinstance(given, list | tuple) else _auto(given)
    if isinstance(given, Noise):
        given = given.widened(channels)
        given = [given] * (channels if given.channels == 1 else 1)
    if not isinstance(given, list | tuple) or not all(isinstance(n, Noise | None) for n in given):
        raise TypeError(f'{name} must be a Noise, "auto", a list of them or None, not {given!r}')
    if len(given) == 1 and given[0] is not None:
        given = [given[0].widened(channels)]
    noises = tuple(Noise(0.0) if noise is None else noise for noise in given)
    if (found := sum(noise.channels for noise in noises)) != channels:
        raise ValueError(f"{name} has {found} channels but acts on {channels} signals")
    return () if all(noise is None for noise in given) else noises


def _auto(given: Any) -> Any:
    return Noise.auto() if isinstance(given, str) and given == "auto" else given


def as_offsets(given: Any, outputs: int) -> tuple[Coefficient, ...]:
    """One offset for each output."""
    items = list(given) if isinstance(given, list | tuple) or np.ndim(given) else [given] * outputs
    if len(items) != outputs:
        raise ValueError(f"offset has {len(items)} entries but the model has {outputs} outputs")
    return tuple(as_coefficient(item, "offset") for item in items)


def _matrix(given: Any, name: str) -> Matrix:
    rows = [[given]] if isinstance(given, TF) else given
    if not (
        isinstance(rows, list | tuple)
        and all(isinstance(row, list | tuple) for row in rows)
        and all(isinstance(entry, TF) for row in rows for entry in row)
    ):
        raise TypeError(
            f"{name} must be a TF or a nested list {name}[output][input], not {given!r}"
        )
    widths = {len(row) for row in rows}
    if len(widths) != 1 or not 0 < min(widths) <= MAX_CHANNELS or len(rows) > MAX_CHANNELS:
        raise ValueError(
            f"{name} has rows of {[len(row) for row in rows]} entries; each output needs one TF "
            f"for each input, and at most {MAX_CHANNELS} of either are taken"
        )
    return tuple(tuple(row) for row in rows)


def _entries(given: Any, name: str, signals: int) -> tuple[Nonlinearity, ...]:
    items = given if isinstance(given, list | tuple) else [given] * signals
    for item in items:
        if not isinstance(item, Nonlinearity):
            hint = "; wrap a function of your own in lpem.Function" if callable(item) else ""
            raise TypeError(
                f"{name} must be a nonlinear block such as Sigmoid(), not {item!r}{hint}"
            )
    if len(items) != signals:
        raise ValueError(f"{name} has {len(items)} entries but acts on {signals} signals")
    return tuple(items)
