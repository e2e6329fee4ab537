"""A pole and a zero so near 1 that a periodic record sees them only in its mean.

Such a pair gives a filter any static gain at almost no cost, and a filter with a pole to spare
drifts there. The gain is then wrong for every other record.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

from lpem.blocks.param import Param
from lpem.blocks.shift import Shifted
from lpem.models.chain.stability import SLOW, is_slow
from lpem.models.chain.start.approximation import from_roots, shifted_roots
from lpem.models.chain.start.draft import Draft

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_NEAR = 10  # how many times as far from 1 the zero may lie as the slowest pole that counts


def without_unresolved_modes(model: C, period: int) -> C:
    """With each such pair of a wholly free filter moved to 0; `model` itself if there is none."""
    if not is_slow(model, period):
        return model
    draft, changed = Draft(model), False
    for G in model.structure.filters():
        if G.na and G.nb > 1 and all(isinstance(c, Param) and c.automatic for c in G.terms):
            num, den = draft.polynomials(G)
            zeros, poles = (sorted(shifted_roots(one), key=abs) for one in (num, den))
            if len(zeros) < G.nb - 1 or zeros[0].imag or poles[0].imag:
                continue
            if abs(poles[0]) * period < SLOW and abs(zeros[0]) * period < _NEAR * SLOW:
                moved = num.coefficients[0] * from_roots([-1, *zeros[1:]]).coefficients
                draft.forget(G.terms)
                draft.set_filter(G, Shifted(moved, 1.0), from_roots([-1, *poles[1:]]))
                changed = True
    return draft.model() if changed else model
