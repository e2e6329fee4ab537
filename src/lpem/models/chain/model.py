"""The one model behind all block structures: y = G2 f(G1 f0(u) + w) + v + offset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from lpem._core.chain.evaluator import ChainEvaluator
from lpem.blocks.block import Block, no_value
from lpem.blocks.nonlinear import Function, Nonlinearity
from lpem.blocks.param import Coefficient, Param, Parameters, named, valued
from lpem.data.signals import Array, Data, Experiment, Mask
from lpem.models.base import Model, Reported
from lpem.models.chain import cancelling, centres, gauge, noises, requirements, stability, states
from lpem.models.chain.form import Form, covers
from lpem.models.chain.layout import Layout, Links
from lpem.models.chain.likelihood.hidden import HiddenChain, is_gaussian
from lpem.models.chain.measure import (
    COARSE,
    cost_of,
    for_search,
    form_for,
)
from lpem.models.chain.point import ChainPoint
from lpem.models.chain.roles import roles_of
from lpem.models.chain.simulation import Simulation
from lpem.models.chain.start.noise import noise_start
from lpem.models.chain.start.search import start_values
from lpem.models.chain.start.stand_in import with_curves_of
from lpem.models.evaluator import Evaluator, PointEvaluator
from lpem.models.loss import Loss, ModelWeight
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.roles import Roles
from lpem.models.search import Settings

__all__ = ["Chain", "Links"]

T = TypeVar("T")

_DRIFT = 0.05  # in the variance of a held noise: about its standard error on 2000 samples


class Chain(Model):
    """Linear blocks and static nonlinearities in a row, with noise before f and at the output.

    `labels` maps a field of `links` to the name that users know it by, where that is another.
    """

    splittable = True
    #: The blocks, whose values may be out of date; `links` has the current ones.
    structure: Links
    labels: dict[str, str]
    #: The form of Σ, once `frozen` has fixed it.
    form: Form | None = None
    #: Whether `frozen` makes do with the Σ of an `economical` copy.
    rough = False
    #: What is subtracted from each input. Only the copy that a fit searches has any.
    levels: tuple[float, ...] = ()
    #: By the number of the filter: the state in which one that outlasted its record started. Such a
    #: filter has no equilibrium that the data tell, and starts there again.
    slow_states: dict[int, Array]
    #: What follows from the structure alone. Copies share it.
    _shared: dict[Any, Any]

    def __init__(self, links: Links, labels: Mapping[str, str]) -> None:
        vars(self)["labels"] = {name: labels.get(name, name) for name in Links._fields}
        self._link(links)

    def _link(self, links: Links) -> None:
        """Name the coefficients that were left out, and collect the parameters."""
        links = Links._make(_named(getattr(links, k), label) for k, label in self.labels.items())
        nu = len(links.G1[0]) if links.G1 else len(links.G2[0]) if links.G2 else 0
        parameters = Parameters(links.terms())
        for noise in links.w + links.v:  # a variance is never negative
            for i in range(noise.channels):
                p = noise.var_terms[i * (i + 3) // 2]
                if isinstance(p, Param) and p.gain:
                    j, zero = parameters.index[p.name], 0.0 - p.shift / p.gain
                    if p.gain > 0:
                        parameters.lower[j] = max(parameters.lower[j], zero)
                    else:
                        parameters.upper[j] = min(parameters.upper[j], zero)
        vars(self).update(nu=nu, ny=len(links.offset), form=None, _shared={}, slow_states={})
        vars(self).update(structure=links, parameters=parameters)
        vars(self).update(centres.recalled(self))

    def _copy(self, **attributes: Any) -> Self:
        other = super()._copy(**attributes)
        vars(other).pop("_kept", None)
        if "parameters" in attributes:
            vars(other).pop("links", None)
        return other

    def __getstate__(self) -> dict[str, Any]:
        return vars(self._copy(_shared={}))

    def shared(self, key: Any, make: Callable[[], T]) -> T:
        """`make()`, which depends on the structure alone, and so is made only once."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    @cached_property
    def _kept(self) -> dict[Any, Any]:
        """Points, forms and simulations at these values. Copies and pickles start without them."""
        return {}

    # Values

    @cached_property
    def links(self) -> Links:
        """The blocks at the current values."""
        return Links(**self._current(self.structure._asdict()))

    def _current(self, links: Mapping[str, Any]) -> dict[str, Any]:
        values, local = self.params, self._local
        return {name: _valued(link, values, local) for name, link in links.items()}

    @property
    def _local(self) -> dict[str, float]:
        """The coordinates that are about a centre."""
        p = self.parameters
        return {name: x for name, x in p.mapping(p.coordinates).items() if p.local[p.index[name]]}

    @property
    def terms(self) -> tuple[Coefficient, ...]:
        """Every coefficient, in the order of the signal."""
        return self.links.terms()

    def with_links(self, **changes: Any) -> Self:
        """A copy with other links."""
        other = self._copy(parameters=self.parameters)
        other._link(self.links._replace(**changes))
        return other

    def valued(self, values: Mapping[str, float | None]) -> Self:
        p = self.parameters
        theta = np.array(list(map(values.get, p.names, p.values.tolist())), dtype=float)
        other = self._copy(**centres.revalued(self, theta))
        if (theta != p.values)[~self.roles.noise_only].any():
            vars(other)["slow_states"] = {}
        _ = other.links  # which checks the values
        return other

    def with_coordinates(
        self,
        theta: Array,
        local: Mask | None = None,
        curves: Sequence[Nonlinearity] | None = None,
        **attributes: Any,
    ) -> Self:
        """With `local`, those are the coordinates about a centre; `curves` replace f0 and f."""
        structure = self.structure
        if curves:
            first = len(structure.f0)
            structure = structure._replace(f0=tuple(curves[:first]), f=tuple(curves[first:]))
        parameters = centres.parameters_at(self, structure, theta, local)
        return self._copy(structure=structure, parameters=parameters, **attributes)

    def plain_values(self) -> tuple[Array, Array]:
        return centres.plain_values(self)

    def theta(self, optional: Mask | None = None) -> Array:
        """The current values. An unknown offset counts as 0, and `optional` ones may be NaN."""
        return self._completed(self.parameters.values, optional)

    def coordinates(self, optional: Mask | None = None) -> Array:
        return self._completed(self.parameters.coordinates, optional)

    def _completed(self, theta: Array, optional: Mask | None) -> Array:
        if math.isnan(sum(theta.tolist())):
            theta = theta.copy()
            for p in self.structure.offset:
                if isinstance(p, Param) and p.automatic:
                    i = self.parameters.index[p.name]
                    theta[i] = np.nan_to_num(theta[i])
            unknown = np.isnan(theta) if optional is None else np.isnan(theta) & ~optional
            if unknown.any():
                raise no_value(np.compress(unknown, self.parameters.names))
        return theta

    # Moments

    def layout_as(self, predictor: bool) -> Layout:
        """The `Layout`, as a predictor or not."""
        key = "layout", predictor, (self.parameters.local & ~self.curve_parameters).tobytes()
        return self.shared(key, lambda: Layout(self.structure, self.parameters, predictor))

    @property
    def layout(self) -> Layout:
        return self.layout_as(False)

    @property
    def curve_parameters(self) -> Mask:
        """The parameters of f0 and f."""
        terms = (c for f in self.structure.f0 + self.structure.f for c in f.terms)
        return self.shared("curves", lambda: self.parameters.used_by(terms))

    def at(self, theta: Array, initial: str, directions: Array | None = None) -> ChainPoint:
        own = theta is self.parameters.coordinates and directions is None
        if own and initial in self._kept:
            return self._kept[initial]
        predictor = bool(self.layout.common) and stability.needs_predictor(self, theta, math.inf)
        point = ChainPoint(self, self.layout_as(predictor), theta, initial, directions)
        # A user's f is tabulated where the data reach, and may change.
        if own and not any(isinstance(f, Function) for f in self.structure.f0 + self.structure.f):
            self._kept[initial] = point
        return point

    def point(self, data: Data, initial: str | None = None) -> ChainPoint:
        model, initial = self.adapted(data), self.check_initial(initial)
        if initial in model._kept:
            return model._kept[initial]
        point = model.at(model.coordinates(model.roles.noise_only), initial)
        point.data = data
        return point

    def evaluator(
        self, experiments: Sequence[Experiment], initial: str, loss: Loss, longest: int
    ) -> Evaluator:
        criterion, weight, prefilter, limits = loss
        if criterion >= Criterion.OL_QPEM and self.form is None:
            frozen = self.frozen(Data(tuple(experiments)), initial, True)
            return frozen.evaluator(experiments, initial, loss, longest)
        point = weight.point if isinstance(weight, ModelWeight) else weight
        if not self.layout.common:
            predictor = False
        elif criterion >= Criterion.OL_QPEM:
            predictor = initial == "estimate" or stability.needs_predictor(self, None, longest)
        else:  # whose filters may be unstable, which a short simulation can bear
            predictor = -stability.UNSTABLE < min(stability.rates(self), default=1) * longest <= 0
        layout = self.layout_as(predictor)
        if prefilter is not None or not (point is None or isinstance(point, ChainPoint)):
            return PointEvaluator(
                lambda x, lanes: ChainPoint(self, layout, x, initial, lanes), experiments, loss
            )
        fixed = None
        if isinstance(weight, ModelWeight) and point is not None:
            fixed = point.with_form, None if weight.starts is None else weight.starts[:, :, None]
        return ChainEvaluator(self, layout, experiments, initial, longest, criterion, fixed, limits)

    def frozen(self, data: Data, initial: str, covariance: bool) -> Self:
        if not covariance or (self.form is not None and not self.structure.w):
            return self
        if (key := ("form", initial, data.observed)) not in self._kept:
            point = self.at(self.parameters.coordinates, initial) if self.structure.w else None
            self._kept[key] = form_for(point, data, for_search(data.observed, self.rough))
        needed, held = self._kept[key], self.form
        return self if held is not None and covers(held, needed) else self._copy(form=needed)

    def economical(self) -> Self:
        return self._copy(rough=True)

    def coarse(self, data: Data, initial: str) -> Self:
        point = self.at(self.parameters.coordinates, initial) if self.structure.w else None
        return self._copy(form=form_for(point, data, COARSE))

    def covariance_cost(self) -> float:
        return 0.0 if self.form is None else cost_of(self.form, self.layout)

    def latent(self, experiment: Experiment, initial: str) -> Array:
        """G1 f0(u): the mean of what enters f, shape (N, nx). It needs no later block's values."""
        front = self.front()
        return front.at(front.coordinates(), initial).mean(experiment).value

    def front(self) -> Self:
        """The noise-free chain that ends where f begins."""
        zeros = (0.0,) * len(self.structure.G1)
        return self.variant("front", w=(), f=(), G2=(), v=(), offset=zeros)

    def quiet(self) -> Self:
        """The chain without w and v."""
        return self.variant("quiet", w=(), v=())

    def without_process_noise(self) -> Self:
        return self.variant("without w", w=()) if self.structure.w else self

    def resumed(self) -> Self:
        links = self.structure
        if all(noise.initial == "stationary" for noise in links.w + links.v):
            return self
        w, v = (tuple(n._copy(initial="stationary") for n in link) for link in (links.w, links.v))
        return self.variant("resumed", w=w, v=v)._copy(form=self.form)

    def variant(self, key: Any, **changes: Any) -> Self:
        """A chain with some links changed or left out, at the current values. New ones are 0."""
        other, p = (
            self.shared(key, lambda: self.with_links(**self._current(changes))),
            self.parameters,
        )
        kept = [p.index.get(name, -1) for name in other.parameters.names]
        f0, f = (getattr((other if k in changes else self).structure, k) for k in ("f0", "f"))
        return other.with_coordinates(
            np.append(p.coordinates, 0.0)[kept], np.append(p.local, False)[kept], f0 + f,
            levels=self.levels, slow_states=self.slow_states, rough=self.rough,
        )  # fmt: skip

    def in_plain_terms(self, data: Data) -> tuple[Self, Data]:
        if self.levels:
            data = Data(tuple(Experiment(e.u - self.levels, e.y) for e in data), data.listed)
        return centres.plain(self)._copy(levels=()), data

    def from_plain_terms(self, values: Array) -> Self:
        return centres.plain(self).with_coordinates(values)

    def arguments_to_save(self) -> dict[str, Any]:
        links = self.structure
        fields = [name for name in ("f0", "G1", "f", "G2") if getattr(links, name)]
        fields += ["w"] * bool(links.G1) + ["v", "offset"]
        return {self.labels[name]: self.link(name) for name in fields}

    def fitted_state(self) -> dict[str, Any] | None:
        local, curves = self._local, self.structure.f0 + self.structure.f
        slow = [[i, state.tolist()] for i, state in self.slow_states.items()]
        if not (local or slow):
            return None
        return {"local": local, "centres": [f.centre for f in curves], "slow_states": slow}

    def with_fitted_state(self, saved: Mapping[str, Any]) -> Self:
        return states.with_slow_states(
            centres.restored(self, saved["local"], saved["centres"]), saved["slow_states"]
        )

    def dead_time(self, initial: str) -> int:
        return self.layout.dead_time if initial == "estimate" else 0

    def hidden(self, initial: str) -> HiddenChain | None:
        return None if is_gaussian(self) else HiddenChain(centres.plain(self), initial)

    def realise(
        self, experiment: Experiment, initial: str, rng: np.random.Generator | None
    ) -> Array:
        key = (initial, rng is not None)
        if key not in self._kept:
            self._kept[key] = Simulation(self, *key)
        return self._kept[key](experiment, rng)

    # What the estimators ask of the family; see `Model`

    @property
    def roles(self) -> Roles:
        return self.shared("roles", lambda: roles_of(self.structure, self.parameters))

    def check_data(self, data: Data, initial: str) -> None:
        requirements.check_data(self, data, initial)

    def centred(self, data: Data, initial: str) -> Self:
        return gauge.centred(self._copy(slow_states={}), states.input_levels(data), initial)

    def start_values(self, data: Data, initial: str) -> Sequence[Self]:
        return start_values(self, Chain, data, initial)

    def noise_start(
        self, records: Records, errors: Array, settings: Settings, stand_in: bool = False
    ) -> Self:
        return noise_start(self, records, errors, settings, stand_in)

    def with_curves_of(self, asked: Self, records: Records) -> tuple[Self, list[Array]]:
        return with_curves_of(self, asked, records)

    def stationary_noise(self, errors: Array) -> Model | None:
        return noises.stationary_noise(Chain, errors)

    def richer_noises(self, any_colour: bool) -> Iterator[Self]:
        return noises.richer_noises(self, any_colour)

    def with_noise_of(self, asked: Self) -> Self:
        return noises.with_noise_of(self, asked)

    def start_prior(self, data: Data) -> tuple[Array, Array] | None:
        return states.start_prior(self, data)

    def memory(self) -> float:
        return stability.memory(self, stability.rates(self))

    def other_starts(self, records: Records, data: Data) -> Iterator[tuple[Self, Records]]:
        return states.other_starts(self, records, data)

    def free_gains(self, records: Records, searched: Any) -> list[tuple[Array, Mask]]:
        return gauge.free_gains(self, records.initial, max(records.data.lengths), searched)

    def held_gains(self, records: Records, searched: Mask) -> list[Array]:
        channels = gauge.beside_held_noise(self, records.initial, searched)
        return list(states.spread_gradients(self, records)[channels]) if channels else []

    def with_gains_held(self, before: Self, records: Records, searched: Mask) -> Self:
        channels = gauge.beside_held_noise(self, records.initial, searched)
        factors = np.ones(len(self.structure.f))
        factors[channels] = states.powers_beside(self, before, records)[channels]
        if len(factors) != len(self.structure.w):
            return self
        factors *= noises.stationary_variances(before) + 1e-300
        factors /= noises.stationary_variances(self) + 1e-300
        return noises.scaled(self, factors) if np.abs(factors - 1).max() > _DRIFT else self

    def redundant(self, initial: str, samples: int) -> Mask:
        return gauge.redundant(self, initial, samples)

    def search_bounds(self, records: Records) -> tuple[Array, Array]:
        return states.search_bounds(self, records)

    def edges(self, theta: Array, samples: int) -> tuple[Array, Array, int]:
        return stability.edges(self, theta, samples)

    def without_unresolved_modes(self, records: Records) -> Self:
        if records.initial != "periodic":  # the price of a start state then sees to it
            return self
        return cancelling.without_unresolved_modes(self, max(records.data.lengths))

    def canonical(self, searched: Mask) -> Self:
        return stability.canonical(self, searched)

    def reported(self, records: Records, rescale: bool = True) -> Reported:
        return states.reported(self, records, rescale)

    def variance_drivers(self, experiment: Experiment, initial: str) -> Array | None:
        if not (self.structure.f and self.nu):
            return None
        return np.roll(self.latent(experiment, initial), self.layout.postponed, axis=0)

    def delays(self) -> Array | None:
        return requirements.delays(self.links) if self.nu else None

    # For users

    def link(self, name: str) -> Any:
        """A link as the user gave it: None, a lone entry or a list."""
        link = getattr(self.links, name)
        if name in ("G1", "G2") and link:
            return link[0][0] if len(link) == len(link[0]) == 1 else [list(row) for row in link]
        return None if not link else link[0] if len(link) == 1 else list(link)

    @property
    def v(self) -> Any:
        return self.link("v")

    @property
    def offset(self) -> Any:
        """The current offset, or an array of one for each output."""
        values = np.nan_to_num([float(c) for c in self.links.offset])
        return float(values[0]) if len(values) == 1 else values

    def __repr__(self) -> str:
        names = [name for name in Links._fields[:-1] if getattr(self.links, name)]
        parts = [f"{self.labels[name]}={self.link(name)!r}" for name in names]
        unknown = all(np.isnan(float(c)) for c in self.links.offset)
        return (
            f"{type(self).__name__}({', '.join(parts)}, offset={'?' if unknown else self.offset})"
        )


def _valued(item: Any, values: Mapping[str, float | None], local: Mapping[str, float]) -> Any:
    if isinstance(item, tuple):
        return tuple([_valued(one, values, local) for one in item])
    return item.valued(values, local) if isinstance(item, Block) else valued(item, values, local)


def _named(link: tuple[Any, ...], label: str) -> tuple[Any, ...]:
    """Default names carry indices unless the link has a single entry."""
    if not link:
        return link
    lone = len(link) == 1 and not (isinstance(link[0], tuple) and len(link[0]) > 1)

    def name(item: Any, label: str) -> Any:
        if isinstance(item, tuple):
            return tuple(name(x, label if lone else f"{label}[{i}]") for i, x in enumerate(item))
        return item.named(label) if isinstance(item, Block) else named(item, label)

    return name(link, label)
