"""An estimate as it is built up, one solver run at a time."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lpem.blocks.tf import TF
from lpem.errors import Infeasible
from lpem.estimators.criterion.edges import along_the_edge
from lpem.estimators.criterion.objective import Objective
from lpem.estimators.criterion.subspace import selection
from lpem.estimators.criterion.weights import MatrixWeight, ModelWeight
from lpem.estimators.excerpts import excerpt
from lpem.estimators.roles import has_process_noise, noise_only, with_theta
from lpem.estimators.solving.solver import MAX_ITER, TOLERANCE, Solution
from lpem.models import gauge
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.ensemble import simulated
from lpem.models.linear import LinearModel
from lpem.models.point import Criterion
from lpem.parallel import Workers
from lpem.progress import Progress
from lpem.signals import Array, Data, Seed

#: The tolerance, in noise variances, of a run that only prepares another.
ROUGH = 1e-2
#: In noise variances: a gain beyond the edge of stability that chance no longer explains.
_CROSSING = 10.0
_DEAR = 24_000  # samples from which an OL search starts on a part of the data


@dataclass(frozen=True)
class Options:
    """The checked options of `fit` that every solver run shares."""

    solver: str = "auto"
    max_iter: int = MAX_ITER
    tolerance: float | None = None
    weight: ModelWeight | MatrixWeight | None = None
    #: A, which adds ‖A θ‖² to each criterion.
    penalty: Array | None = None
    prefilter: TF | None = None
    rng: Seed = 0
    particles: int | None = None
    workers: Workers = field(default_factory=Workers)
    progress: Progress = field(default_factory=Progress)


class Stage(NamedTuple):
    """A solver run that shaped the estimate. It searched θ + `basis` φ."""

    criterion: Criterion
    weight: ModelWeight | MatrixWeight | None
    basis: Array
    solution: Solution
    #: "main"; "noise" for parameters outside the method's criterion; or "first" for a run whose
    #: parameters a later one searches again.
    role: str = "main"
    #: For the second stage of "auto": how much of the step along each column of `basis` was kept.
    share: Array | None = None
    #: For the first stage of "auto": whether it left out what the second replaces.
    partial: bool = False
    #: The parameters that were zero in this run, and got their values in a later one.
    zeroed: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Estimate:
    """A model with its current values, the data, and the stages that led there."""

    model: Model
    data: Data
    initial: str
    method: str
    options: Options = field(default_factory=Options)
    #: One start state for each experiment; None before the first run.
    starts: list[Array] | None = None
    stages: tuple[Stage, ...] = ()
    #: The method's criterion for each observed sample, without any penalty.
    cost: float = np.nan
    pinned: tuple[str, ...] = ()
    #: θ at the start and after each iteration of a likelihood method; otherwise None.
    trace: Array | None = None

    @property
    def theta(self) -> Array:
        """The current values."""
        return self.model.parameters.values

    @property
    def main(self) -> Stage:
        """The last run on the method's own criterion."""
        return next(stage for stage in reversed(self.stages) if stage.role == "main")

    @property
    def solution(self) -> Solution:
        """How `main` ended, unless another run that the estimate rests on did not converge."""
        solution = self.main.solution._replace(theta=self.theta)
        for stage in self.stages:
            if solution.converged and stage.role != "first" and not stage.solution.converged:
                what = "the noise parameters" if stage.role == "noise" else "the first stage"
                message = f"in the search for {what}, {stage.solution.message}"
                solution = solution._replace(converged=False, message=message)
        return solution

    @property
    def afterwards(self) -> tuple[str, ...]:
        """The parameters that OL-WQPEM fitted because the method's criterion lacks them."""
        marked = np.zeros(len(self.theta), dtype=bool)
        for stage in self.stages:
            if stage.role == "noise":
                marked |= stage.basis.any(axis=1)
            elif stage.role == "main":
                marked &= ~stage.basis.any(axis=1)
        return tuple(name for name, m in zip(self.model.parameters.names, marked, strict=True) if m)

    def objective(
        self, criterion: Criterion, weight: Any = None, basis: Array | None = None
    ) -> Objective:
        """A criterion for this model and these data, with the fit's penalty and prefilter.

        OL-WQPEM has no prefiltered form, so it goes without.
        """
        options = self.options
        return Objective(
            self.model, self.data, criterion, self.initial, weight=weight, basis=basis,
            starts=self.starts, penalty=options.penalty, workers=options.workers,
            prefilter=None if criterion is Criterion.OL_WQPEM else options.prefilter,
        )  # fmt: skip

    def part(self, samples: int, varied: int | None = None) -> Estimate:
        """With only an `excerpt` of the data, if the model can start where that does."""
        data, initial = excerpt(self.data, samples, self.initial, varied)
        if initial not in self.model.initial_modes:
            return self
        return replace(self, data=data, initial=initial, starts=None)

    def weight(self) -> ModelWeight:
        """Σ⁻¹ at the current values."""
        return ModelWeight(self.model, self.initial, self.starts)

    def refined(
        self,
        criterion: Criterion,
        basis: Array | None = None,
        weight: ModelWeight | MatrixWeight | None = None,
        *,
        role: str | None = "main",
        tolerance: float | None = None,
        rough_start: bool = True,
    ) -> Estimate:
        """After one more solver run, by default over all that `criterion` contains.

        `role` is that of the new `Stage`. With None, the run only improves the start values.
        From a `rough_start`, a dear search runs on a part of the data first.
        """
        if basis is None:
            mean = criterion <= Criterion.OE_WQPEM
            basis = selection(~noise_only(self.model)) if mean else np.eye(len(self.theta))
        objective, options = self.objective(criterion, weight, basis), self.options
        theta = self.theta
        # A linear model's start values come from a part already.
        dear = criterion >= Criterion.OL_QPEM and not isinstance(self.model, LinearModel)
        if dear and objective.samples >= _DEAR and basis.size:
            theta = self._from_a_part(objective) if rough_start else theta
            if has_process_noise(self.model):  # where a pass can take seconds
                tolerance = tolerance or options.tolerance or ROUGH
        if tolerance is None:
            # Beyond 2000 samples θ is found to a constant precision, up to 0.03 standard errors.
            tolerance = options.tolerance or TOLERANCE * min(max(objective.samples / 2e3, 1), 1e3)
        if isinstance(self.model, simulated.SimulatedModel) and options.tolerance is None:
            tolerance = max(tolerance, simulated.TOLERANCE)
        count, name = iter(range(1, 2**62)), criterion.method

        def report(value: float) -> None:
            cost = value / objective.samples
            options.progress.update(f"{name}: step {next(count)}, cost {cost:.7g}")

        limits: dict[str, Any] = {
            "max_iter": options.max_iter,
            "tolerance": tolerance,
            "solver": options.solver,
        }
        solution = objective.minimise(theta, report=report, **limits)
        if not solution.converged:
            with suppress(Infeasible):
                objective, solution = self._at_an_integrator(objective, solution, limits)
        cost = (solution.at.value - objective.extras(solution.theta)) / objective.samples
        # A chain suits its approximations to each call; a simulated model keeps those of its fit.
        model = self.model if isinstance(self.model, Chain) else objective.model
        return Estimate(
            with_theta(model, solution.theta), self.data, self.initial, self.method, options,
            self.starts if role == "noise" and self.starts else objective.starts,
            self.stages + ((Stage(criterion, weight, basis, solution, role),) if role else ()),
            self.cost if role == "noise" else cost,
        )  # fmt: skip

    def equivalent(self, model: Model, data: Data | None = None) -> Estimate:
        """The same estimate with a `model` that a gauge move gave, for `data` if they moved too."""
        data = self.data if data is None else data
        return replace(self, model=model, data=data, starts=self._carried(self, model, data))

    def transformed(self, change: Callable[[Model], Model], data: Data) -> Estimate:
        """The same estimate for shifted `data`, which `change` makes a model fit."""

        def changed(weight: ModelWeight) -> ModelWeight:
            model = change(weight.model)
            return ModelWeight(model, self.initial, self._carried(weight, model, data))

        stages = tuple(
            stage._replace(weight=changed(stage.weight))
            if isinstance(stage.weight, ModelWeight)
            else stage
            for stage in self.stages
        )
        trace = self.trace
        if trace is not None:
            trace = np.array([change(with_theta(self.model, row)).theta() for row in trace])
        return replace(self.equivalent(change(self.model), data), stages=stages, trace=trace)

    def _carried(self, old: Estimate | ModelWeight, model: Model, data: Data) -> list[Array] | None:
        """The start states of `old` for `model`. A new search might end in a saturation."""
        if not (old.starts and len(old.starts[0])):
            return old.starts
        assert isinstance(old.model, Chain) and isinstance(model, Chain)
        return gauge.carried(old.starts, (old.model, self.data), (model, data))

    def _at_an_integrator(
        self, objective: Objective, stuck: Solution, limits: dict[str, Any]
    ) -> tuple[Objective, Solution]:
        """Finish along the edge. That is a minimum, as at a bound, unless y asks to cross it."""
        model, criterion = with_theta(self.model, stuck.theta), objective.criterion
        assert objective.basis is not None
        basis = along_the_edge(model, objective.basis, max(map(len, self.data)))
        if basis is None:
            return objective, stuck
        weight = objective.errors.weight
        held = replace(self, starts=objective.starts).objective(criterion, weight, basis)
        found = held.minimise(stuck.theta, **limits)
        there = replace(self, starts=held.starts)
        z, within = (
            there.objective(criterion, weight, one)(found.theta).z
            for one in (objective.basis, basis)
        )
        unit = 1.0 if objective.likelihood else found.at.value / objective.samples
        if not (found.converged and z @ z - within @ within < _CROSSING * unit):
            return held, found._replace(converged=False, message=stuck.message)
        message = f"{found.message}, with a pole that the data cannot tell from an integrator"
        return held, found._replace(message=message, iterations=stuck.iterations + found.iterations)

    def _from_a_part(self, objective: Objective) -> Array:
        """A better start for a dear criterion, found on an eighth of the data."""
        part = self.part(sum(map(len, self.data)) // 8)
        if 2 * part.data.observed > objective.samples or part.data.observed < 50 * len(self.theta):
            return self.theta
        try:
            rough = part.refined(objective.criterion, objective.basis, role=None, tolerance=1.0)
            judge = self.part(sum(map(len, self.data)) // 3).objective(objective.criterion)
            # A part may say little about some parameters, or the start may be good already.
            if judge.value(rough.theta) < judge.value(self.theta):
                return rough.theta
        except Infeasible:
            pass
        return self.theta
