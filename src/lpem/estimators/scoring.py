"""The score and information of the likelihood, and Newton steps within the bounds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lpem.models.hidden import Degenerate, Hidden
from lpem.models.likelihood import MAX_PARTICLES, LogLikelihood, run_filter
from lpem.signals import Array, Data

_STEP = 1e-5  # between lanes, in standard errors
#: The Monte Carlo variance of an estimate, over the variance that the data leave it: more
#: particles are taken above the first, and above the second the estimate is refused.
_NOISY, _USELESS = 0.25, 1.0


class Frame(NamedTuple):
    """Coordinates φ for the changes θ + `basis` φ, each about one standard error long."""

    basis: Array
    lower: Array
    upper: Array

    def lanes(self, theta: Array) -> Array:
        """θ and a neighbour along each coordinate, (p, 1 + k), all within the bounds."""
        margin = 2 * _STEP * np.abs(self.basis).max(axis=1, initial=0.0)
        theta = np.clip(theta, self.lower + margin, self.upper - margin)
        return theta[:, None] + _STEP * np.hstack([np.zeros((len(theta), 1)), self.basis])

    def slopes(self, values: Array) -> Array:
        """The derivatives by φ of values (rows, 1 + k) taken in `lanes`."""
        return (values[:, 1:] - values[:, :1]) / _STEP

    def newton(self, theta: Array, gradient: Array, inverse: Array) -> Array:
        """The step `inverse` @ `gradient` in φ, bent along any bounds that it meets."""
        free = step = inverse @ gradient
        held, targets = np.zeros(len(theta), bool), np.zeros(len(theta))
        for _ in theta:
            change = self.basis @ step
            allowed = np.clip(change, self.lower - theta, self.upper - theta)
            crossing = np.flatnonzero((allowed != change) & ~held)
            if not len(crossing):
                break
            first = crossing[np.argmin(allowed[crossing] / change[crossing])]
            held[first], targets[first] = True, allowed[first]
            unit = np.linalg.norm(self.basis[held], axis=1)
            rows = self.basis[held] / unit[:, None]
            pull = np.linalg.lstsq(rows @ inverse @ rows.T, targets[held] / unit - rows @ free)[0]
            step = free + inverse @ rows.T @ pull
        return step

    def moved(self, theta: Array, step: Array) -> Array:
        """θ after a step in φ."""
        return np.clip(theta + self.basis @ step, self.lower, self.upper)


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

    def remaining(self, frame: Frame) -> tuple[Array, float, float]:
        """The Newton step, its squared length in standard errors, and what noise explains of it."""
        step = frame.newton(self.theta, self.gradient, self.inverse)
        return step, float(step @ self.gradient), float(np.vdot(self.inverse, self.noise))
