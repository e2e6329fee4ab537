"""A criterion over all experiments, as a function of θ alone."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from lpem.blocks.tf import TF
from lpem.errors import Infeasible, NotPositiveDefinite
from lpem.estimators.criterion import jackknife
from lpem.estimators.criterion.compression import Preconditioner, factor
from lpem.estimators.criterion.descent import Descent
from lpem.estimators.criterion.edges import other_colours
from lpem.estimators.criterion.states import States
from lpem.estimators.criterion.subspace import Subspace, across, selection
from lpem.estimators.criterion.terms import Terms, Total, finite
from lpem.estimators.criterion.weights import Errors, MatrixWeight, ModelWeight
from lpem.estimators.roles import noise_only, variances, with_theta
from lpem.estimators.solving.solver import MAX_ITER, TOLERANCE, Linearisation, Solution, Stop, solve
from lpem.models import gauge
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.ensemble.simulated import SimulatedModel
from lpem.models.linear import LinearModel
from lpem.models.moves import reflected
from lpem.models.point import Criterion
from lpem.parallel import Workers
from lpem.signals import Array, Data

_PATIENCE = 30  # trials between looks at whether the noise filters are invertible
_WALLS = 10  # trials without a covariance, after which its approximation is renewed
_ROUNDS = 8  # solver runs, each with the approximations and the states' prior renewed
_CLEAR = 10.0  # noise variances that chance does not gain
_SAMPLE = 1024
_LONG = 8 * _SAMPLE  # samples from which a look at a sample pays, as it spares a pass
_IN_TURN = Workers()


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
        self.basis, self.origin, self.penalty = basis, origin, penalty
        self._terms = Terms(data, initial, self.errors, penalty, workers)
        if isinstance(model, Chain) and jackknife.pays(model, data, initial):
            self._terms = jackknife.Jackknife(model, data, self.errors, penalty, workers)
        self.samples, self.likelihood = self._terms.samples, self._terms.likelihood
        self._last: Total | None = None
        self._warm = np.array(starts) if starts is not None and len(starts[0]) else None
        self._states: States | None = None
        self._ready = False

    @property
    def starts(self) -> list[Array]:
        """Each experiment's start state at the last θ, or after `minimise` at the solution."""
        count, states = len(self.data), self._states
        return list(np.empty((count, 0)) if states is None else states.values[:count])

    @property
    def lure(self) -> float:
        """The noise variances that a spurious slow pole could gain; no start should chase those."""
        return self._terms.lure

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

    def scores(self, theta: Array, block: int) -> tuple[Array, Array]:
        """R (p × p), and Jᵀr (blocks × p) over each experiment's runs of `block` samples."""
        contained = self._contained()
        if self.criterion is Criterion.OL_QPEM and isinstance(self.model, Chain):
            # e may feel a variance only through rounding, which a preconditioner would blow up.
            effect = self._sampled_gram(theta, contained).diagonal() * theta**2
            idle = variances(self.model) & (theta > 0) & (effect > 0)
            contained = selection(~(idle & (effect < 1e-24 * effect.max())))
        total = self._once(theta, contained, block)
        assert total.scores is not None
        return contained @ total.at.R @ contained.T, total.scores @ contained.T

    def comparable(self) -> Objective:
        """The criterion in the form that sums the same outputs for every model of these data."""
        model = self.model
        if not (isinstance(model, Chain) and jackknife.applies(model, self.data, self.initial)):
            return self
        other, workers = copy.copy(self), self._terms.workers
        terms = jackknife.Jackknife(model, self.data, self.errors, self.penalty, workers, False)
        other._terms, other.samples, other._states = terms, terms.samples, None
        return other

    def best_starts(self, theta: Array) -> list[Array]:
        """Each experiment's best start state at θ."""
        with np.errstate(all="ignore"):
            self._prepare(theta, rough=False)
        return self.starts

    def extras(self, theta: Array) -> float:
        """The part of the last value that is not the errors': the penalty and the states' prior."""
        prior = 0.0
        if self._states is not None and self._last is not None and self._last.shares is not None:
            prior = self._terms.prior(self._states, self._last.shares)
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
            if isinstance(self.model, SimulatedModel) and not self._ready:
                self.model, self._ready = self.model.drafted(theta, self.data, self.initial), True
            self._prepare(theta)
            for left in range(_ROUNDS, 0, -1):
                space = Subspace(self.model.parameters, theta, self._without_gauge(theta, basis))
                descent = Descent(self.model, self._terms, space, self._states)
                search = self._watched(descent, left > _ROUNDS // 2)
                solution = solve(
                    search, space.start, space.lower, space.upper, solver=solver, report=report,
                    max_iter=max_iter, spent=iterations, tolerance=tolerance, samples=self.samples,
                    likelihood=self.likelihood, signal=self._signal(),
                    rough=isinstance(self.model, SimulatedModel),
                    precision=1e-9 + (self.model.roughness + self._terms.roughness) / self.samples,
                )  # fmt: skip
                self._last = best = descent.best
                solution = solution._replace(at=solution.at._replace(value=best.at.value))
                theta, iterations = space.theta(solution.theta), iterations + solution.iterations
                if self._states is not None and best.shares is not None:
                    self._states = self._states.at(best.shares.z)
                if iterations >= max_iter:
                    break
                other = self._mirrored(theta) if left > _ROUNDS // 2 else None
                if other is None and left > _ROUNDS // 2:
                    other = self._recoloured(theta, basis)
                if other is not None:
                    theta = other
                    self._prepare(theta)
                elif not self._renewed(theta, descent.first, solution.at.value):
                    break
        return solution._replace(theta=theta, iterations=iterations)

    def _watched(self, descent: Descent, may_mirror: bool) -> Callable[[Array], Linearisation]:
        """`descent`, stopped where only a change of the model would let it get on."""
        calls = walls = 0

        def search(phi: Array) -> Linearisation:
            nonlocal calls, walls
            calls, best = calls + 1, descent.phi
            due = may_mirror and calls % _PATIENCE == 0
            if due and best is not None and self._mirrored(descent.space.theta(best)) is not None:
                raise Stop(False, "stopped at a noise filter that is not invertible")
            try:
                return descent(phi)
            except NotPositiveDefinite:
                walls += 1  # a band that θ has outgrown is a wall of our own making
                if walls % _WALLS or best is None:
                    raise
                if self._frozen(descent.space.theta(best)) is self.model:
                    raise
                raise Stop(False, "stopped where Σ needs another approximation") from None

        return search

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

    def _prepare(self, theta: Array, rough: bool = True) -> None:
        if not self._ready:
            self.model, self._ready = self._frozen(theta), True
        if self.initial == "estimate":
            point = self.model.at(theta, self.initial)
            if point.states:
                warm = self._warm if self._states is None else np.array(self.starts)
                self._states = self._terms.anchored(point, warm, rough)

    def _renewed(self, theta: Array, before: float, value: float) -> bool:
        """Suit the approximations and the prior to θ, and say if that calls for another run."""
        model, states = self._frozen(theta), self._states
        changed, self.model = model is not self.model, model
        if states is None:
            return changed
        if not self._terms.monotone:  # the jackknife's narrow prior suits only a θ nearby
            changed |= before - value > 0.2 * self._terms.unit(value) * self.samples
        if changed or self._terms.strained(states, value):
            try:
                self._prepare(theta)
            except Infeasible:  # at an edge, where only the states that the search followed serve
                return False
            if changed or self._states.prior.sum() < states.prior.sum() / 2:  # type: ignore[union-attr]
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
        mirrored = reflected(with_theta(model, theta)).parameters.values
        changed = (mirrored != theta) & ~variances(model)
        searched = self.basis is None or self.basis[changed].any(axis=1).all()
        return mirrored if changed.any() and searched else None

    def _recoloured(self, theta: Array, basis: Array) -> Array | None:
        """A colour in which a noise that has vanished would clearly help; None if there is none."""
        best, most = None, _CLEAR
        if self.criterion >= Criterion.OL_QPEM:
            for other, variance in other_colours(self.model, theta, basis):
                with suppress(Infeasible):
                    lane = np.eye(len(theta))[:, [variance]]
                    value, z, R = self._terms.total(self.model, other, lane, None, self._states).at
                    if z @ R[:, 0] < 0 and z @ z > most * (unit := self._terms.unit(value)) > 0:
                        best, most = other, float(z @ z) / unit
        return best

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
        gram = self._sampled_gram(theta, basis)
        scale = np.sqrt(gram.diagonal())
        bounded = np.isfinite(model.parameters.lower) | np.isfinite(model.parameters.upper)
        movable = (scale > 0) & (bounded @ basis == 0)
        normals = gauge.sections(model, null, basis @ gram @ basis.T) @ basis
        return across(basis, normals, np.where(scale > 0, scale, 1.0), movable)

    def _sampled_gram(self, theta: Array, basis: Array) -> Array:
        """The Gram matrix of about `_SAMPLE` samples, without weight and with the states held."""
        first = self.data.experiments[: math.ceil(_SAMPLE / len(self.data.experiments[0]))]
        criterion = Criterion.OE_QPEM if self.errors.weight else self.criterion
        point = self.model.at(theta, self.initial, basis)
        starts = None if self._states is None else self._states.values[: len(first)]
        sums = point.stack([e.head(_SAMPLE) for e in first], criterion, starts).sums
        lanes = slice(1, 1 + basis.shape[1])
        return finite(np.add.reduce(sums)[lanes, lanes])

    def _signal(self) -> float:
        """About ‖y − ȳ‖, where the residuals are in the units of y."""
        if self.likelihood or self.errors.weight is not None or self.errors.prefilter is not None:
            return 0.0
        y = self.data.experiments[0].y
        sample = y[:: len(y) // 64 | 1]
        spread = float((np.fmax.reduce(sample) - np.fmin.reduce(sample)).min()) / 4
        return spread * math.sqrt(self.samples) if spread > 0 else 0.0

    def _once(self, theta: Array, basis: Array, block: int = 0) -> Total:
        terms = self._terms
        with np.errstate(all="ignore"):
            self._prepare(theta, rough=not terms.monotone)
            evaluate = partial(terms.total, self.model, theta, basis, block=block)
            frame = None
            if self.samples >= _LONG and basis.shape[1] > 1 and isinstance(self.model, Chain):
                with suppress(Infeasible):
                    _, R, pivot = factor(np.zeros(basis.shape[1]), self._sampled_gram(theta, basis))
                    frame = Preconditioner.inverting(R) if pivot < 1e-2 else None
            total = evaluate(frame, self._states)
            loose = terms.unsettled(total) > terms.slack * terms.unit(total.at.value)
            loose = loose and not terms.monotone
            if total.pivot < 1e-3 and not (total.frame and total.frame.resolves(total.at.R)):
                total = evaluate(Preconditioner.inverting(total.at.R), self._states, settled=loose)
            elif loose:
                total = evaluate(frame, self._states, settled=True)
        self._last = total
        return total
