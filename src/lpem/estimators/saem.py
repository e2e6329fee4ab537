"""Stochastic approximation EM on draws from a conditional particle filter: CPF-SAEM.

EM's function is averaged as Q ← (1 − γ) Q + γ log p(x, y; θ), with x the newest draw. No
sufficient statistic is needed, because Q is kept as a quadratic: its curvature H is averaged the
same way, and since the last θ maximised the last Q, the M-step is θ ← θ + γ H⁻¹ ∇ log p(x, y; θ).
That is exact where log p is quadratic in θ, and for a variance on its own.
"""

from __future__ import annotations

from itertools import islice

import numpy as np

from lpem.data.signals import Array, Data, generator
from lpem.errors import Infeasible
from lpem.estimators.estimate import Estimate
from lpem.estimators.one_step import climb
from lpem.estimators.scoring import Frame, Score, conclude, gaussian, opening
from lpem.models.likelihood.hidden import Degenerate, Hidden

PARTICLES = 20
ITERATIONS = 2000
MAX_ITERATIONS = 10**6
#: The `Score.distance` above which the last iterate does not count as the maximum.
TOLERANCE = 1.0
_MAX_DRAWS = 2 * 10**8  # particles × samples that one pass stores
_WARM_UP = 20  # passes that bring the first path near the posterior before θ moves
_LEAST_RENEWAL = 0.02
_HALVINGS = 20


def step_size(iteration: int) -> float:
    """γ for the iteration with this number, from 1."""
    return 0.9 if iteration <= 100 else iteration**-0.7


def cpf_saem(start: Estimate) -> None:
    """Iterate from the finished estimate `start`."""
    options, opened = start.options, opening(start)
    if opened is None:
        gaussian(start)
        return
    hidden, data, frame, theta = opened
    hidden.check_sampler()
    rng = generator(options.rng, "cpf-saem")
    sampler = _Sampler(hidden, data, frame, options.particles or PARTICLES, rng)
    for _ in range(_WARM_UP):
        gradient, curvature = sampler.draw(theta)
    trace, average = [start.model.parameters.values], curvature
    for iteration in range(1, start.settings.max_iter + 1):
        gamma = step_size(iteration)
        average = (1 - gamma) * average + gamma * curvature
        inverse = np.linalg.inv(average + sampler.ridge).astype(float)
        step = frame.newton(theta, gamma * gradient, inverse)
        for halving in range(_HALVINGS):
            trial = frame.moved(theta, step * 0.5**halving)
            try:
                gradient, curvature = sampler.draw(trial)
            except Infeasible:
                continue
            theta = trial
            break
        trace.append(theta)
        start.settings.progress.update(
            f"cpf-saem: iteration {iteration}", iteration / start.settings.max_iter
        )
    score = Score.at(theta, hidden, data, frame, None, rng)
    # Far from the maximum a few samples dominate the information, and make it look near. So the
    # distance is measured at the maximum itself.
    *_, top = score, *islice(climb(score, hidden, data, frame, rng, 0.02), 10)
    distance = top.distance(frame, theta)
    near = distance <= (options.tolerance or TOLERANCE)
    failure = None if near else 'needs more iterations, or method="one-step-ml"'
    conclude(start, score, trace, distance, failure)


class _Sampler:
    """A Markov chain over the hidden paths of all experiments."""

    def __init__(
        self, hidden: Hidden, data: Data, frame: Frame, particles: int, rng: np.random.Generator
    ) -> None:
        if particles * (longest := max(map(len, data))) > _MAX_DRAWS:
            raise ValueError(
                f"particles is {particles} for {longest} samples; the limit of their product is "
                f"{_MAX_DRAWS:.0e}"
            )
        self.hidden, self.data, self.frame, self.particles = hidden, data, frame, particles
        self.rng, self.ridge = rng, 1e-9 * np.eye(frame.basis.shape[1])
        self.paths: list[Array | None] = [None] * len(data)
        #: The share of the paths that recent draws changed.
        self.renewal = 1.0

    def draw(self, theta: Array) -> tuple[Array, Array]:
        """Renew the paths at θ; return the gradient of log p(x, y) and its Fisher curvature."""
        lanes, slopes = self.frame.lanes(theta), self.frame.slopes
        gradient, curvature, renewal = np.zeros(len(self.ridge)), np.zeros_like(self.ridge), 0.0
        for i, experiment in enumerate(self.data):
            old = self.paths[i]
            path, e, precision = self.hidden.draw(lanes, experiment, old, self.particles, self.rng)
            self.paths[i] = path
            renewal += 1.0 if old is None else np.count_nonzero(path != old) / path.size
            # Each row adds (log precision − precision e²)/2.
            root = np.sqrt(precision[:, :1])
            r, J = root[:, 0] * e[:, 0], root * slopes(e)
            K = slopes(precision) / np.where(root > 0, precision[:, :1], 1.0)
            gradient += (1 - r * r) @ K / 2 - r @ J
            curvature += J.T @ J + K.T @ K / 2
        self.renewal += (renewal / len(self.data) - self.renewal) / 10
        if self.renewal < _LEAST_RENEWAL:
            raise Degenerate(
                f"{self.particles} particles degenerate, and a pass renews under "
                f"{_LEAST_RENEWAL:.0%} of the path. That comes from small measurement noise or "
                'many states; try method="one-step-ml", whose particles the observations guide'
            )
        return gradient, curvature
