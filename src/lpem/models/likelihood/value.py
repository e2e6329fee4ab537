"""The log-likelihood of any model that has one, with its Monte Carlo error."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np

from lpem.data.signals import Array, Data, check_count
from lpem.models.likelihood.hidden import RUNS, Degenerate, Hidden

MAX_PARTICLES = 100_000
_TRIAL = 100
_BLOCK = 25  # samples after which a run's error is taken to be independent of its earlier one
#: Limits on the variance between runs of one block's log-likelihood: its mean, and its largest.
#: The error estimate takes a block's likelihood to be log-normal, which fails beyond them.
_TYPICAL_VARIANCE, _WORST_VARIANCE = 0.5, 10.0


class LogLikelihood(float):
    """log p(y | u): a float whose `error` is its Monte Carlo standard error, 0 if nothing is drawn.

    Examples
    --------
    >>> value = LogLikelihood(-1520.3117, 0.21)
    >>> value, round(value + 20)
    (-1520.312 ± 0.21, -1500)
    """

    error: float

    def __new__(cls, value: float, error: float = 0.0) -> Self:
        self = super().__new__(cls, value)
        self.error = error
        return self

    def __repr__(self) -> str:
        return f"{float(self):.3f} ± {self.error:.2g}" if self.error else repr(float(self))


class Filtered(NamedTuple):
    """The likelihood at θ, and each sample's share of its change in the other lanes."""

    value: LogLikelihood
    changes: Array  # (samples, L − 1), averaged over the runs
    #: The covariance of the sum of `changes` over records, as this one shows it.
    squares: Array
    #: The Monte Carlo covariance of the sum of `changes`.
    noise: Array
    #: The part of `squares` that is Monte Carlo noise.
    excess: Array
    particles: int


def gaussian_log_likelihood(errors: Array, var: Array) -> float:
    """The log density of innovations (N, ny), NaN where missing, with covariances (N, ny, ny)."""
    seen = ~np.isnan(errors)
    var = np.where(seen[:, :, None] & seen[:, None, :], var, np.eye(seen.shape[1]))
    errors = np.where(seen, errors, 0.0)[..., None]
    if seen.shape[1] == 1:
        deviance = np.sum(errors**2 / var + np.log(var))
    else:
        deviance = np.vdot(errors, np.linalg.solve(var, errors)) + np.linalg.slogdet(var)[1].sum()
    return -float(deviance + seen.sum() * math.log(2 * math.pi)) / 2


def check_particles(particles: int | None) -> int | None:
    """`particles`, if it is None or a number that the filters take."""
    return particles if particles is None else check_count(particles, "particles", 2, MAX_PARTICLES)


def run_filter(
    hidden: Hidden, thetas: Array, data: Data, particles: int | None, rng: np.random.Generator
) -> Filtered:
    """Filter every experiment. Unless `particles` is given, more are taken if they degenerate."""
    count, longest = particles or hidden.particles, max(data, key=len)
    if data.observed > 20 * _TRIAL and len(longest) >= _TRIAL:
        # Hopeless particles are also slow, so find them out before the whole record is run.
        trial = _Spread.of([hidden.filter(thetas[:, :1], longest, _TRIAL, count, rng)])
        if trial.hopeless:
            raise trial.error(count)
    while True:
        runs = [hidden.filter(thetas, e, len(e), count, rng) for e in data]
        spread = _Spread.of(runs)
        if spread.sound:
            break
        if particles or count > hidden.particles or spread.hopeless:
            raise spread.error(count)
        count *= 8
    terms = np.concatenate([one.mean(axis=0) for one in runs])
    window = max(round(1.5 * len(terms) ** (1 / 3)), 8) if hidden.correlated else 1
    noise = _squares(spread.blocks)
    squares, excess = _squares(terms[None, :, 1:], window), _squares(spread.samples, window)
    # A run's likelihood is unbiased, so its logarithm is low by half its variance.
    value = LogLikelihood(terms[:, 0].sum() + spread.variances.sum() / 2, math.sqrt(noise[0, 0]))
    return Filtered(value, terms[:, 1:], squares, noise[1:, 1:], excess[1:, 1:], count)


class _Spread(NamedTuple):
    """How the runs differ from their mean, (RUNS, samples or blocks, L)."""

    samples: Array
    blocks: Array
    #: Of one run's log-likelihood, for each block.
    variances: Array

    @classmethod
    def of(cls, runs: list[Array]) -> _Spread:
        each = [_deviations(terms) for terms in runs]
        blocks = np.hstack([np.add.reduceat(d, range(0, d.shape[1], _BLOCK), 1) for d in each])
        return cls(np.hstack(each), blocks, RUNS * np.sum(blocks[..., 0] ** 2, axis=0))

    @property
    def sound(self) -> bool:
        typical, worst = self.variances.mean(), self.variances.max()
        return bool(typical <= _TYPICAL_VARIANCE and worst <= _WORST_VARIANCE)

    @property
    def hopeless(self) -> bool:
        return not np.median(self.variances) < 100 * _TYPICAL_VARIANCE

    def error(self, particles: int) -> Degenerate:
        return Degenerate(
            f"{particles} particles degenerate. Between runs, the log-likelihood of {_BLOCK} "
            f"samples varies by {self.variances.mean() ** 0.5:.2g} typically and by "
            f"{self.variances.max() ** 0.5:.2g} at worst. That comes from small measurement noise, "
            "many states or values that fit the data badly, and a larger particles= may cure it"
        )


def _deviations(terms: Array) -> Array:
    """Each run less the mean, scaled so that the squares add up to the variance of the mean."""
    terms = np.broadcast_to(terms - terms[0], (RUNS, *terms.shape[1:]))
    return (terms - terms.mean(axis=0)) / math.sqrt(RUNS * (RUNS - 1))


def _squares(terms: Array, window: int = 1) -> Array:
    """Σ xᵀx over (runs, samples), with Bartlett's weights on the products within a `window`."""
    if window > 1:
        totals = np.cumsum(np.pad(terms, ((0, 0), (window, window), (0, 0))), axis=1)
        terms = (totals[:, window:] - totals[:, :-window]) / math.sqrt(window)
    return np.tensordot(terms, terms, ([0, 1], [0, 1]))
