"""A model given by the user's own μ and Σ."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
from scipy import sparse

from lpem._core.general.ensemble import refusal
from lpem.blocks.block import Code
from lpem.blocks.param import Param
from lpem.data.signals import MAX_CHANNELS, Array, Data, Experiment, as_real, check_count
from lpem.linalg import MAX_ROWS
from lpem.models.general.forms import Banded, Dense
from lpem.models.general.model import (
    GeneralModel,
    GeneralPoint,
    call,
    check_callable,
    seen_entries,
    user_input,
)
from lpem.solve.differences import jacobian

Function = Callable[[Array, dict[str, float]], Any]
_PROBE = 257  # samples; no likely band has just so many rows


class Moments(GeneralModel):
    """A model given by the mean and the covariance of its output.

    Parameters
    ----------
    mean : callable
        `mean(u, p)` returns μ, of shape (N,) or (N, ny). `p` maps names to values.
    cov : callable, optional
        `cov(u, p)` returns Σ for the n = N ny outputs, stacked time by time. Its shape tells its
        form: (n, n) is dense, or banded if it is a SciPy sparse matrix; (b + 1, n) is a band with
        `band[k, j] = Σ[j + k, j]`, as `scipy.linalg.cholesky_banded` takes a lower one; a number
        or the shape of μ is the diagonal; (ny, ny) or (N, ny, ny) gives the diagonal blocks.
        Without it, only OE-QPEM and OE-WQPEM with a given weight can be used.
    params : list of Param
    mean_jac, cov_jac : callable, optional
        They take `(u, p)` and map each name to the derivative of what `mean` or `cov` returns.
        A name that is left out has the derivative zero. Differences are used without them.

    Examples
    --------
    >>> from lpem import Param
    >>> model = Moments(lambda u, p: p["a"] * u, lambda u, p: 1 + u**2, params=[Param("a", 2)])
    >>> model.innovations([1.0, 2.0], [2.5, 3.0])
    (array([ 0.5, -1. ]), array([2., 5.]))
    """

    initial_modes = ("estimate", "zero")
    #: The user's functions, by the names of their arguments.
    functions: dict[str, Function]
    #: The most outputs in one record of the data, of which a fit may first see only parts.
    rows: int = 0

    def __init__(
        self,
        mean: Function,
        cov: Function | None = None,
        params: Sequence[Param] = (),
        *,
        mean_jac: Function | None = None,
        cov_jac: Function | None = None,
    ) -> None:
        optional = {"cov": cov, "mean_jac": mean_jac, "cov_jac": cov_jac}
        given = {"mean": mean} | {name: fn for name, fn in optional.items() if fn is not None}
        if cov is None and cov_jac is not None:
            raise ValueError("cov_jac is given but cov is not")
        functions = {name: check_callable(fn, name) for name, fn in given.items()}
        super().__init__(params, functions=functions, has_covariance=cov is not None)

    def adapted(self, data: Data) -> Self:
        return super().adapted(data)._copy(rows=max(map(len, data)) * (data.ny or 1))

    def arguments_to_save(self) -> dict[str, Any]:
        return {role: Code(fn) for role, fn in self.functions.items()} | {"params": self.terms}

    def at(self, theta: Array, initial: str, directions: Array | None = None) -> MomentsPoint:
        return MomentsPoint(self, theta, directions)

    def realise(
        self, experiment: Experiment, initial: str, rng: np.random.Generator | None
    ) -> Array:
        """Two moments do not fix a distribution; this draws from the Gaussian one."""
        point = self.at(self.theta(), initial)
        if rng is None:
            return point.first(point.theta, experiment, None)
        mean, form = point.both(point.theta, experiment, None)
        return mean + form.colour(rng.standard_normal(mean.size)).reshape(mean.shape)


class MomentsPoint(GeneralPoint):
    """The user's moments at one θ."""

    model: Moments

    def first(self, theta: Array, experiment: Experiment, start: Array | None) -> Array:
        return self._evaluate("mean", theta, experiment, lambda v, name: _mean(v, name, experiment))

    def both(self, theta: Array, experiment: Experiment, start: Array | None) -> tuple[Array, Any]:
        if not self.model.has_covariance:
            raise ValueError(
                "this needs the covariance Σ, but Moments was given no cov; "
                "give one, or use method='oe-qpem' and `mean`"
            )
        if self.model.rows > MAX_ROWS and theta is self.theta:
            self._refuse_dense(experiment.head(_PROBE))
        mean = self.first(theta, experiment, start)
        values = self._evaluate("cov", theta, experiment, lambda v, name: _cov(v, name, mean))
        if theta is not self.theta:
            # A parameter of μ alone needs no new factorisation.
            here = self._moments(experiment, start)[1]
            if np.array_equal(values, here.values):
                return mean, here
        form = Dense if values.shape[1] == len(values) > 1 else Banded
        return mean, form(values, seen_entries(experiment, mean))

    def slopes(
        self, fn: Callable[[Array], Array], x: Array, value: Array, lower: Array, upper: Array
    ) -> Array:
        return jacobian(fn, x, lower, upper, value=value)

    def _refuse_dense(self, head: Experiment) -> None:
        """Find out on a few samples that Σ is dense, before `cov` fills the memory."""
        dense, cov, p = False, self.model.functions["cov"], self.model.arguments(self.theta)
        with suppress(ValueError, IndexError):  # the functions may take only whole records
            n = self.first(self.theta, head, None).size
            value = call(cov, "cov", user_input(head), p)
            dense = len(head) == _PROBE and np.shape(value) == (n, n) and not sparse.issparse(value)
        if dense:
            raise ValueError(
                f"cov returns a dense matrix, which would have {self.model.rows} rows; the limit "
                f"is {MAX_ROWS}. Return a band or a sparse matrix, or split the record"
            )

    def _evaluate(
        self, name: str, theta: Array, experiment: Experiment, convert: Callable[[Any, str], Array]
    ) -> Array:
        """A moment at θ, or its tangent from this point if the user gave the derivatives."""
        functions, jac = self.model.functions, f"{name}_jac"

        def run(name: str, theta: Array) -> Any:
            return call(functions[name], name, user_input(experiment), self.model.arguments(theta))

        def tangent() -> tuple[Array, dict[int, Array]]:
            value, given = convert(run(name, self.theta), name), run(jac, self.theta)
            if not isinstance(given, Mapping):
                raise TypeError(f"{jac} must return a dict from names to derivatives")
            self.model.parameters.check_names(given)
            slopes = {}
            for key, entry in given.items():
                slope = slopes[self.model.parameters.index[key]] = convert(entry, f"{jac}[{key!r}]")
                if slope.shape != value.shape:
                    raise ValueError(f"{jac}[{key!r}] must have the form that {name} returns")
            return value, slopes

        if theta is self.theta or jac not in functions:
            return convert(run(name, theta), name)
        value, slopes = self.kept(experiment, jac, tangent)
        move = theta - self.theta
        return sum((move[i] * slope for i, slope in slopes.items() if move[i]), value)


def _mean(value: Any, name: str, experiment: Experiment) -> Array:
    """What `mean` returned, as a new (N, ny) array."""
    value, (samples, ny) = as_real(value, f"what {name} returns"), experiment.y.shape
    if value.ndim == 0:
        value = np.broadcast_to(value, (samples, ny or 1))
    channels = value.shape[1] if value.ndim == 2 else 1
    fits = channels == ny if ny else 0 < channels <= MAX_CHANNELS
    if value.ndim > 2 or len(value) != samples or not fits:
        wanted = f"({samples}, {ny})" if ny > 1 else f"({samples},)" + " or (N, ny)" * (not ny)
        raise ValueError(f"{name} returned shape {value.shape}; it must be {wanted}")
    return _finite(value.reshape(samples, channels).copy(), name, 1)


def _cov(value: Any, name: str, mean: Array) -> Array:
    """What `cov` returned, as a new (n, n) matrix or a narrower band by rows."""
    (samples, ny), n = mean.shape, mean.size
    if sparse.issparse(value):
        value = _sparse_band(value, name, n)
    value = as_real(value, f"what {name} returns")
    if value.shape == (n, n):
        check_count(n, f"the number of rows that {name} returned", 1, MAX_ROWS)
        rows = value.copy()
    elif value.shape in ((), (ny,), (n,), (samples, ny)) and value.shape != (ny, ny):
        rows = np.empty((n, 1))
        rows.reshape(mean.shape)[:] = value if value.size != n else value.reshape(mean.shape)
    elif value.shape in ((ny, ny), (samples, ny, ny)):
        rows = np.zeros((samples, ny, ny))
        later, earlier = np.tril_indices(ny)
        rows[:, later, later - earlier] = value[..., later, earlier]
        rows = rows.reshape(n, ny)
    elif value.ndim == 2 and len(value) and n == value.shape[1]:
        rows = np.zeros((n, min(len(value), n)))
        for k, diagonal in enumerate(value[:n]):
            rows[k:, k] = diagonal[: n - k]
        if len(value) > n > 1:  # a square array would pass for a dense Σ
            rows = Banded(rows, np.ones(mean.shape, bool)).dense()
    else:
        raise ValueError(
            f"{name} returned shape {value.shape}; it must be ({n}, {n}), a band (b + 1, {n}), "
            "or a diagonal with the shape of the mean"
        )
    return _finite(rows, name, ny)


def _sparse_band(matrix: Any, name: str, n: int) -> Array:
    if matrix.shape != (n, n):
        raise ValueError(f"{name} returned shape {matrix.shape}; a sparse one must be ({n}, {n})")
    lower = sparse.tril(matrix, format="coo")
    lags = lower.row - lower.col
    width = int(lags.max(initial=0)) + 1
    check_count(width * n, f"the size of the band that {name} returned", 1, MAX_ROWS**2)
    if width == n:
        return matrix.toarray()
    return sparse.coo_array((lower.data, (lags, lower.col)), shape=(width, n)).toarray()


def _finite(rows: Array, name: str, per_sample: int) -> Array:
    finite = np.isfinite(rows)
    if not finite.all():
        if rows.shape[0] == rows.shape[1] and name.startswith("cov"):
            finite = ~np.tril(~(finite & finite.T))
        row = int(np.argmin(finite.all(axis=1)))
        raise refusal(name, rows[row], row // per_sample)
    return rows
