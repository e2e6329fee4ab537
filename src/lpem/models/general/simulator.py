"""Any causal model that the user can simulate."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from lpem._core.general.ensemble import add_products, refusal
from lpem.blocks.block import Code
from lpem.blocks.param import Param
from lpem.data.signals import MAX_CHANNELS, Array, Experiment, as_real, generator
from lpem.models.general.ensemble.point import SimulatedPoint
from lpem.models.general.ensemble.simulated import (
    MAX_REALISATIONS,
    Plan,
    SimulatedModel,
    band_width,
)
from lpem.models.general.model import call, check_callable, user_input

_CHUNK = 2**20  # samples of all realisations in one call of fn: 8 MB for each output
_LEAST_CHUNK = 16
_DIVERGED = 1e75  # beyond this, the squares of the moments would overflow


class Simulator(SimulatedModel):
    """A model given by a function that simulates it.

    Parameters
    ----------
    fn : callable
        `fn(u, p, rng, size)` returns `size` independent realisations of the output, of shape
        (size, N) or (size, N, ny). `p` maps names to values. All randomness must come from the
        NumPy generator `rng`, which repeats its draws at every `p`.
    params : list of Param
    realisations, band : int, optional
        The realisations behind the moments, and the earlier samples that the predictor uses.
        Both are chosen by a trial run if left out.

    Examples
    --------
    >>> from lpem import Param
    >>> def fn(u, p, rng, size):
    ...     return p["gain"] * u * rng.exponential(size=(size, len(u)))
    >>> Simulator(fn, params=[Param("gain", 2)]).mean([1.0, 3.0]).round()
    array([2., 6.])
    """

    initial_modes = ("estimate", "zero")
    fn: Callable[..., Any]
    sizes = tuple(2**k for k in range(9, 15))
    noisy_mean = True
    rate, most = 1.0, 4000

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Sequence[Param] = (),
        *,
        realisations: int | None = None,
        band: int | None = None,
    ) -> None:
        options = self._options(realisations, band, MAX_REALISATIONS)
        super().__init__(params, fn=check_callable(fn, "fn"), **options)

    def arguments_to_save(self) -> dict[str, Any]:
        sizes = {"realisations": self.realisations, "band": self.band}
        return {"fn": Code(self.fn), "params": self.terms, **sizes}

    def at(self, theta: Array, initial: str, directions: Array | None = None) -> SimulatorPoint:
        return SimulatorPoint(self, theta, directions)

    def without_process_noise(self) -> NoReturn:
        """Refused: the library cannot tell the noises in `fn` apart."""
        raise ValueError("process_noise is False, but only fn knows the noise of a Simulator")

    def realise(
        self, experiment: Experiment, initial: str, rng: np.random.Generator | None
    ) -> Array:
        if rng is None:
            raise ValueError("noise is False, but only fn knows the noise of a Simulator; use mean")
        y = self.draw(self.theta(), experiment, rng, 1)[0]
        if not (finite := np.isfinite(y).all(axis=1)).all():
            raise refusal("fn", y[np.argmin(finite)], int(np.argmin(finite)))
        return y.copy()

    def draw(
        self, theta: Array, experiment: Experiment, rng: np.random.Generator, size: int
    ) -> Array:
        """`size` realisations, (size, N, ny)."""
        if size == len(experiment):  # then the first two axes could be swapped unnoticed
            return self.draw(theta, experiment, rng, size + 1)[:size]
        y = call(self.fn, "fn", user_input(experiment), self.arguments(theta), rng, size)
        y, (samples, ny) = as_real(y, "what fn returns"), experiment.y.shape
        channels = y.shape[2] if y.ndim == 3 else 1
        fits = channels == ny if ny else 0 < channels <= MAX_CHANNELS
        if y.shape[:2] != (size, samples) or y.ndim > 3 or not fits:
            wanted = (size, samples, ny) if ny > 1 else (size, samples)
            raise ValueError(
                f"fn returned shape {y.shape}; it must be {wanted}: "
                "realisations, then samples, then any channels"
            )
        return y.reshape(size, samples, channels)


class SimulatorPoint(SimulatedPoint):
    """The moments of a `Simulator` at one θ."""

    model: Simulator

    def tally(
        self,
        theta: Array,
        experiment: Experiment,
        start: Array | None,
        plan: Plan,
        samples: int | None = None,
    ) -> tuple[Array, Array]:
        if samples is not None:
            experiment = self.model.excerpt(experiment, samples)
        chunk = max(_CHUNK // len(experiment), _LEAST_CHUNK)
        chunks = -(-plan.size // chunk)
        for index, rng in enumerate(generator(plan.seed, "moments").spawn(chunks)):
            y = self.model.draw(theta, experiment, rng, (plan.size + index) // chunks)[:, :samples]
            ny, entries = y.shape[2], y.reshape(len(y), -1)
            with np.errstate(all="ignore"):
                sums = _checked(entries.sum(axis=0), entries, ny)
            if not index:  # products about the mean of the first chunk lose no digits
                total, centre = np.zeros_like(sums), sums / len(y)
                products = np.zeros((band_width(plan, ny), len(sums)))
            total += sums
            if len(products):
                add_products(np.ascontiguousarray(entries), centre, products)
                _checked(np.sqrt(products[0]), entries, ny)
        mean, left = total / plan.size, plan.size - len(products)
        gap = mean - centre
        for k, row in enumerate(products[: len(gap)]):
            row[k:] -= plan.size * gap[k:] * gap[: len(gap) - k]
        # This divisor makes E[e²/λ] = 1 for Gaussian outputs, though μ, L and Λ are estimates.
        scale = (plan.size + 1) / ((left - 1) * (left - 2))
        return mean.reshape(-1, ny), np.multiply(products.T, scale, order="C")


def _checked(sums: Array, entries: Array, ny: int) -> Array:
    """`sums` over the rows of `entries`, unless one is NaN or has run away."""
    if not (sound := np.abs(sums) < _DIVERGED).all():
        bad = int(np.argmin(sound))
        raise refusal("fn", entries[:, bad], bad // ny)
    return sums
