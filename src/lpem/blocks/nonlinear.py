"""Static nonlinearities.

A nonlinearity gives its value, its derivatives by its coefficients, and where it bends. Gaussian
smoothing, and with it every estimator, is derived from those.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike

from lpem.blocks.block import Block, Code, as_sequence
from lpem.blocks.homogeneity import rescaled
from lpem.blocks.param import Param
from lpem.blocks.shift import coordinates, is_local, taylor_shift
from lpem.data.signals import Array, as_real, check_count

MAX_DEGREE = 20
MAX_KNOTS = 200


class Nonlinearity(Block, ABC):
    """A static function f(x). In the methods below, `c` holds a value for each term."""

    #: Whether f is analytic, so that `breaks` only mark its scale and hide no kink.
    smooth = False
    #: The degree of the polynomials that follow f between its `breaks`.
    degree = 7
    #: Whether f is straight beyond `breaks` that do not depend on the range asked for.
    straight_beyond = True
    #: Whether f is the polynomial whose coefficients are its terms, which needs no table.
    polynomial = False
    #: The terms in which f is linear.
    linear: slice = slice(0)
    #: Where a polynomial is expanded; `c` then holds its coefficients about there.
    centre = 0.0

    def __call__(self, x: ArrayLike) -> Any:
        return self.evaluate(as_real(x, "x"), self.known_values())

    @abstractmethod
    def evaluate(self, x: Array, c: Array) -> Array:
        """f(x), for x of any shape."""

    @abstractmethod
    def gradient(self, x: Array, c: Array) -> Array:
        """∂f/∂c at the points of a flat x, shape (len(c), len(x))."""

    @abstractmethod
    def breaks(self, c: Array, low: float, high: float) -> Array:
        """Ascending points between which a polynomial follows f, from `low` to `high`.

        Points outside that range do no harm.
        """

    def guesses(self, given: Array, x: Array, y: Array) -> list[Array]:
        """Values to try for a curve through the ascending x and y, where `given` has NaN.

        Any value does for a term in which f is linear. Others may be in the units of x or of y.
        """
        unknown, tried = np.isnan(given), given.copy()
        tried[self.linear] = 0.0
        if not np.isnan(tried).any():
            return [np.where(unknown, 0.0, given)]
        units = np.array([1.0, x.std(), 1 / x.std(), y.std(), y.std() / x.std(), x.mean()])
        rng, shape = np.random.default_rng(0), (min(24 * int(unknown.sum()) ** 2, 200), len(given))
        trials = rng.choice(units, shape) * rng.choice([0.3, 1, 1, 3, -1], shape)
        return list(np.where(unknown, np.vstack([np.ones(len(given)), trials]), given))

    def admits(self, c: Array) -> bool:
        """Whether these values define a function."""
        return True

    def transformed(
        self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float] | None:
        """Write gain·f(x) as g(scale·x + shift) + constant, with g of this family.

        Returns the block that gives g's structure, g's values and the constant, or None if the
        family is not closed under this change.
        """
        return (self, c, 0.0) if (scale, shift, gain) == (1, 0, 1) else None

    def transformed_onto(
        self, like: Self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float] | None:
        """`transformed`, but as nearly as the knots or the centre of `like` allow."""
        return self.transformed(c, scale, shift, gain)

    def lifted(self, c: Array, amount: float) -> Array | None:
        """The values that give f + `amount`, or None if the family has no constant of its own."""
        return None


class Polynomial(Nonlinearity):
    """c0 + c1 x + c2 x² + ..., with coefficients in ascending powers.

    Examples
    --------
    >>> Polynomial([0, 0, 1])([1, 2, 3])
    array([1., 4., 9.])
    """

    smooth, polynomial, straight_beyond, linear = True, True, False, slice(None)

    def __init__(self, coefficients: Any) -> None:
        items = as_sequence(coefficients, "coefficients", MAX_DEGREE + 1)
        super().__init__({f"c{i}": c for i, c in enumerate(items)}, degree=len(items) - 1)

    @classmethod
    def free(cls, degree: int) -> Polynomial:
        """A polynomial with all its coefficients unknown."""
        return cls([None] * (check_count(degree, "degree", 1, MAX_DEGREE) + 1))

    @property
    def coefficients(self) -> Array:
        return self.values

    @property
    def coordinates(self) -> Array:
        return coordinates(self.terms, bool(self.centre))

    def valued(self, values: Mapping[str, float | None], local: Mapping[str, float] = {}) -> Self:
        other = super().valued(values, local)
        return other.about(0.0) if other.centre and not is_local(other.terms) else other

    def arguments_to_save(self) -> dict[str, Any]:
        return {"coefficients": self.terms}

    def about(self, centre: float) -> Self:
        """The block whose local values are about `centre`. It must then be given some."""
        return self._copy(centre=centre)

    def evaluate(self, x: Array, c: Array) -> Array:
        x, total = x - self.centre, np.full(np.shape(x), c[-1])
        for coefficient in c[-2::-1].tolist():
            total *= x
            total += coefficient
        return total

    def gradient(self, x: Array, c: Array) -> Array:
        return np.asarray(polynomial.polyvander(x - self.centre, len(c) - 1).T, dtype=float)

    def breaks(self, c: Array, low: float, high: float) -> Array:
        return np.linspace(low, high, 4 * len(c))

    def transformed(
        self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float]:
        movable = all(isinstance(term, Param) and term.plain for term in self.terms)
        like = self.about(scale * self.centre + shift) if movable else self
        return self.transformed_onto(like, c, scale, shift, gain)

    def transformed_onto(
        self, like: Self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float]:
        values, constant = gain * c / scale ** np.arange(len(c)), 0.0
        if by := like.centre - (scale * self.centre + shift):
            values = taylor_shift(len(c), by) @ values
            constant, values[0] = values[0] - gain * c[0], gain * c[0]
        return like, values, constant

    def lifted(self, c: Array, amount: float) -> Array:
        return np.concatenate([c[:1] + amount, c[1:]])


class Sigmoid(Nonlinearity):
    """L / (1 + exp(−k (x − x0))) − L/2.

    Examples
    --------
    >>> Sigmoid(L=2, k=100, x0=0)([-1, 0, 1])
    array([-1.,  0.,  1.])
    """

    smooth, linear = True, slice(1)
    # In units of 1/k. Steps widen as the tails flatten; beyond 34 they are flat to rounding.
    _HALF = np.concatenate([np.arange(0.5, 5, 0.5), np.arange(5, 12), [12, 14, 16, 19, 23, 28, 34]])
    _BREAKS = np.concatenate([-_HALF[::-1], [0], _HALF])

    def __init__(self, L: Any = None, k: Any = None, x0: Any = None) -> None:
        super().__init__({"L": L, "k": k, "x0": x0})

    L = property(lambda self: float(self.terms[0]))
    k = property(lambda self: float(self.terms[1]))
    x0 = property(lambda self: float(self.terms[2]))

    def evaluate(self, x: Array, c: Array) -> Array:
        y = x - c[2]
        y *= c[1] / 2
        y = np.tanh(y, out=y if y.ndim else None)  # a long signal would spend its time on copies
        y *= c[0] / 2
        return y

    def gradient(self, x: Array, c: Array) -> Array:
        L, k, x0 = c
        tanh = np.tanh(k / 2 * (x - x0))
        slope = L / 4 * (1 - tanh * tanh)
        return np.array([tanh / 2, slope * (x - x0), -k * slope])

    def guesses(self, given: Array, x: Array, y: Array) -> list[Array]:
        middles = x[np.array([1, 2, 3]) * len(x) // 4]
        trials = [(1.0, slope / x.std(), x0) for slope in (1, 3) for x0 in middles]
        return list(np.where(np.isnan(given), trials, given))

    def breaks(self, c: Array, low: float, high: float) -> Array:
        return c[2] + self._BREAKS / max(abs(c[1]), 1e-150)

    def transformed(
        self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float]:
        L, k, x0 = c
        return self, np.array([gain * np.sign(scale) * L, k / abs(scale), scale * x0 + shift]), 0.0


class _Limits(Nonlinearity):
    """A function with unit slope on one side of each of two limits."""

    degree = 1
    #: 1 if f moves with x between the limits, else 0.
    _inside: int

    def __init__(self, low: Any = None, high: Any = None) -> None:
        super().__init__({"low": low, "high": high})

    low = property(lambda self: float(self.terms[0]))
    high = property(lambda self: float(self.terms[1]))

    def check(self) -> None:
        if not self.admits(self.values):
            raise ValueError(f"low is {self.low} and high is {self.high}; low must not be above")

    def admits(self, c: Array) -> bool:
        return not c[0] > c[1]

    def gradient(self, x: Array, c: Array) -> Array:
        return np.array([x < c[0], x > c[1]]) * (2.0 * self._inside - 1)

    def guesses(self, given: Array, x: Array, y: Array) -> list[Array]:
        limits = x[np.array([1, 4, 9, 15, 20, 23]) * len(x) // 24]
        trials = np.where(np.isnan(given), list(combinations(limits, 2)), given)
        return list(np.sort(trials) if np.isnan(given).all() else trials)

    def breaks(self, c: Array, low: float, high: float) -> Array:
        return c

    def transformed(
        self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float] | None:
        if not np.isclose(gain, scale, rtol=1e-12, atol=0):
            return None
        return self, np.sort(scale * c + shift), -shift * self._inside


class Saturation(_Limits):
    """clip(x, low, high).

    Examples
    --------
    >>> Saturation(-1, 2)([-3, 0, 3])
    array([-1.,  0.,  2.])
    """

    _inside = 1

    def evaluate(self, x: Array, c: Array) -> Array:
        return np.clip(x, c[0], c[1])


class DeadZone(_Limits):
    """x − clip(x, low, high).

    Examples
    --------
    >>> DeadZone(-1, 2)([-3, 0, 3])
    array([-2.,  0.,  1.])
    """

    _inside = 0

    def evaluate(self, x: Array, c: Array) -> Array:
        return x - np.clip(x, c[0], c[1])


class Spline(Nonlinearity):
    """The natural cubic spline through (`knots`, `values`), straight beyond the outer knots.

    Examples
    --------
    >>> Spline([0, 1, 2], [0, 1, 2])([0.5, 10]).round(6)
    array([ 0.5, 10. ])
    """

    degree, linear = 3, slice(None)
    #: None until a fit has placed them over the range of the block's input.
    knots: Array | None
    #: Whether the knots were left to the fit, which may then move them along with their input.
    movable: bool = False

    def __init__(self, knots: ArrayLike | None, values: Any) -> None:
        items = as_sequence(values, "values", MAX_KNOTS)
        super().__init__(
            {f"c{i}": c for i, c in enumerate(items)}, knots=None, movable=knots is None
        )
        if knots is not None:
            vars(self).update(vars(self.placed(knots)))

    @classmethod
    def free(cls, knots: int | ArrayLike) -> Spline:
        """A curve of unknown values on that many knots, which a fit places, or on given ones."""
        if np.ndim(knots) == 0:
            return cls(None, [None] * check_count(knots, "knots", 2, MAX_KNOTS))
        return cls(knots, [None] * np.size(knots))

    def arguments_to_save(self) -> dict[str, Any]:
        return {"knots": self.knots, "values": self.terms, "movable": self.movable}

    @classmethod
    def from_saved(cls, knots: Any, values: Any, movable: bool) -> Self:  # type: ignore[override]
        return cls(None, values).placed(knots) if movable else cls(knots, values)

    def placed(self, knots: ArrayLike) -> Self:
        """The same values on these knots."""
        x, n = as_real(knots, "knots").copy(), len(self.terms)
        if x.shape != (n,) or n < 2 or not (np.isfinite(x).all() and (np.diff(x) > 0).all()):
            raise ValueError(f"knots must be ascending and finite, two or more, one a value ({n})")
        x.flags.writeable = False
        other = self._copy(knots=x)
        vars(other).pop("_basis", None)
        return other

    @cached_property
    def _basis(self) -> Any:
        """A scipy PPoly with one column for each knot: f = basis(x) @ values."""
        from scipy.interpolate import CubicSpline

        x = self._placed_knots()
        basis = CubicSpline(x, np.eye(len(x)), bc_type="natural")
        for end, edge in ((x[0], 2 * x[0] - x[1]), (x[-1], 2 * x[-1] - x[-2])):
            line = np.zeros((4, 1, len(x)))
            line[2], line[3] = basis(end, 1), basis(end) + min(edge - end, 0) * basis(end, 1)
            basis.extend(line, np.array([edge]))
        return basis

    def _placed_knots(self) -> Array:
        if self.knots is None:
            raise ValueError("this Spline has no knots yet; fit it, or use Spline(knots, values)")
        return self.knots

    def evaluate(self, x: Array, c: Array) -> Array:
        from scipy.interpolate import PPoly

        return PPoly.construct_fast(self._basis.c @ c, self._basis.x)(x)

    def gradient(self, x: Array, c: Array) -> Array:
        return self._basis(x).T

    def breaks(self, c: Array, low: float, high: float) -> Array:
        return self._placed_knots()

    def transformed(
        self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float]:
        if (scale, shift) == (1, 0):
            return self, gain * c, 0.0
        order = slice(None, None, 1 if scale > 0 else -1)
        return self.placed((scale * self._placed_knots() + shift)[order]), gain * c[order], 0.0

    def transformed_onto(
        self, like: Self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float]:
        return like, gain * (self._basis((like._placed_knots() - shift) / scale) @ c), 0.0

    def lifted(self, c: Array, amount: float) -> Array:
        return c + amount


_NINE, _EIGHTH = np.linspace(0, 1, 9), polynomial.polypow([1, -1], 8)


class Function(Nonlinearity):
    """Any vectorised `fn(x, **values)`. Each keyword is a number, a `Param`, or None to estimate.

    Examples
    --------
    >>> Function(lambda x, a: a * np.abs(x), a=2)([-1, 3])
    array([2., 6.])
    """

    fn: Callable[..., Any]
    straight_beyond = False

    def __init__(self, fn: Callable[..., Any], /, **params: Any) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be a function fn(x, **values), not {fn!r}")
        super().__init__(params, fn=fn)

    def arguments_to_save(self) -> dict[str, Any]:
        return {"fn": Code(self.fn), "params": list(super().arguments_to_save().items())}

    @classmethod
    def from_saved(cls, fn: Any, params: Any) -> Self:  # type: ignore[override]
        return cls(fn, **dict(params))

    def evaluate(self, x: Array, c: Array) -> Array:
        values = dict(zip(self.labels, c.tolist(), strict=True))
        with np.errstate(all="ignore"):  # callers report a NaN where it matters
            y = as_real(self.fn(x.flatten(), **values), "the result of fn")
        if y.shape != (x.size,):
            raise ValueError(f"fn returned shape {y.shape} for x of shape {(x.size,)}")
        return y.reshape(x.shape)

    def gradient(self, x: Array, c: Array) -> Array:
        steps = np.diag(6e-6 * np.where(c == 0, 1.0, np.abs(c)))
        rows = [(self.evaluate(x, c + h) - self.evaluate(x, c - h)) / (2 * h.sum()) for h in steps]
        return np.reshape(rows, (len(c), len(x)))

    def transformed(
        self, c: Array, scale: float, shift: float, gain: float
    ) -> tuple[Self, Array, float] | None:
        free = [k for k, term in enumerate(self.terms) if isinstance(term, Param)]
        if shift != 0 or np.isnan(c).any():
            return None
        values = rescaled(self.evaluate, c, free, scale, gain)
        return None if values is None else (self, values, 0.0)

    def breaks(self, c: Array, low: float, high: float) -> Array:
        # Halve every interval on which f is no polynomial of degree 7, which closes in on kinks
        # and jumps. The test is the eighth difference over nine equal steps.
        edges = np.linspace(low, high, 17)
        found, left, width = [edges], edges[:-1], edges[1] - edges[0]
        size = None
        for _ in range(32):
            y = self.evaluate(left[:, None] + width * _NINE, c)
            size = size or np.ptp(y[np.isfinite(y)]) + 1e-300 if np.isfinite(y).any() else 1.0
            with np.errstate(invalid="ignore"):
                smooth = np.abs(y @ _EIGHTH) <= 1e-9 * size + 1e-12 * np.abs(y).max(axis=1)
            left = left[~smooth & np.isfinite(y).any(axis=1)]
            if not 0 < len(left) <= 512:
                break
            width /= 2
            found.append(left + width)
            left = np.concatenate([left, left + width])
        return np.sort(np.concatenate(found))
