"""Start values for models made of users' functions, by a small search over rough moments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lpem.blocks.param import Param
from lpem.errors import Infeasible
from lpem.models.general import GeneralModel
from lpem.models.point import Criterion
from lpem.models.state_space import StateSpace
from lpem.signals import Array, Data, generator

_TRIALS_EACH, _MOST_TRIALS = 24, 160
_KEPT = 3
_EXPERIMENTS = 4


def candidates(model: GeneralModel, data: Data, initial: str) -> list[GeneralModel]:
    """Copies in which every parameter has a value and `noise_only` is known, best first."""
    model = model.adapted(data)
    theta = model.parameters.values
    unknown = np.flatnonzero(np.isnan(theta))
    if not len(unknown):
        return [model.with_noise_only(data, initial)]
    names = [model.parameters.names[i] for i in unknown]
    model = model.with_guessed(names)
    trials = _trials(model, data, unknown)
    costs = [_cost(model, data, initial, trial, Criterion.OE_QPEM) for trial in trials]
    if not np.isfinite(min(costs)):
        try:
            model.sketch().at(trials[0], initial).mean(data.experiments[0])
            cause = "the errors overflow"
        except Infeasible as error:
            cause = str(error)
        raise ValueError(
            f"no start values were found for {', '.join(names)}: {len(trials)} trials failed, the "
            f"first because {cause}. Give each Param a value, or bounds"
        )
    best = [trials[i] for i in np.argsort(costs, kind="stable")[:_KEPT] if np.isfinite(costs[i])]
    first = model.valued(model.parameters.mapping(best[0])).with_noise_only(data, initial)
    others = [] if first.noise_only[unknown].all() else best[1:]
    return [first] + [first.valued(model.parameters.mapping(trial)) for trial in others]


def noise_start(
    model: GeneralModel, data: Data, initial: str, starts: Sequence[Array | None] | None = None
) -> GeneralModel:
    """With each guessed parameter that μ lacks moved to about where OL-WQPEM is least."""
    parameters, theta = model.parameters, model.theta().copy()
    guessed = [i for i in np.flatnonzero(model.noise_only) if parameters.names[i] in model.guessed]
    if not guessed or not model.has_covariance:
        return model
    spread = _variance(data)
    scales = np.array([*10.0 ** np.arange(-3, 2), 0.3, -0.3])
    for i in guessed * min(len(guessed), 2):
        low, high = parameters.lower[i], parameters.upper[i]
        if np.isfinite(high - low):
            values = low + (high - low) * np.array([1e-4, 1e-2, 0.1, 0.3, 0.5, 0.7, 0.9])
        else:  # a variance, a deviation or a pure number
            values = np.outer([spread, np.sqrt(spread), 1], scales).ravel()
        trials = np.tile(theta, (1 + len(values), 1))
        trials[1:, i] = values
        trials = trials[(low <= trials[:, i]) & (trials[:, i] <= high)]
        theta = min(
            trials, key=lambda t: _cost(model, data, initial, t, Criterion.OL_WQPEM, starts)
        )
    return model.valued(parameters.mapping(theta))


def _trials(model: GeneralModel, data: Data, unknown: Any) -> Array:
    """A Latin hypercube over the unknown parameters, after one row of plain guesses."""
    count, rng = min(_TRIALS_EACH * len(unknown), _MOST_TRIALS), generator(0, "start values")
    parameters, spread = model.parameters, _variance(data)
    trials = np.tile(parameters.values, (count + 1, 1))
    for i in unknown:
        low, high = parameters.lower[i], parameters.upper[i]
        share = np.append(0.75, (rng.permutation(count) + 0.5) / count)
        role = _role(model, parameters.names[i])
        if role == "covariance":
            values = np.zeros(count + 1)
        elif role == "R":
            values = np.full(count + 1, 0.1 * spread)
        elif role is not None:
            values = spread * 10 ** (4 * share - 4)
        elif np.isfinite(high - low):
            wide = low > 0 and high > 100 * low
            values = low * (high / low) ** share if wide else low + (high - low) * share
        elif np.isfinite(low) or np.isfinite(high):
            distance = 10 ** (4 * share - 3.3)
            values = low + distance if np.isfinite(low) else high - distance
        else:  # mostly within ±1, with tails to about ±100
            values = 0.5 * np.tan(np.pi * (share - 0.5))
        trials[:, i] = np.clip(values, low, high)
    return trials


def _role(model: GeneralModel, name: str) -> str | None:
    """The matrix of a `StateSpace` in which `name` is a variance, or "covariance" if it is one."""
    if not isinstance(model, StateSpace):
        return None
    for role in "R", "Q", "P0":
        places = model.layout[role]
        for found, indices in (role, places.diagonal()), ("covariance", places.flat):
            if any(isinstance(c := model.terms[i], Param) and c.name == name for i in indices):
                return found
    return None


def _variance(data: Data) -> float:
    """That of the least variable output."""
    variances = np.ma.masked_invalid(np.vstack([e.y for e in data])).var(axis=0)
    return float(variances.filled(1.0).min()) or 1.0


def _cost(
    model: GeneralModel,
    data: Data,
    initial: str,
    theta: Array,
    criterion: Criterion,
    starts: Sequence[Array | None] | None = None,
) -> float:
    pairs = list(zip(data, starts or [None] * len(data), strict=True))[:_EXPERIMENTS]
    try:
        with np.errstate(all="ignore"):
            point = model.sketch().at(theta, initial)
            cost = sum(point.rows(e, criterion, start).value for e, start in pairs)
    except Infeasible:
        return np.inf
    return cost if np.isfinite(cost) else np.inf
