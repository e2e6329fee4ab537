"""Transfer functions to and from scipy.signal and python-control.

Both write a discrete system in descending powers of z, and `TF` in ascending powers of q⁻¹. The
coefficients agree once the two polynomials have one length: a `TF` is padded on the right, and
a polynomial in z on the left.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lpem.blocks.param import as_number
from lpem.data.signals import Array, as_real

#: Seconds a sample, or None where that is not stated.
SampleTime = float | None


def check_sample_time(dt: Any) -> SampleTime:
    """`dt` as a positive number. None and True, which both libraries use, mean not stated."""
    if dt is None or dt is True:
        return None
    if as_number(dt, "dt") <= 0:
        raise ValueError(f"dt is {dt}; a sample time must be positive")
    return float(dt)


def to_scipy(num: Array, den: Array, dt: SampleTime) -> Any:
    """A `scipy.signal.dlti`."""
    from scipy import signal

    # The constructor would drop leading coefficients below 1e-14, whatever the units.
    system = signal.dlti([1.0], [1.0], dt=dt or True)
    system.num, system.den = _in_z(num, den)
    return system


def to_control(num: Array, den: Array, dt: SampleTime) -> Any:
    """A `control.TransferFunction`."""
    return _control().tf(*_in_z(num, den), dt or True)


def from_scipy(system: Any) -> tuple[Array, Array, SampleTime]:
    """num, den and dt of a `scipy.signal.dlti`, or of a tuple that ends in dt."""
    from scipy import signal

    if isinstance(system, signal.lti):
        raise ValueError("system is in continuous time; sample it with system.to_discrete(dt)")
    if isinstance(system, tuple) and 3 <= len(system) <= 5:
        *parts, dt = system
    elif isinstance(system, signal.dlti):
        names = next(n for n in (["num", "den"], "ABCD", _ROOTS) if hasattr(system, n[-1]))
        parts, dt = [getattr(system, name) for name in names], system.dt
    else:
        raise TypeError(f"system must be a scipy.signal.dlti or (num, den, dt), not {system!r}")
    if len(parts) == 4:
        return *_from_state_space(*signal.abcd_normalize(*parts)), check_sample_time(dt)
    num, den = signal.zpk2tf(*parts) if len(parts) == 3 else parts
    _check_single(len(np.atleast_2d(num)), 1)
    return *_in_delays(num, den), check_sample_time(dt)


def from_control(system: Any) -> tuple[Array, Array, SampleTime]:
    """num, den and dt of a python-control transfer function or state-space system."""
    control = _control()
    if not isinstance(system, control.TransferFunction | control.StateSpace):
        raise TypeError(f"system must be a control.TransferFunction or StateSpace, not {system!r}")
    if system.isctime(strict=True):
        raise ValueError("system is in continuous time; sample it with system.sample(dt)")
    _check_single(system.noutputs, system.ninputs)
    if isinstance(system, control.StateSpace):
        return *_from_state_space(*control.ssdata(system)), check_sample_time(system.dt)
    return *_in_delays(system.num[0][0], system.den[0][0]), check_sample_time(system.dt)


_ROOTS = ["zeros", "poles", "gain"]


def _control() -> Any:
    try:
        import control
    except ImportError:
        raise ImportError("this needs python-control: pip install 'lpem[control]'") from None
    return control


def _check_single(outputs: int, inputs: int) -> None:
    if (outputs, inputs) != (1, 1):
        raise ValueError(
            f"system has {outputs} outputs and {inputs} inputs, but a TF has one of each; "
            "convert each pair and nest them as G[output][input]"
        )


def _from_state_space(*matrices: Any) -> tuple[Array, Array]:
    """num is den times the impulse response, in which a delay and a small gain stay exact.

    Both libraries subtract two characteristic polynomials, which leaves rounding in their place.
    """
    A, B, C, D = (as_real(matrix, "system") for matrix in matrices)
    _check_single(*D.shape)
    rounding, x, bound = 16 * len(A) * np.finfo(float).eps, B[:, 0], np.abs(B[:, 0])
    response, sizes = [D[0, 0]], [abs(D[0, 0])]
    for _ in A:
        response.append(C[0] @ x)
        sizes.append(np.abs(C[0]) @ bound)
        x, bound = A @ x, np.abs(A) @ np.abs(x) + np.abs(x)
    den = np.atleast_1d(np.poly(np.linalg.eigvals(A))).real
    num, terms = (np.convolve(*pair)[: len(den)] for pair in ((den, response), (abs(den), sizes)))
    num, den = num * (abs(num) > rounding * terms), den * (abs(den) > rounding * abs(den).max())
    return _trimmed(num, "b"), _trimmed(den, "b")


def _in_z(num: Array, den: Array) -> tuple[Array, Array]:
    length = max(len(num), len(den))
    num, den = (np.pad(side, (0, length - len(side))) for side in (num, den))
    return _trimmed(num, "f"), den


def _in_delays(num: Any, den: Any) -> tuple[Array, Array]:
    num, den = (_trimmed(as_real(side, "system").ravel(), "f") for side in (num, den))
    if len(num) > len(den):
        raise ValueError(
            f"system is not causal: its numerator has degree {len(num) - 1} in z, "
            f"and its denominator {len(den) - 1}"
        )
    return _trimmed(np.pad(num, (len(den) - len(num), 0)), "b"), _trimmed(den, "b")


def _trimmed(polynomial: Array, end: Any) -> Array:
    return np.trim_zeros(polynomial, end) if polynomial.any() else np.zeros(1)
