"""A model at one θ: its moments, and the residuals of each criterion.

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

from lpem.data.signals import Array, Experiment

#: The share of Gaussian errors within Huber's limit. Dividing by it leaves their variance unbiased.
WITHIN_LIMIT = 0.8214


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


class Weight(NamedTuple):
    """OE-WQPEM's W: Σ⁻¹ of `point` from the state `start`."""

    point: Point
    start: Array | None = None


class Point(ABC):
    """The moments of a model at one θ. Methods raise `Infeasible` where they do not exist.

    `start` is an experiment's start state, of length `states`. None means `equilibrium`.
    A subclass gives `mean`, and for anything but OE-QPEM also `predict`, `innovations` and
    `covariance`. Calls from several threads at once are safe.
    """

    #: Unknown start states in each experiment; 0 unless `initial="estimate"`.
    states: int = 0
    #: First outputs that depend on unknown inputs from before the record. The start state is the
    #: state after them, and does not tell them.
    dead_time: int = 0
    #: Whether μ is linear in the start state and Σ is free of it.
    linear_in_state: bool = False
    theta: Array = np.empty(0)

    @property
    def memory(self) -> int:
        """Samples after which the start state has no effect on the errors."""
        return 2**62

    def equilibrium(self, experiment: Experiment) -> Array:
        """The start state to assume when no output tells it."""
        return np.zeros(self.states)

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

    def start_effects(
        self, experiment: Experiment, start: Array, spread: Array, steps: int
    ) -> tuple[Array, Array, Array]:
        """`outputs`, and between them the whitened y − μ, as jets in z for `start` + `spread` z."""
        mean = self.mean(experiment, start, True)
        jets = np.dstack([mean.value, mean.lanes @ spread])
        errors = -jets
        errors[..., 0] += experiment.y
        predicted, var = self.predict(experiment, errors, start, steps)
        return jets + predicted, self.whiten(experiment, errors, start), var

    def evaluator(self, experiment: Experiment) -> Any:
        """An `Evaluator` of OL-WQPEM for a search of the start state, if it has a fused one."""
        return None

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
        limits: Array | None = None,
    ) -> Rows:
        """The residuals of `criterion` and their derivatives, under Huber's `limits` if given."""
        seen = ~np.isnan(experiment.y)
        if criterion <= Criterion.OE_WQPEM:
            mean = self.mean(experiment, start, by_state)
            r = np.where(seen, experiment.y - mean.value, 0.0)
            J = mean.lanes * (-1.0 if seen.all() else -1.0 * seen[..., None])
            if weight is not None:
                both = weight.point.whiten(experiment, np.dstack([r, J]), weight.start)
                r, J = both[..., 0], both[..., 1:]
            return squared(r, J, limits)
        weighted = criterion is Criterion.OL_WQPEM
        e, var = self.innovations(experiment, start, by_state, sequential=weighted)
        if not weighted:
            return squared(np.where(seen, e.value, 0.0), e.lanes * seen[..., None], limits)
        lam = np.where(seen, var.value, 1.0)
        scale = seen / np.sqrt(lam)
        value, r, J = squared(e.value * scale, e.lanes * scale[..., None], limits)
        return Rows(
            value + float(np.log(lam).sum()),
            np.hstack([r, (seen - r * e.value * scale) / np.sqrt(2)]),
            np.hstack([J, var.lanes * (scale**2 / np.sqrt(2))[..., None]]),
        )


def squared(r: Array, J: Array, limits: Array | None) -> Rows:
    """The rows of Σ r², or of Huber's loss: its gradient, with its mean curvature."""
    if limits is None:
        return Rows(float(np.vdot(r, r)), r, J)
    clipped = r.clip(-limits, limits)
    return Rows(float(np.vdot(clipped, 2 * r - clipped)) / WITHIN_LIMIT, clipped / WITHIN_LIMIT, J)
