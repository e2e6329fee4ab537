"""Each experiment's unknown start state, eliminated by variable projection.

A start state is centre + spread z, and the criterion gains a weak prior, stiffness ‖z‖². Without
it a state would run away under a saturation, or along a direction that the outputs barely see. The
stiffness is in proportion to the noise variance, so noise-free data are fitted exactly.

Arrays here have one row for each experiment of a group, and no row depends on another, except
through the stiffness that `anchored`, which sees all experiments, finds for them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lpem._core.schur import complement
from lpem.errors import Infeasible
from lpem.estimators.criterion.weights import Errors, Index
from lpem.models.point import Criterion, Point
from lpem.signals import Array, Data, Experiment

#: The prior's standard deviation, in units of `spread`.
WIDTH = 10.0
_MIN_HEAD = 64
_MAX_STEPS = 40


class States(NamedTuple):
    """The start states of the experiments with these `numbers`."""

    numbers: Index
    centre: Array  # (E, n)
    spread: Array  # (E, n, k), or (1, n, k) for all
    stiffness: Array  # (E,)
    z: Array  # (E, k)

    def part(self, which: slice | Index) -> States:
        """The states of some of the experiments."""
        spread = self.spread if len(self.spread) == 1 else self.spread[which]
        numbers, centre, _, stiffness, z = self
        return States(numbers[which], centre[which], spread, stiffness[which], z[which])

    def at(self, z: Array) -> States:
        """Other states under the same prior."""
        return States(self.numbers, self.centre, self.spread, self.stiffness, z)

    def near(self, values: Array) -> States:
        """The states under the same prior that come closest to `values` (E, n)."""
        return self.at((np.linalg.pinv(self.spread) @ (values - self.centre)[..., None])[..., 0])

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

    #: (E, 1 + L, 1 + L), as in a `Stack`. The value is the one expected at the best z.
    sums: Array
    #: (E, 1 + L, k): the best z is `z` + (1, δ) slope, for a step δ along the lanes.
    slope: Array
    gain: Array  # (E,): by how much the value is higher at `z`
    z: Array  # (E, k): where the shares were taken
    scores: Array | None = None

    @classmethod
    def joined(cls, parts: Sequence[Shares]) -> Shares:
        """The shares of consecutive groups as one."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*parts, strict=True)
        return cls(*(np.concatenate(column) for column in columns if column[0] is not None))

    def replaced(self, which: Index, others: Shares) -> Shares:
        """With `others` in the place of some experiments' shares, and without scores."""
        sums, slope, gain, z = (array.copy() for array in self[:4])
        sums[which], slope[which], gain[which], z[which] = others[:4]
        return Shares(sums, slope, gain, z)


def eliminated(
    point: Point, errors: Errors, experiments: Sequence[Experiment], states: States, block: int = 0
) -> Shares:
    """One pass over the experiments from these states. With `block`, also their scores."""
    sums, scores = errors.stack(point, states.numbers, experiments, states.values, block)
    reduced, slope, gain = complement(sums, states.spread, states.stiffness, states.z)
    if scores is not None:
        lanes = reduced.shape[1] - 1
        phases = 0 if errors.since is None else errors.since[states.numbers] % block
        blocks = -(-(np.array([len(e) for e in experiments]) + phases) // block)
        follows = slope[:, 1:] @ states.spread.transpose(0, 2, 1)
        owner, own = np.repeat(np.arange(len(blocks)), blocks), scores[:, :lanes].copy()
        for state, column in enumerate(scores[:, lanes:].T):
            own += follows[owner, :, state] * column[:, None]
        scores = own
    return Shares(reduced, slope, gain, states.z, scores)


def heads(point: Point, errors: Errors, experiments: Sequence[Experiment]) -> list[Experiment]:
    """The part of each experiment that its start state reaches."""
    length = max(point.memory, _MIN_HEAD)
    return [e if errors.entangled or len(e.u) <= length else e.head(length) for e in experiments]


def settle(
    point: Point,
    errors: Errors,
    experiments: Sequence[Experiment],
    states: States,
    *,
    observed: int = 0,
    tries: int = 1,
    tolerance: float = 1e-5,
) -> tuple[States, Array]:
    """The best states by damped Gauss-Newton from the given ones, and the errors' value there.

    `point` has no lanes. Given the number of `observed` values, the stiffness follows their
    residuals, in the best of the `tries` that repeat the experiments. A state has settled once its
    step promises less than `tolerance` noise variances.
    """
    adapt = observed and errors.criterion is not Criterion.OL_WQPEM
    best, linear = measured(point, errors, experiments, states), point.linear_in_state
    fit, length = best[:, 0, 0], np.ones(len(experiments))
    for _ in range(_MAX_STEPS):
        if adapt:
            least = np.minimum.reduce(fit.reshape(tries, -1))
            unit = np.add.reduce(least, where=least < np.inf) / observed
            states = states._replace(stiffness=np.full(len(fit), unit / WIDTH**2))
        reduced, slope, gain = complement(best, states.spread, states.stiffness, states.z)
        expected, units = reduced[:, 0, 0], WIDTH**2 * states.stiffness
        value, going = expected + gain, gain * length > tolerance * units + 1e-12 * np.abs(fit)
        if tries > 1:  # one that is behind goes on only while it promises a better valley
            lead = np.concatenate([np.minimum.reduce(value.reshape(tries, -1))] * tries)
            going &= (value == lead) | (expected < lead - units)
        (active,) = going.nonzero()
        if not len(active):
            break
        moved = states.at(states.z + length[:, None] * slope[:, 0])
        # Where the errors are linear in the state, a step gains just what it promises. One that
        # leaves most of the residuals leaves the stiffness fit to use.
        if linear and (errors.criterion is Criterion.OL_WQPEM or (2 * gain < fit).all()):
            return moved, expected - moved.prior
        chosen = experiments
        if len(active) < len(experiments):
            moved, chosen = moved.part(active), [experiments[i] for i in active.tolist()]
        trial = measured(point, errors, chosen, moved)
        better = trial[:, 0, 0] + moved.prior < value[active]
        taken, z = active[better], states.z.copy()
        best[taken], z[taken] = trial[better], moved.z[better]
        length[active] = np.minimum(length[active] * np.where(better, 2.0, 0.25), 1.0)
        states, linear = states.at(z), False
    return states, fit


def measured(
    point: Point, errors: Errors, experiments: Sequence[Experiment], states: States
) -> Array:
    """The sums by the states alone; an infinite value and no slope where there are none."""
    try:
        sums = errors.stack(point, states.numbers, experiments, states.values).sums
    except Infeasible:
        if len(experiments) > 1:
            parts = slice(len(experiments) // 2), slice(len(experiments) // 2, None)
            halves = [measured(point, errors, experiments[p], states.part(p)) for p in parts]
            return np.concatenate(halves)
        sums = np.full((1, 1 + point.states, 1 + point.states), np.nan)
    if not math.isfinite(np.add.reduce(sums, None)):
        failed = ~np.isfinite(sums.sum(axis=(1, 2)))
        sums[failed] = 0.0
        sums[failed, 0, 0] = np.inf
    return sums


def anchored(
    point: Point,
    errors: Errors,
    experiments: Sequence[Experiment],
    warm: Array | None,
    spread: Array | None = None,
    tolerance: float = 1e-5,
    thorough: bool = True,
) -> States:
    """Settled states under a prior that suits `point`; by default each has its own `spread`.

    The prior's centre is the equilibrium for u[0], which may lie deep in a saturation. So unless
    the errors are linear in the state, the search starts from `warm`, or else from the equilibrium
    for the mean input. A `thorough` one tries the centre too.
    """
    if spread is None:
        spread = np.array([point.state_spread(e) for e in experiments])
    parts, count = heads(point, errors, experiments), len(experiments)
    y = parts[0].y if count == 1 else np.concatenate([e.y for e in parts])
    observed = max(y.size - int(np.count_nonzero(np.isnan(y))), 1)
    cold = States(
        np.arange(count), point.equilibria(experiments), spread, np.full(count, WIDTH**-2),
        np.zeros((count, spread.shape[2])),
    )  # fmt: skip
    states, tries = cold, 1
    if not point.linear_in_state:
        if warm is None:
            levels = [Experiment(np.add.reduce(e.u)[None] / len(e.u), e.y) for e in parts]
            warm = point.equilibria(levels)
        states = cold.near(warm)
        if thorough:
            tries, z = 2, np.concatenate([cold.z, states.z])
            states = cold.part(np.arange(2 * count) % count).at(z)
    states, fit = settle(
        point, errors, parts * tries, states, observed=observed, tries=tries, tolerance=tolerance
    )
    if tries > 1:
        best = (fit + states.prior).reshape(tries, count).argmin(axis=0) * count + cold.numbers
        states, fit = states.part(best), fit[best]
    total = float(np.add.reduce(fit))
    if not math.isfinite(total):
        errors.stack(point, cold.numbers, parts)  # raises the cause
        raise Infeasible("the criterion is not finite at the start values")
    unit = 1.0 if errors.criterion is Criterion.OL_WQPEM else total / observed
    # Where the data insist on a state far outside the prior, the prior gives way.
    excess = np.maximum(np.add.reduce(states.z**2, 1) / (3 * WIDTH) ** 2, 1.0)
    return states._replace(stiffness=unit / WIDTH**2 / excess)


def as_simulated(point: Point, errors: Errors, data: Data, copies: int) -> States:
    """The true states of that many `copies` of some experiments, simulated at `point`.

    The noise in fitted ones would pass for information about θ.
    """
    first = data.experiments[: len(data) // copies]
    centre, spread = point.equilibria(first), np.array([point.state_spread(e) for e in first])
    unit = 1.0
    if errors.criterion is not Criterion.OL_WQPEM:
        values = errors.stack(point, np.arange(len(first)), first).sums[:, 0, 0]
        unit = values.sum() / max(Data(first).observed, 1)
    stiffness, z = np.full(len(first), unit / WIDTH**2), np.zeros((len(first), spread.shape[2]))
    numbers = np.arange(len(data))
    states = States(numbers, centre, spread, stiffness, z)
    return states.part(numbers % len(first))._replace(numbers=numbers)
