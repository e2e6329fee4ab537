"""Moments by Monte Carlo, and the choice of how many realisations and lags they need.

The draws are the same at every θ, so a criterion is smooth and repeats exactly. They differ from
sample to sample and between the experiments of a fit. What simulation adds to an estimate is then
noise in the residuals like any other, and the long-run covariance of the scores counts it.
"""

from __future__ import annotations

import zlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from lpem.data.signals import Array, Data, Experiment, as_vector, check_count
from lpem.models.general.ensemble.grid import Grid
from lpem.models.general.ensemble.pilot import BAND_LOSS, SEEDS
from lpem.models.general.model import GeneralModel

if TYPE_CHECKING:
    from lpem.models.general.ensemble.point import SimulatedPoint

MAX_BAND = 256
MAX_REALISATIONS = 2**20
_MAX_WARM_UP = 2**20
#: The variance that simulation may add to an estimate, as a share of what the data leave:
#: through μ alone, and through μ and Σ.
_MEAN_SHARE, _SHARE = 2e-4, 2e-3
#: The decrease, in noise variances, that is not worth another step: simulation moves more.
TOLERANCE = 2e-3
_DRAFT_SIZE, _DRAFT_BAND = 250, 4
_TRIAL_SIZE = 1000  # the most realisations in a trial run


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
    #: What to add to `seed` for each experiment of a fit, by `fingerprint`.
    streams: Mapping[int, int] = field(default_factory=dict)
    #: For a simulation that jumps with θ; None if not chosen yet.
    grid: Grid | None = None
    #: Where the plan was made, and `Point.memory` there.
    theta: Any = None
    memory: int = 2**62
    #: Other values of θ at which a trial run found that the plan will do.
    proven: list[Array] = field(default_factory=list)

    def suits(self, theta: Array) -> bool:
        """Whether θ is so near a proven value that no trial run is needed."""
        known = () if self.theta is None else (self.theta, *self.proven)
        return any(np.all(np.abs(theta - one) <= 0.1 * np.abs(one)) for one in known)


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
    #: The most that a fit takes unasked. The bias that they leave falls as their inverse, and does
    #: not shrink with N, so a long record gets no fewer.
    most: int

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

    least_tolerance = TOLERANCE

    @property
    def roughness(self) -> float:  # type: ignore[override]
        grid = None if self.plan is None else self.plan.grid
        return 0.0 if grid is None else 0.1 * int(np.count_nonzero(grid.cells))

    def fitted_state(self) -> dict[str, Any] | None:
        """The choices of its fit, without which its moments would differ slightly."""
        plan = self.plan
        if plan is None:
            return None
        return {
            "mean_realisations": int(plan.mean_size),
            "realisations": int(plan.size),
            "band": None if plan.lags is None else int(plan.lags),
            "warm_up": None if plan.warm_up is None else int(plan.warm_up),
            "memory": int(plan.memory) if plan.memory < Plan.memory else None,
            "seed": plan.seed,
            "streams": list(plan.streams.items()),
            "grid": None
            if plan.grid is None
            else [plan.grid.centre.tolist(), plan.grid.cells.tolist()],
            "at": None if plan.theta is None else plan.theta.tolist(),
        }

    def with_fitted_state(self, saved: Mapping[str, Any]) -> Self:
        def count(name: str, low: int, high: int | None, optional: bool = False) -> Any:
            absent = optional and saved[name] is None
            return None if absent else check_count(saved[name], name, low, high)

        memory = count("memory", 0, Plan.memory, optional=True)
        grid, theta = saved["grid"], saved["at"]
        plan = Plan(
            mean_size=count("mean_realisations", 1, MAX_REALISATIONS),
            size=count("realisations", 1, MAX_REALISATIONS),
            lags=count("band", 0, MAX_BAND, optional=True),
            warm_up=count("warm_up", 0, _MAX_WARM_UP, optional=True),
            memory=Plan.memory if memory is None else memory,
            seed=count("seed", 0, 2**62),
            streams={int(key): check_count(n, "a stream", 0, 2**31) for key, n in saved["streams"]},
            grid=None
            if grid is None
            else Grid(*(as_vector(v, "grid", len(self.parameters)) for v in grid)),
            theta=None if theta is None else as_vector(theta, "at", len(self.parameters)),
        )
        return self._copy(plan=plan)

    def sketch(self, seed: int = 0) -> Self:
        size = min(self.sizes[0], self.realisations or self.sizes[0])
        lags = 2 if self.band is None and (self.ny or 1) < 5 else 0
        return self._copy(plan=Plan(size, size, lags, seed=SEEDS[1] + 1 + seed))

    def size_for(self, wanted: float) -> int:
        """The user's number of realisations, or else the least that is enough."""
        enough = (size for size in self.sizes if size >= wanted)
        return self.realisations or next(enough, self.sizes[-1])

    def frozen(self, data: Data, initial: str, covariance: bool) -> Self:
        """At first with few realisations, on which a search takes most of its steps."""
        size, theta = self._copy(realisations=None).size_for(_DRAFT_SIZE), self.parameters.values
        if self.plan is not None or (self.realisations or np.inf) < 2 * size:
            return self._with_full_plan(theta, data, initial)
        longest, point = max(data, key=len), self.at(theta, initial)
        lags = min(_DRAFT_BAND, MAX_BAND if self.band is None else self.band)
        lags = min(lags, max(size // (8 * data.ny) - 1, 0))
        warm_up, grid = point.warm_up(longest), point.grid(longest)
        plan = Plan(self.sizes[0], size, lags, warm_up, 0, _streams(data), grid)
        return self._planned(plan, point, longest, initial)

    def _with_full_plan(self, theta: Array, data: Data, initial: str) -> Self:
        old = self.plan if self.plan is not None and self.plan.theta is not None else None
        if old is not None and old.suits(theta):
            return self
        longest, point = max(data, key=len), self.at(theta, initial)
        most = max(self.most, 2**20 / sum(map(len, data)))  # more cost little on a short record
        size = self.size_for(0 if old is None else min(old.size, _TRIAL_SIZE))
        warm_up, grid = point.warm_up(longest), point.grid(longest)
        for _ in range(2):  # few realisations can only show the worth of few lags
            pilot = point.pilot(longest, Plan(size, size, warm_up=warm_up))
            lags = pilot.lags() if self.band is None else self.band
            mean_size, needed = (
                self.size_for(min(size * (share / allowed) ** (1 / self.rate), most))
                for share, allowed in zip(pilot.shares(lags), (_MEAN_SHARE, _SHARE), strict=True)
            )
            if size >= min(needed, _TRIAL_SIZE) or self.band is not None:
                break
            size = self.size_for(min(needed, _TRIAL_SIZE))
        if (
            old is not None
            and mean_size <= 2.1 * old.mean_size
            and needed <= old.size
            and (old.grid is None or grid.resembles(old.grid))
            and warm_up <= (old.warm_up or 0)
            and pilot.loss(old.lags or 0) <= pilot.loss(lags) + 2 * BAND_LOSS
        ):
            old.proven.append(theta.copy())
            return self
        size = max(needed, mean_size)
        plan = Plan(mean_size, size, lags, warm_up, 0, _streams(data), grid, theta.copy())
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


def band_width(plan: Plan, ny: int) -> int:
    """The stacked entries in a band of `plan.lags` samples."""
    width = 0 if plan.lags is None else (plan.lags + 1) * ny
    if 1 < plan.size < width + 8:
        raise ValueError(
            f"a band of {plan.lags} samples of {ny} outputs needs at least {width + 8} "
            f"realisations, not {plan.size}; set realisations or a smaller band"
        )
    return width


def fingerprint(experiment: Experiment) -> int:
    """Tells experiments apart, also in another process or when only their start is taken."""
    return zlib.crc32(experiment.u[:32].tobytes() + experiment.y[:32].tobytes())


def _streams(data: Data) -> dict[int, int]:
    return {fingerprint(experiment): i for i, experiment in enumerate(data)}
