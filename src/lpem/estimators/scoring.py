"""The score and information of the likelihood, and Newton steps within the bounds."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from lpem.estimators.estimate import Estimate, Stage
from lpem.estimators.influence import column_scale, invert
from lpem.estimators.roles import process_variances, with_theta
from lpem.estimators.solver import Linearisation, Solution
from lpem.models import gauge
from lpem.models.hidden import Degenerate, Hidden
from lpem.models.likelihood import MAX_PARTICLES, LogLikelihood, run_filter
from lpem.models.point import Criterion
from lpem.signals import Array, Data

_STEP = 1e-5  # between lanes, in standard errors
_APPROACH = 0.8  # the share of the way to a bound that one step may go
#: The Monte Carlo variance of an estimate, over the variance that the data leave it: more
#: particles are taken above the first, and above the second the estimate is refused.
_NOISY, _USELESS = 0.25, 1.0


class Frame(NamedTuple):
    """Coordinates φ for the changes θ + `basis` φ, each about one standard error long."""

    basis: Array
    lower: Array
    upper: Array
    #: Rows: changes of θ that the first two moments cannot tell. They have no consistent start,
    #: so they are left alone and reported as unidentified.
    blind: Array

    @classmethod
    def of(cls, estimate: Estimate) -> Frame:
        """From OL-WQPEM's information at the estimate, without the directions that are pinned."""
        model = estimate.model
        R = estimate.objective(Criterion.OL_WQPEM)(estimate.theta).R
        pins = gauge.null_directions(model, estimate.data, estimate.initial)[1]
        pins = pins / np.linalg.norm(pins / column_scale(R), axis=1, keepdims=True)
        basis, blind = invert(np.vstack([R, pins]))
        if len(pins):
            basis = basis @ null_space(pins @ basis)
        return cls(basis, model.parameters.lower, model.parameters.upper, blind)

    def hidden(self, estimate: Estimate) -> Hidden | None:
        """The model's hidden signal; None if y is Gaussian or nothing can be estimated."""
        theta = np.where(
            process_variances(estimate.model) & (estimate.theta == 0),
            0.0,
            self.inside(estimate.theta),
        )
        return (
            with_theta(estimate.model, theta).hidden(estimate.initial) if self.basis.size else None
        )

    def inside(self, theta: Array) -> Array:
        """The nearest θ that is clear of the bounds, where a variance would have no density."""
        margin = np.minimum(np.linalg.norm(self.basis, axis=1), self.upper - self.lower) / 4
        k = self.basis.shape[1]
        room = self.lower + margin - theta, self.upper - margin - theta
        return self.moved(theta, self._within(np.zeros(k), np.eye(k), *room))

    def lanes(self, theta: Array) -> Array:
        """θ and a neighbour along each coordinate, (p, 1 + k), all within the bounds."""
        margin = 2 * _STEP * np.abs(self.basis).max(axis=1, initial=0.0)
        theta = np.clip(theta, self.lower + margin, self.upper - margin)
        return theta[:, None] + _STEP * np.hstack([np.zeros((len(theta), 1)), self.basis])

    def slopes(self, values: Array) -> Array:
        """The derivatives by φ of values (rows, 1 + k) taken in `lanes`."""
        return (values[:, 1:] - values[:, :1]) / _STEP

    def newton(self, theta: Array, gradient: Array, inverse: Array) -> Array:
        """The step `inverse` @ `gradient` in φ, bent so as to stop short of the bounds."""
        room = _APPROACH * (self.lower - theta), _APPROACH * (self.upper - theta)
        return self._within(inverse @ gradient, inverse, *room)

    def moved(self, theta: Array, step: Array) -> Array:
        """θ after a step in φ."""
        return np.clip(theta + self.basis @ step, self.lower, self.upper)

    def _within(self, free: Array, inverse: Array, low: Array, high: Array) -> Array:
        """The step `free`, conditioned in turn on each limit of the change in θ that it passes."""
        step, held, targets = free, np.zeros(len(low), bool), np.zeros(len(low))
        unit = np.linalg.norm(self.basis, axis=1)
        for _ in low:
            change = self.basis @ step
            allowed = np.clip(change, low, high)
            crossing = np.flatnonzero((allowed != change) & ~held & (unit > 0))
            if not len(crossing):
                break
            first = crossing[np.argmax(np.abs(allowed - change)[crossing] / unit[crossing])]
            held[first], targets[first] = True, allowed[first]
            rows, wanted = self.basis[held] / unit[held, None], targets[held] / unit[held]
            pull = np.linalg.lstsq(rows @ inverse @ rows.T, wanted - rows @ free, rcond=None)[0]
            step = free + inverse @ rows.T @ pull
        return step


class Score(NamedTuple):
    """The log-likelihood at θ, with derivatives by φ."""

    theta: Array
    value: LogLikelihood
    gradient: Array
    #: The inverse of the information, and the Monte Carlo covariance of `gradient`.
    inverse: Array
    noise: Array
    particles: int

    @classmethod
    def at(
        cls,
        theta: Array,
        hidden: Hidden,
        data: Data,
        frame: Frame,
        particles: int | None,
        rng: np.random.Generator,
    ) -> Score:
        """Filter the data. Unless `particles` is given, more are taken if the score is noisy."""
        run = run_filter(hidden, frame.lanes(theta), data, particles, rng)
        # The scores of log p(y[t] | past) are uncorrelated, so their squares add up to the
        # information, once the share that is Monte Carlo noise is taken out.
        values, axes = np.linalg.eigh(run.changes.T @ run.changes)
        root = axes / np.sqrt(np.maximum(values, 1e-12 * _STEP**2))
        shares, axes = np.linalg.eigh(root.T @ run.excess @ root)
        root = root @ axes / np.sqrt(np.maximum(1 - shares, 0.05))
        noisiest = np.linalg.eigvalsh(root.T @ run.noise @ root).max(initial=0.0)
        if particles is None and noisiest > _NOISY and 8 * run.particles <= MAX_PARTICLES:
            return cls.at(theta, hidden, data, frame, 8 * run.particles, rng)
        if noisiest > _USELESS:
            raise Degenerate(
                f"with {run.particles} particles, the Monte Carlo error of the estimate is "
                f"{noisiest**0.5:.2g} times its standard error. That comes from one noise being "
                "tiny beside the other, and a larger particles= may cure it"
            )
        gradient, inverse = run.changes.sum(axis=0) / _STEP, root @ root.T * _STEP**2
        return cls(theta, run.value, gradient, inverse, run.noise / _STEP**2, run.particles)

    def distance(self, frame: Frame) -> float:
        """The squared Newton step in standard errors, for each coordinate, less any from noise."""
        length = frame.newton(self.theta, self.gradient, self.inverse) @ self.gradient
        return max(float(length - 3 * np.vdot(self.inverse, self.noise)), 0.0) / len(self.gradient)

    def verdict(self, frame: Frame) -> str:
        """In words, the likelihood and how far its maximum is."""
        return (
            f"the log-likelihood is {self.value:.2f}"
            + f" ± {self.value.error:.2g}" * bool(self.value.error)
            + f", and its maximum is about {self.distance(frame) ** 0.5:.2g} standard errors away"
        )


def concluded(
    start: Estimate, score: Score, trace: list[Array], converged: bool, message: str
) -> Estimate:
    """The estimate at `score`, reached from `start` through the values in `trace`."""
    deviance, p = -2 * float(score.value), len(score.theta)
    at = Linearisation(deviance, np.zeros(0), np.zeros((0, p)))
    solution = Solution(score.theta, at, converged, message, len(trace) - 1)
    return replace(
        start,
        model=with_theta(start.model, score.theta),
        starts=None,
        stages=(Stage(Criterion.OL_WQPEM, None, np.eye(p), solution),),
        cost=deviance / start.data.observed - np.log(2 * np.pi),
        trace=np.array(trace),
    )


def gaussian(start: Estimate) -> Estimate:
    """The maximum-likelihood estimate where y is Gaussian, which is OL-WQPEM's."""
    estimate = replace(start, stages=()).refined(Criterion.OL_WQPEM)
    solution = estimate.main.solution
    message = f"{solution.message}; y is Gaussian, so the Kalman filter gave the exact likelihood"
    stage = estimate.main._replace(solution=solution._replace(message=message))
    return replace(estimate, stages=(stage,), trace=np.array([start.theta, estimate.theta]))
