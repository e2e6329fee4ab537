"""Start values for the mean of a nonlinear chain. See docs/start-values.md."""

from __future__ import annotations

import numpy as np

from lpem._core.poles import settling_time
from lpem.blocks.nonlinear import Spline
from lpem.blocks.param import Param
from lpem.blocks.tf import TF
from lpem.estimators.starts.noise import with_plain_process_noise
from lpem.estimators.starts.shapes import Filter, is_stable, is_unknown
from lpem.estimators.starts.sketches import FIELD, Sketch
from lpem.estimators.starts.surrogate import Surrogate
from lpem.estimators.starts.tournament import Entrant, excerpt, tournament
from lpem.estimators.starts.transfer import assigned, transferred
from lpem.models import gauge
from lpem.models.chain import Chain
from lpem.models.point import Infeasible
from lpem.signals import Data

_SEARCH_SAMPLES = 8192
_FINAL_SAMPLES = 2**17
#: (iterations, entrants kept) of each round.
_ROUNDS = ((4, 6), (6, 4), (15, 3))
_FINAL_ROUNDS = ((5, 2), (15, 2))
_RESPLITS = 3
_CONSENSUS = 5  # different starts that end at the best cost, after which fewer challengers run


def chain_candidates(model: Chain, data: Data, initial: str) -> list[Chain]:
    """Models with a value for every parameter of the mean, best first."""
    model = _without_unstable_guesses(model)
    links = model.links
    blocks = [*links.f0, *links.f, *(G for row in (*links.G1, *links.G2) for G in row)]
    if not any(is_unknown(c) for block in blocks for c in block.terms) and not any(
        isinstance(block, Spline) and block.knots is None for block in blocks
    ):
        return [_finished(model, data, initial)]
    centred, data, restore = gauge.centred(model, data, initial)
    assert isinstance(centred, Chain)
    with np.errstate(all="ignore"):  # a poor sketch may overflow, and then loses
        best = restore(_searched(centred, data, initial))
    assert isinstance(best, Chain)
    return [best.valued({name: x for name, x in model.params.items() if x is not None})]


def _searched(model: Chain, data: Data, initial: str) -> Chain:
    surrogate = Surrogate(model, *excerpt(data, initial, _SEARCH_SAMPLES))
    longer = data.observed > 2 * surrogate.data.observed
    if longer and model.links.G1 and surrogate.sketcher.linear_share < 0.8:  # noisy, maybe
        surrogate = Surrogate(model, *excerpt(data, initial, 4 * _SEARCH_SAMPLES))
    survivors = _survivors(surrogate)
    close = [one for one in survivors if one.cost <= 1.05 * survivors[0].cost + 30 * one.unit]
    part, mode = excerpt(data, initial, _FINAL_SAMPLES)
    chains = surrogate.distinct([one.model for one in close])
    chains = [*surrogate.without_hidden_modes(chains[0]), *chains]
    finalists = [_finished(transferred(surrogate, chain, data), part, mode) for chain in chains]
    if len(finalists) == 1:
        return finalists[0]
    return tournament((Entrant(one, part, mode) for one in finalists), _FINAL_ROUNDS)[0].model


def _survivors(surrogate: Surrogate) -> list[Entrant]:
    """The best fits of the surrogate that a tournament among the sketches finds."""

    def entered(sketches: list[Sketch]) -> list[Entrant]:
        chains = map(surrogate.completed, sketches)
        return [
            Entrant(chain, surrogate.data, surrogate.initial, surrogate.weight) for chain in chains
        ]

    sketcher = surrogate.sketcher
    entrants = entered(sketcher.sketches()[:FIELD])
    field = tournament(entrants, _ROUNDS)
    agreeing = sum(one.cost <= field[0].cost + 10 * field[0].unit for one in entrants)
    # The nonlinearity sharpens the winner's poles and zeros, so sharing them out anew can pay.
    for _ in range(_RESPLITS if sketcher.single_path else 0):
        winner, links = field[0], field[0].model.links
        sketches = sketcher.resplit(Filter.of(links.G1[0][0]), Filter.of(links.G2[0][0]))
        count = FIELD // 2 if agreeing < _CONSENSUS else FIELD // 4
        challengers = tournament(entered(sketches[:count]), [(4, count - 1)])
        field = tournament(field + challengers, _ROUNDS[1:])
        if field[0].cost > winner.cost - 3 * winner.unit:
            break
    return field


def _finished(model: Chain, data: Data, initial: str) -> Chain:
    """With values for the process noise and the offset too."""
    model = with_plain_process_noise(model, data, initial)
    offset = model.links.offset
    if not any(map(is_unknown, offset)):
        return model
    trial = assigned(model, offset, np.zeros(len(offset)))
    try:
        point = trial.at(trial.parameters.values, initial)
    except Infeasible:
        return trial
    errors = []
    for experiment in data.experiments[:16]:
        part = experiment if initial == "periodic" else experiment.head(_SEARCH_SAMPLES)
        skipped = len(part) // 2 if initial == "estimate" else 0  # while the unknown start fades
        errors.append((part.y - point.mean(part).value)[skipped:])
    mean = np.ma.masked_invalid(np.vstack(errors)).mean(axis=0).filled(0.0)
    return assigned(model, offset, mean + [float(c) for c in trial.links.offset])


def _without_unstable_guesses(model: Chain) -> Chain:
    """With the guesses for its filters dropped, if one of them is unstable."""
    links = model.links
    filters = [G for row in (*links.G1, *links.G2) for G in row]
    unstable = [G for G in filters if _is_unstable_guess(G)]
    if not unstable:
        return model
    return model.valued({c.name: None for G in filters for c in G.terms if isinstance(c, Param)})


def _is_unstable_guess(G: TF) -> bool:
    if not any(isinstance(c, Param) for c in G.den_terms) or any(map(is_unknown, G.den_terms)):
        return False
    return settling_time(G.den) < 0 and not is_stable(G.den)
