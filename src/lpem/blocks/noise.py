"""Noise blocks: white or filtered, one channel or several correlated ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem.blocks.block import Block
from lpem.blocks.param import Coefficient
from lpem.blocks.tf import MAX_POLES, TF
from lpem.data.signals import MAX_CHANNELS, Array, check_choice, check_count

_WHITE = TF([1])
_NOISE_LETTERS = str.maketrans("ab", "dc")


class Noise(Block):
    """The noise H(q) e, where e is white with variance `var`.

    Parameters
    ----------
    var : float, Param or matrix, optional
        Estimated if left out. A symmetric matrix is the covariance of e across channels.
    H : TF or list of TF, optional
        A stable filter, or one for each channel. White noise if left out.
    initial : {"stationary", "zero"}
        With "zero", H starts at rest at the first sample.

    Examples
    --------
    >>> Noise(0.1, TF([1], [1, -0.9])).H.poles
    array([0.9])
    """

    initial: str
    #: `terms` holds the lower triangle of the covariance by rows, then each filter's terms.
    channels: int
    #: Whether a model should widen this block to all of its channels.
    correlated: bool
    #: Whether a fit should choose the orders of H, as `w="auto"` asks.
    automatic: bool = False
    #: The filters, whose values may be out of date.
    layouts: tuple[TF, ...]

    def __init__(self, var: Any = None, H: Any = None, initial: str = "stationary") -> None:
        check_choice(initial, "initial of Noise", ("stationary", "zero"))
        matrix = np.asarray(var, dtype=object)
        matrix = matrix.reshape(1, 1) if matrix.ndim == 0 else matrix
        n = len(matrix)
        if matrix.shape != (n, n) or not 0 < n <= MAX_CHANNELS:
            raise ValueError(f"var has shape {matrix.shape}; give a number or a square matrix")
        filters = tuple(H) if isinstance(H, list | tuple) else (_WHITE if H is None else H,) * n
        if len(filters) != n or not all(isinstance(h, TF) for h in filters):
            raise TypeError(f"H must be a TF or a list of {n}, one for each channel, not {H!r}")
        terms = {}
        for i, j in ((row, column) for row in range(n) for column in range(row + 1)):
            if i != j and not mirrored(matrix[i, j], matrix[j, i]):
                raise ValueError(f"var is not symmetric: [{i}][{j}] differs from [{j}][{i}]")
            terms["var" if n == 1 else f"var[{i}][{j}]"] = matrix[i, j]
        for i, h in enumerate(filters):
            suffix = "" if n == 1 else f"[{i}]"
            labels = (label.translate(_NOISE_LETTERS) + suffix for label in h.labels)
            terms.update(zip(labels, h.terms, strict=True))
        super().__init__(terms, initial=initial, channels=n, correlated=n > 1, layouts=filters)

    @classmethod
    def free(cls, nc: int = 0, nd: int = 0, *, correlated: bool = False) -> Noise:
        """Stable, invertible ARMA noise C(q)/D(q) e of unknown variance.

        With `correlated`, one block serves all channels: each gets its own C and D, and the
        covariance of e between them is estimated.
        """
        nc, nd = check_count(nc, "nc", 0, MAX_POLES), check_count(nd, "nd", 0, MAX_POLES)
        return cls(None, TF([1] + [None] * nc, [1] + [None] * nd))._copy(correlated=correlated)

    @classmethod
    def auto(cls, nc: int = 0, nd: int = 0) -> Noise:
        """`free`, with orders that a fit may raise."""
        return cls.free(nc, nd)._copy(automatic=True)

    def widened(self, channels: int) -> Noise:
        """The block for `channels` signals that `Noise.free(correlated=True)` stands for."""
        if self.correlated and self.channels == 1 and channels > 1:
            return Noise(np.full((channels, channels), None), self.H, self.initial)
        return self

    @property
    def var_terms(self) -> tuple[Coefficient, ...]:
        """The lower triangle of the covariance of e, row by row."""
        return self.terms[: self.channels * (self.channels + 1) // 2]

    @property
    def covariance(self) -> Array:
        """The current covariance of e, as a matrix."""
        if self.channels == 1:
            return np.array([[float(self.terms[0])]])
        matrix = np.empty((self.channels, self.channels))
        rows, columns = np.tril_indices(self.channels)
        matrix[rows, columns] = matrix[columns, rows] = [float(c) for c in self.var_terms]
        return matrix

    @property
    def var(self) -> Any:
        """The current variance of e: a number, or a matrix for several channels."""
        return float(self.terms[0]) if self.channels == 1 else self.covariance

    @property
    def filters(self) -> tuple[TF, ...]:
        """H of each channel."""
        start, filters = len(self.var_terms), []
        for layout in self.layouts:
            filters.append(layout.with_terms(self.terms[start : start + len(layout.terms)]))
            start += len(layout.terms)
        return tuple(filters)

    @property
    def H(self) -> Any:
        """The filter: a `TF`, or a list of them for several channels."""
        return self.filters[0] if self.channels == 1 else list(self.filters)

    @property
    def white(self) -> bool:
        """Whether no filter has memory."""
        return all(len(h.terms) == 1 and h.delay == 0 for h in self.layouts)

    def arguments_to_save(self) -> dict[str, Any]:
        var = np.empty((self.channels, self.channels), dtype=object)
        for i, j, term in zip(*np.tril_indices(self.channels), self.var_terms, strict=True):
            var[i, j] = var[j, i] = term
        H = None if self.white and all(h.terms == (1,) for h in self.filters) else self.H
        return {"var": var[0, 0] if self.channels == 1 else var, "H": H, "initial": self.initial}

    def check(self) -> None:
        if self.channels == 1:
            if self.var < 0:
                raise ValueError(f"var is {self.var}; a variance cannot be negative")
        elif np.isfinite(matrix := self.covariance).all():
            least, *_, largest = np.linalg.eigvalsh(matrix)
            if least < -1e-10 * abs(largest):
                raise ValueError(f"var has the eigenvalue {least:.3g}; it is not a covariance")


def mirrored(below: Any, above: Any) -> bool:
    if isinstance(below, float) and isinstance(above, float):
        return bool(np.isclose(below, above, rtol=1e-10, atol=0, equal_nan=True))
    return bool(below == above)
