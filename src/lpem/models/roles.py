"""What each parameter of a model is to the estimators."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lpem.data.signals import Mask


class Roles(NamedTuple):
    """Masks over θ, and what the noise is like."""

    #: μ is free of them.
    noise_only: Mask
    #: Variances and covariances.
    variances: Mask
    #: Those of the process noise alone: its variances, and the coefficients of its filter.
    process: Mask
    #: Variances of the process noise that other parameters can stand in for in μ.
    masked: Mask
    #: Those of them for which they can do so in full, so that μ says nothing of them.
    hidden: Mask
    #: Those that the default fits to Σ: the noises', and those that can stand in for them.
    with_noise: Mask
    #: Covariances between the outputs' noises, where the default fits each output as if alone.
    between: Mask
    #: The errors are linear in them, as long as Σ is held or free of them.
    linear: Mask
    offsets: Mask
    #: For each output, the index of the variance of its measurement noise, or −1.
    measurement: tuple[int, ...] = ()
    #: Whether Σ may depend on the parameters of μ.
    process_noise: bool = True
    #: Whether Σ is a multiple of the identity.
    white: bool = False
    #: Whether the errors are those of a linear system, whose start values include the noise.
    exact: bool = False
    #: Whether the start values leave errors like those of the fit, once the offsets are set.
    near_start: bool = False

    @classmethod
    def plain(cls, noise_only: Mask) -> Roles:
        """For a model of which no more is known."""
        none, every = np.zeros_like(noise_only), np.ones_like(noise_only)
        return cls(noise_only, none, none, none, none, every, none, none, none)

    @property
    def mean(self) -> Mask:
        """Those that μ tells. The colour of a process noise reaches it only through a variance."""
        return ~(self.noise_only | (self.process & ~self.variances))

    @property
    def told(self) -> Mask:
        """Those that a fit of μ searches."""
        return self.mean & ~self.hidden
