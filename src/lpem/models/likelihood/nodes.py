"""Quadrature nodes for a signal x that is seen through f in Gaussian noise."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial import legendre

from lpem.data.signals import Array
from lpem.models.likelihood.hidden import Degenerate

MAX_NODES = 2_000_000
#: The width of a panel, in `step`s, that only a jump in the curve calls for.
FINEST = 1e-6
_PANEL = 3.0  # in standard deviations
_SURVEY = 2048


def nodes(
    curve: Callable[[Array], Array], low: float, high: float, kinks: Array, step: float, order: int
) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and log weights on panels of equal length along (x/`step`, `curve`).

    `step` is the standard deviation of x and `curve` is f in units of the noise, so a Gaussian in
    either is resolved wherever it falls. `curve` maps a flat x to (channels, len(x)). Panels end at
    the `kinks`.
    """
    ends = np.concatenate([[low], kinks[(kinks > low) & (kinks < high)], [high]])
    survey = np.union1d(np.linspace(low, high, _SURVEY), ends)
    lengths = np.sqrt((np.diff(survey) / step) ** 2 + np.sum(np.diff(curve(survey)) ** 2, axis=0))
    arc = np.concatenate([[0], np.cumsum(lengths)]) / _PANEL
    _check_size(arc[-1] * order)
    marks = np.interp(ends, survey, arc)
    pieces = map(np.linspace, marks[:-1], marks[1:], np.ceil(np.diff(marks)).astype(int) + 1)
    edges = np.unique(np.interp(np.concatenate(list(pieces)), arc, survey))
    points, weights, highest = _rule(order)
    for _ in range(30):
        width = np.diff(edges)
        x = edges[:-1, None] + width[:, None] * points
        # Halve the panels in which the survey missed a steep stretch, a bend or a jump.
        around = curve(np.column_stack([edges[:-1], x, edges[1:]]).ravel())
        around = around.reshape(-1, len(x), order + 2)
        unseen = np.abs(around @ highest).sum(axis=(0, 2))
        rough = unseen * np.minimum(width / step, 1) > 10.0 ** (-order / 2)
        rough |= np.ptp(around, axis=2).max(axis=0) > 1.5 * _PANEL
        rough &= width > FINEST * step
        if not rough.any():
            break
        edges = np.union1d(edges, (edges[:-1] + width / 2)[rough])
        _check_size(len(edges) * order)
    return x.ravel(), np.log(width[:, None] * weights).ravel()


@cache
def _rule(order: int) -> tuple[Array, Array, Array]:
    """Points and weights on (0, 1), and a map to the two Legendre terms that the ends add."""
    points, weights = legendre.leggauss(order)
    fit = np.linalg.inv(legendre.legvander(np.concatenate([[-1], points, [1]]), order + 1))
    return (points + 1) / 2, weights / 2, fit[-2:].T


def _check_size(count: float) -> None:
    if not count <= MAX_NODES:
        raise Degenerate(
            f"the noise is so small beside the signals that {count:.2g} quadrature nodes would be "
            f"needed, and the limit is {MAX_NODES}"
        )
