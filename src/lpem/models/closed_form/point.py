"""A chain at one θ: hands its coefficients to the kernels."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from lpem._core.dispatch import kernels
from lpem._core.poles import settling_time
from lpem._core.stream import Stream
from lpem.blocks.block import no_value
from lpem.blocks.nonlinear import Nonlinearity, Polynomial
from lpem.models.closed_form import start as chain_start
from lpem.models.closed_form.form import Form
from lpem.models.closed_form.layout import NoiseRows, polynomials
from lpem.models.closed_form.measure import form_for
from lpem.models.closed_form.smoothing import Smoothed
from lpem.models.point import (
    Criterion,
    Infeasible,
    Jet,
    NotPositiveDefinite,
    Point,
    Prediction,
    Stack,
    Sums,
    Weight,
)
from lpem.signals import Array, Data, Experiment

if TYPE_CHECKING:
    from lpem.models.chain import Chain

NEVER = 2**60
_MAX_WARM_UP = 2**18
_SHORT = 1024  # samples below which small buffers save more than long chunks do


class ChainPoint(Point):
    """The moments of a chain. A start state lists `lfilter`'s `zi` for G1, then for G2."""

    #: The inputs that the point will see, if known: they tell where a user's f is evaluated.
    data: Data | None = None

    def __init__(self, model: Chain, theta: Array, initial: str, directions: Array | None) -> None:
        self.model, self.theta, self.initial, self.directions = model, theta, initial, directions
        layout = self.layout = model.layout
        self.jets = layout.jets(theta, directions)
        self.values = self.jets[:, 0]
        self.states = layout.sizes[3] if initial == "estimate" else 0
        self.dead_time = model.dead_time(initial)
        self.linear_in_state = not layout.G1
        first = second = 0
        for i, (row, order, _, _) in enumerate(layout.G1 + layout.G2):
            time = settling_time(polynomials(self.values, row, order)[1])
            if time < 0 and layout.guarded[i]:
                raise unstable(model.roles["G1" if i < len(layout.G1) else "G2"])
            time = NEVER if time < 0 else time
            first, second = (
                (max(first, time), second) if i < len(layout.G1) else (first, max(second, time))
            )
        #: Samples in which G1 and G2 forget their state.
        self.settling = (first, second)
        links = model.links
        for f, row in zip(links.f0 + links.f, layout.f0 + layout.f, strict=True):
            if not f.admits(self.values[row : row + len(f.terms)]):
                raise Infeasible(f"the limits of {type(f).__name__} have crossed")
        self._curves: dict[bool, Any] = {}
        self.w_settling = 0
        if links.w and not _has_nan(self.values[layout.w.row : layout.v.row]):
            self.w_settling = self._check_noise("w", layout.w)
            self.jets[layout.variances + 1 :] = kernels.noise_variances(layout.w, self.jets)

    def _check_noise(self, name: str, rows: NoiseRows) -> int:
        """Refuse a noise that has no covariance; return its settling time."""
        channels, longest = len(rows.onsets), 0
        for channel in range(channels):
            time = settling_time(polynomials(self.values, rows.filter_row(channel), rows.order)[1])
            if time < 0:
                raise unstable(f"the filter of {name}")
            longest = max(longest, time)
        first = rows.filter_row(channels)
        cov = self.values[first : first + channels * channels]
        least = cov[0] if channels == 1 else np.linalg.eigvalsh(cov.reshape(channels, -1))[0]
        if least < -1e-12 * abs(cov[0]):
            raise Infeasible(f"the variance of {name} is negative")
        return longest

    @cached_property
    def memory(self) -> int:
        rows, time = self.layout.v, sum(self.settling)
        for channel in range(len(rows.onsets)):
            c = polynomials(self.values, rows.filter_row(channel), rows.order)[0]
            while len(c) and not c[0]:
                c = c[1:]
            if len(c) > 1 and math.isfinite(sum(c.tolist())):  # the predictor's poles are v's zeros
                zeros = settling_time(c)
                time = max(time, sum(self.settling) + (NEVER if zeros < 0 else zeros))
        time += self.layout.dead_time
        return min(time + 1 + (self.w_settling if self.model.links.w else 0), NEVER)

    def equilibrium(self, experiment: Experiment) -> Array:
        return self.equilibria([experiment])[0]

    def equilibria(self, experiments: Sequence[Experiment]) -> Array:
        if not self.states:
            return np.zeros((len(experiments), 0))
        return self.final_states([e.head(1) for e in experiments])  # a step leaves it as it is

    def final_states(self, experiments: Sequence[Experiment], starts: Array | None = None) -> Array:
        """(E, states): the state that each experiment leaves, under "estimate"."""
        flow = self.flow(self._blank(True), _first(starts), lanes=False)
        return kernels.final_states(flow, experiments, starts)

    def state_spread(self, experiment: Experiment) -> Array:
        # G2's state enters linearly, where a vague prior does one record no harm.
        return chain_start.spread(self, experiment, 2.0, 1e3)

    def typical_spread(self, experiment: Experiment) -> Array:
        """`state_spread` with no margin: that of the states which such an input does leave."""
        return chain_start.spread(self, experiment, 1.0, 1.0)

    def _blank(self, short: bool) -> Experiment:
        """A stand-in that sets the size of a kernel's buffers."""
        nu, _, ny, _ = self.layout.sizes
        return _zeros(64 if short else _SHORT, nu, ny)

    @cached_property
    def _resumed(self) -> ChainPoint:
        """The point for the rest of a record, by when a noise that began at rest is stationary."""
        w, v = self.layout.w, self.layout.v
        if max(w.onsets + v.onsets) < 0:
            return self
        model = copy.copy(self.model)
        layout = vars(model)["layout"] = copy.copy(self.layout)
        layout.w, layout.v = (rows._replace(onsets=(-1,) * len(rows.onsets)) for rows in (w, v))
        return ChainPoint(model, self.theta, self.initial, self.directions)

    @cached_property
    def form(self) -> Form:
        """The form of Σ: the model's if it is frozen, else one for this θ."""
        return self.model.form or form_for(self, self.data)

    @cached_property
    def plain(self) -> ChainPoint:
        """The same point without derivatives."""
        return ChainPoint(self.model, self.theta, self.initial, None)

    def _curve(self, f: Nonlinearity, row: int, channel: int | None, form: Form | None) -> Any:
        """One nonlinearity as `kernels.Flow` takes it. `channel` is that of its noise."""
        variance, rise, w = self.layout.variances, None, self.layout.w
        if channel is not None:
            variance += 1 + channel
            if w.onsets[channel] >= 0:
                settled = w.onsets[channel] + self._rise_time
                rise = (w.filter_row(channel), w.order, w.variance_row(channel))
                rise += (w.onsets[channel], settled)  # type: ignore[assignment]
        if isinstance(f, Polynomial):
            return row, len(f.terms) - 1, variance, None, None, rise
        c = self.jets[row : row + len(f.terms)]
        smoothed = Smoothed(f, c, self.jets[variance], None if form is None else form.degree)
        return row, -1, variance, smoothed.table(), smoothed, rise

    @property
    def _rise_time(self) -> int:
        return self.w_settling // 2 + self.layout.w.order + 2  # a variance settles twice as fast

    def curves(self, second: bool) -> Any:
        """f0 and f for the kernels, with the columns for Σ if `second`."""
        links, layout = self.model.links, self.layout
        if not (links.f0 or links.f or links.w):
            return [], [], 1, False
        second = second and bool(links.w)
        if second not in self._curves:
            form = self.form if second else None
            bent = () if all(map(_is_identity, links.f0)) else links.f0
            f0 = [self._curve(f, layout.f0[i], None, None) for i, f in enumerate(bent)]
            f0 = f0 and [f0[tap.channel] for tap in layout.taps]
            f = [
                self._curve(f, layout.f[i], i if links.w else None, form)
                for i, f in enumerate(links.f)
            ]
            calls_back = any(c[4] is not None and c[3] is None for c in f0 + f)
            self._curves[second] = (f0, f, 1 if form is None else form.columns, calls_back)
        return self._curves[second]

    def flow(
        self,
        experiment: Experiment,
        start: Array | None = None,
        by_state: bool = False,
        *,
        second: bool = False,
        lanes: bool = True,
    ) -> kernels.Flow:
        """The kernel that computes the signals for this input."""
        if not lanes and self.jets.shape[1] > 1:
            return self.plain.flow(experiment, start, by_state, second=second)
        state, lead_in = None, 0
        if self.initial == "periodic":
            warm_up = self._warm_up(experiment) if second else 0
            state, lead_in = chain_start.periodic(self, experiment, warm_up)
        elif self.states and start is not None:
            state = np.ascontiguousarray(start, dtype=float)[:, None]
        return kernels.Flow(
            self.layout, self.jets, self.curves(second), experiment.u, self.initial,
            state, by_state and self.states > 0, lead_in,
        )  # fmt: skip

    def _warm_up(self, experiment: Experiment) -> int:
        """Samples before the record in which the noise in G2 reaches its steady state."""
        if self.initial == "zero" or not (self.model.links.w and self.layout.G2):
            return 0
        if self.settling[1] == NEVER:
            raise unstable(f"{self.model.roles['G2']}, whose noise must have a steady state,")
        # A search may try a pole that is far too slow for the record, and must not wait for it.
        limit = _MAX_WARM_UP if self.model.form is None else 256 + 2 * len(experiment)
        return min(self.settling[1] // 2 + 8, limit) + self.form.band

    @cached_property
    def _structure(self) -> tuple[Form, list[float], int, int]:
        """The parts of `_noise` that all experiments share."""
        layout, v = self.layout, self.layout.v
        if _has_nan(self.theta):
            raise no_value(np.compress(np.isnan(self.theta), self.model.parameters.names))
        self._check_noise("v", v)
        scales = [1.0 if curve[4] is None else curve[4].scale for curve in self.curves(True)[1]]
        settled = max(*v.onsets, *[t + self._rise_time for t in layout.w.onsets if t >= 0], -1)
        # With one output and no w, the gains converge to those of 1/H, and a filter takes over.
        hand_over, c = -1, polynomials(self.values, v.row, v.order)[0]
        if not self.model.links.w and len(v.onsets) == 1 and c[0] == 1:
            time = settling_time(c)
            if time >= 0 and not any(self.jets[v.row, 1:].tolist()):
                hand_over = time + max(v.onsets[0], 0)
        return self.form, scales, settled, hand_over

    def _noise(
        self, experiment: Experiment, start: Array | None, by_state: bool = False
    ) -> tuple[Any, ...]:
        """Σ for this experiment, as `kernels.Sweep` takes it. The flow comes first."""
        form, scales, settled, hand_over = self._structure
        flow = self.flow(experiment, start, by_state, second=True)
        return flow, form, scales, self._warm_up(experiment), settled, hand_over

    def _sweep(self, experiment: Experiment, start: Array | None, by_state: bool) -> kernels.Sweep:
        noise = self._noise(experiment, start, by_state)
        return kernels.Sweep(noise[0], None, experiment.y, noise)

    def _fixed_noise(self, experiment: Experiment, start: Array | None) -> tuple[Any, ...]:
        return (self.plain if self.jets.shape[1] > 1 else self)._noise(experiment, start)

    def mean(
        self, experiment: Experiment, start: Array | None = None, by_state: bool = False
    ) -> Jet:
        return _jet(self.flow(experiment, start, by_state).signals())

    def means(self, experiments: Sequence[Experiment]) -> list[Array]:
        if len(experiments) == 1 or self._fit_to_record(Criterion.OE_QPEM, None):
            return super().means(experiments)
        joined = kernels.means(self.flow(self._blank(False), lanes=False), experiments)[..., 0]
        edges = accumulate((len(e.u) for e in experiments), initial=0)
        return [joined[first:last] for first, last in pairwise(edges)]

    def predict(
        self, experiment: Experiment, columns: Array, start: Array | None = None, steps: int = 1
    ) -> Prediction:
        noise = self._fixed_noise(experiment, start)
        sweep = kernels.Sweep(None, np.ascontiguousarray(columns), experiment.y, noise)
        forgotten = self._forgets(experiment, steps)
        with naming_the_sample():
            predicted, var = sweep.errors(False, True, 1 if forgotten else steps)
        return Prediction(np.zeros_like(predicted) if forgotten else predicted, var)

    def outputs(
        self, experiment: Experiment, start: Array | None, steps: int
    ) -> tuple[Array, Array]:
        noise = self._fixed_noise(experiment, start)
        if self._forgets(experiment, steps):
            return super().outputs(experiment, start, steps)
        sweep = kernels.Sweep(noise[0], None, experiment.y, noise)
        with naming_the_sample():
            predicted, var = sweep.errors(False, True, steps)
        return predicted[..., 0], var

    def _forgets(self, experiment: Experiment, steps: int) -> bool:
        """Whether outputs that are `steps` old tell nothing."""
        return steps > 1 and (
            steps >= len(experiment)
            or steps > self.w_settling + self.settling[1] + self._check_noise("v", self.layout.v)
        )

    def one_step(self, experiment: Experiment) -> tuple[Array, Array]:
        with naming_the_sample():
            e, var = self._sweep(experiment, None, False).errors(False, True)
        return e[..., 0], var

    def innovations(
        self, experiment: Experiment, start: Array | None, by_state: bool, sequential: bool
    ) -> tuple[Jet, Jet]:
        with naming_the_sample():
            e, var = self._sweep(experiment, start, by_state).errors(sequential)
        return _jet(e), _jet(var)

    def stream(self, start: Array | None) -> Stream:
        """The predictor on a record that is still to come."""
        return kernels.Running(self._sweep(self._blank(True), start, False))

    def covariance(self, experiment: Experiment) -> Array:
        unseen = np.full((len(experiment), self.layout.sizes[2]), np.nan)
        noise = self._fixed_noise(experiment, None)
        return kernels.Sweep(None, unseen[..., None], unseen, noise).covariance()

    def sums(
        self,
        experiment: Experiment,
        criterion: Criterion,
        start: Array | None = None,
        by_state: bool = False,
        weight: Weight | None = None,
        block: int = 0,
    ) -> Sums:
        if weight is not None and not isinstance(weight.point, ChainPoint):
            return super().sums(experiment, criterion, start, by_state, weight, block)
        starts = None if start is None else np.array([start], dtype=float)
        if weight is not None and weight.start is not None:
            weight = Weight(weight.point, np.array([weight.start], dtype=float))
        (sums,), scores = self._swept(
            [experiment], criterion, starts, by_state, weight, block, None
        )
        if not math.isfinite(sums[0, 0]):
            raise Infeasible("the model's output is not finite")
        return Sums(float(sums[0, 0]), sums[0, 1:], sums[1:, 1:], scores)

    def stack(
        self,
        experiments: Sequence[Experiment],
        criterion: Criterion,
        starts: Array | None = None,
        weight: Weight | None = None,
        block: int = 0,
        since: Sequence[int] | None = None,
    ) -> Stack:
        if weight is not None and not isinstance(weight.point, ChainPoint):
            return super().stack(experiments, criterion, starts, weight, block, since)
        by_state = starts is not None
        if len(experiments) == 1 and since is None:
            return self._swept(experiments, criterion, starts, by_state, weight, block, None)
        sizes = [len(e.u) for e in experiments]
        if not self._fit_to_record(criterion, weight):
            sizes = [size < _SHORT for size in sizes]
        resumed = [False] * len(sizes) if since is None else [time > 0 for time in since]
        periodic = "periodic" in (self.initial, getattr(weight and weight.point, "initial", None))
        parts, first = [], 0
        for key, run in groupby(zip(sizes, resumed, strict=True)):
            # A slow filter's periodic state is found anew for each record.
            for count in [1 for _ in run] if periodic else [len(list(run))]:
                rows, first = slice(first, first + count), first + count
                parts.append(
                    (self._resumed if key[1] else self)._swept(
                        experiments[rows], criterion, None if starts is None else starts[rows],
                        by_state, weight and weight.of(rows), block, since and since[rows],
                    )
                )  # fmt: skip
        return Stack.joined(parts)

    def _fit_to_record(self, criterion: Criterion, weight: Any) -> bool:
        """Whether the kernels are made for the record at hand, not for any of about its size."""
        if self.initial == "periodic" or self.curves(criterion >= Criterion.OL_QPEM)[3]:
            return True
        return weight is not None and weight.point._fit_to_record(Criterion.OL_QPEM, None)

    def _swept(
        self,
        experiments: Sequence[Experiment],
        criterion: Criterion,
        starts: Array | None,
        by_state: bool,
        weight: Any,
        block: int,
        since: Sequence[int] | None,
    ) -> Stack:
        """One kernel call, for experiments that can share their buffers."""
        like, start, held = experiments[0], _first(starts), None
        if not self._fit_to_record(criterion, weight):
            like = self._blank(len(like.u) < _SHORT)
        if criterion >= Criterion.OL_QPEM:
            sweep = self._sweep(like, start, by_state)
        else:
            criterion, noise = Criterion.OE_QPEM, None
            if weight is not None:
                held = weight.start if weight.point.states else None
                criterion, noise = Criterion.OE_WQPEM, weight.point._fixed_noise(like, _first(held))
            sweep = kernels.Sweep(self.flow(like, start, by_state), None, like.y, noise)
        memory, starts = self.memory if by_state else 0, starts if self.states else None
        try:
            return Stack(*sweep.sums(criterion, block, memory, experiments, starts, held, since))
        except kernels.PivotError as error:
            raise NotPositiveDefinite(error.args[0]) from None


@cache
def _zeros(samples: int, nu: int, ny: int) -> Experiment:
    return Experiment(np.zeros((samples, nu)), np.zeros((samples, ny)))


def _is_identity(f: Nonlinearity) -> bool:
    """A linear model has this in front of its filter."""
    return isinstance(f, Polynomial) and f.terms == (0, 1)


def _first(starts: Array | None) -> Array | None:
    return None if starts is None else starts[0]


def _has_nan(values: Array) -> bool:
    return any(map(math.isnan, values.tolist()))  # several times faster than NumPy on a few values


def _jet(jets: Array) -> Jet:
    return Jet(jets[..., 0], jets[..., 1:])


def unstable(what: str) -> Infeasible:
    """The error for a filter that must be stable."""
    return Infeasible(f"{what} is unstable: it has a pole on or outside the unit circle")


@contextmanager
def naming_the_sample() -> Iterator[None]:
    """Turn the kernels' failed pivot into the public error."""
    try:
        yield
    except kernels.PivotError as error:
        raise NotPositiveDefinite(error.args[0]) from None
