"""A trial of two independent runs, which tells how many realisations and lags the moments need."""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dtrtri

from lpem.data.signals import Array

#: A trial looks at so many samples, and its two runs have these seeds.
SAMPLES = 512
SEEDS = (2**32, 2**32 + 1)
#: The share of the prediction error's variance that a shorter band may give up.
BAND_LOSS = 5e-4
_WINDOWS = 64


class Pilot:
    """Regressions made on one run and judged on another, at some entries of the record."""

    def __init__(self, one: tuple[Array, Array], other: tuple[Array, Array]) -> None:
        (mean, band), self.ny = one, one[0].shape[1]
        n, width = band.shape
        ends = np.unique(np.linspace(min(width, n) - 1, n - 1, _WINDOWS).astype(int))
        # Each window lists an entry and then its past, latest first.
        ages = np.arange(min(width, n))
        entries = ends[:, None] - ages
        offsets = np.abs(ages[:, None] - ages) - width * np.minimum.outer(ages, ages)
        places = width * ends[:, None, None] + offsets
        sigma = np.array([run[1].take(places) for run in (one, other)])
        # As correlations, with a ridge: a model without measurement noise may be singular.
        scale = np.sqrt(np.einsum("rwii->wi", sigma) / 2)
        scale[scale == 0] = np.inf
        self.sigma = sigma / (scale[:, :, None] * scale[:, None, :]) + 1e-9 * np.eye(len(ages))
        self.gap = (mean - other[0]).ravel()[entries] / scale
        # weights[run, window, k] gives the error of the regression on the k latest entries.
        whitener = np.linalg.cholesky(self.sigma[..., 1:, 1:])
        for factor in (*whitener[0], *whitener[1]) if whitener.size else ():
            factor[:] = dtrtri(factor, lower=True)[0]
        self.weights = np.zeros_like(self.sigma)
        self.weights[..., 0] = 1
        self.weights[..., 1:, 1:] = -np.cumsum(whitener @ self.sigma[..., 1:, :1] * whitener, -2)
        judged = np.sum(self.weights @ self.sigma[::-1] * self.weights, axis=-1)
        self.losses = np.log(judged).mean(axis=(0, 1))[self.ny - 1 :: self.ny]

    def loss(self, lags: int) -> float:
        """The mean log variance of the prediction errors, up to a constant."""
        return float(self.losses[min(lags, len(self.losses) - 1)])

    def lags(self) -> int:
        """The fewest lags that predict about as well as any number, and two more.

        Noise may hide those two. And with none, a search could never find a process noise that is
        zero for now.
        """
        fewest = int(np.argmax(self.losses <= self.losses.min() + BAND_LOSS))
        return min(fewest + 2, len(self.losses) - 1)

    def shares(self, lags: int) -> tuple[float, float]:
        """The variance that one run adds to the whitened errors: through μ, and in all."""
        weights = self.weights[:, :, min((lags + 1) * self.ny, self.weights.shape[2]) - 1]
        var = np.sum(weights[..., None, :] @ self.sigma * weights[..., None, :], axis=(2, 3))
        a, b = weights / np.sqrt(var)[..., None]
        by_mean = np.mean(np.sum(a * self.gap, axis=1) ** 2) / 2
        by_sigma = np.einsum("wi,wij,wj->", a - b, self.sigma.mean(axis=0), a - b) / (2 * len(a))
        return float(by_mean), float(by_mean + by_sigma)
