"""What each parameter of a chain is to the estimators."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lpem.blocks.block import Block
from lpem.blocks.nonlinear import Nonlinearity, Polynomial, Spline
from lpem.blocks.param import Coefficient, Param, Parameters, has_param
from lpem.data.signals import Mask
from lpem.models.chain.layout import Links
from lpem.models.roles import Roles


def roles_of(links: Links, parameters: Parameters) -> Roles:
    """The `Roles` of a chain with these blocks."""

    def used(*blocks: Block) -> Mask:
        return parameters.used_by(c for block in blocks for c in block.terms)

    def only(terms: Iterable[Coefficient]) -> Mask:
        """The parameters that occur among these terms and nowhere else."""
        terms = [c for c in terms if isinstance(c, Param)]
        counts = np.zeros(len(parameters), dtype=int)
        np.add.at(
            counts, [parameters.index[c.name] for c in links.terms() if isinstance(c, Param)], 1
        )
        np.add.at(counts, [parameters.index[c.name] for c in terms], -1)
        return parameters.used_by(terms) & (counts == 0)

    straight = all(f.polynomial and f.degree < 2 for f in links.f)
    offsets = parameters.used_by(links.offset)
    plant = used(*links.f0, *links.filters(), *links.f) | offsets
    variances = parameters.used_by(c for noise in links.w + links.v for c in noise.var_terms)
    process = used(*links.w) & ~plant & (not straight)
    if links.G2:
        last = [c for row in links.G2 for G in row for c in G.num_terms]
    else:
        last = [c for f in links.f for c in f.terms[f.linear]]
    diagonal = [
        noise.var_terms[i * (i + 3) // 2] for noise in links.v for i in range(noise.channels)
    ]
    own = only(diagonal)
    measurement = tuple(
        parameters.index[c.name] if isinstance(c, Param) and c.gain == 1 and not c.shift else -1
        for c in diagonal
    )
    masked = process & variances & any(has_param(f.terms) for f in links.f)
    absorbed = all(_absorbs_noise(f, links.offset) for f in links.f)
    return Roles(
        noise_only=~(plant | process),
        variances=variances & ~plant,
        process=process,
        masked=masked,
        hidden=masked & absorbed,
        with_noise=~plant | (used(*links.w, *links.f) | offsets) & bool(links.w),
        between=np.zeros(len(parameters), dtype=bool),
        linear=only([*last, *links.offset]) & parameters.unbounded,
        offsets=offsets,
        measurement=tuple(i if i >= 0 and own[i] else -1 for i in measurement),
        process_noise=bool(links.w),
        near_start=True,
        white=not links.w
        and len(links.offset) == 1
        and all(n.white and not n.automatic for n in links.v),
    )


def _absorbs_noise(f: Nonlinearity, offset: tuple[Coefficient, ...]) -> bool:
    """Whether other values of f give the mean that a noise before it gives."""
    if isinstance(f, Spline):  # but for a ripple between the knots, which only fits noise
        return all(isinstance(c, Param) for c in f.terms)
    # Noise before a polynomial changes only the coefficients two or more below its degree.
    return (
        isinstance(f, Polynomial)
        and all(isinstance(c, Param) for c in f.terms[1:-2])
        and has_param((f.terms[0], *offset))
    )
