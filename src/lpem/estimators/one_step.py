"""From a consistent estimate to the accuracy of maximum likelihood, by a scoring step.

One step is enough on a long record. On a short one the likelihood is far from quadratic, so a step
is shortened until it raises the likelihood, and is repeated while the maximum is still far.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators.estimate import Estimate
from lpem.estimators.scoring import Frame, Score, concluded, gaussian
from lpem.models.hidden import Degenerate
from lpem.signals import Array, generator

MAX_STEPS = 30
#: The `Score.distance` at which steps end. It is the share that is added to the squared error.
TOLERANCE = 0.01
_TRIALS = 6


def one_step_ml(start: Estimate) -> Estimate:
    """Step from the finished estimate `start` toward the maximum of the likelihood."""
    options, frame = start.options, Frame.of(start)
    hidden = frame.hidden(start)
    if hidden is None:
        return gaussian(start)
    rng, tolerance = generator(options.rng, "one-step-ml"), options.tolerance or TOLERANCE
    evaluate = partial(Score.at, hidden=hidden, data=start.data, frame=frame, rng=rng)
    score = evaluate(frame.inside(start.theta), particles=options.particles)
    evaluate = partial(evaluate, particles=score.particles)
    trace, length, reason = [start.theta], 1.0, "stopped at the limit of max_iter"
    while len(trace) <= options.max_iter:
        options.progress.update(f"one-step-ml: step {len(trace)}, log-likelihood {score.value!r}")
        better, length = _step(score, frame, evaluate, length)
        if better is None:
            reason = "stopped because no step raises the likelihood"
            break
        score = better
        trace.append(score.theta)
        if score.distance(frame) <= tolerance:
            break
    distance = score.distance(frame)
    # A step that noise hides, or that a kink spoils, is not worth a warning if it is short.
    converged = distance <= tolerance or (len(trace) <= options.max_iter and distance <= 0.1)
    message = f"{'converged' if converged else reason}: {score.verdict(frame)}"
    return concluded(start, score, trace, converged, message)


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
