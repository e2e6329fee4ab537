"""Which polynomials of a chain are kept about a centre, and their plain values; see `blocks.shift`.

A filter's polynomial can be, if all its coefficients but the first are parameters that nothing
else uses and no bound limits. So can a `Polynomial`, if that holds for all its coefficients.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from lpem.blocks.nonlinear import Polynomial
from lpem.blocks.param import Coefficient, Param, Parameters, as_number
from lpem.blocks.shift import MAX_ORDER, filter_shift, is_local, taylor_shift
from lpem.data.signals import Array, Mask
from lpem.models.chain.layout import Links

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")


class Group(NamedTuple):
    """The parameters of one polynomial."""

    indices: Any
    #: Its first coefficient, if that is a number.
    lead: tuple[float, ...]
    #: Its place among f0 and f; None for a filter's.
    curve: int | None

    def to_plain(self, links: Links) -> Array:
        """The matrix that takes its coefficients about the centre to the plain ones."""
        size = len(self.lead) + len(self.indices)
        if self.curve is None:
            return filter_shift(size, -1.0)
        return taylor_shift(size, -(links.f0 + links.f)[self.curve].centre)


def groups(model: Chain) -> dict[tuple[Coefficient, ...], Group]:
    """The polynomials that can have a centre, by their terms in the structure."""
    return model.shared("groups", lambda: _groups(model.structure, model.parameters))


def group_of(model: Chain, terms: Sequence[Coefficient]) -> Group | None:
    """That of the polynomial with these terms, if it can have a centre."""
    return groups(model).get(_key(terms))


def parameters_at(model: Chain, links: Links, theta: Array, local: Mask | None) -> Parameters:
    """The parameters at these coordinates, with the curves of `links`."""
    p, values = model.parameters, theta
    local = p.local if local is None else local
    if links.f0 or links.f:
        local, curves = local.copy(), links.f0 + links.f
        for indices, _, curve in groups(model).values():
            if curve is not None:
                local[indices] = bool(curves[curve].centre)
    if np.count_nonzero(local):
        values = theta.copy()
        for group in groups(model).values():
            if local[group.indices[-1]]:
                shifted = np.concatenate([group.lead, theta[group.indices]])
                values[group.indices] = group.to_plain(links).dot(shifted)[len(group.lead) :]
    return p.at(values, theta, local)


def plain_values(model: Chain) -> tuple[Array, Array]:
    """See `Model.plain_values`."""
    p = model.parameters
    origin, matrix = np.zeros(len(p)), np.eye(len(p))
    for group in groups(model).values() if np.count_nonzero(p.local) else ():
        if p.local[group.indices[-1]]:
            first = len(group.lead)
            shift = group.to_plain(model.structure)[first:]
            origin[group.indices] = shift[:, :first].dot(group.lead)
            matrix[np.ix_(group.indices, group.indices)] = shift[:, first:]
    return origin, matrix


def recalled(model: Chain) -> dict[str, Any]:
    """The attributes of a new chain, with the centres that its blocks have brought along."""
    p, found = model.parameters, groups(model)
    theta, local, lost = p.values.copy(), p.local.copy(), p.local.copy()
    for terms, curve in _polynomials(model.structure):
        if group := found.get(_key(terms)):
            own = terms[len(group.lead) :]
            centred = is_local(terms) and all(c.local is not None for c in own)  # type: ignore[union-attr]
            if centred and (
                curve is None or (model.structure.f0 + model.structure.f)[curve].centre
            ):
                theta[group.indices], local[group.indices] = [c.local for c in own], True  # type: ignore[union-attr]
            else:
                lost[group.indices] = True
    return _with(model, p.values, theta, local & ~lost)


def revalued(model: Chain, values: Array) -> dict[str, Any]:
    """The attributes for these plain values. A polynomial that they change loses its centre."""
    p = model.parameters
    local = p.local.copy()
    for group in groups(model).values() if np.count_nonzero(local) else ():
        local[group.indices] &= (values == p.values)[group.indices].all()
    return _with(model, values, p.coordinates, local)


def restored(model: C, local: Mapping[str, Any], centres: Sequence[Any]) -> C:
    """With these coordinates about those centres, wherever they still give the plain values."""
    p, links = model.parameters, model.structure
    p.check_names(local)
    theta = np.array(
        [as_number(local.get(name, x), name) for name, x in p.mapping(p.values).items()]
    )
    curves = [
        f.about(as_number(centre, "a centre"))
        if isinstance(f, Polynomial) and group_of(model, f.terms)
        else f
        for f, centre in zip(links.f0 + links.f, centres, strict=True)
    ]
    mask = np.zeros(len(p), dtype=bool)
    for group in groups(model).values():
        mask[group.indices] = all(p.names[i] in local for i in group.indices)
    other = model.with_coordinates(theta, mask, curves)
    origin, matrix = plain_values(other)
    same = np.abs(other.parameters.values - p.values) <= 1e-12 * (
        np.abs(origin) + np.abs(matrix) @ np.abs(theta)
    )
    return other._copy(**revalued(other, np.where(same, other.parameters.values, p.values)))


def plain(model: C) -> C:
    """The model without centres."""
    values = model.parameters.values
    return model._copy(**_with(model, values, values, np.zeros(len(values), dtype=bool)))


def _with(model: Chain, values: Array, theta: Array, local: Mask) -> dict[str, Any]:
    p, links = model.parameters, model.structure

    def settled(f: Any) -> Any:
        return f.about(0.0) if f.centre and not local[p.index[f.terms[-1].name]] else f

    links = links._replace(f0=tuple(map(settled, links.f0)), f=tuple(map(settled, links.f)))
    coordinates = np.where(local, theta, values) if np.count_nonzero(local) else None
    return {"structure": links, "parameters": p.at(values, coordinates, local)}


def _key(terms: Sequence[Coefficient]) -> tuple[Any, ...]:
    return tuple([c.name if isinstance(c, Param) else c for c in terms])


def _polynomials(links: Links) -> Iterator[tuple[tuple[Coefficient, ...], int | None]]:
    for G in links.filters() + [H for noise in links.w + links.v for H in noise.filters]:
        if max(G.nb, G.na) <= MAX_ORDER:
            yield G.num_terms, None
            yield (1.0, *G.den_terms), None
    for i, f in enumerate(links.f0 + links.f):
        if isinstance(f, Polynomial):
            yield f.terms, i


def _groups(links: Links, parameters: Parameters) -> dict[tuple[Coefficient, ...], Group]:
    uses = Counter(c.name for c in links.terms() if isinstance(c, Param))
    polynomials = [(terms, curve) for terms, curve in _polynomials(links) if len(terms) > 1]
    copies, found = Counter(_key(terms) for terms, _ in polynomials), {}
    for terms, curve in polynomials:
        lead = () if isinstance(terms[0], Param) or curve is not None else (terms[0],)
        own, key = terms[len(lead) :], _key(terms)
        alone = 1 if curve is not None else copies[key]
        if all(isinstance(c, Param) and c.plain and uses[c.name] == alone for c in own):
            indices = np.array([parameters.index[name] for name in key[len(lead) :]])
            if (
                np.isinf(parameters.lower[indices]).all()
                and np.isinf(parameters.upper[indices]).all()
            ):
                found[key] = Group(indices, lead, curve)
    return found
