"""The states of a `StateSpace` model for particle methods."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from lpem._core.general.callback import Callback
from lpem._core.particles.filters import along, conditional_states
from lpem.data.signals import Array, Experiment
from lpem.errors import Infeasible
from lpem.models.likelihood.filters import Lane, Outputs, Shock, particle_filter, quadrature_filter
from lpem.models.likelihood.hidden import Hidden

if TYPE_CHECKING:
    from lpem.models.general.state_space import StateSpace, System


class HiddenStates(Hidden):
    """An unknown start is integrated out, over the range that `predict` takes for it."""

    particles = 512

    def __init__(self, model: StateSpace, initial: str) -> None:
        self.model, self.initial = model, initial
        self._records: dict[Experiment, tuple[Experiment, Array, Array]] = {}

    def filter(
        self,
        thetas: Array,
        experiment: Experiment,
        samples: int,
        particles: int,
        rng: np.random.Generator,
    ) -> Array:
        record, systems = self._systems(thetas, experiment)
        warm_up = len(record) - len(experiment)
        u, y = record.u, record.y[: warm_up + samples]
        lanes = []
        for s in systems:
            f, g = map(_checked, self.model.callbacks(s.p, u, 1))
            lanes.append(Lane(f, g, np.asarray(s.x0), s.P0, s.Q, s.R))
        with np.errstate(all="ignore"):
            if self.model.nx == 1 and systems[0].Q[0, 0] > 0:
                terms = quadrature_filter(lanes, y)
            else:
                terms = particle_filter(lanes, y, particles, rng)
        terms[:, warm_up] += terms[:, :warm_up].sum(axis=1)
        return terms[:, warm_up:]

    def check_sampler(self) -> None:
        Q = self.model.Q
        known = np.isfinite(Q).all()
        if (Q.diagonal() == 0).any() or (known and Shock.of([Q]).rank < len(Q)):
            raise ValueError(
                'method "cpf-saem" cannot fit a model whose Q is singular: the ancestor weights '
                'vanish. Use method="one-step-ml"'
            )

    def draw(
        self,
        thetas: Array,
        experiment: Experiment,
        reference: Array | None,
        particles: int,
        rng: np.random.Generator,
    ) -> tuple[Array, Array, Array]:
        record, systems = self._systems(thetas, experiment)
        w, first = Shock.of([s.Q for s in systems]), Shock.of([s.P0 for s in systems])
        outputs = Outputs.of(record.y, [s.R for s in systems])
        if w.rank < self.model.nx:
            raise Infeasible("Q is singular")
        x0 = np.array([s.x0 for s in systems])[..., None]
        noise = w.root[0] @ rng.standard_normal((len(record), w.rank, particles))
        noise[0] = x0[0] + first.root[0] @ rng.standard_normal((first.rank, particles))
        if reference is not None:
            # What P0 leaves certain of x[0] follows θ.
            kept = first.root[0] @ first.whiten[0] @ (reference[0, :, None] - x0[0])
            reference = np.vstack([(x0[0] + kept).T, reference[1:]])
        with np.errstate(all="ignore"):
            path = conditional_states(
                *self.model.callbacks(systems[0].p, record.u, particles), noise, outputs.y,
                outputs.whiten[:, 0].copy(), w.whiten[0], reference, int(rng.integers(2**63)),
            )  # fmt: skip
            starts = first.whiten @ (path[0, :, None] - x0)
            columns = []
            for lane, system in enumerate(systems):
                x, (f, g) = path.copy(), self.model.callbacks(system.p, record.u, 1)
                x[0] = (x0[lane] + first.root[lane] @ starts[lane])[:, 0]
                shocks = (x[1:] - along(f, x)[:-1]) @ w.whiten[lane].T
                errors = np.einsum("tij,tj->ti", outputs.whiten[:, lane], outputs.y - along(g, x))
                columns.append(np.concatenate([starts[lane, :, 0], shocks.ravel(), errors.ravel()]))
        if not np.isfinite(columns).all():
            raise Infeasible("f or g is not finite at states that the particles reach")
        # Whitening is triangular, so its diagonal holds the scale of each error.
        scales = np.vstack(
            [
                np.tile(np.exp(first.log_scale / max(first.rank, 1)), (first.rank, 1)),
                np.tile(w.whiten.diagonal(0, 1, 2).T, (len(record) - 1, 1)),
                outputs.whiten.diagonal(0, 2, 3).transpose(0, 2, 1).reshape(-1, len(systems)),
            ]
        )
        return path, np.transpose(columns) / np.where(scales > 0, scales, 1), scales**2

    def _systems(self, thetas: Array, experiment: Experiment) -> tuple[Experiment, list[System]]:
        """The record after any warm-up, and each lane's numbers with the start filled in."""
        if experiment not in self._records:
            point = self.model.at(self.model.theta(), self.initial)
            times = np.arange(-point.warm_up(experiment), len(experiment))
            u, y = (
                signal.take(times, axis=0, mode="wrap") for signal in (experiment.u, experiment.y)
            )
            y[times < 0] = np.nan
            spread = point.state_spread(experiment) if point.states else np.zeros((1, 1))
            origin = point.origin(point.system, experiment, None)
            self._records[experiment] = Experiment(u, y), origin, spread @ spread.T
        record, origin, unknown = self._records[experiment]
        systems = map(self.model.system, thetas.T)
        return record, [
            s._replace(x0=origin if s.x0 is None else s.x0, P0=s.P0 + unknown) for s in systems
        ]


def _checked(callback: Callback) -> Callable[[int, Array], Array]:
    """f or g for any number of states, with an error in place of values that are not finite."""

    def function(t: int, x: Array) -> Array:
        value = callback(np.ascontiguousarray(x), t)
        if not math.isfinite(value.sum()):
            raise Infeasible(
                f"{callback.name} is not finite at sample {t}, at states that the noise reaches"
            )
        return value

    return function
