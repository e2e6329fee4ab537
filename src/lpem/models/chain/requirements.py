"""What a chain needs of the data, and how long its input takes to reach them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lpem.blocks.nonlinear import Spline
from lpem.blocks.param import has_param
from lpem.data.signals import Array, Data, channel_name
from lpem.models.chain.layout import Links

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain


def check_data(model: Chain, data: Data, initial: str) -> None:
    """Refuse a delay that outlasts the records, and an input that tells too little."""
    links, longest = model.structure, max(data.lengths)
    delay = max(model.dead_time(initial), model.shared("delay", lambda: _estimated_delay(links)))
    if delay >= longest:
        raise ValueError(
            f"the model has a delay of {delay} samples but the longest record has only "
            f"{longest}, so u never reaches y"
        )
    for channel in range(data.nu):
        if not data.varies("u", channel) and any(has_param(G.terms) for G in links.filters()):
            # From rest, a constant input is a step; and w can excite a filter in its place.
            step = initial == "zero" and data.experiments[0].u[0, channel] != 0
            shared = links.w and not np.isnan(model.parameters.values).any()
            if not (step or shared):
                raise ValueError(
                    f"{channel_name('u', channel, data.nu)} is constant, so it excites no "
                    'dynamics; for a step from rest pass initial="zero", and for a time series '
                    "u=None"
                )
    for channel, f in enumerate(links.f0):
        if isinstance(f, Spline):
            unknown = int(model.parameters.used_by(f.terms).sum())
            levels = _levels(data, channel, unknown)
            if levels < unknown:
                raise ValueError(
                    f"{channel_name('u', channel, data.nu)} takes only {levels} different values, "
                    f"which cannot tell the {unknown} of a Spline; use at most {levels} knots"
                )


def delays(links: Links) -> Array:
    """The shortest delay from each input to each output; 0 where there is no path."""
    shortest = np.where(np.eye(len((links.G1 or links.G2)[0])), 0, np.inf)
    for matrix in filter(None, (links.G1, links.G2)):
        block = np.array([[G.delay if G.num.any() else np.inf for G in row] for row in matrix])
        shortest = (block[:, :, None] + shortest).min(axis=1)
    return np.where(np.isfinite(shortest), shortest, 0)


def _estimated_delay(links: Links) -> int:
    """The longest that the input takes to pass a filter that has parameters."""
    before, found = 0, [0]
    for filters in filter(None, (links.G1, links.G2)):
        found += [before + G.delay for row in filters for G in row if has_param(G.terms)]
        before += min((G.delay for row in filters for G in row), default=0)
    return max(found)


def _levels(data: Data, channel: int, enough: int) -> int:
    """How many different values an input takes, if that is fewer than `enough`."""
    if len(np.unique(data.experiments[0].u[:4096, channel])) >= enough:
        return enough
    return len(np.unique(np.concatenate([np.unique(one.u[:, channel]) for one in data])))
