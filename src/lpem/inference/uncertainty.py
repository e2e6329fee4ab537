"""How far an estimate can be trusted, as a small object that needs no data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from lpem.blocks.param import as_number
from lpem.data.signals import Array
from lpem.solve.rank import invert


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The covariance of an estimate, and the directions in which the data say nothing."""

    names: tuple[str, ...]
    #: (p, p): the covariance of everything that the data can tell, in the model's coordinates.
    finite: Array
    #: (k, p): each row is a change of the parameters that leaves the criterion as it is.
    blind: Array
    #: (p,): degrees of freedom of each variance, for Student's quantiles.
    dof: Array
    #: The derivative of the parameters by the coordinates; None if they are the same.
    to_plain: Array | None = None

    @classmethod
    def from_information(
        cls, names: Sequence[str], R: Array, variance: float = 1.0, dof: float = np.inf
    ) -> Self:
        """`variance` (RᵀR)⁻¹: for a likelihood, or least squares with independent errors."""
        root, blind = invert(R)
        return cls(tuple(names), variance * root @ root.T, blind, np.full(len(names), float(dof)))

    @property
    def unidentified(self) -> tuple[str, ...]:
        """The parameters that the data cannot tell."""
        return tuple(name for name, lost in zip(self.names, self._lost, strict=True) if lost)

    @property
    def plain_blind(self) -> Array:
        """`blind`, as changes of the parameters."""
        return self.blind if self.to_plain is None else self.blind @ self.to_plain.T

    @property
    def _lost(self) -> Any:
        return self.plain_blind.any(axis=0)

    @property
    def cov(self) -> Array:
        """The covariance, with inf in the rows and columns of unidentified parameters."""
        T = self.to_plain
        finite = self.finite if T is None else T @ self.finite @ T.T
        if not len(self.blind):
            return finite
        return np.where(self._lost[:, None] | self._lost, np.inf, finite)

    @property
    def stderr(self) -> dict[str, float]:
        """Name → standard error."""
        return dict(zip(self.names, np.sqrt(np.abs(self.cov.diagonal())).tolist(), strict=True))

    def conf_int(
        self, theta: Array, level: float = 0.95, lower: Any = -np.inf, upper: Any = np.inf
    ) -> dict[str, tuple[float, float]]:
        """Name → interval around θ, cut at the bounds."""
        half = quantile(level, self.dof) * np.sqrt(np.abs(self.cov.diagonal()))
        low, high = np.maximum(theta - half, lower), np.minimum(theta + half, upper)
        return dict(zip(self.names, zip(low.tolist(), high.tolist(), strict=True), strict=True))

    def propagate(self, gradient: Array) -> Array:
        """Standard errors of quantities with these gradients (..., p) by the coordinates.

        A quantity that no blind direction changes is finite, even if its parameters are not.
        """
        variance = np.einsum("...i,...i->...", gradient @ self.finite, gradient)
        moved = np.abs(gradient @ self.blind.T) > 1e-4 * (np.abs(gradient) @ np.abs(self.blind.T))
        return np.where(moved.any(axis=-1), np.inf, np.sqrt(np.maximum(variance, 0.0)))

    def to_dict(self) -> dict[str, Any]:
        """Finite numbers and lists only, for JSON."""
        return {
            "names": list(self.names),
            "lower_triangle": self.finite[np.tril_indices(len(self.names))].tolist(),
            "blind": self.blind.tolist(),
            "dof": np.minimum(self.dof, 1e15).tolist(),
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        p = len(saved["names"])
        finite = np.empty((p, p))
        rows, columns = np.tril_indices(p)
        finite[rows, columns] = finite[columns, rows] = np.reshape(
            saved["lower_triangle"], len(rows)
        )
        blind = np.array(saved["blind"], dtype=float).reshape(len(saved["blind"]), p)
        return cls(tuple(saved["names"]), finite, blind, np.array(saved["dof"], float).reshape(p))


def quantile(level: float, dof: Any = np.inf) -> Any:
    """The half width, in standard errors, of a two-sided interval at `level`."""
    return special.stdtrit(np.clip(dof, 1, 1e15), (1 + check_level(level)) / 2)


def check_level(level: Any) -> float:
    """Return `level` if it is a probability strictly between 0 and 1."""
    if not 0 < as_number(level, "level") < 1:
        raise ValueError(f"level is {level}; it must be between 0 and 1, such as 0.95 or 0.05")
    return float(level)
