"""A faint white noise on y, under which the default estimator sizes a process noise.

Without measurement noise Σ is nearly singular: in a band where the filters cut off, or at the
samples where f is flat. OL-WQPEM then hangs on what no model has right, or on events too rare for
the record. Dither hides both. Unlike a floor for the variance of v, it leaves the model right.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from lpem.data.signals import Array, Data, Experiment, generator
from lpem.estimators.estimate import Estimate
from lpem.estimators.pem import levels

_DEPTH = 1e-5  # of the errors' variance: the band that lies 50 dB below them is hidden
#: Errors are hidden if they are so rare that the record has fewer than this many of them; but the
#: dither has at most the share that follows of the errors' variance.
_EVENTS, _MOST = 40.0, 0.05


class Dither(NamedTuple):
    """Its variance on each output, and whether it is there to hide a band."""

    variances: Array
    band: bool


def for_stop_band(estimate: Estimate, errors: Array) -> Dither | None:
    """If the spectrum of these errors of the mean falls far below it."""
    variances, lowest = levels(errors)
    return _if_allowed(estimate, _DEPTH * variances * (10 * lowest < _DEPTH * variances), True)


def for_flat_curve(estimate: Estimate, errors: Array) -> Dither | None:
    """If the v that has been fitted lies far below it, although no band does."""
    (variances, lowest), model = levels(errors), estimate.model
    sizes = variances * min(_EVENTS / len(errors), _MOST)
    fitted = (
        model.parameters.values[list(model.roles.measurement)] if model.roles.measurement else 0
    )
    return _if_allowed(estimate, sizes * ((10 * fitted < sizes) & (sizes < lowest)), False)


def _if_allowed(estimate: Estimate, variances: Array, band: bool) -> Dither | None:
    """v must be free to take it up, and stage 2 must not be the last to fit the mean."""
    roles = estimate.model.roles
    free = min(roles.measurement, default=-1) >= 0 and not roles.with_noise.all()
    allowed = free and estimate.settings.max_iter and not estimate.records.spans
    return Dither(variances, band) if allowed and variances.any() else None


@contextmanager
def dithered(estimate: Estimate, dither: Dither | None) -> Iterator[None]:
    """Within it, the searches of `estimate` see y with the dither: the same draws each time."""
    if dither is None:
        yield
        return
    data, records, rng = estimate.data, estimate.records, generator(0, "dither")
    sizes = np.sqrt(dither.variances)
    noisy = tuple(Experiment(e.u, e.y + sizes * rng.normal(size=e.y.shape)) for e in records.data)
    estimate.data = Data(noisy, data.listed)
    estimate.records = records._replace(data=estimate.data, pieces=noisy)
    try:
        yield
    finally:
        estimate.data, estimate.records = data, records
