"""The orders of a noise that was given as "auto"."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lpem.errors import Infeasible
from lpem.models.search import Settings, Stage, minimise

_GROSS = 0.05  # a gain in the log variance of the innovations


def with_noise_orders(
    stage: Stage, tolerance: float, settings: Settings, any_colour: bool = False
) -> Stage:
    """`stage`, or the same search with orders raised one at a time while that lowers BIC.

    A score test at the current values picks the order to raise. It can hardly tell a pole from a
    zero, so where a search is cheap the best two are tried.
    With `any_colour`, orders that were given are raised too if they are grossly wrong.
    """
    samples, probe = stage.records.data.observed, replace(settings, max_iter=0)
    price = math.log(samples)
    while True:
        pairs = zip(stage.model.parameters.names, stage.mask, strict=True)
        held, trials = {name for name, searched in pairs if not searched}, []
        process = stage.model.roles.process.nonzero()[0]
        options = list(stage.model.richer_noises(False))
        least = price if options else max(price, _GROSS * samples)
        for richer in options or stage.model.richer_noises(any_colour):
            mask = np.array([name not in held for name in richer.parameters.names])
            if not mask[richer.roles.process].all() and len(process) < richer.roles.process.sum():
                continue  # a process noise that is held keeps its orders
            with suppress(Infeasible):
                trials.append(minimise(richer, stage.records, stage.loss, mask, tolerance, probe))
        trials = [trial for trial in trials if trial.solution.expected > least]
        trials.sort(key=lambda trial: -trial.solution.expected)
        fits = [
            minimise(one.model, one.records, one.loss, one.mask, tolerance, settings)
            for one in trials[: 1 if stage.model.roles.process_noise else 2]
        ]
        if not fits:
            return stage
        best = min(fits, key=lambda fit: fit.solution.at.value)
        if best.solution.at.value > stage.solution.at.value - least:
            return stage
        stage = best._replace(gained=stage.gained + best.gained)
