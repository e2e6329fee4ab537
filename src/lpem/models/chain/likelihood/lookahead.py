"""Particles that look ahead, for a G2 whose later outputs say most about z = f(x).

Behind a low-pass G2 with little noise, particles that know only the newest y mostly die a few
samples on. So let q be the Gaussian model in which the z[t] are independent, with about their true
means and variances. Whatever those are,

    p(y) = q(y) E Π p(x[t] | earlier x) q(z[t] | earlier z, all y) / q(z[t]),

and each factor already holds what all later samples say. Kalman filters give both q's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from lpem._core.particles.filters import Lookahead
from lpem.data.signals import Array
from lpem.models.chain.likelihood.banks import log_scales
from lpem.models.chain.likelihood.systems import System

#: The share of the mean variance that is added to each: too narrow a q gives wild weights.
_FLOOR = 0.5


class Surrogate(NamedTuple):
    """The Gaussian model q of one experiment."""

    ahead: Lookahead
    #: (N, L): log q(y[t] | earlier y), and the constant that the kernel leaves out of a factor.
    terms: Array
    #: The precision of z[t] given all of y and the other z, over that given y[t] alone.
    gain: float

    @classmethod
    def of(cls, system: System, f: Callable[[Array], Array]) -> Surrogate:
        """`f` is the nonlinearity in lane 0."""
        m, (points, weights) = system.m[:, 0], hermegauss(7)
        random, weights = slice(min(system.quiet, len(m) - 1), None), weights / weights.sum()
        deviations = np.sqrt(system.hidden_form.variances(len(m[random])))
        z = f((m[random, None] + deviations[:, None] * points).ravel()).reshape(-1, len(points))
        mean, var = np.zeros((2, len(m)))
        mean[random] = z @ weights
        spread = (z - mean[random, None]) ** 2 @ weights
        var[random] = spread + _FLOOR * spread.mean()
        mean[: system.quiet] = var[: system.quiet] = 0
        own = system.output.precision[:, 0]
        bank = system.output_form.bank(own > 0, blur=var)
        e = bank.innovations(system.r, np.repeat(mean[:, None], system.r.shape[1], axis=1))
        ahead = Lookahead(system.output, system.r, mean, var)
        terms = (
            log_scales(bank)
            + (np.log1p(ahead.precision * var[:, None]) - bank.precision * e**2) / 2
        )
        # The prior of z counts on both sides: beside a tight one, no sample matters.
        alone = own.max() * system.output_form.b[0, 0] ** 2
        together, typical = system.output_form.sharpness(driven=True) ** 2, var.mean()
        return cls(ahead, terms, float((1 + typical * together) / (1 + typical * alone)))
