"""An estimate as it is built up, one search at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lpem.blocks.tf import TF
from lpem.data.parts import ever_longer, excerpt
from lpem.data.signals import Array, Data, Mask, Seed
from lpem.errors import Infeasible
from lpem.estimators.beginning import likeliest_beginning
from lpem.models.base import Model
from lpem.models.loss import Loss, MatrixWeight, ModelWeight
from lpem.models.orders import with_noise_orders
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.roles import Roles
from lpem.models.search import Settings, Stage, minimise, part_for_noise, typical_residuals
from lpem.solve.solver import TOLERANCE, Solution

#: The tolerance, in noise variances, of a search that only prepares another.
ROUGH = 0.1
#: Samples on which a search from afar begins: with the Σ of a process noise, and otherwise.
_DEAR_PART, _PART = 2048, 65536
_PATIENCE = 30  # iterations on a part of the data
_TRIAL = 16384  # samples on which several start values are compared
#: Multiplications, about a tenth of a second's, that a pass of a search for the noise may take.
#: Beyond them it makes do with a part of the data, but never with less than the share that follows.
_WORK, _SHARE = 4e8, 1 / 8
#: Multiplications in a pass over 2000 samples without Σ, up to which `TOLERANCE` costs little.
_CHEAP = 2e5
_MODE = 100.0  # noise variances that a pole and a zero may gain by chance, if errors are coloured
_HUBER = 1.345  # in standard deviations: the limit that costs Gaussian errors 5 % in variance


@dataclass(frozen=True)
class Options:
    """The checked options of `fit`."""

    settings: Settings = field(default_factory=Settings)
    tolerance: float | None = None
    weight: ModelWeight | MatrixWeight | None = None
    prefilter: TF | None = None
    huber: bool = False
    rng: Seed = 0
    particles: int | None = None
    #: Whether the data are many draws of one record, so that the size of that one counts.
    replicas: bool = False


class Estimate:
    """A model with its current values, its records, and the stages that led there.

    Each stage has a role: "main" for the method's own criterion, "noise" for parameters that this
    lacks, and "first" for values that a later stage builds on.
    """

    #: Set by the first search, which decides how the records start.
    records: Records
    #: θ at the start and after each iteration of a likelihood method; otherwise None.
    trace: Array | None = None
    #: False once a likelihood method has filtered particles or nodes.
    gaussian = True
    #: The estimate with a richer colour of w, if this one was reduced from it.
    richer: Estimate | None = None
    #: The model and the errors of a first fit of the mean without any weight, if there was one.
    unweighted: tuple[Model, Array] | None = None
    #: Whether the mean fits the data to rounding.
    exact = False
    #: The least-squares problem, if that was all there was to solve.
    regression: Any = None

    def __init__(
        self, model: Model, data: Data, initial: str, method: str, options: Options
    ) -> None:
        self.model, self.data, self.initial = model, data, initial
        self.method, self.options, self.settings = method, options, options.settings
        self.stages: list[tuple[str, Stage]] = []
        #: What the result must tell of how it was reached.
        self.notes: list[str] = []
        #: The method's criterion for each observed sample, without any penalty.
        self.cost = math.nan
        #: The parameters that are the mean square of an output's errors in the main stage.
        self.mean_squares: dict[int, int] = {}
        #: For each experiment, the samples that were set aside.
        self.outliers: list[Any] = [np.empty(0, dtype=np.intp)] * len(data)

    @property
    def main(self) -> Stage:
        """The last search on the method's own criterion."""
        return next(stage for role, stage in reversed(self.stages) if role == "main")

    @property
    def solution(self) -> Solution:
        """How `main` ended, unless another search that the estimate rests on did not converge."""
        solution = self.main.solution
        for role, stage in self.stages:
            if solution.converged and role != "first" and not stage.solution.converged:
                message = f"in the search for the noise parameters, {stage.solution.message}"
                solution = solution._replace(converged=False, message=message)
        return solution._replace(message="; ".join([solution.message, *self.notes]))

    def is_part(self, stage: Stage) -> bool:
        """Whether a stage had only a part of the data."""
        return sum(stage.records.data.lengths) < sum(self.data.lengths)

    @property
    def afterwards(self) -> tuple[str, ...]:
        """The parameters that OL-WQPEM fitted because the method's criterion lacks them."""
        marked = {self.model.parameters.names[i] for i in self.mean_squares.values()}
        for role, stage in self.stages if len(self.stages) > 1 else ():
            names = {stage.model.parameters.names[i] for i in stage.searched}
            marked = (
                marked | names if role == "noise" else marked - names if role == "main" else marked
            )
        return tuple(name for name in self.model.parameters.names if name in marked)

    def loss(self, criterion: Criterion, weight: ModelWeight | MatrixWeight | None = None) -> Loss:
        """With the fit's prefilter. OL-WQPEM has no prefiltered form, so it goes without."""
        return Loss(
            criterion, weight, None if criterion is Criterion.OL_WQPEM else self.options.prefilter
        )

    def weight(self) -> ModelWeight:
        """Σ⁻¹ at the current values."""
        model = self.model.frozen(self.records.data, self.initial, True)
        return ModelWeight(model, self.records.initial, self.records.starts)

    def errors(self) -> Array:
        """The `typical_residuals` y − μ at the current values."""
        return typical_residuals(self.model, self.records, Loss(Criterion.OE_QPEM))

    def tolerance(self, model: Model, records: Records, loss: Loss) -> float:
        """It grows with the work of a pass, from 0.001 standard errors of θ up to 0.3."""
        sigma = 0.0
        if isinstance(loss.weight, ModelWeight):
            sigma = loss.weight.model.covariance_cost() * len(model.parameters) / 4
        elif loss.criterion >= Criterion.OL_QPEM and model.roles.process_noise:
            model = model.frozen(records.data, records.initial, True)
            sigma = model.covariance_cost() * np.count_nonzero(model.roles.with_noise)
        work = max(records.data.observed * (100 + sigma) / _CHEAP, 1)
        return self.options.tolerance or TOLERANCE * min(work**2, 1e3 + work, 1e5)

    def begin(
        self,
        candidates: Sequence[Model],
        loss: Loss,
        searched: Callable[[Roles], Mask],
        role: str = "main",
        tolerance: float | None = None,
    ) -> None:
        """The first search: from the best of the `candidates`, and with the likeliest start."""
        model = candidates[0] if len(candidates) == 1 else self._best(candidates, loss, searched)
        records = Records.of(model, self.data, self.initial, not self.options.replicas)
        mask = searched(model.roles)
        best = self._from_afar(model, records, loss, mask, tolerance)
        tolerance = tolerance or self.tolerance(best.model, best.records, loss)
        self._keep(role, likeliest_beginning(best, self.data, mask, tolerance, self.settings))

    def search(self, loss: Loss, searched: Mask, role: str = "main", thrifty: bool = False) -> None:
        """One more search. A `thrifty` one ends on a part of the data if all would take long."""
        self._keep(role, self._from_afar(self.model, self.records, loss, searched, None, thrifty))

    def refine(
        self,
        loss: Loss,
        searched: Mask,
        role: str = "main",
        tolerance: float | None = None,
        planes: Sequence[Array] = (),
    ) -> None:
        """One more search, from values that are near its end."""
        self._keep(
            role, self._from_near(self.model, self.records, loss, searched, tolerance, planes)
        )

    def _best(
        self, candidates: Sequence[Model], loss: Loss, searched: Callable[[Roles], Mask]
    ) -> Model:
        """After a rough search from each. A tie goes to the earlier, unless it has not ended."""
        part, initial = excerpt(self.data, _TRIAL, self.initial)
        if isinstance(loss.weight, MatrixWeight) or initial not in candidates[0].initial_modes:
            part, initial = self.data, self.initial
        best = None
        for model in candidates:
            with suppress(Infeasible):
                records, rough = Records.of(model, part, initial), loss.without_starts(initial)
                stage = self._from_near(
                    model, records, rough, searched(model.roles), ROUGH, (), _PATIENCE
                )
                best = best or stage
                tie = (stage.solution.converged > best.solution.converged) - 0.5
                if stage.solution.at.value < best.solution.at.value + tie * best.unit:
                    best = stage
        return candidates[0] if best is None else best.model

    def _keep(self, role: str, stage: Stage) -> None:
        stage = self._simplified(stage)
        if self.options.huber and role != "first":
            stage = self._with_huber_loss(stage)
        self.model = stage.model
        if not self.is_part(stage):
            self.records = stage.records
        elif role != "first" and not any(note.startswith("Σ") for note in self.notes):
            self.notes.append(f"Σ was fitted to {stage.records.data.observed} of the samples")
        self.stages.append((role, stage))
        if role == "main":
            self.cost = stage.cost

    def _simplified(self, stage: Stage) -> Stage:
        """The search again without its unresolved modes, unless they gain beyond chance."""
        model, records, loss = stage.model, stage.records, stage.loss
        simpler = model.without_unresolved_modes(records) if self.settings.max_iter else model
        changed = simpler.parameters.values != model.parameters.values
        if simpler is model or (changed & ~stage.mask & model.roles.mean).any():
            return stage
        with suppress(Infeasible):
            other = self._from_near(simpler, records, loss, stage.mask, ROUGH, stage.planes)
            if other.solution.at.value < stage.solution.at.value + _MODE * stage.unit:
                return other._replace(gained=stage.gained)
        return stage

    def _from_near(
        self,
        model: Model,
        records: Records,
        loss: Loss,
        searched: Mask,
        tolerance: float | None = None,
        planes: Sequence[Array] = (),
        max_iter: float = math.inf,
    ) -> Stage:
        tolerance, settings = tolerance or self.tolerance(model, records, loss), self.settings
        if max_iter < settings.max_iter:
            settings = replace(settings, max_iter=int(max_iter))
        stage = minimise(model, records, loss, searched, tolerance, settings, planes)
        if loss.criterion is Criterion.OL_WQPEM and settings.max_iter and not planes:
            return with_noise_orders(stage, tolerance, settings)
        return stage

    def _from_afar(
        self,
        model: Model,
        records: Records,
        loss: Loss,
        searched: Mask,
        tolerance: float | None,
        thrifty: bool = False,
    ) -> Stage:
        """From coarse to fine. A part counts only if it gains more than its own noise explains."""
        dear = loss.criterion >= Criterion.OL_QPEM and model.roles.process_noise
        weight, whole = loss.weight, sum(self.data.lengths)

        def affordable() -> float:
            cost = (
                thrifty
                and dear
                and model.frozen(records.data, self.initial, True).covariance_cost()
            )
            return max(_WORK / (cost * (8 + searched.sum())), _SHARE * whole) if cost else math.inf

        def cut(model: Model, records: Records, samples: int) -> Records:
            if thrifty and not searched.all():
                return part_for_noise(model, records, samples)
            return records.part(model, samples)

        done = 0
        for part, _ in ever_longer(self.data, self.initial, _DEAR_PART if dear else _PART):
            if part is self.data or isinstance(weight, MatrixWeight):
                break
            rough = cut(model, records, sum(part.lengths))
            size = sum(rough.data.lengths)
            if 2 * size > (affordable() if done else whole):
                break
            if size <= done:
                continue
            done = size
            with suppress(Infeasible):
                stage = self._from_near(
                    model, rough, loss.without_starts(rough.initial), searched, 1.0, (), _PATIENCE
                )
                if stage.is_beyond_chance:
                    model, searched = stage.model, stage.mask
        if whole > 4 * _DEAR_PART and (samples := affordable()) < whole:
            records = cut(model, records, int(min(samples, whole / 2)))
            tolerance = self.options.tolerance or 1.0
        return self._from_near(model, records, loss, searched, tolerance)

    def _with_huber_loss(self, stage: Stage) -> Stage:
        """The stage again under Huber's loss, until its limits suit the errors that it leaves."""
        plain, before = stage.loss, np.full(self.data.ny, np.inf)
        tolerance = self.tolerance(stage.model, stage.records, plain)
        for _ in range(8):
            limits = np.full(self.data.ny, _HUBER)
            if plain.criterion is not Criterion.OL_WQPEM:  # which fits the scale itself
                sizes = np.abs(typical_residuals(stage.model, stage.records, plain)).T
                limits *= [np.median(x[x > 0]) / 0.6745 if x.any() else np.inf for x in sizes]
            if (limits > 0.95 * before).all():
                break
            loss, before = plain._replace(limits=limits), limits
            stage = minimise(
                stage.model, stage.records, loss, stage.mask, tolerance, self.settings, stage.planes
            )
        return stage

    def with_floors(self, floors: Array) -> None:
        """Keep the variance of each output's measurement noise above its entry from here on."""
        p = self.model.parameters
        lower = p.lower.copy()
        for i, floor in zip(self.model.roles.measurement, floors.tolist(), strict=False):
            if i >= 0:
                lower[i] = max(lower[i], min(floor, p.upper[i]))
        self.settings = replace(
            self.settings, lower=dict(zip(p.names, lower.tolist(), strict=True))
        )
