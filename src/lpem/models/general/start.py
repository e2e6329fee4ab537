"""Start values for models made of users' functions, by a small search over rough moments."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from lpem.data.signals import Array, Data, generator
from lpem.errors import Infeasible
from lpem.models.point import Criterion
from lpem.solve.rank import column_scale

if TYPE_CHECKING:
    from lpem.models.general.model import GeneralModel

_TRIALS_EACH, _MOST_TRIALS = 24, 160
_KEPT = 3
_EXPERIMENTS, _SAMPLES = 4, 4096  # what the trials look at
#: Squared errors over ‖y‖² from which the user's values count as wrong, as an unstable guess is.
_WILD = 100.0


def candidates(model: GeneralModel, data: Data, initial: str) -> list[GeneralModel]:
    """Copies in which every parameter has a value and `noise_only` is known, best first."""
    model, given = model.adapted(data), model.parameters.values
    judge, unknown = _Judge(model, data, initial), np.isnan(given)
    complete = not unknown.any()
    if complete and judge.cost(given) <= _WILD * judge.power:
        model = _bounded(model.with_noise_only(data, initial), judge)
        # A gradient may vanish at zero, so that a search would never leave it.
        zeros = (given == 0) & ~model.roles.noise_only
        if all(judge.is_straight(given, i, 1e-6, 0.1) for i in np.flatnonzero(zeros).tolist()):
            return [noise_start(_guessing(model, (given == 0) & ~zeros), data, initial)]
        unknown = given == 0
    ranked = _search(judge, unknown) if unknown.any() else []
    if not unknown.all() and not (ranked and ranked[0][0] <= _WILD * judge.power):
        ranked, unknown = _repairs(judge, ranked[0][1] if ranked else given), np.ones_like(unknown)
    if not ranked:
        raise judge.failure()
    best, named = [theta for _, theta in ranked], model.parameters.mapping
    first = _guessing(model, unknown).valued(named(best[0])).with_noise_only(data, initial)
    first = _bounded(first, judge)
    if model.noisy_mean:  # a noise of the wrong size would drown μ in the error of its simulation
        best = [_silenced(theta, first.roles.noise_only & unknown, judge) for theta in best]
    best = best[:1] if first.roles.noise_only[unknown].all() else best
    models = [first.valued(named(theta)) for theta in best]
    return [noise_start(one, data, initial) for one in models] if complete else models


def noise_start(
    model: GeneralModel, data: Data, initial: str, starts: Array | None = None
) -> GeneralModel:
    """With each guessed parameter that μ lacks moved to about where OL-WQPEM is least."""
    parameters, theta = model.parameters, model.theta()
    guessed = [
        i for i in np.flatnonzero(model.roles.noise_only) if parameters.names[i] in model.guessed
    ]
    if not guessed or not model.has_covariance:
        return model
    judge = _Judge(model, data, initial, starts)
    spread = max(judge.cost(theta), 1e-16 * judge.power) / max(judge.data.observed, 1)
    scales = np.array([*10.0 ** np.arange(-3, 2), 0.3, -0.3])
    # Variances come first: while one is zero, Σ may be singular whatever the others are.
    for i in sorted(guessed, key=lambda i: parameters.upper[i] < np.inf) * min(len(guessed), 2):
        low, high = parameters.lower[i], parameters.upper[i]
        values = np.outer([spread, np.sqrt(spread), 1], scales)  # a variance, a deviation, a number
        if np.isfinite(high - low):
            shares = np.array([1e-4, 1e-2, 0.1, 0.3, 0.5, 0.7, 0.9])
            values = np.append(low + (high - low) * shares, [spread, np.sqrt(spread)])
        elif model.role(parameters.names[i]) == "R":
            values = values[0]
        trials = np.tile(theta, (1 + values.size, 1))
        trials[1:, i] = values.ravel()
        trials = trials[(low <= trials[:, i]) & (trials[:, i] <= high)]
        theta = min(trials, key=judge.deviance)
    return model.valued(parameters.mapping(theta))


class _Judge:
    """Rough criteria on the start of the data, which are inf where the moments do not exist."""

    def __init__(
        self,
        model: GeneralModel,
        data: Data,
        initial: str,
        starts: Array | None = None,
    ) -> None:
        self.model, self.initial = model.sketch(), initial
        chosen = data.experiments[:_EXPERIMENTS]
        self.data = Data(tuple(model.excerpt(e, _SAMPLES) for e in chosen))
        if not self.data.observed:
            self.data = data
        self.starts = [None] * len(self.data) if starts is None else starts[: len(self.data)]
        self.power = float(sum(np.nansum(e.y**2) for e in self.data))
        #: The number of failures, and the cause of the first.
        self.failures, self.cause = 0, Infeasible("the errors overflow")

    def rows(self, theta: Array, criterion: Criterion) -> tuple[float, Array]:
        """The value, and the residuals of all experiments."""
        try:
            with np.errstate(all="ignore"):
                point = self.model.at(theta, self.initial)
                pairs = zip(self.data, self.starts, strict=True)
                each = [point.rows(e, criterion, start) for e, start in pairs]
        except Infeasible as error:
            self.cause, self.failures = self.cause if self.failures else error, self.failures + 1
            return np.inf, np.full(1, np.nan)
        value = sum(one.value for one in each)
        return value if value < np.inf else np.inf, np.concatenate([one.r.ravel() for one in each])

    def cost(self, theta: Array) -> float:
        return self.rows(theta, Criterion.OE_QPEM)[0]

    def deviance(self, theta: Array) -> float:
        return self.rows(theta, Criterion.OL_WQPEM)[0]

    def moved(self, theta: Array, i: int, size: float) -> tuple[float, Array]:
        """A step in θ[i] of `size` times its scale, within the bounds, and y − μ after it."""
        lower, upper = self.model.parameters.lower[i], self.model.parameters.upper[i]
        room = max(upper - theta[i], lower - theta[i], key=abs)
        step = size * np.copysign(min(max(abs(theta[i]), 1.0), abs(room) / 2), room)
        return step, self.rows(theta + step * (np.arange(len(theta)) == i), Criterion.OE_QPEM)[1]

    def is_straight(self, theta: Array, i: int, size: float, tolerance: float) -> bool:
        """Whether μ changes with θ[i], and in proportion to it over two such steps."""
        here, near, far = (self.moved(theta, i, k * size)[1] for k in range(3))
        with np.errstate(all="ignore"):
            bend, rise = np.abs(here - 2 * near + far).max(), np.abs(near - here).max()
        return bool(bend < tolerance * rise)

    def solved(self, theta: Array, linear: Sequence[int]) -> tuple[float, Array]:
        """The cost and θ, with the `linear` parameters by least squares if that gains."""
        cost, residual = self.rows(theta, Criterion.OE_QPEM)
        if not linear or cost == np.inf:
            return cost, theta
        steps, moved = zip(*(self.moved(theta, i, 1.0) for i in linear), strict=True)
        columns = np.column_stack([residual - one for one in moved])
        if not np.abs(columns).max() < 1e150:
            return cost, theta
        scale, parameters, better = column_scale(columns), self.model.parameters, theta.copy()
        better[linear] += steps * np.linalg.lstsq(columns / scale, residual, rcond=1e-8)[0] / scale
        better = better.clip(parameters.lower, parameters.upper)
        return min((cost, theta), (self.cost(better), better), key=itemgetter(0))

    def failure(self) -> Exception:
        """The error for a search in which every trial failed."""
        names = [name for name, value in self.model.params.items() if value is None]
        if not names:
            return self.cause
        return ValueError(
            f"no start values were found for {', '.join(names)}: {self.failures} trials failed, "
            f"the first because {self.cause}. Give each Param a value, or bounds"
        )


def _guessing(model: GeneralModel, mask: Any) -> GeneralModel:
    return model.with_guessed(np.compress(mask, model.parameters.names).tolist())


def _silenced(theta: Array, mask: Any, judge: _Judge) -> Array:
    """With each parameter in `mask` at zero, where that is allowed and fits about as well."""
    parameters = judge.model.parameters
    for i in np.flatnonzero(mask):
        quiet = np.where(np.arange(len(theta)) == i, 0.0, theta)
        quiet = quiet.clip(parameters.lower, parameters.upper)
        if judge.cost(quiet) <= 2 * judge.cost(theta):
            theta = quiet
    return theta


def _bounded(model: GeneralModel, judge: _Judge) -> GeneralModel:
    """With the bound 0 for each parameter at which μ ends there, as under a square root.

    A search can rest on a bound, but not on the edge of the region where the model is defined.
    """
    theta, lower, upper, names = model.theta(), model.parameters.lower, model.parameters.upper, []
    for i in np.flatnonzero((lower < 0) & (upper > 0) & (theta >= 0)):
        below, zero = (np.where(np.arange(len(theta)) == i, x, theta) for x in (-1e-300, 0.0))
        if judge.cost(below) == np.inf and judge.cost(zero) < np.inf:
            names.append(model.parameters.names[i])
    return model.with_nonnegative(names)


def _search(judge: _Judge, unknown: Any) -> list[tuple[float, Array]]:
    """The best costs and values, in order.

    A coefficient may be a pure number or carry the units of u and y. Where those are far from 1,
    each assumption gets a search, and keeps its own best trials.
    """
    indices, units, spread = np.flatnonzero(unknown), _units(judge.data), _variance(judge.data)
    assumptions = [(units, spread)] + [(np.ones(1), 1.0)] * (len(units) > 1)
    found = (_ranked(judge, indices, *one)[: _KEPT - len(assumptions) + 1] for one in assumptions)
    return sorted(chain(*found), key=itemgetter(0))


def _ranked(judge: _Judge, unknown: Any, units: Array, states: float) -> list[tuple[float, Array]]:
    """Trials in the order of their cost, each with its gains and offsets by least squares."""
    model = judge.model

    def trials(dimensions: int) -> Array:
        count = int(np.clip(_TRIALS_EACH * dimensions, 8, _MOST_TRIALS))
        return _trials(model, judge.data, unknown, count, units, states)

    base = next((theta for theta in trials(len(unknown)) if judge.cost(theta) < np.inf), None)
    if base is None:
        return []
    free = [i for i in unknown if model.role(model.parameters.names[i]) is None]
    linear = [i for i in free if judge.is_straight(base, i, 1.0, 1e-3)]
    scored = (judge.solved(t, linear) for t in (base, *trials(len(free) - len(linear))[1:]))
    return sorted((pair for pair in scored if pair[0] < np.inf), key=itemgetter(0))


def _repairs(judge: _Judge, wild: Array) -> list[tuple[float, Array]]:
    """For values that are far off: the best with some made smaller, and a search without them.

    The first is kept whatever its cost, since the user may know the right valley.
    """
    parameters, everything = judge.model.parameters, np.ones(len(wild), dtype=bool)
    masks, near = np.vstack([np.eye(len(wild)), everything]), []
    if not np.isnan(wild).any():
        linear = [i for i in range(len(wild)) if judge.is_straight(wild, i, 1.0, 1e-3)]
        trials = (wild * factors for factors in (1.0, *0.7**masks, *0.1**masks))
        scored = (judge.solved(t.clip(parameters.lower, parameters.upper), linear) for t in trials)
        near = [min(scored, key=itemgetter(0))]
    found = (pair for pair in near + _search(judge, everything) if pair[0] < np.inf)
    return sorted(found, key=itemgetter(0))


def _trials(
    model: GeneralModel, data: Data, unknown: Any, count: int, units: Array, states: float
) -> Array:
    """A Latin hypercube over the unknown parameters, after one row of plain guesses.

    Each coefficient is in one of the `units`, and the states have about the variance `states`.
    """
    parameters, spread, rng = model.parameters, _variance(data), generator(0, "start values")
    trials = np.tile(parameters.values, (count + 1, 1))
    for i in unknown:
        low, high = parameters.lower[i], parameters.upper[i]
        share = np.append(0.75, (rng.permutation(count) + 0.5) / count)
        unit = np.append(1.0, rng.choice(units, count))
        role = model.role(parameters.names[i])
        if role == "covariance":
            values = np.zeros(count + 1)
        elif role == "R":
            values = np.full(count + 1, 0.1 * spread)
        elif role is not None:
            values = states * 10 ** (4 * share - 4)
        elif np.isfinite(high - low):
            wide = low > 0 and high > 100 * low
            values = low * (high / low) ** share if wide else low + (high - low) * share
        elif np.isfinite(low) or np.isfinite(high):
            distance = unit * 10 ** (4 * share - 3.3)
            values = low + distance if np.isfinite(low) else high - distance
        else:  # mostly within ±1, with tails to about ±100
            values = unit * 0.5 * np.tan(np.pi * (share - 0.5))
        trials[:, i] = np.clip(values, low, high)
    return trials


def _units(data: Data) -> Array:
    """The scales that a coefficient may have: 1, and those of u and y that are far from it."""
    u = np.vstack([e.u for e in data])
    su, sy = np.abs(u).mean() if u.any() else 1.0, np.sqrt(_variance(data))
    scales = np.array([1 / su, sy, 1 / sy, sy / su])
    scales = scales[np.abs(np.log10(scales)) > 1.5]
    return np.append(np.ones(max(len(scales), 1)), scales)


def _variance(data: Data) -> float:
    """That of the least variable output."""
    variances = np.ma.masked_invalid(np.vstack([e.y for e in data])).var(axis=0)
    return float(variances.filled(1.0).min()) or 1.0
