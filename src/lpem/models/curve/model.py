"""A user's function fn(x, p) as a model, and its least-squares problem."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import dgeqrf, dpotrf, dtrtrs

from lpem._core.linear.filtering import filtered
from lpem.blocks.block import Code, Immutable
from lpem.blocks.param import Param, Parameters, as_number
from lpem.blocks.tf import TF
from lpem.data.signals import Array, as_real, as_signal, check_choice
from lpem.errors import Infeasible
from lpem.models.loss import square_root, without_missing
from lpem.models.roles import Roles
from lpem.solve.differences import jacobian
from lpem.solve.solver import Linearisation

MAX_ENTRIES = 10**9  # of the Jacobian: 8 GB
# Cholesky pays from this many rows. With pivots above this share it loses about four digits.
_LONG, _PIVOT = 2000, 1e-2

UserFunction = Callable[[Any, dict[str, float]], Any]


class Curve(Immutable):
    """`fn(x, p)` with values for p, as `nls` returns it. Call it with x for predictions."""

    fn: UserFunction
    parameters: Parameters

    def __init__(self, fn: UserFunction, params: Mapping[str, Any], bounds: Any = None) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function fn(x, p), not {fn!r}")
        if not hasattr(params, "items") or not len(params):
            raise TypeError(f"start must map at least one name to a value, not {params!r}")
        bounds = {} if bounds is None else bounds
        if not isinstance(bounds, Mapping):
            raise TypeError(f"bounds must map names to (low, high), not {bounds!r}")
        params = dict(params.items())
        for name in bounds:
            check_choice(name, "parameter in bounds", params)
        terms = [
            Param(name, as_number(value, f"start[{name!r}]"), bounds.get(name))
            for name, value in params.items()
        ]
        vars(self).update(fn=fn, parameters=Parameters(terms))

    @property
    def roles(self) -> Roles:
        """Every parameter is one of the mean."""
        return Roles.plain(np.zeros(len(self.parameters), dtype=bool))

    @property
    def params(self) -> dict[str, float]:
        """Name → value."""
        return self.parameters.mapping(self.parameters.values)

    def with_params(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> Self:
        """A copy with new values for some parameters."""
        p, values = self.parameters, {**(mapping or {}), **values}
        p.check_names(values)
        bounds = dict(zip(p.names, zip(p.lower, p.upper, strict=True), strict=True))
        return type(self)(self.fn, self.params | values, bounds)

    def arguments_to_save(self) -> dict[str, Any]:
        p = self.parameters
        rows = zip(p.names, zip(p.lower, p.upper, strict=True), strict=True)
        params = [
            Param(name, None, ends if np.isfinite(ends).any() else None) for name, ends in rows
        ]
        return {"fn": Code(self.fn), "params": params}

    @classmethod
    def from_saved(cls, fn: Any, params: list[Param]) -> Self:  # type: ignore[override]
        return cls(fn, {p.name: p.value for p in params}, {p.name: p.bounds for p in params})

    def __call__(self, x: Any) -> Array:
        return self.evaluate(as_regressors(x), self.parameters.values).copy()

    predict = mean = __call__

    def __repr__(self) -> str:
        return f"Curve({getattr(self.fn, '__name__', self.fn)}, {self.params})"

    def evaluate(self, x: Any, theta: Array) -> Array:
        """fn at θ, in an array that its next call may overwrite."""
        # NumPy's scalars give NaN or inf where Python's would raise or turn complex.
        p = dict(zip(self.parameters.names, theta, strict=True))
        return as_real(self.fn(x, p), "the result of fn")

    def derivatives(self, jac: UserFunction, x: Any, theta: Array, shape: tuple[int, ...]) -> Array:
        """The user's `jac` at θ as (values, p), where fn has this `shape`."""
        names = self.parameters.names
        given = jac(x, dict(zip(names, theta, strict=True)))
        if isinstance(given, Mapping):
            if set(given) != set(names):
                raise ValueError(
                    f"jac returned {list(given)}, but the parameters are {list(names)}"
                )
            return np.column_stack([shaped(given[n], shape, f"jac[{n!r}]").ravel() for n in names])
        J, wanted = as_real(given, "the result of jac"), (math.prod(shape), len(names))
        if J.shape not in (wanted, (*shape, len(names))) and (len(names), J.shape) != (1, shape):
            raise ValueError(
                f"jac returned shape {J.shape}; it must be {wanted}, with one column for each "
                "parameter in the order of start, or a mapping from names to columns"
            )
        return J.reshape(wanted)


class _Visit(NamedTuple):
    theta: Array
    value: float
    #: fn in its last row, below the Jacobian's columns and the errors.
    room: Array
    rows: Array


class Regression:
    """‖U L (y − fn)‖² + ‖A θ‖², with weights UᵀU, a prefilter L and a penalty A."""

    def __init__(
        self,
        curve: Curve,
        x: Any,
        y: Any,
        jac: UserFunction | None = None,
        weights: Any = None,
        penalty: Array | None = None,
        prefilter: TF | None = None,
    ) -> None:
        if jac is not None and not callable(jac):
            raise TypeError(f"jac must be a function jac(x, p) or None, not {jac!r}")
        self.curve, self.x, self.jac, self.prefilter = curve, as_regressors(x), jac, prefilter
        self.y, self.shape = as_signal(y, "y", missing=True), np.shape(y)
        p = len(curve.parameters)
        self.penalty = np.empty((0, p)) if penalty is None else penalty
        self.seen = ~np.isnan(self.y.ravel())
        self.root = None if weights is None else self._root(as_real(weights, "weights"))
        self.samples = int(np.count_nonzero(self.seen))
        if self.samples < p:
            raise ValueError(f"start has {p} parameters but y has only {self.samples} samples")
        if self.y.size * p > MAX_ENTRIES:
            raise ValueError(
                f"{self.y.size} samples and {p} parameters would take a Jacobian of "
                f"{8e-9 * self.y.size * p:.3g} GB; the limit is {8e-9 * MAX_ENTRIES:.0f} GB"
            )
        self._steps = np.zeros(p)
        self._best: _Visit | None = None
        self._spare: Array | None = None
        try:
            with np.errstate(all="ignore"):
                first = self._shaped_like_y(curve.evaluate(self.x, curve.parameters.values))
        except KeyError as error:
            names = ", ".join(map(repr, curve.parameters.names))
            raise ValueError(f"fn looked for {error} in vain; start names {names}") from error
        if (bad := self.seen & ~np.isfinite(first)).any():
            raise ValueError(self._undefined(int(bad.argmax()), first))
        #: The norm of what the residuals are differences of.
        self.signal = float(np.linalg.norm(self._weighted(self.y.reshape(-1, 1))))

    def fitted(self, theta: Array) -> Array:
        """fn at θ, flat; NaN where its arithmetic fails."""
        try:
            return self._shaped_like_y(self.curve.evaluate(self.x, theta))
        except (ArithmeticError, ValueError):  # as `math` raises outside its domain
            return np.full(self.y.size, np.nan)

    def linearised(self, theta: Array, *_: Any) -> Linearisation:
        """The criterion near θ, compressed to p rows."""
        room = self._room()
        rows = stacked = self._rows(theta, room)
        if len(self.penalty):
            stacked = np.vstack([rows, np.column_stack([self.penalty, self.penalty @ theta])])
        at = _compressed(stacked)
        if self._best is None or at.value < self._best.value:
            self._spare = None if self._best is None else self._best.room
            self._best = _Visit(theta.copy(), at.value, room, rows)
        return at

    def finish(self, theta: Array) -> tuple[Array, Array]:
        """[J r] of the weighted errors r = fn − y, without the penalty; and fn at θ."""
        if self._best is not None and (self._best.theta == theta).all():
            return self._best.rows, self._best.room[-1]
        room = self._room()
        return self._rows(theta, room), room[-1]

    def _room(self) -> Array:
        """Memory that the best point does not use. To reuse it is much quicker than to get more."""
        if self._spare is None:
            self._spare = np.zeros((len(self.curve.parameters) + 2, self.y.size))
        return self._spare

    def _rows(self, theta: Array, room: Array) -> Array:
        parameters, J, errors, fitted = self.curve.parameters, room[:-2], room[-2], room[-1]
        fitted[:] = self.fitted(theta)
        np.subtract(fitted, self.y.ravel(), out=errors)
        seen = slice(None) if self.samples == len(fitted) else self.seen
        if not math.isfinite(errors[seen].sum()):
            raise Infeasible("fn is not finite")
        if self.jac is not None:
            J[:] = self.curve.derivatives(self.jac, self.x, theta, self.shape).T
        else:
            found = jacobian(
                lambda moved: self.fitted(moved)[seen], theta, parameters.lower, parameters.upper,
                value=fitted[seen], steps=self._steps, out=None if seen is self.seen else J,
            )  # fmt: skip
            if seen is self.seen:
                J[:, seen] = found.T
        return self._weighted(room[:-1].T)

    def value(self, theta: Array) -> float:
        """The criterion alone; inf where it is not defined, or θ is out of bounds."""
        parameters = self.curve.parameters
        if np.count_nonzero((parameters.lower <= theta) & (theta <= parameters.upper)) < len(theta):
            return math.inf
        r = self._weighted((self.fitted(theta) - self.y.ravel())[:, None])
        penalised = self.penalty.dot(theta)
        value = float(np.vdot(r, r) + penalised.dot(penalised))
        return value if math.isfinite(value) else math.inf

    def _shaped_like_y(self, fitted: Array) -> Array:
        return (fitted if fitted.shape == self.shape else shaped(fitted, self.shape, "fn")).ravel()

    def _undefined(self, index: int, fitted: Array) -> str:
        x, sample = self.x, index // self.y.shape[1]
        by_sample = isinstance(x, np.ndarray) and x.dtype == float and x.shape[:1] == (len(self.y),)
        if by_sample and not np.isfinite(x[sample]).all():
            return f"x[{sample}] is {x[sample]}; to leave that sample out, make y[{sample}] NaN"
        return (
            f"fn is {fitted[index]} at sample {sample} with the start values; "
            "it must be finite there"
        )

    def _weighted(self, rows: Array) -> Array:
        if self.samples < len(rows):
            rows = np.where(self.seen[:, None], rows, 0.0)
        if self.prefilter is not None:
            by_time = rows.reshape(len(self.y), -1)
            rows = filtered(self.prefilter.num, self.prefilter.den, by_time)
            rows = rows.reshape(self.y.size, -1) * self.seen[:, None]
        if self.root is None:
            return rows
        return self.root @ rows if self.root.ndim == 2 else self.root[:, None] * rows

    def _root(self, weights: Array) -> Array:
        """U: a vector for a diagonal one. A weight of zero makes its sample a missing one."""
        size = self.y.size
        if weights.shape == (size, size) and size > 1:
            return without_missing(square_root(weights, "weights"), ~self.seen)
        if weights.shape not in ((), self.y.shape, (len(self.y),)):
            raise ValueError(
                f"weights has shape {weights.shape}; give one for each sample, like y's "
                f"{self.shape}, or a {size} × {size} matrix"
            )
        weights = np.broadcast_to(weights.T, self.y.T.shape).T.ravel()
        bad = np.flatnonzero(self.seen & ~(np.isfinite(weights) & (weights >= 0)))
        if len(bad):
            raise ValueError(
                f"weights[{bad[0] // self.y.shape[1]}] is {weights[bad[0]]}; a weight is the "
                "inverse of a variance, so it must be finite and not negative"
            )
        self.seen &= weights > 0
        return np.sqrt(np.where(self.seen, weights, 0.0))


def _compressed(rows: Array) -> Linearisation:
    """[J r] in p rows: by Cholesky where that loses few digits, and else by the slower QR."""
    p, value = rows.shape[1] - 1, float(rows[:, -1].dot(rows[:, -1]))
    if len(rows) >= _LONG:
        gram = rows.T @ rows
        R, failed = dpotrf(gram[:p, :p])
        if not failed and (R.diagonal() > _PIVOT * np.sqrt(gram.diagonal()[:p]) + 1e-140).all():
            return Linearisation(value, dtrtrs(R, gram[:p, p], trans=1)[0], R)
    R = np.triu(dgeqrf(rows)[0][:p])
    return Linearisation(value, R[:, p], R[:, :p])


@dataclass(frozen=True)
class JacobianCheck:
    """How a Jacobian differs from numerical derivatives. It is true if they agree.

    `errors` maps each name to the largest difference in its column, relative to the column's
    largest entry, and `samples` to the row where that is.
    """

    errors: dict[str, float]
    samples: dict[str, int]
    tolerance: float

    @property
    def wrong(self) -> list[str]:
        """The parameters whose columns differ by more than `tolerance`."""
        return [name for name, error in self.errors.items() if not error <= self.tolerance]

    def __bool__(self) -> bool:
        return not self.wrong

    def __repr__(self) -> str:
        if self:
            return f"jac agrees with differences of fn, to {max(self.errors.values()):.1g}"
        found = (f"{n} by {self.errors[n]:.2g} at row {self.samples[n]}" for n in self.wrong)
        return f"jac differs from differences of fn: {', '.join(found)}"


def check_jacobian(
    fn: UserFunction,
    jac: UserFunction,
    x: Any,
    params: Mapping[str, float],
    *,
    bounds: Mapping[str, Any] | None = None,
    tolerance: float = 1e-6,
) -> JacobianCheck:
    """Compare `jac(x, p)` with numerical derivatives of `fn(x, p)` at `params`.

    Examples
    --------
    >>> def line(x, p):
    ...     return p["a"] + p["b"] * x
    >>> check_jacobian(line, lambda x, p: {"a": 1, "b": -x}, [1, 2, 3], {"a": 0, "b": 1})
    jac differs from differences of fn: b by 2 at row 2
    """
    curve, x = Curve(fn, params, bounds), as_regressors(x)
    p = curve.parameters
    value = curve.evaluate(x, p.values).copy()
    given = curve.derivatives(jac, x, p.values, value.shape)
    found = jacobian(lambda theta: curve.evaluate(x, theta).ravel(), p.values, p.lower, p.upper)
    gaps = np.abs(given - found)
    size = np.maximum(np.abs(given), np.abs(found)).max(axis=0)
    with np.errstate(invalid="ignore"):
        errors = gaps.max(axis=0) / np.where(size > 0, size, 1.0)
    samples = dict(zip(p.names, gaps.argmax(axis=0).tolist(), strict=True))
    return JacobianCheck(p.mapping(errors), samples, as_number(tolerance, "tolerance"))


def as_regressors(x: Any) -> Any:
    """Numbers in a list, array or Series as float64. Anything else reaches fn as it is."""
    if not (isinstance(x, list | range) or hasattr(x, "dtype")):
        return x
    try:
        array = as_real(x, "x")
    except TypeError:
        return x
    view = array.view()
    view.flags.writeable = False  # fn is called many times with the same x
    return view


def shaped(values: Any, shape: tuple[int, ...], what: str) -> Array:
    """What the function `what` returned, if it is one number or has `shape` but for unit axes."""
    array = as_real(values, f"the result of {what}")
    if array.ndim == 0:
        return np.broadcast_to(array, shape)
    if array.shape != shape and [n for n in array.shape if n > 1] != [n for n in shape if n > 1]:
        raise ValueError(f"{what} returned shape {array.shape} but y has shape {shape}")
    return array
