"""An estimation problem as plain functions of a vector, for optimisers and samplers."""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem import checks
from lpem.data.signals import Array, as_real, check_choice
from lpem.errors import Infeasible
from lpem.estimators import pem
from lpem.estimators.estimate import Estimate, Options
from lpem.estimators.methods import resolved
from lpem.models.base import Model
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import PLAIN, Settings, evaluated, evaluator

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
        model, data, initial = checks.problem(model, u, y, initial)
        penalty = checks.as_penalty(regularization, model)
        weight, prefilter = checks.as_weight(weight, data, initial), checks.as_prefilter(prefilter)
        options = Options(Settings(penalty=penalty), None, weight, prefilter)
        estimate = Estimate(model, data, initial, resolved(method, model, options), options)
        model, loss, self._searched = pem.start_of(estimate, criterion)
        model = model.in_plain_terms(data)[0]
        # The start states are the most probable ones, as in `fit`.
        found = evaluated(model, Records.of(model, data, initial, False), loss)
        self._model, records, self._likelihood = (
            found.model,
            found.records,
            criterion is Criterion.OL_WQPEM,
        )
        self._evaluator = evaluator(self._model, records, loss, PLAIN.workers)
        self._theta, self._data = self._model.parameters.values, records.data
        self._basis = np.eye(len(self._theta))[:, self._searched]
        self._penalty_matrix = np.empty((0, len(self._theta))) if penalty is None else penalty
        states = np.empty((len(data), 0)) if records.starts is None else records.starts
        parameters, free, self._shape = (
            self._model.parameters,
            np.full(states.size, np.inf),
            states.shape,
        )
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
        if self._likelihood:
            self._shift = _HEADROOM * self._data.observed - self._log_det(self.start)
        r = self._residuals(self.start)
        self._refused = np.full(len(r), 1e4 * max(np.abs(r).max(), 1e-100))

    def model(self, x: Any) -> Model:
        """The model at x."""
        return self._model.with_coordinates(self._split(x)[0])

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
        rows, ny = self._rows(x, True), self._data.ny
        J, first, lanes = np.zeros(shape), 0, rows[:, :ny, 1:]
        if self._likelihood:  # the rows are ∂e/√λ and ∂log λ/√2
            lanes = lanes - rows[:, :ny, :1] * rows[:, ny:, 1:] / np.sqrt(2)
        for index, length in enumerate(self._data.lengths):
            own, columns = slice(first, first + length), self._columns(index)
            J[first * ny : own.stop * ny, columns] = lanes[own].reshape(length * ny, len(columns))
            if self._likelihood:
                J[-1, columns] += rows[own, ny:, 1:].sum(axis=(0, 1))
            first += length
        J[first * ny : first * ny + len(self._penalty_matrix), :p] = self._penalty(x)[1]
        if self._likelihood:
            J[-1] /= np.sqrt(2 * (self._log_det(x) + self._shift))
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

    def _at(self, x: Any, lanes: bool) -> tuple[Array, Array, Array | None]:
        """The arguments of the evaluator."""
        (theta, starts), parameters = self._split(x), self._model.parameters
        if ((theta < parameters.lower) | (theta > parameters.upper)).any():
            raise Infeasible("x is outside the bounds")
        directions, (count, n) = self._basis[:, : self._basis.shape[1] * lanes], self._shape
        if starts is None:
            return theta, directions, None
        jets = np.zeros((count, n, 1 + directions.shape[1] + n * lanes))
        jets[..., 0], jets[..., 1 + directions.shape[1] :] = starts, np.eye(n)[:, : n * lanes]
        return theta, directions, jets

    def _rows(self, x: Any, lanes: bool) -> Array:
        """[r J] as (samples, series, 1 + lanes)."""
        with np.errstate(all="ignore"):
            return np.concatenate(
                list(self._evaluator.rows(*self._at(x, lanes))), axis=2
            ).transpose(2, 0, 1)

    def _penalty(self, x: Any) -> tuple[Array, Array]:
        matrix = self._penalty_matrix
        return matrix @ np.nan_to_num(self._split(x)[0]), matrix @ self._basis

    def _log_det(self, x: Any) -> float:
        errors, penalised = self._rows(x, False)[:, : self._data.ny], self._penalty(x)[0]
        return self._sums(x, False)[0] - float(np.sum(errors**2) + penalised @ penalised)

    def _residuals(self, x: Any) -> Array:
        parts = [self._rows(x, False)[:, : self._data.ny].ravel(), self._penalty(x)[0]]
        if self._likelihood:
            last = self._log_det(x) + self._shift
            parts.append(np.array([last**0.5 if last > 0 else np.nan]))
        return np.concatenate(parts)

    def _sums(self, x: Any, lanes: bool) -> tuple[float, Array, Array]:
        with np.errstate(all="ignore"):
            each = self._evaluator.sums(*self._at(x, lanes), None)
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
