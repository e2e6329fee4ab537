"""From a consistent estimate to the accuracy of maximum likelihood, by a scoring step.

One step is enough on a long record. On a short one the likelihood is far from quadratic, so a step
is shortened until it raises the likelihood, and is repeated while the maximum is still far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from lpem.data.signals import Array, Data, generator
from lpem.errors import Infeasible
from lpem.estimators.estimate import Estimate
from lpem.estimators.scoring import Frame, Score, conclude, gaussian, opening
from lpem.models.likelihood.hidden import Degenerate, Hidden

MAX_STEPS = 30
#: The `Score.distance`, for each parameter, at which steps end: the share that it adds to the
#: squared error.
TOLERANCE = 0.01
_TRIALS = 6


def one_step_ml(start: Estimate) -> None:
    """Step from the finished estimate `start` toward the maximum of the likelihood."""
    options, opened = start.options, opening(start)
    if opened is None:
        gaussian(start)
        return
    hidden, data, frame, theta = opened
    rng, tolerance = generator(options.rng, "one-step-ml"), options.tolerance
    score = Score.at(theta, hidden, data, frame, options.particles, rng)
    # Correlated terms give a rougher information, with which the last steps would be many.
    tolerance = tolerance or TOLERANCE * frame.basis.shape[1] * (10 if hidden.correlated else 1)
    trace, steps = (
        [start.model.parameters.values],
        climb(score, hidden, data, frame, rng, tolerance),
    )
    for score in islice(steps, start.settings.max_iter):
        trace.append(score.theta)
        start.settings.progress.update(f"one-step-ml: step {len(trace) - 1}, at {score.value!r}")
    limited = len(trace) > start.settings.max_iter
    reason = "stopped at the limit of max_iter" if limited else "stopped, as no step gains"
    distance = score.distance(frame)
    # A step that noise hides, or that a kink spoils, is not worth a warning if it is short.
    converged = distance <= tolerance or (not limited and distance <= 0.5)
    conclude(start, score, trace, distance, None if converged else reason)


def climb(
    score: Score,
    hidden: Hidden,
    data: Data,
    frame: Frame,
    rng: np.random.Generator,
    tolerance: float,
) -> Iterator[Score]:
    """Ever higher points, until one is within `tolerance` of the maximum or no step gains."""
    evaluate = partial(
        Score.at, hidden=hidden, data=data, frame=frame, particles=score.particles, rng=rng
    )
    better, length = _step(score, frame, evaluate, 1.0)
    while better is not None:
        yield better
        if better.distance(frame) <= tolerance:
            return
        better, length = _step(better, frame, evaluate, length)


def _step(
    score: Score, frame: Frame, evaluate: Callable[[Array], Score], length: float
) -> tuple[Score | None, float]:
    """A point with a higher likelihood, and the multiple of the next step that should suit."""
    for _ in range(_TRIALS):
        step = frame.newton(score.theta, length * score.gradient, score.inverse)
        with suppress(Infeasible, Degenerate):
            trial = evaluate(frame.moved(score.theta, step))
            before, after = float(score.gradient @ step), float(trial.gradient @ step)
            gain = trial.value - score.value
            if abs(gain) <= 3 * np.hypot(trial.value.error, score.value.error):
                gain = (before + after) / 2  # the slopes are far less noisy than the values
            if gain >= 0:
                secant = before / (before - after) if after < before else np.inf
                return trial, float(np.clip(length * secant, 0.25, max(2 * length, 1.0)))
        length = min(length / 3, 1.0)
    return None, length
