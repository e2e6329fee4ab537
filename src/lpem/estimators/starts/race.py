"""Searches of the mean from many starts, each given up once it cannot catch the leader."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from lpem._core.poles import settling_time
from lpem.estimators.criterion.objective import Objective
from lpem.models.chain import Chain
from lpem.models.point import Criterion, Infeasible
from lpem.signals import Array, Data

#: In noise variances for each thousand samples. The fit itself takes the last steps.
_TOLERANCE = 0.03
#: In noise variances: costs that differ by less agree.
TIE = 3.0
#: A search may yet gain this many times what a Gauss-Newton step promises.
_HOPE = 8.0
_ITERATIONS = 24
_LAP = 5  # iterations between looks at the pace
_SLOW = 0.1  # 1 − |pole|², from which a pole has a handicap


class Entrant:
    """A search that can be carried on. `cost` is infinite where the model has no mean."""

    def __init__(
        self,
        model: Chain,
        data: Data,
        initial: str,
        weight: Chain | None = None,
        starts: list[Array] | None = None,
    ) -> None:
        criterion = Criterion.OE_QPEM if weight is None else Criterion.OE_WQPEM
        self._objective = Objective(model, data, criterion, initial, weight=weight, starts=starts)
        #: The best point so far.
        self.model = model
        #: The criterion there, with `handicap`.
        self.cost = math.inf
        #: The noise variance.
        self.unit = math.inf

    @property
    def starts(self) -> list[Array]:
        """Each experiment's start state at the best point."""
        return self._objective.starts

    def chase(self, target: float) -> None:
        """Search for as long as the cost might still fall below `target`."""
        theta, left, hoped = self.model.parameters.values, _ITERATIONS, math.inf
        least = max(_TOLERANCE * max(self._objective.samples / 1000, 1), self._objective.lure)
        with suppress(Infeasible):
            if target < math.inf:
                self._reach(self._objective.value(theta))
            while left > 0 and hoped > (gap := max(0.0, self.cost - target)):
                before, steps = self.cost, min(left, _LAP) if gap else left
                tolerance = max(least, gap / _HOPE / self.unit)
                found = self._objective.minimise(theta, max_iter=steps, tolerance=tolerance)
                theta, left = found.theta, left - found.iterations
                pairs = self.model.parameters.mapping(theta).items()
                self.model = self.model.valued({name: x for name, x in pairs if not math.isnan(x)})
                self._reach(found.at.value)
                hoped = _HOPE * float(found.at.z @ found.at.z)
                if not found.converged and found.iterations == steps:
                    hoped = min(hoped, (before - self.cost) * left / steps)  # at the same pace
                elif tolerance == least or not (found.converged and found.iterations):
                    break

    def _reach(self, value: float) -> None:
        samples = self._objective.samples
        self.unit = max(value / samples, 1e-300)
        self.cost = value + self.unit * handicap(self.model, samples)
        if self._objective.lure:  # as far as a mode outlasts the heads of short experiments
            filters = (G for row in self.model.links.G1 + self.model.links.G2 for G in row)
            lasting = sum(np.sum(np.abs(G.poles) ** 12) for G in filters)
            self.cost += self.unit * self._objective.lure * float(lasting)


class Race:
    """The entrants so far, best first, and how many of them found the leader's cost."""

    def __init__(self, margin: float = -TIE) -> None:
        #: In noise variances: an entrant goes on while it might come this close to the leader.
        self.margin = margin
        self.field: list[Entrant] = []
        self.agreeing = 0

    def run(self, entrants: Iterable[Entrant], consensus: float = math.inf) -> None:
        """Take `entrants` in turn, until `consensus` agree."""
        for entrant in entrants:
            if not self.field or self.field[0].cost == math.inf:
                entrant.chase(math.inf)
                self.agreeing = 1
            else:
                best, unit = self.field[0].cost, self.field[0].unit
                entrant.chase(best + self.margin * unit)
                if entrant.cost < best + TIE * unit:
                    self.agreeing = 1 + self.agreeing * (entrant.cost > best - TIE * unit)
            self.field = sorted([*self.field, entrant], key=lambda one: one.cost)
            if self.agreeing >= consensus:
                break


def handicap(model: Chain, samples: int) -> float:
    """The noise variances that the model's slow poles could gain by fitting noise alone.

    A mode of bandwidth b has 1/b bands to choose from, and the best of them holds about 2 log(1/b).
    """
    total = 0.0
    for G in (G for row in (*model.links.G1, *model.links.G2) for G in row):
        if settling_time(G.den / (1 - _SLOW) ** (np.arange(G.na + 1) / 2)) < 0:
            bandwidths = np.clip(1 - np.abs(G.poles) ** 2, min(1 / samples, _SLOW), _SLOW)
            total += 3 * float(np.log(_SLOW / bandwidths).sum())
    return total
