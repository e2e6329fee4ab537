"""Estimated coefficients, and the vector θ that collects them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from lpem.data.signals import Array, Mask, check_choice


@dataclass(frozen=True, repr=False)
class Param:
    """A coefficient to estimate. One name used twice is one parameter.

    Parameters
    ----------
    name : str
    value : float, optional
        The current value, and the start of a fit. With None the library finds a start.
    bounds : (low, high), optional
        Either may be None.

    Examples
    --------
    >>> theta = Param("theta", 0.5, bounds=(0, 1))
    >>> float(1 - 4 * theta)
    -1.0
    """

    name: str
    value: float | None = None
    bounds: tuple[float, float] | None = None
    _: KW_ONLY
    # The coefficient is shift + gain * value.
    gain: float = 1.0
    shift: float = 0.0
    # Whether the name is a default one, given by the model that holds the block.
    automatic: bool = False
    # The coefficient of the same polynomial about a centre, if a fit left one; see `shift`.
    local: float | None = field(default=None, compare=False)

    __array_ufunc__ = None  # NumPy scalars defer to the operators below

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not (self.name or self.automatic):
            raise TypeError(f"a Param's name must be non-empty text, not {self.name!r}")
        if self.bounds is not None:
            if np.shape(self.bounds) != (2,):
                raise ValueError(f"bounds of {self.name!r} must be (low, high), not {self.bounds}")
            low = -math.inf if self.bounds[0] is None else float(self.bounds[0])
            high = math.inf if self.bounds[1] is None else float(self.bounds[1])
            if not low < high:
                raise ValueError(f"bounds of {self.name!r} are {self.bounds}; low must be < high")
            object.__setattr__(self, "bounds", (low, high))
        if self.value is not None:
            value = as_number(self.value, f"the value of {self.name!r}")
            if self.bounds is not None and not self.bounds[0] <= value <= self.bounds[1]:
                raise ValueError(f"{self.name!r} is {value}, outside its bounds {self.bounds}")
            object.__setattr__(self, "value", value)

    @property
    def plain(self) -> bool:
        """Whether the coefficient is the parameter itself, with no bounds."""
        return self.gain == 1 and self.shift == 0 and self.bounds is None

    def __float__(self) -> float:
        return math.nan if self.value is None else self.shift + self.gain * self.value

    def __mul__(self, factor: float) -> Param:
        factor = as_number(factor, f"a factor of Param {self.name!r}")
        return replace(self, gain=self.gain * factor, shift=self.shift * factor, local=None)

    def __add__(self, term: float) -> Param:
        term = as_number(term, f"a term with Param {self.name!r}")
        return replace(self, shift=self.shift + term, local=None)

    __rmul__ = __mul__
    __radd__ = __add__

    def __neg__(self) -> Param:
        return self * -1

    def __sub__(self, term: float) -> Param:
        return self + -term

    def __rsub__(self, term: float) -> Param:
        return -self + term

    def __truediv__(self, divisor: float) -> Param:
        return self * (1 / as_number(divisor, f"a divisor of Param {self.name!r}"))

    def __repr__(self) -> str:
        text = f"Param({self.name!r}" + ("" if self.value is None else f", {self.value:.6g}") + ")"
        text = text if self.gain == 1 else f"{self.gain:g} * {text}"
        return text if self.shift == 0 else f"{self.shift:g} + {text}"


Coefficient: TypeAlias = float | Param

#: A coefficient that was left out: estimated, under the name that its model gives it.
FREE = Param("", automatic=True)


def as_number(value: Any, name: str) -> float:
    """`value` as a finite float."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def as_coefficient(value: Any, name: str) -> Coefficient:
    """A number is fixed, a `Param` is estimated, and None is estimated under a default name."""
    if value is None:
        return FREE
    return value if isinstance(value, Param) else as_number(value, name)


def named(coefficient: Coefficient, name: str) -> Coefficient:
    """Give `coefficient` the default `name`, unless it is fixed or the user named it."""
    if isinstance(coefficient, Param) and coefficient.automatic and coefficient.name != name:
        return _unchecked(coefficient, name=name)
    return coefficient


def valued(
    coefficient: Coefficient, values: Mapping[str, float | None], local: Mapping[str, float] = {}
) -> Coefficient:
    """`coefficient` with its new value and `local` value, if `values` has one for it."""
    if isinstance(coefficient, Param) and coefficient.name in values:
        value, shifted = values[coefficient.name], local.get(coefficient.name)
        if isinstance(value, float) and math.isfinite(value):
            bounds = coefficient.bounds
            if bounds is None or bounds[0] <= value <= bounds[1]:
                return _unchecked(coefficient, value=float(value), local=shifted)
        return replace(coefficient, value=value, local=None)
    return coefficient


def has_param(terms: Iterable[Coefficient]) -> bool:
    """Whether any of `terms` is estimated."""
    return any(isinstance(c, Param) for c in terms)


def _unchecked(param: Param, **changes: Any) -> Param:
    """`replace` for a change that is known to be valid."""
    other = object.__new__(Param)
    other.__dict__.update(param.__dict__, **changes)
    return other


class Parameters:
    """The distinct `Param`s among some coefficients, as a vector θ in order of first use.

    `values` is NaN where no value is known yet. `coordinates` is what a search moves: the same,
    but for the parameters marked `local`, which have their values about a centre.
    """

    def __init__(self, coefficients: Iterable[Coefficient]) -> None:
        values: dict[str, float | None] = {}
        bounds: dict[str, tuple[float, float]] = {}
        for p in coefficients:
            if not isinstance(p, Param):
                continue
            known = values.setdefault(p.name, p.value)
            if p.value is not None:
                if known not in (None, p.value):
                    raise ValueError(f"Param {p.name!r} has two values, {known} and {p.value}")
                values[p.name] = p.value
            if p.bounds is not None and bounds.setdefault(p.name, p.bounds) != p.bounds:
                raise ValueError(f"Param {p.name!r} has two bounds, {bounds[p.name]}, {p.bounds}")
        self.names = tuple(values)
        self.index = {name: i for i, name in enumerate(values)}
        self.values: Array = np.array(list(values.values()), dtype=float)
        limits = [bounds.get(name, (-math.inf, math.inf)) for name in values]
        self.coordinates, self.local = self.values, np.zeros(len(values), dtype=bool)
        self.lower: Array = np.array([low for low, _ in limits])
        self.upper: Array = np.array([high for _, high in limits])

    def at(self, values: Array, coordinates: Array | None = None, local: Any = None) -> Parameters:
        """The same names and bounds with other values."""
        other = object.__new__(Parameters)
        other.__dict__.update(self.__dict__, values=values)
        other.coordinates = values if coordinates is None else coordinates
        other.local = self.local if local is None else local
        return other

    @property
    def unbounded(self) -> Any:
        """The mask of those that have no bound."""
        return np.isinf(self.lower) & np.isinf(self.upper)

    def used_by(self, terms: Iterable[Coefficient]) -> Mask:
        """The parameters that occur among `terms`."""
        mask = np.zeros(len(self.names), dtype=bool)
        mask[[self.index[c.name] for c in terms if isinstance(c, Param)]] = True
        return mask

    def __len__(self) -> int:
        return len(self.names)

    def mapping(self, theta: Array) -> dict[str, float]:
        """Name → value."""
        return dict(zip(self.names, theta.tolist(), strict=True))

    def check_names(self, names: Iterable[str]) -> None:
        """Refuse a name that is not a parameter, listing those that are."""
        for name in names:
            check_choice(name, "parameter", self.index)

    def affine(self, coefficients: Sequence[Coefficient]) -> tuple[Array, Array]:
        """(c, M) such that the coefficients equal c + M θ."""
        constant = np.zeros(len(coefficients))
        matrix = np.zeros((len(coefficients), len(self)))
        for row, p in enumerate(coefficients):
            if isinstance(p, Param):
                constant[row], matrix[row, self.index[p.name]] = p.shift, p.gain
            else:
                constant[row] = p
        return constant, matrix
