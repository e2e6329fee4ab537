"""The covariance of a maximum-likelihood estimate: the inverse of the information."""

from __future__ import annotations

import numpy as np

from lpem.estimators.estimate import Estimate
from lpem.estimators.scoring import Frame, Score
from lpem.inference.uncertainty import Uncertainty
from lpem.signals import generator


def likelihood_uncertainty(estimate: Estimate) -> Uncertainty | None:
    """With the particle filter's own error added. None if y is Gaussian, or the method not ML."""
    if estimate.trace is None:
        return None
    hidden = estimate.model.hidden(estimate.initial)
    if hidden is None:
        return None
    frame = Frame.of(estimate)
    if not frame.basis.size:
        return None
    particles = estimate.options.particles if estimate.method == "one-step-ml" else None
    rng = generator(0, "information")
    score = Score.at(estimate.theta, hidden, estimate.data, frame, particles, rng)
    covariance = score.inverse + score.inverse @ score.noise @ score.inverse
    names = estimate.model.parameters.names
    finite = frame.basis @ covariance @ frame.basis.T
    return Uncertainty(names, finite, frame.blind, np.full(len(names), np.inf))
