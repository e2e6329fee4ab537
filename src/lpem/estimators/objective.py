"""A criterion over all experiments, as a function of θ alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lpem.blocks.tf import TF
from lpem.errors import Infeasible, NotPositiveDefinite
from lpem.estimators.compression import Preconditioner, factor
from lpem.estimators.roles import noise_only, variances, with_theta
from lpem.estimators.solver import MAX_ITER, TOLERANCE, Linearisation, Solution, Stop, solve
from lpem.estimators.states import WIDTH, Shares, States, anchored, eliminate, heads, joined, settle
from lpem.estimators.subspace import Subspace, across, selection
from lpem.estimators.weights import Errors, MatrixWeight, ModelWeight
from lpem.models import gauge
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.linear import LinearModel
from lpem.models.point import Criterion, Point, Sums
from lpem.parallel import Group, Workers
from lpem.signals import Array, Data

_PATIENCE = 30  # trials between looks at whether the noise filters are invertible
_WALLS = 100  # trials without a covariance, after which its approximation is renewed
_ROUNDS = 8  # solver runs, each with the approximations and the states' prior renewed
_LONG = 10_000  # samples from which a wasted pass costs more than settling the states first
_IN_TURN = Workers()
_NOTHING = np.empty(0)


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

    def sums(self, first: int, block: int, group: Group) -> list[Sums]:
        return [self.errors.sums(self.point, i, e, None, block) for i, e in enumerate(group, first)]

    def shares(self, states: States, settled: bool, block: int, group: Group) -> Shares:
        if settled:
            states, _ = settle(
                self.plain, self.errors, heads(self.plain, self.errors, group), states
            )
        starts = enumerate(zip(group, states.values, strict=True), states.first)
        return eliminate(
            [self.errors.sums(self.point, i, *one, block) for i, one in starts], states
        )


class _Total(NamedTuple):
    """One evaluation. `at.R`, `scores` and `slope` are over the coordinates of the basis."""

    at: Linearisation
    pivot: float
    scores: list[Array]
    z: Array
    slope: Array
    gain: float


class Objective:
    """A criterion summed over experiments in a fixed order, with start states eliminated.

    Parameters
    ----------
    weight : Model, ModelWeight or MatrixWeight, optional
        OE-WQPEM's W.
    basis, origin : array, optional
        `minimise` searches origin + basis φ. By default that is every parameter that the
        criterion contains, from the θ that it is given.
    starts : sequence of arrays, optional
        A guess of each experiment's start state.
    penalty : array, optional
        A, which adds ‖A θ‖² to the criterion.
    """

    def __init__(
        self,
        model: Model,
        data: Data,
        criterion: Criterion,
        initial: str,
        *,
        weight: Model | ModelWeight | MatrixWeight | None = None,
        basis: Array | None = None,
        origin: Array | None = None,
        starts: Sequence[Array] | None = None,
        penalty: Array | None = None,
        prefilter: TF | None = None,
        workers: Workers = _IN_TURN,
    ) -> None:
        if isinstance(weight, Model):
            weight = ModelWeight(weight, initial if initial in weight.initial_modes else "zero")
        data = data.without_first(model.dead_time(initial))
        self.model, self.data, self.criterion, self.initial = model, data, criterion, initial
        self.errors = Errors(criterion, weight, prefilter)
        self.basis, self.origin, self.penalty, self.workers = basis, origin, penalty, workers
        self.samples = data.observed
        self.likelihood = criterion is Criterion.OL_WQPEM
        self._groups = workers.split(data.experiments)
        self._members = [data.experiments[group] for group in self._groups]
        self._warm = np.array(starts) if starts is not None and len(starts[0]) else None
        self._states: States | None = None
        self._ready = False

    @property
    def starts(self) -> list[Array]:
        """Each experiment's start state at the last θ, or after `minimise` at the solution."""
        return list(np.empty((len(self.data), 0)) if self._states is None else self._states.values)

    def __call__(self, theta: Array) -> Linearisation:
        """The criterion near θ, over the columns of `basis` if there is one and else over θ."""
        if self.basis is not None:
            return self._once(theta, self.basis).at
        contained = self._contained()
        value, z, R = self._once(theta, contained).at
        return Linearisation(value, contained @ z, contained @ R @ contained.T)

    def value(self, theta: Array) -> float:
        """The criterion at θ, without derivatives."""
        return self._once(theta, np.empty((len(theta), 0))).at.value

    def scores(self, theta: Array, block: int) -> tuple[Array, list[Array]]:
        """R (p × p), and for each experiment Jᵀr (blocks × p) over runs of `block` samples."""
        contained = self._contained()
        total = self._once(theta, contained, block)
        return contained @ total.at.R @ contained.T, [one @ contained.T for one in total.scores]

    def best_starts(self, theta: Array) -> list[Array]:
        """Each experiment's best start state at θ."""
        with np.errstate(all="ignore"):
            self._prepare(theta)
        return self.starts

    def extras(self, theta: Array) -> float:
        """The part of the value that is not the errors': the penalty and the states' prior."""
        prior = 0.0 if self._states is None else float(self._states.prior.sum())
        if self.penalty is None:
            return prior
        return prior + float(np.sum((self.penalty @ np.nan_to_num(theta)) ** 2))

    def minimise(
        self,
        theta: Array,
        *,
        max_iter: int = MAX_ITER,
        tolerance: float = TOLERANCE,
        solver: str = "auto",
        report: Callable[[float], None] | None = None,
    ) -> Solution:
        """Search from θ. The solution's R is over the directions searched, less any free gain."""
        basis = self._contained() if self.basis is None else self.basis
        if self.origin is not None:
            step = np.linalg.lstsq(basis, np.nan_to_num(theta - self.origin), rcond=None)[0]
            theta = self.origin + basis @ step
        iterations = 0
        with np.errstate(all="ignore"):
            self._prepare(theta)
            for left in range(_ROUNDS, 0, -1):
                space = Subspace(self.model.parameters, theta, self._without_gauge(theta, basis))
                search = _Descent(self, space, left > _ROUNDS // 2)
                solution = solve(
                    search, space.start, space.lower, space.upper, solver=solver, report=report,
                    max_iter=max_iter, spent=iterations, tolerance=tolerance, samples=self.samples,
                    likelihood=self.likelihood, signal=self._signal(),
                    precision=1e-9 + self.model.roughness / self.samples,
                )  # fmt: skip
                theta, iterations = space.theta(solution.theta), iterations + solution.iterations
                if self._states is not None:
                    self._states = self._states._replace(z=search.best.z)
                if iterations >= max_iter:
                    break
                mirrored = self._mirrored(theta) if left > _ROUNDS // 2 else None
                if mirrored is not None:
                    theta = mirrored
                    self._prepare(theta)
                elif not self._renewed(theta, solution.at.value):
                    break
        return solution._replace(theta=theta, iterations=iterations)

    def _contained(self) -> Array:
        if self.criterion <= Criterion.OE_WQPEM:
            return selection(~noise_only(self.model))
        return np.eye(len(self.model.parameters))

    def _frozen(self, theta: Array) -> Model:
        model = self.model
        # A chain's approximations are all in Σ, and without w its one form is exact.
        if isinstance(model, Chain) and (
            self.criterion <= Criterion.OE_WQPEM or (model.form and not model.links.w)
        ):
            return model
        return model.frozen(theta, self.data, self.initial)

    def _prepare(self, theta: Array) -> None:
        if not self._ready:
            self.model, self._ready = self._frozen(theta), True
        if self.initial == "estimate":
            point = self.model.at(theta, self.initial)
            if point.states:
                warm = self._warm if self._states is None else self._states.values
                linear = isinstance(self.model, Chain) and not self.model.links.f
                self._states = anchored(point, self.errors, self.data.experiments, warm, linear)

    def _renewed(self, theta: Array, value: float) -> bool:
        """Suit the approximations and the prior to θ, and say if that calls for another run."""
        model, states = self._frozen(theta), self._states
        changed, self.model = model is not self.model, model
        if states is None:
            return changed
        unit = 1.0 if self.likelihood else value / self.samples
        prior = states.prior.sum()
        if changed or prior > 10 * states.z.size * unit / WIDTH**2:
            self._prepare(theta)
            if changed or self._states.prior.sum() < prior / 2:  # type: ignore[union-attr]
                return True
            self._states = states
        return False

    def _mirrored(self, theta: Array) -> Array | None:
        """The same spectra from invertible noise filters; None if they are that already.

        Outside the unit circle, a zero would have to pass through infinity to change its sign.
        """
        model = self.model
        if self.criterion <= Criterion.OE_WQPEM or not isinstance(model, Chain):
            return None
        if all(H.nb == 1 for noise in model.links.w + model.links.v for H in noise.filters):
            return None
        if model.layout.invertible(theta):
            return None
        mirrored = gauge.reflected(with_theta(model, theta)).parameters.values
        changed = (mirrored != theta) & ~variances(model)
        searched = self.basis is None or self.basis[changed].any(axis=1).all()
        return mirrored if changed.any() and searched else None

    def _without_gauge(self, theta: Array, basis: Array) -> Array:
        """Rounding, or the states' prior, would otherwise draw a search along a free gain."""
        model = self.model
        if isinstance(model, LinearModel):  # its polynomials are monic
            return basis
        if not isinstance(model, Chain) or basis.shape[1] < 2 or basis.sum() != basis.shape[1]:
            return basis
        null = gauge.free_directions(with_theta(model, theta), self.data, self.initial)
        searched = basis.any(axis=1)
        null = null[:, null.any(axis=0) & ~null[~searched].any(axis=0)]
        if not null.size or np.count_nonzero(basis) != basis.shape[1]:
            return basis
        errors = Errors(Criterion.OE_QPEM if self.errors.weight else self.criterion)
        sample = self.data.experiments[0].head(1024)
        gram = errors.sums(model.at(theta, self.initial, basis), 0, sample).gram
        scale = np.sqrt(gram.diagonal())
        bounded = np.isfinite(model.parameters.lower) | np.isfinite(model.parameters.upper)
        movable = (scale > 0) & (bounded @ basis == 0)
        normals = gauge.sections(model, null, basis @ gram @ basis.T) @ basis
        return across(basis, normals, np.where(scale > 0, scale, 1.0), movable)

    def _signal(self) -> float:
        """About ‖y − ȳ‖, where the residuals are in the units of y."""
        if self.likelihood or self.errors.weight is not None or self.errors.prefilter is not None:
            return 0.0
        y = self.data.experiments[0].y
        sample = y[:: len(y) // 64 | 1]
        spread = float((np.fmax.reduce(sample) - np.fmin.reduce(sample)).min()) / 4
        return spread * math.sqrt(self.samples) if spread > 0 else 0.0

    def _once(self, theta: Array, basis: Array, block: int = 0) -> _Total:
        with np.errstate(all="ignore"):
            self._prepare(theta)
            total = self._total(theta, basis, None, self._states, block=block)
            if total.pivot < 1e-3:
                frame = Preconditioner.inverting(total.at.R)
                total = self._total(theta, basis, frame, self._states, block=block)
        return total

    def _total(
        self,
        theta: Array,
        basis: Array,
        frame: Preconditioner | None,
        states: States | None,
        settled: bool = False,
        block: int = 0,
    ) -> _Total:
        lanes = basis if frame is None else basis @ frame.T
        job = _Pass(self.model, theta, self.initial, self.errors, lanes if lanes.size else None)
        groups, z, slope, gain = self._members, _NOTHING, _NOTHING, 0.0
        if states is None:
            tasks = [partial(job.sums, group.start, block) for group in self._groups]
            (value, gradient, gram, first), *rest = chain(*self.workers.over(tasks, groups))
            for one in rest:
                value, gradient, gram = value + one.value, gradient + one.gradient, gram + one.gram
            scores: list[Any] = [first, *(one.scores for one in rest)] if block else []
        else:
            parts = self.workers.over(
                [partial(job.shares, states.part(group), settled, block) for group in self._groups],
                groups,
            )
            values, gradients, grams, scores, z, slope, gains = joined(parts)
            value, gain = sum(values.tolist()), sum(gains.tolist())
            gradient, gram = np.add.reduce(gradients), np.add.reduce(grams)
        if self.penalty is not None:
            r, J = self.penalty @ np.nan_to_num(theta), self.penalty @ lanes
            value, gradient, gram = value + float(r @ r), gradient + r @ J, gram + J.T @ J
        if not math.isfinite(value + np.add.reduce(gram, None)):
            raise Infeasible("the criterion or its derivatives are not finite")
        reduced, R, pivot = factor(gradient, gram)
        if frame is not None:
            R, scores = R @ frame.U, [one @ frame.U for one in scores]
            if frame.blurs(R):
                return self._total(theta, basis, None, states, settled, block)
            if states is not None:
                slope[..., 1:] = slope[..., 1:] @ frame.U
        return _Total(Linearisation(value, reduced, R), pivot, scores, z, slope, gain)


class _Descent:
    """The function that a solver calls. Each evaluation leans on the best one before it."""

    best: _Total

    def __init__(self, objective: Objective, space: Subspace, may_mirror: bool) -> None:
        self.objective, self.space, self.may_mirror = objective, space, may_mirror
        self.walls = self.calls = 0
        self.frame: Preconditioner | None = None
        self.phi: Array | None = None

    def __call__(self, phi: Array) -> Linearisation:
        self.calls += 1
        if self.may_mirror and self.calls % _PATIENCE == 0 and self.phi is not None:
            best = self.space.theta(self.phi)
            if self.objective._mirrored(best) is not None:
                raise Stop(False, "stopped at a noise filter that is not invertible")
        try:
            return self._evaluate(phi)
        except NotPositiveDefinite:
            # A band that θ has outgrown is a wall of our own making.
            self.walls += 1
            if self.walls % _WALLS == 0 and self.phi is not None:
                suited = self.objective._frozen(self.space.theta(self.phi))
                if suited is not self.objective.model:
                    raise Stop(False, "stopped where Σ needs another approximation") from None
            raise

    def _evaluate(self, phi: Array) -> Linearisation:
        objective, states = self.objective, self.objective._states
        evaluate = partial(objective._total, self.space.theta(phi), self.space.basis)
        first = self.phi is None
        if states is None or self.phi is None:
            total = evaluate(self.frame, states)
        else:
            slope = self.best.slope
            z = self.best.z + slope[..., 1:] @ (phi - self.phi)
            long = objective.samples > _LONG * len(objective.data)
            if not long:  # the states' own pending step usually makes a search for them needless
                total = evaluate(self.frame, states._replace(z=z + slope[..., 0]))
            if long or self._unsettled(total):
                total = evaluate(self.frame, states._replace(z=z), True)
        if first or total.at.value < self.best.at.value:
            if total.pivot < 1e-3:
                self.frame = Preconditioner.inverting(total.at.R)
                if first and total.pivot < 1e-6:
                    total = evaluate(self.frame, states)
            self.best, self.phi = total, phi
        return total.at

    def _unsettled(self, total: _Total) -> bool:
        """Whether better states would change the verdict on a trial, or the next step."""
        value, z, _ = total.at
        unit = 1.0 if self.objective.likelihood else value / self.objective.samples
        if value >= self.best.at.value:
            return value - 10 * (total.gain + self.best.gain) < self.best.at.value
        return total.gain > 1e-3 * unit + float(z.dot(z))
