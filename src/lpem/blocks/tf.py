"""Linear blocks: transfer functions in powers of q⁻¹."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpem.blocks import convert
from lpem.blocks.block import Block, as_sequence
from lpem.blocks.param import Coefficient, Param
from lpem.blocks.shift import Shifted
from lpem.data.signals import Array, as_real, check_count

MAX_POLES = 100
MAX_NUMERATOR = 1000
MAX_DELAY = 10_000


class TF(Block):
    """A transfer function num(q⁻¹) / den(q⁻¹), in ascending powers as `lfilter` takes them.

    Coefficients are numbers (fixed) or `Param`s (estimated). Both polynomials are divided by
    `den[0]`, which must be a number. `dt`, the sample time, only travels with the block to and
    from other libraries.

    Examples
    --------
    >>> G = TF([0, 1], [1, -0.7])
    >>> G.poles, G.delay
    (array([0.7]), 1)
    """

    #: Leading zeros of the numerator. `terms` holds the `nb` coefficients after them, then a1, ...
    delay: int
    nb: int
    dt: float | None

    def __init__(self, num: Any, den: Any = (1,), *, dt: float | None = None) -> None:
        b = as_sequence(num, "num", MAX_DELAY + MAX_NUMERATOR)
        lead, *a = as_sequence(den, "den", MAX_POLES + 1)
        if lead is None or isinstance(lead, Param) or lead == 0:
            raise ValueError(f"den[0] is {lead!r}; it must be a number other than zero")
        if lead != 1:
            b, a = ([c if c is None else c / lead for c in side] for side in (b, a))
        delay = next((i for i, c in enumerate(b) if c != 0), 0)
        nb = check_count(len(b) - delay, "the length of num after its delay", 1, MAX_NUMERATOR)
        terms = {f"b{i}": b[i] for i in range(delay, len(b))}
        terms |= {f"a{i}": c for i, c in enumerate(a, 1)}
        super().__init__(terms, delay=delay, nb=nb, dt=convert.check_sample_time(dt))

    @classmethod
    def free(cls, nb: int, na: int, nk: int = 0) -> TF:
        """`nb` unknown numerator coefficients after `nk` samples of delay, and `na` poles."""
        nb = check_count(nb, "nb", 1, MAX_NUMERATOR)
        na, nk = check_count(na, "na", 0, MAX_POLES), check_count(nk, "nk", 0, MAX_DELAY)
        return cls([0] * nk + [None] * nb, [1] + [None] * na)

    @classmethod
    def from_scipy(cls, system: Any) -> TF:
        """From a `scipy.signal.dlti` in any form, or a tuple such as `cont2discrete` returns."""
        num, den, dt = convert.from_scipy(system)
        return cls(num, den, dt=dt)

    @classmethod
    def from_control(cls, system: Any) -> TF:
        """From a discrete-time transfer function or state-space system of python-control."""
        num, den, dt = convert.from_control(system)
        return cls(num, den, dt=dt)

    def to_scipy(self, dt: float | None = None) -> Any:
        """As a `scipy.signal.dlti` with the same response, and the sample time `dt` or its own.

        Examples
        --------
        >>> system = TF([0, 0, 1], [1, -0.7]).to_scipy(dt=0.1)
        >>> system.num, system.den, system.dt
        (array([1.]), array([ 1. , -0.7,  0. ]), 0.1)
        """
        return convert.to_scipy(*self._exported(dt))

    def to_control(self, dt: float | None = None) -> Any:
        """For python-control, with the same response, and the sample time `dt` or its own."""
        return convert.to_control(*self._exported(dt))

    def arguments_to_save(self) -> dict[str, Any]:
        timed = {} if self.dt is None else {"dt": self.dt}
        return {"delay": self.delay, "num": self.num_terms, "den": (1, *self.den_terms), **timed}

    @classmethod
    def from_saved(cls, delay: int, num: list[Any], den: list[Any], dt: float | None = None) -> TF:  # type: ignore[override]
        return cls([0] * check_count(delay, "delay", 0, MAX_DELAY) + num, den, dt=dt)

    def _exported(self, dt: float | None) -> tuple[Array, Array, float | None]:
        self.known_values()
        return self.num, self.den, convert.check_sample_time(dt) or self.dt

    @property
    def na(self) -> int:
        """The number of poles."""
        return len(self.terms) - self.nb

    @property
    def num_terms(self) -> tuple[Coefficient, ...]:
        """The numerator's coefficients after the delay."""
        return self.terms[: self.nb]

    @property
    def den_terms(self) -> tuple[Coefficient, ...]:
        """The denominator's coefficients after the leading 1."""
        return self.terms[self.nb :]

    @property
    def num(self) -> Array:
        """Current numerator, delay included; NaN where no value is known."""
        return np.concatenate([np.zeros(self.delay), self.values[: self.nb]])

    @property
    def den(self) -> Array:
        """Current denominator; NaN where no value is known."""
        return np.array([1.0, *map(float, self.den_terms)])

    @property
    def polynomials(self) -> tuple[Shifted, Shifted]:
        """The numerator after its delay and the denominator, each about its own centre."""
        self.known_values()
        return Shifted.of(self.num_terms), Shifted.of((1.0, *self.den_terms))

    @property
    def poles(self) -> NDArray[Any]:
        """Roots of the denominator in z. Those that a delay adds at the origin are left out."""
        return self.polynomials[1].roots()

    @property
    def zeros(self) -> NDArray[Any]:
        """Roots of the numerator in z."""
        return self.polynomials[0].roots()

    def frequency_response(self, omega: ArrayLike) -> NDArray[np.complex128]:
        """G(e^{iω}) at `omega`, in radians a sample."""
        (num, den), z = self.polynomials, np.exp(1j * as_real(omega, "omega"))
        return z ** (self.na + 1 - self.nb - self.delay) * num(z) / den(z)
