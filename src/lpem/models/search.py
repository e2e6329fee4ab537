"""One search: a model's loss on some records, minimised over some of its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.linalg import qr

from lpem._core.solve.objective import Objective
from lpem.data.progress import Progress
from lpem.data.signals import Array, Experiment, Mask
from lpem.data.workers import Workers
from lpem.errors import NotPositiveDefinite
from lpem.models.evaluator import Evaluator, settled_states
from lpem.models.loss import Loss, MatrixWeight, ModelWeight
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.solve.solver import MAX_ITER, Solution, solve

if TYPE_CHECKING:
    from lpem.models.base import Model

_ROUNDS = 6  # times that a search may renew its approximations
#: Pauses of a search beside a held noise, and the iterations between them.
_PAUSES, _STRIDE = 3, 12
TYPICAL = 2**18  # errors that are enough to tell their size and their spectrum


@dataclass(frozen=True)
class Settings:
    """What all the searches of one fit share."""

    solver: str = "auto"
    max_iter: int = MAX_ITER
    #: A, which adds ‖A θ‖² to each criterion.
    penalty: Array | None = None
    #: By name, lower bounds in place of the parameters' own.
    lower: Mapping[str, float] = field(default_factory=dict)
    workers: Workers = field(default_factory=Workers)
    progress: Progress = field(default_factory=Progress)


PLAIN = Settings()


class Stage(NamedTuple):
    """A search that has ended. The model and the records hold the values that it found."""

    model: Any
    records: Records
    loss: Loss
    #: The entries of θ that it moved, in the order of the columns of its R.
    searched: Any
    solution: Solution
    #: Normals of the planes in θ to which it kept. Some entries then follow the searched ones.
    planes: Sequence[Array] = ()
    #: How far it lowered the criterion, in noise variances.
    gained: float = 0.0
    #: With planes, the derivative of θ by the searched entries.
    basis: Array | None = None

    @property
    def mask(self) -> Mask:
        """The entries of θ that it could move."""
        mask = np.zeros(len(self.model.parameters), dtype=bool)
        mask[self.searched] = True
        return mask if self.basis is None else np.count_nonzero(self.basis, axis=1) > 0

    @property
    def is_beyond_chance(self) -> bool:
        """Whether it gained more than it would from a start that only noise had put off."""
        return self.gained > 3 * (len(self.searched) + 10)

    @property
    def cost(self) -> float:
        """The criterion for each observed sample, without any penalty or prior."""
        return self.solution.at.criterion / self.records.data.observed

    @property
    def unit(self) -> float:
        """One noise variance, in the units of the criterion."""
        return 1.0 if self.loss.criterion is Criterion.OL_WQPEM else self.cost


def minimise(
    model: Model,
    records: Records,
    loss: Loss,
    searched: Mask,
    tolerance: float,
    settings: Settings = PLAIN,
    planes: Sequence[Array] = (),
) -> Stage:
    """Search from the model's values. Beside a held noise it pauses to renew `held_gains`."""
    searched = searched & ~model.redundant(records.initial, max(records.data.lengths))
    first, spent, gained = model, 0, 0.0
    for pauses in range(_PAUSES, -1, -1):
        held = model.held_gains(records, searched)
        last = not (held and pauses and settings.max_iter > spent + 2 * _STRIDE)
        limit = settings.max_iter if last else spent + _STRIDE
        stage = _search(
            model, records, loss, searched, tolerance, settings, [*planes, *held], spent, limit
        )
        records, spent = stage.records, stage.solution.iterations
        gained = max(gained, stage.gained)  # later runs also win back what a pause has cost
        model = stage.model if last else stage.model.with_gains_held(first, records, searched)
        if last or (spent < limit and model is stage.model):
            break
    return stage._replace(planes=planes, gained=gained)


def _search(
    model: Model,
    records: Records,
    loss: Loss,
    searched: Mask,
    tolerance: float,
    settings: Settings,
    normals: Sequence[Array],
    spent: int,
    max_iter: int,
) -> Stage:
    """Within the planes of these `normals`, and again while it outgrows an approximation."""
    data, initial, covariance = records.data, records.initial, loss.criterion >= Criterion.OL_QPEM
    roles, longest = model.roles, max(data.lengths)
    basis = following(normals, searched) if normals else None
    searched = searched if basis is None else basis.diagonal() != 0
    linear = (
        searched
        & roles.linear
        & ~np.any(normals, axis=0)
        & (not (covariance and roles.process_noise))
    )
    order = np.concatenate([linear.nonzero()[0], (searched & ~linear).nonzero()[0]])
    basis, p = None if basis is None else basis[:, order], model.parameters
    lower, upper = model.search_bounds(records) if len(order) and max_iter else (p.lower, p.upper)
    if settings.lower:
        lower = np.maximum(lower, [settings.lower.get(name, -np.inf) for name in p.names])
    options: dict[str, Any] = {
        "solver": settings.solver,
        "max_iter": max_iter,
        "tolerance": max(tolerance, model.least_tolerance),
        "linear": int(np.count_nonzero(linear)),
        "samples": data.observed,
        "likelihood": loss.criterion is Criterion.OL_WQPEM,
        "signal": data.size
        if loss.weight is None and loss.criterion is not Criterion.OL_WQPEM
        else 0,
        "wary": covariance and roles.process_noise,
        "rough": model.least_tolerance > 0,
        "report": settings.progress.steps(loss.criterion.method, data.observed),
    }

    def solved(model: Model) -> tuple[Solution, Array]:
        objective = bind(model, records, loss, order, settings, basis)
        solution = solve(
            objective, model.parameters.coordinates[order], lower[order], upper[order],
            spent=spent, precision=1e-9 + model.roughness / data.observed,
            edges=partial(_edges, model, order, longest), **options,
        )  # fmt: skip
        return solution, objective.coordinates(solution.at.x)

    gained, frozen = 0.0, model.frozen(data, initial, covariance)
    for _ in range(_ROUNDS):
        try:
            solution, theta = solved(model := frozen)
        except NotPositiveDefinite:  # which only its approximation may be
            if isinstance(weight := loss.weight, ModelWeight):
                coarse = weight.model.coarse(data, initial)
                loss = loss._replace(weight=ModelWeight(coarse, weight.initial, weight.starts))
            solution, theta = solved(model := model.coarse(data, initial) if covariance else model)
        spent += solution.iterations
        model, gained = model.with_coordinates(theta), gained + solution.gained
        if records.prior is not None:
            records = records.at(settled_states(solution.at))
        if spent >= max_iter or not searched.any():
            break
        if (frozen := model.canonical(searched).frozen(data, initial, covariance)) is model:
            break
    return Stage(
        model, records, loss, order, solution._replace(iterations=spent), (), gained, basis
    )


def evaluated(model: Model, records: Records, loss: Loss) -> Stage:
    """The loss at the model's own values, with the most probable start states."""
    return minimise(model, records, loss, np.zeros(len(model.parameters), dtype=bool), 1.0)


def part_for_noise(model: Model, records: Records, samples: int) -> Records:
    """`Records.part` for a search that holds the filters, and so can hold the start states too."""
    part = records.part(model, samples)
    if part.held() is part:
        return part
    return evaluated(model, part, Loss(Criterion.OE_QPEM)).records.held()


def following(planes: Sequence[Array], movable: Mask) -> Array:
    """∂θ/∂θ within the planes. Its columns are zero for the entries that follow others or stay."""
    normals, basis = np.array(planes) * movable, np.diag(movable.astype(float))
    _, R, pivots = qr(normals, mode="economic", pivoting=True)
    followers = pivots[: np.count_nonzero(np.abs(R.diagonal()) > 1e-9 * np.abs(R).max())]
    basis[followers] = -np.linalg.lstsq(normals[:, followers], normals, rcond=None)[0]
    basis[:, followers] = 0
    return basis


def _edges(model: Model, order: Any, samples: int, x: Array) -> tuple[Array, Array, int]:
    theta = model.parameters.coordinates.copy()
    theta[order] = x
    normals, distances, poles = model.edges(theta, samples)
    return normals[:, order], distances, poles


def bind(
    model: Model,
    records: Records,
    loss: Loss,
    order: Any,
    settings: Settings = PLAIN,
    basis: Array | None = None,
    gains: Sequence[tuple[Array, Mask]] | None = None,
) -> Objective:
    """The compiled criterion over the entries `order` of the model's coordinates."""
    penalty = None
    if settings.penalty is not None:
        origin, matrix = model.plain_values()
        penalty = settings.penalty @ matrix, settings.penalty @ origin
    if gains is None:
        gains = model.free_gains(records, order if basis is None else basis.any(axis=1))
    return Objective(
        evaluator(model, records, loss, settings.workers),
        model.parameters.coordinates,
        order,
        records.data.observed,
        loss.criterion is Criterion.OL_WQPEM,
        records.prior,
        penalty,
        [(powers[order], block[order]) for powers, block in gains],
        basis,
    )


def evaluator(model: Model, records: Records, loss: Loss, workers: Workers) -> Evaluator:
    """That of all the pieces of `records`."""
    lengths, spans = records.data.lengths, records.spans
    if isinstance(loss.weight, MatrixWeight):
        spans = spans or [(i, 0, n) for i, n in enumerate(lengths)]
        loss = loss._replace(weight=loss.weight.on(spans, records.pieces))
    later = model.resumed() if records.spans else model
    if workers.in_turn and later is model:
        return model.evaluator(records.pieces, records.initial, loss, max(lengths))
    return _Shared(model, later, records, loss, workers)


def residuals(model: Model, records: Records, loss: Loss) -> Array:
    """The errors (samples, ny) of the experiments end to end; zero where y is missing."""
    return np.concatenate(list(_residual_chunks(model, records, loss)))


def typical_residuals(model: Model, records: Records, loss: Loss, peaks: bool = False) -> Array:
    """`residuals` with a zero between experiments; of a huge record, stretches from all over it.

    With `peaks`, the largest error of each stretch that is left out is among them.
    """
    every = -(-sum(records.data.lengths) // TYPICAL)
    if every == 1:
        return records.data.with_gaps(residuals(model, records, loss))
    return np.concatenate([
        np.abs(chunk).max(axis=0, keepdims=True) * peaks if i % every else chunk.copy()
        for i, chunk in enumerate(_residual_chunks(model, records, loss))
    ])  # fmt: skip


def _residual_chunks(model: Model, records: Records, loss: Loss) -> Iterator[Array]:
    count, starts = len(records.data), records.starts
    whole = Records.known(records.data, records.initial)
    rows = evaluator(model, whole, loss.of(range(count)), PLAIN.workers).rows(
        model.parameters.coordinates,
        np.empty((len(model.parameters), 0)),
        None if starts is None else starts[:count, :, None],
    )
    return (chunk[: records.data.ny, 0].T for chunk in rows)


class _Shared:
    """An `Evaluator` whose pieces are shared among workers. Second halves take `later`."""

    def __init__(
        self, model: Model, later: Model, records: Records, loss: Loss, workers: Workers
    ) -> None:
        self.models, self.records, self.loss, self.workers = (model, later), records, loss, workers
        self.resumed = np.zeros(len(records.pieces), dtype=bool)
        self.resumed[: len(records.spans)] = [first > 0 for _, first, _ in records.spans]

    def sums(
        self, theta: Array, directions: Array, starts: Array | None, which: list[int] | None
    ) -> Array:
        records, tasks, groups = self.records, [], []
        numbers = np.arange(len(records.pieces)) if which is None else np.array(which)
        for model, later in zip(self.models, (False, True), strict=True):
            places = np.flatnonzero(self.resumed[numbers] == later)
            pieces = [records.pieces[i] for i in numbers[places]]
            for run in self.workers.split(pieces) if pieces else ():
                loss = self.loss.of(numbers[places[run]])
                at = theta, directions, None if starts is None else starts[places[run]]
                bound = model, records.initial, loss, max(records.data.lengths)
                tasks.append(partial(_sums, bound, at))
                groups.append(pieces[run])
        return np.concatenate(self.workers.over(tasks, groups))

    def rows(self, theta: Array, directions: Array, starts: Array | None) -> Iterator[Array]:
        return evaluator(self.models[0], self.records, self.loss, PLAIN.workers).rows(
            theta, directions, starts
        )


def _sums(bound: tuple[Any, ...], at: tuple[Any, ...], pieces: Sequence[Experiment]) -> Array:
    model, *rest = bound
    return model.evaluator(pieces, *rest).sums(*at, None)
