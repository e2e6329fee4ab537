"""Moments by Monte Carlo, and the choice of how many realisations and lags they need.

The draws are the same at every θ, so a criterion is smooth and repeats exactly. They differ from
sample to sample and between the experiments of a fit. What simulation adds to an estimate is then
noise in the residuals like any other, and the long-run covariance of the scores counts it.
"""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.linalg.lapack import dtrtri

from lpem.models.ensemble.grid import Grid, find_grid
from lpem.models.forms import Autoregressive, Form
from lpem.models.general import GeneralModel, GeneralPoint, seen_entries
from lpem.signals import Array, Data, Experiment, check_count

MAX_BAND = 256
_AUTOMATIC_BAND = 32
#: The variance that simulation may add to an estimate, as a share of what the data leave:
#: through μ alone, and through μ and Σ.
_MEAN_SHARE, _SHARE = 2e-4, 2e-3
#: The share of the prediction error's variance that a shorter band may give up.
_BAND_LOSS = 5e-4
_WINDOWS = 64
_PILOT_SAMPLES = 512
_PILOT_SEEDS = (2**32, 2**32 + 1)


@dataclass(frozen=True)
class Plan:
    """The choices that must not change during a search."""

    #: Realisations for μ alone, and for μ with Σ.
    mean_size: int
    size: int
    #: Earlier samples on which each output is regressed; None if not chosen yet.
    lags: int | None = None
    #: Samples run before the record to reach a periodic steady state; None if not chosen yet.
    warm_up: int | None = None
    seed: int = 0
    #: What to add to `seed` for each experiment of a fit, by `_fingerprint`.
    streams: Mapping[int, int] = field(default_factory=dict)
    #: For a simulation that jumps with θ; None if not chosen yet.
    grid: Grid | None = None
    #: Where the plan was made, and `Point.memory` there.
    theta: Any = None
    memory: int = 2**62


class SimulatedModel(GeneralModel):
    """A model whose moments are averages over realisations."""

    #: The user's choices, if any.
    realisations: int | None
    band: int | None
    plan: Plan | None = None
    #: The numbers of realisations to choose from, in ascending order.
    sizes: tuple[int, ...]
    #: Their error's variance falls as the size to the power of minus this.
    rate: float

    def _options(self, realisations: int | None, band: int | None, most: int) -> dict[str, Any]:
        if realisations is not None:
            realisations = check_count(realisations, "realisations", 16, most)
        if band is not None:
            band = check_count(band, "band", 0, MAX_BAND)
        return {"realisations": realisations, "band": band}

    @abstractmethod
    def at(self, theta: Array, initial: str, directions: Array | None = None) -> SimulatedPoint: ...

    def adapted(self, data: Data) -> Self:
        """Without the plan of an earlier fit, which suits that fit's data and depends on its y."""
        return super().adapted(data)._copy(plan=None)

    @property
    def roughness(self) -> float:
        grid = None if self.plan is None else self.plan.grid
        return 0.0 if grid is None else 0.1 * int(np.count_nonzero(grid.cells))

    def sketch(self, seed: int = 0) -> Self:
        size = min(self.sizes[0], self.realisations or self.sizes[0])
        lags = 2 if self.band is None and (self.ny or 1) < 5 else 0
        return self._copy(plan=Plan(size, size, lags, seed=_PILOT_SEEDS[1] + 1 + seed))

    def size_for(self, wanted: float, samples: int) -> int:
        """The user's number of realisations, or else the least that is enough and affordable."""
        affordable = max(2**23 / samples, 1000)
        enough = (size for size in self.sizes if size >= min(wanted, affordable))
        return self.realisations or next(enough, self.sizes[-1])

    def frozen(self, theta: Array, data: Data, initial: str) -> Self:
        old = self.plan if self.plan is not None and self.plan.theta is not None else None
        if old is not None and np.all(np.abs(theta - old.theta) <= 0.1 * np.abs(old.theta)):
            return self
        longest, samples = max(data, key=len), sum(map(len, data))
        point = self.at(theta, initial)
        size = self.size_for(0 if old is None else min(old.size, 1000), samples)
        warm_up, grid = point.warm_up(longest), point.grid(longest)
        plan = Plan(size, size, warm_up=warm_up)
        for _ in range(2):  # few realisations can only show the worth of few lags
            pilot = point.pilot(longest, replace(plan, size=size))
            lags = pilot.lags() if self.band is None else self.band
            mean_size, needed = (
                self.size_for(size * (share / allowed) ** (1 / self.rate), samples)
                for share, allowed in zip(pilot.shares(lags), (_MEAN_SHARE, _SHARE), strict=True)
            )
            if size >= min(needed, 1000) or self.band is not None:
                break
            size = self.size_for(min(needed, 1000), samples)
        if (
            old is not None
            and mean_size <= 2.1 * old.mean_size
            and needed <= old.size
            and (old.grid is None or grid.resembles(old.grid))
            and warm_up <= (old.warm_up or 0)
            and pilot.loss(old.lags or 0) <= pilot.loss(lags) + 2 * _BAND_LOSS
        ):
            return self
        streams = {_fingerprint(experiment): i for i, experiment in enumerate(data)}
        plan = Plan(
            mean_size, max(needed, mean_size), lags, warm_up, 0, streams, grid, theta.copy()
        )
        return self._planned(plan, point, longest, initial)

    def point(self, data: Data, initial: str | None = None) -> SimulatedPoint:
        model, mode = self.adapted(data), self.check_initial(initial)
        point, longest = model.at(model.theta(), mode), max(data, key=len)
        if not point.states:
            return point
        # An unknown start is inferred from ever longer parts of a record, which must share a plan.
        plan = replace(point.full_plan(longest), grid=Grid(point.theta, np.zeros(len(point.theta))))
        return model._planned(plan, point, longest, mode).at(point.theta, mode)

    def _planned(
        self, plan: Plan, point: SimulatedPoint, longest: Experiment, initial: str
    ) -> Self:
        if point.states:
            planned = self._copy(plan=plan).at(point.theta, initial)
            plan = replace(plan, memory=planned.reach(longest, point.equilibrium(longest)))
        return self._copy(plan=plan)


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
        size, start = min(127, self.model.size_for(0, 1)), self._start(experiment, None)

        def run(theta: Array, seed: int) -> Array:
            plan = Plan(size, size, 0, seed=_PILOT_SEEDS[seed])
            mean, band = self.tally(theta, experiment, start, plan, _PILOT_SAMPLES)
            return np.array([mean.ravel(), np.sqrt(2 * band[:, 0])])

        return find_grid(run, self.theta, self.model.parameters)

    def first(self, theta: Array, experiment: Experiment, start: Array | None) -> Array:
        plan = self._plan(experiment)
        plan = replace(plan, size=plan.mean_size, lags=None)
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
        plans = (replace(plan, lags=lags, seed=seed) for seed in _PILOT_SEEDS)
        return Pilot(*(self.tally(self.theta, experiment, start, p, _PILOT_SAMPLES) for p in plans))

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
            size = self.model.size_for(4000, len(experiment))
            plan = Plan(size, size)
        if plan.warm_up is None:
            warm_up = self.kept(experiment, "warm-up", lambda: self.warm_up(experiment))
            plan = replace(plan, warm_up=warm_up)
        if plan.grid is None and self.directions.size:
            plan = replace(plan, grid=self.kept(experiment, "grid", lambda: self.grid(experiment)))
        if len(plan.streams) > 1:
            plan = replace(plan, seed=plan.seed + plan.streams.get(_fingerprint(experiment), 0))
        return plan

    def full_plan(self, experiment: Experiment) -> Plan:
        """The plan for μ and Σ of this record, with its lags chosen."""
        plan = self._plan(experiment)
        lags = self.model.band if plan.lags is None else plan.lags
        if lags is None:
            lags = self.kept(experiment, "lags", lambda: self.pilot(experiment, plan).lags())
        return replace(plan, lags=lags)


class Pilot:
    """Regressions made on one run and judged on another, at some entries of the record."""

    def __init__(self, one: tuple[Array, Array], other: tuple[Array, Array]) -> None:
        (mean, band), self.ny = one, one[0].shape[1]
        n, width = band.shape
        ends = np.unique(np.linspace(min(width, n) - 1, n - 1, _WINDOWS).astype(int))
        # Each window lists an entry and then its past, latest first.
        ages = np.arange(min(width, n))
        entries = ends[:, None] - ages
        offsets = np.abs(ages[:, None] - ages) - width * np.minimum.outer(ages, ages)
        places = width * ends[:, None, None] + offsets
        sigma = np.array([run[1].take(places) for run in (one, other)])
        # As correlations, with a ridge: a model without measurement noise may be singular.
        scale = np.sqrt(np.einsum("rwii->wi", sigma) / 2)
        scale[scale == 0] = np.inf
        self.sigma = sigma / (scale[:, :, None] * scale[:, None, :]) + 1e-9 * np.eye(len(ages))
        self.gap = (mean - other[0]).ravel()[entries] / scale
        # weights[run, window, k] gives the error of the regression on the k latest entries.
        whitener = np.linalg.cholesky(self.sigma[..., 1:, 1:])
        for factor in (*whitener[0], *whitener[1]) if whitener.size else ():
            factor[:] = dtrtri(factor, lower=True)[0]
        self.weights = np.zeros_like(self.sigma)
        self.weights[..., 0] = 1
        self.weights[..., 1:, 1:] = -np.cumsum(whitener @ self.sigma[..., 1:, :1] * whitener, -2)
        judged = np.sum(self.weights @ self.sigma[::-1] * self.weights, axis=-1)
        self.losses = np.log(judged).mean(axis=(0, 1))[self.ny - 1 :: self.ny]

    def loss(self, lags: int) -> float:
        """The mean log variance of the prediction errors, up to a constant."""
        return float(self.losses[min(lags, len(self.losses) - 1)])

    def lags(self) -> int:
        """The fewest lags that predict about as well as any number, and two that noise may hide."""
        fewest = int(np.argmax(self.losses <= self.losses.min() + _BAND_LOSS))
        return min(fewest + 2 * (fewest > 0), len(self.losses) - 1)

    def shares(self, lags: int) -> tuple[float, float]:
        """The variance that one run adds to the whitened errors: through μ, and in all."""
        weights = self.weights[:, :, min((lags + 1) * self.ny, self.weights.shape[2]) - 1]
        var = np.sum(weights[..., None, :] @ self.sigma * weights[..., None, :], axis=(2, 3))
        a, b = weights / np.sqrt(var)[..., None]
        by_mean = np.mean(np.sum(a * self.gap, axis=1) ** 2) / 2
        by_sigma = np.einsum("wi,wij,wj->", a - b, self.sigma.mean(axis=0), a - b) / (2 * len(a))
        return float(by_mean), float(by_mean + by_sigma)


def band_width(plan: Plan, ny: int) -> int:
    """The stacked entries in a band of `plan.lags` samples."""
    width = 0 if plan.lags is None else (plan.lags + 1) * ny
    if 1 < plan.size < width + 8:
        raise ValueError(
            f"a band of {plan.lags} samples of {ny} outputs needs at least {width + 8} "
            f"realisations, not {plan.size}; set realisations or a smaller band"
        )
    return width


def _fingerprint(experiment: Experiment) -> int:
    """Tells experiments apart, also in another process or when only their start is taken."""
    return zlib.crc32(experiment.u[:32].tobytes() + experiment.y[:32].tobytes())
