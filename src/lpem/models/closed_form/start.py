"""Start states of a chain's filters: the periodic one, and how far an unknown one may lie."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from lpem._core.dispatch import kernels
from lpem._core.poles import settling_time
from lpem.models.closed_form.layout import polynomials
from lpem.models.point import Infeasible
from lpem.signals import Array, Experiment

if TYPE_CHECKING:
    from lpem.models.closed_form.point import ChainPoint

_TYPICAL = 4096  # samples from which the size of a signal is judged


def periodic(point: ChainPoint, experiment: Experiment, warm_up: int) -> tuple[Array | None, int]:
    """Jets of a state, and a lead-in of at least `warm_up` from it to the steady state."""
    period, lead_in = len(experiment), sum(point.settling) + warm_up
    if lead_in <= 3 * period + 2000:
        return None, lead_in
    # A filter with a periodic drive repeats from z + (I − Aᴺ)⁻¹(z after a period − z). Three
    # rounds carry that from G1's value to its lanes and G2's value, and then to G2's lanes.
    inverses = []
    for row, order, _, _ in point.layout.G1 + point.layout.G2:
        A = _transition(polynomials(point.values, row, order)[1])
        try:
            inverses.append(np.linalg.inv(np.eye(order) - np.linalg.matrix_power(A, period)))
        except np.linalg.LinAlgError:
            raise Infeasible("a pole on the unit circle leaves no periodic steady state") from None
    correction = linalg.block_diag(*inverses)
    state = np.zeros((len(correction), point.jets.shape[1]))
    for _ in range(3):
        flow = kernels.Flow(
            point.layout, point.jets, point.curves(False), experiment.u, "periodic",
            state, False, period,
        )  # fmt: skip
        state = state + correction @ (flow.state(0) - state)
    return state, -(-warm_up // period) * period


def spread(point: ChainPoint, experiment: Experiment, before: float, after: float) -> Array:
    """A root of the covariance of the states that inputs of this record's size could leave.

    It is widened by one factor `before` the nonlinearity, for G1, and by another `after` it.
    """
    layout, links, values = point.layout, point.model.links, point.values
    head = experiment.head(_TYPICAL)

    def through(x: Array, blocks: tuple, rows: list[int]) -> Array:
        pairs = enumerate(zip(blocks, rows, strict=True))
        columns = [f.evaluate(x[:, i], values[r : r + len(f.terms)]) for i, (f, r) in pairs]
        return np.nan_to_num(np.column_stack(columns)) if columns else x

    first = second = through(head.u, links.f0, layout.f0)
    if layout.dead_time:
        first = second = first[:, [tap.channel for tap in layout.taps]]
    if layout.G1 and layout.G2:
        latent = point.flow(head, lanes=False).signals(True)[..., 0]
        second = through(latent, links.f, layout.f)
    root, at = np.zeros((layout.sizes[3],) * 2), 0
    for filters, x, width in ((layout.G1, first, before), (layout.G2, second, after)):
        for row, order, source, _ in filters:
            swing = x[:, source] - np.add.reduce(x[:, source]) / len(x)
            size = math.sqrt(swing.dot(swing) / len(x)) or float(np.abs(x[0, source])) or 1.0
            unit = _unit_spread(*polynomials(values, row, order))
            root[at : at + order, at : at + order] = width * size * unit
            at += order
    return root


def _transition(a: Array) -> Array:
    A = np.eye(len(a) - 1, k=1)
    A[:, :1] = -a[1:, None]
    return A


def _unit_spread(b: Array, a: Array) -> Array:
    """For an input of size one that may be white or may be slow."""
    A, B = _transition(a), b[1:] - a[1:] * b[0]
    size, eye, time = sum(map(abs, b.tolist())) or 1.0, np.eye(len(A)), settling_time(a)
    if not len(A) or time < 0:
        return 1e3 * size * eye
    level = lapack.dgesv(eye - A, B)[2]
    cov = B[:, None] * B + (1e-3 * size) ** 2 * eye  # also where a zero hides a pole
    for _ in range(time.bit_length()):
        cov, A = cov + A.dot(cov).dot(A.T), A.dot(A)
        # With clustered poles, the next square would be all rounding.
        if not 1e-6 < np.vdot(A, A) < 1e14:
            break
    variances, vectors, _ = lapack.dsyevd(cov + level[:, None] * level, lower=1)
    return vectors * np.sqrt(np.maximum(variances, 1e-16 * variances[-1]))
