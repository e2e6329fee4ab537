"""The frequency response from periodic records, with its noise and distortion levels.

At each excited line Y = G U + S + N. The noise N changes from period to period. The nonlinear
distortion S repeats with the input, and changes only with the input's realisation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpem.data.signals import Array, Data, as_data, check_count

Spectrum: TypeAlias = NDArray[np.complex128]

#: A line counts as excited if its power is within 40 dB of the strongest.
_EXCITED = 1e-4


@dataclass(frozen=True, eq=False)
class FrequencyResponse:
    """The best linear approximation at each excited line.

    `G` and the levels have shape (lines,), or (lines, ny, nu) for several channels. The levels
    are standard deviations in the units of `G`, and NaN where the records cannot tell them.

    Attributes
    ----------
    lines, omega : array
        Cycles a period, and radians a sample.
    G : complex array
    noise : array
        The error in `G` that noise causes. It needs two periods.
    total : array
        The error in `G` from noise and distortion together.
    distortion : array
        The nonlinear distortion in one realisation, which no averaging over periods removes.
    """

    lines: NDArray[np.intp]
    omega: Array
    G: Spectrum
    noise: Array
    total: Array
    distortion: Array


def frequency_response(
    u: Any, y: Any, period: int, *, lines: ArrayLike | None = None
) -> FrequencyResponse:
    """The nonparametric frequency response from whole periods in steady state.

    Distortion is read from the spread between experiments, which must then be different
    realisations of the input, such as multisines with new random phases. With no experiment to
    spare, it is read from the output at the lines that were left out within the excited band.

    Parameters
    ----------
    u, y : array or list of arrays
        At least one experiment for each input. A period in which y has a gap is skipped.
    period : int
        Samples a period.
    lines : array of int, optional
        The excited lines, in cycles a period. By default, those within 40 dB of the strongest.

    Examples
    --------
    >>> u = np.tile(np.cos(2 * np.pi * 3 * np.arange(16) / 16), 2)
    >>> response = frequency_response(u, 2 * np.roll(u, 1), period=16)
    >>> response.lines, np.abs(response.G).round(6)
    (array([3]), array([2.]))
    """
    if u is None or y is None:
        raise ValueError(f"{'u' if u is None else 'y'} is None; a frequency response needs both")
    data, period = as_data(u, y), check_count(period, "period", 2)
    if len(data) < data.nu:
        raise ValueError(
            f"u has {data.nu} channels but {len(data)} experiments; telling the inputs apart "
            "takes at least one experiment for each"
        )
    spectra = _spectra(data, period)
    means = np.stack([s.mean(axis=0) for s in spectra], axis=1)  # (line, experiment, channel)
    U, Y = means[..., : data.nu], means[..., data.nu :]
    excited = _excited(U) if lines is None else _checked(lines, period)
    inverse = _left_inverse(U[excited], excited)
    G = np.einsum("kie,keo->kio", inverse, Y[excited])  # (line, nu, ny)

    # Powers in the output of one experiment, averaged over its periods: (line, ny).
    noise = _noise_power([s.take(excited, axis=1) for s in spectra], G)
    if len(data) > data.nu:
        total = _power(Y[excited] - U[excited] @ G).sum(axis=1) / (len(data) - data.nu)
    else:
        total = _power_at_holes(U, Y, excited, G)
    gain = _power(inverse).sum(axis=2)  # diag (UᴴU)⁻¹

    def level(power: Array) -> Array:
        return _shaped(np.sqrt(gain[:, :, None] * power[:, None, :]))

    distortion = len(data) * np.maximum(total - noise, 0)
    omega = 2 * np.pi * excited / period
    return FrequencyResponse(
        excited, omega, _shaped(G), level(noise), level(total), level(distortion)
    )


def _spectra(data: Data, period: int) -> list[Spectrum]:
    """The DFT of [u y] in each complete period: (periods, line, channel) for each experiment."""
    spectra = []
    for index, experiment in enumerate(data):
        where = f" (experiment {index})" if data.listed else ""
        if len(experiment) % period:
            raise ValueError(
                f"u has {len(experiment)} samples{where}, not a whole number of periods of {period}"
            )
        periods = np.concatenate([experiment.u.T, experiment.y.T])
        periods = np.ascontiguousarray(periods).reshape(data.nu + data.ny, -1, period)
        complete = ~np.isnan(periods[data.nu :]).any(axis=(0, 2))
        if not complete.any():
            raise ValueError(f"y has missing samples in every period{where}")
        periods = periods if complete.all() else periods[:, complete]
        # Without the first sample's level, a constant signal has no rounding left at any line.
        periods -= periods[:, :1, :1].copy()
        spectra.append(np.fft.rfft(periods).transpose(1, 2, 0))
    return spectra


def _excited(U: Spectrum) -> NDArray[np.intp]:
    power = _power(U[1:]).mean(axis=1)
    lines = 1 + np.flatnonzero((power > _EXCITED * power.max(axis=0)).all(axis=1))
    if not len(lines):
        raise ValueError("u is constant, or its channels have no excited line in common")
    return lines


def _checked(lines: ArrayLike, period: int) -> NDArray[np.intp]:
    lines = np.sort(lines, axis=None)
    if lines.dtype.kind not in "iu" or not len(lines) or lines[0] < 1 or lines[-1] > period // 2:
        raise ValueError(f"lines must be whole numbers from 1 to {period // 2}, not {lines}")
    return np.flatnonzero(np.bincount(lines.astype(np.intp)))


def _left_inverse(U: Spectrum, lines: NDArray[np.intp]) -> Spectrum:
    scale = np.abs(U).max(axis=(0, 1)) + 1e-300
    U = U / scale
    if U.shape[2] == 1:  # LAPACK would be called once for each line
        least = np.sqrt(_power(U).sum(axis=1))
        inverse = U.conj().swapaxes(1, 2) / np.maximum(least[..., None], 1e-10) ** 2
    else:
        left, least, right = np.linalg.svd(U, full_matrices=False)
        inverse = (left / np.maximum(least[:, None], 1e-10) @ right).conj().swapaxes(1, 2)
    if (weak := least[:, -1] < 1e-10).any():
        raise ValueError(
            f"u does not excite line {lines[weak][0]}, or not in a different way for each channel"
        )
    return inverse / scale[:, None]


def _noise_power(spectra: list[Spectrum], G: Spectrum) -> Array:
    """From the spread of Y − G U between periods, so noise on the input counts too."""
    lines, nu, ny = G.shape
    spare = sum(len(s) - 1 for s in spectra)
    if not spare:
        return np.full((lines, ny), np.nan)
    errors = (s[..., nu:] - np.einsum("pki,kio->pko", s[..., :nu], G) for s in spectra)
    squares = np.sum([_power(e - e.mean(axis=0)).sum(axis=0) for e in errors], axis=0)
    return squares / spare * np.mean([1 / len(s) for s in spectra])


def _power_at_holes(U: Spectrum, Y: Spectrum, excited: NDArray[np.intp], G: Spectrum) -> Array:
    """The output's power at the excited lines, interpolated from unexcited ones between them."""
    # Only odd distortion reaches the lines of an odd multisine, and only odd holes show it.
    stride = 2 if (excited & 1).all() else 1
    unexcited = np.zeros(len(U), dtype=bool)
    unexcited[excited[0] : excited[-1] : stride] = True
    unexcited[excited] = False
    holes = np.flatnonzero(unexcited)
    if not len(holes):
        return np.full(G.shape[::2], np.nan)
    # What little input there is at a hole passes linearly, and is no distortion.
    errors = Y[holes] - U[holes] @ G[np.searchsorted(excited, holes)]
    return np.column_stack([np.interp(excited, holes, p) for p in _power(errors).mean(axis=1).T])


def _power(spectrum: Spectrum) -> Array:
    return spectrum.real**2 + spectrum.imag**2


def _shaped(values: NDArray[Any]) -> NDArray[Any]:
    """(line, nu, ny) as users get it."""
    return values[:, 0, 0] if values.shape[1:] == (1, 1) else values.transpose(0, 2, 1)
