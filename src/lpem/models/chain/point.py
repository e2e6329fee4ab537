"""A chain at one θ: its moments and predictors, from the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from lpem._core.chain.dispatch import kernels
from lpem._core.chain.evaluator import ChainAt, ChainEvaluator
from lpem._core.stream import Stream
from lpem.blocks.block import no_value
from lpem.data.signals import Array, Data, Experiment
from lpem.models.chain import states
from lpem.models.chain.layout import Layout
from lpem.models.chain.measure import form_for
from lpem.models.point import Criterion, Jet, Point, Prediction

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

_STREAM_CHUNK = 64  # a stream copies its buffers to look ahead, so they are small


class ChainPoint(Point):
    """The moments of a chain. A start state lists those of the filters of G1, then of G2."""

    #: The inputs that the point will see, if known: they tell where a user's f is evaluated.
    data: Data | None = None

    def __init__(
        self, model: Chain, layout: Layout, theta: Array, initial: str, directions: Array | None
    ) -> None:
        self.model, self.layout, self.theta, self.initial = model._copy(), layout, theta, initial
        self.at = ChainAt(self.model, layout, theta, initial, directions, model.form)
        self.lanes = 0 if directions is None else directions.shape[1]
        self.states = layout.sizes[3] if initial == "estimate" else 0
        self.dead_time = layout.dead_time if initial == "estimate" else 0
        self.linear_in_state = not layout.G1

    @property
    def memory(self) -> int:
        return self.at.memory

    @cached_property
    def plain(self) -> ChainPoint:
        """The same point without derivatives."""
        if not self.lanes:
            return self
        return ChainPoint(self.model, self.layout, self.theta, self.initial, None)

    @cached_property
    def with_form(self) -> ChainAt:
        """`at`, ready for Σ: with the model's form if it is frozen, else one for this θ."""
        if math.isnan(sum(self.theta.tolist())):
            raise no_value(np.compress(np.isnan(self.theta), self.model.parameters.names))
        self.at.form = self.at.form or form_for(self.plain, self.data)
        return self.at

    def equilibrium(self, experiment: Experiment) -> Array:
        if not self.states:
            return np.zeros(0)
        return states.equilibria(
            self.model, self.plain.at, experiment.u[:1], self.model.slow_states
        )[0]

    def state_spread(self, experiment: Experiment) -> Array:
        return states.vague_spread(self.model, self.plain.at, experiment)

    def signals(
        self, experiment: Experiment, start: Array | None, by: Any = False, covariance: bool = False
    ) -> Any:
        """`by` is a matrix of directions in the start state, each with a lane, or True for all."""
        jets = None
        if self.states and (start is not None or by is not False):
            by = np.eye(self.states)[:, : self.states * by] if isinstance(by, bool) else by
            jets = np.zeros((1, self.states, 1 + self.lanes + by.shape[1]))
            jets[0, :, 0] = self.equilibrium(experiment) if start is None else start
            jets[0, :, 1 + self.lanes :] = by
        at = self.with_form if covariance else self.at
        return at.begun([experiment], jets, len(experiment), covariance)[0]

    def _noise(self, experiment: Experiment, start: Array | None, by: bool = False) -> Any:
        """Σ for this experiment, as `kernels.Errors` takes it. Its signals come first."""
        return self.at.noise(self.signals(experiment, start, by, True), len(experiment))

    def _errors(self, experiment: Experiment, start: Array | None, by: bool = False) -> Any:
        noise = self._noise(experiment, start, by)
        return kernels.Errors(noise[0], None, experiment.y, noise)

    def mean(
        self, experiment: Experiment, start: Array | None = None, by_state: bool = False
    ) -> Jet:
        return _jet(self.signals(experiment, start, by_state).whole())

    def means(self, experiments: Sequence[Experiment]) -> list[Array]:
        if len(experiments) == 1 or self.initial == "periodic":
            return super().means(experiments)
        signals = self.plain.at.signals(experiments[0].u, None, max(map(len, experiments)))
        joined = kernels.means(signals, experiments)[..., 0]
        edges = accumulate((len(e.u) for e in experiments), initial=0)
        return [joined[first:last] for first, last in pairwise(edges)]

    def predict(
        self, experiment: Experiment, columns: Array, start: Array | None = None, steps: int = 1
    ) -> Prediction:
        noise = self.plain._noise(experiment, start)
        errors = kernels.Errors(None, np.ascontiguousarray(columns), experiment.y, noise)
        forgotten = self._forgets(experiment, steps)
        predicted, var = errors.errors(False, True, 1 if forgotten else steps)
        return Prediction(np.zeros_like(predicted) if forgotten else predicted, var)

    def outputs(
        self, experiment: Experiment, start: Array | None, steps: int
    ) -> tuple[Array, Array]:
        if self._forgets(experiment, steps):
            return super().outputs(experiment, start, steps)
        predicted, var = self.plain._errors(experiment, start).errors(False, True, steps)
        return predicted[..., 0], var

    def start_effects(
        self, experiment: Experiment, start: Array, spread: Array, steps: int
    ) -> tuple[Array, Array, Array]:
        def errors() -> Any:
            signals = self.signals(experiment, start, spread)
            return kernels.Errors(signals, None, experiment.y, self._noise(experiment, start))

        e, pivots = errors().errors(True)
        whitened = np.where(np.isnan(experiment.y)[..., None], 0.0, e / np.sqrt(pivots))
        forgotten = self._forgets(experiment, steps)
        predicted, var = errors().errors(False, True, 1 if forgotten else steps)
        if forgotten:
            predicted = self.signals(experiment, start, spread).whole()
        return predicted, whitened, var

    def evaluator(self, experiment: Experiment) -> ChainEvaluator:
        model = self.model._copy(form=self.with_form.form)
        at = self.layout, [experiment], self.initial, len(experiment), Criterion.OL_WQPEM
        return ChainEvaluator(model, *at, None, None)

    def _forgets(self, experiment: Experiment, steps: int) -> bool:
        """Whether outputs that are `steps` old tell nothing."""
        at = self.at
        return steps > 1 and (
            steps >= len(experiment)
            or steps > at.w_settling + at.second + at.noise_settling("v", self.layout.v)
        )

    def one_step(self, experiment: Experiment) -> tuple[Array, Array]:
        e, var = self._errors(experiment, None).errors(False, True)
        return e[..., 0], var

    def innovations(
        self, experiment: Experiment, start: Array | None, by_state: bool, sequential: bool
    ) -> tuple[Jet, Jet]:
        e, var = self._errors(experiment, start, by_state).errors(sequential)
        return _jet(e), _jet(var)

    def stream(self, start: Array | None) -> Stream:
        """The predictor on a record that is still to come."""
        nu, _, ny, _ = self.layout.sizes
        blank = Experiment(np.zeros((_STREAM_CHUNK, nu)), np.zeros((_STREAM_CHUNK, ny)))
        return kernels.Streaming(self._errors(blank, start))

    def covariance(self, experiment: Experiment) -> Array:
        unseen = np.full((len(experiment), self.layout.sizes[2]), np.nan)
        noise = self.plain._noise(experiment, None)
        return kernels.Errors(None, unseen[..., None], unseen, noise).covariance()


def _jet(jets: Array) -> Jet:
    return Jet(jets[..., 0], jets[..., 1:])
