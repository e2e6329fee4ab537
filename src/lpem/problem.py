"""An estimation problem as plain functions of a vector, for optimisers and samplers."""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem.errors import Infeasible
from lpem.estimators import pem
from lpem.estimators.roles import with_theta
from lpem.fitting import prepared
from lpem.models.base import Model
from lpem.models.point import Criterion, Point, Rows
from lpem.signals import Array, as_real, check_choice

_CRITERIA = {criterion.method: criterion for criterion in Criterion}
_HEADROOM = 30.0  # by how much the mean of log λ may fall below its value at the start
MAX_JACOBIAN = 5 * 10**8  # entries: 4 GB


class Problem:
    """Residuals, Jacobian, bounds and start of one criterion.

    The vector x holds the parameters that the criterion contains. Under `initial="estimate"` each
    experiment's start state follows them. Where the moments do not exist, as for an unstable
    filter, `value` is inf and the residuals are large and constant.

    Parameters
    ----------
    model, u, y, initial, weight, regularization, prefilter
        As for `fit`.
    method : {"oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"}

    Attributes
    ----------
    names : tuple of str
        One for each entry of x.
    start : array
        The model's values; where it has none, those from which `fit` would start.
    bounds : (lower, upper)

    Examples
    --------
    >>> from scipy.optimize import least_squares
    >>> from lpem import TF, Noise, Param, Polynomial, Wiener
    >>> G = TF([1], [1, -Param("a", 0.5, bounds=(0, 1))])
    >>> model = Wiener(G, Polynomial([0, 1, 0.1]), w=None, v=Noise(0.01), offset=0)
    >>> u = np.sin(np.arange(500))
    >>> y = model.with_params(a=0.7).simulate(u, rng=0)
    >>> problem = Problem(model, u, y, initial="zero")
    >>> least_squares(problem.residuals, problem.start, problem.jacobian, problem.bounds).x.round(1)
    array([0.7])
    """

    def __init__(
        self,
        model: Model,
        u: Any,
        y: Any,
        *,
        method: str = "oe-qpem",
        initial: str | None = None,
        weight: Any = None,
        regularization: Any = None,
        prefilter: Any = None,
    ) -> None:
        criterion = _CRITERIA[check_choice(method, "method", _CRITERIA)]
        estimate = prepared(
            model, u, y, method=method, initial=initial, weight=weight,
            regularization=regularization, prefilter=prefilter,
        )  # fmt: skip
        estimate, self._basis, weighting = pem.start_of(estimate, criterion)
        self._objective = estimate.objective(criterion, weighting)
        self._theta, self._searched = estimate.theta, self._basis.any(axis=1)
        states = np.array(self._objective.best_starts(self._theta))
        parameters, free = estimate.model.parameters, np.full(states.size, np.inf)
        self._model, self._shape = estimate.model, states.shape
        self.names = (
            *np.compress(self._searched, parameters.names).tolist(),
            *(f"state{i}_of_experiment{e}" for e, i in np.ndindex(states.shape)),
        )
        self.start = np.concatenate([self._theta[self._searched], states.ravel()])
        self.bounds = (
            np.concatenate([parameters.lower[self._searched], -free]),
            np.concatenate([parameters.upper[self._searched], free]),
        )
        self._shift = 0.0
        if self._objective.likelihood:
            log_det = sum(_log_det(rows) for rows in self._rows(self.start, False))
            self._shift = _HEADROOM * self._objective.samples - log_det
        r = self._residuals(self.start)
        self._refused = np.full(len(r), 1e4 * max(np.abs(r).max(), 1e-100))

    def model(self, x: Any) -> Model:
        """The model at x."""
        return with_theta(self._model, self._split(x)[0])

    def residuals(self, x: Any) -> Array:
        """One for each output value, zero where it is missing, then any for the regularisation.

        Their sum of squares is `value`. For OL-WQPEM it is `value` plus a constant, through one
        last entry, √(log det Λ + constant).
        """
        try:
            r = self._residuals(x)
        except Infeasible:
            return self._refused.copy()
        return r if np.isfinite(r).all() else self._refused.copy()

    def jacobian(self, x: Any) -> Array:
        """The exact derivative of `residuals`."""
        shape, p = (len(self._refused), len(self.start)), self._basis.shape[1]
        if shape[0] * shape[1] > MAX_JACOBIAN:
            raise ValueError(
                f"the Jacobian would have shape {shape}, over the limit of {MAX_JACOBIAN} entries; "
                "use `value` and `gradient`"
            )
        each = self._rows(x, True)
        if len(each) == 1 and not self._objective.likelihood and each[0].r.size == shape[0]:
            return each[0].J.reshape(shape)
        J, first, log_det = np.zeros(shape), 0, 0.0
        for index, rows in enumerate(each):
            lanes, columns = rows.J, self._columns(index)
            if self._objective.likelihood:
                lanes, spread = np.split(lanes, 2, axis=1)  # ∂e/√λ and ∂log λ/√2
                lanes = lanes - _errors(rows)[..., None] * spread / np.sqrt(2)
                J[-1, columns] += np.sqrt(2) * spread.sum(axis=(0, 1))
                log_det += _log_det(rows)
            count = lanes.shape[0] * lanes.shape[1]
            J[first : first + count, columns] = lanes.reshape(count, len(columns))
            first += count
        if (penalty := self._objective.penalty) is not None:
            J[first : first + len(penalty), :p] = penalty @ self._basis
        if self._objective.likelihood:
            J[-1] /= 2 * np.sqrt(log_det + self._shift)
        return J

    def value(self, x: Any) -> float:
        """The criterion, summed over samples. OL-WQPEM's is −2 log(Gaussian likelihood) + const."""
        try:
            value = self._sums(x, False)[0]
        except Infeasible:
            return np.inf
        return value if np.isfinite(value) else np.inf

    def gradient(self, x: Any) -> Array:
        """The exact derivative of `value`, in memory that does not grow with the record."""
        return 2 * self._sums(x, True)[1]

    def hessian(self, x: Any) -> Array:
        """The Gauss-Newton approximation of its second derivative; Fisher's for OL-WQPEM."""
        return 2 * self._sums(x, True)[2]

    def _split(self, x: Any) -> tuple[Array, Array | None]:
        x, p = as_real(x, "x"), self._basis.shape[1]
        if x.shape != self.start.shape:
            raise ValueError(f"x has shape {x.shape}; it must be {self.start.shape}")
        theta = self._theta.copy()
        theta[self._searched] = x[:p]
        return theta, x[p:].reshape(self._shape).copy() if self._shape[1] else None

    def _columns(self, index: int) -> np.ndarray:
        p, n = self._basis.shape[1], self._shape[1]
        return np.r_[:p, p + index * n : p + (index + 1) * n]

    def _at(self, x: Any, lanes: bool) -> tuple[Point, Array | None]:
        theta, starts = self._split(x)
        objective, parameters = self._objective, self._model.parameters
        if ((theta < parameters.lower) | (theta > parameters.upper)).any():
            raise Infeasible("x is outside the bounds")
        with np.errstate(all="ignore"):
            point = objective.model.at(theta, objective.initial, self._basis if lanes else None)
        return point, starts

    def _rows(self, x: Any, lanes: bool) -> list[Rows]:
        (point, starts), errors = self._at(x, lanes), self._objective.errors
        with np.errstate(all="ignore"):
            return [
                errors.rows(point, i, e, None if starts is None else starts[i])
                for i, e in enumerate(self._objective.data)
            ]

    def _penalty(self, x: Any) -> tuple[Array, Array]:
        penalty = self._objective.penalty
        penalty = np.empty((0, len(self._theta))) if penalty is None else penalty
        return penalty @ np.nan_to_num(self._split(x)[0]), penalty @ self._basis

    def _residuals(self, x: Any) -> Array:
        each = self._rows(x, False)
        if not self._objective.likelihood:
            return np.concatenate([*(rows.r.ravel() for rows in each), self._penalty(x)[0]])
        last = sum(map(_log_det, each)) + self._shift
        errors = (_errors(rows).ravel() for rows in each)
        return np.concatenate([*errors, self._penalty(x)[0], [last**0.5 if last > 0 else np.nan]])

    def _sums(self, x: Any, lanes: bool) -> tuple[float, Array, Array]:
        point, starts = self._at(x, lanes)
        experiments, errors = self._objective.data.experiments, self._objective.errors
        with np.errstate(all="ignore"):
            each = errors.stack(point, np.arange(len(experiments)), experiments, starts).sums
        (r, J), size = self._penalty(x), len(self.start) * lanes
        gradient, gram = np.zeros(size), np.zeros((size, size))
        if lanes:
            p = J.shape[1]
            gradient[:p], gram[:p, :p] = r @ J, J.T @ J
            for index, sums in enumerate(each):
                columns = self._columns(index)
                gradient[columns] += sums[0, 1:]
                gram[np.ix_(columns, columns)] += sums[1:, 1:]
        return float(r @ r + each[:, 0, 0].sum()), gradient, gram


def _errors(rows: Rows) -> Array:
    """e/√λ: the first half of OL-WQPEM's rows."""
    return rows.r[:, : rows.r.shape[1] // 2]


def _log_det(rows: Rows) -> float:
    return rows.value - float(np.sum(_errors(rows) ** 2))
