"""A model at one θ: the only thing that estimators, inference and predictors talk to.

Derivatives are forward-mode. A point is made with a matrix of `directions` (p × L), and each
derivative has a last axis of L "lanes": lane j is the derivative along column j. With
`by_state`, one more lane follows for each entry of the experiment's start state.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from lpem.errors import Infeasible as Infeasible
from lpem.errors import NotPositiveDefinite as NotPositiveDefinite
from lpem.signals import Array, Experiment


class Criterion(IntEnum):
    """What is minimised, with Σ = L Λ Lᵀ and e = L⁻¹(y − μ)."""

    OE_QPEM = 0  # ‖y − μ‖²
    OE_WQPEM = 1  # (y − μ)ᵀ W (y − μ), with W held fixed
    OL_QPEM = 2  # ‖e‖²
    OL_WQPEM = 3  # eᵀ Λ⁻¹ e + log det Λ

    @property
    def method(self) -> str:
        """The name that `fit` takes."""
        return self.name.lower().replace("_", "-")


class Jet(NamedTuple):
    """`value` (N, ny) and its derivatives `lanes` (N, ny, L)."""

    value: Array
    lanes: Array


class Prediction(NamedTuple):
    """The linear predictor applied to some columns, each a signal like y − μ."""

    #: (N, ny, C): what the past predicts of each entry, also where the entry is missing.
    predicted: Array
    #: (N, ny, ny): the blocks of Λ, the covariance of the one-step error.
    var: Array


class Rows(NamedTuple):
    """A criterion on one experiment, in Gauss-Newton form: its gradient is 2 Jᵀr.

    Each sample has K = ny rows: y − μ, the whitened y − μ, e, or e/√λ. OL-WQPEM has K = 2 ny,
    adding (1 − e²/λ)/√2 with the derivative ∂log λ/√2, which makes a step Fisher scoring; there
    e and λ come from absorbing one channel at a time. Rows of missing samples are zero.
    """

    value: float
    r: Array  # (N, K)
    J: Array  # (N, K, L)

    def sums(self, block: int = 0) -> Sums:
        """Add the rows up."""
        J = self.J.reshape(self.r.size, self.J.shape[-1])
        scores = None
        if block:
            by_sample = np.einsum("tk,tkl->tl", self.r, self.J)
            scores = np.add.reduceat(by_sample, np.arange(0, len(self.r), block))
        return Sums(self.value, J.T @ self.r.ravel(), J.T @ J, scores)


class Sums(NamedTuple):
    """What a solver needs of `Rows`; its size does not depend on N."""

    value: float
    gradient: Array  # Jᵀr
    gram: Array  # JᵀJ
    scores: Array | None  # (ceil(N / block), L): Jᵀr over each run of `block` samples


class Stack(NamedTuple):
    """The `Sums` of several experiments."""

    #: (E, 1 + L, 1 + L): each is [[value, gradient], [gradient, gram]].
    sums: Array
    #: The experiments' scores end to end.
    scores: Array | None

    @classmethod
    def of(cls, each: Sequence[Sums], block: int, since: Sequence[int] | None) -> Stack:
        """From sums with a score for each sample, if there is a `block` to add those up in."""
        size = 1 + len(each[0].gradient)
        sums, scores = np.empty((len(each), size, size)), []
        for i, (value, gradient, gram, by_sample) in enumerate(each):
            sums[i, 0, 0], sums[i, 1:, 1:] = value, gram
            sums[i, 0, 1:] = sums[i, 1:, 0] = gradient
            if by_sample is not None:
                edges = np.arange(
                    0 if since is None else -(since[i] % block), len(by_sample), block
                )
                scores.append(np.add.reduceat(by_sample, np.maximum(edges, 0)))
        return cls(sums, np.concatenate(scores) if block else None)

    @classmethod
    def joined(cls, parts: Sequence[Stack]) -> Stack:
        """Consecutive stacks as one."""
        if len(parts) == 1:
            return parts[0]
        scores = [part.scores for part in parts if part.scores is not None]
        sums = np.concatenate([part.sums for part in parts])
        return cls(sums, np.concatenate(scores) if scores else None)


class Weight(NamedTuple):
    """OE-WQPEM's W: Σ⁻¹ of `point` from the state `start`, or in a stack from its rows."""

    point: Point
    start: Array | None = None

    def of(self, index: Any) -> Weight:
        """The weight of the experiments at `index`."""
        return self if self.start is None else Weight(self.point, self.start[index])


class Point(ABC):
    """The moments of a model at one θ. Methods raise `Infeasible` where they do not exist.

    `start` is an experiment's start state, of length `states`. None means `equilibrium`.
    A subclass gives `mean`, and for anything but OE-QPEM also `predict`, `innovations` and
    `covariance`. It may replace `rows`, `sums` and `stack` with fused versions. Calls from several
    threads at once are safe.
    """

    #: Unknown start states in each experiment; 0 unless `initial="estimate"`.
    states: int = 0
    #: First outputs that depend on unknown inputs from before the record. The start state is the
    #: state after them, and does not tell them.
    dead_time: int = 0
    #: Whether μ is linear in the start state and Σ is free of it.
    linear_in_state: bool = False

    @property
    def memory(self) -> int:
        """Samples after which the start state has no effect on the errors."""
        return 2**62

    def equilibrium(self, experiment: Experiment) -> Array:
        """The start state to assume when no output tells it."""
        return np.zeros(self.states)

    def equilibria(self, experiments: Sequence[Experiment]) -> Array:
        """(E, states): the `equilibrium` of each."""
        return np.array([self.equilibrium(e) for e in experiments])

    def state_spread(self, experiment: Experiment) -> Array:
        """S, such that `equilibrium` + S z with standard normal z spans the plausible starts."""
        return np.eye(self.states)

    @abstractmethod
    def mean(
        self, experiment: Experiment, start: Array | None = None, by_state: bool = False
    ) -> Jet:
        """μ = E[y]. `experiment.y` is not used."""

    @abstractmethod
    def predict(
        self, experiment: Experiment, columns: Array, start: Array | None = None, steps: int = 1
    ) -> Prediction:
        """Predict `columns` (N, ny, C) from their own entries at least `steps` old, under this Σ.

        Entries where `experiment.y` is NaN are not used. With steps = 1 this is (I − L⁻¹) columns.
        """

    @abstractmethod
    def innovations(
        self, experiment: Experiment, start: Array | None, by_state: bool, sequential: bool
    ) -> tuple[Jet, Jet]:
        """e and its variance λ, entry by entry; any finite value where y is missing.

        If `sequential`, each channel is also conditioned on the earlier channels of its sample.
        """

    @abstractmethod
    def covariance(self, experiment: Experiment) -> Array:
        """Dense Σ, samples stacked time by time."""

    def means(self, experiments: Sequence[Experiment]) -> list[Array]:
        """The value of `mean` for each experiment."""
        return [self.mean(experiment).value for experiment in experiments]

    def outputs(
        self, experiment: Experiment, start: Array | None, steps: int
    ) -> tuple[Array, Array]:
        """ŷ (N, ny) from outputs at least `steps` old, and the blocks of Λ."""
        mean = self.mean(experiment, start).value
        predicted, var = self.predict(experiment, (experiment.y - mean)[..., None], start, steps)
        return mean + predicted[..., 0], var

    def one_step(self, experiment: Experiment) -> tuple[Array, Array]:
        """e (N, ny) and the blocks of Λ, from the equilibrium. A missing y counts as μ."""
        residual = experiment.y - self.mean(experiment).value
        predicted, var = self.predict(experiment, residual[..., None])
        return np.nan_to_num(residual) - predicted[..., 0], var

    def whiten(self, experiment: Experiment, columns: Array, start: Array | None = None) -> Array:
        """Λ^(-1/2) L⁻¹ `columns` (N, ny, C), zero where y is missing."""
        seen = ~np.isnan(experiment.y)
        columns = np.where(seen[..., None], columns, 0.0)
        predicted, var = self.predict(experiment, columns, start)
        errors = np.where(seen[..., None], columns - predicted, 0.0)
        var = np.where(seen[:, :, None] & seen[:, None, :], var, np.eye(seen.shape[1]))
        if seen.shape[1] == 1:
            return errors / np.sqrt(var)
        return np.linalg.solve(np.linalg.cholesky(var), errors)

    def rows(
        self,
        experiment: Experiment,
        criterion: Criterion,
        start: Array | None = None,
        by_state: bool = False,
        weight: Weight | None = None,
    ) -> Rows:
        """The residuals of `criterion` and their derivatives. OE-WQPEM needs a `weight`."""
        seen = ~np.isnan(experiment.y)
        if criterion <= Criterion.OE_WQPEM:
            mean = self.mean(experiment, start, by_state)
            r = np.where(seen, experiment.y - mean.value, 0.0)
            J = mean.lanes * (-1.0 if seen.all() else -1.0 * seen[..., None])
            if weight is not None:
                both = weight.point.whiten(experiment, np.dstack([r, J]), weight.start)
                r, J = both[..., 0], both[..., 1:]
            return Rows(float(np.vdot(r, r)), r, J)
        weighted = criterion is Criterion.OL_WQPEM
        e, var = self.innovations(experiment, start, by_state, sequential=weighted)
        if not weighted:
            r = np.where(seen, e.value, 0.0)
            return Rows(float(np.vdot(r, r)), r, e.lanes * seen[..., None])
        lam = np.where(seen, var.value, 1.0)
        scale = seen / np.sqrt(lam)
        r = e.value * scale
        return Rows(
            float(np.vdot(r, r) + np.log(lam).sum()),
            np.hstack([r, (seen - r * r) / np.sqrt(2)]),
            np.hstack([e.lanes * scale[..., None], var.lanes * (scale**2 / np.sqrt(2))[..., None]]),
        )

    def sums(
        self,
        experiment: Experiment,
        criterion: Criterion,
        start: Array | None = None,
        by_state: bool = False,
        weight: Weight | None = None,
        block: int = 0,
    ) -> Sums:
        """`rows`, added up. With `block`, also the scores of each run of that many samples."""
        return self.rows(experiment, criterion, start, by_state, weight).sums(block)

    def stack(
        self,
        experiments: Sequence[Experiment],
        criterion: Criterion,
        starts: Array | None = None,
        weight: Weight | None = None,
        block: int = 0,
        since: Sequence[int] | None = None,
    ) -> Stack:
        """`sums` of each experiment, with lanes for its row of `starts` if there are any.

        An experiment may be the rest of a record that began `since` samples earlier. Its blocks
        then count from there.
        """
        each = [
            self.sums(
                e, criterion, None if starts is None else starts[i], starts is not None,
                weight and weight.of(i), min(block, 1),
            )
            for i, e in enumerate(experiments)
        ]  # fmt: skip
        return Stack.of(each, block, since)
