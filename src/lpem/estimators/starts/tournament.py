"""Short OE-QPEM searches from many starts, with the field cut down after each round."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from lpem.estimators.objective import Objective
from lpem.models.chain import Chain
from lpem.models.point import Criterion, Infeasible
from lpem.signals import Data, Experiment

#: In noise variances. The fit itself takes the last steps.
_TOLERANCE = 1e-3


class Entrant:
    """A search that can be carried on. `cost` is infinite where the model has no mean."""

    def __init__(self, model: Chain, data: Data, initial: str, weight: Chain | None = None) -> None:
        criterion = Criterion.OE_QPEM if weight is None else Criterion.OE_WQPEM
        self._model = model
        self._objective = Objective(model, data, criterion, initial, weight=weight)
        self._theta, self.cost, self.done = model.parameters.values, math.inf, False
        self.unit = math.inf

    @property
    def model(self) -> Chain:
        """The best point so far."""
        pairs = self._model.parameters.mapping(self._theta).items()
        return self._model.valued({name: x for name, x in pairs if not math.isnan(x)})

    def advance(self, iterations: int) -> None:
        if self.done:
            return
        self.done = True
        with suppress(Infeasible):
            found = self._objective.minimise(self._theta, max_iter=iterations, tolerance=_TOLERANCE)
            self._theta, self.cost = found.theta, found.at.value
            self.unit = self.cost / self._objective.samples
            self.done = found.converged or found.iterations < iterations


def tournament(entrants: Iterable[Entrant], rounds: Sequence[tuple[int, int]]) -> list[Entrant]:
    """The survivors, best first. Each round is a number of iterations and of entrants to keep."""
    field = list(entrants)
    for iterations, keep in rounds:
        for entrant in field:
            entrant.advance(iterations)
        ranked, field = sorted(field, key=lambda entrant: entrant.cost), []
        for entrant in ranked:
            # Two that have come to rest at one cost are in one valley.
            twin = entrant.done and any(entrant.cost - one.cost < 0.3 * one.unit for one in field)
            if not twin and len(field) < keep and (entrant.cost < math.inf or not field):
                field.append(entrant)
    return field


def excerpt(data: Data, initial: str, samples: int) -> tuple[Data, str]:
    """About `samples` samples from the liveliest stretches of `data`, and how those start."""
    if sum(map(len, data)) <= 1.25 * samples and len(data) <= samples // 256:
        return data, initial
    cut = max(map(len, data)) > samples
    pieces = [
        Experiment(u, y)
        for e in data
        for count in [math.ceil(2 * len(e) / samples) if len(e) > samples else 1]
        for u, y in zip(np.array_split(e.u, count), np.array_split(e.y, count), strict=True)
    ]
    chosen: list[int] = []
    observed = 0
    for k in np.argsort([-_liveliness(piece) for piece in pieces], kind="stable").tolist():
        chosen.append(k)
        observed += int(np.count_nonzero(~np.isnan(pieces[k].y).all(axis=1)))
        if observed >= 0.75 * samples or (
            len(chosen) >= samples // 256 and observed >= samples / 8
        ):
            break
    return Data(tuple(pieces[k] for k in sorted(chosen))), "estimate" if cut else initial


def _liveliness(piece: Experiment) -> float:
    """High where every output is observed and every channel varies."""
    score = 0.0
    for channel in (*piece.u.T, *piece.y.T):
        values = channel[~np.isnan(channel)]
        score += math.log((values.var() * len(values) if len(values) else 0.0) + 1e-300)
    return score
