"""The part of θ that a search may change, and the bounds that it inherits."""

from __future__ import annotations

import numpy as np
from scipy.linalg import qr

from lpem.blocks.param import Parameters
from lpem.errors import Infeasible
from lpem.signals import Array


class Subspace:
    """θ = origin + basis φ, through `theta`.

    Where a parameter follows one entry of φ alone, its bounds become bounds on that entry. The
    bounds of any other parameter make a point infeasible.
    """

    def __init__(self, parameters: Parameters, theta: Array, basis: Array) -> None:
        self.basis, self.parameters = basis, parameters
        p, k = basis.shape
        self._mixed: list[int] = []
        self._whole = p == k == np.count_nonzero(basis) and basis.diagonal().tolist() == [1.0] * p
        if self._whole:
            self.start, self.lower, self.upper = theta.copy(), parameters.lower, parameters.upper
            return
        start, lower, upper = [0.0] * k, [-np.inf] * k, [np.inf] * k
        for i, row in enumerate(basis.tolist()):
            used = [j for j, entry in enumerate(row) if entry]
            if len(used) > 1:
                self._mixed.append(i)
            elif used:
                start[used[0]] = theta[i] / row[used[0]]
        self.start = np.array(start)
        self.origin = theta - basis @ self.start
        for i, j in zip(*(one.tolist() for one in basis.nonzero()), strict=True):
            ends = parameters.lower[i], parameters.upper[i]
            if i not in self._mixed and ends != (-np.inf, np.inf):
                low, high = sorted((end - self.origin[i]) / basis[i, j] for end in ends)
                lower[j], upper[j] = max(lower[j], low), min(upper[j], high)
        self.lower, self.upper = np.array(lower), np.array(upper)

    def theta(self, phi: Array) -> Array:
        """θ at φ."""
        if self._whole:
            return phi
        theta = self.origin + self.basis @ phi
        inside = np.minimum(np.maximum(theta, self.parameters.lower), self.parameters.upper)
        for i in self._mixed:
            if abs(inside[i] - theta[i]) > 1e-14 * abs(self.origin[i]):
                raise Infeasible(f"{self.parameters.names[i]} is outside its bounds")
        return inside


def selection(mask: np.ndarray) -> Array:
    """The basis that searches the parameters in a boolean mask."""
    return np.eye(len(mask))[:, mask]


def across(basis: Array, normals: Array, scale: Array, movable: np.ndarray) -> Array:
    """The part of `basis` that is orthogonal to the rows of `normals`, in its own coordinates.

    Only `movable` coordinates are made to follow others, so that bounds stay simple. `scale`
    makes the coordinates comparable in that choice.
    """
    pins = normals / scale * movable
    pins = pins[pins.any(axis=1)]
    if not len(pins):
        return basis
    R, order = qr(pins / np.linalg.norm(pins, axis=1)[:, None], mode="r", pivoting=True)
    rank = np.count_nonzero(np.abs(R.diagonal()) > 1e-8)
    led, kept = order[:rank], order[rank:]
    follow = -np.linalg.solve(R[:rank, :rank], R[:rank, rank:])
    follow[np.abs(follow) < 1e-12] = 0.0
    return basis[:, kept] + basis[:, led] @ (follow * scale[kept] / scale[led, None])
