"""The uncertainty of an estimate, in the terms of the model that users get."""

from __future__ import annotations

import numpy as np

from lpem.data.signals import generator
from lpem.estimators.estimate import Estimate
from lpem.estimators.scoring import Score, opening
from lpem.inference.covariance import Sandwich, covariance, independent
from lpem.inference.excitation import unexcited
from lpem.inference.uncertainty import Uncertainty
from lpem.models.base import Reported


def uncertainty(estimate: Estimate, reported: Reported) -> Uncertainty:
    """The sandwich, or for a likelihood that is not Gaussian the inverse of its information."""
    with np.errstate(all="ignore"):
        found = covariance(estimate) if estimate.gaussian else _inverse_information(estimate)
        if estimate.gaussian and len(more := unexcited(estimate)):
            found = found._replace(blind=np.concatenate([found.blind, more]))
        return converted(found, reported)


def converted(found: Sandwich, reported: Reported) -> Uncertainty:
    """From the searched coordinates to those of the reported model, where the pins hold."""
    (finite, blind, dof), p = found, reported.model.parameters
    if reported.jacobian is not None:
        J = reported.jacobian()
        finite = J @ finite @ J.T
        if len(blind):  # a free gain cancels, to the precision of J
            sizes = (np.abs(blind) @ np.abs(J.T)).max(axis=0, initial=0.0)
            sizes += sizes == 0
            blind = independent(blind @ J.T / sizes) * sizes
    to_plain = reported.model.plain_values()[1] if np.count_nonzero(p.local) else None
    return Uncertainty(p.names, (finite + finite.T) / 2, blind, np.full(len(p), dof), to_plain)


def _inverse_information(estimate: Estimate) -> Sandwich:
    """With the particle filter's own error added."""
    opened = opening(estimate, inside=False)
    assert opened is not None
    hidden, data, frame, theta = opened
    particles = estimate.options.particles if estimate.method == "one-step-ml" else None
    score = Score.at(theta, hidden, data, frame, particles, generator(0, "information"))
    inverse = score.inverse + score.inverse @ score.noise @ score.inverse
    return Sandwich(frame.basis @ inverse @ frame.basis.T, frame.blind, np.inf)
