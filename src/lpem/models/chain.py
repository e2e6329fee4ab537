"""The one model behind all block structures: y = G2 f(G1 f0(u) + w) + v + offset."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lpem.blocks.block import Block, no_value
from lpem.blocks.nonlinear import Function, Polynomial
from lpem.blocks.param import Coefficient, Param, Parameters, named, valued
from lpem.models.base import Model
from lpem.models.closed_form.form import Form
from lpem.models.closed_form.layout import Layout, Links
from lpem.models.closed_form.measure import form_for
from lpem.models.closed_form.point import ChainPoint
from lpem.models.closed_form.simulation import Simulation
from lpem.models.likelihood.chain import HiddenChain, is_gaussian
from lpem.signals import Array, Data, Experiment

__all__ = ["Chain", "Links"]


class Chain(Model):
    """Linear blocks and static nonlinearities in a row, with noise before f and at the output.

    `roles` maps a field of `links` to the name that users know it by, where that is another.
    """

    links: Links
    roles: dict[str, str]
    #: Every coefficient, in the order of the signal.
    terms: tuple[Coefficient, ...]
    #: The form of Σ, once `frozen` has fixed it.
    form: Form | None = None
    #: Chains with some links left out, at any values. Copies with the same structure share them.
    _parts: dict[str, Self]

    def __init__(self, links: Links, roles: Mapping[str, str]) -> None:
        vars(self)["roles"] = {name: roles.get(name, name) for name in Links._fields}
        self._link(links)

    def _link(self, links: Links) -> None:
        """Name the coefficients that were left out, and collect the parameters."""
        links = links._replace(
            **{name: _named(getattr(links, name), role) for name, role in self.roles.items()}
        )
        ny = len(links.offset)
        nu = len(links.G1[0]) if links.G1 else len(links.G2[0]) if links.G2 else 0
        vars(self).update(nu=nu, ny=ny, form=None, _parts={})
        for cached in ("layout", "noise_only"):
            vars(self).pop(cached, None)
        terms = links.terms()
        parameters = Parameters(terms)
        for noise in links.w + links.v:  # a variance is never negative
            for i in range(noise.channels):
                p = noise.var_terms[i * (i + 3) // 2]
                if isinstance(p, Param) and p.gain:
                    j, zero = parameters.index[p.name], 0.0 - p.shift / p.gain
                    if p.gain > 0:
                        parameters.lower[j] = max(parameters.lower[j], zero)
                    else:
                        parameters.upper[j] = min(parameters.upper[j], zero)
        vars(self).update(links=links, terms=terms, parameters=parameters)

    def with_links(self, **changes: Any) -> Self:
        """A copy with other links."""
        other = self._copy()
        other._link(self.links._replace(**changes))
        return other

    def valued(self, values: Mapping[str, float | None]) -> Self:
        terms: list[Coefficient] = []

        def changed(link: tuple[Any, ...]) -> tuple[Any, ...]:
            items = []
            for item in link:
                if isinstance(item, tuple):
                    item = changed(item)
                elif isinstance(item, Block):
                    item = item.valued(values)
                    terms.extend(item.terms)
                else:
                    item = valued(item, values)
                    terms.append(item)
                items.append(item)
            return tuple(items)

        links = Links._make([link and changed(link) for link in self.links])
        parameters = self.parameters.valued(values)
        return self._copy(
            layout=self.layout,
            noise_only=self.noise_only,
            links=links,
            terms=tuple(terms),
            parameters=parameters,
        )

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.links, self.parameters)

    @cached_property
    def noise_only(self) -> NDArray[np.bool_]:
        """For each parameter, whether μ is free of it."""
        links = self.links._replace(v=())
        if all(isinstance(f, Polynomial) and f.degree < 2 for f in links.f):
            links = links._replace(w=())
        names = {c.name for c in links.terms() if isinstance(c, Param)}
        return np.array([name not in names for name in self.parameters.names], dtype=bool)

    @cached_property
    def _kept(self) -> dict[Any, Any]:
        """Points and simulations at the current values. Copies and pickles start without them."""
        return {}

    def _copy(self, **attributes: Any) -> Self:
        other = super()._copy(**attributes)
        vars(other).pop("_kept", None)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._copy(_parts={}))

    def at(self, theta: Array, initial: str, directions: Array | None = None) -> ChainPoint:
        if theta is self.parameters.values and directions is self.form is None and self._lasting:
            return self._own_point(theta, initial)
        return ChainPoint(self, theta, initial, directions)

    @property
    def _lasting(self) -> bool:
        """False for a user's f, which is tabulated where the data reach, and may change."""
        return not any(isinstance(f, Function) for f in self.links.f)

    def _own_point(self, theta: Array, initial: str) -> ChainPoint:
        point = self._kept.get(initial)
        if point is None:
            point = ChainPoint(self._copy(form=None), theta, initial, None)
            if self._lasting:
                self._kept[initial] = point
        return point

    def theta(self, optional: NDArray[np.bool_] | None = None) -> Array:
        """The current values. An unknown offset counts as 0, and `optional` ones may be NaN."""
        theta = self.parameters.values
        if math.isnan(sum(theta.tolist())):
            theta = theta.copy()
            for p in self.links.offset:
                if isinstance(p, Param) and p.automatic and p.value is None:
                    theta[self.parameters.index[p.name]] = 0.0
            unknown = np.isnan(theta) if optional is None else np.isnan(theta) & ~optional
            if unknown.any():
                raise no_value(np.compress(unknown, self.parameters.names))
        return theta

    def point(self, data: Data, initial: str | None = None) -> ChainPoint:
        model = self.adapted(data)
        initial = self.check_initial(initial)
        point = model._kept.get(initial) or model._own_point(model.theta(model.noise_only), initial)
        if initial not in model._kept:
            point.data = data
        return point

    def frozen(self, theta: Array, data: Data, initial: str) -> Self:
        needed, held = form_for(self.at(theta, initial), data, search=True), self.form
        if held is not None and (held is needed or _covers(held, needed)):
            return self
        return self._copy(form=needed)

    def latent(self, experiment: Experiment, initial: str) -> Array:
        """G1 f0(u): the mean of what enters f, shape (N, nx). It needs no later block's values."""
        front = self.front()
        return front.at(front.theta(), initial).mean(experiment).value

    def front(self) -> Self:
        """The noise-free chain that ends where f begins."""
        return self._part("front", w=(), f=(), G2=(), v=(), offset=(0.0,) * len(self.links.G1))

    def quiet(self) -> Self:
        """The chain without w and v."""
        return self._part("quiet", w=(), v=())

    def _part(self, name: str, **changes: Any) -> Self:
        if name not in self._parts:
            self._parts[name] = self.with_links(**changes)
        return self._parts[name].valued(self.params)

    def dead_time(self, initial: str) -> int:
        return self.layout.dead_time if initial == "estimate" else 0

    def hidden(self, initial: str) -> HiddenChain | None:
        return None if is_gaussian(self) else HiddenChain(self, initial)

    def realise(
        self, experiment: Experiment, initial: str, rng: np.random.Generator | None
    ) -> Array:
        key = (initial, rng is not None)
        if key not in self._kept:
            self._kept[key] = Simulation(self, *key)
        return self._kept[key](experiment, rng)

    def link(self, name: str) -> Any:
        """A link as the user gave it: None, a lone entry or a list."""
        link = getattr(self.links, name)
        if name in ("G1", "G2") and link:
            return link[0][0] if len(link) == len(link[0]) == 1 else [list(row) for row in link]
        return None if not link else link[0] if len(link) == 1 else list(link)

    @property
    def v(self) -> Any:
        return self.link("v")

    @property
    def offset(self) -> Any:
        """The current offset, or an array of one for each output."""
        values = np.nan_to_num([float(c) for c in self.links.offset])
        return float(values[0]) if len(values) == 1 else values

    def __repr__(self) -> str:
        names = [name for name in Links._fields[:-1] if getattr(self.links, name)]
        parts = [f"{self.roles[name]}={self.link(name)!r}" for name in names]
        unknown = all(np.isnan(float(c)) for c in self.links.offset)
        return (
            f"{type(self).__name__}({', '.join(parts)}, offset={'?' if unknown else self.offset})"
        )


def _named(link: tuple[Any, ...], role: str) -> tuple[Any, ...]:
    """Default names carry indices unless the link has a single entry."""
    if not link:
        return link
    lone = len(link) == 1 and not (isinstance(link[0], tuple) and len(link[0]) > 1)

    def name(item: Any, role: str) -> Any:
        if isinstance(item, tuple):
            return tuple(name(x, role if lone else f"{role}[{i}]") for i, x in enumerate(item))
        return item.named(role) if isinstance(item, Block) else named(item, role)

    return name(link, role)


def _covers(held: Form, needed: Form) -> bool:
    """Whether `held` is about as accurate as `needed`; the choice has that much to spare."""
    reach = (held.exact + 1) * (held.band + 1) if held.exact < held.degree else np.inf
    wanted = (needed.exact + 1) * (needed.band + 1) if needed.exact < needed.degree else np.inf
    enough = reach >= 0.8 * wanted or held.exact >= needed.degree
    return enough and held.degree >= 0.75 * needed.degree
