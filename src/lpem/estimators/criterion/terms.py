"""One evaluation of a criterion: a pass over each experiment, and the sum of their terms."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators.criterion.compression import Factor, Preconditioner, factor
from lpem.estimators.criterion.pieces import Replicas
from lpem.estimators.criterion.states import (
    WIDTH,
    Shares,
    States,
    anchored,
    as_simulated,
    eliminated,
    heads,
    settle,
)
from lpem.estimators.criterion.weights import Errors, Index
from lpem.estimators.solving.solver import Linearisation
from lpem.models.base import Model
from lpem.models.point import Criterion, Point, Stack
from lpem.parallel import Group, Workers
from lpem.signals import Array, Data


class Total(NamedTuple):
    """One evaluation. `at.R` and `scores` are over its basis, and `shares` over its `frame`."""

    at: Linearisation
    pivot: float
    scores: Array | None
    shares: Shares | None
    frame: Preconditioner | None


class Terms:
    """The experiments' terms of a criterion, added up in a fixed order.

    `penalty` is an A that adds ‖A θ‖².
    """

    #: Whether the value is that of the given start states, and so never too low.
    monotone = True
    #: In noise variances: to what a start state is settled, and what all may have left to gain.
    tolerance, slack = 1e-5, 1e-3
    #: In noise variances: how much the value depends on where the states stopped, and what a mode
    #: can gain by absorbing noise through them.
    roughness, lure = 0.0, 0.0

    def __init__(
        self, data: Data, initial: str, errors: Errors, penalty: Array | None, workers: Workers
    ) -> None:
        self.initial, self.errors, self.penalty, self.workers = initial, errors, penalty, workers
        self.data = data
        self.experiments: Group = data.experiments
        #: The number of output values that the sum counts.
        self.samples = data.observed
        self.likelihood = errors.criterion is Criterion.OL_WQPEM

    def unit(self, value: float) -> float:
        """One noise variance, for a sum of this value."""
        return 1.0 if self.likelihood else value / self.samples

    def anchored(self, point: Point, warm: Array | None, rough: bool) -> States:
        """Start states and their prior. `rough` ones are for passes that will step them on."""
        if isinstance(self.data, Replicas):
            return as_simulated(point, self.errors, self.data, self.data.copies)
        tolerance = 1e-3 if rough else self.tolerance
        return anchored(point, self.errors, self.experiments, warm, tolerance=tolerance)

    def strained(self, states: States, value: float) -> bool:
        """Whether the prior weighs so much that it may no longer suit θ."""
        return bool(states.prior.sum() > 10 * states.z.size * self.unit(value) / WIDTH**2)

    def prior(self, states: States, shares: Shares) -> float:
        """The part of the value that is the states' prior."""
        return float(states.at(shares.z).prior.sum())

    def pending(self, shares: Shares) -> Array:
        """For each experiment, by how much the value could move once its state has settled."""
        return shares.gain

    def unsettled(self, total: Total) -> float:
        """All that is `pending` in an evaluation."""
        return 0.0 if total.shares is None else float(np.add.reduce(self.pending(total.shares)))

    def total(
        self,
        model: Model,
        theta: Array,
        basis: Array,
        frame: Preconditioner | None,
        states: States | None,
        *,
        settled: bool = False,
        block: int = 0,
        known: Shares | None = None,
    ) -> Total:
        """One pass, with derivatives along `basis` as `frame` mixes it.

        `settled` searches for the best states first. Given the `known` shares of this θ and frame,
        it passes only over the experiments with much pending.
        """
        lanes = basis if frame is None else basis @ frame.T
        job = _Pass(model, theta, self.initial, self.errors, lanes if lanes.size else None)
        if states is None:
            numbers, shares = np.arange(len(self.experiments)), None
            each, scores = Stack.joined(
                self._over(lambda part: partial(job.stack, numbers[part], block), self.experiments)
            )
        else:
            shares = self._shares(job, states, settled * self.tolerance, block, known)
            each, scores = shares.sums, shares.scores
        penalty = None
        if self.penalty is not None:
            rows = self.penalty @ np.column_stack([np.nan_to_num(theta), lanes])
            penalty = rows.T @ rows
        value, (z, R, pivot) = self._summed(each, shares, penalty)
        if frame is not None:
            R = R @ frame.U
            if frame.blurs(R):
                return self.total(model, theta, basis, None, states, settled=settled, block=block)
        if scores is not None:
            scores = self._by_block(scores if frame is None else scores @ frame.U, block)
        return Total(Linearisation(value, z, R), pivot, scores, shares, frame)

    def _summed(
        self, each: Array, shares: Shares | None, penalty: Array | None
    ) -> tuple[float, Factor]:
        sums = each[0] if len(each) == 1 else np.add.reduce(each)
        sums = finite(sums if penalty is None else sums + penalty)
        pending = 0.0 if shares is None else sum(shares.gain.tolist())
        return float(sums[0, 0]) + pending, factor(sums[0, 1:], sums[1:, 1:])

    def _by_block(self, scores: Array, block: int) -> Array:
        return scores

    def _shares(
        self, job: _Pass, states: States, tolerance: float, block: int, known: Shares | None
    ) -> Shares:
        experiments, loose = self.experiments, None
        if known is not None and len(experiments) > 1:
            pending = self.pending(known)
            (loose,) = (pending >= 0.1 * pending.mean()).nonzero()
            states, experiments = states.part(loose), [experiments[i] for i in loose.tolist()]
        if self.workers.in_turn:
            shares = job.shares(states, tolerance, block, experiments)
        else:
            parts = self._over(
                lambda part: partial(job.shares, states.part(part), tolerance, block), experiments
            )
            shares = Shares.joined(parts)
        return shares if known is None or loose is None else known.replaced(loose, shares)

    def _over(self, task: Callable[[slice], Callable[[Group], Any]], experiments: Group) -> Any:
        parts = self.workers.split(experiments)
        return self.workers.over(list(map(task, parts)), [experiments[part] for part in parts])


def finite(sums: Array) -> Array:
    """`sums`, unless they are not finite."""
    if not math.isfinite(np.add.reduce(sums, None)):
        raise Infeasible("the criterion or its derivatives are not finite")
    return sums


class _Pass:
    """One θ and its lanes: all that travels to a worker besides the start states."""

    def __init__(
        self, model: Model, theta: Array, initial: str, errors: Errors, lanes: Array | None
    ) -> None:
        self.model, self.theta, self.initial = model, theta, initial
        self.errors, self.lanes = errors, lanes
        self.point = model.at(theta, initial, lanes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pass, (self.model, self.theta, self.initial, self.errors, self.lanes)

    @cached_property
    def plain(self) -> Point:
        return self.point if self.lanes is None else self.model.at(self.theta, self.initial)

    def stack(self, numbers: Index, block: int, group: Group) -> Stack:
        return self.errors.stack(self.point, numbers, group, None, block)

    def shares(self, states: States, tolerance: float, block: int, group: Group) -> Shares:
        """With a `tolerance`, the states are settled to that first."""
        if tolerance:
            parts = heads(self.plain, self.errors, group)
            states, _ = settle(self.plain, self.errors, parts, states, tolerance=tolerance)
        return eliminated(self.point, self.errors, group, states, block)
