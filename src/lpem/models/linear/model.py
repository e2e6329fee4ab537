"""The classical linear models, y = G u + H e + offset: the chain with only G2 and v."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self, cast

import numpy as np

from lpem.blocks.noise import Noise
from lpem.blocks.param import Param
from lpem.blocks.tf import MAX_DELAY, MAX_NUMERATOR, MAX_POLES, TF
from lpem.data.signals import MAX_CHANNELS, Data, check_choice, check_count
from lpem.models.chain.model import Chain, Links
from lpem.models.chain.roles import roles_of
from lpem.models.chain.structures import as_offsets
from lpem.models.linear.regression import Regression, regression
from lpem.models.linear.start import start_values
from lpem.models.roles import Roles

KINDS = {
    "arx": ("na", "nb", "nk"),
    "armax": ("na", "nb", "nc", "nk"),
    "oe": ("nb", "nf", "nk"),
    "bj": ("nb", "nc", "nd", "nf", "nk"),
}
MAX_PARAMETERS = 2000
_BY_PAIR = {"nb": MAX_NUMERATOR, "nf": MAX_POLES, "nk": MAX_DELAY}


class OutputOrders(NamedTuple):
    """One output as Σ B_i/F_i u_i + C/D e. For ARX and ARMAX, D and every F_i are A."""

    nb: tuple[int, ...]
    nf: tuple[int, ...]
    nk: tuple[int, ...]
    nc: int
    nd: int


class LinearModel(Chain):
    """y = G u + H e + offset, as `arx`, `armax`, `oe` and `bj` make it.

    Orders that are numbers serve any number of channels. Until it meets data, such a model has
    one input (none if `nb` is 0) and one output.

    Attributes
    ----------
    kind : {"arx", "armax", "oe", "bj"}
    orders : dict
        Each order as a number, a list with one entry an output, or a matrix `[output][input]`.
    """

    kind: str
    orders: dict[str, Any]
    ny: int

    def __init__(
        self,
        kind: str,
        orders: Mapping[str, Any],
        offset: Any = None,
        channels: tuple[int, int] | None = None,
    ) -> None:
        """`channels` is (inputs, outputs); by default the orders tell."""
        names = KINDS[check_choice(kind, "kind", KINDS)]
        orders = {name: _as_order(orders[name], name) for name in names}
        inputs, outputs = _stated_channels(orders)
        if channels is None:
            outputs = outputs or (len(offset) if np.ndim(offset) else 1)
            channels = (inputs or int(orders["nb"] != 0), outputs)
        nu, ny = channels
        rows = tuple(_output_orders(orders, output, nu) for output in range(ny))
        tied = "na" in orders
        count = sum(sum(r.nb) + (0 if tied else sum(r.nf)) + r.nc + r.nd for r in rows)
        check_count(count, "the number of coefficients that the orders give", 0, MAX_PARAMETERS)
        G, H = [], []
        for output, row in enumerate(rows):
            role = "G" if ny == 1 else f"G[{output}]"
            a = [Param(f"{role}.a{k}") if tied else None for k in range(1, row.nd + 1)]
            G.append(tuple(
                TF([0] * nk + [None] * nb, [1, *(a if tied else [None] * nf)]) if nb else TF([0])
                for nb, nf, nk in zip(row.nb, row.nf, row.nk, strict=True)
            ))  # fmt: skip
            H.append(TF([1] + [None] * row.nc, [1, *a]))
        noise = Noise([[None] * ny] * ny, H)
        links = Links((), (), (), (), tuple(G) if nu else (), (noise,), as_offsets(offset, ny))
        vars(self).update(kind=kind, orders=orders, _offset=offset)
        super().__init__(links, {"G2": "G"})

    @property
    def G(self) -> Any:
        """A `TF`, a nested list `G[output][input]`, or None for a time series."""
        return self.link("G2")

    @property
    def H(self) -> Any:
        """The noise filter: a `TF`, or a list of one for each output."""
        return self.links.v[0].H

    def adapted(self, data: Data) -> Self:
        channels = (data.nu, data.ny or self.ny)
        if channels == (self.nu, self.ny):
            return self
        stated = zip(_stated_channels(self.orders), channels, strict=True)
        offsets = {p.name for p in self.links.offset if isinstance(p, Param)}
        blank = all(value is None or name in offsets for name, value in self.params.items())
        if not blank or any(count not in (None, found) for count, found in stated):
            return super().adapted(data)
        return cast(Self, _model(self.kind, self.orders, vars(self)["_offset"], channels))

    @property
    def roles(self) -> Roles:
        def made() -> Roles:
            p, noises = self.parameters, self.structure.v
            diagonal = (v.var_terms[i * (i + 3) // 2] for v in noises for i in range(self.ny))
            between = p.used_by(c for v in noises for c in v.var_terms) & ~p.used_by(diagonal)
            return roles_of(self.structure, p)._replace(between=between, exact=True)

        return self.shared("roles", made)

    def arguments_to_save(self) -> dict[str, Any]:
        channels = (self.nu, self.ny)
        return {
            "kind": self.kind,
            **self.orders,
            "offset": self.link("offset"),
            "channels": channels,
        }

    @classmethod
    def from_saved(cls, kind: str, offset: Any, channels: list[int], **orders: Any) -> Self:  # type: ignore[override]
        nu, ny = (check_count(count, "channels", 0, MAX_CHANNELS) for count in channels)
        return cls(kind, orders, offset, (nu, ny))

    def start_values(self, data: Data, initial: str) -> Sequence[Self]:
        return [start_values(self, data, initial)]

    def regression(self, data: Data, initial: str) -> Regression | None:
        return regression(self, data) if self.kind == "arx" and initial == "estimate" else None

    def __repr__(self) -> str:
        orders = ", ".join(f"{name}={order}" for name, order in self.orders.items())
        if np.isnan(self.parameters.values).all():
            return f"{self.kind}({orders})"
        return f"<{self.kind}({orders}): G={self.G!r}, v={self.v!r}, offset={self.offset}>"


def arx(na: Any, nb: Any, nk: Any = 1, *, offset: Any = None) -> LinearModel:
    """A y = B u + e, about an offset.

    Parameters
    ----------
    na : int, or one for each output
        The order of A. Each output has its own A, and depends on its own past only.
    nb, nk : int, or a matrix `[output][input]`
        B has `nb` coefficients after `nk` samples of delay. `nb=0` leaves an input out.
    offset : number, Param or list
        The level of y at u = 0. Estimated if left out; `offset=0` removes it.

    Examples
    --------
    >>> model = arx(1, 1).with_params({"G.a1": -0.5, "G.b1": 2.0, "v.var": 0.1})
    >>> model.mean([1.0, 0.0, 0.0]), model.H.den
    (array([0., 2., 1.]), array([ 1. , -0.5]))
    """
    return _model("arx", {"na": na, "nb": nb, "nk": nk}, offset)


def armax(na: Any, nb: Any, nc: Any, nk: Any = 1, *, offset: Any = None) -> LinearModel:
    """A y = B u + C e, about an offset; ARMA with `u=None`. `nc` is given like `na` of `arx`.

    Examples
    --------
    >>> list(armax(1, 2, 1).params)
    ['G.b1', 'G.b2', 'G.a1', 'v.var', 'v.c1', 'offset']
    """
    return _model("armax", {"na": na, "nb": nb, "nc": nc, "nk": nk}, offset)


def oe(nb: Any, nf: Any, nk: Any = 1, *, offset: Any = None) -> LinearModel:
    """The output-error model y = B/F u + e + offset. `nf` is given like `nb` of `arx`.

    Examples
    --------
    >>> list(oe(1, 1, nk=3).params)
    ['G.b3', 'G.a1', 'v.var', 'offset']
    """
    return _model("oe", {"nb": nb, "nf": nf, "nk": nk}, offset)


def bj(nb: Any, nc: Any, nd: Any, nf: Any, nk: Any = 1, *, offset: Any = None) -> LinearModel:
    """The Box-Jenkins model y = B/F u + C/D e + offset.

    `nc` and `nd` are given like `na` of `arx`, and `nf` like `nb`.

    Examples
    --------
    >>> list(bj(1, 1, 1, 1).params)
    ['G.b1', 'G.a1', 'v.var', 'v.c1', 'v.d1', 'offset']
    """
    return _model("bj", {"nb": nb, "nc": nc, "nd": nd, "nf": nf, "nk": nk}, offset)


def _model(
    kind: str, orders: dict[str, Any], offset: Any, channels: tuple[int, int] | None = None
) -> LinearModel:
    """A `LinearModel`. The plainest are shared, since building one is much of a short fit."""
    if offset is None and all(type(order) is int for order in orders.values()):
        return _shared(kind, channels, **orders)
    return LinearModel(kind, orders, offset, channels)


@lru_cache(maxsize=64)
def _shared(kind: str, channels: tuple[int, int] | None, **orders: int) -> LinearModel:
    return LinearModel(kind, orders, None, channels)


def _as_order(given: Any, name: str) -> Any:
    """A number, a list by output, or for the orders in `_BY_PAIR` a nested list."""
    limit = _BY_PAIR.get(name, MAX_POLES)
    table = np.asarray(given, dtype=object)
    if table.ndim == 0:
        return check_count(table.item(), name, 0, limit)
    if table.ndim > 2 or not table.size or max(table.shape) > MAX_CHANNELS:
        raise ValueError(
            f"{name} has shape {table.shape}; give a number, or a matrix for up to "
            f"{MAX_CHANNELS} channels"
        )
    table = np.reshape(
        [check_count(n, f"an entry of {name}", 0, limit) for n in table.flat], table.shape
    )
    if name in _BY_PAIR:
        return np.atleast_2d(table).tolist()
    if table.ndim == 1 or 1 in table.shape:
        return table.ravel().tolist()
    if len(table) != len(table.T) or np.count_nonzero(table) > np.count_nonzero(table.diagonal()):
        raise ValueError(
            f"{name} has entries off its diagonal, but each output has its own polynomial, and "
            "outputs are coupled only through the inputs and the covariance of e. Give one order "
            "for each output"
        )
    return table.diagonal().tolist()


def _stated_channels(orders: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The numbers of inputs and outputs that the shapes of the orders fix."""
    tables = {name: order for name, order in orders.items() if isinstance(order, list)}
    inputs = {len(order[0]) for name, order in tables.items() if name in _BY_PAIR}
    outputs = {len(order) for order in tables.values()}
    if len(inputs) > 1 or len(outputs) > 1:
        shapes = ", ".join(f"{name} {np.shape(order)}" for name, order in tables.items())
        raise ValueError(f"the shapes of the orders disagree: {shapes}; they go [output][input]")
    return min(inputs, default=None), min(outputs, default=None)


def _output_orders(orders: Mapping[str, Any], output: int, nu: int) -> OutputOrders:
    row: dict[str, Any] = {
        name: n[output] if isinstance(n, list) else n for name, n in orders.items()
    }
    nb, nf, nk = (
        tuple(n) if isinstance(n, list) else (n,) * nu
        for n in (row["nb"], row.get("nf", row.get("na", 0)), row["nk"])
    )
    nf, nk = (tuple(n if b else 0 for n, b in zip(ns, nb, strict=True)) for ns in (nf, nk))
    return OutputOrders(nb, nf, nk, row.get("nc", 0), row.get("nd", row.get("na", 0)))
