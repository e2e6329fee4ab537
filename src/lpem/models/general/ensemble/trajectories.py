"""The moments of a `StateSpace`, from trajectories that all advance together."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # its optimize loads on first use

from lpem._core.general.ensemble import Tally, propagate
from lpem.data.signals import Array, Experiment
from lpem.errors import Infeasible
from lpem.models.general.ensemble.lattice import MULTIPLIERS, lattice
from lpem.models.general.ensemble.point import SimulatedPoint
from lpem.models.general.ensemble.simulated import Plan, band_width

if TYPE_CHECKING:
    from lpem.models.general.state_space import StateSpace, System

_MAX_WARM_UP = 2**15
_START_DRAWS = -(2**50)  # the lattice's draws for P0, apart from those of any sample


class StateSpacePoint(SimulatedPoint):
    """The moments of a `StateSpace` at one θ."""

    model: StateSpace

    def __init__(
        self, model: StateSpace, theta: Array, initial: str, directions: Array | None
    ) -> None:
        super().__init__(model, theta, directions)
        self.system = model.system(self.theta)
        self.initial = initial if self.system.x0 is None else "zero"
        self.states = model.nx if self.initial == "estimate" else 0

    def equilibrium(self, experiment: Experiment) -> Array:
        return self._rest(experiment)[: self.states].copy()

    def state_spread(self, experiment: Experiment) -> Array:
        """Thrice the distance from rest that the input and the noise take each state to."""
        if not self.states:
            return np.empty((0, 0))
        rest, noise = self._rest(experiment)[:, None], lattice(31, 0)
        x, reach = np.repeat(rest, 31, axis=1), np.zeros(self.states)
        marks = np.unique(np.linspace(0, min(len(experiment), 512), 17).astype(int))
        for first, last in pairwise(marks):
            tally = Tally((last - first) * self.model.ny, 31, 0)
            self.run(self.system, experiment.u, x, noise, first, last, tally)
            reach = np.maximum(reach, np.sqrt(np.mean((x - rest) ** 2, axis=1)))
        return np.diag(3 * np.where(reach > 0, reach, np.maximum(np.abs(rest[:, 0]), 1.0)))

    def reach(self, experiment: Experiment, start: Array) -> int:
        plan, samples = self.model.plan, len(experiment)
        if plan is None or plan.lags is None:  # then a part of the record gets a plan of its own
            return samples
        nudge = 1e-4 * (np.abs(start) + (start == 0)) * np.sqrt(np.arange(2, self.states + 2))
        ensembles = [np.repeat(x[:, None], 31, axis=1) for x in (start, start + nudge)]
        first, last = 0, 48
        while 4 * last < samples:
            try:
                for x in ensembles:
                    tally = Tally((last - first) * self.model.ny, 31, 0)
                    self.run(self.system, experiment.u, x, lattice(31, 0), first, last, tally)
            except Infeasible:
                break
            gaps = np.abs(ensembles[0] - ensembles[1]).max(axis=1)
            if np.all(gaps <= 1e-7 * nudge + 1e-14 * np.abs(ensembles[0]).max(axis=1)):
                return last + plan.lags
            first, last = last, 3 * last // 2
        return samples

    def origin(self, system: System, experiment: Experiment, start: Array | None) -> Array:
        """The mean of the first state, which under "periodic" is that of the warm-up."""
        if system.x0 is not None:
            return system.x0
        if self.initial == "zero":
            return np.zeros(self.model.nx)
        return self._rest(experiment) if start is None else start

    def start_root(self, system: System) -> Array:
        """The root of the first state's covariance: P0, or for an unknown state by default Q.

        An unknown state with no noise could match y[0] exactly, and OL-WQPEM would fall without
        bound as R went to zero.
        """
        return system.Q_root if self.states and not system.P0_root.size else system.P0_root

    def warm_up(self, experiment: Experiment) -> int:
        """Samples after which the states have forgotten how they began, to seven digits."""
        if self.initial != "periodic":
            return 0
        before, samples = None, 16
        while samples <= _MAX_WARM_UP:
            x = np.repeat(self._rest(experiment)[:, None], 31, axis=1)
            self.run(self.system, experiment.u, x, lattice(31, 0), -samples, 0, Tally(0, 31, 0))
            if before is not None:
                gaps = np.median(np.abs(x - before), axis=1)
                if np.all(gaps <= 1e-7 * np.abs(x).max(axis=1)):
                    return samples
            before, samples = x, 2 * samples
        raise Infeasible(
            f"initial is 'periodic', but the states of f reach no steady state in {_MAX_WARM_UP} "
            "samples; use initial='estimate'"
        )

    def tally(
        self,
        theta: Array,
        experiment: Experiment,
        start: Array | None,
        plan: Plan,
        samples: int | None = None,
    ) -> tuple[Array, Array]:
        system = self.system if theta is self.theta else self.model.system(theta)
        ny, last = self.model.ny, min(len(experiment), samples or len(experiment))
        x = np.repeat(self.origin(system, experiment, start)[:, None], plan.size, axis=1)
        noise = lattice(max(plan.size, min(MULTIPLIERS)), plan.seed)
        if (spread := self.start_root(system)).size:
            x += spread @ noise.draws(_START_DRAWS, spread.shape[1])
        tally = Tally(last * ny, plan.size, band_width(plan, ny))
        self.run(system, experiment.u, x, noise, -(plan.warm_up or 0), last, tally)
        if plan.lags is not None:
            for channel, row in enumerate(system.R):
                tally.band[channel::ny, : channel + 1] += row[channel::-1]
        return tally.mean.reshape(last, ny), tally.band

    def run(
        self, system: System, u: Array, x: Array, noise: Any, first: int, last: int, tally: Tally
    ) -> None:
        """Move the states `x` (nx, M) in place; see `propagate`."""
        f, g = self.model.callbacks(system.p, u, x.shape[1])
        with np.errstate(all="ignore"):
            propagate(f, g, x, system.Q_root, noise, first, last, tally)

    def _rest(self, experiment: Experiment) -> Array:
        return self.kept(experiment, "rest", lambda: self._find_rest(experiment.u[:1]))

    def _find_rest(self, u: Array) -> Array:
        """The state that f keeps under a constant u and no noise; zero if there is none."""
        nx, steps = self.model.nx, 64
        x, f = np.zeros((nx, 1)), self.model.callbacks(self.system.p, u, 1)[0]
        calm = np.zeros((steps, self.system.Q_root.shape[1]))
        try:
            self.run(self.system, u, x, calm, -steps, 0, Tally(0, 1, 0))
            with np.errstate(all="ignore"):
                found = scipy.optimize.root(lambda x: f(x.reshape(nx, 1), 0)[:, 0] - x, x[:, 0])
        except Infeasible:
            return np.zeros(nx)
        settled = np.all(np.abs(found.fun) <= 1e-8 * np.abs(x).max())
        return found.x if settled else np.zeros(nx)
