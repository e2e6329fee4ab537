"""Standard errors of poles, zeros, frequency responses and curves, by the delta method."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpem.blocks.block import Block
from lpem.blocks.nonlinear import Nonlinearity
from lpem.blocks.param import Param
from lpem.blocks.shift import Shifted
from lpem.blocks.tf import TF
from lpem.data.signals import Array, as_real, check_choice
from lpem.inference.uncertainty import Uncertainty, quantile


class Band(NamedTuple):
    """Values with their standard errors, point by point."""

    value: Array
    stderr: Array

    def conf_int(self, level: float = 0.95) -> tuple[Array, Array]:
        """`(low, high)` for each value."""
        half = quantile(level) * self.stderr
        return self.value - half, self.value + half


class ComplexBand(NamedTuple):
    """Complex values, with bands for their parts. Phases are in radians."""

    value: NDArray[np.complex128]
    real: Band
    imag: Band
    magnitude: Band
    phase: Band


def curve(f: Nonlinearity, x: ArrayLike, uncertainty: Uncertainty) -> Band:
    """f(x) for a nonlinear block of a fitted model."""
    _check(f, Nonlinearity, "f")
    x, c = as_real(x, "x"), f.known_values()
    gradient = f.gradient(x.ravel(), c).T @ _by_parameter(f, uncertainty)
    return Band(f.evaluate(x, c), uncertainty.propagate(gradient).reshape(x.shape))


def frequency_response(G: TF, omega: ArrayLike, uncertainty: Uncertainty) -> ComplexBand:
    """G(e^{iω}) for a linear block of a fitted model, at `omega` in radians a sample."""
    _check(G, TF, "G")
    omega = np.atleast_1d(as_real(omega, "omega"))
    value, z = G.frequency_response(omega), np.exp(1j * omega)[..., None]
    # G = zᵈ B/A, so ∂G/∂B = zᵈ/A and ∂G/∂A = −G/A.
    num, den = G.polynomials
    by_num = z ** (G.na + 1 - G.nb - G.delay) * (z - num.centre) ** np.arange(G.nb)[::-1]
    by_den = -value[..., None] * (z - den.centre) ** np.arange(G.na)[::-1]
    gradient = np.concatenate([by_num, by_den], axis=-1) / den(z)
    band = _complex(value, gradient @ _by_parameter(G, uncertainty), uncertainty)
    turned = G.delay * omega  # a long delay may go round several times between two frequencies
    phase = np.unwrap(band.phase.value + turned) - turned
    return band._replace(phase=Band(phase, band.phase.stderr))


def poles(G: TF, uncertainty: Uncertainty) -> ComplexBand:
    """The poles of a linear block of a fitted model. Errors grow without bound as two meet."""
    _check(G, TF, "G")
    by_parameter = _by_parameter(G, uncertainty)
    lead = np.zeros((1, by_parameter.shape[1]))
    return _roots(G.polynomials[1], np.vstack([lead, by_parameter[G.nb :]]), uncertainty)


def zeros(G: TF, uncertainty: Uncertainty) -> ComplexBand:
    """The zeros of a linear block of a fitted model."""
    _check(G, TF, "G")
    return _roots(G.polynomials[0], _by_parameter(G, uncertainty)[: G.nb], uncertainty)


def _roots(shifted: Shifted, by_parameter: Array, uncertainty: Uncertainty) -> ComplexBand:
    # P(z) = 0 gives ∂z/∂c_k = −z^(n−k) / P'(z).
    polynomial, centre = shifted
    z = np.roots(polynomial).astype(complex)
    slope = np.polyval(np.polyder(polynomial), z)
    gradient = -np.vander(z, len(polynomial)) @ by_parameter
    return _complex(
        z + centre, gradient / np.where(slope == 0, 1e-100, slope)[:, None], uncertainty
    )


def _complex(value: Any, gradient: Any, uncertainty: Uncertainty) -> ComplexBand:
    size, angle = np.abs(value), np.angle(value)
    turned = gradient * np.exp(-1j * angle)[..., None]
    across = uncertainty.propagate(turned.imag)
    return ComplexBand(
        value,
        Band(value.real, uncertainty.propagate(gradient.real)),
        Band(value.imag, uncertainty.propagate(gradient.imag)),
        Band(size, uncertainty.propagate(turned.real)),
        Band(angle, np.divide(across, size, out=np.full_like(size, np.inf), where=size > 0)),
    )


def _by_parameter(block: Block, uncertainty: Uncertainty) -> Array:
    """The derivative of its coordinates by those of the model."""
    matrix = np.zeros((len(block.terms), len(uncertainty.names)))
    for row, term in enumerate(block.terms):
        if isinstance(term, Param):
            name = check_choice(term.name, "parameter", uncertainty.names)
            matrix[row, uncertainty.names.index(name)] = term.gain
    return matrix


def _check(block: Any, kind: type, name: str) -> None:
    if not isinstance(block, kind):
        raise TypeError(f"{name} must be one {kind.__name__} of the fitted model, not {block!r}")
