"""A nonlinear state-space model with additive Gaussian noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import LowLevelCallable
from scipy.optimize import root

from lpem._core.callback import Callback
from lpem._core.ensemble import Tally, propagate
from lpem.blocks.noise import mirrored
from lpem.blocks.param import Coefficient, Param, as_coefficient, named
from lpem.errors import Infeasible
from lpem.models.ensemble.lattice import MULTIPLIERS, lattice
from lpem.models.ensemble.simulated import Plan, SimulatedModel, SimulatedPoint, band_width
from lpem.models.general import check_callable
from lpem.models.likelihood.state_space import HiddenStates
from lpem.signals import MAX_CHANNELS, Array, Experiment

MAX_STATES = 256
SIGNATURE = "void (double *, double *, double *, double *, int, void *)"
_MAX_WARM_UP = 2**15
_START_DRAWS = -(2**50)  # the lattice's draws for P0, apart from those of any sample


class System(NamedTuple):
    """The numbers of a `StateSpace` at one θ."""

    p: dict[str, float]
    Q: Array
    R: Array
    #: None if it was left out.
    x0: Array | None
    P0: Array
    #: Q = Q_root Q_rootᵀ, with a column for each variance that is not fixed at zero.
    Q_root: Array
    R_root: Array
    P0_root: Array


class StateSpace(SimulatedModel):
    """x[t+1] = f(x[t], u[t], p) + w[t], y[t] = g(x[t], u[t], p) + v[t], with Gaussian w and v.

    Parameters
    ----------
    f, g : callable or scipy.LowLevelCallable
        They get M trajectories at once as `x` (nx, M), the inputs of one sample as `u` (nu,), and
        `p`, which maps names to values. `f` returns (nx, M) and `g` (ny, M), or lists of rows.
        A compiled one is `void fn(double *out, double *x, double *u, double *p, int M, void *)`,
        where `out` and `x` are stored by rows and `p` is in the order of the model's `params`.
    Q, R : number, Param, list or matrix
        The covariances of w and v, whose sizes set nx and ny. A flat list is a diagonal. A lone
        entry stands for that multiple of the identity.
    x0, P0 : optional
        The mean and covariance of x[0]. A given `x0` overrides `initial`.
    params : list of Param
        Those that `f` and `g` use.
    realisations, band : int, optional
        The trajectories behind the moments, rounded up to a prime near a power of two, and the
        earlier samples that the predictor uses. Both are chosen by a trial run if left out.

    Examples
    --------
    >>> from lpem import Param
    >>> model = StateSpace(
    ...     lambda x, u, p: p["a"] * x + u, lambda x, u, p: x**2, 1.0, 0.1, params=[Param("a", 0.5)]
    ... )
    >>> model.mean([2.0, 0.0, 0.0]).round(2)
    array([0.  , 5.  , 2.25])
    """

    f: Any
    g: Any
    nx: int
    ny: int
    sizes = tuple(size for size in MULTIPLIERS if size > 100)
    rate = 1.5
    #: Where each of Q, R, x0 and P0 is in `terms`, as an array of indices; None if left out.
    layout: dict[str, Any]

    def __init__(
        self,
        f: Any,
        g: Any,
        Q: Any,
        R: Any,
        x0: Any = None,
        P0: Any = None,
        params: Sequence[Param] = (),
        *,
        realisations: int | None = None,
        band: int | None = None,
    ) -> None:
        given = {"Q": Q, "R": R, "x0": x0, "P0": P0}
        arrays = {k: np.asarray(0.0 if v is None else v, dtype=object) for k, v in given.items()}
        nx = next((len(arrays[k]) for k in ("Q", "x0", "P0") if arrays[k].ndim), 1)
        ny = len(arrays["R"]) if arrays["R"].ndim else 1
        if not (0 < nx <= MAX_STATES and 0 < ny <= MAX_CHANNELS):
            raise ValueError(
                f"Q and R are for {nx} states and {ny} outputs; "
                f"there must be 1 to {MAX_STATES} and 1 to {MAX_CHANNELS}"
            )
        tables = {k: _matrix(arrays[k], k, ny if k == "R" else nx) for k in ("Q", "R")}
        if x0 is not None:
            tables["x0"] = _vector(arrays["x0"], nx)
        tables["P0"] = _matrix(arrays["P0"], "P0", nx)
        terms: list[Coefficient] = []
        layout: dict[str, Any] = {"x0": None}
        total = sum(table.size for table in tables.values())
        for name, table in tables.items():
            layout[name] = np.arange(table.size).reshape(table.shape) + len(terms) - total
            terms.extend(table.flat)
        options = self._options(realisations, band, max(MULTIPLIERS))
        if realisations is not None:
            options["realisations"] = min(size for size in MULTIPLIERS if size >= realisations)
        functions = {"f": _check_function(f, "f"), "g": _check_function(g, "g")}
        super().__init__(params, terms, nx=nx, ny=ny, layout=layout, **functions, **options)
        vars(self).update(_affine=self.parameters.affine(self.terms))
        if not any(len(self._noisy(name)) for name in ("Q", "P0")):
            vars(self).update(realisations=1, band=0)
        self._check_covariances()

    _affine: tuple[Array, Array]

    @property
    def Q(self) -> Array:
        """The current covariance of w; NaN where there is no value yet."""
        return self._current("Q")

    @property
    def R(self) -> Array:
        """The current covariance of v."""
        return self._current("R")

    @property
    def P0(self) -> Array:
        """The current covariance of x[0]."""
        return self._current("P0")

    @property
    def x0(self) -> Array | None:
        """The current mean of x[0]; None if it was left out."""
        return None if self.layout["x0"] is None else self._current("x0")

    def variances(self, name: str) -> list[Coefficient]:
        """The coefficients on the diagonal of "Q", "R" or "P0"."""
        return [self.terms[i] for i in self.layout[name].diagonal()]

    def system(self, theta: Array) -> System:
        """The numbers at θ. Raises `Infeasible` if a covariance is none."""
        constant, matrix = self._affine
        values = constant + matrix @ theta
        Q, R, P0 = (values[self.layout[name]] for name in ("Q", "R", "P0"))
        x0 = None if self.layout["x0"] is None else values[self.layout["x0"]]
        roots = (_root(C, k)[:, self._noisy(k)] for k, C in (("Q", Q), ("R", R), ("P0", P0)))
        return System(self.arguments(theta), Q, R, x0, P0, *map(np.ascontiguousarray, roots))

    def callbacks(self, p: dict[str, float], u: Array, size: int) -> tuple[Callback, Callback]:
        """f and g for `size` trajectories on the record `u` (N, nu)."""
        return (
            Callback(self.f, "f", self.nx, self.nx, size, u, p),
            Callback(self.g, "g", self.nx, self.ny, size, u, p),
        )

    def at(self, theta: Array, initial: str, directions: Array | None = None) -> StateSpacePoint:
        return StateSpacePoint(self, theta, initial, directions)

    def hidden(self, initial: str) -> HiddenStates | None:
        return HiddenStates(self, initial) if self.Q.any() or self.P0.any() else None

    def valued(self, values: Mapping[str, float | None]) -> Self:
        other = super().valued(values)
        other._check_covariances()
        return other

    def without_process_noise(self) -> Self:
        """A copy with Q = P0 = 0, whose mean is the noise-free simulation."""
        terms, zeros = (0.0, *self.terms), np.zeros_like(self.layout["Q"])
        return self._copy(
            terms=terms, layout={**self.layout, "Q": zeros, "P0": zeros},
            _affine=self.parameters.affine(terms), realisations=1, band=0, plan=None,
        )  # fmt: skip

    def realise(
        self, experiment: Experiment, initial: str, rng: np.random.Generator | None
    ) -> Array:
        point = self.at(self.theta(), initial)
        system, samples, warm_up = point.system, len(experiment), point.warm_up(experiment)

        def draws(count: int, root: Array) -> Array:
            shape = count, root.shape[1]
            return np.zeros(shape) if rng is None else rng.standard_normal(shape)

        spread = point.start_root(system)
        x = point.origin(system, experiment, None) + draws(1, spread) @ spread.T
        tally, shocks = Tally(samples * self.ny, 1, 0), draws(warm_up + samples, system.Q_root)
        point.run(system, experiment.u, x.T.copy(), shocks, -warm_up, samples, tally)
        return tally.mean.reshape(samples, -1) + draws(samples, system.R_root) @ system.R_root.T

    def _with_terms(self, terms: tuple[Coefficient, ...]) -> dict[str, Any]:
        attributes = super()._with_terms(terms)
        parameters = attributes["parameters"]
        for name in "Q", "R", "P0":
            for p in (terms[i] for i in self.layout[name].diagonal()):
                if isinstance(p, Param) and p.gain > 0:
                    i = parameters.index[p.name]
                    parameters.lower[i] = max(parameters.lower[i], 0.0 - p.shift / p.gain)
        return attributes

    def _current(self, name: str) -> Array:
        return np.array([float(c) for c in self.terms])[self.layout[name]]

    def _noisy(self, name: str) -> list[int]:
        return [i for i, c in enumerate(self.variances(name)) if isinstance(c, Param) or c]

    def _check_covariances(self) -> None:
        for name in "Q", "R", "P0":
            if np.isfinite(covariance := self._current(name)).all():
                _root(covariance, name)


class StateSpacePoint(SimulatedPoint):
    """The moments of a `StateSpace` at one θ."""

    model: StateSpace

    def __init__(
        self, model: StateSpace, theta: Array, initial: str, directions: Array | None
    ) -> None:
        super().__init__(model, theta, directions)
        self.system = model.system(self.theta)
        self.initial = initial if self.system.x0 is None else "zero"
        self.states = model.nx if self.initial == "estimate" else 0

    def equilibrium(self, experiment: Experiment) -> Array:
        return self._rest(experiment)[: self.states].copy()

    def state_spread(self, experiment: Experiment) -> Array:
        """Thrice the distance from rest that the input and the noise take each state to."""
        if not self.states:
            return np.empty((0, 0))
        rest, noise = self._rest(experiment)[:, None], lattice(31, 0)
        x, reach = np.repeat(rest, 31, axis=1), np.zeros(self.states)
        marks = np.unique(np.linspace(0, min(len(experiment), 512), 17).astype(int))
        for first, last in pairwise(marks):
            tally = Tally((last - first) * self.model.ny, 31, 0)
            self.run(self.system, experiment.u, x, noise, first, last, tally)
            reach = np.maximum(reach, np.sqrt(np.mean((x - rest) ** 2, axis=1)))
        return np.diag(3 * np.where(reach > 0, reach, np.maximum(np.abs(rest[:, 0]), 1.0)))

    def reach(self, experiment: Experiment, start: Array) -> int:
        plan, samples = self.model.plan, len(experiment)
        if plan is None or plan.lags is None:  # then a part of the record gets a plan of its own
            return samples
        nudge = 1e-4 * (np.abs(start) + (start == 0)) * np.sqrt(np.arange(2, self.states + 2))
        ensembles = [np.repeat(x[:, None], 31, axis=1) for x in (start, start + nudge)]
        first, last = 0, 48
        while 4 * last < samples:
            try:
                for x in ensembles:
                    tally = Tally((last - first) * self.model.ny, 31, 0)
                    self.run(self.system, experiment.u, x, lattice(31, 0), first, last, tally)
            except Infeasible:
                break
            gaps = np.abs(ensembles[0] - ensembles[1]).max(axis=1)
            if np.all(gaps <= 1e-7 * nudge + 1e-14 * np.abs(ensembles[0]).max(axis=1)):
                return last + plan.lags
            first, last = last, 3 * last // 2
        return samples

    def origin(self, system: System, experiment: Experiment, start: Array | None) -> Array:
        """The mean of the first state, which under "periodic" is that of the warm-up."""
        if system.x0 is not None:
            return system.x0
        if self.initial == "zero":
            return np.zeros(self.model.nx)
        return self._rest(experiment) if start is None else start

    def start_root(self, system: System) -> Array:
        """The root of the first state's covariance: P0, or for an unknown state by default Q.

        An unknown state with no noise could match y[0] exactly, and OL-WQPEM would fall without
        bound as R went to zero.
        """
        return system.Q_root if self.states and not system.P0_root.size else system.P0_root

    def warm_up(self, experiment: Experiment) -> int:
        """Samples after which the states have forgotten how they began, to seven digits."""
        if self.initial != "periodic":
            return 0
        before, samples = None, 16
        while samples <= _MAX_WARM_UP:
            x = np.repeat(self._rest(experiment)[:, None], 31, axis=1)
            self.run(self.system, experiment.u, x, lattice(31, 0), -samples, 0, Tally(0, 31, 0))
            if before is not None:
                gaps = np.median(np.abs(x - before), axis=1)
                if np.all(gaps <= 1e-7 * np.abs(x).max(axis=1)):
                    return samples
            before, samples = x, 2 * samples
        raise Infeasible(
            f"initial is 'periodic', but the states of f reach no steady state in {_MAX_WARM_UP} "
            "samples; use initial='estimate'"
        )

    def tally(
        self,
        theta: Array,
        experiment: Experiment,
        start: Array | None,
        plan: Plan,
        samples: int | None = None,
    ) -> tuple[Array, Array]:
        system = self.system if theta is self.theta else self.model.system(theta)
        ny, last = self.model.ny, min(len(experiment), samples or len(experiment))
        x = np.repeat(self.origin(system, experiment, start)[:, None], plan.size, axis=1)
        noise = lattice(max(plan.size, min(MULTIPLIERS)), plan.seed)
        if (spread := self.start_root(system)).size:
            x += spread @ noise.draws(_START_DRAWS, spread.shape[1])
        tally = Tally(last * ny, plan.size, band_width(plan, ny))
        self.run(system, experiment.u, x, noise, -(plan.warm_up or 0), last, tally)
        if plan.lags is not None:
            for channel, row in enumerate(system.R):
                tally.band[channel::ny, : channel + 1] += row[channel::-1]
        return tally.mean.reshape(last, ny), tally.band

    def run(
        self, system: System, u: Array, x: Array, noise: Any, first: int, last: int, tally: Tally
    ) -> None:
        """Move the states `x` (nx, M) in place; see `propagate`."""
        f, g = self.model.callbacks(system.p, u, x.shape[1])
        with np.errstate(all="ignore"):
            propagate(f, g, x, system.Q_root, noise, first, last, tally)

    def _rest(self, experiment: Experiment) -> Array:
        return self.kept(experiment, "rest", lambda: self._find_rest(experiment.u[:1]))

    def _find_rest(self, u: Array) -> Array:
        """The state that f keeps under a constant u and no noise; zero if there is none."""
        nx, steps = self.model.nx, 64
        x, f = np.zeros((nx, 1)), self.model.callbacks(self.system.p, u, 1)[0]
        calm = np.zeros((steps, self.system.Q_root.shape[1]))
        try:
            self.run(self.system, u, x, calm, -steps, 0, Tally(0, 1, 0))
            with np.errstate(all="ignore"):
                found = root(lambda x: f(x.reshape(nx, 1), 0)[:, 0] - x, x[:, 0])
        except Infeasible:
            return np.zeros(nx)
        settled = np.all(np.abs(found.fun) <= 1e-8 * np.abs(x).max())
        return found.x if settled else np.zeros(nx)


def _check_function(fn: Any, name: str) -> Any:
    if not isinstance(fn, LowLevelCallable):
        return check_callable(fn, name)
    if fn.signature.replace("const ", "") != SIGNATURE:
        raise ValueError(f"{name} has the signature {fn.signature!r}; it must be {SIGNATURE!r}")
    return fn


def _vector(entries: Any, size: int) -> Any:
    if entries.shape not in ((), (size,), (size, 1)):
        raise ValueError(f"x0 has shape {entries.shape}, but Q is for {size} states")
    flat = np.broadcast_to(entries.ravel(), size)
    return np.array([_entry(c, f"x0[{i}]") for i, c in enumerate(flat)], dtype=object)


def _matrix(entries: Any, name: str, size: int) -> Any:
    """A symmetric table of coefficients, from one entry, a diagonal or a matrix."""
    if entries.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"{name} has shape {entries.shape}; give a number, {size} variances or a "
            f"{size} × {size} matrix"
        )
    table = np.full((size, size), 0.0, dtype=object)
    if entries.ndim < 2:
        for i, entry in enumerate(np.broadcast_to(entries, size)):
            table[i, i] = _entry(entry, f"{name}[{i}][{i}]" if entries.ndim else name)
        return table
    for i, j in np.transpose(np.tril_indices(size)):
        below, above = (_entry(c, f"{name}[{i}][{j}]") for c in (entries[i, j], entries[j, i]))
        if not mirrored(below, above):
            raise ValueError(f"{name} is not symmetric: [{i}][{j}] differs from [{j}][{i}]")
        table[i, j] = table[j, i] = below
    return table


def _entry(value: Any, name: str) -> Coefficient:
    return named(as_coefficient(value, name), name)


def _root(covariance: Array, name: str) -> Array:
    """Cholesky's factor of a matrix that may be singular; unlike eigenvectors, it is smooth."""
    if np.count_nonzero(covariance) == np.count_nonzero(covariance.diagonal() > 0):
        return np.sqrt(covariance)
    rest, factor = covariance.copy(), np.zeros_like(covariance)
    scale = np.sqrt(np.abs(covariance.diagonal()))
    for j in range(len(rest)):
        if rest[j, j] > 1e-13 * scale[j] ** 2:
            factor[j:, j] = rest[j:, j] / np.sqrt(rest[j, j])
            rest -= factor[:, j, None] * factor[:, j]
    if not np.all(np.abs(rest) <= 1e-6 * scale[:, None] * scale):
        least = np.linalg.eigvalsh(covariance)[0]
        raise Infeasible(f"{name} has the eigenvalue {least:.3g}; it is not a covariance")
    return factor
