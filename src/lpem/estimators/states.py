"""Each experiment's unknown start state, eliminated by variable projection.

A start state is centre + spread z, and the criterion gains a weak prior, stiffness ‖z‖². Without
it a state would run away under a saturation, or along a direction that the outputs barely see. The
stiffness is in proportion to the noise variance, so noise-free data are fitted exactly.

Arrays here have one row for each experiment of a group, and no row depends on another, except
in how soon `anchored`, which sees all experiments, stops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgesv

from lpem.errors import Infeasible
from lpem.estimators.weights import Errors
from lpem.models.point import Criterion, Point, Sums
from lpem.signals import Array, Experiment

#: The prior's standard deviation, in units of the model's `state_spread`.
WIDTH = 10.0
_MIN_HEAD = 64
_MAX_STEPS = 40


class States(NamedTuple):
    """The start states of consecutive experiments, from the one numbered `first`."""

    centre: Array  # (E, n)
    spread: Array  # (E, n, k)
    stiffness: Array  # (E,)
    z: Array  # (E, k)
    first: int = 0

    def part(self, group: slice) -> States:
        """The states of some of the experiments."""
        if group.start == 0 and group.stop == len(self.z):
            return self
        centre, spread, stiffness, z = (array[group] for array in self[:4])
        return States(centre, spread, stiffness, z, self.first + group.start)

    @property
    def values(self) -> Array:
        """(E, n): the states themselves."""
        return self.centre + (self.spread @ self.z[..., None])[..., 0]

    @property
    def prior(self) -> Array:
        """(E,): what the prior adds to the criterion."""
        return self.stiffness * np.add.reduce(self.z * self.z, 1)


class Shares(NamedTuple):
    """What each experiment adds to the criterion, with its state eliminated."""

    value: Array  # (E,)
    gradient: Array  # (E, L)
    gram: Array  # (E, L, L)
    scores: list[Array]
    z: Array  # (E, k): where the shares were taken
    #: (E, k, 1 + L): the best z is `z` + slope (1, δ), for a step δ along the lanes.
    slope: Array
    gain: Array  # (E,): by how much the value would fall if only z moved


def joined(parts: Sequence[Shares]) -> Shares:
    """The shares of consecutive groups as one."""
    if len(parts) == 1:
        return parts[0]
    return Shares._make(
        [one for part in column for one in part] if name == "scores" else np.concatenate(column)
        for name, column in zip(Shares._fields, zip(*parts, strict=True), strict=True)
    )


def eliminate(sums: Sequence[Sums], states: States) -> Shares:
    """The Schur complement of sums whose last lanes are the state's."""
    value, gradient, gram = map(np.array, list(zip(*sums, strict=True))[:3])
    L, S = gram.shape[1] - states.centre.shape[1], states.spread
    St = S.transpose(0, 2, 1)
    rows = St @ np.concatenate([gradient[:, L:, None], gram[:, L:]], axis=2)
    cross, H, stiffness = rows[..., : L + 1], rows[..., L + 1 :] @ S, states.stiffness[:, None]
    pull = stiffness * states.z
    cross[..., 0] += pull
    # Rounding in H must not outweigh the prior and make it indefinite.
    noise = 1e-14 * (np.abs(St) @ np.sqrt(gram.diagonal(0, 1, 2)[:, L:, None]))[..., 0] ** 2
    k = H.shape[1]
    H.reshape(len(H), k * k)[:, :: k + 1] += stiffness + noise + 1e-300
    if not math.isfinite(np.vdot(H, H)) and not np.isfinite(H).all():
        raise Infeasible("the derivatives by the start state are not finite")
    slope = -np.array([dgesv(*one)[2] for one in zip(H, cross, strict=True)]) if k else cross
    change = cross.transpose(0, 2, 1) @ slope
    scores = [
        one.scores[:, :L] + one.scores[:, L:] @ S[i] @ slope[i, :, 1:]
        for i, one in enumerate(sums)
        if one.scores is not None
    ]
    gradient, gram = gradient[:, :L] + change[:, 1:, 0], gram[:, :L, :L] + change[:, 1:, 1:]
    value += np.add.reduce(pull * states.z, 1)
    return Shares(value, gradient, gram, scores, states.z, slope, -change[:, 0, 0])


def heads(point: Point, errors: Errors, experiments: Sequence[Experiment]) -> list[Experiment]:
    """The part of each experiment that its start state reaches."""
    length = max(point.memory, _MIN_HEAD)
    return [e if errors.entangled or len(e) <= length else e.head(length) for e in experiments]


def settle(
    point: Point,
    errors: Errors,
    experiments: Sequence[Experiment],
    states: States,
    adapt: bool = False,
    linear: bool = False,
) -> tuple[States, Array]:
    """The best states by damped Gauss-Newton from the given ones, and the criterion there.

    `point` has no lanes. With `adapt`, the stiffness follows each experiment's own residuals.
    Where the errors are `linear` in the state, a step gains just what it promises.
    """
    likelihood = errors.criterion is Criterion.OL_WQPEM
    counts = np.array([max(observed(e), 1) for e in experiments]) if adapt else None
    n = states.centre.shape[1]

    def measure(which: Sequence[int], starts: Array) -> None:
        for i in which:
            try:
                trial[i] = errors.sums(point, states.first + i, experiments[i], starts[i])
                if math.isfinite(trial[i].value + trial[i].gram.sum()):
                    continue
            except Infeasible:
                pass
            trial[i] = Sums(np.inf, np.zeros(n), np.zeros((n, n)), None)

    trial: list[Sums] = [None] * len(experiments)  # type: ignore[list-item]
    measure(range(len(experiments)), states.values)
    best, length = list(trial), np.ones(len(experiments))
    fit = np.array([one.value for one in best])
    for _ in range(_MAX_STEPS):
        if counts is not None and not likelihood:
            states = states._replace(stiffness=np.where(fit < np.inf, fit, 1) / counts / WIDTH**2)
        shares = eliminate(best, states)
        enough = 1e-5 * WIDTH**2 * states.stiffness + 1e-12 * np.abs(fit)
        active = np.flatnonzero(shares.gain * length > enough)
        if not len(active):
            break
        moved = states._replace(z=states.z + length[:, None] * shares.slope[..., 0])
        if linear:  # a step that leaves most of the residuals leaves the stiffness fit to use
            if likelihood or (2 * shares.gain < fit).all():
                return moved, shares.value - shares.gain - moved.prior
            linear = False
        measure(active.tolist(), moved.values)
        prior, z = moved.prior, states.z.copy()
        for i in active:
            if trial[i].value + prior[i] < shares.value[i]:
                best[i], fit[i], z[i] = trial[i], trial[i].value, moved.z[i]
                length[i] = min(2 * length[i], 1.0)
            else:
                length[i] /= 4
        states = states._replace(z=z)
    return states, fit


def anchored(
    point: Point,
    errors: Errors,
    experiments: Sequence[Experiment],
    warm: Array | None,
    linear: bool,
) -> States:
    """Settled states under a prior that suits `point`.

    Unless the errors are `linear` in the state, a second search starts from `warm`, or else from
    the equilibrium for the mean input: the one for u[0] may lie deep in a saturation.
    """
    centre = np.array([point.equilibrium(e) for e in experiments])
    spread = np.array([point.state_spread(e) for e in experiments])
    parts = heads(point, errors, experiments)
    stiffness = np.full(len(parts), WIDTH**-2)
    cold = States(centre, spread, stiffness, np.zeros((len(parts), spread.shape[2])))
    states, fit = settle(point, errors, parts, cold, adapt=True, linear=linear)
    if not linear:
        if warm is None:
            levels = (Experiment(e.u.mean(axis=0, keepdims=True), e.y[:1]) for e in parts)
            warm = np.array([point.equilibrium(level) for level in levels])
        z = (np.linalg.pinv(spread) @ (warm - centre)[..., None])[..., 0]
        other, other_fit = settle(point, errors, parts, cold._replace(z=z), adapt=True)
        wins = other_fit + other.prior < fit + states.prior
        states = states._replace(z=np.where(wins[:, None], other.z, states.z))
        fit = np.where(wins, other_fit, fit)
    if not np.isfinite(fit).all():
        errors.sums(point, int(np.argmax(fit)), parts[np.argmax(fit)])  # raises the cause
        raise Infeasible("the criterion is not finite at the start values")
    if errors.criterion is not Criterion.OL_WQPEM:
        stiffness = stiffness * fit.sum() / max(sum(map(observed, parts)), 1)
    # Where the data insist on a state far outside the prior, the prior gives way.
    excess = np.maximum((states.z**2).sum(axis=1) / (3 * WIDTH) ** 2, 1.0)
    return states._replace(stiffness=stiffness / excess)


def observed(experiment: Experiment) -> int:
    """The number of output values that are not missing."""
    return experiment.y.size - int(np.count_nonzero(np.isnan(experiment.y)))
