"""Continuous moments for a simulation that jumps with θ: thresholds, counts, chaos.

Common draws do not make such a criterion smooth, and its derivative is zero almost everywhere.
So the moments are simulated on a grid in those parameters, and interpolated linearly within the
simplices of each cell. That takes one more run for each parameter, as differences do, and the
weights are positive, so Σ stays positive definite.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lpem.blocks.param import Parameters
from lpem.errors import Infeasible
from lpem.signals import Array

#: How far the moments move across a cell, in deviations of the output. A longer cell bends, and
#: a shorter one has a noisy slope.
_EFFECT = 0.15

#: draw(θ, seed) gives some realisations, (size, N, ny).
Draw = Callable[[Array, int], Array]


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


def find_grid(draw: Draw, theta: Array, parameters: Parameters) -> Grid:
    """The grid for the parameters with which the realisations jump near θ."""
    cells, here = np.zeros(len(theta)), draw(theta, 0)
    for i, centre in enumerate(theta):
        above, below = parameters.upper[i] - centre, centre - parameters.lower[i]
        room, sign = max(above, below), 1 if above >= below else -1
        unit = np.eye(len(theta))[i] * sign
        scale = min(abs(centre) or 1.0, room)
        try:
            near, far = (draw(theta + k * 1e-2 * scale * unit, 0) - here for k in (1, 2))
        except Infeasible:
            continue
        # A second difference is small beside a first one, unless both are made of jumps.
        with np.errstate(all="ignore"):
            if np.linalg.norm(far - 2 * near) > 0.5 * np.linalg.norm(near):
                cells[i] = _cell(draw, theta, unit, 0.1 * scale, room / 4)
    return Grid(theta.copy(), cells)


def _cell(draw: Draw, theta: Array, unit: Array, cell: float, longest: float) -> float:
    def moments(at: Array) -> Array:
        runs = np.array([draw(at, seed) for seed in (0, 1)])
        return np.array([runs.mean(axis=1), np.sqrt(2) * runs.std(axis=1)])

    here = moments(theta)
    for _ in range(2):
        try:
            moved = moments(theta + cell * unit) - here
        except Infeasible:
            cell /= 10
            continue
        # The product of two independent runs leaves out their noise.
        effect = np.sum(moved[:, 0] * moved[:, 1]) / (np.sum(here[1] ** 2) / 4 + 1e-300)
        cell = min(cell * max(_EFFECT / np.sqrt(max(effect, (_EFFECT / 2) ** 2)), 0.1), longest)
    return cell
