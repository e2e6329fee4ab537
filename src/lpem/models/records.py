"""The experiments of a search, and how each of them starts.

A record that starts mid-run has a random past: its start state is centre + spread z, where z is
about standard normal, and a search takes z to its most probable value. That absorbs some noise, by
an amount that depends on θ. Over many short experiments it would add up to a bias, so there the
criterion is 2 × whole − first half − second half, in which it cancels: the split-panel jackknife.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lpem.data.parts import excerpt
from lpem.data.signals import Array, Data, Experiment
from lpem.models.loss import Span

if TYPE_CHECKING:
    from lpem.models.base import Model

# The bias is about √(experiments / their length) standard errors, and needs room to be measured.
_FEWEST, _LONGEST_EACH, _OUTPUTS_EACH = 5, 200, 30
_UNSETTLED = 48  # first outputs, in which a small error of a start state shows most
_HEAD = 0.25  # the largest share of a part of the data that is left out in place of start states


class Prior(NamedTuple):
    """Piece e starts from centres[e] + spread @ states[e], and counts signs[e] times."""

    centres: Array
    spread: Array
    signs: Array
    states: Array


class Records(NamedTuple):
    """`data` as a search sees it. Without a `prior`, "estimate" means at rest at u[0]."""

    data: Data
    initial: str
    #: The experiments, and then under the jackknife their first halves and their second halves.
    pieces: Sequence[Experiment]
    prior: Prior | None = None
    #: Where the pieces lie in the experiments, if there are halves.
    spans: Sequence[Span] = ()

    @classmethod
    def known(cls, data: Data, initial: str) -> Records:
        """Experiments whose start needs no search."""
        return cls(data, initial, data.experiments)

    @classmethod
    def of(cls, model: Model, data: Data, initial: str, jackknife: bool = True) -> Records:
        """Under "estimate" they start mid-run, without the outputs that unknown inputs reach."""
        dead = model.dead_time(initial)
        data = data.without_first(dead)
        found = model.start_prior(data) if initial == "estimate" else None
        if found is None:
            return cls.known(data, initial)
        (centres, spread), count, pieces, spans = found, len(data), data.experiments, []
        signs = np.ones(count)
        if (
            jackknife
            and count >= _FEWEST
            and model.splittable
            and sum(data.lengths) <= _LONGEST_EACH * count * count
            and data.observed >= _OUTPUTS_EACH * len(model.parameters)
        ):
            spans = _with_halves(data.lengths, dead, spread.shape[1] // data.ny)
            owners = [owner for owner, _, _ in spans]
            pieces += tuple(_piece(pieces[i], first, end, dead) for i, first, end in spans[count:])
            centres, signs = centres[owners], -np.ones(len(spans))
            signs[:count] = 1
            signs[owners[count:]] = 2
        prior = Prior(centres, spread, signs, np.zeros((len(signs), spread.shape[1])))
        return cls(data, initial, pieces, prior, spans)

    @classmethod
    def of_part(cls, model: Model, data: Data, initial: str, memory: float) -> Records:
        """For a part of a long record, whose heads are left out if the `memory` is short."""
        if initial != "estimate":
            return cls.known(data, initial)
        if _HEAD * sum(data.lengths) < memory * len(data):
            return cls.of(model, data, initial, jackknife=False)
        return cls.known(data.without_first(int(memory)), initial)

    def part(self, model: Model, samples: int) -> Records:
        """About that many samples, or a whole experiment if the model's memory is long."""
        memory = model.memory()
        if memory < np.inf:
            samples = int(max(samples, min(memory / _HEAD, max(self.data.lengths))))
        data, initial = excerpt(self.data, samples, self.initial)
        if data is self.data or initial not in model.initial_modes:
            return self
        return self.of_part(model, data, initial, memory)

    def at(self, states: Array) -> Records:
        """With these values of z."""
        assert self.prior is not None
        return self._replace(prior=self.prior._replace(states=states))

    def held(self) -> Records:
        """With the start states as they are, if the first outputs can be spared; else itself."""
        if self.starts is None or self.spans or min(self.data.lengths) < 8 * _UNSETTLED:
            return self
        data, (count, states) = self.data.without_first(_UNSETTLED), self.starts.shape
        prior = Prior(self.starts, np.zeros((states, 0)), np.ones(count), np.zeros((count, 0)))
        return Records(data, self.initial, data.experiments, prior)

    @property
    def starts(self) -> Array | None:
        """The start state of each piece, if it is searched."""
        prior = self.prior
        return None if prior is None else prior.centres + prior.states @ prior.spread.T


def _with_halves(lengths: Sequence[int], dead: int, states: int) -> list[Span]:
    """Every experiment, and the halves of those whose halves have outputs beyond their states."""
    middles = [(i, (n + dead) // 2, n) for i, n in enumerate(lengths) if n > dead + 2 * states + 1]
    wholes = [(i, 0, n) for i, n in enumerate(lengths)]
    firsts = [(i, 0, middle) for i, middle, _ in middles]
    return wholes + firsts + [(i, middle - dead, n) for i, middle, n in middles]


def _piece(experiment: Experiment, first: int, end: int, dead: int) -> Experiment:
    return Experiment(experiment.u[first:end], experiment.y[first:end]).without_first(dead)
