"""Start values for the mean of a nonlinear chain.

Guesses for the filters compete on a surrogate, in which they are wholly free and each nonlinearity
is a cubic. The winners are then handed over to the user's own blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from lpem.blocks.nonlinear import Polynomial, Spline
from lpem.blocks.param import FREE, has_param
from lpem.blocks.tf import TF
from lpem.data.parts import ever_longer
from lpem.data.signals import Data
from lpem.errors import Infeasible
from lpem.models.chain.layout import Links
from lpem.models.chain.noises import with_silent_process_noise
from lpem.models.chain.stability import memory, rates
from lpem.models.chain.start.draft import Draft, with_given_values
from lpem.models.chain.start.guesses import Guesses
from lpem.models.chain.start.transfer import transferred
from lpem.models.loss import Loss, ModelWeight
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Settings, Stage, bind, minimise

if TYPE_CHECKING:
    from lpem.models.chain.model import Chain

C = TypeVar("C", bound="Chain")

_PART = 2048  # samples of the first part of the data
#: A part stands for the whole once it lasts this many time constants, and the nonlinearity gains
#: this many noise variances in it: enough to tell which filter comes before it.
_SEEN, _GAINED = 30.0, 300.0
#: The rounds of the contest: how many guesses take part, and for how many iterations.
_ROUNDS = ((8, 4), (3, 25))
_LATER_ROUNDS = ((4, 4), (1, 25))  # for the winner's poles and zeros, shared out anew
_TIE = 0.02  # of the cost, within which the user's own blocks decide


def start_values(model: C, chain: type[Chain], data: Data, initial: str) -> list[C]:
    """See `Model.start_values`. The surrogate is of the class `chain`."""
    draft = with_given_values(model)
    with_silent_process_noise(draft)
    links = model.structure
    placed = all(not isinstance(f, Spline) or f.knots is not None for f in draft.curves)
    if placed and all(draft.knows(block.terms) for block in draft.curves + links.filters()):
        draft.set(links.offset, np.zeros(len(links.offset)))
        return [draft.model()]
    lasting = False
    with np.errstate(all="ignore"):  # a poor guess may overflow, and then loses
        for part, mode in ever_longer(data, initial, _PART + 8 * model.layout.dead_time):
            if not lasting:
                contest = _Contest(_surrogate(draft, chain, part, mode), draft, part, mode)
            field = contest.run(part, mode)
            # Either may have a slow pole that a zero cancels.
            rate = max(min(rates(field[0].model), default=1.0), min(contest.guesses.rates))
            lasting = rate * sum(part.lengths) > _SEEN
            if lasting and not (links.G1 and links.G2 and contest.gain * part.observed < _GAINED):
                break
        close = [one for one in field if one.cost <= field[0].cost * (1 + _TIE)]
        return [transferred(draft, one, data) for one in close]


class _Contest:
    """The guesses that `data` give for the `surrogate`, under the weight of their errors."""

    def __init__(self, surrogate: Chain, given: Draft[Any], data: Data, initial: str) -> None:
        self.guesses = guesses = Guesses(surrogate, given, data)
        self.searched = np.isnan(surrogate.parameters.coordinates)
        self.entrants = guesses.first()
        self.noise = surrogate.stationary_noise(guesses.errors)
        self.memory = memory(surrogate, guesses.rates) + given.template.dead_time(initial)
        head = int(min(self.memory, min(data.lengths) // 4)) * (initial == "estimate")
        self.ranking = Records.known(data.without_first(head), initial)
        #: The cost of the linear approximation, and the share of it that the winner has gained.
        self.linear, self.gain = np.inf, np.nan
        if len(self.entrants) > _ROUNDS[-1][0]:
            self.entrants[guesses.certain :] = self._ranked(self.entrants[guesses.certain :])
        if (
            surrogate.structure.f0 and surrogate.structure.f
        ):  # either curve may take the other's bend
            bends = surrogate.parameters.used_by(c for f in surrogate.structure.f for c in f.terms)
            first, records, loss = self.entrants[0], self.ranking, self._loss(*self.ranking[:2])
            with suppress(Infeasible):
                brief = Settings(max_iter=_ROUNDS[0][1])
                stage = minimise(first, records, loss, self.searched & ~bends, 0.5, brief)
                self.entrants.append(stage.model)

    def run(self, data: Data, initial: str) -> list[Stage]:
        """Fits to `data`, best first. They are the entrants of the next run, on a longer part."""
        first = np.isnan(self.gain)
        rounds = _ROUNDS if first and len(self.entrants) > 1 else _ROUNDS[1:]
        field, linear = self._refined(self.entrants, rounds, data, initial), self.linear
        if not field:
            raise ValueError(
                "no start values were found: every guess diverged. Give the filters values"
            )
        # The nonlinearity sharpens the winner's poles and zeros, so sharing them out anew can pay.
        if again := self.guesses.resplit(field[0].model):
            others = self._refined(self._ranked(again), _LATER_ROUNDS, data, initial)
            field = _distinct(field + others)
        self.entrants = [one.model for one in field]
        if first:
            self.gain = linear / field[0].cost - 1 if field[0].cost else np.inf
        return field

    def _loss(self, data: Data, initial: str) -> Loss:
        if self.noise is None:
            return Loss(Criterion.OE_QPEM)
        return Loss(
            Criterion.OE_WQPEM, ModelWeight(self.noise.frozen(data, initial, True), initial)
        )

    def _ranked(self, models: Sequence[Chain]) -> list[Chain]:
        """By the cost that one Gauss-Newton step promises. Before it, each is the linear model."""
        records, order, scored = self.ranking, self.searched.nonzero()[0], []
        objective = bind(models[0], records, self._loss(*records[:2]), order, gains=())
        for i, model in enumerate(models):
            with suppress(Infeasible):
                at = objective(model.parameters.coordinates[order])
                if np.isfinite(promised := at.value - at.z.dot(at.z)):
                    scored.append((promised, i))
                    self.linear = min(self.linear, at.value / records.data.observed)
        return [models[i] for _, i in sorted(scored)]

    def _refined(
        self, models: Sequence[Chain], rounds: Sequence[tuple[int, int]], data: Data, initial: str
    ) -> list[Stage]:
        loss = self._loss(data, initial)
        entered: list[tuple[Chain, Stage | None]] = [(model, None) for model in models]
        for count, iterations in rounds:
            settings = Settings(max_iter=iterations)
            field: list[Stage] = []
            for model, stage in entered[:count]:
                with suppress(Infeasible):
                    if stage is None:
                        records = Records.of_part(model, data, initial, self.memory)
                    else:
                        records = stage.records
                    if stage is None or not stage.solution.converged:
                        stage = minimise(model, records, loss, self.searched, 0.5, settings)
                    field.append(stage)
            field = _distinct(field)
            entered = [(stage.model, stage) for stage in field]
        return field


def _distinct(field: list[Stage]) -> list[Stage]:
    """Best first, without those whose cost is within a noise variance of the one before them."""
    field = sorted(field, key=lambda one: one.cost)
    return [
        one
        for i, one in enumerate(field)
        if not i or one.cost > field[i - 1].cost * (1 + 1 / one.records.data.observed)
    ]


def _surrogate(given: Draft[Any], chain: type[Chain], data: Data, initial: str) -> Chain:
    """The surrogate about the mean input, with the values of the filters that have them all."""
    links = given.template.structure
    shapes = tuple(
        tuple(
            tuple(
                (G.delay, G.nb, G.na, None if has_param(G.den_terms) else G.den_terms) for G in row
            )
            for row in matrix
        )
        for matrix in (links.G1, links.G2)
    )
    draft = Draft(_blank(chain, shapes, len(links.f0), len(links.f)).centred(data, initial))
    for G, own in zip(links.filters(), draft.template.structure.filters(), strict=True):
        if given.knows(G.terms):
            draft.set_filter(own, *given.polynomials(G))
    return draft.model()


@lru_cache(maxsize=32)
def _blank(chain: type[C], shapes: Any, before: int, after: int) -> C:
    G1, G2 = (
        tuple(
            tuple(
                TF([0] * delay + [None] * nb, [1, *(den or [None] * na)])
                for delay, nb, na, den in row
            )
            for row in matrix
        )
        for matrix in shapes
    )
    cubic = Polynomial.free(3)
    return chain(
        Links((cubic,) * before, G1, (), (cubic,) * after, G2, (), (FREE,) * len(G2 or G1)), {}
    )
