"""Noise parameters from the spectrum of the residuals.

To first order the residuals are G2 (f′(x) w) + v. Their spectrum gives each noise's filter and
size. Where it cannot tell w from v, the way their variance follows f′(x)² does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy  # its optimize loads on first use
from numpy.typing import NDArray
from scipy import fft

from lpem._core.filtering import filtered
from lpem.blocks.noise import Noise
from lpem.estimators.starts.shapes import Filter
from lpem.models.chain import Chain
from lpem.signals import Array

_GRID = 512
_MAX_LAGS = 96
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(8)
_OMEGA = np.linspace(0, np.pi, _GRID // 2 + 1)


def noise_variances(noises: Sequence[Noise]) -> Array:
    """The variance of each channel of these noises, from the head of its impulse response."""
    pairs = [
        pair for one in noises for pair in zip(one.covariance.diagonal(), one.filters, strict=True)
    ]
    return np.array([var * (Filter.of(H)(np.eye(1, _GRID)[0]) ** 2).sum() for var, H in pairs])


class Spectrum:
    """The residuals of `model`, whose w has values, and the input `x` of f, each (N, channels)."""

    def __init__(self, model: Chain, residuals: Array, x: Array | None) -> None:
        links, seen = model.links, ~np.isnan(residuals)
        count = np.maximum(seen.sum(axis=0), 1)
        r = np.where(seen, residuals, 0.0)
        r = np.where(seen, r - r.sum(axis=0) / count, 0.0)
        #: Of each output; tiny but positive for noise-free data.
        self.variance = (r * r).sum(axis=0) / count + 1e-150
        self.lags = int(np.clip(count.min() // 16, 2, _MAX_LAGS))
        # The Bohman window keeps a spectrum positive. Models get it too, so its leakage cancels.
        t = np.minimum(np.minimum(np.arange(_GRID), _GRID - np.arange(_GRID)) / self.lags, 1)
        self.window = (1 - t) * np.cos(np.pi * t) + np.sin(np.pi * t) / np.pi
        covariances = _autocovariances(r) / count[:, None]
        self.target = self._logarithm(fft.rfft(covariances))
        ny = len(self.variance)
        self.share, self.share_error = np.full(ny, 0.5), np.ones(ny)
        #: |G2|² by output, inner signal and frequency, and E[f′(x) f′(x)] by signal and lag.
        self.paths, self.slopes = np.zeros((ny, 0, len(_OMEGA))), np.zeros((0, _GRID))
        #: For each inner signal, the variance of a noise that would smooth a step into E f.
        self.widths = np.zeros(0)
        if links.w and x is not None:
            slopes, self.widths = _slopes(model, x)
            self.slopes = _autocovariances(slopes) / len(slopes)
            self.paths = np.eye(ny)[..., None] + 0 * _OMEGA
            levels = slopes**2
            if links.G2:
                responses = [[G.frequency_response(_OMEGA + 1e-6) for G in row] for row in links.G2]
                self.paths = np.abs(responses) ** 2
                energies = fft.irfft(responses)[..., :64] ** 2
                levels = np.column_stack(
                    [
                        sum(filtered(h, [1.0], s) for h, s in zip(row, levels.T, strict=True))
                        for row in energies
                    ]
                )
            for o in range(ny):
                self._follow(o, levels[seen[:, o], o], r[seen[:, o], o] ** 2 / self.variance[o])

    def first_guess(self) -> tuple[Array, Array]:
        """Variances of white w and v that give the residuals their size."""
        gains = self.paths.mean(axis=2) * self.slopes[:, 0]
        wanted = (self.share * self.variance)[:, None] / np.maximum(gains, 1e-300)
        return np.minimum(wanted.min(axis=0), 1e150), (1 - self.share) * self.variance

    def fitted(self, model: Chain, free: NDArray[np.bool_]) -> Array:
        """θ with the parameters of the mask `free` moved from their values to fit the spectrum."""
        p, links = model.parameters, model.links
        noises = [*links.w, *links.v]
        variances = [one.var_terms[k * (k + 3) // 2] for one in noises for k in range(one.channels)]
        filters = [H for one in noises for H in one.filters]
        constant, matrix = p.affine(variances)
        sides = [p.affine(side) for H in filters for side in (H.num_terms, (1.0, *H.den_terms))]
        waves = np.exp(-1j * np.outer(np.arange(max(len(c) for c, _ in sides)), _OMEGA + 1e-6))
        fixed = np.array([c @ waves[: len(c)] for c, _ in sides])
        by_theta = np.array([M.T @ waves[: len(M)] for _, M in sides])
        sized = np.asarray(matrix.any(axis=0))
        free = free & (sized | by_theta.any(axis=(0, 2)))
        inner = len(self.slopes)

        def theta(step: Array) -> Array:
            values, start = p.values.copy(), p.values[free]
            values[free] = np.where(
                sized[free], start * np.exp(np.clip(step, -50, 50)), start + step
            )
            return np.clip(values, p.lower, p.upper)

        def errors(step: Array) -> Array:
            values = np.nan_to_num(theta(step))
            power = np.abs(fixed + values @ by_theta) ** 2 + 1e-300
            spectra = (constant + matrix @ values)[:, None] * power[::2] / power[1::2]
            bent = fft.rfft(fft.irfft(spectra[:inner]) * self.slopes).real
            from_w = (self.paths * bent).sum(axis=1)
            total = from_w + (spectra[inner:] if links.v else 0.0)
            share = from_w.sum(axis=1) / (total.sum(axis=1) + 1e-300)
            misfit = 3 * (self._logarithm(total) - self.target).ravel()
            return np.concatenate([misfit, (share - self.share) / self.share_error, 0.1 * step])

        if not free.any():
            return p.values
        step = scipy.optimize.leastsq(
            errors,
            np.zeros(free.sum()),
            ftol=1e-3,
            factor=1,
            diag=np.ones(free.sum()),
            full_output=True,
        )[0]
        return theta(step)

    def _logarithm(self, spectra: Array) -> Array:
        smooth = fft.rfft(fft.irfft(spectra) * self.window).real[
            :, :: max(_GRID // (2 * self.lags), 1)
        ]
        return np.asarray(np.log(np.abs(smooth) + 1e-12 * self.variance[:, None]))

    def _follow(self, output: int, level: Array, squares: Array) -> None:
        """w's share of the variance: the slope of the squared residuals on its relative level."""
        if len(level) > 1 and level.std() > 0:
            level = level / level.mean() - 1
            size = level @ level
            error = 3 * float(np.linalg.norm(level * (squares - 1))) / size
            if error < 1:
                self.share[output] = np.clip(level @ squares / size, 0.03, 0.97)
                self.share_error[output] = max(error, 0.05)


def _autocovariances(x: Array) -> Array:
    """Σ x[t] x[t + k] for each column, with the lags in FFT order."""
    size = fft.next_fast_len(len(x) + _GRID, real=True)
    sums = fft.irfft(np.abs(fft.rfft(x.T, size)) ** 2, size)
    return np.hstack([sums[:, : _GRID // 2], sums[:, -_GRID // 2 :]])


def _slopes(model: Chain, x: Array) -> tuple[Array, Array]:
    """E f′(x + w), by Stein's lemma E[f(x + w) w] / var w; and its variance as a density in x."""
    spreads = np.maximum(np.sqrt(noise_variances(model.links.w)), 0.1 * x.std(axis=0) + 1e-150)
    slopes, widths = [], []
    for f, one, spread in zip(model.links.f, x.T, spreads, strict=True):
        grid = np.linspace(one.min(), one.max(), 129)
        values = (
            f(grid[:, None] + spread * _NODES) @ (_WEIGHTS * _NODES) / (_WEIGHTS.sum() * spread)
        )
        slopes.append(np.interp(one, grid, np.nan_to_num(values)))
        density = np.abs(np.nan_to_num(values)) + 1e-300
        widths.append(np.cov(grid, aweights=density / density.max(), ddof=0))
    return np.column_stack(slopes), np.array(widths)
