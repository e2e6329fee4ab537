"""Many short experiments: differences of criteria that take their start states' bias out.

A start state is fitted to a few samples, so it absorbs some of their noise, and how much depends on
θ. That shifts each experiment's criterion by some b(θ), which more experiments do not average away.
A piece of the experiment, with a state of its own, is shifted by the same b. So neither of

    (whole) − (head)                           the errors after the head, given the head
    2 (whole) − (first half) − (second half)   the split-panel jackknife

has b in it, whatever the criterion and the noise. The same holds for their Gauss-Newton matrices,
in which the noise of a fitted state would pass for information about θ. In the first, the absorbed
noise itself cancels, but the head is spent. The second counts every sample, and serves where heads
are too much to spend.
"""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

import numpy as np

from lpem.estimators.criterion.compression import Factor, factor
from lpem.estimators.criterion.pieces import Pieces, originals
from lpem.estimators.criterion.states import (
    WIDTH,
    Shares,
    States,
    anchored,
    heads,
    measured,
    settle,
)
from lpem.estimators.criterion.terms import Terms, finite
from lpem.estimators.criterion.weights import Errors, MatrixWeight, ModelWeight
from lpem.models.base import Model
from lpem.models.chain import Chain
from lpem.models.closed_form.point import ChainPoint
from lpem.models.point import Criterion, Point
from lpem.parallel import Group, Workers
from lpem.signals import Array, Data

#: In standard errors, the bias is about √(experiments / their length) for each entry of the state.
#: It is left alone with fewer experiments than `_FEWEST`, or a length over `_SHORT` times as large.
_FEWEST, _SHORT = 5, 200
_FEWEST_THROUGH_F = 16  # experiments, for a state that passes through a nonlinearity
_EACH = 30  # the fewest output values for each parameter
_MARGIN = 3.0  # the prior's standard deviation over that of the states
_LEAST = 0.02  # the share of the whole experiments' information that is kept in any direction
#: A difference falls below this share of the whole experiments' errors, sample for sample, only by
#: exploiting a prior that outweighs them. The whole experiments then take its place.
_FLOOR = 0.7

# Kept while the data live, so that they are cut, and sent to any workers, only once.
_PIECES: WeakKeyDictionary[Data, dict[tuple[int, bool], Pieces]] = WeakKeyDictionary()


def applies(model: Model, data: Data, initial: str) -> bool:
    """Whether the start states of a chain leave a bias to speak of."""
    return (
        originals(data) >= _FEWEST
        and initial == "estimate"
        and isinstance(model, Chain)
        and model.layout.sizes[3] > 0
        and data.ny * len(data) < data.observed <= _SHORT * data.ny * len(data) * originals(data)
    )


def pays(model: Model, data: Data, initial: str) -> bool:
    """Whether a fit gains more by losing that bias than it loses with the heads' samples."""
    return (
        applies(model, data, initial)
        and isinstance(model, Chain)
        and (originals(data) >= _FEWEST_THROUGH_F or not model.links.G1)
        and data.observed * originals(data) >= _EACH * len(model.parameters) * len(data)
    )


class Jackknife(Terms):
    """The terms of the experiments and their pieces, each at its best state and with its factor."""

    monotone = False
    tolerance = 1e-2

    def __init__(
        self,
        model: Chain,
        data: Data,
        errors: Errors,
        penalty: Array | None,
        workers: Workers,
        may_halve: bool = True,
    ) -> None:
        super().__init__(data, "estimate", errors, penalty, workers)
        # A second half is like a fresh experiment only in stationary noise. And a state that passes
        # through f absorbs noise so erratically that it must cancel itself, not just on average.
        noises = model.links.w + model.links.v
        may_halve &= not model.links.G1 and all(n.initial != "zero" or n.white for n in noises)
        known, key = _PIECES.setdefault(data, {}), (model.dead_time("estimate"), may_halve)
        if key not in known:
            known[key] = Pieces(data, *key)
        pieces = self.pieces = known[key]
        self.experiments, self.samples = pieces.experiments, pieces.samples
        # What is pending shifts the score by about as much, and its noise is √(pieces) or more.
        self.slack = 0.1 * math.sqrt(len(self.experiments))
        self.roughness = min(self.slack / 10, 1.0) if model.links.G1 else 0.0
        # A mode that outlasts the pieces absorbs more in the whole, above all of coloured errors.
        self.lure = len(data) * (2.0 if errors.criterion is Criterion.OE_QPEM else 0.25)
        weight = errors.weight and _weight(pieces, errors.weight)
        self.errors = Errors(errors.criterion, weight, errors.prefilter, pieces.since)

    def anchored(self, point: Point, warm: Array | None, rough: bool) -> States:
        assert isinstance(point, ChainPoint)
        return _anchored(self.pieces, point, self.errors, warm, rough)

    def strained(self, states: States, value: float) -> bool:
        return bool(states.prior.sum() > 4 * states.z.size * self.unit(value) / _MARGIN**2)

    def prior(self, states: States, shares: Shares) -> float:
        values = shares.sums[:, 0, 0]
        fits = values - states.at(shares.z + shares.slope[:, 0]).prior
        return self._value(values) - self._value(fits)

    def pending(self, shares: Shares) -> Array:
        pieces = self.pieces
        if pieces.halves:
            return shares.gain
        # A state that the head has used up gains the same there as in the whole.
        return np.abs(np.bincount(pieces.owners, pieces.factor * shares.gain))[pieces.owners] / 2

    def _floor(self, whole: Array) -> Array:
        floor = whole * (self.samples / self.data.observed)
        if not self.likelihood:
            return np.asarray(_FLOOR * floor)
        floor.flat[0] += self.samples * math.log(_FLOOR)
        return floor

    def _value(self, values: Array) -> float:
        floor = self._floor(values[: self.pieces.count].sum(keepdims=True))
        return float(max(self.pieces.factor @ values, floor[0], -np.inf if self.likelihood else 0))

    def _summed(
        self, each: Array, shares: Shares | None, penalty: Array | None
    ) -> tuple[float, Factor]:
        whole = np.add.reduce(each[: self.pieces.count])
        sums = finite(np.einsum("e,eij->ij", self.pieces.factor, each))
        sums = max(sums, self._floor(whole), key=lambda one: one[0, 0])
        sums[0, 0] = self._value(each[:, 0, 0])
        if penalty is not None:
            sums, whole = sums + penalty, whole + penalty
        # Noise may have left the Gram matrix indefinite. The whole experiments' is not.
        z, R, pivot = factor(sums[0, 1:], whole[1:, 1:])
        lengths = np.sqrt(np.maximum(whole.diagonal()[1:], 1e-300))
        inverse = np.linalg.pinv(R / lengths) * (R.any(axis=0) / lengths)[:, None]
        kept, axes = np.linalg.eigh(inverse.T @ sums[1:, 1:] @ inverse)
        roots = np.sqrt(np.maximum(kept, _LEAST))
        return float(sums[0, 0]), Factor(z @ axes / roots, roots[:, None] * axes.T @ R, pivot)

    def _by_block(self, scores: Array, block: int) -> Array:
        return self.pieces.scores(scores, block)


def _weight(pieces: Pieces, weight: ModelWeight | MatrixWeight) -> ModelWeight | MatrixWeight:
    if isinstance(weight, MatrixWeight):
        return weight.of_pieces(pieces.spans, pieces.experiments[0].y.shape[1])
    point, starts = weight.applied
    if not (isinstance(point, ChainPoint) and point.states and point.model.links.w):
        starts = None  # Σ is free of the state
    elif pieces.halves:  # a half's Σ must lean on its own outputs too, for the biases to cancel
        starts = _anchored(pieces, point, Errors(Criterion.OE_QPEM), starts, True).values
    elif starts is not None:
        starts = starts[pieces.owners]
    return ModelWeight(weight.model, weight.initial, starts)


def _anchored(
    pieces: Pieces, point: ChainPoint, errors: Errors, warm: Array | None, rough: bool
) -> States:
    """Settled states for all pieces, under one prior that is as narrow as the data allow.

    Under a vague prior, states that the outputs barely see would add much noise to θ.
    """
    count, cut = pieces.count, len(pieces.cut)
    told, parts = pieces.experiments[:count], pieces.experiments[count:]
    # Where the heads use the states up, those hardly matter, and the heads alone can tell them.
    spent = rough and not pieces.halves and not errors.entangled and cut == count
    spent = spent and point.memory < 7 * np.median(pieces.until[count:])
    if spent:
        told = parts
    tolerance = 0.3 if spent else 3e-2 if rough else 1e-4
    spread = point.typical_spread(pieces.pool)[None] * (_MARGIN / WIDTH)
    for _ in range(8):
        states = anchored(point, errors, told, warm, spread, tolerance, thorough=not spent)
        wider = _widening(point, errors, told, states)
        if not wider > 1.5:
            break
        spread, warm = spread * wider, states.values
    # From the state that the whole experiment gives it, a piece can only fit better.
    rest = states.part(pieces.owners[count:])._replace(numbers=np.arange(count, count + len(parts)))
    if pieces.halves:
        starts = states.values[pieces.cut]
        rest.centre[cut:] = point.equilibria(parts[cut:])
        rest = rest.near(np.concatenate([starts, point.final_states(parts[:cut], starts)]))
    if not spent:
        rest, _ = settle(point, errors, heads(point, errors, parts), rest, tolerance=tolerance)
    joined = (np.concatenate(pair) for pair in zip(states, rest, strict=True))
    return States(*joined)._replace(spread=states.spread)


def _widening(point: ChainPoint, errors: Errors, experiments: Group, states: States) -> float:
    """The factor on the spread that leaves `_MARGIN` over the states' actual size.

    It is one scoring step on the marginal likelihood of z's variance.
    """
    sums = measured(point, errors, heads(point, errors, experiments), states)
    S, stiffness = states.spread[0], states.stiffness.max()
    if not stiffness > 0:  # the fit is exact
        return 1.0
    information = S.T @ sums[:, 1:, 1:] @ S / stiffness
    told, axes = np.linalg.eigh(information)
    told = np.maximum(told, 0.0)
    # Along each axis, the score at z = 0 has the variance told (1 + told · variance).
    score = (information @ states.z[..., None])[..., 0] - sums[:, 0, 1:] @ S / stiffness
    excess = (score[:, None] @ axes)[:, 0] ** 2 / WIDTH**2 - told
    weight = 1 / (1 + told / _MARGIN**2) ** 2
    variance = np.sum(weight * excess) / (np.sum(weight * told**2) + 1e-300)
    # Widen only as far as the data insist: by the estimate less two standard errors.
    doubt = 2 * math.sqrt(2 / (np.sum(weight * told**2) + 1e-300))
    return _MARGIN * math.sqrt(max(variance - doubt, 0.0))
