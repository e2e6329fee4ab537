"""A search that has run into an integrator, which a short record cannot tell from a slow pole.

Every step that would cross the unit circle is cut short in all parameters, so such a search leaves
the others unfinished. The edge is flat at z = 1, though: it is where A(1) = 0.
"""

from __future__ import annotations

import numpy as np

from lpem.blocks.param import Param
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.signals import Array


def along_the_edge(model: Model, basis: Array, samples: int) -> Array | None:
    """The part of `basis` that leaves A(1) alone in each filter that integrates over `samples`.

    None if `basis` moves no such filter.
    """
    if not isinstance(model, Chain):
        return None
    columns = basis.shape[1]
    for G in (G for row in (*model.links.G1, *model.links.G2) for G in row):
        free = any(isinstance(c, Param) for c in G.den_terms)
        if free and (np.abs(G.poles - 1) < 0.01 / samples).any():
            normal = model.parameters.affine(G.den_terms)[1].sum(axis=0) @ basis
            if normal.any():
                k = int(np.argmax(np.abs(normal)))
                basis = np.delete(basis - np.outer(basis[:, k], normal / normal[k]), k, axis=1)
    return basis if basis.shape[1] < columns else None
