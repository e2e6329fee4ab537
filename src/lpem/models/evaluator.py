"""The seam between a model and a search: a loss on some experiments, as a function of θ.

Derivatives are taken along the columns of `directions`. `starts` has the jets of each experiment's
start state, (experiments, states, 1 + lanes), and may have more lanes than there are directions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lpem._core.solve.search import Linearisation
from lpem.data.signals import Array, Experiment
from lpem.models.loss import Loss
from lpem.models.point import Point

#: Samples that `rows` gives at a time, as in the kernels.
ROWS = 16384


class Evaluator(Protocol):
    """What `Model.evaluator` gives. It raises `Infeasible` where the loss does not exist."""

    def sums(
        self, theta: Array, directions: Array, starts: Array | None, which: list[int] | None
    ) -> Array:
        """[r J]ᵀ[r J] with the loss in its corner, for each experiment or those in `which`."""

    def rows(self, theta: Array, directions: Array, starts: Array | None) -> Iterator[Array]:
        """[r J] of the experiments end to end, as arrays (series, 1 + lanes, `ROWS` or fewer)."""


class PointEvaluator:
    """The `Evaluator` of any model, from the `Point` that `at(theta, directions)` gives."""

    def __init__(
        self, at: Callable[[Array, Array], Point], experiments: Sequence[Experiment], loss: Loss
    ) -> None:
        self.at, self.experiments, self.loss = at, experiments, loss

    def _each(
        self, theta: Array, directions: Array, starts: Array | None, which: list[int] | None
    ) -> Iterator[tuple[float, Array]]:
        point, own = self.at(theta, directions), directions.shape[1]
        for k, i in enumerate(range(len(self.experiments)) if which is None else which):
            start = None if starts is None else starts[k, :, 0].copy()
            value, r, J = self.loss.rows(point, i, self.experiments[i], start)
            if starts is not None:
                J, direct = J[..., own:] @ starts[k, :, 1:], J[..., :own]
                J[..., :own] += direct
            yield value, np.concatenate([r[..., None], J], axis=2)

    def sums(
        self, theta: Array, directions: Array, starts: Array | None, which: list[int] | None
    ) -> Array:
        sums = []
        for value, rows in self._each(theta, directions, starts, which):
            rows = rows.reshape(-1, rows.shape[2])
            sums.append(rows.T @ rows)
            sums[-1][0, 0] = value
        return np.array(sums)

    def rows(self, theta: Array, directions: Array, starts: Array | None) -> Iterator[Array]:
        rows = np.concatenate([rows for _, rows in self._each(theta, directions, starts, None)])
        for first in range(0, len(rows), ROWS):
            yield np.ascontiguousarray(rows[first : first + ROWS].transpose(1, 2, 0))


def settled_states(at: Linearisation) -> Array:
    """The most probable z of each experiment: that of the evaluation, after its pending step."""
    assert at.states is not None and at.slopes is not None
    return at.states + at.slopes[..., 0]


class Scores(NamedTuple):
    """A search that has ended, as its uncertainty needs it."""

    #: The factor of its Gauss-Newton matrix, over the entries `columns` of θ.
    R: Array
    columns: Any
    #: The places among `columns` of those that it moved.
    searched: Any
    #: Gives `Evaluator.rows` along some directions over `columns`.
    rows: Callable[[Array], Iterator[Array]]
    #: The rows of R that are information, and how many times the part of it counts that `rows`
    #: lacks: that from a prior of the start states, or from the halves of the jackknife.
    informative: int = 0
    lacking: float = 0.0
    #: The length of its records, if they are only a part of the data.
    part: int = 0
    #: Entries of θ that followed the searched ones, and their derivatives by those.
    followers: tuple[Any, Array] | None = None
