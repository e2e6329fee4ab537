"""A nonlinear state-space model with additive Gaussian noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import LowLevelCallable

from lpem._core.general.callback import Callback
from lpem._core.general.ensemble import Tally
from lpem.blocks.block import Code
from lpem.blocks.param import Coefficient, Param
from lpem.data.signals import MAX_CHANNELS, Array, Experiment
from lpem.models.general.ensemble.lattice import MULTIPLIERS
from lpem.models.general.ensemble.simulated import SimulatedModel
from lpem.models.general.ensemble.trajectories import StateSpacePoint
from lpem.models.general.hidden import HiddenStates
from lpem.models.general.model import check_callable
from lpem.models.general.tables import covariance_root, covariance_table, vector_table
from lpem.models.roles import Roles

MAX_STATES = 256
SIGNATURE = "void (double *, double *, double *, double *, int, void *)"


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
    rate, most = 1.5, 1000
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
        tables = {k: covariance_table(arrays[k], k, ny if k == "R" else nx) for k in ("Q", "R")}
        if x0 is not None:
            tables["x0"] = vector_table(arrays["x0"], nx)
        tables["P0"] = covariance_table(arrays["P0"], "P0", nx)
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

    def role(self, name: str) -> str | None:
        for matrix in "R", "Q", "P0":
            places = self.layout[matrix]
            for role, indices in (matrix, places.diagonal()), ("covariance", places.flat):
                if any(isinstance(c := self.terms[i], Param) and c.name == name for i in indices):
                    return role
        return None

    @cached_property
    def roles(self) -> Roles:
        roles = np.array([self.role(name) for name in self.parameters.names], dtype=object)
        index, plain = self.parameters.index, super().roles
        own = [
            index[c.name] if isinstance(c, Param) and c.gain == 1 and not c.shift else -1
            for c in self.variances("R")
        ]
        return plain._replace(
            variances=roles.astype(bool),
            process=(roles == "Q") | (roles == "P0"),
            measurement=tuple(own),
        )

    def excerpt(self, experiment: Experiment, samples: int) -> Experiment:
        return experiment.head(samples) if len(experiment) > samples else experiment

    def system(self, theta: Array) -> System:
        """The numbers at θ. Raises `Infeasible` if a covariance is none."""
        constant, matrix = self._affine
        values = constant + matrix @ theta
        Q, R, P0 = (values[self.layout[name]] for name in ("Q", "R", "P0"))
        x0 = None if self.layout["x0"] is None else values[self.layout["x0"]]
        roots = (
            covariance_root(C, k)[:, self._noisy(k)] for k, C in (("Q", Q), ("R", R), ("P0", P0))
        )
        return System(self.arguments(theta), Q, R, x0, P0, *map(np.ascontiguousarray, roots))

    def callbacks(self, p: dict[str, float], u: Array, size: int) -> tuple[Callback, Callback]:
        """f and g for `size` trajectories on the record `u` (N, nu)."""
        return (
            Callback(self.f, "f", self.nx, self.nx, size, u, p),
            Callback(self.g, "g", self.nx, self.ny, size, u, p),
        )

    def arguments_to_save(self) -> dict[str, Any]:
        terms = np.array(self.terms, dtype=object)
        tables = {k: None if at is None else terms[at] for k, at in sorted(self.layout.items())}
        params = terms[: len(terms) - sum(np.size(t) for t in tables.values() if t is not None)]
        # A model without process noise sets these two itself.
        sizes = (
            {} if self.realisations == 1 else {"realisations": self.realisations, "band": self.band}
        )
        return {"f": Code(self.f), "g": Code(self.g), **tables, "params": params, **sizes}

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
                covariance_root(covariance, name)


def _check_function(fn: Any, name: str) -> Any:
    if not isinstance(fn, LowLevelCallable):
        return check_callable(fn, name)
    if fn.signature.replace("const ", "") != SIGNATURE:
        raise ValueError(f"{name} has the signature {fn.signature!r}; it must be {SIGNATURE!r}")
    return fn
