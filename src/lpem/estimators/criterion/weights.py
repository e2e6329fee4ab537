"""How the errors of an experiment are weighted and filtered before they are added up."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lpem._core.filtering import filtered
from lpem.blocks.tf import TF
from lpem.models.base import Model
from lpem.models.point import Criterion, Point, Rows, Stack, Weight
from lpem.signals import Array, Data, Experiment, as_real

Index: TypeAlias = NDArray[np.intp]


class ModelWeight:
    """W = Σ⁻¹ of `model`, from one start state for each experiment."""

    def __init__(self, model: Model, initial: str, starts: Any = None) -> None:
        self.model, self.initial, self.starts = model, initial, starts

    @cached_property  # a point remembers its filter gains
    def applied(self) -> Weight:
        """The weight of all experiments."""
        point = self.model.at(self.model.theta(), self.initial)
        return Weight(
            point, np.array(self.starts) if point.states and self.starts is not None else None
        )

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

    def of_pieces(self, spans: Sequence[Sequence[int]], ny: int) -> MatrixWeight:
        """The weight of each (experiment, first sample, end), with the other errors left free."""

        def piece(owner: int, since: int, until: int) -> Array:
            root = self.roots[owner]
            inside = np.zeros(len(root), dtype=bool)
            inside[since * ny : until * ny] = True
            if len(root) == ny or inside.all():
                return root
            return np.asarray(np.linalg.qr(without_missing(root, ~inside)[:, inside], mode="r"))

        other = copy.copy(self)
        other.roots = [piece(*span) for span in spans]
        return other

    def applied(self, index: int, columns: Array) -> Array:
        """U `columns` (N, ny, C)."""
        root = self.roots[index]
        if len(root) == columns.shape[1]:
            return root @ columns
        return (root @ columns.reshape(len(root), -1)).reshape(columns.shape)


class Errors:
    """A criterion together with its weight and prefilter, on numbered experiments.

    Those that are the rest of a record give in `since` how long before them it began.
    """

    def __init__(
        self,
        criterion: Criterion,
        weight: ModelWeight | MatrixWeight | None = None,
        prefilter: TF | None = None,
        since: Index | None = None,
    ) -> None:
        self.criterion, self.weight, self.prefilter, self.since = (
            criterion,
            weight,
            prefilter,
            since,
        )
        #: Whether early errors depend on later samples, so that a record's head cannot stand alone.
        self.entangled = isinstance(weight, MatrixWeight)

    def stack(
        self,
        point: Point,
        numbers: Index,
        experiments: Sequence[Experiment],
        starts: Array | None = None,
        block: int = 0,
    ) -> Stack:
        """`rows` added up, by the model's fused pass where that applies."""
        since = None if self.since is None else self.since[numbers].tolist()
        if self.entangled or self.prefilter is not None:
            each = [
                self.rows(point, number, e, None if starts is None else starts[i]).sums(
                    min(block, 1)
                )
                for i, (number, e) in enumerate(zip(numbers.tolist(), experiments, strict=True))
            ]
            return Stack.of(each, block, since)
        return point.stack(experiments, self.criterion, starts, self._of(numbers), block, since)

    def _of(self, numbers: int | Index) -> Weight | None:
        return self.weight.applied.of(numbers) if isinstance(self.weight, ModelWeight) else None

    def rows(
        self, point: Point, index: int, experiment: Experiment, start: Array | None = None
    ) -> Rows:
        """The residuals of experiment `index`, with lanes for `start` if there is one."""
        criterion = Criterion.OE_QPEM if self.entangled else self.criterion
        rows = point.rows(experiment, criterion, start, start is not None, self._of(index))
        if not self.entangled and self.prefilter is None:
            return rows
        both = np.dstack([rows.r, rows.J])
        if self.prefilter is not None:
            columns = both.reshape(len(both), -1)
            both = filtered(self.prefilter.num, self.prefilter.den, columns).reshape(both.shape)
            both[np.isnan(experiment.y)] = 0.0
        if isinstance(self.weight, MatrixWeight):
            both = self.weight.applied(index, both)
        return Rows(float(np.vdot(both[..., 0], both[..., 0])), both[..., 0], both[..., 1:])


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
    return without_missing(root, np.isnan(experiment.y).ravel()) if len(W) == size else root


def without_missing(root: Array, missing: Any) -> Array:
    """U with the `missing` errors left free: for UᵀU = Σ⁻¹, that inverts Σ of the others."""
    if not missing.any():
        return root
    free = root[:, missing]
    return root - free @ np.linalg.lstsq(free, root, rcond=None)[0]
