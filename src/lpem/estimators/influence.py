"""How each block of samples moves an estimate, to first order.

A stage that minimises a criterion with score s and Gauss-Newton matrix H = RᵀR over θ + B φ turns
the error δ that it starts from into δ − B (BᵀHB)⁻¹ Bᵀ(s + Hδ). Applied to the score of each block
in turn, that carries every stage of an estimator into one sum, whose covariance is the sandwich.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lpem.signals import Array

if TYPE_CHECKING:
    from lpem.estimators.criterion.objective import Objective

#: A singular value below this, with the columns of R scaled to unit length, counts as zero.
#: Derivatives by differences or from tables are no more accurate than that.
RANK_TOLERANCE = 3e-8
_ROUNDING = 1e-5  # entries of a blind direction below this share of its largest are zero


def column_scale(R: Array) -> Array:
    """The length of each column; 1 for an empty one."""
    length = np.linalg.norm(R, axis=0)
    return np.where(length > 0, length, 1.0)


def invert(R: Array, scale: Array | None = None) -> tuple[Array, Array]:
    """(S, Z): S Sᵀ inverts RᵀR where it can be inverted, and the rows of Z span the rest.

    Z is exactly zero for the parameters that are told. `scale` is the length against which each
    column is judged, by default its own.
    """
    p = R.shape[1]
    scale = column_scale(R) if scale is None else scale
    square = np.linalg.qr(R, mode="r") if len(R) > p else np.vstack([R, np.zeros((p - len(R), p))])
    _, values, axes = np.linalg.svd(square / scale)
    told = values > RANK_TOLERANCE
    root, blind = axes[told].T / values[told], axes[~told]
    # A parameter is involved if the null space, at the tolerance, would dominate its variance.
    share = np.linalg.norm(blind, axis=0)
    involved = (share > 10 * RANK_TOLERANCE * np.linalg.norm(root, axis=1)) | (share > 0.1)
    return root / scale[:, None], blind * involved / scale


class Scores(NamedTuple):
    """A criterion near θ: R of its Gauss-Newton matrix, and Jᵀr by block (blocks × p)."""

    R: Array
    terms: Array

    @classmethod
    def of(cls, objective: Objective, theta: Array, block: int) -> Scores:
        """One pass over the data."""
        return cls(*objective.scores(theta, block))


class Gauge(NamedTuple):
    """Directions (p × k) that change no output, and the gradients (k × p) of what pins them."""

    directions: Array
    pins: Array

    def project(self, basis: Array, scale: Array) -> Array:
        """A basis for the same changes of the outputs as `basis`, that leaves the pins alone."""
        if not len(self.pins) or not basis.size:
            return basis
        length = np.linalg.norm(basis * scale[:, None], axis=0)
        axes, values, _ = np.linalg.svd(
            self.pin(basis.T).T * scale[:, None] / length, full_matrices=False
        )
        rank = min(int((values > 1e-9).sum()), len(basis) - len(self.pins))
        pinned = self.pins[np.count_nonzero(self.pins, axis=1) == 1].any(axis=0)
        return axes[:, :rank] * (~pinned / scale)[:, None]

    def pin(self, rows: Array) -> Array:
        """Slide each row along the free directions until the pins hold."""
        if not len(self.pins):
            return rows
        coupling, excess = self.pins @ self.directions, self.pins @ rows.T
        try:
            amounts = np.linalg.solve(coupling, excess)
        except np.linalg.LinAlgError:  # a pin on something that the fit has driven to zero
            amounts = np.linalg.lstsq(coupling, excess, rcond=None)[0]
        return rows - (self.directions @ amounts).T


class Influence(NamedTuple):
    """The error of an estimate: the sum of `terms`, plus anything along the rows of `blind`."""

    terms: Array  # (blocks, p)
    blind: Array  # (k, p)

    def after(self, R: Array, scores: Array, basis: Array) -> Influence:
        """The error once a stage has searched along `basis`, given its scores (blocks × p)."""
        scale = column_scale(R)
        searched = R @ basis
        root, lost = invert(searched, column_scale(basis * scale[:, None]))
        # Each factor is applied in turn: forming (BᵀHB)⁻¹ would square the condition number.
        step, seen = basis @ root, searched @ root
        terms = self.terms - (scores @ step + self.terms @ R.T @ seen) @ step.T
        size = np.abs(self.blind * scale).max(axis=1, initial=1e-300)
        carried = (self.blind - self.blind @ R.T @ seen @ step.T) * scale / size[:, None]
        fresh = lost @ basis.T * scale
        blind = np.vstack([carried, fresh / np.abs(fresh).max(axis=1, initial=1e-300)[:, None]])
        return Influence(terms, _span(blind) / scale)


def _span(rows: Array) -> Array:
    """Independent rows with the same span, and exact zeros where only rounding was left."""
    _, values, axes = np.linalg.svd(rows * (np.abs(rows) > _ROUNDING), full_matrices=False)
    axes = axes[values > 100 * _ROUNDING]
    return axes * (np.abs(axes) > _ROUNDING)
