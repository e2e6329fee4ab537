"""What a search minimises: a criterion, with its weight, its prefilter and Huber's limits."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lpem._core.linear.filtering import filtered
from lpem.blocks.tf import TF
from lpem.data.signals import Array, Data, Experiment, as_real
from lpem.models.point import Criterion, Point, Rows, Weight, squared

if TYPE_CHECKING:
    from lpem.models.base import Model

#: A stretch of an experiment: its number, its first sample and its end.
Span = tuple[int, int, int]


class ModelWeight:
    """W = Σ⁻¹ of a model at its current values, from a start state for each experiment if given."""

    def __init__(self, model: Model, initial: str, starts: Array | None = None) -> None:
        self.model, self.initial, self.starts = model, initial, starts

    @cached_property  # a point remembers its tables and its moments
    def point(self) -> Point:
        return self.model.at(self.model.coordinates(), self.initial)

    def of(self, numbers: Any) -> ModelWeight:
        """The weight of some of the experiments."""
        other = ModelWeight(
            self.model, self.initial, None if self.starts is None else self.starts[numbers]
        )
        other.point = self.point
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelWeight, (self.model, self.initial, self.starts)


class MatrixWeight:
    """W = UᵀU for each experiment, with the samples stacked time by time."""

    def __init__(self, matrices: Any, data: Data) -> None:
        listed = isinstance(matrices, list | tuple) and matrices and np.ndim(matrices[0]) == 2
        if listed and len(matrices) != len(data):
            raise ValueError(f"weight has {len(matrices)} matrices for {len(data)} experiments")
        matrices = matrices if listed else [matrices] * len(data)
        self.roots = [_root(W, one) for W, one in zip(matrices, data, strict=True)]

    def of(self, numbers: Any) -> MatrixWeight:
        """The weight of some of the experiments."""
        other = copy.copy(self)
        other.roots = [self.roots[i] for i in numbers]
        return other

    def on(self, spans: Sequence[Span], pieces: Sequence[Experiment]) -> MatrixWeight:
        """The weight of each piece, with the errors that are outside it or missing left free."""
        other = self.of([owner for owner, _, _ in spans])
        for i, (root, (_, first, end), piece) in enumerate(
            zip(other.roots, spans, pieces, strict=True)
        ):
            ny = piece.y.shape[1]
            if len(root) > ny:
                inside, free = slice(first * ny, end * ny), np.ones(len(root), dtype=bool)
                free[inside] = np.isnan(piece.y).ravel()
                root = without_missing(root, free)[:, inside]
                other.roots[i] = root if len(root) == piece.y.size else np.linalg.qr(root)[1]
        return other

    def applied(self, index: int, columns: Array) -> Array:
        """U `columns` (N, ny, C)."""
        root = self.roots[index]
        if len(root) == columns.shape[1]:
            return root @ columns
        return (root @ columns.reshape(len(root), -1)).reshape(columns.shape)


class Loss(NamedTuple):
    """A criterion. Beyond its channel's entry of `limits`, an error counts by Huber's loss."""

    criterion: Criterion
    weight: ModelWeight | MatrixWeight | None = None
    prefilter: TF | None = None
    limits: Array | None = None

    def without_starts(self, initial: str) -> Loss:
        """For other records, which start in that way."""
        if not isinstance(self.weight, ModelWeight):
            return self
        return self._replace(weight=ModelWeight(self.weight.model, initial))

    def of(self, numbers: Any) -> Loss:
        """The loss on some of the experiments."""
        return self if self.weight is None else self._replace(weight=self.weight.of(numbers))

    def rows(self, point: Point, index: int, experiment: Experiment, start: Array | None) -> Rows:
        """The residuals of experiment `index`, with lanes for `start` if there is one."""
        weight, by_state = None, start is not None
        if isinstance(self.weight, ModelWeight):
            starts = self.weight.starts
            weight = Weight(self.weight.point, None if starts is None else starts[index])
        if self.prefilter is None and not isinstance(self.weight, MatrixWeight):
            return point.rows(experiment, self.criterion, start, by_state, weight, self.limits)
        both = np.dstack(point.rows(experiment, self.criterion, start, by_state, weight)[1:])
        if self.prefilter is not None:
            columns = both.reshape(len(both), -1)
            both = filtered(self.prefilter.num, self.prefilter.den, columns).reshape(both.shape)
            both[np.isnan(experiment.y)] = 0.0
        if isinstance(self.weight, MatrixWeight):
            both = self.weight.applied(index, both)
        return squared(both[..., 0], both[..., 1:], self.limits)


def square_root(matrix: Array, name: str) -> Array:
    """U with UᵀU = `matrix`, which must be symmetric and positive semidefinite."""
    size = np.abs(matrix).max(initial=0.0)
    if not np.isfinite(size) or np.abs(matrix - matrix.T).max(initial=0.0) > 1e-6 * size:
        raise ValueError(f"{name} must be a finite, symmetric matrix")
    try:
        return np.asarray(np.linalg.cholesky(matrix).T, dtype=float)
    except np.linalg.LinAlgError:
        values, axes = np.linalg.eigh(matrix)
    if values[0] < -1e-10 * size:
        raise ValueError(f"{name} has the eigenvalue {values[0]:.3g}; it must have no negative one")
    return np.sqrt(np.maximum(values, 0.0))[:, None] * axes.T


def without_missing(root: Array, missing: Any) -> Array:
    """U with the `missing` errors left free: for UᵀU = Σ⁻¹, that inverts Σ of the others."""
    if not missing.any():
        return root
    free = root[:, missing]
    return root - free @ np.linalg.lstsq(free, root, rcond=None)[0]


def _root(matrix: Any, experiment: Experiment) -> Array:
    W, size, ny = as_real(matrix, "weight"), experiment.y.size, experiment.y.shape[1]
    if W.shape not in ((size, size), (ny, ny)):
        raise ValueError(
            f"weight has shape {W.shape}; give a model, a {size} × {size} matrix for the whole "
            f"record, or a {ny} × {ny} matrix for the channels of each sample"
        )
    root = square_root(W, "weight")
    if not root.any():
        raise ValueError("weight is zero, so every model fits equally well")
    return root
