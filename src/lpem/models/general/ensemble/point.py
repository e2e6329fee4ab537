"""Simulated moments at one θ, and their derivatives."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lpem.data.signals import Array, Experiment
from lpem.models.general.ensemble.grid import Grid, find_grid
from lpem.models.general.ensemble.pilot import SAMPLES, SEEDS, Pilot
from lpem.models.general.ensemble.simulated import Plan, SimulatedModel, fingerprint
from lpem.models.general.forms import Autoregressive, Form
from lpem.models.general.model import GeneralPoint, seen_entries

_AUTOMATIC_BAND = 32
_MEAN_SEED = 2**40


class SimulatedPoint(GeneralPoint):
    """Simulated moments at one θ."""

    model: SimulatedModel

    @abstractmethod
    def tally(
        self,
        theta: Array,
        experiment: Experiment,
        start: Array | None,
        plan: Plan,
        samples: int | None = None,
    ) -> tuple[Array, Array]:
        """μ (N, ny) and the band of Σ out to `plan.lags` samples, from `plan.size` realisations.

        Without lags the band is empty. With `samples`, it may stop after that many.
        """

    @property
    def memory(self) -> int:
        return super().memory if self.model.plan is None else self.model.plan.memory

    def warm_up(self, experiment: Experiment) -> int:
        """Samples to run before the record starts."""
        return 0

    def grid(self, experiment: Experiment) -> Grid:
        """The grid on which to simulate the parameters with which the moments jump."""
        size, start = min(127, self.model.size_for(0)), self._start(experiment, None)

        def run(theta: Array, seed: int) -> Array:
            plan = Plan(size, size, 0, seed=SEEDS[seed])
            mean, band = self.tally(theta, experiment, start, plan, SAMPLES)
            return np.array([mean.ravel(), np.sqrt(2 * band[:, 0])])

        return find_grid(run, self.theta, self.model.parameters)

    def first(self, theta: Array, experiment: Experiment, start: Array | None) -> Array:
        plan = self._plan(experiment)
        # In a fit, μ has draws of its own: an error that it shared with a weight would bias θ.
        seed = plan.seed + _MEAN_SEED * (plan.theta is not None)
        plan = replace(plan, size=plan.mean_size, lags=None, seed=seed)
        return self._interpolated(theta, experiment, start, plan)[0]

    def both(self, theta: Array, experiment: Experiment, start: Array | None) -> tuple[Array, Form]:
        mean, band = self._interpolated(theta, experiment, start, self.full_plan(experiment))
        return mean, Autoregressive(band, seen_entries(experiment, mean))

    def slopes(
        self, fn: Callable[[Array], Array], x: Array, value: Array, lower: Array, upper: Array
    ) -> Array:
        """Forward differences: six digits are plenty, and each call is a whole simulation."""
        slopes, size = np.zeros((len(x), *value.shape)), np.abs(value).max() or 1.0
        for i, centre in enumerate(x):
            longest = min(1e-2 * max(abs(centre), 1.0), (upper[i] - lower[i]) / 2)
            step = min(1e-6 * (abs(centre) or 1.0), longest)
            for _ in range(3):
                for sign in (1, -1) if centre + step <= upper[i] else (-1,):
                    moved = x.copy()
                    moved[i] = max(centre + sign * step, lower[i])
                    rise = fn(moved) - value
                    if np.isfinite(change := np.abs(rise).max() / size):
                        break
                # Below 1e-14 the change is rounding; near it, or when large, it is inexact.
                if not change < 1e-14:
                    slopes[i] = rise / ((moved[i] - centre) or np.nan)
                if change > 1e-3:
                    step *= 1e-5 / change
                elif change < 1e-10 and step < longest:
                    step = min(max(step * 1e4, 1e-6 * longest * (change < 1e-14)), longest)
                else:
                    break
        return np.moveaxis(slopes, 0, -1)

    def pilot(self, experiment: Experiment, plan: Plan) -> Pilot:
        """Two independent runs at this θ, with as many lags as `plan.size` can carry."""
        ny = self.model.ny or experiment.y.shape[1] or self.mean(experiment).value.shape[1]
        lags = self.model.band
        if lags is None:
            lags = max(min(_AUTOMATIC_BAND, min(plan.size // 4, 128) // ny - 1), 0)
        start, lags = self._start(experiment, None), min(lags, len(experiment) - 1)
        plans = (replace(plan, lags=lags, seed=seed) for seed in SEEDS)
        return Pilot(*(self.tally(self.theta, experiment, start, p, SAMPLES) for p in plans))

    def _interpolated(
        self, theta: Array, experiment: Experiment, start: Array | None, plan: Plan
    ) -> tuple[Array, Array]:
        if plan.grid is None or not plan.grid.cells.any():
            return self.tally(theta, experiment, start, plan)
        runs = self.kept(experiment, f"vertices for {plan.lags} lags", dict[Any, Any])
        mean: Any = 0.0
        band: Any = 0.0
        for weight, vertex in plan.grid.corners(theta, self.model.parameters):
            if not weight:
                continue
            key = vertex.tobytes(), None if start is None else start.tobytes()
            run = runs.get(key) or self.tally(vertex, experiment, start, plan)
            if theta is self.theta and self.directions.size:  # differences meet the same vertices
                runs[key] = run
            mean, band = mean + weight * run[0], band + weight * run[1]
        return mean, band

    def _plan(self, experiment: Experiment) -> Plan:
        """The frozen plan, or one that depends on u alone, as a causal predictor must."""
        plan = self.model.plan
        if plan is None:
            size = self.model.size_for(np.clip(2**23 / len(experiment), 1000, 4000))
            plan = Plan(size, size)
        if plan.warm_up is None:
            warm_up = self.kept(experiment, "warm-up", lambda: self.warm_up(experiment))
            plan = replace(plan, warm_up=warm_up)
        if plan.grid is None and self.directions.size:
            plan = replace(plan, grid=self.kept(experiment, "grid", lambda: self.grid(experiment)))
        if len(plan.streams) > 1:
            plan = replace(plan, seed=plan.seed + plan.streams.get(fingerprint(experiment), 0))
        return plan

    def full_plan(self, experiment: Experiment) -> Plan:
        """The plan for μ and Σ of this record, with its lags chosen."""
        plan = self._plan(experiment)
        lags = self.model.band if plan.lags is None else plan.lags
        if lags is None:
            lags = self.kept(experiment, "lags", lambda: self.pilot(experiment, plan).lags())
        return replace(plan, lags=lags)
