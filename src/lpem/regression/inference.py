"""The uncertainty, residual tests and information criteria of a fit by `nls`.

`rows` is [J r] at the estimate: the weighted errors r = fn − y beside their derivatives.
"""

from __future__ import annotations

import math

import numpy as np

from lpem.data.signals import Array
from lpem.inference.criteria import InformationCriteria, from_deviance
from lpem.inference.residuals import EXACT, MAX_SAMPLES, Residuals
from lpem.inference.scores import score_covariance
from lpem.inference.uncertainty import Uncertainty
from lpem.models.curve.model import Regression
from lpem.solve.rank import invert

COVARIANCES = ("textbook", "sandwich", "hac")


def uncertainty(problem: Regression, rows: Array, R: Array, kind: str) -> Uncertainty:
    """The error of θ is H⁻¹ Jᵀ r, with H = RᵀR. Without a penalty, H⁻¹ JᵀJ H⁻¹ = (JᵀJ)⁻¹."""
    names, r = problem.curve.parameters.names, rows[:, -1]
    root, blind = invert(R)
    dof = problem.samples - root.shape[1]
    if not dof:  # an interpolation says nothing about the noise
        return Uncertainty(names, np.zeros(R.shape), np.eye(len(R)), np.ones(len(R)))
    if kind == "textbook" and not len(problem.penalty):
        return Uncertainty(names, root @ root.T * (r @ r / dof), blind, np.full(len(R), float(dof)))
    J, ny, dofs = rows[:, :-1] @ root, problem.y.shape[1], float(dof)
    if kind == "textbook":
        Q = J.T @ J * (r @ r / problem.samples)
    elif kind == "sandwich":  # the outputs of one sample may be correlated with each other
        terms = (J * r[:, None]).reshape(len(problem.y), ny, -1).sum(axis=1)
        squares = (terms * terms).sum(axis=1)
        Q, dofs = terms.T @ terms, min(3 * squares.sum() ** 2 / (squares.dot(squares) or 1.0), dof)
    else:
        series = np.column_stack([r, J]).reshape(len(problem.y), ny, -1).transpose(1, 2, 0).copy()
        Q, dofs, _ = score_covariance([[(0, one) for one in series]], J.shape[1], len(problem.y))
    return Uncertainty(
        names, root @ Q @ root.T * (problem.samples / dof), blind, np.full(len(R), dofs)
    )


def normalised(problem: Regression, rows: Array, fitted: Array) -> Residuals:
    """The weighted errors over their standard deviation, in the order of the samples.

    The one driver is x if that is one number a sample, and else the sample's index.
    """
    shape, head = problem.y.shape, slice(MAX_SAMPLES)
    norm = float(np.linalg.norm(rows[:, -1]))
    scale = -math.sqrt(problem.samples) / (norm or 1.0)
    scaled = rows.reshape(*shape, -1)[head] * scale
    x = problem.x
    if not (isinstance(x, np.ndarray) and x.dtype == float and x.size == len(problem.y)):
        x = np.arange(len(problem.y), dtype=float)
    means, empty = [fitted.reshape(shape)[head].copy()], np.empty((len(scaled), 0))
    return Residuals(
        errors=[scaled[..., -1]],
        outputs=[problem.y[head].copy()],
        means=means,
        predictions=means,
        seen=[problem.seen.reshape(shape)[head].astype(float)],
        gradients=[scaled[..., :-1]],
        variance_gradients=[scaled[..., :0]],
        inputs=[empty],
        drivers=[x.reshape(-1, 1)[head].copy()],
        persistence=0.0,
        exact=norm <= EXACT * problem.signal,
    )


def information_criteria(problem: Regression, cost: float) -> InformationCriteria:
    """For Gaussian weighted errors of one variance, among fits with the same weights."""
    n = problem.samples
    deviance = n * (1 + math.log(2 * math.pi * max(cost, np.finfo(float).tiny)))
    return from_deviance(deviance, len(problem.curve.parameters) + 1, n)
