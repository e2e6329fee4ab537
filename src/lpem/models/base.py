"""What every model offers: to users, and to the estimators."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from lpem.blocks.block import Immutable, no_value
from lpem.blocks.param import Parameters, as_number
from lpem.data.signals import (
    INITIAL_MODES,
    Array,
    Data,
    Experiment,
    Mask,
    Seed,
    as_data,
    as_signal,
    check_choice,
    check_count,
    generator,
)
from lpem.linalg import MAX_ROWS
from lpem.models import prediction
from lpem.models.evaluator import Evaluator, PointEvaluator
from lpem.models.likelihood import value as likelihood
from lpem.models.likelihood.hidden import Hidden
from lpem.models.loss import Loss
from lpem.models.point import Point
from lpem.models.records import Records
from lpem.models.roles import Roles
from lpem.models.search import Settings

MAX_DENSE = MAX_ROWS
MAX_FORECAST = 10**8


class Reported(NamedTuple):
    """A fitted model as users get it, which is equivalent to the one that was searched."""

    model: Any
    #: The conventions that fix gains and constants which the data cannot place, in words.
    pinned: tuple[str, ...]
    #: One start state for each experiment.
    states: list[Array]
    #: Gives the derivative of its coordinates by the searched ones; None if they are the same.
    jacobian: Callable[[], Array] | None = None
    #: Takes other searched coordinates to parameters under the same conventions.
    convert: Callable[[Array], Array] = np.asarray


class Model(Immutable, ABC):
    """A causal stochastic model with two moments. Immutable.

    Every method takes `initial`, which says how each record starts: "zero" (at rest), "periodic"
    (whole periods in steady state) or "estimate" (an unknown state).
    """

    parameters: Parameters
    #: The default for `initial`. A fit sets it.
    initial: str = "zero"
    #: The values that `initial` may take.
    initial_modes: tuple[str, ...] = INITIAL_MODES
    #: Channel counts; None where the data decide.
    nu: int | None = None
    ny: int | None = None
    #: Whether the model has a Σ.
    has_covariance: bool = True
    #: Whether a stretch of a record can stand as an experiment, with a start state of its own.
    splittable: bool = False
    #: In noise variances: the least decrease that is worth a step, and what kinks in the criterion
    #: may promise in vain. Simulated moments have both.
    least_tolerance: float = 0.0
    roughness: float = 0.0

    # What a subclass must give

    @abstractmethod
    def at(self, theta: Array, initial: str, directions: Array | None = None) -> Point:
        """The moments at the coordinates θ, with derivatives along the columns of `directions`.

        Raises `Infeasible` where they do not exist.
        """

    @abstractmethod
    def valued(self, values: Mapping[str, float | None]) -> Self:
        """A copy with these values, whose names are known to be parameters."""

    @abstractmethod
    def realise(
        self, experiment: Experiment, initial: str, rng: np.random.Generator | None
    ) -> Array:
        """One realisation (N, ny) at the current values; without noise if `rng` is None."""

    # What a family may give the estimators. The defaults suit a model whose values are all given.

    def adapted(self, data: Data) -> Self:
        """The model for the channels of `data`, or an error if it has other ones."""
        for name, want, got in (("u", self.nu, data.nu), ("y", self.ny, data.ny or self.ny)):
            if want is not None and want != got:
                found = f"has {got} channels" if got else "is None"
                raise ValueError(f"{name} {found} but the model has {want}; time is the first axis")
        return self

    @cached_property
    def roles(self) -> Roles:
        """What each parameter is to the estimators."""
        return Roles.plain(np.zeros(len(self.parameters), dtype=bool))

    def check_data(self, data: Data, initial: str) -> None:
        """Raise ValueError if such a model cannot be estimated from such data."""

    def evaluator(
        self, experiments: Sequence[Experiment], initial: str, loss: Loss, longest: int
    ) -> Evaluator:
        """`loss` on these experiments, none of which is longer than `longest`."""
        return PointEvaluator(lambda x, lanes: self.at(x, initial, lanes), experiments, loss)

    def with_coordinates(self, theta: Array) -> Self:
        """A copy at other coordinates."""
        pairs = self.parameters.mapping(theta).items()
        return self.valued({name: None if math.isnan(x) else x for name, x in pairs})

    def plain_values(self) -> tuple[Array, Array]:
        """(c, T) such that the values of the parameters are c + T times the coordinates."""
        return np.zeros(len(self.parameters)), np.eye(len(self.parameters))

    def regression(self, data: Data, initial: str) -> Any:
        """The least-squares fit of the prediction errors, if it takes no search; else None."""
        return None

    def centred(self, data: Data, initial: str) -> Self:
        """The same model in terms of the inputs' deviations from their means, if it allows that."""
        return self

    def start_values(self, data: Data, initial: str) -> Sequence[Self]:
        """Copies in which μ has all its values, best first."""
        self.theta()
        return [self]

    def noise_start(
        self, records: Records, errors: Array, settings: Settings, stand_in: bool = False
    ) -> Self:
        """With the noise's missing values taken from the `errors` y − μ, and orders to suit them.

        A process noise whose variance is 0 counts as missing, and may move the values of f.
        A `stand_in` may have a richer colour of w and a stiffer f, if it fits Σ better.
        """
        return self

    def with_curves_of(self, asked: Self, records: Records) -> tuple[Self, list[Array]]:
        """This stand-in with the f that `asked` has; `self` if that is its own.

        Also the normals of planes in θ to which a fit of the mean must keep.
        """
        return self, []

    def stationary_noise(self, errors: Array) -> Model | None:
        """A model whose Σ is that of stationary errors like these, if one is worth its cost."""
        return None

    def richer_noises(self, any_colour: bool) -> Iterator[Self]:
        """Copies with the same Σ in which a noise whose orders were left open has one more.

        With `any_colour`, so may any process noise that `Noise.free` could have given.
        """
        return iter(())

    def with_noise_of(self, asked: Self) -> Self:
        """With the same μ, and the orders of w that `asked` has; `self` if it has them already."""
        return self

    def start_prior(self, data: Data) -> tuple[Array, Array] | None:
        """Under "estimate": each experiment's likeliest start, and a root of its covariance."""
        point = self.at(self.parameters.coordinates, "estimate")
        if not point.states:
            return None
        centres = np.array([point.equilibrium(experiment) for experiment in data])
        return centres, point.state_spread(max(data, key=len))

    def memory(self) -> float:
        """Samples after which an unknown start no longer misleads a search."""
        return math.inf

    def other_starts(self, records: Records, data: Data) -> Iterator[tuple[Self, Records]]:
        """Simpler ways in which `data` may have started than the mid-run `records` say."""
        return iter(())

    def resumed(self) -> Self:
        """The model for the rest of a record, by when a noise that began at rest is stationary."""
        return self

    def frozen(self, data: Data, initial: str, covariance: bool) -> Self:
        """A copy whose approximations of μ, and of the `covariance`, stay fixed in a search.

        Choices such as a bandwidth or a number of realisations would otherwise follow θ and make
        the criterion jump. Returns `self` if it is frozen and they still suit its values.
        """
        return self

    def economical(self) -> Self:
        """A copy whose Σ need only size the noises and give a weight, and so may be rougher."""
        return self

    def coarse(self, data: Data, initial: str) -> Self:
        """A `frozen` copy whose approximation of Σ is rough, but positive definite if Σ is."""
        return self.frozen(data, initial, True)

    def covariance_cost(self) -> float:
        """The multiplications that a sample of the `frozen` Σ takes, where they can be many."""
        return 0.0

    def free_gains(self, records: Records, searched: Any) -> list[tuple[Array, Mask]]:
        """The `gains` of `Objective`, over all of θ, for a search of these entries."""
        return []

    def held_gains(self, records: Records, searched: Mask) -> list[Array]:
        """Normals of the planes in θ that keep a search from rescaling a noise that it holds."""
        return []

    def with_gains_held(self, before: Self, records: Records, searched: Mask) -> Self:
        """With the held noises as large beside their signals as `before`; itself if they are.

        The planes of `held_gains` see to that only for a short way.
        """
        return self

    def redundant(self, initial: str, samples: int) -> Mask:
        """Parameters that a search holds, because others can do exactly what they do."""
        return np.zeros(len(self.parameters), dtype=bool)

    def search_bounds(self, records: Records) -> tuple[Array, Array]:
        """The parameters' bounds, and those beyond which one of them no longer has an effect."""
        return self.parameters.lower, self.parameters.upper

    def edges(self, theta: Array, samples: int) -> tuple[Array, Array, int]:
        """The `edges` of `Search`, at the coordinates θ and for records of that length."""
        return np.empty((0, len(theta))), np.empty(0), 0

    def without_unresolved_modes(self, records: Records) -> Self:
        """Without dynamics that `records` see too little of to rule out; `self` if it has none."""
        return self

    def canonical(self, searched: Mask) -> Self:
        """Of the equivalent values of the `searched` parameters, the usual ones; often `self`."""
        return self

    def reported(self, records: Records, rescale: bool = True) -> Reported:
        """This model, which a search has fitted to `records`, as users get it.

        Unless it may `rescale`, each pin holds at whatever value it has now.
        """
        starts, count = records.starts, len(records.data)
        return Reported(self, (), [np.empty(0)] * count if starts is None else list(starts[:count]))

    def without_process_noise(self) -> Self:
        """A copy whose mean is the noise-free simulation."""
        return self

    def variance_drivers(self, experiment: Experiment, initial: str) -> Array | None:
        """The signals (N, some) that set the gain of a disturbance, if the structure tells."""
        return None

    def delays(self) -> Array | None:
        """(ny, nu): the samples that each input takes to reach each output, if that is known."""
        return None

    def in_plain_terms(self, data: Data) -> tuple[Self, Data]:
        """The model and the data for `hidden`, whose coordinates are the parameters' values."""
        return self, data

    def from_plain_terms(self, values: Array) -> Self:
        """This model at the values that `in_plain_terms` took."""
        return self.with_coordinates(values)

    def fitted_state(self) -> dict[str, Any] | None:
        """What a fit has left on the model beside its values, as JSON takes it."""
        return None

    def with_fitted_state(self, saved: Mapping[str, Any]) -> Self:
        """The inverse of `fitted_state`. Raises ValueError for what that cannot have given."""
        raise ValueError(f"a {type(self).__name__} has no such state")

    def dead_time(self, initial: str) -> int:
        """`Point.dead_time`: how many outputs of each record an estimate must go without."""
        return 0

    def hidden(self, initial: str) -> Hidden | None:
        """The hidden signal for particle methods; None if y is Gaussian at the current values."""
        raise ValueError(
            f"a {type(self).__name__} model gives no density of y, so it has no likelihood; "
            'write it with blocks or as a StateSpace, or use method="auto"'
        )

    # For all of the above

    def with_initial(self, initial: str) -> Self:
        """A copy with another default for `initial`."""
        return self._copy(initial=self.check_initial(initial))

    def check_initial(self, initial: str | None) -> str:
        """`initial`, or this model's default for None."""
        return check_choice(
            self.initial if initial is None else initial, "initial", self.initial_modes
        )

    def theta(self) -> Array:
        """The current values, or an error that names the parameters that have none."""
        values = self.parameters.values
        if np.isnan(values).any():
            raise no_value(np.compress(np.isnan(values), self.parameters.names))
        return values

    def coordinates(self) -> Array:
        """`theta`, as `at` takes it."""
        return self.theta()

    def point(self, data: Data, initial: str | None = None) -> Point:
        """The moments at the current values."""
        model = self.adapted(data)
        return model.at(model.coordinates(), self.check_initial(initial))

    # For users

    @property
    def params(self) -> dict[str, float | None]:
        """The estimated names with their current values; None where there is none yet."""
        pairs = self.parameters.mapping(self.parameters.values).items()
        return {name: None if math.isnan(value) else value for name, value in pairs}

    def with_params(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> Self:
        """A copy with new values for some parameters."""
        values = {**({} if mapping is None else mapping), **values}
        self.parameters.check_names(values)
        return self.valued({k: v if v is None else as_number(v, k) for k, v in values.items()})

    def mean(self, u: Any, *, initial: str | None = None) -> Any:
        """μ = E[y], the output-error predictor."""
        data = as_data(u)
        return data.unpack(self.point(data, initial).means(data.experiments))

    def covariance(self, u: Any, *, initial: str | None = None) -> Any:
        """The dense covariance Σ of the outputs, stacked time by time; at most 20,000 rows."""
        data = as_data(u)
        rows = np.array([len(experiment) * (self.ny or 1) for experiment in data], dtype=float)
        if rows @ rows > MAX_DENSE**2:
            raise ValueError(
                f"u is too long for a dense covariance: it would take {8e-9 * rows @ rows:.3g} GB "
                f"of memory, and the limit is {MAX_DENSE} rows. `innovations` factors it in O(N)"
            )
        point = self.point(data, initial)
        matrices = [point.covariance(experiment) for experiment in data]
        return matrices if data.listed else matrices[0]

    def innovations(self, u: Any, y: Any, *, initial: str | None = None) -> tuple[Any, Any]:
        """`(e, var)`: e = L⁻¹(y − μ) and the diagonal (blocks) of Λ, where Σ = L Λ Lᵀ.

        `e` is NaN where `y` is missing.
        """
        data = _with_outputs(u, y)
        point = self.point(data, initial)
        e, var = zip(*(prediction.innovations(point, one) for one in data), strict=True)
        return data.unpack(e), data.unpack(var)

    def predict(self, u: Any, y: Any, steps: int = 1, *, initial: str | None = None) -> Any:
        """The optimal linear predictor of each output from outputs at least `steps` old."""
        data = _with_outputs(u, y)
        steps = check_count(steps, "steps", 1)
        point = self.point(data, initial)
        return data.unpack([prediction.predict(point, one, steps)[0] for one in data])

    def forecast(
        self,
        u: Any,
        y: Any,
        u_future: Any = None,
        steps: int | None = None,
        *,
        initial: str | None = None,
    ) -> tuple[Any, Any]:
        """`(mean, var)` beyond the record, for `u_future` or, with no input, for `steps`."""
        data = _with_outputs(u, y)
        point = self.point(data, initial)
        periodic = self.check_initial(initial) == "periodic"
        means, variances = [], []
        for experiment, future in zip(data, _futures(data, u_future, steps), strict=True):
            mean, var = prediction.forecast(point, experiment, future, periodic)
            means.append(mean)
            variances.append(var)
        return data.unpack(means), data.unpack(variances)

    def simulate(
        self, u: Any, rng: Seed = None, noise: bool = True, *, initial: str | None = None
    ) -> Any:
        """One realisation of the output. `noise=False` sets w = v = 0, which is not the mean.

        A time series has no `u`: give the number of samples in its place.
        """
        if isinstance(u, int | np.integer) and not self.nu:
            empty = np.empty((check_count(u, "the number of samples", 1, MAX_FORECAST), 0))
            data = Data((Experiment(empty, empty),))
        else:
            data = as_data(u)
        model, mode = self.adapted(data), self.check_initial(initial)
        draws = generator(rng, "simulate") if noise else None
        return data.unpack([model.realise(experiment, mode, draws) for experiment in data])

    def log_likelihood(
        self,
        u: Any,
        y: Any,
        *,
        initial: str | None = None,
        particles: int | None = None,
        rng: Seed = 0,
    ) -> likelihood.LogLikelihood:
        """log p(y | u) for Gaussian noises: a float whose `.error` is its Monte Carlo error.

        It comes from the Kalman filter if y is Gaussian, from quadrature if the state is scalar,
        and otherwise from a particle filter. Raises `Degenerate` if the particles cannot follow y.
        """
        data = _with_outputs(u, y)
        model, mode = self.adapted(data), self.check_initial(initial)
        particles, draws = likelihood.check_particles(particles), generator(rng, "likelihood")
        data = data.without_first(model.dead_time(mode))
        theta, hidden = model.theta(), model.hidden(mode)
        if hidden is not None:
            return likelihood.run_filter(hidden, theta[:, None], data, particles, draws).value
        point = model.point(data, mode)
        return likelihood.LogLikelihood(
            sum(likelihood.gaussian_log_likelihood(*prediction.innovations(point, e)) for e in data)
        )

    def asymptotic_cov(
        self, u: Any, method: str = "auto", *, initial: str | None = None, rng: Seed = 0
    ) -> Array:
        """The covariance that `method` would give on this input, if the current values are true.

        It is in the order of `params`, with inf for what the method cannot tell. Fourth moments
        come from simulated records, so each variance has an error of a few percent.
        """
        from lpem.inference.design import asymptotic_cov  # that layer is built on this one

        return asymptotic_cov(self, u, method, initial, rng)

    def identifiability(self, u: Any, *, initial: str | None = None) -> Mapping[str, str]:
        """Name → what tells it near the current values: "mean", "covariance" or "nothing"."""
        from lpem.inference.design import identifiability

        return identifiability(self, as_data(u), initial)


def _with_outputs(u: Any, y: Any) -> Data:
    if y is None:
        raise ValueError("y is None, but predictions need the measured outputs")
    return as_data(u, y)


def _futures(data: Data, u_future: Any, steps: int | None) -> list[Array]:
    """The future input of each experiment."""
    if steps is not None:
        steps = check_count(steps, "steps", 1, MAX_FORECAST)
    if not data.nu:
        if steps is None or u_future is not None:
            raise ValueError("a time series has no u_future; say how far to forecast with steps")
        return [np.empty((steps, 0))] * len(data)
    if u_future is None:
        raise ValueError("u_future is needed: the forecast depends on the inputs to come")
    futures = [as_signal(f, "u_future") for f in (u_future if data.listed else [u_future])]
    if len(futures) != len(data):
        raise ValueError(f"u has {len(data)} experiments but u_future has {len(futures)}")
    for future in futures:
        if future.shape[1] != data.nu:
            raise ValueError(f"u has {data.nu} channels but u_future has {future.shape[1]}")
        if steps is not None and steps > len(future):
            raise ValueError(f"steps is {steps} but u_future has {len(future)} samples")
    return [future[:steps] for future in futures]
