"""Ways on for a search that has stopped at an edge: at an integrator, or at a variance of zero."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lpem.blocks.param import Param, has_param
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.signals import Array


def along_the_edge(model: Model, basis: Array, samples: int) -> Array | None:
    """The part of `basis` that leaves A(1) alone in each filter that integrates over `samples`.

    A short record cannot tell a slow pole from an integrator. Every step that would cross the unit
    circle is cut short in all parameters, which leaves the others unfinished. The edge is flat at
    z = 1, though: it is where A(1) = 0. None if `basis` moves no such filter.
    """
    if not isinstance(model, Chain):
        return None
    columns = basis.shape[1]
    for G in (G for row in (*model.links.G1, *model.links.G2) for G in row):
        free = has_param(G.den_terms)
        if free and (np.abs(G.poles - 1) < 0.01 / samples).any():
            normal = model.parameters.affine(G.den_terms)[1].sum(axis=0) @ basis
            if normal.any():
                k = int(np.argmax(np.abs(normal)))
                basis = np.delete(basis - np.outer(basis[:, k], normal / normal[k]), k, axis=1)
    return basis if basis.shape[1] < columns else None


def other_colours(model: Model, theta: Array, basis: Array) -> Iterator[tuple[Array, int]]:
    """θ with other filters for a noise that has vanished, and the index of that noise's variance.

    At a variance of zero the filter has no gradient, so it keeps the colour that it came with.
    """
    if not isinstance(model, Chain):
        return
    parameters = model.parameters
    for noise in model.links.w + model.links.v:
        var, H = noise.terms[0], noise.filters[0]
        if (
            noise.channels > 1
            or not isinstance(var, Param)
            or theta[i := parameters.index[var.name]]
        ):
            continue
        own = [c for c in H.den_terms + H.num_terms[1:] if isinstance(c, Param) and c.automatic]
        places = [parameters.index[c.name] for c in own]
        for first in (0.0, -0.8, 0.8) if places and basis[[i, *places]].any(axis=1).all() else ():
            other = theta.copy()
            other[places] = first * np.eye(1, len(places))
            yield other, i
