"""A `StateSpace`'s x0, Q, R and P0 as tables of coefficients, and the roots of their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem.blocks.noise import mirrored
from lpem.blocks.param import Coefficient, as_coefficient, named
from lpem.data.signals import Array
from lpem.errors import Infeasible


def vector_table(entries: Any, size: int) -> Any:
    """The coefficients of x0, from one entry or one for each state."""
    if entries.shape not in ((), (size,), (size, 1)):
        raise ValueError(f"x0 has shape {entries.shape}, but Q is for {size} states")
    flat = np.broadcast_to(entries.ravel(), size)
    return np.array([_entry(c, f"x0[{i}]") for i, c in enumerate(flat)], dtype=object)


def covariance_table(entries: Any, name: str, size: int) -> Any:
    """A symmetric table of coefficients, from one entry, a diagonal or a matrix."""
    if entries.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} has shape {entries.shape}; give a number, {size} variances or a "
            f"{size} × {size} matrix"
        )
    table = np.full((size, size), 0.0, dtype=object)
    if entries.ndim < 2:
        for i, entry in enumerate(np.broadcast_to(entries, size)):
            table[i, i] = _entry(entry, f"{name}[{i}][{i}]" if entries.ndim else name)
        return table
    for i, j in np.transpose(np.tril_indices(size)):
        below, above = (_entry(c, f"{name}[{i}][{j}]") for c in (entries[i, j], entries[j, i]))
        if not mirrored(below, above):
            raise ValueError(f"{name} is not symmetric: [{i}][{j}] differs from [{j}][{i}]")
        table[i, j] = table[j, i] = below
    return table


def _entry(value: Any, name: str) -> Coefficient:
    return named(as_coefficient(value, name), name)


def covariance_root(covariance: Array, name: str) -> Array:
    """Cholesky's factor of a matrix that may be singular; unlike eigenvectors, it is smooth."""
    if np.count_nonzero(covariance) == np.count_nonzero(covariance.diagonal() > 0):
        return np.sqrt(covariance)
    rest, factor = covariance.copy(), np.zeros_like(covariance)
    scale = np.sqrt(np.abs(covariance.diagonal()))
    for j in range(len(rest)):
        if rest[j, j] > 1e-13 * scale[j] ** 2:
            factor[j:, j] = rest[j:, j] / np.sqrt(rest[j, j])
            rest -= factor[:, j, None] * factor[:, j]
    if not np.all(np.abs(rest) <= 1e-6 * scale[:, None] * scale):
        least = np.linalg.eigvalsh(covariance)[0]
        raise Infeasible(f"{name} has the eigenvalue {least:.3g}; it is not a covariance")
    return factor
