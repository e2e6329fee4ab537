"""What all blocks share: a labelled tuple of coefficients that is never changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from lpem.blocks.param import Coefficient, Param, as_coefficient, named, valued
from lpem.data.signals import Array


class Code(NamedTuple):
    """Marks a user's function among the arguments to save, since blocks are callable too."""

    function: Any


class Immutable:
    """Attributes are set once, through `vars(self)`, and changed only in copies."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable; with_params gives a copy")

    def _copy(self, **attributes: Any) -> Self:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, **attributes)
        return other

    def arguments_to_save(self) -> dict[str, Any]:
        """What `from_saved` takes to build it again."""
        raise NotImplementedError

    @classmethod
    def from_saved(cls, **arguments: Any) -> Self:
        """The inverse of `arguments_to_save`."""
        return cls(**arguments)


class Block(Immutable):
    """A part of a model. `labels[i]` is the default name of `terms[i]` within the block."""

    terms: tuple[Coefficient, ...]
    labels: tuple[str, ...]

    def __init__(self, terms: Mapping[str, Any], **attributes: Any) -> None:
        kind = type(self).__name__
        checked = tuple(as_coefficient(c, f"{label} of {kind}") for label, c in terms.items())
        vars(self).update(attributes, terms=checked, labels=tuple(terms))
        self.check()

    @property
    def values(self) -> Array:
        """The current value of each term; NaN where there is none yet."""
        return np.array([float(c) for c in self.terms])

    @property
    def coordinates(self) -> Array:
        """`values`, but about the block's centre if it has one. Its methods take these."""
        return self.values

    def arguments_to_save(self) -> dict[str, Any]:
        return dict(zip(self.labels, self.terms, strict=True))

    def check(self) -> None:
        """Raise ValueError if the known values make no sense together."""

    def with_terms(self, terms: Iterable[Coefficient]) -> Self:
        """The same structure with other coefficients."""
        other = self._copy(terms=tuple(terms))
        other.check()
        return other

    def named(self, role: str) -> Self:
        """With the coefficients that were left out named `role.label`."""
        pairs = zip(self.terms, self.labels, strict=True)
        return self._copy(terms=tuple(named(c, f"{role}.{label}") for c, label in pairs))

    def valued(self, values: Mapping[str, float | None], local: Mapping[str, float] = {}) -> Self:
        """With new values for the parameters that `values` names."""
        if Param not in map(type, self.terms):
            return self
        return self.with_terms([valued(c, values, local) for c in self.terms])

    def known_values(self) -> Array:
        """`coordinates`, or an error that names the coefficients that have none."""
        pairs = zip(self.terms, self.labels, strict=True)
        unknown = [
            c.name or label for c, label in pairs if isinstance(c, Param) and c.value is None
        ]
        if unknown:
            raise no_value(unknown)
        return self.coordinates

    def __repr__(self) -> str:
        terms = (
            f"{label}={float(c):.6g}" for c, label in zip(self.terms, self.labels, strict=True)
        )
        return f"{type(self).__name__}({', '.join(terms).replace('=nan', '=?')})"


def no_value(names: Iterable[str]) -> ValueError:
    """The error for using a block or model whose parameters are not all known."""
    return ValueError(f"no value yet for {', '.join(names)}; fit the model or use with_params")


def as_sequence(values: Any, name: str, limit: int) -> list[Any]:
    """One coefficient, or a flat sequence of up to `limit`, as a list."""
    items = np.atleast_1d(np.asarray(values, dtype=object))
    if items.ndim != 1 or not 0 < len(items) <= limit:
        raise ValueError(f"{name} has shape {items.shape}; give 1 to {limit} coefficients")
    return list(items)
