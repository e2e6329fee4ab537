"""A model as a hidden signal and its measurements: what the likelihood methods talk to.

Derivatives are differences between lanes. `thetas` is (p, L): lane 0 is θ and each other lane is
a close neighbour, and all lanes share the same particles.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from lpem.data.signals import Array, Experiment

#: Independent runs of a random filter, whose spread gives the Monte Carlo error.
RUNS = 4
#: Resampling leaves fewer and fewer distinct pasts, so a score that kept all of its past would
#: grow ever noisier. Shrinking the past toward its mean at this rate keeps the score's mean at 0.
DISCOUNT = 0.96


class Degenerate(ValueError):
    """The particles or nodes cannot follow the data, so any number from them would mislead."""

    def __str__(self) -> str:
        return (
            f"the likelihood cannot be computed reliably: {self.args[0]}. "
            'The prediction-error methods, such as method="auto", do not need it'
        )


class Hidden(ABC):
    """The hidden signal of a model, for one way of starting the records."""

    #: Particles in each run of `filter` unless the user says otherwise.
    particles: int
    #: Whether the terms of `filter` only add up to the right total, with neighbours correlated.
    correlated: bool = False

    @abstractmethod
    def filter(
        self,
        thetas: Array,
        experiment: Experiment,
        samples: int,
        particles: int,
        rng: np.random.Generator,
    ) -> Array:
        """(runs, samples, L): log p(y[t] | earlier y) in lane 0, and its change in the others.

        There is one run if the result is not random, and otherwise `RUNS`.
        """

    @abstractmethod
    def check_sampler(self) -> None:
        """Raise ValueError if ancestor sampling cannot work for this structure."""

    @abstractmethod
    def draw(
        self,
        thetas: Array,
        experiment: Experiment,
        reference: Array | None,
        particles: int,
        rng: np.random.Generator,
    ) -> tuple[Array, Array, Array]:
        """One pass of the conditional particle filter in lane 0, from the path `reference`.

        Returns the new path, then the independent Gaussian errors (rows, L) that make up
        log p(path, y) and their precisions, which are 0 for rows that do not count.
        """
