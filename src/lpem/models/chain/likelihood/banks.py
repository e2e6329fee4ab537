"""The linear parts of a chain in the observer form that the particle kernels take.

Polynomials in q⁻¹ are arrays (coefficients, L), with one column for each lane.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import companion

from lpem._core.particles.filters import Bank
from lpem.data.signals import Array
from lpem.errors import Infeasible

MAX_STATES = 64
_FOREVER = 2**40
_PROBE = 256


def product(first: Array, second: Array) -> Array:
    """The product of two polynomials."""
    if len(first) > len(second):
        first, second = second, first
    result = np.zeros((len(first) + len(second) - 1, second.shape[1]))
    for power, row in enumerate(first):
        result[power : power + len(second)] += row * second
    return result


class Observer(NamedTuple):
    """(b z + g ε) / (1 + a q⁻¹) with unit white ε, and the covariance `start` of its state."""

    a: Array
    b: Array
    g: Array
    start: Array

    @classmethod
    def of(cls, den: Array, b: Array, g: Array, stationary: bool, states: int = 1) -> Observer:
        """The form with at least `states` states, at rest but for the noise."""
        n = max(len(den) - 1, len(b), len(g), states)
        if n > MAX_STATES:
            raise ValueError(
                f"the model's filters need {n} states, and the likelihood methods take {MAX_STATES}"
            )
        a, b, g = _padded(den[1:], n), _padded(b, n), _padded(g, n)
        return cls(a, b, g, _reach(a, g.T[..., None], _FOREVER if stationary else 1)[0])

    def with_unknown_past(self, num: Array, variance: Array, samples: int) -> Observer:
        """With the state left by an unknown input through `num`, over `samples` before the start.

        That input is a level plus white noise, each of this `variance`.
        """
        drive = _transition(self.a) @ _padded(num, len(self.a)).T[..., None]
        white, level = _reach(self.a, drive, samples)
        past = white + level * level.transpose(0, 2, 1)
        return self._replace(start=self.start + variance[:, None, None] * past)

    @property
    def has_memory(self) -> bool:
        return len(self.a) > 1 or bool(self.a.any())

    def bank(self, seen: NDArray[np.bool_], first: int = 0, blur: Array | None = None) -> Bank:
        """The Kalman filter from sample `first` on; `blur` is the variance of each z's error."""
        return Bank(self.a, self.b, self.g, self.start, seen.view(np.uint8), first, blur)

    def variances(self, samples: int) -> Array:
        """Of the first state in lane 0, with nothing measured; held after `_PROBE` samples."""
        A, P, g = _transition(self.a[:, :1])[0], self.start[0], self.g[:, 0]
        result = np.empty(min(samples, _PROBE))
        for t in range(len(result)):
            result[t], P = P[0, 0], A @ P @ A.T + g[:, None] * g
        return np.pad(result, (0, samples - len(result)), mode="edge")

    def deviation(self, samples: int, start: bool = True) -> float:
        """The largest standard deviation in lane 0 that the noise, or the `start`, causes."""
        noise = _reach(self.a[:, :1], self.g.T[:1, :, None], samples)[0]
        return float(np.sqrt(max(noise[0, 0, 0], start * self.start[0, 0, 0])))

    def sharpness(self, driven: bool) -> float:
        """1/width of the density in one measurement, or one z if `driven`, given all the others."""
        bank = self.bank(np.ones(_PROBE, bool))
        pulse, nothing = np.zeros((2, _PROBE, self.a.shape[1]))
        pulse[_PROBE // 2] = 1
        e = bank.innovations(nothing, pulse) if driven else bank.innovations(pulse, nothing)
        return float(np.sqrt(bank.precision[:, 0] @ e[:, 0] ** 2))


def log_scales(bank: Bank) -> Array:
    """(N, L): the logarithm of the constant in each measurement's density."""
    return np.log(np.where(bank.precision > 0, bank.precision / (2 * np.pi), 1.0)) / 2


def _padded(polynomial: Array, n: int) -> Array:
    result = np.zeros((n, polynomial.shape[1]))
    result[: len(polynomial)] = polynomial
    return result


def _transition(a: Array) -> Array:
    return np.array([companion(np.append(1.0, lane)).T for lane in a.T])


def _reach(a: Array, drive: Array, samples: int) -> tuple[Array, Array]:
    """Σ Aᵏ d (Aᵏ d)ᵀ and Σ Aᵏ d over at least `samples` terms, by doubling."""
    squares = drive * drive.transpose(0, 2, 1)
    if samples == 1 or (len(a) == 1 and not a.any()):
        return squares, drive
    A = _transition(a)
    with np.errstate(all="ignore"):
        for _ in range((samples - 1).bit_length()):
            more = A @ squares @ A.transpose(0, 2, 1)
            squares, drive, A = squares + more, drive + A @ drive, A @ A
            if more.max() <= 1e-16 * squares.max() < np.inf:
                return squares, drive
    if samples == _FOREVER or not np.isfinite(squares).all():
        raise Infeasible("a filter is unstable, so its state has no finite variance")
    return squares, drive
