"""The score and information of the likelihood, and Newton steps within the bounds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space

from lpem.data.signals import Array, Data
from lpem.estimators.estimate import Estimate
from lpem.models.base import Model
from lpem.models.likelihood.hidden import Degenerate, Hidden
from lpem.models.likelihood.value import LogLikelihood, run_filter
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Stage, bind
from lpem.solve.rank import column_scale, invert
from lpem.solve.solver import Linearisation, Solution

_STEP = 1e-5  # between lanes, in standard errors
_APPROACH = 0.8  # the share of the way to a bound that one step may go
#: The Monte Carlo variance of an estimate, over the variance that the data leave it: more
#: particles are taken above the first, and above the second the estimate is refused.
_NOISY, _USELESS = 0.25, 1.0
#: Limits on the particles that are taken unasked, and on their product with the samples.
_MOST_PARTICLES, _MOST_WORK = 16_384, 2 * 10**7


class Frame(NamedTuple):
    """Coordinates φ for the changes θ + `basis` φ, each about one standard error long."""

    basis: Array
    lower: Array
    upper: Array
    #: Rows: changes of θ that the first two moments cannot tell. They have no consistent start,
    #: so they are left alone and reported as unidentified.
    blind: Array

    @classmethod
    def of(cls, model: Model, data: Data, initial: str) -> Frame:
        """From OL-WQPEM's information at the model's values, without its free gains."""
        p, records = model.parameters, Records.of(model, data, initial, False)
        order = np.flatnonzero(~model.redundant(initial, max(data.lengths)))
        frozen = model.frozen(records.data, initial, True)
        R = bind(frozen, records, Loss(Criterion.OL_WQPEM), order).sharp(p.coordinates[order]).R
        root, lost = invert(R)
        if len(R) > len(order):  # the last rows keep the gains
            root = root @ null_space(R[len(order) :] @ root)
        basis, blind = np.zeros((len(p), root.shape[1])), np.zeros((len(lost), len(p)))
        basis[order], blind[:, order] = root, lost
        return cls(basis, p.lower, p.upper, blind)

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
        adapt: bool = False,
    ) -> Score:
        """Filter the data. Unless `particles` is given, more are taken if the score is noisy."""
        adapt = adapt or particles is None
        run = run_filter(hidden, frame.lanes(theta), data, particles, rng)
        # The scores of log p(y[t] | past) are uncorrelated, so their squares add up to the
        # information, once the share that is Monte Carlo noise is taken out.
        values, axes = np.linalg.eigh(run.squares)
        root = axes / np.sqrt(np.maximum(values, 1e-12 * _STEP**2))
        shares, axes = np.linalg.eigh(root.T @ run.excess @ root)
        root = root @ axes / np.sqrt(np.maximum(1 - shares, 0.05))
        noisiest = np.linalg.eigvalsh(root.T @ run.noise @ root).max(initial=0.0)
        most = min(_MOST_PARTICLES, _MOST_WORK // data.observed)
        curable = noisiest * run.particles / max(most, 1) < 2 * _USELESS
        if adapt and curable and noisiest > _NOISY and 1.5 * run.particles <= most:
            more = min(int(run.particles * 1.5 * noisiest / _NOISY), most)
            return cls.at(theta, hidden, data, frame, more, rng, adapt)
        if noisiest > _USELESS:
            raise Degenerate(
                f"with {run.particles} particles, the Monte Carlo error of the estimate is "
                f"{noisiest**0.5:.2g} times its standard error. That comes from one noise being "
                "small beside the other, and a larger particles= may cure it"
            )
        gradient, inverse = run.changes.sum(axis=0) / _STEP, root @ root.T * _STEP**2
        return cls(theta, run.value, gradient, inverse, run.noise / _STEP**2, run.particles)

    def distance(self, frame: Frame, theta: Array | None = None) -> float:
        """From `theta`, by default this point, to the maximum as seen from here.

        It is the squared length in standard errors, less what Monte Carlo noise explains.
        """
        gap = frame.newton(self.theta, self.gradient, self.inverse)
        if theta is not None:
            unit = column_scale(frame.basis.T)
            change = (self.theta - theta) / unit
            gap = gap + np.linalg.lstsq(frame.basis / unit[:, None], change, rcond=None)[0]
        length = gap @ np.linalg.solve(self.inverse, gap) - 3 * np.vdot(self.inverse, self.noise)
        return max(float(length), 0.0)


class Opening(NamedTuple):
    """What a likelihood method filters, its data and coordinates, and the first θ."""

    hidden: Hidden
    data: Data
    frame: Frame
    theta: Array


def opening(start: Estimate, inside: bool = True) -> Opening | None:
    """None if y is Gaussian at `start`. Unless θ must lie `inside` the bounds, it is as it is."""
    (model, data), initial = start.model.in_plain_terms(start.data), start.initial
    if not model.roles.process_noise:
        return None
    data, theta, frame = (
        data.without_first(model.dead_time(initial)),
        model.theta(),
        Frame.of(model, data, initial),
    )
    room = np.minimum(theta - frame.lower, frame.upper - theta)
    if inside and (room <= 3 * np.linalg.norm(frame.basis, axis=1)).any():
        # A first sample that only v disturbs can be fitted exactly. That draws a weakly known
        # variance to zero, where it looks certain, so the way back is judged without the start.
        later = data.without_first(min(8, min(data.lengths) // 8))
        theta = Frame.of(model, later, initial).inside(theta)
        model = model.with_coordinates(theta)
        frame = Frame.of(model, data, initial)
    hidden = model.hidden(initial) if frame.basis.size else None
    return None if hidden is None else Opening(hidden, data, frame, theta)


def conclude(
    estimate: Estimate, score: Score, trace: list[Array], distance: float, failure: str | None
) -> None:
    """Put the estimate at `score`, which was reached through the values in `trace`."""
    error = f" ± {score.value.error:.2g}" if score.value.error else ""
    message = (
        f"{failure or 'converged'}: the log-likelihood is {score.value:.2f}{error}, and its "
        f"maximum is about {distance**0.5:.2f} standard errors away"
    )
    model, loss = estimate.model.from_plain_terms(score.theta), Loss(Criterion.OL_WQPEM)
    estimate.stages.clear()
    nothing, p = np.zeros(len(score.theta), dtype=bool), len(score.theta)
    estimate.begin([model], loss, lambda _: nothing)  # for the start states
    # Like OL-WQPEM's value, which it equals where y is Gaussian, it leaves out the constant.
    samples = estimate.data.without_first(model.dead_time(estimate.initial)).observed
    at = Linearisation(
        -2 * float(score.value) - samples * np.log(2 * np.pi), np.zeros(0), np.zeros((0, p))
    )
    solution = Solution(at, failure is None, message, len(trace) - 1)
    estimate.stages[:] = [
        ("main", Stage(estimate.model, estimate.records, loss, np.arange(p), solution))
    ]
    estimate.cost, estimate.trace, estimate.gaussian = at.value / samples, np.array(trace), False


def gaussian(estimate: Estimate) -> None:
    """The maximum-likelihood estimate where y is Gaussian, which is OL-WQPEM's."""
    before = estimate.model.parameters.values
    estimate.stages.clear()
    estimate.mean_squares.clear()
    estimate.refine(Loss(Criterion.OL_WQPEM), np.ones(len(before), dtype=bool))
    stage = estimate.main
    message = (
        f"{stage.solution.message}; y is Gaussian, so the Kalman filter gave the exact likelihood"
    )
    estimate.stages[:] = [
        ("main", stage._replace(solution=stage.solution._replace(message=message)))
    ]
    estimate.trace = np.array([before, estimate.model.parameters.values])
