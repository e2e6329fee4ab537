"""Continuous moments for a simulation that jumps with θ: thresholds, counts, unstable points.

Common draws do not make such a criterion smooth, and its derivative says nothing of its trend.
So the moments are simulated on a grid in those parameters, and interpolated linearly within the
simplices of each cell. That takes one more run for each parameter, as differences do, and the
weights are positive, so Σ stays positive definite.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lpem.blocks.param import Parameters
from lpem.data.signals import Array
from lpem.errors import Infeasible

#: How far the moments move across a cell, in deviations of the output. A longer cell bends, and
#: a shorter one has a noisy slope.
_EFFECT = 0.15

#: run(θ, seed) stacks the mean and √2 times the deviation of each output, over a few realisations.
Run = Callable[[Array, int], Array]


class Grid(NamedTuple):
    """Cells of width `cells` around `centre`; zero for a parameter that needs no grid."""

    centre: Array
    cells: Array

    def corners(self, theta: Array, parameters: Parameters) -> Iterator[tuple[float, Array]]:
        """The weights and vertices of the simplex that holds θ."""
        rough = np.flatnonzero(self.cells)
        cells, lower, upper = self.cells[rough], parameters.lower[rough], parameters.upper[rough]
        # The centre lies in the middle of a simplex, away from the kinks at its faces.
        origin = self.centre[rough] - cells * np.arange(1, len(rough) + 1) / (len(rough) + 1)
        index = np.floor((theta[rough] - origin) / cells)
        low, high = (np.clip(origin + (index + k) * cells, lower, upper) for k in (0, 1))
        shares = np.clip((theta[rough] - low) / np.where(high > low, high - low, 1.0), 0, 1)
        vertex, left = theta.copy(), 1.0
        vertex[rough] = low
        for i in np.argsort(-shares):
            yield left - shares[i], vertex.copy()
            vertex[rough[i]], left = high[i], shares[i]
        yield left, vertex

    def resembles(self, other: Grid) -> bool:
        """Whether either would do in place of the other."""
        return bool(np.all((self.cells <= 3 * other.cells) & (other.cells <= 3 * self.cells)))


def find_grid(run: Run, theta: Array, parameters: Parameters) -> Grid:
    """The grid for the parameters with which the moments jump near θ."""
    cells, here = np.zeros(len(theta)), run(theta, 0)

    def jumps(step: Array) -> bool:
        """Whether the tangent misses the secant."""
        secant, tangent = ((run(theta + k * step, 0) - here) / k for k in (1, 1e-4))
        miss = np.linalg.norm(tangent - secant)
        return bool(miss > 0.5 * np.linalg.norm(secant) + 1e-9 * np.linalg.norm(here))

    for i, centre in enumerate(theta if here[1].any() else ()):
        above, below = parameters.upper[i] - centre, centre - parameters.lower[i]
        room, unit = max(above, below), np.eye(len(theta))[i] * (1 if above >= below else -1)
        scale = min(abs(centre) or 1.0, room)
        with suppress(Infeasible), np.errstate(all="ignore"):
            if jumps(1e-2 * scale * unit):
                cell = _cell(run, theta, unit, 0.1 * scale, room / 4)
                # A smooth curve may only have bent, as it does near a slow pole.
                cells[i] = cell * jumps(cell / 4 * unit)
    return Grid(theta.copy(), cells)


def _cell(run: Run, theta: Array, unit: Array, cell: float, longest: float) -> float:
    here = np.array([run(theta, seed) for seed in (0, 1)])
    for attempt in range(8):
        try:
            moved = np.array([run(theta + cell * unit, seed) for seed in (0, 1)]) - here
            # The product of two independent runs leaves out their noise.
            squared = np.sum(moved[0] * moved[1]) / (np.sum(here[:, 1] ** 2) / 4)
            factor = np.clip(_EFFECT / np.sqrt(max(squared, 1e-300)), 0.03, 2)
        except Infeasible:
            factor = 0.03
        cell = min(cell * factor, longest)
        if factor > 0.5 and attempt:
            break
    return cell
