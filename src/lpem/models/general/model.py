"""What models made of users' functions share: named parameters, and derivatives by differences."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from lpem.blocks.param import Coefficient, Param, Parameters, valued
from lpem.data.signals import Array, Data, Experiment
from lpem.errors import Infeasible, NotPositiveDefinite
from lpem.models.base import Model
from lpem.models.chain.model import Chain
from lpem.models.chain.noises import stationary_noise
from lpem.models.general.forms import Form
from lpem.models.general.start import candidates, noise_start
from lpem.models.point import Jet, Point, Prediction
from lpem.models.records import Records
from lpem.models.search import Settings

T = TypeVar("T")
_WHOLE = 24_000  # samples up to which users' functions get only whole records
_GLANCE = 2048
_ROUNDING = 1e-10


class GeneralModel(Model):
    """A model whose structure the library cannot see."""

    #: The entries of `params`, then any coefficients of the subclass.
    terms: tuple[Coefficient, ...]
    #: The parameters whose values the library guessed.
    guessed: frozenset[str] = frozenset()
    #: Whether μ has an error that grows with noises which μ does not contain.
    noisy_mean: bool = False

    def __init__(self, params: Any, terms: Iterable[Coefficient] = (), **attributes: Any) -> None:
        listed = [params] if isinstance(params, Param) else params
        if not isinstance(listed, list | tuple) or not all(isinstance(p, Param) for p in listed):
            raise TypeError(f"params must be a list of Param, not {params!r}")
        vars(self).update(attributes)
        vars(self).update(self._with_terms((*listed, *terms)))

    def _with_terms(self, terms: tuple[Coefficient, ...]) -> dict[str, Any]:
        """The attributes that follow from the coefficients."""
        return {"terms": terms, "parameters": Parameters(terms)}

    def valued(self, values: Mapping[str, float | None]) -> Self:
        return self._copy(**self._with_terms(tuple(valued(c, values) for c in self.terms)))

    def arguments(self, theta: Array) -> dict[str, Any]:
        """The `p` that users' functions get. NumPy's floats give NaN where Python's would raise."""
        return dict(zip(self.parameters.names, theta, strict=True))

    def sketch(self, seed: int = 0) -> Self:
        """A copy whose moments are cheap and may be rough; `seed` changes their errors."""
        return self

    def excerpt(self, experiment: Experiment, samples: int) -> Experiment:
        """The start of a record for a trial; of a short one all, as functions may assume its N."""
        return experiment.head(samples) if len(experiment) > _WHOLE else experiment

    def role(self, name: str) -> str | None:
        """The matrix in which a parameter is a variance, or "covariance"; None if not known."""
        return None

    def with_guessed(self, names: Iterable[str]) -> Self:
        """A copy that knows whose values the library is about to guess."""
        return self._copy(guessed=frozenset(names))

    def with_nonnegative(self, names: Container[str]) -> Self:
        """A copy in which these parameters have the lower bound 0."""

        def bounded(c: Coefficient) -> Coefficient:
            if not isinstance(c, Param) or c.name not in names:
                return c
            return replace(c, bounds=(0.0, self.parameters.upper[self.parameters.index[c.name]]))

        return self._copy(**self._with_terms(tuple(map(bounded, self.terms))))

    def with_noise_only(self, data: Data, initial: str) -> Self:
        """A copy that knows which parameters leave μ unchanged near the current values.

        Those of a simulated μ change its error, so an effect counts only if other draws repeat it,
        at values that round differently.
        """
        theta, (lower, upper) = self.theta(), (self.parameters.lower, self.parameters.upper)
        # A gain of exactly zero would hide the parameters that it multiplies.
        nudge = 1e-3 * np.minimum(np.where(theta == 0, 1.0, np.abs(theta)), upper - lower)
        nudge = np.where(theta + nudge < upper, nudge, -nudge)
        try:
            absent = self._absent(theta + nudge, theta + 0.999 * nudge, data, initial)
        except Infeasible:
            absent = self._absent(theta, theta, data, initial)
        return self._copy(roles=self.roles._replace(noise_only=absent))

    def start_values(self, data: Data, initial: str) -> Sequence[Self]:
        return candidates(self, data, initial)  # type: ignore[return-value]

    def noise_start(
        self, records: Records, errors: Array, settings: Settings, stand_in: bool = False
    ) -> Self:
        return noise_start(self, records.data, records.initial, records.starts)  # type: ignore[return-value]

    def stationary_noise(self, errors: Array) -> Model | None:
        return stationary_noise(Chain, errors)

    def _absent(self, theta: Array, close: Array, data: Data, initial: str) -> Any:
        absent = np.ones(len(theta), dtype=bool)
        # Most parameters show in a glance, which spares them the runs on whole records.
        for experiment in dict.fromkeys([self.excerpt(data.experiments[0], _GLANCE), *data]):
            if not absent.any():
                break
            directions = np.eye(len(theta))[:, absent]
            a, b = (
                self.sketch(seed).at(values, initial, directions).mean(experiment).lanes
                for seed, values in ((1, theta), (2, close))
            )
            cross, first, second = (np.sum(c * d, axis=(0, 1)) for c, d in ((a, b), (a, a), (b, b)))
            chance = np.clip(6 / np.sqrt(len(experiment)), 0.3, 0.8)
            absent[absent] = cross <= chance * np.sqrt(first) * np.sqrt(second)
        return absent

    def __repr__(self) -> str:
        values = (f"{k}={'?' if v is None else format(v, '.6g')}" for k, v in self.params.items())
        return f"{type(self).__name__}({', '.join(values)})"


class GeneralPoint(Point):
    """A `Point` made from μ and Σ as functions of θ and the start state."""

    def __init__(self, model: GeneralModel, theta: Array, directions: Array | None) -> None:
        self.model, self.theta = model, np.array(theta, dtype=float)
        self.directions = np.empty((len(theta), 0)) if directions is None else directions
        self._kept: WeakKeyDictionary[Experiment, dict[str, Any]] = WeakKeyDictionary()

    @abstractmethod
    def first(self, theta: Array, experiment: Experiment, start: Array | None) -> Array:
        """μ (N, ny) at a θ near this one."""

    @abstractmethod
    def both(self, theta: Array, experiment: Experiment, start: Array | None) -> tuple[Array, Form]:
        """μ and Σ at a θ near this one."""

    @abstractmethod
    def slopes(
        self, fn: Callable[[Array], Array], x: Array, value: Array, lower: Array, upper: Array
    ) -> Array:
        """∂fn/∂x, with x on the last axis. `fn` gives NaN where it is not defined."""

    def reach(self, experiment: Experiment, start: Array) -> int:
        """The first samples, to which a small change of `start` is confined."""
        return len(experiment)

    def mean(
        self, experiment: Experiment, start: Array | None = None, by_state: bool = False
    ) -> Jet:
        start = self._start(experiment, start)
        value = self.first(self.theta, experiment, start)
        return Jet(value, self._lanes(self.first, value, experiment, start, by_state))

    def predict(
        self, experiment: Experiment, columns: Array, start: Array | None = None, steps: int = 1
    ) -> Prediction:
        return self._moments(experiment, start)[1].predict(columns, steps)

    def covariance(self, experiment: Experiment) -> Array:
        return self._moments(experiment, None)[1].dense()

    def innovations(
        self, experiment: Experiment, start: Array | None, by_state: bool, sequential: bool
    ) -> tuple[Jet, Jet]:
        start = self._start(experiment, start)
        y = experiment.y
        value = _errors(y, *self._moments(experiment, start), sequential)
        if self.directions.size and value[1].max() < _ROUNDING**2 * np.fmax(y * y, 0.0).mean():
            raise Infeasible("the noise is as small as the rounding errors of y")
        # In units of the error's deviation, e and λ weigh alike in the choice of a step.
        scale = value[[1, 1]]
        np.sqrt(scale[0], out=scale[0])

        def moved(theta: Array, part: Experiment, x0: Array | None) -> Array:
            mean, form = self.both(theta, part, x0)
            if not sequential and self._only_noise_moves(theta):
                # Or OL-QPEM would take the scale of the noise from the error of μ.
                mean = self._moments(experiment, start)[0]
            errors = _errors(part.y, mean, form, sequential)
            return np.divide(errors, scale[:, : len(part)], out=errors)

        lanes = self._lanes(moved, value / scale, experiment, start, by_state)
        lanes *= scale[..., None]
        return Jet(value[0], lanes[0]), Jet(value[1], lanes[1])

    def kept(self, experiment: Experiment, name: str, make: Callable[[], T], key: Any = None) -> T:
        """`make()`, remembered for as long as `experiment` lives and `key` stays the same."""
        kept = self._kept.setdefault(experiment, {})
        entry = kept.get(name)
        if entry is None or entry[0] != key:
            entry = kept[name] = key, make()
        return entry[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _kept=WeakKeyDictionary())

    def _only_noise_moves(self, theta: Array) -> bool:
        return self.model.noisy_mean and bool(
            self.model.roles.noise_only[theta != self.theta].all()
        )

    def _start(self, experiment: Experiment, start: Array | None) -> Array | None:
        if not self.states:
            return None
        return self.equilibrium(experiment) if start is None else start

    def _moments(self, experiment: Experiment, start: Array | None) -> tuple[Array, Form]:
        x0 = self._start(experiment, start)
        key = None if x0 is None else x0.tobytes()
        return self.kept(experiment, "moments", lambda: self.both(self.theta, experiment, x0), key)

    def _lanes(
        self,
        fn: Callable[[Array, Experiment, Array | None], Array],
        value: Array,
        experiment: Experiment,
        start: Array | None,
        by_state: bool,
    ) -> Array:
        """The derivatives of `fn`, whose `value` has the shape (..., N, ny)."""
        moving, count = np.flatnonzero(self.directions.any(axis=1)), self.directions.shape[1]
        directions = np.zeros((len(moving), count + self.states * by_state))
        directions[:, :count] = self.directions[moving]

        def along(x: Array) -> Array:
            theta = self.theta.copy()
            theta[moving] = x
            return fn(theta, experiment, start)

        slopes = np.empty((value.size, 0))
        if len(moving):
            lower, upper = self.model.parameters.lower[moving], self.model.parameters.upper[moving]
            slopes = self._checked_slopes(along, self.theta[moving], value, lower, upper)
        lanes = slopes.reshape(value.size, len(moving)).dot(directions)
        lanes = lanes.reshape(*value.shape, directions.shape[1])
        if by_state and start is not None:
            reach, free = self.reach(experiment, start), np.full(len(start), np.inf)
            head = experiment if reach >= len(experiment) else experiment.head(reach)
            lanes[..., :reach, :, count:] = self._checked_slopes(
                lambda x0: fn(self.theta, head, x0), start, value[..., :reach, :], -free, free
            )
        return lanes

    def _checked_slopes(
        self, fn: Callable[[Array], Array], x: Array, value: Array, lower: Array, upper: Array
    ) -> Array:
        cause = ""

        def defined(x: Array) -> Array:
            nonlocal cause
            try:
                return fn(x)
            except Infeasible as error:
                cause = f": {error}"
                return np.full(value.shape, np.nan)

        slopes = self.slopes(defined, x, value, lower, upper)
        if not np.isfinite(slopes).all():
            raise Infeasible(f"the moments have no derivative at these values{cause}")
        return slopes


def seen_entries(experiment: Experiment, mean: Array) -> Any:
    """Where `experiment.y` has a value; everywhere if the record has no outputs."""
    return ~np.isnan(experiment.y) if experiment.y.shape[1] else np.ones(mean.shape, dtype=bool)


def user_input(experiment: Experiment) -> Array:
    """`u` of a whole record as users' functions get it: read-only, and (N,) for one channel."""
    u = experiment.u[:, 0] if experiment.u.shape[1] == 1 else experiment.u.view()
    u.flags.writeable = False
    return u


def check_callable(fn: Any, name: str) -> Any:
    """Return `fn` if it can be called."""
    if not callable(fn):
        raise TypeError(f"{name} must be a function, not {fn!r}")
    return fn


def call(fn: Callable[..., T], name: str, *arguments: Any) -> T:
    """Call a user's function. Values that it refuses shorten a search's step, like a NaN."""
    try:
        with np.errstate(all="ignore"):
            return fn(*arguments)
    except (ArithmeticError, ValueError) as error:
        raise Infeasible(f"{name} raised {error!r}") from error


def _errors(y: Array, mean: Array, form: Form, sequential: bool) -> Array:
    """e and λ, stacked: (2, N, ny). They are 0 and 1 where y is missing."""
    both, ny = np.empty((2, *y.shape)), y.shape[1]
    e, pivots = np.subtract(y, mean, out=both[0]), both[1]
    times, channels = np.divmod(np.flatnonzero(np.isnan(y)), ny)
    e[times, channels] = 0.0
    predicted, var = form.predict(e[..., None])
    e -= predicted[..., 0]
    if len(times):
        e[times, channels] = var[times, channels] = var[times, :, channels] = 0.0
        var[times, channels, channels] = 1.0
    for c in range(ny - 1 if sequential else 0):
        gain = var[:, c + 1 :, c] / var[:, c, c, None]
        e[:, c + 1 :] -= gain * e[:, c, None]
        var[:, c + 1 :, c + 1 :] -= gain[:, :, None] * var[:, None, c, c + 1 :]
    pivots[:] = var.diagonal(0, 1, 2)
    if not pivots.min() > 0:
        raise NotPositiveDefinite(int(np.argmin((pivots > 0).all(axis=1))))
    return both
